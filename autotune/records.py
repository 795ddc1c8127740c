"""Plain data that passes between the trial process, the search and the reports.

A saved search holds `Facts` and `Trial` by their fields' names. Give a new field a default, and
rename none.
"""

import math
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from autotune import units
from autotune.capabilities import LOOPS, Capabilities
from autotune.errors import Cause
from autotune.settings import Settings

FailureKind = Literal["out_of_memory", "timeout", "crash", "error", "rejected"]
Bottleneck = Literal["data", "transfer", "overhead", "compute", "evaluation", "rollout", "rest"]
_MOST_LEFT_AFTER_PREFIX = 0.8  # of a sample's time, for a prefix cache to be worthwhile
BUSY = 0.3  # of the cores or the GPU: other work that takes more disturbs a timing
SLOW_STEP_S = 0.5  # one such step is a steady measurement, and a minute holds few of them
# All that autotune costs a script's run comes out of these two.
ALLOWED_OF_THE_RUN = 0.03
ALLOWED_OF_THE_SAVINGS = 0.25
LEAST_ROUNDING_GAIN = 1.03  # of a script's whole run, for a setting that changes its rounding
LEAST_SAVED_SHARE = 1 - 1 / LEAST_ROUNDING_GAIN  # the same, as a share of the run's time
CACHE_ROOM = 0.6  # of the free memory. The job needs the rest


@dataclass(frozen=True)
class Failure:
    """Why a request to a runner got no answer, or was refused."""

    kind: FailureKind
    reason: str
    details: str = ""  # the user's traceback, or the last output of a process that died
    cause: Cause = Cause.OTHER


@dataclass(frozen=True)
class Usage:
    """What a measurement consumed. `None` is a figure that this machine does not give."""

    core_percent: tuple[float, ...] = ()
    memory_bytes: int = 0
    gpu_percent: float | None = None
    gpu_memory_bytes: int | None = None
    gpu_watts: float | None = None
    gpu_reserved_bytes: int = 0  # PyTorch's own peak
    other_load: float = 0.0  # the share of the job's cores that other programs took
    paging_share: float = 0.0  # of the time, spent by the kernel on handing out fresh memory


@dataclass(frozen=True)
class Timing:
    """The measured speed of some settings, and what they cost to set up."""

    samples_per_s: float
    setup_s: float = 0.0  # paid once: compiling, recording, starting persistent workers
    fill_s: float = 0.0  # paid once: reading every row into the cache
    cut_short: bool = False
    extrapolated: bool = False
    usage: Usage = field(default_factory=Usage)


@dataclass(frozen=True)
class Trial:
    """One candidate's settings, and how its timing ended."""

    settings: Settings
    status: Literal["ok", "pruned"] | FailureKind
    finished_at: datetime
    reason: str = ""
    timing: Timing | None = None
    cause: Cause = Cause.OTHER

    @classmethod
    def of(cls, settings: Settings, result: Timing | Failure) -> "Trial":
        """Return the trial that has just ended with this result."""
        now = datetime.now().astimezone()
        if isinstance(result, Failure):
            return cls(settings, result.kind, now, result.reason, cause=result.cause)
        if result.cut_short:
            return cls(settings, "pruned", now, "far slower than the best so far", result)
        return cls(settings, "ok", now, timing=result)

    @property
    def samples_per_s(self) -> float | None:
        return self.timing.samples_per_s if self.timing else None


