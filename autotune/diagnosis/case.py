"""What each finding is given."""

from dataclasses import dataclass

from autotune.records import Bottleneck, Facts, Split
from autotune.settings import Settings

_NOTABLE = 0.25  # of the whole, for the loader's time
MOST_GAIN = 10.0  # beyond it, what was too small to measure takes over


def spell_time(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


@dataclass(frozen=True)
class Case:
    facts: Facts
    settings: Settings
    split: Split
    bottleneck: Bottleneck
    tried: dict[str, float]  # the speed of some other settings over these

    @property
    def data_matters(self) -> bool:
        return not self.settings.resident and self.split.loader_s > _NOTABLE * self.split.total_s

    def result(self, experiment: str, text: str) -> str:
        return f" {text.format(self.tried[experiment])}" if experiment in self.tried else ""
