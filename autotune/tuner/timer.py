"""Has the runner time settings, and enters the result in the history and the cost model."""

from dataclasses import replace

from autotune.checks.memory import headroom
from autotune.probes import questions
from autotune.records import Failure, Timing, Trial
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
            starting_s = runner.start_s * (runner.starts - starts)
            costs.learn(settings, timing, runner.clock() - began - starting_s)
        return timing

    def first(self, settings: Settings, floor: float, timeout_s: float) -> None:
        """Below `floor` samples a second, the measurement is cut short."""
        trial = Trial.of(settings, self.measure(settings, floor, timeout_s))
        self._history.add(trial)
        if trial.timing and trial.status == "ok":
            facts, unseen = self._space.facts, 0.0
            if trial.timing.extrapolated and facts.setup.rows and self._costs.cache_rows:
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
