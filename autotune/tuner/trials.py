"""The ask-and-tell loop: ask the study for a candidate, time it, compare it, check it, and tell.

`Trials.challenge` is the way in. It times a new candidate once, and `_decide` then times it in
turns with the best until the policy's function from `comparison.py` gives a result. `_compare`
checks a winner before it becomes the best, and rules out the value that is to blame for a failure.
"""

import logging
import math
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from autotune.errors import Cause
from autotune.measure.requests import Request
from autotune.records import Event, Failure, Trial
from autotune.settings import IRREVERSIBLE, ROUNDING, Settings, describe
from autotune.tuner.allowance import Allowance
from autotune.tuner.checks.checker import Checker
from autotune.tuner.comparison import LEAST_GAIN, Decision
from autotune.tuner.context import Context
from autotune.tuner.costs import Costs
from autotune.tuner.history import History, key
from autotune.tuner.space import Space
from autotune.tuner.timer import Timer

if TYPE_CHECKING:  # a script's search imports Optuna as late as it can
    import optuna

    from autotune.tuner.deferred import DeferredStudy
    from autotune.tuner.study import Study

_FLOOR = 0.6  # of the best's speed. Other load rarely takes more than this from one measurement
_STALE_AGE = 4  # measurements, after which the best is timed again because the machine drifts
_CHECK_MEASUREMENTS = 6  # a check trains both sides a few times, each on a few batches
_CLEAR_OF_NOISE = 2  # a difference of so many times the noise needs no further pair

# The pairs that are timed after a compilation, before the policy decides.
_MIN_PAIRS_AFTER_COMPILE = 2  # one noisy pair must not throw away an expensive compilation
_MAX_QUICK_PAIRS = 5  # quick pairs cost next to nothing, so an unclear lead gets more of them
_QUICK_PAIR_SHARE = 0.005  # of the budget. A pair that takes less is quick

NO_REPLAY_CAUSES = (Cause.UNRECORDABLE, Cause.NO_GRAPH)
# These work without a replay too, so a replay that refuses one does not rule it out.
_NEEDS_NO_REPLAY = ("autocast", "tf32", "channels_last")
T = TypeVar("T")
log = logging.getLogger(__name__)


