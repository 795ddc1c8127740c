"""Times the whole job, and its parts alone."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import Subset

from autotune._torch import dynamo
from autotune.errors import Rejected
from autotune.machine.usage import Meter
from autotune.measure.requests import MeasureParts, MeasureThroughput
from autotune.records import Split, Timing, Usage
from autotune.runtime import distributed, process, tree
from autotune.runtime.data.loader import Loader
from autotune.runtime.data.witness import READ_AGAIN_FIRST
from autotune.runtime.event_timer import CudaEventTimer
from autotune.settings import LOADING, Settings
from autotune.trial import loops
from autotune.trial.loops import plain
from autotune.trial.probes.stopwatch import BriefStopwatch, Stopwatch
from autotune.trial.run import Observer, Repeated, Run
from autotune.trial.workload import Workload, seed

_WARM_RUNS = 4
_YOUNG_UPDATES = 100  # a moment with no gradient takes several hundred to become denormal
_PART_WINDOW = 0.7  # a part alone is steadier than the whole
_SMALL_MODEL_BYTES = 64 * 2**20
_RECORDING_WARM_STEPS = 4  # for a new step that is compiled or captured
_ENDLESS_ROUNDS = 100_000
_COPY_REPEATS = 5
_PLAIN_ORDER = {"sampler": None, "batch_sampler": None}


class Part(Subset[Any]):
    """Rows from all over the dataset, for a cache that would take too long to fill."""


def _lagging_clock(
    timer: CudaEventTimer, world_size: int, samples: int
) -> tuple[float, float] | None:
    """Return the time and all ranks' samples at the timer's previous mark, if there is one."""
    if (mark := timer.last_completed(samples)) is None:
        return None
    now, count = distributed.mean(*mark)
    return now, count * world_size


def _time(
    run: Run,
    loop: Callable[[Run, Observer], None],
    window_s: float,
    floor: float = 0.0,
    brief: bool = False,
) -> Timing:
    """Run the loop under a stopwatch, and return its throughput and what it used.

    Args:
        floor: The samples per second below which the timing is cut short.
        brief: Whether to time only one update, where the settings allow that.
    """
    settings = run.settings
    world_size = distributed.world_size()
    device = process.device_of(settings)
    meters: list[Meter] = []
    usages: list[Usage] = []

    def clock(samples: int) -> tuple[float, float]:
        now, count = distributed.mean(timer.now(), samples)
        return now, count * world_size

    def start_meter() -> None:
        meters.append(Meter(process.gpu_uuid(device)))

    def read_meter() -> None:
        reserved = run.workload.gpu_peak_bytes(settings)
        usages.append(replace(meters[-1].read(), gpu_reserved_bytes=reserved))

    is_recorded = settings.cuda_graph or settings.compile != "none"
    warm_steps = _RECORDING_WARM_STEPS if is_recorded and run.step is None else 1
    is_repeated = isinstance(run.data, Repeated)
    timer = CudaEventTimer(device)
    workers = 0 if is_repeated else settings.active_workers
    worker_steps = 2 * workers if settings.persistent_workers else 0
    stopwatch: Stopwatch | BriefStopwatch
    if brief and not (workers or is_recorded or run.workload.stream):
        cold_steps = settings.accumulate if run.step is None else 0
        stopwatch = BriefStopwatch(
            clock,
            warm_steps=cold_steps,
            steps=settings.accumulate,
            floor=floor,
            on_begin=start_meter,
            on_end=read_meter,
        )
    else:
        stopwatch = Stopwatch(
            settings if workers else settings.replace(num_workers=0, persistent_workers=False),
            clock,
            window_s,
            None if is_repeated else run.workload.epoch_samples,
            # An optimizer sets itself up in its first update, and a worker in its first batches.
            warm_steps=max(warm_steps, settings.accumulate, worker_steps),
            cold=run.step is None,
            floor=floor,
            recordings=lambda: run.recordings,
            on_begin=start_meter,
            on_end=read_meter,
            lagging=partial(_lagging_clock, timer, world_size) if timer.is_async else None,
        )
    loop(run, stopwatch)
    return Timing(
        stopwatch.samples_per_s, stopwatch.setup_s, cut_short=stopwatch.cut_short, usage=usages[0]
    )


def _warm_run(workload: Workload, settings: Settings, data: Any) -> Run:
    """Return a run of these settings on `data`, reusing an earlier one with the same step.

    A small model on a CPU stays ready for the next trial, while it is young. One that has trained
    for long need not run at a fresh script's speed: its optimizer's state can fill with denormal
    numbers. A compiled step stays, since it is expensive to set up again.
    """
    loader_side = dict.fromkeys(LOADING)
    key = ("run", *(settings.model_dump() | loader_side).values())
    run: Run | None = workload.kept.pop(key, None)
    if run is None or (run.updates_made > _YOUNG_UPDATES and settings.compile == "none"):
        seed(0)
        dynamo.configure_for_trials(workload.collates)
        run = Run(workload, settings, workload.new_model(), data)
    run.settings = settings
    run.data = data
    run.loader_changes = None
    sized = [p for p in run.model.parameters() if not torch.nn.parameter.is_lazy(p)]
    is_small = settings.device == "cpu" and sum(p.nbytes for p in sized) < _SMALL_MODEL_BYTES
    if is_small and not workload.config.supports.trainer:
        workload.kept[key] = run
        for old in [key for key in workload.kept if key[0] == "run"][:-_WARM_RUNS]:
            del workload.kept[old]
    return run


def _fill_cache(workload: Workload, settings: Settings, rows: int | None) -> tuple[Any, float]:
    """Fill the settings' cache, and return the data to time and the seconds that a fill takes.

    With `rows`, the data is only so many rows, and the seconds are extrapolated to the whole
    dataset. They are 0 if nothing had to be filled.
    """
    dataset = workload.dataset
    if settings.cache == "none":
        return dataset, 0.0
    total_rows = len(dataset)
    if rows:
        dataset = Part(dataset, [row * total_rows // rows for row in range(rows)])
    every_row = {"sampler": range(len(dataset)), "batch_sampler": None}
    loader = workload.loader(settings, dataset, **every_row, shuffle=False, drop_last=False)
    began = time.perf_counter()
    if loader.cache_problem:
        raise Rejected(loader.cache_problem)
    has_unread_prefix = loader.prefixed is not None and not loader.prefixed.epochs
    if not has_unread_prefix and (not loader.cache or loader.cache.complete):
        return dataset, 0.0
    _read_epoch(loader)
    fill_s = (time.perf_counter() - began) * total_rows / len(dataset)
    _read_epoch(loader)  # rows are read again before the first is served
    return dataset, fill_s * (1 + min(1, READ_AGAIN_FIRST / total_rows))


def _read_epoch(loader: Loader) -> None:
    """Read the loader to its end, and raise `Rejected` if its cache finds a problem."""
    for _ in loader:
        if loader.cache_problem:
            break
    if loader.cache_problem:
        raise Rejected(loader.cache_problem)


def _loader_alone(
    workload: Workload, settings: Settings, window_s: float, rows: int | None
) -> Timing:
    """Time the loader with no step."""
    if settings.cache != "device":  # the copy is timed apart
        settings = settings.replace(device="cpu", cuda_graph=False)
    data, _ = _fill_cache(workload, settings, rows)
    changes = _PLAIN_ORDER if isinstance(data, Part) else None
    run = Run(workload, settings, torch.nn.Module(), data, loader_changes=changes)
    return _time(run, plain.loader_alone, window_s)


def measure(workload: Workload, request: MeasureThroughput) -> Timing:
    """Time the job, or only its loader, under the request's settings."""
    settings = request.settings
    if request.loader_alone:
        return _loader_alone(workload, settings, request.window_s, request.rows)
    workload.reset_gpu_peak(settings)
    data, fill_s = _fill_cache(workload, settings, request.rows)
    run = _warm_run(workload, settings, data)
    is_part = isinstance(data, Part)
    if is_part:
        run.loader_changes = _PLAIN_ORDER
    train = loops.loop_of(workload).train
    timing = _time(run, train, request.window_s, floor=request.floor, brief=request.brief)
    return replace(timing, fill_s=fill_s, extrapolated=is_part)


