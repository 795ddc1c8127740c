"""Tries the settings that change a step's kernels, each once it would have paid for its trial.

`cuda_graph` and `compile: traced` replay the whole step, which not every step allows. The other
settings need only the model's call.
"""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from autotune.diagnosis.findings import is_overhead
from autotune.errors import Cause
from autotune.probes import questions
from autotune.settings import REPLAYS, Settings, describe
from autotune.tuner.trials import NO_REPLAY_CAUSES, Trials

# The part of the forward and backward passes that each can be hoped to save.
# A graph comes first, since the others gain nothing while the launches set the pace.
_SAVES = {"cuda_graph": 0.5, "autocast": 0.35, "tf32": 0.25, "channels_last": 0.2, "compile": 0.2}
NAMES = tuple(_SAVES)
_TRACING_SAVES_OF_OVERHEAD = 0.65
_LEAST_SHARE = 0.01  # of a step, that the model is taken to be
_SLOWED_BY_COMPILER = 0.25  # on the last free core, which may be the other half of a busy one
_ARITHMETIC_S = 0.008  # a quicker step on a CPU has too little for a cast or a layout to pay
_LITTLE_FROM_THREADS = 0.15  # as a log: less than compiling saves a small step
_SHORT_WAIT_S = 6.0  # of training. A longer wait first gets the result so far written
_TRACED = ("compile", "traced")


@dataclass(frozen=True)
class Training:
    """The real training that a search's trials are part of.

    Attributes:
        trained_s: Returns its length so far, earlier runs included. If endless, nothing waits.
        model_share: Returns the part of a step that is its forward and backward passes.
    """

    trained_s: Callable[[], float] = lambda: math.inf
    model_share: Callable[[Settings], float] = lambda settings: 1.0


def _is_overhead_bound(trials: Trials, best: Settings) -> bool:
    """Return whether Python's overhead dominates the step.

    On a CPU, a quick step that gains little from its threads has little arithmetic.
    """
    facts, history = trials.space.facts, trials.history
    alone = trials.space.offered(best, num_threads=1) if best.device == "cpu" else None
    gains = history.paired(alone, best) if alone and alone in history else []
    threads_idle = best.num_threads == 1 or (
        gains and statistics.median(gains) > -_LITTLE_FROM_THREADS
    )
    quick = best.batch_size / history.rate(best) < _ARITHMETIC_S
    return is_overhead(facts, facts.split) or bool(threads_idle and quick)


