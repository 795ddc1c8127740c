"""The cost model: what a measurement will take, and what a script will pay to set up."""

from collections.abc import Hashable

from autotune.measure.runner import Runner
from autotune.records import Facts, Timing
from autotune.settings import COMPILED_FOR, IRREVERSIBLE, Settings
from autotune.tuner.budget import Budget
from autotune.tuner.checks.checker import compared_batch_size
from autotune.tuner.history import History, key

_FILL_SHARE = 0.08  # of the budget. A cache that takes longer to fill is timed on some rows
_FEWEST_STEPS = 3  # in a measurement: the warm-up, an epoch's first, and one for the pace
_BRIEF_STEPS = 2  # the warm-up, and one more
_CHECK_STEPS = 7  # in a numerics check
_LEAST_PART = 0.5  # of a step, for a check on fewer samples, since its models take time to build
# With a cold cache on two cores, a step of 40 operations takes 8 s to trace and 15 s to compile
# with torch.compile, and one of 600 takes 45 s. Dynamo's reading is a part of each.
_READING_S = 0.6
_IMPORT_DYNAMO_S = 1.3
_READING_OPERATION_S = 0.002
_TRACING_S = 5.2
_COMPILING_S = 12.2
_COMPILING_OPERATION_S = 0.052
# Only the first compilation pays these two.
_IMPORT_COMPILER_S = 3.0
_COMPILE_HEADERS_S = 15.0
# What a timeout allows for.
_GRACE_S = 4.0  # a pause
_SLOWDOWN = 5  # settings that are so many times slower than expected
_FIRST_CUDA_S = 60.0  # for cuDNN to try its kernels on each shape, or for Dynamo to read a model
_SPAWN_S = 20.0  # for workers that import torch anew


