"""What the profiler saw of a training loop, as plain data for the rules of `diagnosis`."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from autotune.records import Memory, Split, Usage

Phase = Literal[
    "data", "transfer", "forward", "backward", "update", "evaluation", "rollout", "rest"
]
Origin = Literal["user", "library", "torch", "python", "autotune"]
PASSES: tuple[Phase, ...] = ("forward", "backward")
STEP: tuple[Phase, ...] = (*PASSES, "update")
LOADER_MODULE = "torch.utils.data.dataloader"
FETCH_MODULE = "torch.utils.data._utils.fetch"  # which reads and collates the rows of a batch
READS = ("Tensor.item", "Tensor.cpu", "Tensor.tolist", "Tensor.numpy")  # which wait for a GPU


class Line(NamedTuple):
    """A line of source code."""

    file: str
    number: int


class Frame(NamedTuple):
    """One call in a stack.

    Attributes:
        module: The name under which its file was imported.
        computes: Whether its line has a call, or an operator other than indexing. That is not
            looked up for the lines of torch and of autotune.
    """

    line: Line
    module: str
    function: str
    origin: Origin
    computes: bool = False

    @property
    def name(self) -> str:
        """The function's name without its class."""
        return self.function.rpartition(".")[2]

    def is_in(self, *packages: str) -> bool:
        """Return whether the frame's module is one of these, or lies inside one."""
        return any(f"{self.module}.".startswith(f"{package}.") for package in packages)


Stack = tuple[Frame, ...]  # from the outermost call inwards


@dataclass(frozen=True)
class CallSite:
    """A place from which the loop calls a model that no other model has called.

    Attributes:
        rows: The size of the first dimension of its input.
        builds_graph: Whether its results require gradients.
        is_differentiated: Whether a backward pass has gone through its results.
    """

    stack: Stack
    rows: int
    calls: int
    builds_graph: bool
    is_differentiated: bool


@dataclass(frozen=True)
class Sample:
    """The time that the loop spent with one stack.

    Attributes:
        seconds: On a GPU, the device's work belongs to the stack that launched it.
        waited_s: For which the host was here while the GPU worked. It is no part of `seconds`.
        modules: The names of the `nn.Module`s that were running, from the outermost inwards.
        site: The model's call that was running, or that the time belongs to.
    """

    phase: Phase
    seconds: float
    stack: Stack = ()
    waited_s: float = 0.0
    modules: tuple[str, ...] = ()
    site: CallSite | None = None

    def is_in(self, *packages: str) -> bool:
        """Return whether any frame belongs to one of these packages or modules."""
        return any(frame.is_in(*packages) for frame in self.stack)

    def is_inside(self, package: str, *names: str) -> bool:
        """Return whether a function of this package, with one of these names, is running."""
        return any(frame.name in names and frame.is_in(package) for frame in self.stack)

    @property
    def is_in_library(self) -> bool:
        """Whether an installed library other than torch is running."""
        return any(frame.origin == "library" for frame in self.stack)

    @property
    def innermost_line(self) -> Line | None:
        """The line that is running, unless that is one of autotune's."""
        return next((each.line for each in self.stack[::-1] if each.origin != "autotune"), None)


@dataclass(frozen=True)
class Samples:
    """Some of a profile's samples. `total_s` is the time of all of them."""

    items: tuple[Sample, ...]
    total_s: float

    def __iter__(self) -> Iterator[Sample]:
        return iter(self.items)

    def __or__(self, other: "Samples") -> "Samples":
        return Samples(self.items + (other - self).items, self.total_s)

    def __sub__(self, other: "Samples") -> "Samples":
        excluded = set(map(id, other))
        return self.where(lambda sample: id(sample) not in excluded)

    @property
    def seconds(self) -> float:
        return sum(sample.seconds for sample in self)

    @property
    def share(self) -> float:
        """Their part of the loop's time."""
        return self.seconds / self.total_s

    def where(self, condition: Callable[[Sample], object]) -> "Samples":
        """Return those that meet a condition."""
        return Samples(tuple(filter(condition, self)), self.total_s)

    def in_phase(self, *phases: Phase) -> "Samples":
        """Return those of these phases."""
        return self.where(lambda sample: sample.phase in phases)


@dataclass(frozen=True)
class InnerLoop:
    """Lines of one function that ran many times within one training step."""

    lines: frozenset[Line]
    turns: int  # in one call of the function
    executions: int  # of all its lines, in a step
    calls_torch: bool


