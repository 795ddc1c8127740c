"""What each candidate's measurements showed. It runs nothing, and decides nothing."""

import math
import statistics
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from autotune.records import Failure, Trial
from autotune.settings import DERIVED, WORKERS, Settings

_USUAL_NOISE, _LEAST_NOISE = 0.04, 0.01  # before any is measured, and on the quietest machine
_RECENT_RATES, _RECENT_CHANGES = 3, 15  # older ones carry the machine's drift
_SPREAD_PER_CHANGE = 1.05  # a normal's deviation, over the median gap between two of its draws


def key(settings: Settings) -> Hashable:
    """Equal for settings that run at the same speed."""
    idle = DERIVED + WORKERS if settings.resident else DERIVED
    return tuple(value for name, value in settings if name not in idle)


@dataclass
class Record:
    trial: Trial
    rates: list[float] = field(default_factory=list)
    timed_at: int = 0  # counted in measurements
    value: float | None = None  # for the study: its score, with the machine's drift taken out


class History:
    def __init__(self) -> None:
        self._records: dict[Hashable, Record] = {}
        self._changes = [_USUAL_NOISE] * _RECENT_RATES
        self._measurements = 0
        # For two settings, the logs of the first's score over the second's, timed side by side.
        self.gains: dict[tuple[Settings, Settings], list[float]] = {}

    def __contains__(self, settings: Settings) -> bool:
        return key(settings) in self._records

    def __getitem__(self, settings: Settings) -> Record:
        return self._records[key(settings)]

    @property
    def trials(self) -> list[Trial]:
        return [record.trial for record in self._records.values()]

    def add(self, trial: Trial) -> None:
        self._records[key(trial.settings)] = Record(trial)
        if trial.timing:
            self.add_rate(trial.settings, trial.timing.samples_per_s)

    def add_rate(self, settings: Settings, rate: float) -> None:
        record = self[settings]
        if record.rates:
            self._changes.append(abs(math.log(rate / record.rates[-1])))
        record.rates.append(rate)
        record.timed_at = self._measurements = self._measurements + 1

    def reject(self, settings: Settings, failure: Failure) -> None:
        record = self[settings]
        record.trial = replace(
            record.trial, status=failure.kind, reason=failure.reason, cause=failure.cause
        )

    def works(self, settings: Settings) -> bool:
        return settings in self and self[settings].trial.status in ("ok", "pruned")

    def rate(self, settings: Settings) -> float:
        return statistics.median(self[settings].rates[-_RECENT_RATES:])

    def peak(self, settings: Settings) -> float:
        """Other work only ever slows a measurement down, so a candidate must beat this."""
        return max(self[settings].rates[-_RECENT_RATES:])

    def age(self, settings: Settings) -> int:
        """How many measurements were taken since the last of these settings."""
        return self._measurements - self[settings].timed_at

    def paired(self, settings: Settings, other: Settings) -> list[float]:
        """The live list of one's gains over the other. It moves to the end, as the latest."""
        pair = self[settings].trial.settings, self[other].trial.settings
        gains = self.gains.pop(pair, []) + [-gain for gain in self.gains.pop(pair[::-1], [])]
        self.gains[pair] = gains
        return gains

    @property
    def noise(self) -> float:
        """The relative spread of one measurement."""
        recent = statistics.median(self._changes[-_RECENT_CHANGES:])
        return max(_LEAST_NOISE, _SPREAD_PER_CHANGE * recent)
