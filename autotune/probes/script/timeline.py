"""Samples the script's stack on a timer, to tell its phases apart and to find its slowest lines."""

import signal
import threading
import time
import types
from collections import Counter
from typing import Any

import torch

from autotune.attach import loaders, steps, updates
from autotune.attach.regions import Region
from autotune.records import Timeline
from autotune.runtime import source

PHASES = ("data", "forward", "backward", "update", "evaluation", "rest")
_INTERVAL_S = 0.002
_LEAST_SHARE, _MOST_LINES = 0.03, 6
_BY_FILE = {
    loaders.__file__: "data",
    steps.__file__: "backward",
    updates.__file__: "update",
    torch.nn.modules.module.__file__: "forward",
}
_CALLS = "_call_impl", "__next__", "iterate", "timed", "step", "zero_grad"


def _in_a_region(frame: types.FrameType) -> bool:
    file, line = frame.f_code.co_filename, frame.f_lineno
    chosen = (region for region in Region.every if region.site.chosen is region)
    return any(line in r.lines and r.function.__code__.co_filename == file for r in chosen)


class Sampler:
    """A signal waits for a call into C to end, so a sample counts for the time since the last."""

    def __init__(self) -> None:
        self._phases: Any = Counter()  # seconds, as in the next
        self._lines: Any = Counter()
        self._phase, self._last = "rest", time.perf_counter()
        self._handler: Any = None
        free = hasattr(signal, "setitimer") and signal.getsignal(signal.SIGALRM) == signal.SIG_DFL
        self.works = free and threading.current_thread() is threading.main_thread()
        if self.works:
            signal.signal(signal.SIGALRM, self._sample)
            signal.siginterrupt(signal.SIGALRM, False)
            signal.setitimer(signal.ITIMER_REAL, _INTERVAL_S)

    def _sample(self, _: int, frame: types.FrameType | None) -> None:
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
        if self.works:
            signal.setitimer(signal.ITIMER_REAL, _INTERVAL_S)

    def stop(self, steps: int) -> Timeline:
        if self.works:
            self.works = False
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
        total_s = float(self._phases.total())
        lines = [
            (source.place(file, number), phase, seconds / total_s)
            for (file, number, phase), seconds in self._lines.most_common(_MOST_LINES)
            if seconds > _LEAST_SHARE * total_s
        ]
        phases = {name: self._phases[name] / total_s for name in PHASES} if total_s else {}
        return Timeline(phases, tuple(lines), steps, total_s)
