"""Chooses another batch size, where one is clearly faster and the model learns as well."""

from autotune.records import Curve
from autotune.settings import Settings
from autotune.study.checks import Checks
from autotune.study.climb import Climb
from autotune.study.inspection import failed
from autotune.study.learning import PARTIAL_LIMIT, Learning
from autotune.study.trials import Trials, key

LEAST_GAIN = 1.1


class Batches:
    def __init__(self, trials: Trials, checks: Checks, same: Settings, share: float) -> None:
        self._trials, self._checks, self._space, self._bench = (
            trials,
            checks,
            trials.space,
            trials.bench,
        )
        self._same, self._share = same, share
        self._refusals: list[str] = []
        self.curves: list[Curve] = []
        self.best: Settings | None = None  # checked

    def _refuse(self, text: str) -> None:
        self._refusals.append(text)
        self._bench.note(text[0].upper() + text[1:] + ".")

    def _ladder(self, share: float, most_scale: float) -> list[Settings]:
        """The sizes that run, smallest first. Not compiled, since each would compile anew."""
        trials, space = self._trials, self._space
        plain = self._same
        if "none" in space.values("compile"):
            plain = space.fit(plain, compile="none") or plain
        # A cache that did not pay at the user's size may, once the step is cheaper.
        caches = [k.trial.settings.cache for k in trials.known.values() if k.trial.status == "ok"]
        if plain.cache == "none":
            offered = [cache for cache in space.values("cache") if cache in caches]
            plain = space.fit(plain, cache=offered[-1]) or plain
        rungs: list[Settings] = []
        listed, idle = "batch_size" in space.limits, 0
        fastest = trials.rate(plain if trials.works(plain) else self._same)
        for settings in space.other_batches(plain):
            needed = space.must_change and not rungs
            spent = 2 * trials.cost_s(settings) > self._bench.left_s(
                share if rungs else self._share
            )
            if not needed and (
                spent or (not listed and (idle >= 2 or settings.batch_scale > most_scale))
            ):
                if spent and not rungs and not self._refusals:
                    self._refuse(
                        "no other batch size was tried, for lack of time. Raise the budget"
                    )
                break
            if key(settings) not in trials.known:
                failure = self._checks.problem(settings)
                timeout_s = self._bench.patience_s * needed
                trials.record(
                    failed(settings, failure) if failure else trials.first(settings, 0, timeout_s)
                )
            trial = trials.known[key(settings)].trial
            if not trials.works(settings):
                self._refuse(
                    f"batch {settings.batch_size} is ruled out: {trial.reason.rstrip('.')}"
                )
                if trial.status not in ("error", "rejected") or "headroom" in trial.reason:
                    break
                idle += 1
                continue
            rungs.append(settings)
            idle = 0 if trials.rate(settings) > 1.05 * fastest else idle + 1
            fastest = max(fastest, trials.rate(settings))
        return rungs

    def _part(self, fraction: float) -> float:
        """The share of the budget at which so much of this stage's remaining time is gone."""
        bench = self._bench
        return (bench.elapsed_s + fraction * bench.left_s(self._share)) / bench.budget_s

    def _refined(self, settings: Settings, fraction: float, *names: str) -> Settings:
        climb = Climb(self._trials, self._checks, settings, self._part(fraction))
        climb.sweep(("num_workers", "num_threads", *names))
        climb.share = self._share
        if self._same.compile != settings.compile:
            # What helps the eager step may slow the compiled one, so both are compiled.
            for eager in (settings, climb.best):
                climb.challenge(self._space.fit(eager, compile=self._same.compile))
        return climb.best

    def _gain(self, settings: Settings, over: Settings | None = None) -> float:
        return self._trials.score(settings) / self._trials.score(over or self._same)

    def choose(self) -> None:
        if self._bench.config.learning_check:
            self._choose_checked()
        elif rungs := self._ladder(self._part(0.7), float("inf")):
            best = self._refined(max(rungs, key=self._trials.score), 0.6, "autocast", "device")
            if self._space.must_change or self._gain(best) >= LEAST_GAIN:
                self.best = best
        if self._space.must_change and self.best is None:
            name = "batch_size" if "batch_size" in self._space.limits else "accumulate"
            raise self._bench.config_error(
                f"search.{name}: changes the samples per update, and that was not cleared: "
                f"{'; '.join(self._refusals) or 'it does not fit in memory'}. "
                "Put it under `baseline` if you train with it, or set `learning_check: false`."
            )

    def _choose_checked(self) -> None:
        bench, space, trials = self._bench, self._space, self._trials
        reference = self._fastest_reference()
        planned = Learning(trials, reference, self._share)
        most = float("inf") if planned.whole else PARTIAL_LIMIT
        rungs = self._ladder(self._part(0.25), most)
        learning = Learning(trials, reference, self._share)
        self.curves = learning.curves
        for rung in rungs:
            # Compiling is expected to gain less here than it did at the user's size.
            hope = 1 if rung.compile == self._same.compile else self._compile_gain()
            needed = space.must_change and not self.best
            if not needed and self._gain(rung, self.best) * hope < LEAST_GAIN:
                continue
            problem = learning.obstacle()
            if not learning.whole and not 1 / PARTIAL_LIMIT <= rung.batch_scale <= PARTIAL_LIMIT:
                problem = (
                    problem or "a check of part of the job allows at most twice your batch size"
                )
            settings = rung if problem else self._refined(rung, 0.08)
            if not needed and self._gain(settings, self.best) < LEAST_GAIN:
                continue
            verdict = problem or learning.judge(settings)
            if isinstance(verdict, Settings):
                self.best = verdict
                continue
            self._report(settings, verdict)
            fastest = max(rungs, key=trials.score)
            if learning.whole and not problem and fastest.batch_size > rung.batch_size:
                verdict = learning.judge(fastest, most_seeds=1)
                if isinstance(verdict, str) and verdict.startswith("its loss"):
                    self._report(fastest, verdict)
            if not needed:
                break
        if learning.curves:
            bench.note(learning.coverage())

    def _fastest_reference(self) -> Settings:
        """A compilation that does not pay for one short job does for several runs of it."""
        trials = self._trials
        compiled = [self._same.replace(compile=mode) for mode in self._space.values("compile")]
        fastest = max([self._same, *filter(trials.works, compiled)], key=trials.rate)
        return self._same if self._checks.problem(fastest) else fastest

    def _compile_gain(self) -> float:
        """Over the best eager trial at the user's size: its exact twin may not have been timed."""
        timed = (known.trial.settings for known in self._trials.known.values())
        eager = [s for s in timed if s.compile == "none" and s.batch_scale == 1]
        return min((self._gain(self._same, s) for s in eager if self._trials.works(s)), default=1.0)

    def _report(self, settings: Settings, problem: str) -> None:
        gain = self._gain(settings)
        speed = f"is {gain:.1f}x faster, but" if gain >= 1.05 else "is no faster, and"
        self._refuse(f"batch {settings.batch_size} {speed} {problem}")
        self._trials.reject(settings, problem)
