"""Times the finalists beside the baseline, in turns, with readings that chose nothing."""

from autotune.settings import Settings
from autotune.study import stats
from autotune.study.trials import Trials, key
from autotune.tuned import Measured

FEWEST_ROUNDS, _ENOUGH_ROUNDS, _MOST_ROUNDS = 3, 5, 16
_PRECISION = 1.04


class Confirmation:
    def __init__(self, trials: Trials, finalists: list[Settings] | None, until_s: float) -> None:
        """Done `until_s` after the search began. With no finalists it times nothing."""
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
            limit_s = (
                max(until_s, 1.08 * bench.budget_s) if self.rounds < FEWEST_ROUNDS else until_s
            )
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

    def beats(self, settings: Settings, other: Settings, least: float = 1.0) -> bool:
        """Clearly, on the search's objective. One reading of each is clear only if far apart."""
        if not self._trials.works(settings):
            return False
        scores = ([self._trials.score(s, r) for r in self._readings(s)] for s in (settings, other))
        gain = stats.ratio(*scores)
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
