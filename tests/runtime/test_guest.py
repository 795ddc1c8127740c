"""Our failures stay with us, and the exceptions of a script's signal handlers reach the script."""

import functools
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from autotune.patches import Patches
from autotune.runtime import draws, guest, source
from autotune.runtime.draws import kept_generators
from autotune.runtime.guest import Guard, guard

SIGNAL = signal.SIGTERM  # which Windows has too


def ours(text):
    """A function whose frames count as autotune's."""
    scope = {"guard": guard, "guest": guest, "signal": signal, "suppress": suppress}
    exec(compile(text, f"{source.PACKAGE}hook.py", "exec"), scope)
    return scope["hook"]


def plain(number, frame):
    raise TimeoutError


def starred(*_):
    raise TimeoutError


def deleting(number, frame):
    del number, frame
    raise TimeoutError


def once(number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise TimeoutError


class Limit:
    def __call__(self, kind, number, frame):
        raise kind


@pytest.fixture(autouse=True)
def faults(monkeypatch):
    found = []
    monkeypatch.setattr(Guard, "on_fault", found.append)
    before = signal.getsignal(SIGNAL)
    yield found
    signal.signal(SIGNAL, before)


@pytest.fixture
def watched():
    patches = Patches()
    guest.watch_handlers(patches.replace)
    yield
    patches.undo()
    guest.unwatch_handlers()


WRAPPING = """
def hook(work):
    try:
        try:
            work()
        except Exception:
            raise RuntimeError("internal error") from None
    except Exception as error:
        guest.reraise_signal(error)
        return "ours"
"""


@pytest.mark.parametrize(
    "handler", [plain, starred, deleting, once, functools.partial(Limit(), TimeoutError)]
)
def test_a_handlers_exception_is_told_from_our_own_of_the_same_class(handler):
    signal.signal(SIGNAL, handler)
    assert ours(WRAPPING)(lambda: Limit()(TimeoutError, 0, None)) == "ours"
    with pytest.raises(TimeoutError):
        ours(WRAPPING)(lambda: signal.raise_signal(SIGNAL))


def test_an_exception_that_the_script_has_caught_is_not_raised_again():
    signal.signal(SIGNAL, plain)
    try:
        signal.raise_signal(SIGNAL)
    except TimeoutError:
        assert ours(WRAPPING)(lambda: 1 / 0) == "ours"


def test_our_failure_is_reported_and_the_hook_goes_on(faults):
    assert ours("def hook():\n with guard: 1 / 0\n return 'as written'")() == "as written"
    assert [type(fault) for fault in faults] == [ZeroDivisionError]


SWALLOWING = """
def hook(log):
    with guard:
        with guard, suppress(BaseException):
            signal.raise_signal(signal.SIGTERM)
        log.append("finished")
"""


@pytest.mark.parametrize("kind", [TimeoutError, StopIteration, BaseException])
def test_a_handlers_exception_waits_for_the_end_of_our_work(kind, watched, faults):
    signal.signal(SIGNAL, functools.partial(Limit(), kind))
    log = []
    with pytest.raises(kind):
        ours(SWALLOWING)(log)
    assert log == ["finished"] and not faults


def test_the_scripts_code_gets_the_exception_at_once_even_when_we_call_it(watched):
    def read():
        try:
            signal.raise_signal(SIGNAL)
        except TimeoutError:
            return "skipped"

    signal.signal(SIGNAL, plain)
    assert ours("def hook(read):\n with guard: return read()")(read) == "skipped"


def test_the_script_sees_its_own_handlers(watched):
    signal.signal(SIGNAL, plain)
    assert signal.getsignal(SIGNAL) is plain and signal.signal(SIGNAL, starred) is plain


def test_keeping_the_generators_adds_nothing_to_a_trace():
    """An import keeps them, and tracing imports as it goes."""

    def doubled(x):
        with kept_generators():
            return 2 * x

    graph = make_fx(doubled, tracing_mode="fake")(torch.ones(1)).graph
    assert [node.op for node in graph.nodes] == ["placeholder", "call_function", "output"]


def wait_until_idle(thread):
    before = None
    while before != (before := draws._cpu_time_ns(thread)):
        time.sleep(0.05)


@pytest.fixture
def pool():
    """A pool with one idle thread, such as Inductor leaves behind."""
    with ThreadPoolExecutor(1) as made:
        wait_until_idle(made.submit(threading.current_thread).result())
        yield made


@pytest.mark.skipif(not draws._HAS_THREAD_CLOCKS, reason="an idle thread cannot be told")
def test_our_draws_are_undone_beside_an_idle_thread(pool):
    before = torch.get_rng_state()
    with kept_generators():
        torch.rand(1)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("has_clocks", [False, draws._HAS_THREAD_CLOCKS])
def test_another_threads_draw_is_not_made_twice(pool, has_clocks, monkeypatch):
    monkeypatch.setattr(draws, "_HAS_THREAD_CLOCKS", has_clocks)
    with kept_generators():
        theirs = pool.submit(random.random).result()
    assert random.random() != theirs
