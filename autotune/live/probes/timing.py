"""Times some of a script's steps. Each function yields until the next step has ended."""

import math
import os
import statistics
from collections.abc import Generator
from dataclasses import dataclass
from time import perf_counter
from typing import TypeVar

import torch

from autotune.hooks.clock import PAUSE
from autotune.hooks.install import TrainingHooks
from autotune.live.probes import loader_inspection
from autotune.machine import allocator
from autotune.runtime import process

T = TypeVar("T")
Steps = Generator[None, None, T]
_FEWEST_STEPS = 3
_SLOW_STEP_S = 1.0  # of steps that take so long, two will do
_IDLE_STEPS = 6  # with nothing to prepare, after which the calls that are left stay as written
_RECORDING_STEPS = 80  # by which a replay has settled, or has said why it cannot


@dataclass(frozen=True)
class Pace:
    """The seconds that one step takes, in its parts."""

    work_s: float
    wait_s: float  # for the loader
    system_s: float  # of CPU time in the operating system
    backward_s: float
    update_s: float
    cut_short: bool
    page_faults: float = 0.0

    @property
    def total_s(self) -> float:
        return self.work_s + self.wait_s


def warm_up(hooks: TrainingHooks) -> Steps[None]:
    """Wait until each step is replayed, if any is to be, and the workers have begun."""
    yield
    steps = hooks.steps
    idle = 0
    while steps.is_on and idle < _RECORDING_STEPS:
        replays = [replay for replay in steps.replays if not (replay.stopped or replay.problem)]
        waits = any(replay.waits for replay in replays)
        idle = 0 if waits else idle + 1
        # A short last batch waits for nothing, so one step says too little.
        if steps.replays and idle > 1 and all(r.replays > r.recordings for r in replays):
            break
        yield
    yield from _until_models_are_served(hooks)
    loader = hooks.loaders.training
    for _ in range(_RECORDING_STEPS):  # a change of workers may wait for a check
        if loader is None or math.isinf(loader.check_due):
            break
        yield
    for _ in range(loader.reader.settings.active_workers if loader and loader.reader else 0):
        yield


def _until_models_are_served(hooks: TrainingHooks) -> Steps[None]:
    """Wait until a step has had its settings from the model's call, with nothing to prepare."""
    models = hooks.models
    idle = 0
    for _ in range(_RECORDING_STEPS):
        if not models.is_on or idle >= _IDLE_STEPS:
            return
        prepared = models.preparations
        before = models.coverage.copy()
        yield
        idle = idle + 1 if models.preparations == prepared else 0
        step = models.coverage.since(before)
        if idle and step.reached and step.reached == step.calls:
            return


def preparations(hooks: TrainingHooks) -> int:
    """Return a count that grows with each step that is slow because it records or compiles."""
    return hooks.steps.recordings + hooks.models.preparations


def measure(
    hooks: TrainingHooks, device: torch.device, window_s: float, most_s: float
) -> Steps[Pace]:
    """Time the coming steps for about `window_s`, and return their pace.

    The timing is cut short if even the fastest step takes more than `most_s`. Evaluation and saving
    are left out, and each epoch's start is spread over its batches.
    """
    clock = hooks.clock
    loaders = hooks.loaders
    loader = hooks.loaders.training
    settings = loader.reader.settings if loader and loader.reader else None
    workers = settings.num_workers if settings else 0
    process.synchronize(device)
    work: list[float] = []
    backward: list[float] = []
    update: list[float] = []
    data_s = clock.data_s
    starts_s = loaders.starts_s
    system_s = os.times().system
    faults = allocator.page_faults()
    first_data_s = data_s
    batches = loader.batches if loader else 0
    spent_s = 0.0
    is_too_slow = False
    while True:
        yield
        work.append(clock.last_s - (clock.data_s - data_s) - (loaders.starts_s - starts_s))
        backward.append(clock.backward_s)
        update.append(clock.update_s)
        data_s = clock.data_s
        starts_s = loaders.starts_s
        spent_s += min(work[-1], PAUSE * work[0])
        count = len(work)
        total_s = spent_s + data_s - first_data_s
        is_enough = count >= _FEWEST_STEPS or (count > 1 and total_s > count * _SLOW_STEP_S)
        if is_enough and count >= 2 * workers and count % max(workers, 1) == 0:
            fastest_s = min(work) + (data_s - first_data_s) / count
            is_too_slow = total_s > window_s / 3 and fastest_s > most_s
            if is_too_slow or total_s >= window_s:
                break
    began = perf_counter()
    process.synchronize(device)
    queued_s = perf_counter() - began
    # Not the median, since a rollout may come before most of the steps that were timed.
    usual_s = sorted(work)[count // 4]
    # On a GPU, a step that reads a value waits for all those before it, and so is no pause.
    longest_s = PAUSE * usual_s if device.type == "cpu" else max(window_s, PAUSE * usual_s)
    work_s = sum(each if each < longest_s else usual_s for each in work) + queued_s
    wait_s = data_s - first_data_s
    if loader and workers and settings and not settings.persistent_workers:
        wait_s += loader.start_s * (loader.batches - batches) / loader.length
    system_s = os.times().system - system_s
    return Pace(
        work_s=work_s / count,
        wait_s=wait_s / count,
        system_s=system_s / count,
        backward_s=statistics.median(backward),
        update_s=statistics.median(update),
        cut_short=is_too_slow,
        page_faults=(allocator.page_faults() - faults) / count,
    )


class FullCache:
    """Predicts the wait for a batch once the cache is full.

    Until a cache is full, the wait for a batch is not what it will be.
    """

    def __init__(self, hooks: TrainingHooks) -> None:
        self._hooks = hooks
        self._batch_s: dict[str, float | None] = {}

    def wait_s(self, work_s: float, batches_per_step: float) -> float | None:
        """Return a step's wait with a full cache, or None if the wait that was measured stands."""
        watched = self._hooks.loaders.training
        reader = watched.reader if watched else None
        loader = watched.loader() if watched else None
        if not reader or loader is None or not reader.is_filling:
            return None
        mode = reader.settings.cache
        workers = reader.settings.active_workers
        if mode not in self._batch_s:
            self._batch_s[mode] = loader_inspection.cached_batch_s(loader, mode)
        batch_s = self._batch_s[mode]
        if batch_s is None:
            return None
        reading_s = batch_s * batches_per_step
        return max(0.0, reading_s / workers - work_s) if workers else reading_s
