"""A whole search: its stages in order, and their deadlines."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from optuna.samplers import BaseSampler

from autotune.records import Trial
from autotune.settings import Settings
from autotune.tuner import identity, inspection
from autotune.tuner.budget import OVERTIME
from autotune.tuner.conclusion import conclude
from autotune.tuner.context import Context
from autotune.tuner.outcome import Outcome
from autotune.tuner.policy import Deadlines, Stage
from autotune.tuner.space import Space
from autotune.tuner.stages import compiling, eager, kernels
from autotune.tuner.stages.batch_size import BatchChoice, tune_batch_size
from autotune.tuner.stages.confirm import FEWEST_ROUNDS, confirm
from autotune.tuner.stages.pins import apply_pins
from autotune.tuner.stages.revert import revert_idle
from autotune.tuner.stages.survey import survey
from autotune.tuner.study import Saved, Study
from autotune.tuner.trials import Trials

# The part of the budget for the user's own batch size: if that is the only one, if another is
# checked on part of the job, and if many may be.
_ONE_SIZE, _TWO_SIZES, _MANY_SIZES = 0.8, 0.62, 0.5
_REVERTING = 0.06  # of the budget: a measurement or two for each changed setting
_LEAST_EAGER = 0.35  # a compilation that would leave less is not planned for
_LAST_TRIAL = 0.85  # the rest is the confirmation's
_AMPLE_ROUNDS = 10
_AFTER_COMPILING = ("num_threads", "autocast", "cuda_graph", "device")  # whose best value may move


def _plan(trials: Trials, best: Settings) -> Deadlines:
    """Return the policy's deadlines, or those that leave the later stages the time they need."""
    space, context, total_s = trials.space, trials.context, trials.context.budget.total_s
    if shares := context.policy.budget_shares:
        return shares.scaled(total_s)
    fraction = _ONE_SIZE
    if space.must_change or space.other_batches(best):
        many = space.must_change or space.job_samples or not context.config.learning_check
        fraction = _MANY_SIZES if many else _TWO_SIZES
    round_s = trials.costs.measure_s(space.baseline, best)
    ample_s = min(_AMPLE_ROUNDS * round_s, (1 - _LAST_TRIAL) * total_s)
    trials_end = total_s - max((FEWEST_ROUNDS + 1) * round_s, ample_s)
    if not trials.affords(OVERTIME * total_s, *(space.baseline, best) * FEWEST_ROUNDS):
        trials_end = total_s  # there will be no confirmation
    revert_end = min(fraction * total_s, trials_end)
    return Deadlines(revert_end - _REVERTING * total_s, revert_end, trials_end)


