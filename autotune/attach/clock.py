"""The clock seam: counts the script's training steps, and the time that they take."""

import threading
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any

from torch import Tensor

from autotune.runtime import forked
from autotune.runtime.guest import guard

PAUSE = 4.0  # times a usual step: one that takes longer holds evaluation, saving or a rollout
_ADAPTING = 0.2  # how quickly the usual step follows a change
_MOST_IDLE = 8  # turns of others, after which the optimizer or line that marks a step has retired
_MOST_ACCUMULATED = 1024  # backward passes, after which an optimizer is evidently not used


class Clock:
    """A step ends when the first optimizer steps. With no optimizer, it ends with `backward`."""

    def __init__(self) -> None:
        self.steps = 0
        self.step_s = 0.0  # in all steps, less their pauses
        self.last_s = 0.0  # the latest step, whole
        self.data_s = 0.0  # waiting for the training loader, but for each epoch's first batch
        self.backward_s = 0.0  # in the latest eager backward pass
        self.own_s = 0.0  # in our own work, such as checks and recordings
        self.in_tick = False
        self.on_step: Callable[[], None] | None = None
        self.on_backward: Callable[[Tensor], None] | None = None
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.thread: int | None = None  # the first to train. Others run as written
        self._marker: Any = None
        self._idle = self._passes = 0
        self._last = self._usual_s = 0.0

    def is_trainer(self) -> bool:
        if self.thread is None:
            return not forked.is_copy
        return self.thread == threading.get_ident()

    def change_pace(self) -> None:
        self._usual_s = 0.0

    def updated(self, optimizer: Any) -> None:
        self._passes = 0
        self._turn(id(optimizer))

    def differentiated(self, line: Any) -> None:
        self._passes += 1
        if not self.optimizers or self._passes > _MOST_ACCUMULATED:
            self._turn(line)

    def _turn(self, marker: Any) -> None:
        if marker != self._marker:
            self._idle += 1
            if self.steps and self._idle <= _MOST_IDLE:
                return
            self._marker, self.thread = marker, threading.get_ident()
        now = perf_counter()
        took_s, usual_s = now - self._last, self._usual_s
        self.last_s = took_s
        if not usual_s:
            self._usual_s = took_s if self.steps else 0.0
        elif took_s < PAUSE * usual_s:
            self.step_s += took_s
            self._usual_s += _ADAPTING * (took_s - usual_s)
        else:
            self.step_s += usual_s
            self._usual_s *= 1 + _ADAPTING
        self.steps, self._idle, self._last = self.steps + 1, 0, now
        if self.on_step:
            with guard:
                self._tick(self.on_step, now)

    def _tick(self, on_step: Callable[[], None], began: float) -> None:
        self.in_tick = True
        try:
            on_step()
        finally:
            self.in_tick = False
            self._last = perf_counter()
            self.own_s += self._last - began
