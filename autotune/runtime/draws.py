"""Undoes what our own work draws from the script's global generators."""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from autotune.machine.thread_stack import stack_of
from autotune.runtime import source

OUR_THREAD = "autotune"  # the name of every thread that we start
# An idle thread of one of these may have just run the script's code.
_POOLS = (
    os.path.join("concurrent", "futures", "thread.py"),
    os.path.join("multiprocessing", "pool.py"),
)
# A sandbox such as gVisor moves a thread's clock in ticks, between which a short job goes unseen.
_HAS_THREAD_CLOCKS = sys.platform == "linux" and time.thread_time_ns() != time.thread_time_ns()


class _Generator(NamedTuple):
    """A global random generator. `comparable` turns its state into something that `!=` takes."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]
    comparable: Callable[[Any], Any] = lambda state: state


def _comparable_numpy_state(state: Any) -> Any:
    """Return the state with its arrays as bytes."""
    if isinstance(state, dict):
        return [_comparable_numpy_state(value) for value in state.values()]
    return state.tobytes() if hasattr(state, "tobytes") else state


def _comparable_torch_state(state: Any) -> Any:
    """Return the state as bytes.

    It uses no operator, since an import may fall into the tracing of a step.
    """
    return ctypes.string_at(state.data_ptr(), state.nbytes)


def _generators() -> Iterator[_Generator]:
    """Yield the global generators of the libraries that are loaded. This imports none."""
    python: Any = sys.modules.get("random")
    numpy: Any = sys.modules.get("numpy.random")
    torch: Any = sys.modules.get("torch")
    if hasattr(python, "setstate"):
        yield _Generator(python.getstate, python.setstate)
    if hasattr(numpy, "set_state"):
        yield _Generator(
            lambda: numpy.get_state(legacy=False), numpy.set_state, _comparable_numpy_state
        )
    if hasattr(torch, "default_generator") and hasattr(torch, "cuda"):
        host = torch.default_generator
        yield _Generator(host.get_state, host.set_state, _comparable_torch_state)
        # Asking for a GPU's state would start CUDA.
        for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
            get_state = partial(torch.cuda.get_rng_state, index)
            set_state = partial(torch.cuda.set_rng_state, device=index)
            yield _Generator(get_state, set_state, _comparable_torch_state)


def _cpu_time_ns(thread: threading.Thread) -> int | None:
    """Return how long a thread has run, or None if the system cannot say exactly."""
    if not _HAS_THREAD_CLOCKS or thread.native_id is None:
        return None
    # Linux's id for that clock. `time.pthread_getcpuclockid` may crash on a thread that has ended.
    clock = ~thread.native_id << 3 | 6
    try:
        return time.clock_gettime_ns(clock)
    except OSError:
        return None


def _may_have_drawn(thread: threading.Thread, ran_before_ns: int | None) -> bool:
    """Return whether this is another thread, and one that may have run the script's code since."""
    if thread is threading.current_thread() or thread.name == OUR_THREAD:
        return False
    if ran_before_ns is not None and ran_before_ns == _cpu_time_ns(thread):
        return False
    stack = stack_of(thread.ident or 0)
    if not stack:
        return True  # it has ended meanwhile
    files = (code.co_filename for code, _, _ in stack)
    return any(source.is_users(file) or file.endswith(_POOLS) for file in files)


@contextmanager
def kept_generators() -> Iterator[None]:
    """Put Python's, NumPy's and torch's generators back as they were before the block.

    They are left if another of the script's threads may have drawn: it would get its numbers twice.
    It takes about 0.1 ms, which is too long for every step.
    """
    ran_ns = {thread: _cpu_time_ns(thread) for thread in threading.enumerate()}
    saved = [(each, each.get_state()) for each in _generators()]
    try:
        yield
    finally:
        for each, state in saved:
            has_moved = each.comparable(each.get_state()) != each.comparable(state)
            if not has_moved:
                continue
            threads = {*ran_ns, *threading.enumerate()}
            if not any(_may_have_drawn(thread, ran_ns.get(thread)) for thread in threads):
                each.set_state(state)
