"""Times the finalists beside the baseline, in turns, with readings that chose nothing."""

from itertools import permutations

from autotune.settings import Settings
from autotune.study import stats
from autotune.study.trials import Trials, key
from autotune.tuned import Measured

FEWEST_ROUNDS, _ENOUGH_ROUNDS, _MOST_ROUNDS = 3, 5, 16
_PRECISION = 1.04
_OVERTIME = 1.1  # of the budget
_LARGE_LEAD = 1.1


class Confirmation:
    def __init__(self, trials: Trials, finalists: list[Settings] | None, until_s: float) -> None:
        """Done `until_s` after the search began, unless that would leave the result open.

        With no finalists it times nothing.
        """
        self._trials, self._baseline = trials, trials.space.baseline
        sides = {key(settings): settings for settings in (*(finalists or ()), self._baseline)}
        self._rates: dict[object, list[float]] = {name: [] for name in sides}
        self.rounds = 0
        bench = trials.bench
        while (
            finalists and self.rounds < _MOST_ROUNDS and not self._is_precise(list(sides.values()))
        ):
            round_s = sum(trials.cost_s(side) for side in sides.values())
            owed = max(1, FEWEST_ROUNDS - self.rounds)
            is_open = self.rounds < FEWEST_ROUNDS or any(
                self.leads_in_doubt(*pair) for pair in permutations(sides.values(), 2)
            )
            limit_s = max(until_s, _OVERTIME * bench.budget_s * is_open)
            if bench.elapsed_s + owed * round_s > limit_s:
                break
            order = list(sides.items())[:: 1 if self.rounds % 2 else -1]
            readings = {name: trials.again(side) for name, side in order}
            if readings[key(self._baseline)] is None:
                break
            for name, rate in readings.items():
                if rate is None:
                    del sides[name], self._rates[name]
                else:
                    self._rates[name].append(rate)
            self.rounds += 1
        self.confirmed = self.rounds >= FEWEST_ROUNDS

    def _is_precise(self, sides: list[Settings]) -> bool:
        if self.rounds < (_ENOUGH_ROUNDS if len(sides) > 1 else FEWEST_ROUNDS):
            return False
        ratios = [self.ratio(side, self._baseline) for side in sides]
        return all(ratio.high < _PRECISION * ratio.value for ratio in ratios)

    def _readings(self, settings: Settings) -> list[float]:
        fair = self._rates.get(key(settings), [])
        return fair if len(fair) >= FEWEST_ROUNDS else [self._trials.rate(settings)]

    def ratio(self, settings: Settings, over: Settings) -> stats.Estimate:
        return stats.ratio(self._readings(settings), self._readings(over))

    def _gain(self, settings: Settings, other: Settings) -> stats.Estimate:
        """On the search's objective."""
        scores = ([self._trials.score(s, r) for r in self._readings(s)] for s in (settings, other))
        return stats.ratio(*scores)

    def leads_in_doubt(self, settings: Settings, other: Settings) -> bool:
        """The lead is too large to give up, but the readings are too few for their noise."""
        gain = self._gain(settings, other)
        return self._trials.works(settings) and gain.value > _LARGE_LEAD and gain.low <= 1

    def beats(self, settings: Settings, other: Settings, least: float = 1.0) -> bool:
        """Clearly. One reading of each is clear only if they are far apart."""
        if not self._trials.works(settings):
            return False
        gain = self._gain(settings, other)
        return gain.value >= least and (gain.low > 1 if self.confirmed else gain.value > 1.2)

    def measured(self, settings: Settings) -> Measured:
        trials, baseline = self._trials, self._baseline
        ratio = self.ratio(settings, baseline)
        before = stats.mean(self._readings(baseline), trimmed=True).value
        rate = before * ratio.value
        timing = trials.known[key(settings)].trial.timing
        job_s, before_s = trials.job_s(settings, rate), trials.job_s(baseline, before)
        interval = (ratio.low, ratio.high) if self.confirmed else (ratio.value, ratio.value)
        return Measured(
            samples_per_s=_short(rate),
            baseline_samples_per_s=_short(before),
            speedup=_short(ratio.value),
            speedup_interval=(_short(interval[0]), _short(interval[1])),
            setup_s=round(trials.setup_s(settings), 2),
            confirmed=self.confirmed,
            extrapolated=bool(timing and timing.extrapolated),
            job_s=job_s and _short(job_s),
            baseline_job_s=before_s and _short(before_s),
            job_speedup=_short(before_s / job_s) if job_s and before_s else None,
        )


def _short(value: float) -> float:
    return float(f"{value:.5g}")
