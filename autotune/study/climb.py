"""Finds the fastest settings at one batch size: a guess, then one setting at a time, then TPE."""

from itertools import islice
from typing import Any

from autotune.settings import COMPILED_FOR, WORKER_OPTIONS, WORKERS, Settings
from autotune.study import diagnosis, knobs
from autotune.study.duel import WORTH, Champion
from autotune.study.knobs import KNOBS
from autotune.study.trials import key

_FRUITLESS_PROPOSALS = 8
_MOST_PASSES = 4
_STEADY_NOISE = 0.05
_MINOR = ("prefetch_factor", "worker_threads")


class Climb(Champion):
    def with_offered(self, **wanted: Any) -> Settings | None:
        """The best, with as many of these values as are on offer."""
        offered = {k: v for k, v in wanted.items() if v in self.space.values(k)}
        return self.space.fit(self.best, **offered)

    def _workers(self, count: int) -> dict[str, Any]:
        """Workers come with what they usually need."""
        wanted: dict[str, Any] = {"num_workers": count}
        if count and not self.best.num_workers:
            wanted |= {"persistent_workers": True, "reset_affinity": True, "pin_memory": True}
        return wanted

    def _count(self, value: int | None) -> int:
        return self.space.facts.setup.threads if value is None else value

    def _beside(self, name: str, others: int) -> int | None:
        """The threads or workers that fill the cores which `others` leave."""
        room = max(1, knobs.cores(self.space.facts) - others)
        counts = {self._count(value): value for value in self.space.values(name)}
        return counts[min(counts, key=lambda count: (abs(count - room), count))]

    def guess(self) -> None:
        """What an expert would try first. It is timed whatever the budget."""
        facts, space, on_cuda = self.space.facts, self.space, self.best.on_cuda
        wanted: dict[str, Any] = dict.fromkeys(("fused_optimizer", "cuda_graph", "tf32"), True)
        wanted |= {
            "accumulate": min(space.values("accumulate")),
            "cache": space.values("cache")[-1],
        }
        if facts.split.loader_s > (0.05 if on_cuda else 0.25) * facts.split.step_s:
            needed = knobs.workers_needed(facts)
            count = min(space.values("num_workers"), key=lambda n: abs(n - needed))
            wanted |= self._workers(count)
            if wanted["cache"] == "none" and count and not on_cuda:
                wanted["num_threads"] = self._beside("num_threads", count)
        if diagnosis.is_overhead(facts, facts.split):
            wanted["num_threads"] = 1
        else:
            wanted |= {"autocast": "bf16", "channels_last": True}
            wanted["cudnn_benchmark"] = not facts.data.ragged
        if settings := self.with_offered(**wanted):
            usual_s = self.trials.timeout_s(settings, self.trials.cost_s(settings))
            compiles = self.trials.compile_s(settings)
            self.challenge(settings, timeout_s=self.bench.patience_s if compiles else usual_s)

    def _turn(self, name: str) -> None:
        """Try the other values of one setting."""
        values = self.space.values(name)
        if name not in ("num_workers", "num_threads"):
            # These seldom matter, so a small lead is more likely noise.
            margin = WORTH * (3 if name in _MINOR else 1)
            for value in values:
                self.challenge(self.with_offered(**{name: value}), margin)
            return
        other = "num_threads" if name == "num_workers" else "num_workers"
        own, values = self._count(getattr(self.best, name)), sorted(values, key=self._count)
        down = [value for value in reversed(values) if self._count(value) < own]
        for way in ([value for value in values if self._count(value) > own], down):
            losses = 0
            for value in way:
                wanted = self._workers(value) if name == "num_workers" else {name: value}
                won = self.challenge(self.with_offered(**wanted))
                # On a CPU, workers and the trainer's threads take cores from each other.
                shared = self.best.device == "cpu" and self.best.cache == "none"
                if not won and shared and (name == "num_workers" or self.best.num_workers):
                    wanted[other] = self._beside(other, self._count(value))
                    won = self.challenge(self.with_offered(**wanted))
                losses = 0 if won else losses + 1
                if losses > (self.doubtful or name == "num_threads"):
                    break

    def _waits_for_data(self) -> bool:
        """Whether the best does. The baseline's split may no longer hold once it has workers."""
        facts, best = self.space.facts, self.best
        sample_s = facts.split.loader_s / facts.split.batch_size
        sample_s *= max(1, facts.baseline.num_workers) / max(1, best.num_workers)
        share = sample_s * self.trials.rate(best) / facts.setup.world_size
        return best.cache == "none" and share > (0.8 if best.num_workers else 0.5)

    def sweep(self, names: tuple[str, ...] = ()) -> None:
        """The slower side first, until little changes. Then once more, with second readings."""
        slow = "loader" if self._waits_for_data() else "step"
        order = [k.name for k in sorted(KNOBS, key=lambda k: k.side != slow) if k.side != "batch"]
        order = [name for name in order if name in (names or set(order) - {"compile", *_MINOR})]
        for self.doubtful in (False, True):
            for _ in range(_MOST_PASSES):
                before = self.gained
                for name in order:
                    self._turn(name)
                if self.gained < before + 0.08:
                    break
        self.doubtful = False
        for name in () if names else _MINOR:
            self._turn(name)

    def choose_filling_workers(self) -> None:
        """Under a cache, the workers are the best ones without it: they fill it."""
        plain, trials = self.with_offered(cache="none", compile="none"), self.trials
        if len(self.space.values("num_workers")) < 2 or not plain or plain.cache == self.best.cache:
            return
        if key(plain) not in trials.known and self.affords(4 * trials.cost_s(plain)):
            trials.record(trials.first(plain))
        if trials.works(plain):
            other = Climb(trials, self.checks, plain, self.share)
            other.sweep(("num_workers",))
            self.best = self.best.replace(**dict(zip(WORKERS, other.best.only(WORKERS))))

    def explore(self) -> None:
        """Combinations that one change at a time would miss."""
        space, trials, fruitless = self.space, self.trials, 0
        fixed = {"batch_size", "compile", "keep_freed_memory", *_MINOR}
        fixed |= set(COMPILED_FOR) if self.best.compile != "none" else set()
        fixed |= set(WORKERS) if self.best.cache != "none" else set()
        fixed |= {name for name in ("cache", "cuda_graph") if self.worth.get(name, 1) > 1.2}
        choices = {k: v for k, v in space.choices.items() if len(v) > 1 and k not in fixed}
        while (
            choices and fruitless < _FRUITLESS_PROPOSALS and self.affords(trials.cost_s(self.best))
        ):
            proposals = islice(trials.journal.proposals(choices, self.best.batch_size), 12)
            fitted = (space.fit(self.best, **proposal) for proposal in proposals)
            settings = next((s for s in fitted if s and key(s) not in trials.known), None)
            if settings is None:
                return
            fruitless = 0 if self.challenge(settings) else fruitless + 1

    def put_back(self, home: Settings) -> None:
        """Undo every change that does not pay, and learn what the others are worth."""
        for name in reversed([knob.name for knob in KNOBS]):
            idle = name in WORKER_OPTIONS and not self.best.num_workers
            if getattr(self.best, name) == getattr(home, name) or name == "batch_size" or idle:
                continue
            settings = self.space.fit(self.best, **{name: getattr(home, name)})
            if settings and self.trials.compile_s(settings) and name in self.worth:
                continue  # it was seen to pay before the step was compiled
            # Losing a real gain costs more than keeping an idle change, so noise raises the bar.
            if self.challenge(settings, max(0, self.trials.noise - _STEADY_NOISE) - WORTH):
                self.worth.pop(name, None)
