"""All that a search found out, for the tuned file and the reports."""

from dataclasses import dataclass, field

from autotune.config import Config
from autotune.records import Curve, Diagnosis, Facts, Trial, Usage
from autotune.tuned import Tuned


@dataclass(frozen=True)
class Outcome:
    tuned: Tuned
    config: Config
    facts: Facts  # of the baseline
    trials: list[Trial]
    search_s: float
    before: Diagnosis
    after: Diagnosis | None = None
    usage: Usage | None = None  # with the tuned settings
    shares: dict[str, float] = field(default_factory=dict)  # speed-up lost by putting one back
    curves: list[Curve] = field(default_factory=list)
