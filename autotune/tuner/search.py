"""A whole search: its stages in order, and their deadlines."""

from dataclasses import dataclass, replace
from pathlib import Path

from optuna.samplers import BaseSampler

from autotune.records import Trial
from autotune.settings import Settings
from autotune.tuner import identity, inspection
from autotune.tuner.budget import OVERTIME
from autotune.tuner.conclusion import conclude
from autotune.tuner.context import Context
from autotune.tuner.outcome import Outcome
from autotune.tuner.space import Space
from autotune.tuner.stages import compiling, eager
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


@dataclass(frozen=True)
class Plan:
    eager_end: float
    revert_end: float
    trials_end: float


def _plan(trials: Trials, best: Settings) -> Plan:
    space, context, total_s = trials.space, trials.context, trials.context.budget.total_s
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
    return Plan(revert_end - _REVERTING * total_s, revert_end, trials_end)


class Search:
    def __init__(self, context: Context, sampler: BaseSampler | None = None) -> None:
        self._context, self._sampler = context, sampler
        self._start: Settings | None = None

    def run(self, path: Path | None = None, resume: bool = False) -> Outcome:
        """`path` is where the trials are saved."""
        context = self._context
        trials = self.trials = self._begin(path, resume)
        start = self._start = apply_pins(trials)
        context.stage("Trying settings")
        begin = survey if trials.space.facts.has_slow_steps else eager.try_guess
        best = begin(trials, start, _plan(trials, start).eager_end)
        plan = _plan(trials, best)
        best = self._tune(best, plan)
        context.stage("Putting back what does not pay")
        overdue = context.budget.elapsed_s + _REVERTING * context.budget.total_s
        best = revert_idle(trials, best, start, min(max(plan.revert_end, overdue), plan.trials_end))
        choice = BatchChoice()
        if trials.space.must_change or trials.space.other_batches(best):
            context.stage("Trying other batch sizes")
            choice = tune_batch_size(trials, best, plan.trials_end)
        if choice.best is None and not trials.space.must_change:
            best = self._catch_up(best, plan.trials_end)
        context.stage("Confirming beside the baseline")
        finalists = [start, best, *filter(None, [choice.best])]
        diagnosis_s = trials.costs.measure_s(best, best, best)
        confirmation = confirm(trials, finalists, context.budget.total_s - diagnosis_s)
        return conclude(trials, start, best, choice, confirmation)

    def _tune(self, best: Settings, plan: Plan) -> Settings:
        """At the user's own batch size."""
        trials, context = self.trials, self._context
        compile_start = plan.trials_end - compiling.time_to_compile_s(trials, best)
        if compile_start < _LEAST_EAGER * context.budget.total_s:
            compile_start = plan.eager_end
        plain = eager.tune_eager(trials, best, min(plan.eager_end, compile_start))
        best = compiling.tune_compile(trials, plain, plan.eager_end, plan.trials_end)
        context.stage("Trying settings")
        # If compiling lost, the other settings get the time that was set aside for it.
        names = () if best is plain else _AFTER_COMPILING
        best = eager.one_at_a_time(trials, best, plan.eager_end, names)
        return eager.choose_filling_workers(trials, best, plan.eager_end)

    def _catch_up(self, best: Settings, until: float) -> Settings:
        """What had to wait for the later stages gets the time that they left."""
        trials = self.trials
        waiting, trials.untried = trials.untried, {}
        for changes in waiting.values():
            candidate = trials.space.offered(best, **changes)
            if candidate and candidate.batch_scale == 1 and candidate not in trials.history:
                best = trials.challenge(best, candidate, until)
        return best

    def so_far(self) -> Outcome | None:
        """After an interruption: the best that has passed its checks. It runs nothing."""
        if self._start is None or (self.trials.space.must_change and not self.trials.cleared):
            return None
        trials = self.trials
        if not trials.space.facts.supports.is_script:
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
            context.stage(resumed) if saved.facts.supports.is_script else context.note(
                resumed, True
            )
        else:
            if resume and not context.runner.supports.is_script:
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
