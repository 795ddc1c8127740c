"""A search whose trials are a script's own steps, so that time spent on a loser is the user's."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.diagnosis.findings import is_overhead
from autotune.errors import Cause
from autotune.probes import questions
from autotune.settings import RECORDED, Settings, describe
from autotune.tuner.conclusion import conclude
from autotune.tuner.context import Context
from autotune.tuner.outcome import Outcome
from autotune.tuner.search import Search
from autotune.tuner.stages import eager
from autotune.tuner.stages.batch_size import BatchChoice
from autotune.tuner.stages.confirm import confirm
from autotune.tuner.stages.pins import apply_pins
from autotune.tuner.stages.revert import revert_idle

_EAGER, _TRIALS = 0.55, 0.85  # of the budget
_FEWEST_PAIRS = 3  # its measurements are short, and a close rival costs the job almost nothing
_CONFIRMING_ROUNDS = 7  # half of whose steps run at the baseline's speed
# What the job waits for a recording and for a cold compiler: at least, and for each operation.
_RECORDING_S, _RECORDING_OPERATION_S = 0.6, 0.002
_COMPILER_S, _COMPILER_OPERATION_S = 7.0, 0.03
# The part of the forward and backward passes that each can be hoped to save.
# A graph comes first, since the others gain nothing while the launches set the pace.
_SAVES = {"cuda_graph": 0.5, "autocast": 0.35, "tf32": 0.25, "channels_last": 0.2, "compile": 0.2}
_SAVES_OF_OVERHEAD, _LEAST_SHARE = 0.65, 0.01
_SLOWED_BY_COMPILER = 0.25  # on the last free core, which may be the other half of a busy one
_ARITHMETIC_S = 0.008  # a quicker step on a CPU has too little for a cast or a layout to pay
_LITTLE_FROM_THREADS = 0.15  # as a log: less than compiling saves a small step
_SHORT_WAIT = 6.0  # seconds of training. A longer wait first gets the result so far written


@dataclass(frozen=True)
class Job:
    """What the search must know of the run that it is part of."""

    trained_s: Callable[[], float]  # in this run and the earlier ones. Endless, if nothing waits
    publish: Callable[[Outcome], None]
    model_share: Callable[[Settings], float]  # of a step
    eager_best: dict[str, Any] | None = None  # if an earlier run got as far as the recordings


class ScriptSearch(Search):
    def __init__(self, context: Context, job: Job) -> None:
        super().__init__(context)
        self._job = job
        self.eager_best: Settings | None = None

    @property
    def best(self) -> Settings | None:
        """So far."""
        if self._start is None:
            return None
        return next(filter(self.trials.history.works, reversed(self.trials.winners)), self._start)

    def run(self, path: Path | None = None, resume: bool = False) -> Outcome:
        context, total_s = self._context, self._context.budget.total_s
        trials = self.trials = self._begin(path, resume)
        trials.fewest_pairs = _FEWEST_PAIRS
        # cuDNN keeps the kernels that it chose in the first step, so that cannot be compared.
        trials.space.held = {*RECORDED, "cudnn_benchmark"}
        start = self._start = apply_pins(trials)
        best = self.eager_best = self._earlier_best(start) or self._tune_eager(start)
        trials.space.held = {"cudnn_benchmark"}
        context.stage("Trying recordings of the step")
        best = self._record(start, best, _TRIALS * total_s)
        return self._conclude(start, best)

    def _earlier_best(self, start: Settings) -> Settings | None:
        trials, changes = self.trials, self._job.eager_best
        best = None if changes is None else trials.space.fit(start, **changes)
        if not (best and trials.history.works(best) and trials.space.holds_pins(best)):
            return None
        trials.run(best)  # which checks the data again
        trials.winners.append(best)
        return best if trials.history.works(best) and trials.timer.again(best) else None

    def _tune_eager(self, start: Settings) -> Settings:
        trials, total_s = self.trials, self._context.budget.total_s
        self._context.stage("Trying settings")
        best = eager.try_guess(trials, start, _EAGER * total_s)
        best = eager.tune_eager(trials, best, _EAGER * total_s)
        return revert_idle(trials, best, start, _TRIALS * total_s)

    def _conclude(self, start: Settings, best: Settings) -> Outcome:
        context = self._context
        context.stage("Confirming beside the baseline")
        rounds = confirm(self.trials, [start, best], context.budget.total_s, _CONFIRMING_ROUNDS)
        return conclude(self.trials, start, best, BatchChoice(), rounds)

    def _is_small(self, best: Settings) -> bool:
        """On a CPU, a step that gains little from its threads has little arithmetic."""
        trials, facts = self.trials, self.trials.space.facts
        alone = trials.space.offered(best, num_threads=1) if best.device == "cpu" else None
        gains = trials.history.paired(alone, best) if alone and alone in trials.history else []
        threads_idle = best.num_threads == 1 or (
            gains and statistics.median(gains) > -_LITTLE_FROM_THREADS
        )
        quick = best.batch_size / trials.history.rate(best) < _ARITHMETIC_S
        return is_overhead(facts, facts.split) or bool(threads_idle and quick)

    def _pays_after_s(self, candidate: Settings, name: str, saves: float) -> float:
        """How long the job must have trained, for trying this to have paid for itself by now."""
        facts = self.trials.space.facts
        operations = facts.step.operations
        cost_s = _RECORDING_S + _RECORDING_OPERATION_S * operations
        busy = (candidate.num_threads or facts.setup.threads) + candidate.active_workers
        free = candidate.device == "cpu" and busy < facts.cores
        harmless = saves > _SLOWED_BY_COMPILER or busy + 1 < facts.cores
        if name == "compile" and not (free and harmless):
            cost_s += _COMPILER_S + _COMPILER_OPERATION_S * operations
        return cost_s / saves

    def _saves(self, best: Settings, name: str, small: bool) -> float:
        share = max(self._job.model_share(best), _LEAST_SHARE) if best.device == "cpu" else 1.0
        return share * (_SAVES_OF_OVERHEAD if small and name == "compile" else _SAVES[name])

    def _moves(self, small: bool) -> list[tuple[str, object]]:
        space = self.trials.space
        moves = [(name, value) for name in _SAVES for value in space.values(name)[1:]]
        quick = space.baseline.device == "cpu" and space.facts.split.step_s < _ARITHMETIC_S
        is_launch_bound = small and True not in space.values("cuda_graph")
        useless = ("autocast", "tf32", "channels_last") if is_launch_bound or quick else ()
        return [
            (name, value)
            for name, value in moves
            if name in space.limits
            or (name not in useless and (name != "compile" or value == "traced"))
        ]

    def _record(self, start: Settings, best: Settings, until: float) -> Settings:
        trials, context, published = self.trials, self._context, None
        small = self._is_small(best)
        for name, value in self._moves(small):
            # A small step gains nothing from threads once it is compiled, and that frees a core.
            alone = {"num_threads": 1} if small and name == "compile" else {}
            if not (candidate := trials.space.offered(best, **{name: value}, **alone)):
                continue
            if name == "tf32" and best.autocast != "none" and name not in trials.space.limits:
                continue
            after_s = self._pays_after_s(candidate, name, self._saves(best, name, small))
            if after_s > self._job.trained_s() + _SHORT_WAIT and published != best:
                notes = len(context.notes)
                context.note(
                    f"`{describe({name: value})}` was not tried: that pays only after "
                    f"{after_s:.0f} s of training. `autotune search` tries it at once."
                )
                self._job.publish(self._conclude(start, published := best))
                del context.notes[notes:], context.wanted_s[:]
            context.require(questions.Wait(best, after_s))
            best = trials.challenge_dear(best, candidate, until, timeout_s=1.0)
            context.require(questions.Wait(best, 0))  # which frees the loser's memory
            if trials.history[candidate].trial.cause in (Cause.UNRECORDABLE, Cause.NO_COMPILER):
                break
        return best
