"""Holds the best settings so far, and lets others challenge them side by side."""

import math
import statistics
from collections.abc import Hashable

from autotune.records import Trial
from autotune.settings import WORKERS, Settings, spell
from autotune.study.checks import Checks
from autotune.study.trials import Trials, key

WORTH = 0.015  # the least gain for which a setting is changed
_MOST_PAIRS = 4
_BURST = math.log(0.6)  # what other work can take from one reading


class Champion:
    """`best` has always passed its checks. Nothing new is timed beyond `share` of the budget."""

    def __init__(self, trials: Trials, checks: Checks, start: Settings, share: float) -> None:
        self.trials, self.checks, self.space, self.bench = (
            trials,
            checks,
            trials.space,
            trials.bench,
        )
        self.best, self.share = start, share
        self.worth: dict[str, float] = {}  # the gain that each setting was last seen to bring
        self.gained = 0.0  # the sum of the logs of all gains
        self.untried_s = 0.0  # the cost of what there was no time for
        self.doubtful = False  # give a challenger that lost on one reading another
        self._gains: dict[Hashable, list[float]] = {}

    def affords(self, seconds: float) -> bool:
        return seconds < self.bench.left_s(self.share)

    def forget(self, settings: Settings) -> None:
        self._gains.pop((key(settings), key(self.best)), None)

    def _duel(self, settings: Settings, margin: float, hints: list[float]) -> float:
        """The log of its speed over the best's, read in pairs until it is clear of `margin`."""
        trials, best = self.trials, self.best
        gains = self._gains.setdefault((key(settings), key(best)), hints)
        while True:
            # Readings from different times carry the machine's drift, so they only sort out.
            old = math.log(trials.score(settings) / trials.score(best))
            gain = statistics.median(gains) if gains else old
            doubt = trials.noise * math.sqrt(2 / len(gains) if gains else 4)
            lead = gain - margin
            # One low reading may have met a burst of other work.
            unlucky = self.doubtful and _BURST < lead < 0 and len(gains) < 2
            unlucky |= self.doubtful and len(gains) == 2 and max(gains) > margin
            lost = lead < -doubt * (self.doubtful or margin < 0 or not gains) and not unlucky
            won = lead > 3 * doubt - _BURST * (len(gains) < 2)
            if lost or won or len(gains) >= _MOST_PAIRS:
                return gain
            if not self.affords(trials.cost_s(settings) + trials.cost_s(best)):
                return gain if len(gains) > 1 or lead > doubt else min(gain, margin)
            # In turns, so that one reading of the best serves the challengers on either side.
            shared = len(gains) < 2 and trials.age(best) <= 1
            ours = trials.rate(best) if shared else trials.again(best)
            theirs = trials.again(settings)
            if not theirs or not ours:
                return math.inf if theirs else -math.inf
            gains.append(math.log(trials.score(settings, theirs) / trials.score(best, ours)))

    def challenge(
        self, settings: Settings | None, margin: float = WORTH, timeout_s: float = 0.0
    ) -> bool:
        """Make `settings` the best if they are faster. With a timeout, even beyond the budget."""
        trials, best = self.trials, self.best
        if settings is None or key(settings) == key(best):
            return False
        new = key(settings) not in trials.known
        if new and not timeout_s and not self.affords(trials.cost_s(settings)):
            self.untried_s += trials.cost_s(settings)
            return False
        if new and trials.age(best) >= 4 and self.affords(3 * trials.cost_s(best)):
            trials.again(best)
        if new:
            trials.first(settings, 0.6 * trials.score(best), timeout_s)
        known = trials.known[key(settings)]
        news = new or trials.works(settings)  # an old failure may have had another cause
        gain = -math.inf
        if trials.works(settings):
            hints = [math.log(trials.score(settings) / trials.score(best))] * new
            gain = self._duel(settings, margin, hints)
        if gain > margin and (failure := self.checks.problem(settings)):
            trials.reject(settings, failure.reason, failure.kind)
        self._settle(settings, gain, gain > margin, news)
        if new:
            trials.record(known.trial)
        return self.best is settings

    def _settle(self, settings: Settings, gain: float, won: bool, news: bool) -> None:
        best, space = self.best, self.space
        changed = [name for name in settings.changes_from(best) if name in space.choices]
        if "num_workers" in changed and not set(changed) - {*WORKERS, "num_threads", "pin_memory"}:
            changed = ["num_workers"]
        if not self.trials.works(settings):
            self._learn_from(self.trials.known[key(settings)].trial, changed if news else [])
            return
        back = len(changed) == 1 and changed[0] not in settings.changes_from(space.baseline)
        if len(changed) == 1 and (back or won) and math.isfinite(gain):
            self.worth[changed[0]] = math.exp(-gain if back else gain)
        if won:
            self.best, self.gained = settings, self.gained + min(gain, 10)
            gains = self._gains[key(settings), key(best)]
            self._gains[key(best), key(settings)] = [-each for each in gains]

    def _learn_from(self, trial: Trial, changed: list[str]) -> None:
        space = self.space
        if "changes its own state" in trial.reason:  # seen in more rows than the inspection read
            for count in space.choices["num_workers"]:
                if count != space.baseline.num_workers:
                    space.ban("num_workers", count)
        if len(changed) == 1:
            name, value = changed[0], getattr(trial.settings, changed[0])
            space.ban(name, value)
            if name != "compile" or trial.status != "timeout":
                reason = trial.reason.rstrip(".")
                self.bench.note(f"`{name}: {spell(value)}` is ruled out: {reason}.")
