"""The ways to train. Each runs until its observer stops it."""

import enum
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from autotune.errors import ConfigError
from autotune.runtime import distributed, nest, optimizers, process
from autotune.runtime.step import TrainStep, make_step
from autotune.settings import Settings
from autotune.trial import references
from autotune.trial.faults import Rejected
from autotune.trial.workload import Workload


class Stopped(Exception):
    """Breaks out of a trainer."""


class Next(enum.IntEnum):
    STEP = 0
    EPOCH = 1
    STOP = 2


class Observer:
    """`samples` counts all that the loop has delivered in this process."""

    def on_step(self, samples: int, output: Any) -> Next:
        raise NotImplementedError

    def on_epoch_end(self, samples: int) -> Next:
        return Next.EPOCH

    def held_out_loss(self, fresh: bool) -> float:
        """For a plateau scheduler."""
        return 0.0


class Repeated:
    """Batches that are already on the device, in place of a loader."""

    def __init__(self, batches: list[Any], size: int, rounds: int = 1) -> None:
        self._batches, self._size, self._rounds = batches, size, rounds
        self.delivered = 0

    def __len__(self) -> int:
        return len(self._batches) * self._rounds

    def __iter__(self) -> Iterator[Any]:
        for _ in range(self._rounds):
            for batch in self._batches:
                self.delivered += self._size
                yield nest.mapped(Tensor.clone, batch)  # the step may change it


@dataclass
class Run:
    """What to train. A loop leaves its step here, so that a later run can start warm."""

    workload: Workload
    settings: Settings
    model: nn.Module
    data: Any  # a dataset, or `Repeated`
    batches: int = 0  # the length that schedulers are laid out for; by default, very long
    loader_changes: dict[str, Any] | None = None
    step: Any = None
    schedules: "list[Schedule] | None" = None

    def __post_init__(self) -> None:
        self.batches = self.batches or 100 * max(
            self.workload.epoch_batches(self.settings) or 0, 3000
        )

    @property
    def updates(self) -> int:
        per_epoch = self.workload.epoch_batches(self.settings) or self.batches
        return math.ceil(self.batches / per_epoch * math.ceil(per_epoch / self.settings.accumulate))

    @property
    def epochs(self) -> int:
        per_epoch = self.workload.epoch_batches(self.settings)
        return (
            math.ceil(self.batches / per_epoch) if per_epoch else self.workload.config.epochs or 1
        )

    @property
    def recordings(self) -> int:
        replay = getattr(self.step, "replay", None)
        return replay.recordings if replay else 0

    def loader(self) -> Any:
        if isinstance(self.data, Repeated):
            return self.data
        return self.workload.loader(self.settings, self.data, **self.loader_changes or {})


Loop = Callable[[Run, Observer], None]


class Count:
    """The samples that a trainer has had, worked out from its steps."""

    def __init__(self, run: Run) -> None:
        workload, self._size = run.workload, float(run.settings.batch_size)
        self._before = self._in_epoch = 0.0
        self._epoch = math.inf
        if workload.epoch_samples and not isinstance(run.data, Repeated):
            self._epoch = workload.epoch_samples / distributed.world_size()
            if workload.options(run.settings.batch_size).get("batch_sampler") is not None:
                self._size = self._epoch / (workload.epoch_batches(run.settings) or 1)

    def step(self) -> int:
        self._in_epoch = min(self._in_epoch + self._size, self._epoch)
        return round(self._before + self._in_epoch)

    def epoch(self) -> int:
        self._before, self._in_epoch = self._before + self._in_epoch, 0
        return round(self._before)


@dataclass
class Schedule:
    scheduler: Any
    each_update: bool
    left: int  # OneCycleLR refuses to go beyond its end

    def advance(self, observer: Observer) -> None:
        self.left -= 1
        if isinstance(self.scheduler, ReduceLROnPlateau):
            loss = observer.held_out_loss(fresh=not self.each_update)
            self.scheduler.step(loss if self.scheduler.mode == "min" else -loss)
        elif self.left > 0:
            self.scheduler.step()


def optimizer_for(run: Run) -> tuple[torch.optim.Optimizer, list[Schedule]]:
    workload, config = run.workload, run.workload.config
    schedules = []
    if workload.configures_optimizer(run.model):
        from autotune.trial import in_lightning

        optimizer, found = in_lightning.configure(run.model)
        optimizers.scale_lr(optimizer, run.settings, [scheduler for scheduler, _ in found])
        for scheduler, each_update in found:
            schedules.append(
                Schedule(scheduler, each_update, getattr(scheduler, "total_steps", 2**62))
            )
    else:
        optimizer = workload.optimizer(run.model, run.settings.lr)
    if config.scheduler and not isinstance(run.data, Repeated):
        each_update = config.scheduler_interval == "update"
        total = run.updates if each_update else run.epochs
        scheduler = references.call("scheduler", config.scheduler, optimizer, total)
        if getattr(scheduler, "optimizer", optimizer) is not optimizer:
            raise ConfigError(
                "scheduler: belongs to another optimizer. Give a function `f(optimizer, total)`."
            )
        schedules.append(Schedule(scheduler, each_update, total))
    return optimizer, schedules


def _drive(run: Run, observer: Observer) -> None:
    step, loader, on_step = run.step, run.loader(), observer.on_step
    each_update = [schedule for schedule in run.schedules or () if schedule.each_update]
    each_epoch = [schedule for schedule in run.schedules or () if not schedule.each_update]
    verdict = Next.EPOCH
    while verdict != Next.STOP:
        before = loader.delivered
        for batch in loader:
            output = step(batch)
            if each_update and step.updated:
                for schedule in each_update:
                    schedule.advance(observer)
            if verdict := on_step(loader.delivered, output):
                break
        if problem := getattr(step, "problem", "") or getattr(loader, "cache_problem", ""):
            raise Rejected(problem)
        if loader.delivered == before:
            raise ValueError(f"an epoch has no batch of {run.settings.batch_size} samples")
        if verdict != Next.STOP:
            leftover = isinstance(step, TrainStep) and step.flush()
            for schedule in each_epoch + each_update * leftover:
                schedule.advance(observer)
            verdict = observer.on_epoch_end(loader.delivered)


def with_make_step(run: Run, observer: Observer) -> None:
    """Also stands for a hand-written loop, given only the settings that such a loop can apply."""
    workload, settings = run.workload, process.apply(run.settings)
    if run.step is None:
        device = process.device_of(settings)
        optimizer, run.schedules = optimizer_for(run)
        step, clip_norm = workload.step(run.model, device), workload.config.clip_norm
        run.step = make_step(run.model, optimizer, settings, step=step, clip_norm=clip_norm)
    _drive(run, observer)


def with_update(run: Run, observer: Observer) -> None:
    settings, reference = process.apply(run.settings), run.workload.config.update
    if run.step is None and reference:
        update = references.call("update", reference, run.model.to(process.device_of(settings)))
        precision = process.autocast(settings)

        def step(batch: Any) -> Any:
            with precision:
                return update(batch)

        run.step = step
    _drive(run, observer)


def loader_alone(run: Run, observer: Observer) -> None:
    process.apply(run.settings)
    run.step = id
    _drive(run, observer)


def loop_of(workload: Workload) -> Loop:
    if workload.config.loop in ("lightning", "transformers"):
        loop: Loop = import_module(f"autotune.trial.in_{workload.config.loop}").in_trainer
        return loop
    return with_update if workload.config.update else with_make_step
