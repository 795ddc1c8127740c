"""Answers each of the search's requests from the steps of a running script."""

import math
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch

from autotune._torch import calls
from autotune.capabilities import SCRIPT
from autotune.diagnosis import estimates
from autotune.errors import Cause
from autotune.hooks.install import TrainingHooks
from autotune.hooks.module import Coverage
from autotune.live.account import Account
from autotune.live.probes import job, loader_inspection, reach, timing
from autotune.live.probes.timing import Pace, Steps
from autotune.machine import allocator
from autotune.machine.usage import Meter
from autotune.measure import requests
from autotune.records import (
    DataFacts,
    Failure,
    Shares,
    Split,
    StepFacts,
    Timing,
    Verdict,
    WorkerFacts,
)
from autotune.runtime import process
from autotune.settings import DERIVED, NUMERICS, RECORDED, REPLAYS, WORKERS, Settings

if TYPE_CHECKING:  # most runs take no profile
    from autotune.profiler.profiler import Profiler
    from autotune.profiles import Profile

_PASSES_PER_BACKWARD = 1.7  # both passes, over the backward one
_PAGING_TIMINGS = 3  # on each side of the switch
_MOST_ATTEMPTS = 3  # at a measurement into which a new model or shape falls
# A timing's window grows with the training so far, so that a short job is not spent on trials.
_SHORTEST_WINDOW_S = 0.08
_WINDOWS_PER_TRAINED = 100


