"""What a search or a verification found out, for the reports."""

from dataclasses import dataclass, field, replace
from typing import Any

from autotune.config import Config
from autotune.records import Curve, Diagnosis, Facts, Trial, Usage
from autotune.tuned import Measured, Tuned


@dataclass(frozen=True)
class Outcome:
    """The result of a search: its tuned file, and what the reports show beside it."""

    tuned: Tuned
    config: Config
    facts: Facts  # of the baseline
    trials: list[Trial]
    search_s: float
    before: Diagnosis
    after: Diagnosis | None = None
    usage: Usage | None = None  # with the tuned settings
    worth: dict[str, float] = field(default_factory=dict)  # speed-up lost by putting one back
    curves: list[Curve] = field(default_factory=list)
    edits: list[str] | None = None  # for a script: the changes as plain PyTorch
    step_share: float = 1.0  # for a script: the part of its loop that the timed steps take

    def revised(self, **fields: Any) -> "Outcome":
        """Return a copy with some fields of the tuned file replaced."""
        return replace(self, tuned=self.tuned.model_copy(update=fields))

    def as_dict(self) -> dict[str, Any]:
        """Return the tuned file and the trials as data for JSON."""
        trials = [
            {
                "settings": trial.settings.model_dump(mode="json"),
                "samples_per_s": trial.samples_per_s,
                "finished_at": trial.finished_at.isoformat(),
                "reason": trial.reason,
                "status": trial.status,
            }
            for trial in self.trials
        ]
        return {**self.tuned.as_dict(), "trials": trials}


@dataclass(frozen=True)
class Verification:
    """The result of `verify`. `problems` is empty if the tuned file still holds."""

    problems: list[str]
    promised: Measured
    measured: Measured | None
    notes: list[str]

    @property
    def holds(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.holds

    def as_dict(self) -> dict[str, Any]:
        """Return the result as data for JSON."""
        figures = {"promised": self.promised, "measured": self.measured}
        dumped = {k: v and v.model_dump(mode="json", exclude_none=True) for k, v in figures.items()}
        return {"holds": self.holds, "problems": self.problems, **dumped, "notes": self.notes}
