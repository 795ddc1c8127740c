"""Has the runner time settings, and enters the result in the history and the cost model."""

import logging
from dataclasses import replace

from autotune.machine import cache_folder
from autotune.measure import requests
from autotune.records import CACHE_ROOM, SLOW_STEP_S, Failure, Timing, Trial
from autotune.settings import Settings
from autotune.tuner.allowance import Allowance
from autotune.tuner.checks.memory import headroom
from autotune.tuner.context import Context
from autotune.tuner.costs import Costs
from autotune.tuner.history import History, key
from autotune.tuner.outliers import OutlierDetector
from autotune.tuner.space import Space

_MOST_FOR_REPEATS = 0.25  # of the budget, for timing outliers again
log = logging.getLogger(__name__)


class Timer:
    """Takes the timings of a search, and repeats those that are outliers.

    Attributes:
        other_loads: The share of the cores that other programs took during each timing.
        was_outlier: Whether the last timing was an outlier, in spite of its repeats.
        disturbed: The settings whose first timing was such an outlier.
        repeats: How many timings were repeated.
    """

    def __init__(
        self, context: Context, space: Space, history: History, costs: Costs, allowance: Allowance
    ) -> None:
        self._context = context
        self._space = space
        self._history = history
        self._costs = costs
        self._allowance = allowance
        self.other_loads: list[float] = []
        self.outliers = OutlierDetector(space.facts)
        self.was_outlier = False
        self.disturbed: set[Settings] = set()
        self.repeats = 0
        self._repeats_s = 0.0

    def measure(
        self, settings: Settings, floor: float = 0, timeout_s: float = 0, apart: bool = False
    ) -> Timing | Failure:
        """Time settings without entering the result in the history.

        An outlier is repeated, while there is time to wait for quiet.

        Args:
            floor: The samples a second below which the timing is cut short.
            timeout_s: If it is 0, the cost model chooses one.
            apart: Whether to use a process that runs no other trials.
        """
        budget = self._context.budget
        first = None
        while True:
            began_s = budget.elapsed_s
            timing = self._measure_once(settings, floor, timeout_s, apart)
            if isinstance(timing, Failure):
                return timing
            if first:  # which paid for the set-up
                timing = replace(timing, setup_s=first.setup_s, fill_s=first.fill_s)
                self._repeats_s += budget.elapsed_s - began_s
            first = timing
            self.was_outlier = self.outliers.is_outlier(settings, timing)
            self.outliers.record(settings, timing)
            self.other_loads.append(timing.usage.other_load)
            again_s = self._costs.measure_s(settings)
            for_repeats_s = _MOST_FOR_REPEATS * budget.total_s - self._repeats_s
            room_s = min(for_repeats_s, budget.left_s(budget.total_s))
            if not self.was_outlier or again_s > min(room_s, self._allowance.balance().spare_s):
                return timing
            self.repeats += 1
            log.info("%s: disturbed by other work", self._space.label(settings) or "the baseline")

    def _measure_once(
        self, settings: Settings, floor: float, timeout_s: float, apart: bool
    ) -> Timing | Failure:
        """Request one timing, and tell the cost model what it took."""
        runner = self._context.runner
        costs = self._costs
        facts = self._space.facts
        rows = None
        is_cached = settings.cache != "none"
        if is_cached and costs.cache_rows:
            rows = max(costs.cache_rows, 2 * settings.batch_size)
            rows = min(rows, facts.setup.rows or 0)
        began = runner.clock()
        starts = runner.starts
        timeout_s = timeout_s or costs.timeout_s(settings, costs.measure_s(settings))
        brief = facts.split.step_s > SLOW_STEP_S or (facts.has_slow_steps and not is_cached)
        request = requests.MeasureThroughput(
            settings, costs.window_s, floor, rows, brief=brief, apart=apart
        )
        timing = runner.run(request, timeout_s)
        if isinstance(timing, Timing):
            timing = self._with_misses(settings, timing) if rows else timing
            starting_s = runner.start_s * (runner.starts - starts)
            costs.learn(settings, timing, runner.clock() - began - starting_s)
        return timing

    def _with_misses(self, settings: Settings, timing: Timing) -> Timing:
        """Return a timing of part of the dataset, slowed by the cache misses of the whole.

        The rows that were timed all fit in the cache. Those that will not are read anew.
        """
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
        """Time new settings and enter their trial, as rejected if they leave too little memory.

        Below `floor` samples a second, the measurement is cut short.
        """
        trial = Trial.of(settings, self.measure(settings, floor, timeout_s))
        self._history.add(trial)
        if self.was_outlier:
            self.disturbed.add(settings)
        if trial.timing and trial.status == "ok":
            facts = self._space.facts
            unseen_bytes = self._unseen_cache_bytes(settings, trial.timing)
            if failure := headroom(facts, settings, trial.timing.usage, unseen_bytes):
                self._history.reject(settings, failure)

    def _unseen_cache_bytes(self, settings: Settings, timing: Timing) -> int:
        """Return what a full cache would take beyond the rows on which it was timed."""
        facts = self._space.facts
        timed_rows = self._costs.cache_rows
        if not (settings.resident and timing.extrapolated and facts.setup.rows and timed_rows):
            return 0
        return int(facts.cache_bytes * (1 - timed_rows / facts.setup.rows))

    def again(self, settings: Settings, apart: bool = False) -> float | None:
        """Time known settings again, and return their speed, or None if they failed this time.

        Such a failure rejects any settings but the baseline, whose error ends the search.
        """
        timing = self.measure(settings, apart=apart)
        if isinstance(timing, Timing):
            self._history.add_rate(settings, timing.samples_per_s)
            return timing.samples_per_s
        if key(settings) != key(self._space.baseline):
            reason = f"it failed when timed again: {timing.reason}"
            self._history.reject(settings, replace(timing, kind="rejected", reason=reason))
        elif timing.kind == "error":
            raise self._context.fatal(timing)
        return None