class Trials:
    """Times, compares and checks the candidates of one search.

    A method that takes `best` and returns settings returns the better ones, which have passed their
    checks. Only in a survey do the checks wait, and its stage then runs them. `until` is always a
    deadline on the budget's clock.

    Attributes:
        winners: The candidates that won a comparison and passed their checks, in order.
        cleared: The settings with another batch size that are allowed to win.
        leaders: In a survey, the candidates that won and are not yet checked. Otherwise None.
        untried: The candidates for which there was no time, with what each changed.
    """

    def __init__(
        self,
        context: Context,
        space: Space,
        study: "Study | DeferredStudy",
        allowance: Allowance | None = None,
    ) -> None:
        self.context = context
        self.space = space
        self.study = study
        self.allowance = allowance or Allowance(context)
        self.history = History()
        self.costs = Costs(space.facts, context.budget, context.runner, self.history)
        self.timer = Timer(context, space, self.history, self.costs, self.allowance)
        self.checker = Checker(space.facts, self._run_check)
        self.winners: list[Settings] = []
        self.cleared: list[Settings] = []
        self.leaders: list[Settings] | None = None
        self.untried: dict[Settings, dict[str, Any]] = {}

    @property
    def _is_surveying(self) -> bool:
        return self.leaders is not None

    def _run_check(self, request: Request[T]) -> T | Failure:
        settings = request.settings
        expected_s = _CHECK_MEASUREMENTS * self.costs.measure_s(self.space.baseline, settings)
        return self.context.runner.run(request, self.costs.timeout_s(settings, expected_s))

    def affords(self, until: float, *candidates: Settings) -> bool:
        """Return whether each of these can be timed once before `until`."""
        return self.costs.measure_s(*candidates) < self.context.budget.left_s(until)

    def job_s(self, settings: Settings, rate: float) -> float | None:
        """Return the time of the whole job at this speed, with set-up, if its length is known."""
        samples = self.space.job_samples
        return self.costs.setup_s(settings) + samples / rate if samples else None

    def score(self, settings: Settings, rate: float | None = None) -> float:
        """Return the objective in samples a second, over the whole job if its length is known."""
        rate = rate or self.history.rate(settings)
        job_s = self.job_s(settings, rate)
        return (self.space.job_samples or 0) / job_s if job_s else rate

    def value(self, settings: Settings) -> float:
        """Return the score without the machine's drift, or the plain one before a comparison."""
        return self.history[settings].value or self.score(settings)

    def standing(self, settings: Settings) -> tuple[Trial, float | None]:
        """Return the trial and its value for the study. One that may not win has no value."""
        trial = self.history[settings].trial
        sizes = {each.samples_per_update for each in (self.space.baseline, *self.cleared)}
        may_win = (
            trial.status == "ok"
            and settings.samples_per_update in sizes
            and not self.checker.has_refused(settings)
            and not self.space.is_banned(settings)
        )
        return trial, self.value(settings) if may_win else None

    @contextmanager
    def _asking(self, settings: Settings, asked: "optuna.Trial | None" = None) -> Iterator[None]:
        """Open a trial in the study, and tell it the result when the block ends.

        Every trial gets a final state, on Ctrl-C too.
        """
        asked = asked or self.study.ask(settings)
        try:
            yield
        finally:
            trial = None
            value = None
            if settings in self.history:
                trial, value = self.standing(settings)
            self.study.tell(asked, trial, value)
        if self.study.problem:
            self.context.note(self.study.problem, at_once=True)
        self.context.emit(Event("trial", self.space.label(settings), trial))

    def restore(self, trial: Trial) -> None:
        """Enter a trial that the study has already."""
        self.history.add(trial)
        if trial.timing:
            self.costs.learn_setup(trial.settings, trial.timing)

    def enter(self, trial: Trial) -> None:
        """Enter a trial of the inspection, which ran before the choices were known."""
        with self._asking(trial.settings):
            self.restore(trial)

    def run(self, settings: Settings, timeout_s: float = 0.0) -> Trial:
        """Time and check settings on their own, with no comparison."""
        if settings in self.history:
            self._check(settings)
        else:
            with self._asking(settings):
                self.timer.first(settings, 0.0, timeout_s)
                self._check(settings)
        return self.history[settings].trial

    def _check(self, settings: Settings) -> None:
        """Reject working settings that fail a data or numerics check."""
        if self.history.works(settings) and (failure := self.checker.problem(settings)):
            self.history.reject(settings, failure)

    def challenge(
        self,
        best: Settings,
        candidate: Settings | None,
        until: float,
        margin: float = LEAST_GAIN,
        timeout_s: float = 0.0,
        asked: "optuna.Trial | None" = None,
    ) -> Settings:
        """Compare a candidate with `best`, and return the better of them.

        Args:
            candidate: If it is None, `best` is returned.
            margin: The gain that the candidate needs, as a log.
            timeout_s: With one, a new candidate is timed even beyond `until`.
            asked: The study's trial, if the sampler proposed the candidate.
        """
        history = self.history
        if candidate is None or key(candidate) == key(best):
            return best
        if candidate in history:
            works = history.works(candidate)  # an old failure may have had another cause
            return self._compare(best, candidate, until, margin) if works else best
        checking_s = 0.0 if self._is_surveying else self.costs.check_s(candidate)
        if not (timeout_s or asked or self.affords(until - checking_s, candidate)):
            changes = candidate.changes_from(best)
            self.untried[candidate] = {k: changes[k] for k in changes if k in self.space.choices}
            log.info("%s: not tried, for lack of time", self.space.label(candidate))
            return best
        with self._asking(candidate, asked):
            self.allowance.wait_for(self.allowance.reserve_s, best)
            is_stale = history.age(best) >= _STALE_AGE and not self._is_surveying
            if is_stale and self.affords(until, best, best, candidate):
                self.timer.again(best)
            self.timer.first(candidate, _FLOOR * self.score(best), timeout_s)
            if history.works(candidate):
                self._enter_first_pair(candidate, best)
            return self._compare(best, candidate, until, margin)

    def _enter_first_pair(self, candidate: Settings, best: Settings) -> None:
        """Pair a new candidate with `best`, anew if it has changed the process that they share.

        The runner has then measured what that change gains, and adds it to later timings of `best`.
        An earlier one may date from the first steps, when a process pages several times as long.
        """
        is_lasting = candidate.values_of(IRREVERSIBLE) != best.values_of(IRREVERSIBLE)
        if is_lasting and not self.space.facts.supports.starts_processes:
            self.time_pair(candidate, best, fresh=True)
        else:
            self._pair_with_peak(candidate, best)

    def _pair_with_peak(self, candidate: Settings, best: Settings) -> None:
        """Enter the candidate's gain over the best's peak as a pair, without a new timing."""
        gain = math.log(self.score(candidate) / self.score(best, self.history.peak(best)))
        self.history.paired(candidate, best).append(gain)

    def compare_after_compile(
        self, best: Settings, candidate: Settings, until: float, timeout_s: float
    ) -> Settings:
        """Return the better of `best` and a candidate whose first timing may have to compile.

        The machine drifts during a compilation, so the pairs are timed after it.
        """
        history = self.history
        if candidate not in history:
            with self._asking(candidate):
                self.timer.first(candidate, 0.0, timeout_s)
        pair_s = self.costs.measure_s(candidate, best)
        is_quick = pair_s < _QUICK_PAIR_SHARE * self.context.budget.total_s
        for pair in range(_MAX_QUICK_PAIRS if is_quick else _MIN_PAIRS_AFTER_COMPILE):
            if not (history.works(candidate) and self.affords(until, candidate, best)):
                break
            gains = history.paired(candidate, best)
            clear_gain = _CLEAR_OF_NOISE * history.noise + LEAST_GAIN
            if pair >= _MIN_PAIRS_AFTER_COMPILE and gains and min(gains) > clear_gain:
                break
            is_near = self.score(candidate, history.peak(candidate)) > _FLOOR * self.score(best)
            if is_near or (is_quick and pair == 0):
                self.time_pair(candidate, best, fresh=True)
        if history.works(candidate) and not history.paired(candidate, best):
            self._pair_with_peak(candidate, best)
        return self._compare(best, candidate, until, LEAST_GAIN)

    def sample(self, best: Settings, free: list[str], until: float) -> Settings:
        """Let the sampler choose the `free` settings of one candidate, and challenge `best`."""
        asked, values = self.study.sample(best, free)
        candidate = self.space.fit(best, **values)
        if candidate is None or candidate in self.history:
            self.study.tell(asked, None, None)
            return best
        return self.challenge(best, candidate, until, asked=asked)

    def time_pair(self, candidate: Settings, best: Settings, fresh: bool = False) -> bool:
        """Time one more pair and enter its gain. Return whether both sides ran.

        A first pair reuses a recent timing of the best, unless `fresh` is set. So one measurement
        of the best serves the candidates before and after it.
        """
        history = self.history
        self.allowance.wait_for(0, best)
        gains = history.paired(candidate, best)
        is_recent = not (gains or fresh) and history.age(best) < _STALE_AGE
        best_rate = history.peak(best) if is_recent else self.timer.again(best)
        candidate_rate = self.timer.again(candidate)
        if candidate_rate and best_rate:
            ratio = self.score(candidate, candidate_rate) / self.score(best, best_rate)
            gains.append(math.log(ratio))
        return bool(candidate_rate and best_rate)

    def _decide(self, best: Settings, candidate: Settings, until: float, margin: float) -> Decision:
        """Time pairs until the policy decides, or one side fails. The result is never `OPEN`."""
        history = self.history
        while history.works(candidate) and history.works(best):
            gains = history.paired(candidate, best)
            more_time = not self._is_surveying and self.affords(until, candidate, best)
            if gains:
                decision = self.context.policy.decide(gains, margin, history.noise, more_time)
            else:  # values from other comparisons can make it lose, but never win
                behind = math.log(self.value(best) / self.value(candidate)) + margin
                is_hopeless = behind > _CLEAR_OF_NOISE * history.noise or not more_time
                decision = Decision.LOST if is_hopeless else Decision.OPEN
            if decision is not Decision.OPEN:
                return decision
            if not self.time_pair(candidate, best) and history.works(best):
                break
        if history.works(candidate) and not history.works(best):
            return Decision.WON
        return Decision.LOST

    @property
    def rounding_margin(self) -> float:
        """The log of the steps' gain for which a setting may change the rounding."""
        return self.allowance.step_margin(self.context.policy.least_rounding_gain)

    def adds_rounding(self, best: Settings, candidate: Settings) -> bool:
        """Return whether the candidate changes the rounding in a way that `best` does not."""
        changed = candidate.changes_from(best).keys() & candidate.changes_from(self.space.baseline)
        return not changed.isdisjoint(ROUNDING)

    def _compare(
        self, best: Settings, candidate: Settings, until: float, margin: float
    ) -> Settings:
        """Decide on a candidate that has been timed, check it if it won, and return the better."""
        history = self.history
        # A policy without a rounding margin must leave the negative margin of a revert as it is.
        if self.rounding_margin and self.adds_rounding(best, candidate):
            margin = max(margin, self.rounding_margin)
        decision = self._decide(best, candidate, until, margin)
        if decision is Decision.WON and not self._is_surveying:
            self._check(candidate)
        label = self.space.label(candidate, best)
        if not history.works(candidate):
            log.info("%s: ruled out: %s", label, history[candidate].trial.reason)
            self._rule_out(history[candidate].trial, best)
            return best
        if gains := history.paired(candidate, best):
            ratio = math.exp(statistics.median(gains))
            history[best].value = self.value(best)
            history[candidate].value = self.value(best) * ratio
            log.info(
                "%s: %s, at %.2fx the best's speed over %d pairs. "
                "It needed %.2fx; noise is %.0f %%",
                label,
                decision.name.lower(),
                ratio,
                len(gains),
                math.exp(margin),
                100 * history.noise,
            )
        if decision is Decision.LOST:
            return best
        if self.leaders is None:
            self.winners.append(candidate)
        else:
            self.leaders.append(candidate)
        return candidate

    def _rule_out(self, trial: Trial, best: Settings) -> None:
        """Ban the value that is to blame for a failure, if there is a single one."""
        space = self.space
        if trial.cause is Cause.STATEFUL_DATASET:  # seen in more rows than the inspection read
            for count in set(space.choices["num_workers"]) - {space.baseline.num_workers}:
                space.ban("num_workers", count)
        name = space.sole_change(trial.settings, best)
        if trial.cause in (*NO_REPLAY_CAUSES, Cause.FAILED_CAPTURE) and trial.settings.cuda_graph:
            name = name or "cuda_graph"
        replay_refused = trial.cause in NO_REPLAY_CAUSES and trial.settings.is_replayed
        if name and not (replay_refused and name in _NEEDS_NO_REPLAY):
            self.rule_out_value(name, trial)

    def rule_out_value(self, name: str, failed: Trial) -> None:
        """Ban the value that `name` had in a failed trial, and tell the user why."""
        value = getattr(failed.settings, name)
        if value == getattr(self.space.baseline, name):  # the baseline is known to run
            return
        self.space.ban(name, value)
        if name != "compile" or failed.status != "timeout":  # `tune_compile` explains those
            reason = failed.reason.rstrip(".")
            self.context.note(f"`{describe({name: value})}` is ruled out: {reason}.")
