"""Chooses the settings for evaluation, by timing the script's own calls with and without each."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from autotune.hooks.evaluation import EvalSettings, Evaluation
from autotune.hooks.install import TrainingHooks
from autotune.records import LEAST_SAVED_SHARE

_BEST_GAIN = 0.5  # of evaluation's time, that a setting can be expected to save
_PATIENCE_S = 300.0  # of a run with little evaluation, after which none is waited for
_SEEN_ENOUGH_S = 0.25  # of evaluation, to say that no other setting suits it
_SHORTEST_SPELL_S = 0.005  # between two switches of the threads, each of which clears caches
_SHORTEST_CALL_S = 0.0003  # in a shorter one, Dynamo's guards take what the compiler saves
_COMPILING_S = 20.0  # with a cold cache on two cores
_CHECKED_CALLS = 3  # what a layout's checks and a losing side take, in calls
_CHECK_S = 0.005  # for a convolution and the operations after it, besides their own time
_BLOCK_S = 0.004  # of calls in a row that are made one way
_FEWEST_BLOCKS = 6  # on each side
_MOST_BLOCKS = 32
_MOST_SET_UPS = 64  # calls that were checked or compiled, after which there is no end of them
_ERRORS = 3.0  # standard errors by which an early verdict must be clear
_ERROR_OF_MEDIAN = 1.86  # times the median deviation, over the root of the count
_BETWEEN = "the script's own work between two calls"


@dataclass
class _Side:
    """The times that one way has taken, for each model and shapes."""

    way: EvalSettings
    medians: dict[Hashable, list[float]] = field(default_factory=lambda: defaultdict(list))
    counts: Counter[Hashable] = field(default_factory=Counter)
    blocks: int = 0


class _Gain(NamedTuple):
    """What a setting saves, in the calls and between them.

    Attributes:
        share: The saving over the time that the calls take without the setting.
        error: The standard error of that share.
        speedup: One plus the saving over the time that the calls take with the setting.
        saved_s: The saving in the trial itself.
    """

    share: float = 0.0
    error: float = math.inf
    speedup: float = 1.0
    saved_s: float = 0.0


def _variance_of_median(values: list[float]) -> float:
    """Estimate the variance of the median. A single value counts as wholly uncertain."""
    middle = statistics.median(values)
    if len(values) == 1:
        return middle**2
    deviation = statistics.median(abs(each - middle) for each in values)
    return (_ERROR_OF_MEDIAN * deviation) ** 2 / len(values)


class EvaluationTrial:
    """Makes the calls with and without one setting, in turns, until it is clear which is faster.

    No step may come for a long time, so it then makes all further calls the faster way.
    """

    def __init__(self, evaluation: Evaluation, name: str, value: Any, needed: float) -> None:
        self.name = name
        self.value = value
        self.gain = _Gain()
        self.saved_s = 0.0
        self.is_over = False
        self._evaluation = evaluation
        self._needed = needed  # the least gain with which the setting wins
        self._with = _Side(evaluation.way._replace(**{name: value}))
        self._without = _Side(evaluation.way)
        self._side = self._with
        self._block: dict[Hashable, list[float]] = defaultdict(list)
        self._block_s = 0.0
        self._set_ups = 0
        self._last: tuple[int, float] | None = None  # the phase and the end of the latest call

    @property
    def sure_gain(self) -> float:
        """The share of the calls' time that is saved, less one standard error."""
        return max(0.0, self.gain.share - self.gain.error)

    def choose(self) -> EvalSettings:
        """Return the way in which the next call is to be made."""
        return self._side.way

    def add(self, key: Hashable, began: float, ended: float, had_set_up: bool) -> None:
        """Record one call, whose model and shapes `key` stands for.

        A call that `had_set_up` was checked or compiled, so its time is left out.
        """
        if self.is_over:
            if self._side is self._with:
                self.saved_s += (ended - began) * (self.gain.speedup - 1)
            return
        if had_set_up:
            self._set_ups += 1
            self._last = None
            if self._set_ups > _MOST_SET_UPS:
                self.gain = _Gain()
                self._end(wins=False)
            return
        phase = self._evaluation.phases
        # The threads stay switched between the calls, so the script's own work there counts too.
        if self.name == "eval_threads" and self._last and self._last[0] == phase:
            self._block[_BETWEEN].append(began - self._last[1])
        self._last = phase, ended
        self._block[key].append(ended - began)
        self._block_s += ended - began
        if self._block_s >= _BLOCK_S:
            self._end_block()

    def _end_block(self) -> None:
        """Book the block to its side, choose the next side, and end the trial if it is decided."""
        side = self._side
        for key, times in self._block.items():
            side.medians[key].append(statistics.median(times))
            side.counts[key] += len(times)
        side.blocks += 1
        self._block.clear()
        self._block_s = 0.0
        blocks = [self._with.blocks, self._without.blocks]
        # ABBA BAAB and so on, which follows neither a drift nor any cycle of models.
        self._side = self._without if sum(blocks).bit_count() % 2 else self._with
        gain = self._estimate()
        self.gain = gain
        self.saved_s = gain.saved_s
        is_clear = abs(gain.share - self._needed) > _ERRORS * gain.error
        if min(blocks) >= (_FEWEST_BLOCKS if is_clear else _MOST_BLOCKS):
            self._end(wins=self.sure_gain >= self._needed)

    def _end(self, *, wins: bool) -> None:
        self.is_over = True
        self._side = self._with if wins else self._without

    def _estimate(self) -> _Gain:
        """Return the setting's gain, from the blocks so far.

        Shapes that only one side has met count as taking the same time on both.
        """
        ours = self._with
        theirs = self._without
        without_s = 0.0
        with_s = 0.0
        gained_s = 0.0
        saved_s = 0.0
        variance = 0.0
        for key, count in (ours.counts + theirs.counts).items():
            new = ours.medians.get(key)
            old = theirs.medians.get(key)
            if key is not _BETWEEN:
                without_s += count * statistics.median(old or new or ())
                with_s += count * statistics.median(new or old or ())
            if new and old:
                each_s = statistics.median(old) - statistics.median(new)
                gained_s += count * each_s
                saved_s += ours.counts[key] * each_s
                variance += count**2 * (_variance_of_median(old) + _variance_of_median(new))
        error = math.sqrt(variance) / without_s
        return _Gain(gained_s / without_s, error, 1 + gained_s / with_s, saved_s)


