"""Samples the training thread's stack from a thread of its own."""

import ctypes
import sys
import threading
from itertools import chain
from operator import attrgetter
from time import perf_counter
from typing import NamedTuple

from autotune.machine.thread_stack import RawStack, stack_of
from autotune.profiler.calls import Call, ModuleCalls
from autotune.profiler.device import Device
from autotune.runtime.draws import OUR_THREAD

_INTERVAL_S = 0.003
_SWITCH_S = 2e-6  # for which Python code can keep the sampler waiting
_LOOK_S = 0.001  # for which a look can keep the training thread waiting
_PR_SET_TIMERSLACK = 29  # from linux/prctl.h
_LATEST_CALL = attrgetter("latest", "latest.is_running", "latest.backward_passes")


def _make_timeouts_exact() -> None:
    """Have Linux end this thread's waits on time, and not up to 50 µs later.

    A thread asks for the interpreter's lock only after it has waited the whole switch interval.
    Each small tensor operation frees the lock for an instant, which starts that wait anew. With a
    longer wait, the sampler gets the lock only in long operations, and misses the Python between.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(1))  # nanoseconds


class Moment(NamedTuple):
    """One look at the training thread, which stands for the time since the last."""

    seconds: float
    stack: RawStack
    modules: tuple[int, ...]
    call: Call | None  # the latest of a model
    is_inside_call: bool
    backward_passes: int  # of that call, so far
    is_device_busy: bool
    is_draining: bool


class Sampler:
    """Collects moments of the calling thread, from its creation until `stop`, or for `longest_s`.

    A call into C that holds the interpreter's lock delays the sampler until it returns. The line
    is then still the same, and the moment counts for the whole wait.
    """

    def __init__(self, calls: ModuleCalls, device: Device, longest_s: float) -> None:
        self._ends_at = perf_counter() + longest_s
        self._calls = calls
        self._device = device
        self._trainer = threading.get_ident()
        self._running = threading.Lock()  # unlike an event, it runs no Python code on waking
        self._running.acquire()
        self._switch_s = sys.getswitchinterval()
        self._stacks: dict[RawStack, RawStack] = {}  # one copy of each
        self.moments: list[Moment] = []
        sys.setswitchinterval(_SWITCH_S)
        self._thread = threading.Thread(target=self._run, name=OUR_THREAD, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        _make_timeouts_exact()
        last = perf_counter()
        while not self._running.acquire(timeout=_INTERVAL_S) and last < self._ends_at:
            sys.setswitchinterval(_LOOK_S)
            now = perf_counter()
            self.moments.append(self._look(now - last))
            last = now
            sys.setswitchinterval(_SWITCH_S)
        self._calls.thread = None
        sys.setswitchinterval(self._switch_s)

    def _look(self, seconds: float) -> Moment:
        modules: list[int] = []
        states: list[tuple[Call | None, bool, int]] = [(None, False, 0)]
        reads = chain(
            map(modules.append, self._calls.running),
            map(states.append, map(_LATEST_CALL, [self._calls] if self._calls.latest else [])),
        )
        stack = stack_of(self._trainer, alongside=reads)
        call, is_inside_call, backward_passes = states[-1]
        return Moment(
            seconds=seconds,
            stack=self._stacks.setdefault(stack, stack),
            modules=tuple(modules),
            call=call,
            is_inside_call=is_inside_call,
            backward_passes=backward_passes,
            is_device_busy=self._device.is_busy(),
            is_draining=self._device.is_draining,
        )

    def stop(self) -> None:
        """End the thread, which gives Python its switch interval back."""
        self._running.release()
        self._thread.join()
