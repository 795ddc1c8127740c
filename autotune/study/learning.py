"""The learning check: does another batch size reach the same held-out loss?"""

import math
import statistics
from dataclasses import dataclass

from autotune.records import Curve, Failure
from autotune.settings import Settings
from autotune.study import stats
from autotune.study.bench import budget_of
from autotune.study.trials import Trials
from autotune.trial import probes

_FEWEST_SEEDS, _MOST_SEEDS = 3, 8
_FEWEST_UPDATES = 20  # of the larger batch
_LOOKS = 12
PARTIAL_LIMIT = 2


def final_loss(curve: Curve) -> float:
    loss = statistics.fmean(loss for _, loss in curve.points[-3:])
    return loss if math.isfinite(loss) else math.inf


def is_flat(curves: list[Curve], tolerance: float) -> bool:
    """On a plateau every batch size looks alike. Did the second half of the runs gain nothing?"""
    middle = statistics.fmean(c.points[(len(c.points) - 1) // 2][1] for c in curves)
    end = statistics.fmean(map(final_loss, curves))
    return not middle - end > max(tolerance, 0.01) * abs(middle)


@dataclass(frozen=True)
class Comparison:
    """Of paired seeds. The excess is over the user's batch size, as a share of its loss."""

    excess: stats.Estimate
    seeds: int

    @classmethod
    def of(cls, curves: list[Curve], references: list[Curve]) -> "Comparison":
        known = [final_loss(curve) for curve in references[: len(curves)]]
        size = abs(statistics.fmean(known)) or 1e-12
        excesses = [(final_loss(curve) - loss) / size for curve, loss in zip(curves, known)]
        return cls(stats.mean(excesses, confidence=0.9), len(curves))  # 95 % on each side

    def passes(self, tolerance: float) -> bool:
        return self.seeds >= _FEWEST_SEEDS and self.excess.high <= tolerance

    def is_hopeless(self, tolerance: float) -> bool:
        return not self.excess.value <= tolerance + (0.5, 0.1, 0.0)[min(self.seeds, 3) - 1]

    def complaint(self, tolerance: float) -> str:
        excess = self.excess.value
        if not math.isfinite(excess):
            return "its loss diverges"
        if excess > tolerance:
            amount = f"{1 + excess:.1f}x" if excess >= 1 else f"{excess:.0%}"
            return f"its loss is {amount} higher"
        return (
            f"{self.seeds} seeds could not show that its loss ({excess:+.0%}) is within "
            f"{tolerance:.0%} of yours"
        )


class Learning:
    """Both sides run on `reference`, the fastest safe settings at the user's batch size."""

    def __init__(self, trials: Trials, reference: Settings, share: float) -> None:
        self._trials, self._space, self._bench = trials, trials.space, trials.bench
        self._reference, self._share = reference, share
        self._references: list[Curve] = []
        self.curves: list[Curve] = []
        setup, job = self._space.facts.setup, self._space.job_samples
        self._update = reference.samples_per_update * setup.world_size
        # A reference and two rules at twice its speed, for each seed, with time to spare.
        runs = _FEWEST_SEEDS * 3.5
        self._affordable = int(self._bench.left_s(share) / runs * self._rate(reference))
        wanted = job or max(3 * (setup.epoch_samples or 0), 300 * self._update)
        self.samples = max(0, min(wanted, self._affordable))
        self.whole = self.samples == job
        self._needed_s = runs * (job or 100 * self._update) / self._rate(reference)

    def _rate(self, settings: Settings) -> float:
        """A cache that was timed on part of the dataset would have to fill as the runs go."""
        if settings.cache != "none" and self._trials.cache_rows:
            return self._space.facts.timing.samples_per_s
        return self._trials.rate(settings)

    def obstacle(self) -> str:
        setup, config = self._space.facts.setup, self._bench.config
        if setup.own_update:
            return "your own code makes the updates, so there is no one loss to compare"
        if not config.validation and (
            setup.stream or (setup.rows or 0) < 4 * self._reference.batch_size
        ):
            return "no rows can be held out of this dataset. Give a `validation` dataset"
        if not self.whole and self.samples < _FEWEST_UPDATES * PARTIAL_LIMIT * self._update:
            return f"there was no time for the learning check. {self._advice()}"
        return ""

    def _advice(self) -> str:
        return f"A budget of {budget_of(self._bench.budget_s + 2 * self._needed_s)} should do"

    def coverage(self) -> str:
        job = self._space.job_samples
        if self.whole:
            return f"The learning check covered the whole job, {self.samples:,} samples."
        part, advice = "", "Give `epochs` or `max_updates` to allow more"
        if job:
            part, advice = (
                f" ({100 * self.samples / job:.2g}% of the job)",
                self._advice() + " for all of it",
            )
        return (
            f"The learning check covered {self.samples:,} samples{part}, so the batch could at "
            f"most double. {advice}."
        )

    def _seconds(self, settings: Settings) -> float:
        return 1.2 * self.samples / self._rate(settings) + self._trials.cost_s(settings)

    def _train(self, settings: Settings, seed: int) -> Curve | Failure | None:
        """None if there is no time for it."""
        seconds, space = self._seconds(settings), self._space
        if seconds > self._bench.left_s(self._share):
            return None
        size, rows = space.baseline.batch_size, space.facts.setup.rows
        held_out = max(size, min(self.samples // (5 * _LOOKS), 4096))
        if rows and not self._bench.config.validation:
            held_out = min(held_out, max(size, rows // 10))
        job = space.job_samples or self.samples
        probe = probes.Train(settings, space.baseline, seed, self.samples, job, held_out)
        curve = self._bench.runner.run(probe, self._trials.timeout_s(settings, seconds / 2))
        if isinstance(curve, Curve):
            self.curves.append(curve)
        return curve

    def judge(self, settings: Settings, most_seeds: int = _MOST_SEEDS) -> Settings | str:
        """The settings with a rate that passes, or what counts against them."""
        space, tolerance = self._space, self._bench.config.loss_tolerance
        self._bench.stage(f"Checking that batch {settings.batch_size} learns as well")
        runs: dict[Settings, list[Curve]] = {space.with_rate(settings, r): [] for r in space.rules}
        found: dict[Settings, Comparison] = {}
        for seed in range(most_seeds):
            alive = [s for s in runs if s not in found or not found[s].is_hopeless(tolerance)]
            if seed >= _FEWEST_SEEDS:  # only the better rule goes on
                alive = sorted(alive, key=lambda s: found[s].excess.value)[:1]
            reference = [self._reference] * bool(alive and len(self._references) <= seed)
            for side in reference + alive:
                curves = self._references if side is self._reference else runs[side]
                curve = self._train(side, len(curves))
                if isinstance(curve, Failure):
                    return f"its learning check failed: {curve.reason.rstrip('.')}"
                if curve is None:
                    return (
                        self._best_complaint(found)
                        or f"there was no time to check it. {self._advice()}"
                    )
                curves.append(curve)
                if side in runs:
                    found[side] = Comparison.of(curves, self._references)
            if not self.whole and is_flat(self._references, tolerance):
                return "the loss curve is flat over the part that was checked, which proves nothing"
            if passed := [s for s in found if found[s].passes(tolerance)]:
                return min(passed, key=lambda s: found[s].excess.value)
        return self._best_complaint(found)

    def _best_complaint(self, found: dict[Settings, Comparison]) -> str:
        best = min(found.values(), key=lambda comparison: comparison.excess.value, default=None)
        return best.complaint(self._bench.config.loss_tolerance) if best else ""