class EvaluationTuner:
    """Tries those of `names` that are in `EvalSettings`, and that are not in force already.

    Checks and compiling are charged to the clock's `own_s`. What a losing side costs is in
    `saved_s`. It needs the model's hook until it `is_done`. Only then finalize the hooks.
    """

    def __init__(self, hooks: TrainingHooks, names: Collection[str]) -> None:
        self.changes: dict[str, object] = {}
        self.untried: list[str] = []  # that could still pay, but were not affordable
        self.cheapest_s = math.inf  # the allowance that the next of those needs
        self.saved_s = 0.0
        self._hooks = hooks
        self._evaluation = hooks.evaluation
        wanted = [name for name in EvalSettings._fields if name in names]
        self._names = wanted if wanted and not hooks.evaluation.why_off() else []
        self._trial: EvaluationTrial | None = None
        self._tried: set[tuple[str, Any]] = set()
        self._speedups: dict[str, float] = {}  # of evaluation, by each of the changes
        self._seen_s = hooks.evaluation.seconds
        self._plain_s = self._seen_s  # that all the calls so far would have taken with no change
        self._trials_saved_s = 0.0  # the part of `saved_s` that the running trial has made
        self._evaluation.is_watched = bool(self._names)

    @property
    def tried(self) -> list[str]:
        """The settings whose trials have ended."""
        return sorted({name for name, _ in self._tried})

    @property
    def is_done(self) -> bool:
        return not self._evaluation.is_watched

    @property
    def speedup(self) -> float:
        """The speed-up of evaluation by `changes`."""
        speedup = math.prod(self._speedups.values())
        if self.changes.get("eval_threads") == torch.get_num_threads():
            speedup /= self._speedups["eval_threads"]  # training has come to use as many
        return speedup

    def tick(self, may_spend_s: float, run_s: float) -> None:
        """Conclude a trial, or start the cheapest that is worth it, if `may_spend_s` covers it."""
        share = self._account() / max(run_s, 1e-9)
        if self.is_done:
            return
        if trial := self._trial:
            if self._evaluation.trial and not trial.is_over:
                return
            if self._conclude(trial, share):
                return  # the next trial starts once this setting is in force
        is_large = share * _BEST_GAIN >= LEAST_SAVED_SHARE
        costs = self._candidates() if is_large else {}
        self.untried = [name for name, _ in costs]
        self.cheapest_s = min(costs.values(), default=math.inf)
        if costs and self.cheapest_s <= may_spend_s:
            name, value = min(costs, key=costs.__getitem__)
            self._trial = EvaluationTrial(self._evaluation, name, value, LEAST_SAVED_SHARE / share)
            self._evaluation.trial = self._trial
        elif not costs:
            is_known = is_large and self._evaluation.seconds >= _SEEN_ENOUGH_S
            self._evaluation.is_watched = not is_known and run_s < _PATIENCE_S

    def _account(self) -> float:
        """Add up the savings. Return what all the calls so far would take with today's changes."""
        for name in self._hooks.dropped.keys() & self.changes.keys():
            del self.changes[name]
            del self._speedups[name]
        speedup = self.speedup
        new_s = self._evaluation.seconds - self._seen_s
        self._seen_s += new_s
        saved_s = new_s * (speedup - 1)
        if trial := self._trial:
            saved_s += trial.saved_s - self._trials_saved_s
            self._trials_saved_s = trial.saved_s
        self.saved_s += saved_s
        self._plain_s += new_s + saved_s
        return self._plain_s / speedup

    def _conclude(self, trial: EvaluationTrial, share: float) -> bool:
        """Keep a setting if it makes the whole run faster by enough, and return whether it does."""
        self._trial = None
        self._evaluation.trial = None
        self._trials_saved_s = 0.0
        if not trial.is_over or trial.name in self._hooks.dropped:
            return False
        self._tried.add((trial.name, trial.value))
        self.untried.remove(trial.name)
        if trial.sure_gain * share < LEAST_SAVED_SHARE:
            return False
        self.changes[trial.name] = trial.value
        self._speedups[trial.name] = trial.gain.speedup
        return True

    def _candidates(self) -> dict[tuple[str, Any], float]:
        """Return the values that are worth a trial, each with the seconds that it would cost."""
        evaluation = self._evaluation
        call_s = evaluation.seconds / max(evaluation.calls, 1)
        spell_s = evaluation.seconds / max(evaluation.phases, 1)
        timing_s = max(_CHECKED_CALLS * call_s, _FEWEST_BLOCKS * _BLOCK_S)
        threads = torch.get_num_threads()
        other_threads = 1 if threads > 1 else self._hooks.own_threads
        costs: dict[tuple[str, Any], float] = {}
        if evaluation.convolutions:
            costs["eval_channels_last", True] = timing_s + _CHECK_S * evaluation.convolutions
        if not evaluation.device and other_threads != threads and spell_s >= _SHORTEST_SPELL_S:
            costs["eval_threads", other_threads] = timing_s
        if call_s >= _SHORTEST_CALL_S:
            costs["eval_compile", True] = _COMPILING_S + timing_s
        return {
            (name, value): cost_s
            for (name, value), cost_s in costs.items()
            if name in self._names and name not in self._hooks.dropped
            if not getattr(evaluation.way, name) and (name, value) not in self._tried
        }