class ScriptHandlers:
    """Answers the search's requests from the script's steps.

    Args:
        apply: Puts changes in force, in place of all others.
        is_exact: Whether the run must end with the bits that it would have untuned.

    Attributes:
        baseline: The settings as the script has them.
        fixed: The settings that cannot change, each with the reason.
        no_replay: Why the step cannot be replayed, if it cannot.
        on_survived: Called when the settings in force have run through a timing.
    """

    def __init__(
        self,
        hooks: TrainingHooks,
        model: job.ModelGraph,
        apply: Callable[[dict[str, Any]], None],
        account: Account,
        *,
        is_exact: bool = False,
    ) -> None:
        self._hooks = hooks
        self._model = model
        self._apply = apply
        self.account = account
        self._is_exact = is_exact
        self.setup = job.describe(hooks, model)
        self.baseline = Settings(**self.setup.implied)
        self.fixed = job.cannot_change(hooks, model)
        self.no_replay = job.why_no_replay(hooks)
        self.supports = replace(SCRIPT, settings=SCRIPT.settings - self.fixed.keys())
        self.is_frugal = False  # whether the job's time counts
        self.waits_until = 0.0  # by `perf_counter`: no step is of interest to a request until then
        self.on_survived: Callable[[], None] = lambda: None
        # Returns the search's best settings and their speed-up, once it has any.
        self.leader: Callable[[], tuple[Settings, float] | None] = lambda: None
        self._in_force: Settings | None = None
        self._real_step_s: dict[Settings, float] = {}  # also while a cache fills
        self.spent_s = 0.0  # on measuring
        self.profiler: Profiler | None = None  # for `TakeProfile`, if made before any compiling
        self.profile: Profile | None = None
        self.checks_in_background = True  # or else the script waits, and so loses no steps
        self._paces: dict[Settings, Pace] = {}
        self._full_cache = timing.FullCache(hooks)
        self._covered = Coverage()  # in the latest measurement
        self.paging_s = 0.0  # what each step took more before freed memory was kept

    @property
    def has_convolutions(self) -> bool:
        return self._model.has("Convolution")

    def changes(self, settings: Settings) -> dict[str, Any]:
        """Return how settings differ from the script's own, leaving out the derived ones."""
        changes = settings.changes_from(self.baseline)
        return {name: value for name, value in changes.items() if name not in DERIVED}

    def take_plain_pace(self, samples_per_s: float) -> None:
        """Tell the account the speed of the script as written, if that is known."""
        if samples_per_s:
            samples = self.baseline.batch_size * self.setup.world_size
            self.account.plain_step_s = samples / samples_per_s

    def why_not(self, name: str, value: Any) -> str:
        """Return why this script cannot have a value of a setting, if it cannot."""
        if self._is_exact and name in WORKERS and not self.fixed.get(name):
            data = self._data_facts(with_workers=False)
            draws = data.random or data.may_draw
            return "under `--exact`, its samples keep their random draws" if draws else ""
        return self.fixed.get(name) or (self.no_replay if (name, value) in REPLAYS else "")

    def answer(self, request: requests.Request[Any]) -> Steps[Any]:
        """Yield until each further step that the request needs has ended, and return the answer."""
        match request:
            case requests.MeasureThroughput():
                return (yield from self._time_and_charge(request))
            case requests.TakeProfile():
                return (yield from self._take_profile(request))
            case requests.Wait():
                return (yield from self._wait(request))
            case requests.MeasureInForce():
                return (yield from self._measure_in_force(request))
            case requests.DescribeJob():
                return self.setup
            case requests.InspectData():
                yield from self._prepare_data(with_workers=False)
                return self._data_facts(with_workers=False)
            case requests.InspectWorkers():
                yield from self._prepare_data(with_workers=True)
                facts = self._data_facts(with_workers=True)
                return WorkerFacts(
                    facts.no_workers, 0, facts.worker_cores, facts.wrong_with_workers
                )
            case requests.InspectStep():
                return self._step_facts()
            case requests.MeasureParts():
                return self._split(request)
            case requests.CheckNumerics():
                return self._numerics(request.settings)
        return Verdict(compared=False)

    def _numerics(self, settings: Settings) -> Verdict:
        """Report the checks that each setting has made of itself, before it moved the weights."""
        hooks = self._hooks
        changes = self.changes(settings)
        if failure := self._dropped_failure(changes):
            return Verdict(failure.reason)
        has_passed = dict.fromkeys(RECORDED, hooks.models.coverage_of(settings).reached > 0)
        has_passed["fused_optimizer"] = hooks.updates.fused_steps > 0
        has_passed["foreach"] = hooks.updates.foreach_steps > 0
        has_passed["flush_denormals"] = hooks.updates.flushes > 0
        return Verdict(compared=all(has_passed.get(name) for name in changes if name in NUMERICS))

    def can_check_within(self, seconds: float) -> bool:
        """Return whether checking the dataset would take no longer."""
        loaders = self._hooks.loaders
        loader = loaders.training
        return not loader or bool(loader.facts) or loaders.can_check_within(loader, seconds)

    def _prepare_data(self, *, with_workers: bool) -> Steps[None]:
        """Let the script train on while another process does the slow part of a data check."""
        watched = self._hooks.loaders.training
        loader = watched.loader() if watched and watched.can_change else None
        if loader is not None and self.checks_in_background:
            is_ready = loader_inspection.prepare(loader, with_workers)
            del loader  # which the script may be done with
            while not is_ready():
                yield

    def _data_facts(self, *, with_workers: bool) -> DataFacts:
        """Return what inspecting the training loader shows, or why it cannot change."""
        loader = self._hooks.loaders.training
        if loader is None or not loader.can_change:
            reason = self.fixed.get("cache", "its loader is gone")
            return DataFacts(no_cache=reason, no_workers=reason, keeps_workers=reason)
        return self._hooks.loaders.facts(loader, with_workers)

    def _step_facts(self) -> StepFacts:
        model = self._model
        return StepFacts(
            operations=model.operations,
            trained_tensors=len(model.shapes),
            convolutions=self.has_convolutions,
            no_fusing=self._hooks.updates.why_not_fused(),
            no_foreach=self._hooks.updates.why_no_foreach(),
            no_recording=self.no_replay,
            anomaly_detection=torch.is_anomaly_enabled(),
            recurrent=model.has("CudnnRnn"),
            needs_dynamo_import=not calls.is_dynamo_imported(),
        )

    def _split(self, request: requests.MeasureParts) -> Split:
        """Divide a step's time between the loader and the work, by an earlier timing."""
        settings = request.settings
        pace = self._paces.get(settings) or next(reversed(self._paces.values()))
        total_s = settings.batch_size * self.setup.world_size / request.samples_per_s
        work_s = total_s * pace.work_s / pace.total_s
        loader_s = total_s * pace.wait_s / pace.total_s
        loader = self._hooks.loaders.training
        if loader and (workers := settings.active_workers):
            sample_s = max((facts.sample_s for facts in loader.facts.values()), default=0.0)
            loader_s = max(loader_s, sample_s * settings.batch_size / workers)
        is_replayed = settings.compile != "none" or settings.cuda_graph
        fixed_s = None if is_replayed else self.overhead_s(work_s)
        size = settings.batch_size
        return Split(loader_s, 0.0, work_s, total_s, size, fixed_s, is_fixed_estimated=True)

    def overhead_s(self, work_s: float) -> float:
        """Estimate the time that Python and the dispatcher take of a step's work."""
        model = self._model
        return estimates.overhead_s(model.operations, len(model.shapes), model.device.type, work_s)

    def _take_profile(self, request: requests.TakeProfile) -> Steps["Profile"]:
        """Profile the coming steps under the request's settings."""
        from autotune.profiler.profiler import Profiler

        self._put_in_force(self.changes(request.settings))
        yield
        profiler = self.profiler or Profiler(request.seconds)
        profiler.start(self._model.device)
        try:
            while not profiler.is_done:
                yield
                profiler.end_step()
        finally:  # the script may end first
            profile = profiler.stop()
            self.profile = profile if profile.steps else None
            self.spent_s += profile.samples.total_s
        return profile

    def _failure(self, changes: dict[str, Any]) -> Failure | None:
        """Return why the changes that were just timed did not take effect, if they did not."""
        hooks = self._hooks
        refused = hooks.dropped | hooks.loaders.problems
        problems = [refused[name] for name in changes if name in refused]
        problems += [replay.problem for replay in hooks.steps.replays if hooks.steps.is_on]
        problems += reach.idle_settings(hooks, changes, self._covered).values()
        if (loader := hooks.loaders.training) and loader.reader and "cache" in changes:
            problems.append(loader.reader.cache_problem)
        problem = next(filter(None, problems), "")
        cause = getattr(problem, "cause", Cause.OTHER)
        return Failure("rejected", problem, cause=cause) if problem else None

    def _pace(self, changes: dict[str, Any], window_s: float, most_s: float) -> Steps[Pace]:
        """Apply changes, warm up and time them.

        They are timed again if a step recorded or compiled meanwhile, or a cache became full. Its
        filling would otherwise be taken for the speed of the full cache.
        """
        hooks = self._hooks
        self._put_in_force(changes)
        for _ in range(_MOST_ATTEMPTS):
            waited_s = hooks.clock.data_s + hooks.loaders.starts_s
            yield from timing.warm_up(hooks)
            if not self.setup.forks:  # workers that import torch anew take seconds to start
                self.spent_s += hooks.clock.data_s + hooks.loaders.starts_s - waited_s
            if hooks.steps.compiler:  # whose process would slow the measurement
                hooks.steps.compiler.stop()
            began_s = hooks.clock.step_s
            prepared = timing.preparations(hooks)
            covered = hooks.models.coverage.copy()
            was_filling = self.account.is_filling
            pace = yield from timing.measure(hooks, self._model.device, window_s, most_s)
            self._covered = hooks.models.coverage.since(covered)
            has_filled = was_filling and not self.account.is_filling
            if timing.preparations(hooks) == prepared and not has_filled:
                break
        self.spent_s += hooks.clock.step_s - began_s + pace.total_s
        self.on_survived()
        return pace

    def _follow_leader(self) -> Settings | None:
        """Bring the account up to date with the search, and return its best settings."""
        if found := self.leader():
            self.account.follow(*found)
        return found[0] if found else None

    def _keep_in_force(self, settings: Settings) -> None:
        """Put settings in force, unless they are."""
        self._follow_leader()
        if settings != self._in_force:
            self._put_in_force(self.changes(settings))
        self._hooks.steps.forget_others()

    def _put_in_force(self, changes: dict[str, Any]) -> None:
        self._in_force = self.baseline.replace(**changes)
        self._apply(changes)

    def _wait(self, request: requests.Wait) -> Steps[bool]:
        """Let the script train for a while with the request's settings."""
        self._keep_in_force(request.settings)
        self.waits_until = perf_counter() + request.seconds
        while perf_counter() < self.waits_until:
            yield
        return True

    def _measure_in_force(self, request: requests.MeasureInForce) -> Steps[Timing]:
        """Time the settings that the script is training with, with no warm-up."""
        self._keep_in_force(request.settings)
        meter = Meter(None, with_memory=False)
        pace = yield from timing.measure(
            self._hooks, self._model.device, request.window_s, math.inf
        )
        samples = request.settings.batch_size * self.setup.world_size
        return Timing(samples / pace.total_s, usage=meter.read())

    def _time_and_charge(self, request: requests.MeasureThroughput) -> Steps[Timing | Failure]:
        """Time some settings, and charge what their steps take more than the leader's would."""
        clock = self._hooks.clock
        leader = self._follow_leader()
        steps = clock.steps
        began_s = clock.step_s
        try:
            return (yield from self._time(request))
        finally:  # the script may end first
            took_s = clock.step_s - began_s
            if leader is None and request.settings == self.baseline:
                self.account.charge(took_s * (1 - 1 / self.account.speedup))
            elif leader != request.settings and leader in self._real_step_s:
                self.account.charge(took_s - (clock.steps - steps) * self._real_step_s[leader])

    def must_stay_eager(self) -> bool:
        """Return whether a graph would hide a frozen module from its cache."""
        return bool(self._hooks.changes.get("cache_frozen"))

    def shares(self, settings: Settings) -> Shares:
        """Return the parts of a step under these settings, if they have been timed."""
        pace = self._paces.get(settings)
        if pace is None:
            return Shares()
        model = min(1.0, _PASSES_PER_BACKWARD * pace.backward_s / pace.total_s)
        # A GPU does its work after the calls have returned, and a replay before `backward`.
        is_seen = settings.device == "cpu"
        update = pace.update_s / pace.total_s if is_seen else 1.0
        return Shares(pace.wait_s / pace.total_s, 1.0 if settings.is_replayed else model, update)

    def _measure_paging(self, changes: dict[str, Any], window_s: float) -> Steps[float]:
        """Start keeping freed memory, and return what that saves in each step.

        It cannot be undone, so this one figure serves all later comparisons. It goes by the lowest
        of several timings, since a young process pages far more while its heap grows. It is no more
        than the kernel took, or than so many page faults usually take.
        """
        sides = []
        for keeps in (False, True):
            paces = []
            for _ in range(_PAGING_TIMINGS):
                side = {**changes, "keep_freed_memory": keeps}
                paces.append((yield from self._pace(side, window_s, math.inf)))
            sides.append(paces)
        before_s, after_s = (min(pace.work_s for pace in paces) for paces in sides)
        limits_s = [pace.system_s for pace in sides[0]]
        if faults := min(pace.page_faults for pace in sides[0]):
            limits_s.append(faults * allocator.page_fault_s())
        return min(max(0.0, before_s - after_s), *limits_s)

    def _time(self, request: requests.MeasureThroughput) -> Steps[Timing | Failure]:
        """Time some settings, as they will run once their cache is full."""
        hooks = self._hooks
        settings = request.settings
        changes = self.changes(request.settings)
        samples = settings.batch_size * self.setup.world_size
        earned_s = max(_SHORTEST_WINDOW_S, hooks.clock.step_s / _WINDOWS_PER_TRAINED)
        window_s = min(request.window_s, earned_s) if self.is_frugal else request.window_s
        if failure := self._dropped_failure(changes):
            return failure
        if settings.keep_freed_memory and not hooks.keeps_freed_memory:
            self.paging_s = yield from self._measure_paging(changes, window_s)
        is_first_timing = settings not in self._paces
        own_s = hooks.clock.own_s
        meter = Meter(process.gpu_uuid(self._model.device), with_memory=is_first_timing)
        loader = hooks.loaders.training
        steps_before = hooks.clock.steps
        batches_before = loader.batches if loader else 0
        has_cache = bool(loader and settings.cache != "none")
        most_s = samples / request.floor if request.floor and not has_cache else math.inf
        pace = yield from self._pace(changes, window_s, most_s)
        if failure := self._failure(changes):
            return failure
        self._real_step_s[settings] = pace.total_s
        if not settings.keep_freed_memory:
            pace = replace(pace, work_s=pace.work_s + self.paging_s)
        if settings == self.baseline:
            self.account.plain_step_s = pace.total_s
        steps = hooks.clock.steps - steps_before
        batches_per_step = (loader.batches - batches_before) / steps if loader else 0
        wait_s = self._full_cache.wait_s(pace.work_s, batches_per_step or 1) if has_cache else None
        if wait_s is not None:
            pace = replace(pace, wait_s=wait_s)
        self._paces[settings] = pace
        usage = meter.read()
        # What the allocator has cached for other work is no part of a setting that holds nothing.
        if settings.on_cuda and (settings.cuda_graph or settings.cache == "device"):
            reserved = torch.cuda.memory_reserved(self._model.device)
            usage = replace(usage, gpu_reserved_bytes=reserved)
        return Timing(
            samples / pace.total_s,
            setup_s=hooks.clock.own_s - own_s if hooks.steps.is_on or hooks.models.is_on else 0.0,
            cut_short=pace.cut_short,
            extrapolated=wait_s is not None,
            usage=usage,
        )

    def _dropped_failure(self, changes: dict[str, Any]) -> Failure | None:
        """Return a failure if one of these settings has been dropped."""
        dropped = [self._hooks.dropped[name] for name in changes if name in self._hooks.dropped]
        if not dropped:
            return None
        return Failure("rejected", dropped[0], cause=getattr(dropped[0], "cause", Cause.OTHER))
