"""Finds the fastest settings at one batch size: a guess, then one setting at a time, then TPE."""

import math
import statistics
from itertools import islice
from typing import Any

from autotune.records import Trial
from autotune.settings import COMPILED_FOR, WORKER_OPTIONS, WORKERS, Settings, spell
from autotune.study import diagnosis, knobs
from autotune.study.bench import budget_of
from autotune.study.checks import Checks
from autotune.study.knobs import KNOBS
from autotune.study.trials import Trials, key

_WORTH = 0.015  # the least gain for which a setting is changed
_MOST_PAIRS = 4
_FRUITLESS_PROPOSALS = 6


class Climb:
    """`best` has always passed its checks. A stage stops at `share` of the budget."""

    def __init__(self, trials: Trials, checks: Checks, start: Settings, share: float) -> None:
        self._trials, self._checks, self._space, self._bench = (
            trials,
            checks,
            trials.space,
            trials.bench,
        )
        self._facts = trials.space.facts
        self.best, self.share = start, share
        self.worth: dict[str, float] = {}  # the gain that each setting was last seen to bring
        self.untried_s = 0.0  # the cost of what there was no time for
        self._settled: set[Any] = set()

    def _affords(self, seconds: float) -> bool:
        return seconds < self._bench.left_s(self.share)

    def _duel(self, settings: Settings, margin: float) -> float:
        """The log of its speed over the best's, read side by side until it is clear of `margin`."""
        trials = self._trials
        gains = [math.log(trials.score(settings) / trials.score(self.best))]
        while len(gains) < _MOST_PAIRS:
            lead = statistics.median(gains) - margin
            doubt = trials.noise * math.sqrt(2 / len(gains))
            pair_s = trials.cost_s(settings) + trials.cost_s(self.best)
            if lead > 2.5 * doubt or lead < -1.2 * doubt or not self._affords(pair_s):
                break
            ours, theirs = trials.again(self.best), trials.again(settings)
            if not theirs:
                return -math.inf
            if not ours:
                return math.inf
            gains.append(math.log(trials.score(settings, theirs) / trials.score(self.best, ours)))
        return statistics.median(gains)

    def challenge(
        self, settings: Settings | None, margin: float = _WORTH, timeout_s: float = 0.0
    ) -> bool:
        """Make `settings` the best if they are faster. With a timeout, even beyond the budget."""
        trials, best = self._trials, self.best
        if settings is None or key(settings) == key(best):
            return False
        if (pair := (key(settings), key(best), margin)) in self._settled:
            return False
        new = key(settings) not in trials.known
        if new and not timeout_s and not self._affords(trials.cost_s(settings)):
            self.untried_s += trials.cost_s(settings)
            return False
        if new and trials.is_stale(best) and self._affords(3 * trials.cost_s(best)):
            trials.again(best)
        if new:
            trials.first(settings, 0.6 * trials.score(best), timeout_s)
        self._settled.add(pair)
        known = trials.known[key(settings)]
        gain = self._duel(settings, margin) if trials.works(settings) else -math.inf
        if gain > margin:
            known.trial = self._checks.checked(known.trial)
        if new:
            trials.record(known.trial)
        changed = [name for name in settings.changes_from(best) if name in self._space.choices]
        if not trials.works(settings):
            self._learn_from(known.trial, changed)
            return False
        if len(changed) == 1 or "num_workers" in changed:
            name = "num_workers" if "num_workers" in changed else changed[0]
            back = getattr(settings, name) == getattr(self._space.baseline, name)
            if back or gain > margin:
                self.worth[name] = math.exp(-gain if back else gain)
        if gain > margin and known.trial.status == "ok":
            self.best = settings
        return self.best is settings

    def _learn_from(self, trial: Trial, changed: list[str]) -> None:
        space, settings = self._space, trial.settings
        if "changes its own state" in trial.reason:  # seen in more rows than the inspection read
            for count in space.choices["num_workers"]:
                if count != space.baseline.num_workers:
                    space.ban("num_workers", count)
        if (
            "num_workers" in changed
            and settings.num_workers
            and not set(changed) - {*WORKERS, "num_threads"}
        ):
            changed = ["num_workers"]
        if len(changed) == 1:
            space.ban(changed[0], value := getattr(settings, changed[0]))
            if changed != ["compile"] or trial.status != "timeout":
                self._bench.note(
                    f"`{changed[0]}: {spell(value)}` is ruled out: {trial.reason.rstrip('.')}."
                )

    def _with(self, **wanted: Any) -> Settings | None:
        """The best with as many of these values as are on offer."""
        offered = {k: v for k, v in wanted.items() if v in self._space.values(k)}
        return self._space.fit(self.best, **offered)

    def _workers(self, count: int) -> dict[str, Any]:
        """Workers come with what they usually need, and take their cores from the trainer."""
        wanted: dict[str, Any] = {"num_workers": count}
        if count and not self.best.num_workers:
            wanted |= {"persistent_workers": True, "reset_affinity": True, "pin_memory": True}
        return wanted

    def _threads_beside(self, workers: int) -> int | None:
        room = max(1, knobs.cores(self._facts) - workers)
        counts = {n or self._facts.setup.threads: n for n in self._space.values("num_threads")}
        return counts[max((n for n in counts if n <= room), default=min(counts))]

    def guess(self) -> None:
        """What an expert would try first. It is timed whatever the budget."""
        facts, space = self._facts, self._space
        split, small = facts.split, diagnosis.is_overhead(facts, facts.split)
        wanted: dict[str, Any] = dict.fromkeys(("fused_optimizer", "cuda_graph", "tf32"), True)
        wanted["accumulate"] = min(space.values("accumulate"))
        if not small and (self.best.on_cuda or not self.best.channels_last):
            wanted |= {
                "autocast": "bf16",
                "channels_last": True,
                "cudnn_benchmark": not facts.data.ragged,
            }
        wanted["cache"] = space.values("cache")[-1]
        if split.loader_s > 0.25 * split.step_s or (
            self.best.on_cuda and split.loader_s > 0.05 * split.step_s
        ):
            count = min(
                space.values("num_workers"), key=lambda n: abs(n - knobs.workers_needed(facts))
            )
            wanted |= self._workers(count)
            if wanted["cache"] == "none" and count and not self.best.on_cuda:
                wanted["num_threads"] = self._threads_beside(count)
        if small:
            wanted["num_threads"] = 1
        settings = self._with(**wanted)
        if settings:
            self.challenge(settings, timeout_s=self._timeout_s(settings))

    def _timeout_s(self, settings: Settings) -> float:
        if self._trials.compile_s(settings):
            return self._bench.patience_s
        return self._trials.timeout_s(settings, self._trials.cost_s(settings))

    def _turn(self, name: str) -> bool:
        """Try the other values of one setting."""
        before, values = self.best, self._space.values(name)
        if name not in ("num_workers", "num_threads"):
            for value in values:
                self.challenge(self._with(**{name: value}))
            return self.best is not before

        def count(value: int | None) -> int:
            return self._facts.setup.threads if value is None else value

        own = count(getattr(before, name))
        values = sorted(values, key=count)
        for way in (
            [v for v in values if count(v) < own][::-1],
            [v for v in values if count(v) > own],
        ):
            for value in way:
                wanted = self._workers(value) if name == "num_workers" else {name: value}
                won = self.challenge(self._with(**wanted))
                if name == "num_workers" and not won and self.best.device == "cpu":
                    won = self.challenge(
                        self._with(**wanted, num_threads=self._threads_beside(value))
                    )
                if not won and (value or name != "num_workers") and value != 1:
                    break
        return self.best is not before

    def sweep(self, names: tuple[str, ...] | None = None) -> None:
        """The slower side first, until nothing changes."""
        split = self._facts.split
        slow = "loader" if split.loader_s > split.step_s else "step"
        order = [k.name for k in sorted(KNOBS, key=lambda k: k.side != slow) if k.side != "batch"]
        order = [name for name in order if name in (names or set(order) - {"compile"})]
        while any([self._turn(name) for name in order]):  # noqa: C419 (every one gets its turn)
            pass

    def choose_filling_workers(self) -> None:
        """Under a cache, the workers are the best ones without it: they fill it."""
        plain = self._space.fit(self.best, cache="none", compile="none")
        if self.best.cache == "none" or len(self._space.values("num_workers")) < 2 or not plain:
            return
        if key(plain) not in self._trials.known and self._affords(4 * self._trials.cost_s(plain)):
            self._trials.record(self._trials.first(plain))
        if self._trials.works(plain):
            other = Climb(self._trials, self._checks, plain, self.share)
            other.sweep(("num_workers",))
            self.best = self.best.replace(**dict(zip(WORKERS, other.best.only(WORKERS))))

    def compile(self, share: float) -> None:
        """Compiling is dear, so one mode is tried, and another only if time is left."""
        trials, bench, facts = self._trials, self._bench, self._facts
        batch_s = self.best.batch_size * facts.setup.world_size / trials.rate(self.best)
        waits_for_data = self.best.cache == "none" and batch_s > 2 * facts.split.step_s
        if waits_for_data and "compile" not in self._space.limits:
            return
        modes = [mode for mode in self._space.values("compile") if mode != self.best.compile]
        small = diagnosis.is_overhead(facts, facts.split)
        for mode in modes:
            settings = self._with(compile=mode)
            chosen = "compile" in self._space.limits
            spare = mode != modes[0] and not chosen
            # torch.compile's guards and autograd cost a small model more than its kernels save.
            if settings is None or (
                spare and small and modes[0] == "traced" and not self.best.on_cuda
            ):
                continue
            if (
                mode == "max-autotune"
                and not chosen
                and not (self.best.on_cuda and self.best.compile != "none")
            ):
                continue
            left_s = bench.left_s(self.share if spare else share) - bench.runner.start_s / 2
            needed_s = trials.cost_s(settings) * (3 if spare else 1)
            if key(settings) not in trials.known and left_s < needed_s:
                self._not_compiled(mode, "there was no time left to try it", needed_s + 30)
                continue
            bench.stage(f"Compiling the step ({mode})")
            if self._setup_decides(settings, left_s):
                trials.time_setup_afresh(settings)
                self._settled.clear()
                self.challenge(settings)
            trial = trials.known[key(settings)].trial
            if trial.status == "timeout":
                self._not_compiled(mode, f"it had not finished after {left_s:.0f} s", 2 * left_s)
            if trial.status == "timeout" or "C++ compiler" in trial.reason:
                return

    def _setup_decides(self, settings: Settings, timeout_s: float) -> bool:
        """Challenge with it. Did it lose only for the time that its first compilation took?"""
        trials = self._trials
        if self.challenge(settings, timeout_s=max(timeout_s, 1.0)) or not trials.works(settings):
            return False
        saved = (self._space.job_samples or 0) * (
            1 / trials.rate(self.best) - 1 / trials.rate(settings)
        )
        slow_start = trials.setup_s(settings) - trials.setup_s(self.best) > 8
        return (
            saved > 3
            and slow_start
            and self._bench.left_s(0.8) > 2 * self._bench.runner.start_s + 5
        )

    def _not_compiled(self, mode: str, cause: str, more_s: float) -> None:
        budget = budget_of(self._bench.budget_s + 1.5 * more_s)
        self._bench.note(
            f"`compile: {mode}` was not timed: {cause}. A budget of {budget} should do."
        )

    def explore(self) -> None:
        """Combinations that one change at a time would miss."""
        space, fruitless = self._space, 0
        fixed = {"batch_size", "compile", "keep_freed_memory"}
        fixed |= set(COMPILED_FOR) if self.best.compile != "none" else set()
        fixed |= set(WORKERS) if self.best.cache != "none" else set()
        fixed |= {"cache"} if self.worth.get("cache", 1) > 1.2 else set()
        choices = {k: v for k, v in space.choices.items() if len(v) > 1 and k not in fixed}
        while (
            choices
            and fruitless < _FRUITLESS_PROPOSALS
            and self._affords(self._trials.cost_s(self.best))
        ):
            proposals = islice(self._trials.journal.proposals(choices, self.best.batch_size), 12)
            fitted = (space.fit(self.best, **proposal) for proposal in proposals)
            settings = next((s for s in fitted if s and key(s) not in self._trials.known), None)
            if settings is None:
                return
            fruitless = 0 if self.challenge(settings) else fruitless + 1

    def put_back(self, home: Settings) -> None:
        """Undo every change that does not pay, and learn what the others are worth."""
        for name in reversed([knob.name for knob in KNOBS]):
            idle = name in WORKER_OPTIONS and not self.best.num_workers
            if getattr(self.best, name) == getattr(home, name) or name == "batch_size" or idle:
                continue
            settings = self._space.fit(self.best, **{name: getattr(home, name)})
            if settings and self._trials.compile_s(settings) and name in self.worth:
                continue  # it was seen to pay before the step was compiled
            if self.challenge(settings, margin=-_WORTH):
                self.worth.pop(name, None)