@dataclass(frozen=True)
class Setup:
    """The job and the machine, as the trial process finds them."""

    identity: dict[str, Any] = field(default_factory=dict)
    sources: str = ""  # a digest of the user's files
    implied: dict[str, Any] = field(default_factory=dict)  # settings read from the user's objects
    assumed: tuple[str, ...] = ()  # in words, what was assumed as the config does not say
    rows: int | None = None
    epoch_samples: int | None = None  # over all processes
    stream: bool = False
    shuffles: bool = True
    drops_last: bool = False
    own_batches: bool = False  # a batch sampler, or the dataset, decides the batches
    own_optimizer: bool = False  # the model configures it
    own_update: bool = False  # the user's code steps the optimizers, so there is no one loss
    accelerator: str | None = None
    gpu_uuid: str | None = None
    gpu_capability: tuple[int, int] = (0, 0)
    gpu_room_bytes: int = 0
    cpu_precisions: tuple[str, ...] = ()  # the autocast types that the CPU runs natively
    threads: int = 1
    forks: bool = True
    cannot_spawn: str = ""  # why the user's script could start no workers
    world_size: int = 1
    own_loader: bool = False  # it runs as it is, and each of its batches counts as one sample
    data_module: bool = False  # the dataset is a LightningDataModule's
    accelerate: bool = False  # the user's code imports it, and it prepares only a real DataLoader
    # The settings that this torch or the lack of a compiler rules out, each with the reason.
    unavailable: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class DataFacts:
    """What inspecting the dataset found.

    A field named `no_...` holds the reason why that cannot be used, and is empty if it can.
    """

    in_tensors: bool = False  # a cache needs no filling
    on_device: bool = False
    sample_s: float = 0.0
    sample_bytes: int = 0
    largest_bytes: int = 0
    file_bytes: int = 0  # read from files, for each sample
    ragged: bool = False  # the samples differ in size
    largest_row: Any = None  # the key of the largest sample seen, if they are ragged
    random: bool = False
    may_draw: bool = False  # from a generator of its own
    no_cache: str = ""
    no_workers: str = ""
    most_workers: int = 0  # what is safe in spite of `no_workers`
    worker_cores: int | None = None  # that two workers have between them
    hot_lines: tuple[tuple[str, float], ...] = ()  # with their share of the time
    prefix_s: float | None = None  # a sample's time once its deterministic beginning is kept
    prefix_bytes: int = 0
    sampler_s: float = 0.0  # for each sample, as is the next
    collate_s: float = 0.0
    worker_growth_bytes: int = 0  # that a forked worker copies, for each sample that it reads
    wrong_with_workers: bool = False  # `no_workers` is certain, and holds for the user's own too
    keeps_workers: str = ""  # why workers must not be taken away, or live longer or shorter

    @property
    def has_prefix(self) -> bool:
        """Whether caching each sample's deterministic beginning saves enough time."""
        return self.prefix_s is not None and self.prefix_s < _MOST_LEFT_AFTER_PREFIX * self.sample_s

    def why_not_resident(self, rows: int, free_bytes: float) -> str:
        """Return why the samples cannot be cached in `free_bytes`, or "" if they can."""
        needed = 0 if self.in_tensors else rows * self.sample_bytes
        if self.no_cache or needed <= CACHE_ROOM * free_bytes:
            return self.no_cache
        return f"it would take {units.size(needed)}, and {units.size(free_bytes)} are free"


@dataclass(frozen=True)
class WorkerFacts:
    """What reading the dataset with DataLoader workers found."""

    problem: str = ""
    most: int = 0
    cores: int | None = None
    wrong: bool = False  # the problem is what they read, and not that they fail
    keeps_workers: str = ""


@dataclass(frozen=True)
class StepFacts:
    """What inspecting the training step found.

    A field named `no_...` holds the reason why that cannot be used, and is empty if it can.
    """

    operations: int = 0  # in forward and backward
    trained_tensors: int = 0
    convolutions: bool = False
    accepts_one: bool = True
    no_fusing: str = ""
    no_recording: str = ""  # why the step cannot be replayed, by a trace or a CUDA Graph
    waits: tuple[str, ...] = ()  # the lines that read a tensor's value, and so wait for a GPU
    wait_remedies: tuple[str, ...] = ()  # one for each of `waits`
    recurrent: bool = False
    anomaly_detection: bool = False
    no_foreach: str = "no optimizer has a `foreach` form that is not in use"
    needs_dynamo_import: bool = False


@dataclass(frozen=True)
class Split:
    """Seconds for one batch, in each part of the job alone."""

    loader_s: float
    copy_s: float
    step_s: float
    total_s: float
    batch_size: int = 1
    fixed_s: float | None = None  # the part of the step that does not grow with the batch
    is_fixed_estimated: bool = False  # from a count of operations, where no other size was timed


@dataclass(frozen=True)
class Shares:
    """Each part's share of a script's step. Before it has been timed, any may be large."""

    wait: float = 1.0  # for data
    model: float = 1.0  # the forward and backward passes
    update: float = 1.0