class Search:
    """Runs the stages of the context's policy, and confirms their winner.

    Args:
        sampler: In place of TPE.
        training: The real training that the trials are part of, if there is any.
        publish: Is given the result so far, before the search waits long for that training.
    """

    def __init__(
        self,
        context: Context,
        sampler: BaseSampler | None = None,
        *,
        training: kernels.Training | None = None,
        publish: Callable[[Outcome], None] = lambda outcome: None,
    ) -> None:
        self._context = context
        self._sampler = sampler
        self._training = training or kernels.Training()
        self._publish = publish
        self._start: Settings | None = None
        self._choice = BatchChoice()
        self._interim: tuple[Settings, Outcome] | None = None  # and the best that it was of
        self.eager_best: Settings | None = None  # once only the kernels are left to try

    @property
    def best(self) -> Settings | None:
        """The latest winner that still works."""
        if self._start is None:
            return None
        return next(filter(self.trials.history.works, reversed(self.trials.winners)), self._start)

    def run(
        self,
        path: Path | None = None,
        resume: bool = False,
        eager_best: dict[str, Any] | None = None,
    ) -> Outcome:
        """Search, and return what was found.

        Args:
            path: Where the trials are saved.
            resume: Whether to go on from the trials that are there.
            eager_best: The changes that an earlier search found, if it got as far as the kernels.
        """
        policy = self._context.policy
        trials = self.trials = self._begin(path, resume)
        stages = policy.stages
        trials.space.held = {*policy.held, *(kernels.NAMES if Stage.KERNELS in stages else ())}
        best = self._start = apply_pins(trials)
        if eager_best is not None and (earlier := self._restore_best(best, eager_best)):
            best = earlier
            stages = stages[stages.index(Stage.KERNELS) :]
        self._deadlines = _plan(trials, best)
        run_stage = {
            Stage.GUESS: self._guess,
            Stage.EAGER: self._tune_eager,
            Stage.COMPILE: self._compile,
            Stage.REVERT: self._revert,
            Stage.BATCH_SIZE: self._tune_batch_size,
            Stage.CATCH_UP: self._catch_up,
            Stage.KERNELS: self._tune_kernels,
        }
        for stage in stages:
            best = run_stage[stage](best)
        return self._confirm(best)

    def _restore_best(self, start: Settings, changes: dict[str, Any]) -> Settings | None:
        """Return an earlier search's best, if it still runs and passes its checks."""
        trials = self.trials
        best = trials.space.fit(start, **changes)
        if not (best and trials.history.works(best) and trials.space.holds_pins(best)):
            return None
        trials.run(best)  # which checks the data again
        trials.winners.append(best)
        return best if trials.history.works(best) and trials.timer.again(best) else None

    def _guess(self, start: Settings) -> Settings:
        self._context.stage("Trying settings")
        begin = survey if self.trials.space.facts.has_slow_steps else eager.try_guess
        best = begin(self.trials, start, self._deadlines.eager_end)
        self._deadlines = _plan(self.trials, best)
        return best

    def _tune_eager(self, best: Settings) -> Settings:
        context = self._context
        until = self._deadlines.eager_end
        if Stage.COMPILE in context.policy.stages:
            compiling_s = compiling.time_to_compile_s(self.trials, best)
            compile_start = self._deadlines.trials_end - compiling_s
            if compile_start >= _LEAST_EAGER * context.budget.total_s:
                until = min(until, compile_start)
        return eager.tune_eager(self.trials, best, until)

    def _compile(self, plain: Settings) -> Settings:
        """Compile the best, and then settle the settings that depend on the outcome."""
        trials = self.trials
        until = self._deadlines.eager_end
        best = compiling.tune_compile(trials, plain, until, self._deadlines.trials_end)
        self._context.stage("Trying settings")
        # If compiling lost, the other settings get the time that was set aside for it.
        names = () if best is plain else _AFTER_COMPILING
        best = eager.one_at_a_time(trials, best, until, names)
        return eager.choose_filling_workers(trials, best, until)

    def _revert(self, best: Settings) -> Settings:
        assert self._start
        budget = self._context.budget
        self._context.stage("Putting back what does not pay")
        overdue = budget.elapsed_s + _REVERTING * budget.total_s
        until = min(max(self._deadlines.revert_end, overdue), self._deadlines.trials_end)
        return revert_idle(self.trials, best, self._start, until)

    def _tune_batch_size(self, best: Settings) -> Settings:
        """Choose a finalist with another batch size. `best` stays the best at the user's own."""
        if self.trials.space.must_change or self.trials.space.other_batches(best):
            self._context.stage("Trying other batch sizes")
            self._choice = tune_batch_size(self.trials, best, self._deadlines.trials_end)
        return best

    def _catch_up(self, best: Settings) -> Settings:
        """Give what had to wait for the later stages the time that they left."""
        trials = self.trials
        if self._choice.best or trials.space.must_change:
            return best
        waiting = trials.untried
        trials.untried = {}
        for changes in waiting.values():
            candidate = trials.space.offered(best, **changes)
            if candidate and candidate.batch_scale == 1 and candidate not in trials.history:
                best = trials.challenge(best, candidate, self._deadlines.trials_end)
        return best

    def _tune_kernels(self, best: Settings) -> Settings:
        self.eager_best = best
        self.trials.space.held = set(self._context.policy.held)
        self._context.stage("Trying other kernels for the step")
        stage = kernels.KernelStage(self.trials, self._training, best, self._publish_interim)
        return stage.run(self._deadlines.trials_end)

    def _publish_interim(self, best: Settings, untried: str) -> None:
        """Publish the result so far, with a note on what is `untried`. A best is confirmed once."""
        context = self._context
        if self._interim is None or self._interim[0] != best:
            count = len(context.notes)
            self._interim = best, self._confirm(best)
            del context.notes[count:], context.wanted_s[:]  # the final result has its own
        outcome = self._interim[1]
        notes = list(dict.fromkeys([*context.notes, untried, *outcome.tuned.notes]))
        self._publish(replace(outcome, tuned=outcome.tuned.model_copy(update={"notes": notes})))

    def _confirm(self, best: Settings) -> Outcome:
        assert self._start
        trials = self.trials
        self._context.stage("Confirming beside the baseline")
        finalists = [self._start, best, *filter(None, [self._choice.best])]
        diagnosis_s = trials.costs.measure_s(best, best, best)
        confirmation = confirm(trials, finalists, self._context.budget.total_s - diagnosis_s)
        return conclude(trials, self._start, best, self._choice, confirmation)

    def so_far(self) -> Outcome | None:
        """After an interruption: the best that has passed its checks. It runs nothing."""
        if self._start is None or (self.trials.space.must_change and not self.trials.cleared):
            return None
        trials = self.trials
        if self._context.policy.explains_resuming:
            self._context.note("The search was interrupted. Continue it with --resume.")
        checked = [s for s in trials.winners if s.batch_scale == 1 and trials.history.works(s)]
        best = max([self._start, *checked], key=trials.value)
        choice = BatchChoice(trials.cleared[-1] if trials.cleared else None)
        return conclude(trials, self._start, best, choice, None)

    def _begin(self, path: Path | None, resume: bool) -> Trials:
        context = self._context
        setup, baseline = inspection.describe(context)
        stamp = identity.stamp(context.config, setup)
        saved = Saved.read(path, stamp) if path and resume else None
        if saved:
            saved = replace(saved, facts=replace(saved.facts, supports=context.runner.supports))
            first = [Trial.of(saved.facts.baseline, saved.facts.timing)]
            resumed = f"Resumed after {len(saved.trials)} saved trials."
            if context.policy.explains_resuming:
                context.note(resumed, True)
            else:
                context.stage(resumed)
        else:
            if resume and context.policy.explains_resuming:
                context.note("There was no saved search to resume, so this one starts anew.", True)
            facts, first = inspection.inspect(context, setup, baseline)
            saved = Saved(facts, [])
        space = Space(context, saved.facts)
        trials = Trials(context, space, Study(space.choices, stamp, saved, path, self._sampler))
        for _, trial in saved.trials:
            trials.restore(trial)
        for trial in first:
            if trial.settings not in trials.history:
                trials.enter(trial)
        return trials
