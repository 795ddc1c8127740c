"""Samples the training thread's stack from a thread of its own."""

import ctypes
import sys
import threading
from time import perf_counter
from typing import NamedTuple

from autotune.profiler import stacks
from autotune.profiler.calls import Call, ModuleCalls
from autotune.profiler.device import Device
from autotune.runtime.draws import OUR_THREAD

_INTERVAL_S = 0.003
_SWITCH_S = 2e-6  # for which Python code can keep the sampler waiting
_PR_SET_TIMERSLACK = 29  # from linux/prctl.h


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
    stack: stacks.RawStack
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
        self._stopped = threading.Event()
        self._switch_s = sys.getswitchinterval()
        self._stacks: dict[stacks.RawStack, stacks.RawStack] = {}  # one copy of each
        self.moments: list[Moment] = []
        sys.setswitchinterval(_SWITCH_S)
        self._thread = threading.Thread(target=self._run, name=OUR_THREAD, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        _make_timeouts_exact()
        last = perf_counter()
        while not self._stopped.wait(_INTERVAL_S) and last < self._ends_at:
            now = perf_counter()
            self._look(now - last)
            last = now
        self._calls.thread = None
        sys.setswitchinterval(self._switch_s)

    def _look(self, seconds: float) -> None:
        stack = stacks.capture(sys._current_frames().get(self._trainer))  # before it moves on
        call = self._calls.latest
        modules = tuple(self._calls.running)
        is_inside_call = bool(call and call.is_running)
        backward_passes = call.backward_passes if call else 0
        moment = Moment(
            seconds=seconds,
            stack=self._stacks.setdefault(stack, stack),
            modules=modules,
            call=call,
            is_inside_call=is_inside_call,
            backward_passes=backward_passes,
            is_device_busy=self._device.is_busy(),
            is_draining=self._device.is_draining,
        )
        self.moments.append(moment)

    def stop(self) -> None:
        """End the thread, which gives Python its switch interval back."""
        self._stopped.set()
        self._thread.join()
