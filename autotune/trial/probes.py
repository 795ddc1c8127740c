"""The questions that the study can put to a trial process.

A probe is plain data in the parent, which imports no torch, and a function of the workload in the
child.
"""

from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar, Generic, TypeVar

from autotune.records import (
    Curve,
    DataFacts,
    Setup,
    Split,
    StepFacts,
    Timing,
    Verdict,
    WorkerFacts,
)
from autotune.settings import Settings

T = TypeVar("T")


@dataclass(frozen=True)
class Probe(Generic[T]):
    settings: Settings
    answered_by: ClassVar[str]

    def __call__(self, workload: Any) -> T:
        module, function = self.answered_by.split(".")
        answer: T = getattr(import_module(f"autotune.trial.{module}"), function)(workload, self)
        return answer


@dataclass(frozen=True)
class Describe(Probe[Setup]):
    answered_by = "describing.describe"


@dataclass(frozen=True)
class InspectStep(Probe[StepFacts]):
    answered_by = "describing.inspect_step"


@dataclass(frozen=True)
class InspectData(Probe[DataFacts]):
    answered_by = "reading.inspect"
    seconds: float


@dataclass(frozen=True)
class InspectWorkers(Probe[WorkerFacts]):
    answered_by = "sharing.inspect"
    seconds: float
    may_draw: bool


@dataclass(frozen=True)
class Time(Probe[Timing]):
    answered_by = "timing.measure"
    window_s: float
    floor: float = 0.0  # samples per second, below which the trial is cut short
    rows: int | None = None  # time a cache of only so many rows
    loader_alone: bool = False


@dataclass(frozen=True)
class SplitTime(Probe[Split]):
    answered_by = "timing.split"
    window_s: float
    samples_per_s: float
    rows: int | None = None


@dataclass(frozen=True)
class Rehearse(Probe[Verdict]):
    """Do the hardest batches run: the short last one, and one of the largest samples?"""

    answered_by = "numerics.rehearse"
    largest_row: Any = None


@dataclass(frozen=True)
class Compare(Probe[Verdict]):
    """At the same batch size, do the settings compute what the baseline does?"""

    answered_by = "numerics.compare"
    baseline: Settings


@dataclass(frozen=True)
class CompareUpdate(Probe[Verdict]):
    """Is the gradient of one update the same, however its samples are divided into batches?"""

    answered_by = "numerics.compare_update"
    baseline: Settings


@dataclass(frozen=True)
class Train(Probe[Curve]):
    answered_by = "training.train"
    baseline: Settings
    seed: int
    samples: int
    job_samples: int  # what the scheduler is laid out for
    held_out: int
