"""Times settings, and remembers what each reading showed and what it cost."""

import math
import statistics
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from autotune.records import Event, Failure, FailureKind, Timing, Trial
from autotune.settings import COMPILED_FOR, DERIVED, WORKERS, Settings
from autotune.study import knobs
from autotune.study.bench import Bench
from autotune.study.inspection import failed, now
from autotune.study.journal import Journal
from autotune.study.space import Space
from autotune.trial import probes

_USUAL_NOISE = 0.04
_COMPILE_S, _COMPILE_OPERATION_S = 4.0, 0.2  # a guess at a first compilation
_COMPILE_HEADERS_S = 15.0


@dataclass
class Known:
    trial: Trial
    rates: list[float] = field(default_factory=list)
    repeat_s: float = 0.0  # what another reading costs
    read_at: int = 0  # counted in readings


def key(settings: Settings) -> Hashable:
    """Equal for settings that run at the same speed."""
    idle = (*DERIVED, *WORKERS * (settings.cache != "none"))
    return tuple(value for name, value in settings if name not in idle)


class Trials:
    def __init__(self, bench: Bench, space: Space, journal: Journal) -> None:
        self.bench, self.space, self.journal = bench, space, journal
        self.history: list[Trial] = []
        self.known: dict[Hashable, Known] = {}
        self._readings = 0
        self._jitter = [_USUAL_NOISE] * 3
        self._compiled: dict[Hashable, float] = {}  # what each compilation took
        self._compile_setup_s: dict[str, float] = {}
        self._fill_s = 0.0
        self._second_child = False
        self._choices = {name: values for name, values in space.choices.items() if len(values) > 1}
        self.cache_rows = self._rows_to_cache()
        for trial in journal.trials():
            self._learn(trial)
            self.history.append(trial)

    def _rows_to_cache(self) -> int | None:
        facts = self.space.facts
        if facts.data.in_tensors or not facts.setup.rows:
            return None
        sample_s = max(facts.data.sample_s, facts.split.loader_s / facts.split.batch_size)
        rows = max(int(0.08 * self.bench.budget_s / sample_s), 2 * facts.baseline.batch_size)
        return rows if rows < facts.setup.rows else None

    def _learn(self, trial: Trial) -> Known:
        known = self.known.setdefault(key(trial.settings), Known(trial))
        known.trial = trial
        if trial.timing and not known.rates:
            known.rates = [trial.timing.samples_per_s]
            self._compile_setup_s.setdefault(trial.settings.compile, trial.timing.setup_s)
            self._fill_s = max(self._fill_s, trial.timing.fill_s)
        return known

    def record(self, trial: Trial) -> None:
        """Into the study, and onto the disk."""
        self._learn(trial)
        self.history.append(trial)
        score = self.score(trial.settings) if trial.timing else None
        self.journal.add(trial, score, self._choices)
        self.bench.emit(Event("trial", self.space.label(trial.settings), trial))

    def reject(self, settings: Settings, reason: str, kind: FailureKind = "rejected") -> None:
        known = self.known[key(settings)]
        rejected = replace(known.trial, status=kind, reason=reason)
        self.history = [rejected if trial is known.trial else trial for trial in self.history]
        known.trial = rejected

    def setup_s(self, settings: Settings) -> float:
        """What a script pays once. Later trials in one process compile faster than it would."""
        timing = self.known[key(settings)].trial.timing
        own = timing.setup_s if timing else 0.0
        if settings.compile != "none":
            own = self._compile_setup_s.get(settings.compile, own)
        return own + self._fill_s * (settings.cache != "none")

    def job_s(self, settings: Settings, rate: float) -> float | None:
        samples = self.space.job_samples
        return self.setup_s(settings) + samples / rate if samples else None

    def rate(self, settings: Settings) -> float:
        return statistics.median(self.known[key(settings)].rates[-3:])

    def score(self, settings: Settings, rate: float | None = None) -> float:
        """Samples per second: steady, or with the job's length, over the whole job."""
        rate = rate or self.rate(settings)
        job_s = self.job_s(settings, rate)
        return (self.space.job_samples or 0) / job_s if job_s else rate

    @property
    def noise(self) -> float:
        """The relative spread of one reading."""
        return max(0.01, statistics.median(self._jitter[-15:]) * 1.05)

    def age(self, settings: Settings) -> int:
        """How many readings were taken since the last of these settings."""
        return self._readings - self.known[key(settings)].read_at

    def compile_s(self, settings: Settings) -> float:
        if settings.compile == "none" or settings.only(COMPILED_FOR) in self._compiled:
            return 0.0
        # The first one also imports the compiler, and on a new machine builds its headers.
        taken = list(self._compiled.values())
        guess_s = _COMPILE_S + _COMPILE_OPERATION_S * self.space.facts.step.operations
        again = [min(max(s / 2, s - 3), max(guess_s, s - _COMPILE_HEADERS_S)) for s in taken]
        return max(taken[1:] or again or [guess_s])

    def _fill_cost_s(self) -> float:
        facts = self.space.facts
        rows = 0 if facts.data.in_tensors else self.cache_rows or facts.setup.rows or 0
        return rows * max(facts.data.sample_s, facts.split.loader_s / facts.split.batch_size)

    def cost_s(self, settings: Settings) -> float:
        """A guess at what timing these settings takes."""
        known, runner = self.known.get(key(settings)), self.bench.runner
        if known and known.repeat_s:
            return known.repeat_s + self.compile_s(settings)
        setup, fine = self.space.facts.setup, [k for k in self.known.values() if k.rates]
        rate = self.rate(settings) if known and known.rates else max(k.rates[-1] for k in fine)
        steps = 3 + 2 * settings.num_workers * (settings.cache == "none")
        seconds = steps * settings.samples_per_update * setup.world_size / rate
        usual = [k.repeat_s for k in fine if k.repeat_s][-3:] or [0.0]
        seconds = max(seconds, 1.5 * self.bench.window_s, min(usual))
        seconds += self._fill_cost_s() * (settings.cache != "none" and not self._fill_s)
        fresh = settings.keep_freed_memory and not self._second_child
        spawns = settings.num_workers and not setup.forks
        return seconds + self.compile_s(settings) + runner.start_s * (fresh + spawns)

    def timeout_s(self, settings: Settings, seconds: float) -> float:
        """Generous, since a new child must fill its cache and compile again."""
        again = (
            2 * max(self._compiled.values(), default=0) + 10 if settings.compile != "none" else 0
        )
        spawning = 0 if self.space.facts.setup.forks else 20 * bool(settings.num_workers)
        return (
            4
            + 5 * seconds
            + 3 * self._fill_cost_s() * (settings.cache != "none")
            + again
            + spawning
        )

    def _time(self, settings: Settings, floor: float, timeout_s: float) -> Timing | Failure:
        bench = self.bench
        rows = self.cache_rows if settings.cache != "none" else None
        rows = rows and min(max(rows, 2 * settings.batch_size), self.space.facts.setup.rows or 0)
        began, starts = bench.runner.clock(), bench.runner.starts
        timing = bench.runner.run(probes.Time(settings, bench.window_s, floor, rows), timeout_s)
        self._readings += 1
        self._second_child |= settings.keep_freed_memory
        if isinstance(timing, Timing):
            known = self.known.setdefault(key(settings), Known(Trial(settings, "ok", now())))
            first = settings.compile != "none" and settings.only(COMPILED_FOR) not in self._compiled
            if first:
                self._compiled[settings.only(COMPILED_FOR)] = timing.setup_s
            once = timing.setup_s * first + (self._fill_cost_s() if timing.fill_s > 0.01 else 0)
            once += bench.runner.start_s * (bench.runner.starts - starts)
            known.repeat_s = max(bench.window_s, bench.runner.clock() - began - once)
            known.read_at = self._readings
        return timing

    def first(self, settings: Settings, floor: float = 0.0, timeout_s: float = 0.0) -> Trial:
        """A new trial. The caller records it, once it has been checked."""
        timeout_s = timeout_s or self.timeout_s(settings, self.cost_s(settings))
        timing = self._time(settings, floor, timeout_s)
        if isinstance(timing, Failure):
            trial = failed(settings, timing)
        elif timing.cut_short:
            trial = Trial(settings, "pruned", now(), "far slower than the best so far", timing)
        else:
            rows = self.space.facts.setup.rows or 1
            share = 1 - (self.cache_rows or rows) / rows if timing.extrapolated else 0
            unseen = int(knobs.cache_bytes(self.space.facts) * share)
            problem = self.space.crowding(settings, timing.usage, unseen)
            trial = Trial(settings, "rejected" if problem else "ok", now(), problem, timing)
        return self._learn(trial).trial

    def again(self, settings: Settings) -> float | None:
        """Another reading, for a comparison side by side. None if it failed this time."""
        timing = self._time(settings, 0.0, self.timeout_s(settings, self.cost_s(settings)))
        if isinstance(timing, Failure):
            if key(settings) != key(self.space.baseline):
                self.reject(settings, f"it failed when timed again: {timing.reason}")
            elif timing.kind == "error":
                raise self.bench.fatal(timing)
            return None
        rates = self.known[key(settings)].rates
        self._jitter.append(abs(math.log(timing.samples_per_s / rates[-1])))
        rates.append(timing.samples_per_s)
        return timing.samples_per_s

    def works(self, settings: Settings) -> bool:
        known = self.known.get(key(settings))
        return known is not None and known.trial.status in ("ok", "pruned")

    def time_setup_afresh(self, settings: Settings) -> None:
        """A script finds the compiler's cache filled, which the first trial did not."""
        self.bench.runner.restart()
        timing = self._time(settings, 0.0, self.timeout_s(settings, self.cost_s(settings)))
        if isinstance(timing, Timing):
            self._compile_setup_s[settings.compile] = timing.setup_s
