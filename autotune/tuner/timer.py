"""Has the runner time settings, and enters the result in the history and the cost model."""

from dataclasses import replace

from autotune.checks.memory import headroom
from autotune.machine import cache_folder
from autotune.probes import questions
from autotune.records import CACHE_ROOM, Failure, Timing, Trial
from autotune.settings import Settings
from autotune.tuner.context import Context
from autotune.tuner.costs import Costs
from autotune.tuner.history import History, key
from autotune.tuner.space import Space


class Timer:
    def __init__(self, context: Context, space: Space, history: History, costs: Costs) -> None:
        self._context, self._space, self._history, self._costs = context, space, history, costs

    def measure(
        self, settings: Settings, floor: float = 0, timeout_s: float = 0
    ) -> Timing | Failure:
        runner, costs = self._context.runner, self._costs
        rows = None
        if settings.cache != "none" and costs.cache_rows:
            rows = max(costs.cache_rows, 2 * settings.batch_size)
            rows = min(rows, self._space.facts.setup.rows or 0)
        began, starts = runner.clock(), runner.starts
        timeout_s = timeout_s or costs.timeout_s(settings, costs.measure_s(settings))
        timing = runner.run(questions.Time(settings, costs.window_s, floor, rows), timeout_s)
        if isinstance(timing, Timing):
            timing = self._with_misses(settings, timing) if rows else timing
            starting_s = runner.start_s * (runner.starts - starts)
            costs.learn(settings, timing, runner.clock() - began - starting_s)
        return timing

    def _with_misses(self, settings: Settings, timing: Timing) -> Timing:
        """The rows that were timed all fit in the cache. Those that will not are read anew."""
        facts = self._space.facts
        needed = facts.data.prefix_bytes * (facts.setup.rows or 0)
        room = (
            cache_folder.limit_bytes()
            if settings.cache == "disk"
            else CACHE_ROOM * facts.free_bytes
        )
        if settings.resident or needed <= room:
            return timing
        readers = min(max(1, settings.num_workers), facts.cores) * facts.setup.world_size
        missing_s = (1 - room / needed) * facts.data.sample_s / readers
        return replace(timing, samples_per_s=1 / (1 / timing.samples_per_s + missing_s))

    def first(self, settings: Settings, floor: float, timeout_s: float) -> None:
        """Below `floor` samples a second, the measurement is cut short."""
        trial = Trial.of(settings, self.measure(settings, floor, timeout_s))
        self._history.add(trial)
        if trial.timing and trial.status == "ok":
            facts, unseen = self._space.facts, 0.0
            if (
                settings.resident
                and trial.timing.extrapolated
                and facts.setup.rows
                and self._costs.cache_rows
            ):
                unseen = facts.cache_bytes * (1 - self._costs.cache_rows / facts.setup.rows)
            if failure := headroom(facts, settings, trial.timing.usage, int(unseen)):
                self._history.reject(settings, failure)

    def again(self, settings: Settings) -> float | None:
        """Another measurement, for a comparison side by side. None if it failed this time."""
        timing = self.measure(settings)
        if isinstance(timing, Timing):
            self._history.add_rate(settings, timing.samples_per_s)
            return timing.samples_per_s
        if key(settings) != key(self._space.baseline):
            reason = f"it failed when timed again: {timing.reason}"
            self._history.reject(settings, replace(timing, kind="rejected", reason=reason))
        elif timing.kind == "error":
            raise self._context.fatal(timing)
        return None
