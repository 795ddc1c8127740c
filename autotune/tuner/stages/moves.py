"""Lists what is worth trying on a running script, with what each try may gain and will cost.

A `Move` decides nothing itself. Its `make` builds candidates from the best settings and gives them
to `Trials`, which returns the better settings. `running.py` chooses when a move is made.
"""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from autotune.diagnosis.estimates import is_overhead
from autotune.records import Balance, Facts, Shares
from autotune.settings import (
    COMPILED_FOR,
    IRREVERSIBLE,
    LOADING,
    RECORDED,
    REPLAYS,
    ROUNDING,
    WORKERS,
    Settings,
    describe,
)
from autotune.tuner import inspection
from autotune.tuner.comparison import LEAST_GAIN
from autotune.tuner.stages import eager
from autotune.tuner.stages.ablate import ablate_settings
from autotune.tuner.stages.kernels import try_kernels
from autotune.tuner.trials import Trials

COMBINATIONS = "combinations"

# The share of the forward and backward passes that each setting can be hoped to save.
# A graph comes first, since the others gain nothing while the launches set the pace.
_KERNEL_SAVES = {
    "cuda_graph": 0.5,
    "autocast": 0.35,
    "tf32": 0.25,
    "channels_last": 0.2,
    "compile": 0.2,
}
_TRACING_SAVES_OF_OVERHEAD = 0.65  # the same for a trace, where Python's overhead dominates
_SAVES_OF_UPDATE = {"fused_optimizer": 0.7, "foreach": 0.3}  # of the optimizer's update
_THREADS_SAVE_OF_OVERHEAD = 0.3  # of a step, where overhead dominates or the machine is busy
_UNSEEN_SAVING = 0.08  # of a step: what workers or threads can cost without any share showing it

# What tells one kind of job from another.
_FEW_THREADS = 4  # a step with much arithmetic keeps so many busy
_SMALL_STEP_S = 0.03  # on a CPU, a quicker one may lose more to its threads than it gains
_ARITHMETIC_S = 0.008  # a quicker step on a CPU has too little for a cast or a layout to pay
_TINY_S = 0.001  # and one as quick as this has too little for threads, whatever their timing said
_LITTLE_FROM_THREADS = 0.15  # as a log: less than compiling saves a small step
_SLOW_FILL_S = 2.0  # a cache that fills sooner needs no workers for it

# What the moves cost.
_LEAST_CHECK_S = 0.1  # to check the dataset
_WORKERS_S = 0.2  # to check and to start them
_OPTUNA_S = 1.0  # to import it, and for its sampler
_COMPILER_BESIDE_S = 1.0  # that steps lose to a compiler on another core, and to loading its result
_USUAL_RISK = 0.3  # the share by which a losing candidate slows the steps while it is timed

_TRACED = ("compile", "traced")


@dataclass(frozen=True)
class LiveTraining:
    """The real training that a search's trials are part of.

    Attributes:
        balance: Returns the run so far. If that is endless, nothing waits.
        shares: Returns the parts of a step under settings that have been timed.
        is_exact: Whether the run must end with the bits that it would have untuned.
        must_stay_eager: Returns whether a setting in force cannot work through a graph.
        can_check_within: Returns whether checking the dataset takes no more than so many seconds.
    """

    balance: Callable[[], Balance] = Balance
    shares: Callable[[Settings], Shares] = lambda settings: Shares()
    is_exact: bool = False
    must_stay_eager: Callable[[], bool] = lambda: False
    can_check_within: Callable[[float], bool] = lambda seconds: True


@dataclass(frozen=True)
class Move:
    """One thing to try, such as the other values of a setting.

    Attributes:
        name: As a tuned file lists it under `untried`. It begins with the setting's name.
        hope: The share of a step's time that it may save.
        make: Is given the best settings and a deadline, and returns the better settings.
        setup_s: What it costs before any timing.
        risk: The share by which it may slow the steps while it is timed.
    """

    name: str
    hope: float
    make: Callable[[Settings, float], Settings]
    setup_s: float = 0.0
    risk: float = 0.0

    @property
    def setting(self) -> str:
        return self.name.partition(":")[0]