class Costs:
    """Estimates times from the inspection's facts, and then from what measurements really took.

    Attributes:
        window_s: How long one measurement lasts.
        script_compile_s: What a script would pay to compile, by mode.
        cache_rows: The rows on which a cache is timed, or None if all can be filled in time.
    """

    def __init__(self, facts: Facts, budget: Budget, runner: Runner, history: History) -> None:
        self._facts = facts
        self._runner = runner
        self._history = history
        self.window_s = budget.window_s(facts.split.total_s)
        self._repeat_s: dict[Hashable, float] = {}
        self._compiled: dict[Hashable, float] = {}  # what each compilation took
        self._processes = {facts.baseline.values_of(IRREVERSIBLE)}
        self.script_compile_s: dict[str, float] = {}
        self._script_fill_s = 0.0
        self._first_time_s = 0.0
        sample_s = max(facts.data.sample_s, facts.split.loader_s / facts.split.batch_size)
        rows = 0 if facts.data.in_tensors else facts.setup.rows or 0
        affordable = int(_FILL_SHARE * budget.total_s / sample_s) if sample_s else rows
        affordable = max(affordable, 2 * facts.baseline.batch_size)
        self.cache_rows = affordable if affordable < rows else None
        self._fill_s = min(affordable, rows) * sample_s

    def learn_setup(self, settings: Settings, timing: Timing) -> None:
        """Learn what a script would pay to compile and to fill its cache.

        Later trials in one process compile faster than a script would, so the first counts.
        """
        self.script_compile_s.setdefault(settings.compile, timing.setup_s)
        self._script_fill_s = max(self._script_fill_s, timing.fill_s)

    def learn(self, settings: Settings, timing: Timing, took_s: float) -> None:
        """Learn from a measurement that took `took_s`, without the time to start its process."""
        self._processes.add(settings.values_of(IRREVERSIBLE))
        if self.compile_s(settings):
            self._compiled[settings.values_of(COMPILED_FOR)] = timing.setup_s
        if key(settings) not in self._repeat_s:  # such as cuDNN's search for kernels
            if settings.compile == "none":
                self._first_time_s = max(self._first_time_s, timing.setup_s)
            took_s -= timing.setup_s
        took_s -= min(timing.fill_s, self._fill_s)
        self._repeat_s[key(settings)] = max(self.window_s, took_s)
        self.learn_setup(settings, timing)

    def setup_s(self, settings: Settings) -> float:
        """Return what a script pays once for these settings, before it runs at their speed."""
        timing = self._history[settings].trial.timing
        own_s = timing.setup_s if timing else 0.0
        if settings.compile != "none":
            own_s = self.script_compile_s.get(settings.compile, own_s)
        return own_s if settings.cache == "none" else own_s + self._script_fill_s

    def first_step_s(self, mode: str) -> float:
        """Estimate how long Dynamo takes to read the step, and a cold compiler to build it.

        Under the compile mode `none` it is only read, as for autocast or another layout.
        """
        operations = self._facts.step.operations
        reading_s = _READING_S + _READING_OPERATION_S * operations
        if self._facts.step.needs_dynamo_import:
            reading_s += _IMPORT_DYNAMO_S
        if mode == "none":
            return reading_s
        fixed_s = _TRACING_S if mode == "traced" else _COMPILING_S
        return reading_s + fixed_s + _COMPILING_OPERATION_S * operations

    def compile_s(self, settings: Settings) -> float:
        """Estimate the compiling that these settings still need, which is 0 once they have run."""
        if settings.compile == "none" or settings.values_of(COMPILED_FOR) in self._compiled:
            return 0.0
        guess_s = self.first_step_s(settings.compile)
        if not self._compiled:
            return guess_s
        first_s, *later = self._compiled.values()
        imported_s = max(first_s / 2, first_s - _IMPORT_COMPILER_S)
        second_s = min(imported_s, max(guess_s, first_s - _COMPILE_HEADERS_S))
        return max(later, default=second_s)

    def measure_s(self, *candidates: Settings) -> float:
        """Estimate how long it takes to time each of these once."""
        return sum(self._charged_compile_s(each) + self._running_s(each) for each in candidates)

    def _charged_compile_s(self, settings: Settings) -> float:
        """Return the compiling that the budget must have room for.

        Where the clock leaves compiling out, only a new candidate is held to it.
        """
        is_free = settings in self._history and not self._facts.supports.clock_counts_compiling
        return 0.0 if is_free else self.compile_s(settings)

    def check_s(self, settings: Settings) -> float:
        """Estimate how long checking a winner takes. It counts as 0 unless the steps are slow."""
        facts = self._facts
        part = compared_batch_size(facts, settings) / facts.baseline.batch_size
        steps = _CHECK_STEPS * max(part, _LEAST_PART) * (1 if settings.compile == "none" else 2)
        return steps * facts.split.total_s if facts.has_slow_steps else 0.0

    @property
    def has_compiled(self) -> bool:
        return bool(self._compiled)

    def _running_s(self, settings: Settings) -> float:
        """Estimate how long one timing takes, without its compiling."""
        if key(settings) in self._repeat_s:
            return self._repeat_s[key(settings)]
        setup = self._facts.setup
        history = self._history
        like = [settings] if history.works(settings) else [t.settings for t in history.trials]
        rate = max(map(history.rate, filter(history.works, like)))
        workers = settings.active_workers
        brief = self._facts.has_slow_steps and not workers
        steps = _BRIEF_STEPS if brief else _FEWEST_STEPS + 2 * workers
        seconds = steps * settings.samples_per_update * setup.world_size / rate
        seconds = max(seconds, 1.5 * self.window_s, min(self._repeat_s.values(), default=0))
        if settings.cache != "none" and not self._script_fill_s:
            seconds += self._fill_s
        if settings.values_of(IRREVERSIBLE) not in self._processes:
            seconds += self._runner.start_s
        if settings.num_workers and not setup.forks:
            seconds += self._runner.start_s
        return seconds

    def timeout_s(self, settings: Settings, expected_s: float) -> float:
        """Return the timeout for work that should take `expected_s`.

        It is generous, since a new trial process must fill its cache and compile again.
        """
        if settings.cache != "none":
            expected_s += self._fill_s
        seconds = _GRACE_S + _SLOWDOWN * expected_s + 2 * self._first_time_s
        if settings.cudnn_benchmark or settings.cuda_graph:
            seconds += _FIRST_CUDA_S
        if settings.compile != "none":
            seconds += 2 * max(self._compiled.values(), default=0) + _COMPILE_HEADERS_S
        if settings.num_workers and not self._facts.setup.forks:
            seconds += _SPAWN_S
        return seconds