def _step_s(workload: Workload, settings: Settings, window_s: float) -> float:
    """Return the seconds of one step, on a batch that is already on the device."""
    batch = workload.on_device(workload.batches(settings, 1)[0], settings)
    run = _warm_run(workload, settings, Repeated([batch], settings.batch_size, _ENDLESS_ROUNDS))
    rate = _time(run, loops.loop_of(workload).train, window_s).samples_per_s
    return settings.batch_size * distributed.world_size() / rate


def _copy_s(workload: Workload, settings: Settings) -> float:
    """Return the seconds that copying one batch to the device takes, at best."""
    device = process.device_of(settings)
    if device.type == "cpu" or settings.cache == "device":
        return 0.0
    batch = workload.batches(settings, 1)[0]
    times = []
    if settings.pin_memory and settings.on_cuda:
        batch = tree.mapped(lambda t: t.pin_memory() if t.is_cpu else t, batch)
    for _ in range(_COPY_REPEATS):
        began = time.perf_counter()
        tree.to_device(batch, device)
        process.synchronize(device)
        times.append(time.perf_counter() - began)
    return min(times)


def _other_batch_size(size: int) -> int:
    """Return a second size to time the step at, which shows how its time grows with the batch."""
    if size == 2:
        return 1
    return max(2, size // 4)


def split(workload: Workload, request: MeasureParts) -> Split:
    """Time the loader, the copy and the step, each alone."""
    request = replace(request, window_s=_PART_WINDOW * request.window_s)
    settings = request.settings
    size = settings.batch_size
    batch_samples = size * distributed.world_size()
    loader_timing = _loader_alone(workload, settings, request.window_s, request.rows)
    loader_s = batch_samples / loader_timing.samples_per_s
    total_s = batch_samples / request.samples_per_s
    copy_s = _copy_s(workload, settings)
    if request.brief and loader_s + copy_s < total_s / 2:  # the step is the rest
        waiting_s = 0.0 if settings.active_workers else loader_s + copy_s
        return Split(loader_s, copy_s, total_s - waiting_s, total_s, size)
    step_s = _step_s(workload, settings, request.window_s)
    fixed_s = None
    if settings.compile == "none" and not workload.own_batches:
        other_size = _other_batch_size(size)
        with suppress(RuntimeError, ValueError, AssertionError):  # a step that insists on its size
            other_s = _step_s(workload, settings.replace(batch_size=other_size), request.window_s)
            per_sample_s = (step_s - other_s) / (size - other_size)
            fixed_s = min(step_s, max(0.0, step_s - per_sample_s * size))
    return Split(loader_s, copy_s, step_s, total_s, size, fixed_s)