class KernelStage:
    """Times one change after another against the best so far.

    Args:
        before_long_wait: Is given the best so far, and a note on what is yet to be tried.
    """

    def __init__(
        self,
        trials: Trials,
        training: Training,
        best: Settings,
        before_long_wait: Callable[[Settings, str], None],
    ) -> None:
        self._trials = trials
        self._space = trials.space
        self._training = training
        self._best = best
        self._before_long_wait = before_long_wait
        self._is_overhead_bound = _is_overhead_bound(trials, best)
        self._is_endless = math.isinf(training.trained_s())

    def run(self, until: float) -> Settings:
        """Return the best settings."""
        start = self._best
        for name in NAMES:
            for value in self._space.values(name):
                if value != getattr(start, name) and self._is_worth_trying(name, value):
                    self._try_value(name, value, until)
        if self._is_endless and self._best.compile != start.compile:
            # The compiler chooses layouts itself, so what helped or harmed before may not now.
            self._try_value("channels_last", not self._best.channels_last, until)
        return self._best

    def _is_worth_trying(self, name: str, value: Any) -> bool:
        space, best = self._space, self._best
        if name in space.limits or (name, value) in REPLAYS:
            return True
        if name == "compile":
            # On a CPU it builds the kernels of a trace, with more Python round them.
            is_beaten = best.compile == "traced" and (self._is_overhead_bound or not best.on_cuda)
            return value == "default" and not is_beaten
        if self._is_endless:
            return True
        if name == "tf32" and best.autocast != "none":
            return False
        is_quick = best.device == "cpu" and space.facts.split.step_s < _ARITHMETIC_S
        is_launch_bound = self._is_overhead_bound and True not in space.choices["cuda_graph"]
        return not (is_quick or is_launch_bound)

    def _try_value(self, name: str, value: Any, until: float) -> None:
        space = self._space
        if value not in space.values(name):  # an earlier failure has ruled it out
            return
        changes = {name: value}
        if (name, value) == _TRACED and self._is_overhead_bound:
            changes["num_threads"] = 1  # the others gain it nothing, and this frees a core
        elif name == "compile" and value != "traced":
            changes["cuda_graph"] = False  # the model's call is the rival of a replay
        if not (candidate := space.offered(self._best, **changes)):
            return
        cause = self._challenge(candidate, name, until)
        if cause in NO_REPLAY_CAUSES and candidate.is_replayed and (name, value) not in REPLAYS:
            # The replay refused this change, but the model's call may take it.
            plain = {key: getattr(space.baseline, key) for key, _ in REPLAYS if key != name}
            if (other := space.offered(candidate, **plain)) and not other.is_replayed:
                self._challenge(other, name, until)

    def _challenge(self, candidate: Settings, name: str, until: float) -> Cause:
        """Wait until `candidate` would have paid, and time it. Return the cause, if it fails."""
        trials, context, history = self._trials, self._trials.context, self._trials.history
        if candidate not in history or history.works(candidate):
            self._wait_until_repaid(candidate, name)
        self._best = trials.challenge_dear(self._best, candidate, until, context.budget.patience_s)
        context.require(questions.Wait(self._best, 0))  # which frees the loser's memory
        if not history.works(candidate):
            self._rule_out(candidate, name)
        return history[candidate].trial.cause

    def _rule_out(self, failed: Settings, name: str) -> None:
        """Ban the values that a failed change of `name` speaks against, and no others."""
        trial = self._trials.history[failed].trial
        values: list[tuple[str, Any]] = []
        if trial.cause is Cause.NO_COMPILER:
            values = [("compile", mode) for mode in self._space.values("compile") if mode != "none"]
        elif trial.cause is Cause.NO_GRAPH and failed.cuda_graph:  # a trace may still serve
            values = [("cuda_graph", True)]
        elif trial.cause in NO_REPLAY_CAUSES and failed.is_replayed:
            values = list(REPLAYS)
        for each, value in values:
            if value != getattr(self._best, each):  # which is known to run
                self._space.ban(each, value)
        if name == "compile":  # whatever changed with it is not to blame
            self._trials.rule_out_value(name, trial)

    def _wait_until_repaid(self, candidate: Settings, name: str) -> None:
        after_s = self._pays_after_s(candidate, name)
        if after_s > self._training.trained_s() + _SHORT_WAIT_S:
            self._before_long_wait(
                self._best,
                f"`{describe({name: getattr(candidate, name)})}` was not tried: that pays only "
                f"after {after_s:.0f} s of training. `autotune search` tries it at once.",
            )
        self._trials.context.require(questions.Wait(self._best, after_s))

    def _pays_after_s(self, candidate: Settings, name: str) -> float:
        """Return how long the job must have trained, for this trial to have paid for itself."""
        saves = _SAVES[name]
        if name == "compile" and candidate.compile == "traced" and self._is_overhead_bound:
            saves = _TRACING_SAVES_OF_OVERHEAD
        if candidate.device == "cpu":
            saves *= max(self._training.model_share(self._best), _LEAST_SHARE)
        waits = not self._compiles_in_background(candidate, saves)
        return self._trials.costs.first_step_s(candidate.compile if waits else "none") / saves

    def _compiles_in_background(self, candidate: Settings, saves: float) -> bool:
        """Return whether the job goes on while a free core compiles. Only a trace allows that."""
        facts = self._space.facts
        busy = (candidate.num_threads or facts.setup.threads) + candidate.active_workers
        is_free = candidate.device == "cpu" and busy < facts.cores
        is_harmless = saves > _SLOWED_BY_COMPILER or busy + 1 < facts.cores
        return candidate.compile == "traced" and is_free and is_harmless