@dataclass(frozen=True)
class Balance:
    """A run so far, in seconds of wall clock.

    Attributes:
        run_s: Since the process began.
        cost_s: Ours: imports, checks, losing trials and compiling.
        saved_s: By the settings that were in force, before that cost.
        step_share: The part of the time since the first step that the training steps took.
        uncollected_s: The part of `saved_s` that is garbage collection, at the start and the exit.
    """

    run_s: float = math.inf
    cost_s: float = 0.0
    saved_s: float = 0.0
    step_share: float = 1.0
    uncollected_s: float = 0.0

    @property
    def earned_s(self) -> float:
        """The time that autotune may cost this run, whether or not it is spent."""
        return ALLOWED_OF_THE_RUN * self.run_s + ALLOWED_OF_THE_SAVINGS * max(0.0, self.saved_s)

    @property
    def spare_s(self) -> float:
        """What is left of the allowance."""
        return self.earned_s - self.cost_s

    @property
    def speedup(self) -> float:
        """The whole run's speed over that of plain `python`."""
        return (self.run_s - self.cost_s + self.saved_s) / self.run_s


@dataclass(frozen=True)
class Machine:
    """The hardware that the job may use."""

    cpu: str = ""
    cores: int = 1
    memory_bytes: int = 0
    free_bytes: int = 0
    shared_bytes: int | None = None  # free in /dev/shm
    gpus: tuple[str, ...] = ()
    processes: int = 1  # training processes that share the above
    sets_affinity: bool = True
    glibc: bool = True


@dataclass(frozen=True)
class Facts:
    """All that is known of a job before the search, with the baseline's timing."""

    machine: Machine
    setup: Setup
    data: DataFacts
    step: StepFacts
    baseline: Settings
    timing: Timing
    split: Split
    supports: Capabilities = LOOPS["autotune"]

    @property
    def other_load(self) -> float:
        return self.timing.usage.other_load

    @property
    def is_busy(self) -> bool:
        return self.other_load > BUSY

    @property
    def has_slow_steps(self) -> bool:
        return self.split.total_s > SLOW_STEP_S and self.supports.times_single_steps

    @property
    def cores(self) -> int:
        """The cores for one training process and its workers."""
        return max(1, self.machine.cores // self.machine.processes)

    @property
    def free_bytes(self) -> float:
        """The free memory for one training process."""
        return self.machine.free_bytes / self.machine.processes

    @property
    def cache_bytes(self) -> int:
        """The memory that a cache of every sample would take."""
        return (self.setup.rows or 0) * self.data.sample_bytes


@dataclass(frozen=True)
class Verdict:
    """A runner's answer to a check."""

    problem: str = ""
    usage: Usage = field(default_factory=Usage)
    compared: bool = True  # False if the runner had nothing to compare, so nothing is shown

    @property
    def passed(self) -> bool:
        return not self.problem


@dataclass(frozen=True)
class Curve:
    """Held-out loss during one run of the learning check."""

    settings: Settings
    seed: int
    points: tuple[tuple[int, float], ...]  # samples seen, loss


@dataclass(frozen=True)
class Memory:
    """A training process's memory, in bytes. Growth is for each step, and 0 unless it is steady."""

    host_peak_bytes: int
    host_growth_bytes: float = 0.0
    device_peak_bytes: int | None = None
    device_growth_bytes: float = 0.0


@dataclass(frozen=True)
class Finding:
    """One cause of a slow job.

    Attributes:
        cause: The name under which `docs/slow-training.md` lists it.
        text: Its share of the time, its line, the cause and the edit, in sentences.
        share: The part of the loop's time that it explains.
        gain: What the edit could gain if it removed all that it can, where that is known.
        is_automatic: Whether `autotune run` tries the change by itself.
    """

    cause: str
    text: str
    share: float | None = None
    gain: float | None = None
    is_automatic: bool = False


@dataclass(frozen=True)
class Diagnosis:
    """Where a job's time goes, and what to do about it.

    Attributes:
        findings: The text of each of `details`, the most important first.
        most_gain: Of the best edit that is known for the bottleneck.
        timeline: Each phase's share of the loop's time. Empty if the loop was not profiled.
        modules: The shares of the slowest modules' own calls.
    """

    bottleneck: Bottleneck
    findings: list[str]
    most_gain: float
    split: Split
    timeline: dict[str, float] = field(default_factory=dict)
    details: list[Finding] = field(default_factory=list)
    modules: dict[str, float] = field(default_factory=dict)
    memory: Memory | None = None


@dataclass(frozen=True)
class Event:
    """News from a running search."""

    kind: Literal["stage", "note", "trial"]
    text: str = ""
    trial: Trial | None = None