class Moves:
    """Lists the moves that are worth making from some settings.

    Args:
        has_seen_data: Whether the inspection has shown which caches and workers are safe.
    """

    def __init__(self, trials: Trials, training: LiveTraining, has_seen_data: bool) -> None:
        self._trials = trials
        self._space = trials.space
        self._training = training
        self._has_seen_data = has_seen_data
        self._has_seen_workers = has_seen_data
        self._check_s = 0.0  # the least that checking the dataset is known to take
        self._hold_workers_if_random()
        self._is_endless = trials.allowance.is_endless
        self._is_overhead_bound: bool | None = None  # fixed by the first change of kernels

    @property
    def _facts(self) -> Facts:
        return self._space.facts

    def worth_making(self, best: Settings) -> list[Move]:
        """Return the moves that could pay from `best`, in the order in which to make them.

        The cheap ones come first, by their hope, then their combinations, and then the kernels.
        """
        shares = self._training.shares(best)
        combinations = Move(
            COMBINATIONS, hope=1.0, make=self._combine, setup_s=_OPTUNA_S, risk=_USUAL_RISK
        )
        moves = [*self._quick_moves(best), combinations, *self._kernel_moves(best, shares)]
        if self._training.must_stay_eager():
            moves = [move for move in moves if move.setting not in RECORDED]
        return [self._with_recompile_cost(move, best) for move in moves if self._could_pay(move)]

    def _quick_moves(self, best: Settings) -> list[Move]:
        """Return the moves that change no kernels, with the most hopeful first."""
        shares = self._training.shares(best)
        moves = [*self._loader_moves(best, shares), *self._step_moves(best, shares)]
        return sorted(moves, key=lambda move: -move.hope)

    def _could_pay(self, move: Move) -> bool:
        """Return whether a move may gain what it needs to win. A pin or an endless run tries it."""
        is_rounding = move.setting in ROUNDING
        margin = self._trials.rounding_margin if is_rounding else LEAST_GAIN
        return self._is_endless or move.setting in self._space.limits or move.hope > margin

    def _with_recompile_cost(self, move: Move, best: Settings) -> Move:
        """Return the move with a compilation as its set-up, if it makes `best` compile again."""
        recompiles = move.setting in COMPILED_FOR and move.setting != "compile"
        if best.compile == "none" or not recompiles:
            return move
        return replace(move, setup_s=self._trials.costs.first_step_s(best.compile))

    def _other_values(self, best: Settings, name: str) -> list[Any]:
        """Return the values on offer, but for those of `best` and of the script as written."""
        known = getattr(best, name), getattr(self._space.baseline, name)
        return [value for value in self._space.values(name) if value not in known]

    def _try_other_values(self, name: str, best: Settings, until: float) -> Settings:
        """Challenge the best with each other value of one setting."""
        for value in self._other_values(best, name):
            best = self._trials.challenge(best, self._space.offered(best, **{name: value}), until)
        return best

    def _setting_move(self, best: Settings, name: str, hope: float) -> Iterator[Move]:
        """Yield the move that tries the other values of one setting, if it has any."""
        if self._other_values(best, name):
            yield Move(name, hope, partial(self._try_other_values, name))

    def _loader_moves(self, best: Settings, shares: Shares) -> Iterator[Move]:
        """Yield the moves for the cache and the workers, which can save the wait for data."""
        hope = max(shares.wait, _UNSEEN_SAVING if best.active_workers else 0.0)
        if not self._has_seen_data and "cache" in self._facts.supports.settings:
            if hope > LEAST_GAIN:
                self._estimate_check()
            yield Move("cache", hope, self._tune_cache, setup_s=self._check_s)
            yield Move("num_workers", hope, self._tune_workers, setup_s=self._check_s + _WORKERS_S)
            return
        if self._other_values(best, "cache"):
            yield Move("cache", hope, self._tune_cache)
        fill_s = self._facts.data.sample_s * (self._facts.setup.rows or 0)
        if self._other_values(best, "num_workers") and (not best.resident or fill_s > _SLOW_FILL_S):
            worth = max(hope, _UNSEEN_SAVING) if best.resident else hope
            yield Move(
                "num_workers", worth, self._tune_workers, setup_s=_WORKERS_S, risk=_USUAL_RISK
            )
        if best.active_workers:
            yield from self._setting_move(best, "persistent_workers", shares.wait)
            yield from self._setting_move(best, "reset_affinity", shares.wait)

    def _estimate_check(self) -> None:
        """Raise the estimate of the dataset's check, if the allowance covers it but falls short."""
        spare_s = self._training.balance().spare_s
        if spare_s >= self._check_s and not self._training.can_check_within(spare_s):
            self._check_s = max(_LEAST_CHECK_S, 2 * spare_s)

    def _inspect_data(self, with_workers: bool) -> None:
        """Find out which caches and workers are safe, now that they are wanted."""
        with_workers = with_workers or bool(self._space.baseline.num_workers)
        is_known = self._has_seen_workers if with_workers else self._has_seen_data
        if is_known:
            return
        context = self._trials.context
        facts = inspection.with_data(context, self._facts, with_workers)
        self._space.renew(context, facts, LOADING)
        self._has_seen_data = True
        self._has_seen_workers = with_workers
        self._hold_workers_if_random()

    def _hold_workers_if_random(self) -> None:
        """Keep the script's own workers in a bit-exact run whose data may be random."""
        data = self._facts.data
        if self._training.is_exact and (data.random or data.may_draw):
            self._space.held |= dict(zip(WORKERS, self._space.baseline.values_of(WORKERS)))

    def _tune_cache(self, best: Settings, until: float) -> Settings:
        self._inspect_data(with_workers=False)
        return self._try_other_values("cache", best, until)

    def _tune_workers(self, best: Settings, until: float) -> Settings:
        self._inspect_data(with_workers=True)
        if best.resident:
            return eager.choose_filling_workers(self._trials, best, until)
        return eager.tune_count(self._trials, best, until, "num_workers")

    def _step_moves(self, best: Settings, shares: Shares) -> Iterator[Move]:
        """Yield the moves for the optimizer, memory and threads, which need no set-up."""
        for name, saves in _SAVES_OF_UPDATE.items():
            yield from self._setting_move(best, name, saves * shares.update)
        yield from self._setting_move(best, "pin_memory", _UNSEEN_SAVING)
        yield from self._setting_move(
            best, "keep_freed_memory", self._facts.timing.usage.paging_share
        )
        if self._other_values(best, "num_threads"):
            hope = self._hope_of_threads(best)
            risk = _USUAL_RISK if hope > _UNSEEN_SAVING else 2 * _USUAL_RISK
            yield Move("num_threads", hope, self._tune_threads, risk=risk)

    def _tune_threads(self, best: Settings, until: float) -> Settings:
        if self._hope_of_threads(best) == _THREADS_SAVE_OF_OVERHEAD:
            best = self._trials.challenge(best, self._space.offered(best, num_threads=1), until)
        return eager.tune_count(self._trials, best, until, "num_threads")

    def _hope_of_threads(self, best: Settings) -> float:
        """Return the share of a step that another number of threads may save."""
        facts = self._facts
        threads = best.num_threads or facts.setup.threads
        if facts.is_busy or is_overhead(facts, facts.split):
            return _THREADS_SAVE_OF_OVERHEAD
        is_crowded = threads + best.active_workers > facts.cores or threads > _FEW_THREADS
        is_small = facts.split.step_s < _SMALL_STEP_S or best.device != "cpu"
        return _UNSEEN_SAVING if is_crowded or is_small or threads < facts.cores else 0.0

    def _combine(self, best: Settings, until: float) -> Settings:
        """Change one setting at a time, let the sampler combine them, and revert what is idle."""
        trials = self._trials
        expensive = (*_KERNEL_SAVES, *(COMPILED_FOR if best.compile != "none" else ()))
        if self._has_seen_data:
            self._inspect_data(with_workers=len(self._space.values("num_workers")) > 1)
        else:  # the loader takes too little time for its check to pay
            expensive += tuple(name for name in LOADING if name != "pin_memory")
        with self._space.holding(best, (*expensive, *self._settled(best))):
            start = next(self._space.starts(), best).with_values_from(best, tuple(self._space.held))
            return ablate_settings(trials, eager.tune_eager(trials, best, until), start, until)

    def _settled(self, best: Settings) -> list[str]:
        """Return the settings whose other values would only lose a run's time in combinations.

        They are those that cannot save enough, a cache that has won, and what cannot be undone.
        """
        if self._is_endless:
            return []
        hopeless = [move.setting for move in self._quick_moves(best) if not self._could_pay(move)]
        return [*hopeless, *IRREVERSIBLE, *(["cache"] if best.resident else [])]

    def _has_little_arithmetic(self, best: Settings) -> bool:
        """Return whether Python's overhead dominates the step.

        On a CPU, a quick step that gains little from its threads has little arithmetic.
        """
        if self._is_overhead_bound is not None:
            return self._is_overhead_bound
        history = self._trials.history
        alone = self._space.offered(best, num_threads=1) if best.device == "cpu" else None
        gains = history.paired(alone, best) if alone and alone in history else []
        is_level = bool(gains) and statistics.median(gains) > -_LITTLE_FROM_THREADS
        threads_idle = best.num_threads == 1 or is_level
        step_s = best.batch_size / history.rate(best)
        is_quick = step_s < (_ARITHMETIC_S if threads_idle else _TINY_S)
        return is_overhead(self._facts, self._facts.split) or (is_quick and best.device == "cpu")

    def _kernel_moves(self, best: Settings, shares: Shares) -> Iterator[Move]:
        """Yield the moves for CUDA Graphs, precision, memory layout and the compiler."""
        is_small = self._has_little_arithmetic(best)
        for name, saves in _KERNEL_SAVES.items():
            for value in self._other_values(best, name):
                if not self._is_suitable(best, name, value, is_small):
                    continue
                changes = {name: value}
                hope = saves
                if (name, value) == _TRACED and is_small:
                    changes["num_threads"] = 1  # the others gain it nothing, and this frees a core
                    hope = _TRACING_SAVES_OF_OVERHEAD
                elif name == "compile" and value != "traced":
                    changes["cuda_graph"] = False  # the model's call is the rival of a replay
                label = name if value is True else describe({name: value})
                hope *= shares.model if best.device == "cpu" else 1.0
                yield from self._kernel_move(best, label, changes, hope)
        if self._is_endless and best.compile != "none":
            # The compiler chooses layouts itself, so what helped or harmed before may not now.
            changes = {"channels_last": not best.channels_last}
            yield from self._kernel_move(best, "channels_last: when compiled", changes, 1.0)

    def _is_suitable(self, best: Settings, name: str, value: object, is_small: bool) -> bool:
        """Return whether a value of a kernel setting could help this kind of step."""
        space = self._space
        if name in space.limits or (name, value) in REPLAYS:
            return True
        if name == "compile":
            # On a CPU it builds the kernels of a trace, with more Python round them.
            is_beaten = best.compile == "traced" and (is_small or not best.on_cuda)
            return value == "default" and not is_beaten
        if self._is_endless:
            return True
        if name == "tf32" and best.autocast != "none":
            return False
        is_quick = best.device == "cpu" and self._facts.split.step_s < _ARITHMETIC_S
        is_launch_bound = is_small and True not in space.choices["cuda_graph"]
        return not (is_quick or is_launch_bound)

    def _kernel_move(
        self, best: Settings, label: str, changes: dict[str, Any], hope: float
    ) -> Iterator[Move]:
        """Yield the move that makes these changes, unless the first of them is not on offer."""
        name = next(iter(changes))
        candidate = self._space.offered(best, **changes)
        if candidate is None or getattr(candidate, name) != changes[name]:
            return

        def make(best: Settings, until: float) -> Settings:
            self._is_overhead_bound = self._has_little_arithmetic(best)
            return try_kernels(self._trials, best, until, candidate, name)

        yield Move(label, hope, make, setup_s=self._first_step_s(candidate), risk=_USUAL_RISK)

    def _first_step_s(self, candidate: Settings) -> float:
        """Estimate how long the job stands still. Only a trace can be compiled on a free core."""
        costs = self._trials.costs
        busy = (candidate.num_threads or self._facts.setup.threads) + candidate.active_workers
        if candidate.compile == "traced" and candidate.device == "cpu" and busy < self._facts.cores:
            return costs.first_step_s("none") + _COMPILER_BESIDE_S
        return costs.first_step_s(candidate.compile)
