"""What a rule is given, and what it returns."""

from dataclasses import dataclass, field

from autotune.profiles import Line, Profile, Samples
from autotune.records import Bottleneck, Facts, Split
from autotune.settings import Settings

MOST_GAIN = 10.0  # beyond it, what was too small to measure takes over
NOTABLE = 0.1  # of the loop's time: a smaller part gets no finding for its speed alone


@dataclass(frozen=True)
class Case:
    """A profile, with the facts from an inspection of the same job.

    Attributes:
        tried: The speed of some other settings over these, by the experiment's name.
    """

    profile: Profile
    facts: Facts
    settings: Settings
    split: Split
    bottleneck: Bottleneck
    tried: dict[str, float] = field(default_factory=dict)

    def result(self, experiment: str, text: str) -> str:
        """Return a sentence with an experiment's speed in it, if that experiment ran."""
        return f" {text.format(self.tried[experiment])}" if experiment in self.tried else ""


@dataclass(frozen=True)
class Match:
    """What a rule has found. `findings.py` makes a `Finding` of it.

    Attributes:
        cause: The name under which `docs/slow-training.md` lists it.
        text: The evidence and the edit, in whole sentences.
        samples: The time that it explains.
        activity: Completes "40% of the time goes to ...". Without one, no share is given.
        saved: The part of the loop's time that the edit can save, if that is known.
        line: To name in place of the one at which most of the samples are.
        relation: The words between the activity and the line.
        is_automatic: Whether `autotune run` makes the change by itself.
        is_general: Whether to leave it out when an earlier rule explains the same time.
        is_urgent: Whether it comes first whatever it gains, as a leak does.
        is_fault: False for a mere description of where the time goes.
    """

    cause: str
    text: str
    samples: Samples | None = None
    activity: str = ""
    saved: float | None = None
    line: Line | None = None
    relation: str = ""
    is_automatic: bool = False
    is_general: bool = False
    is_urgent: bool = False
    is_fault: bool = True