@dataclass(frozen=True)
class Trace:
    """What a few steps called, from following each of their calls and lines.

    Attributes:
        calls: How often every step calls a function at least, by its module and its bare name.
        builtins: The functions written in C that each line calls, such as `gc.collect`.
        executed: The user's lines that ran in every step.
        arrays_in_lists: The lines that built a tensor from a list of NumPy arrays.
        row_reads: How often every step has a loader index its dataset, at least.
        has_one_batch: Whether the loader that was last started fits its dataset in one batch.
        nodes: In the autograd graphs of one step.
    """

    steps: int = 0
    calls: Counter[tuple[str, str]] = field(default_factory=Counter)
    builtins: dict[Line, set[str]] = field(default_factory=dict)
    executed: frozenset[Line] = frozenset()
    loops: tuple[InnerLoop, ...] = ()
    arrays_in_lists: frozenset[Line] = frozenset()
    row_reads: int = 0
    has_one_batch: bool = False
    nodes: int = 0

    def builtins_at(self, sample: Sample) -> set[str]:
        """Return the functions written in C that the running line calls.

        Each is named by its own `__module__`, as `posix.fsync` is, or else as `Tensor.item` is.
        """
        line = sample.innermost_line
        return self.builtins.get(line, set()) if line else set()

    def is_calling(self, sample: Sample, *builtins: str) -> bool:
        """Return whether the running line calls one of these functions written in C."""
        return not self.builtins_at(sample).isdisjoint(builtins)


@dataclass(frozen=True)
class Padding:
    """The lengths of a model's sequences. `longest` is the mean over batches of their longest."""

    width: float
    longest: float
    mean: float


@dataclass(frozen=True)
class Table:
    """An embedding table with dense gradients, which nothing but its lookups uses."""

    name: str
    rows: int
    used_rows: float  # in a step
    share_of_weights: float


@dataclass(frozen=True)
class FrozenModule:
    """A module whose weights have not changed, and whose results need no gradient.

    Attributes:
        repeated: The share of its latest input rows that it had been given before.
        takes_the_batch: Whether it, or the model round it, is given the loader's batch unchanged,
            and has no random layer.
    """

    name: str
    repeated: float
    takes_the_batch: bool


@dataclass(frozen=True)
class TensorFacts:
    """What the models' weights and inputs showed.

    Attributes:
        input_shape: Of the trained model's largest input.
        repeated: The share of that input's latest rows that the model had been given before.
        is_float64: Whether most trained weights are, although that is not the default type.
    """

    input_shape: tuple[int, ...] = ()
    repeated: float = 0.0
    trained_tensors: int = 0
    is_float64: bool = False
    padding: Padding | None = None
    tables: tuple[Table, ...] = ()
    frozen: tuple[FrozenModule, ...] = ()


@dataclass(frozen=True)
class Holder:
    """A variable of the user's that holds more and more.

    Attributes:
        line: That adds to it, if one was found.
        keeps_graph: Whether it keeps the autograd graphs of earlier steps alive.
        grown_bytes: Of its tensors and arrays, while the loop was watched.
    """

    name: str
    line: Line | None
    keeps_graph: bool = False
    grown_bytes: int = 0
    is_on_device: bool = False


@dataclass(frozen=True)
class Profile:
    """One timeline of a training loop, with the evidence that explains it.

    Attributes:
        device_share: The part of the time for which a GPU was working. None without one.
    """

    samples: Samples
    steps: int
    trace: Trace = field(default_factory=Trace)
    tensors: TensorFacts = field(default_factory=TensorFacts)
    memory: Memory | None = None
    holders: tuple[Holder, ...] = ()
    device_share: float | None = None
    usage: Usage = field(default_factory=Usage)

    @classmethod
    def of(cls, split: Split) -> "Profile":
        """Return a timeline without stacks, from parts that were timed alone."""
        work_s = split.step_s + split.copy_s
        wait_s = min(split.loader_s, max(0.0, split.total_s - work_s))
        parts: dict[Phase, float] = {
            "data": wait_s,
            "transfer": split.copy_s,
            "forward": split.step_s,
        }
        items = tuple(Sample(phase, seconds) for phase, seconds in parts.items())
        return cls(Samples(items, wait_s + work_s), 1)

    @property
    def step_s(self) -> float:
        """The loop's time for each training step, with all that lies between the steps."""
        return self.samples.total_s / max(1, self.steps)
