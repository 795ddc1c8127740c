"""Samples the script's stack on a timer, to tell its phases apart and to find its slowest lines."""

import _thread
import signal
import sys
import threading
import time
import types
from collections import Counter
from typing import Any

import torch

from autotune.attach import loaders, models, steps, updates
from autotune.attach.regions import Region
from autotune.records import Timeline
from autotune.runtime import source
from autotune.runtime.draws import OUR_THREAD

PHASES = ("data", "forward", "backward", "update", "evaluation", "rest")
_INTERVAL_S = 0.002
_SWITCH_S = 0.0001  # for which Python code can keep the timer's thread waiting
# Signals that programs leave alone. None is sent: Python is only told to call the handler.
_SPARE = [getattr(signal, name) for name in ("SIGURG", "SIGFPE") if hasattr(signal, name)]
_LEAST_SHARE, _MOST_LINES = 0.03, 6
_BY_FILE = {
    loaders.__file__: "data",
    models.__file__: "forward",
    steps.__file__: "backward",
    updates.__file__: "update",
    torch.nn.modules.module.__file__: "forward",
}
_CALLS = "_call_impl", "_through", "__next__", "iterate", "timed", "step", "zero_grad"


def _in_a_region(frame: types.FrameType) -> bool:
    file, line = frame.f_code.co_filename, frame.f_lineno
    chosen = (region for region in Region.every if region.site.chosen is region)
    return any(line in r.lines and r.function.__code__.co_filename == file for r in chosen)


class Sampler:
    """A handler waits for a call into C to end, so a sample counts for the time since the last."""

    def __init__(self) -> None:
        self._phases: Any = Counter()  # seconds, as in the next
        self._lines: Any = Counter()
        self._phase, self._last = "rest", time.perf_counter()
        self._is_sampling = False
        self._stopped = threading.Event()
        self._timer: threading.Thread | None = None
        self._switch_s = sys.getswitchinterval()
        free = [number for number in _SPARE if signal.getsignal(number) == signal.SIG_DFL]
        if free and threading.current_thread() is threading.main_thread():
            self._signal = free[0]
            signal.signal(self._signal, self._sample)
            sys.setswitchinterval(_SWITCH_S)
            self._timer = threading.Thread(target=self._tick, name=OUR_THREAD, daemon=True)
            self._timer.start()

    def _tick(self) -> None:
        while not self._stopped.wait(_INTERVAL_S):
            _thread.interrupt_main(self._signal)

    def _sample(self, _: int, frame: types.FrameType | None) -> None:
        if not self._is_sampling:
            self._is_sampling = True
            try:
                self._count(frame)
            finally:
                self._is_sampling = False

    def _count(self, frame: types.FrameType | None) -> None:
        took_s, phases, line = time.perf_counter() - self._last, [], None
        while frame:
            code = frame.f_code
            if code.co_name in _CALLS and code.co_filename in _BY_FILE:
                phases.append(_BY_FILE[code.co_filename])
            elif source.is_users(code.co_filename):
                line = line or (code.co_filename, frame.f_lineno or code.co_firstlineno)
                phases += ["forward"] if _in_a_region(frame) else []
            frame = frame.f_back
        phase = "data" if "data" in phases else next(iter(phases), "rest")
        evaluating = phase in ("data", "forward") or self._phase == "evaluation"
        if not torch.is_grad_enabled() and evaluating and phase not in ("backward", "update"):
            phase = "evaluation"
        self._phase = phase
        self._phases[phase] += took_s
        if line:
            self._lines[(*line, phase)] += took_s
        self._last = time.perf_counter()

    def stop(self, steps: int) -> Timeline:
        if self._timer:
            self._stopped.set()
            self._timer.join()
            self._timer = None
            sys.setswitchinterval(self._switch_s)
            if threading.current_thread() is threading.main_thread():
                signal.signal(self._signal, signal.SIG_DFL)
        total_s = float(self._phases.total())
        lines = [
            (source.place(file, number), phase, seconds / total_s)
            for (file, number, phase), seconds in self._lines.most_common(_MOST_LINES)
            if seconds > _LEAST_SHARE * total_s
        ]
        phases = {name: self._phases[name] / total_s for name in PHASES} if total_s else {}
        return Timeline(phases, tuple(lines), steps, total_s)
