"""How a search spends its trials and judges them, as data.

What a runner is able to do is not decided here, but declared in its `Capabilities`.
"""

import enum
from dataclasses import dataclass


class Stage(enum.Enum):
    """What a search can do between applying the pins and confirming the winner."""

    GUESS = enum.auto()  # time an expert's guess
    EAGER = enum.auto()  # change one setting at a time, and then sample combinations
    COMPILE = enum.auto()  # compile the best, if that fits in the budget
    REVERT = enum.auto()  # revert each change that does not pay
    BATCH_SIZE = enum.auto()
    CATCH_UP = enum.auto()  # time what the earlier stages had no time for
    KERNELS = enum.auto()  # try each change to the step's kernels, once it would have paid


@dataclass(frozen=True)
class Deadlines:
    """When the stages must end: in seconds since the search began, or as shares of its budget."""

    eager_end: float
    revert_end: float
    trials_end: float

    def scaled(self, factor: float) -> "Deadlines":
        return Deadlines(
            eager_end=factor * self.eager_end,
            revert_end=factor * self.revert_end,
            trials_end=factor * self.trials_end,
        )


@dataclass(frozen=True)
class SearchPolicy:
    """The choices in which one search differs from another.

    Attributes:
        stages: In the order in which they run.
        budget_shares: Fixed deadlines. Without them, they follow from what the measurements cost.
        held: The settings that only a pin changes.
        fewest_pairs: Of timings, before a close comparison is decided.
        ample_rounds: Of the confirmation, after which only an open result gets more.
        needs_significance: Whether the winner's interval must exclude 1, beside its leading.
        explains_fastest_trial: Whether a note says why the fastest trial was not chosen.
        explains_resuming: Whether a note says what was found of a saved search.
    """

    stages: tuple[Stage, ...]
    budget_shares: Deadlines | None
    held: frozenset[str]
    fewest_pairs: int
    ample_rounds: int
    needs_significance: bool
    explains_fastest_trial: bool
    explains_resuming: bool


# For trials that cost nothing but the budget, and a result that someone must write into their code.
THOROUGH = SearchPolicy(
    stages=(
        Stage.GUESS,
        Stage.EAGER,
        Stage.COMPILE,
        Stage.REVERT,
        Stage.BATCH_SIZE,
        Stage.CATCH_UP,
    ),
    budget_shares=None,
    held=frozenset(),
    fewest_pairs=1,
    ample_rounds=16,
    needs_significance=True,
    explains_fastest_trial=True,
    explains_resuming=True,
)

# For trials that are the job's own steps, so that the time spent on a loser is the user's.
FRUGAL = SearchPolicy(
    stages=(Stage.GUESS, Stage.EAGER, Stage.REVERT, Stage.KERNELS),
    budget_shares=Deadlines(eager_end=0.55, revert_end=0.85, trials_end=0.85),
    # cuDNN keeps the kernels that it chose in the first step, so that cannot be compared.
    held=frozenset({"cudnn_benchmark"}),
    fewest_pairs=3,  # the measurements are short, and a close rival costs the job almost nothing
    ample_rounds=7,  # half of whose steps run at the baseline's speed
    needs_significance=False,  # the winner has led twice, and its owner has nothing to edit
    explains_fastest_trial=False,  # the run ends with a few lines only
    explains_resuming=False,  # nobody asked for it
)
