"""A whole search: its stages in order, and the tuned file that they add up to."""

from dataclasses import replace
from pathlib import Path

from autotune.machine import resources
from autotune.records import Diagnosis, Machine, Split, Trial
from autotune.settings import WORKERS, Settings
from autotune.study import diagnosis, inspection
from autotune.study.batches import LEAST_GAIN, Batches
from autotune.study.bench import Bench, budget_of
from autotune.study.checks import Checks, needs_numerics
from autotune.study.climb import Climb
from autotune.study.compiling import share_before_compiling, try_compiling
from autotune.study.confirm import FEWEST_ROUNDS, Confirmation
from autotune.study.journal import Journal, fingerprint
from autotune.study.outcome import Outcome
from autotune.study.pins import find_home
from autotune.study.space import Space
from autotune.study.trials import Trials, key
from autotune.trial import probes
from autotune.tuned import Checks as Passed
from autotune.tuned import Choice, Tuned

_COMPILED_BY = 0.85  # of the budget


class Search:
    def __init__(self, bench: Bench, machine: Machine) -> None:
        self._bench, self._machine = bench, machine
        self._climb: Climb | None = None
        self._batches: Batches | None = None

    def run(self, path: Path | None = None, resume: bool = False) -> Outcome:
        """`path` is where the trials are saved."""
        bench = self._bench
        self._prepare(path, resume)
        trials, space, checks = self.trials, self.trials.space, self._checks
        self._home = find_home(trials, checks)
        changes_batch = bool(space.other_batches(self._home))
        unchecked = not bench.config.learning_check
        roomy = space.must_change or (changes_batch and (space.job_samples or unchecked))
        # The shares of the budget at which each stage must be over.
        same_batch = 0.5 if roomy else 0.62 if changes_batch else 0.8
        climb = self._climb = Climb(trials, checks, self._home, same_batch - 0.1)
        bench.stage("Trying settings")
        self._reserve()
        climb.guess()
        self._reserve()
        climb.share = share_before_compiling(climb, _COMPILED_BY)
        climb.sweep()
        climb.share, plain = same_batch - 0.05, climb.best
        try_compiling(climb, _COMPILED_BY)
        bench.stage("Trying settings")
        if climb.best is plain:
            climb.sweep()  # what the compilation left no time for
        else:
            climb.sweep(("num_threads", "autocast", "cuda_graph", "device"))
        climb.choose_filling_workers()
        climb.explore()
        bench.stage("Putting back what does not pay")
        climb.share = max(same_batch, bench.elapsed_s / bench.budget_s + 0.06)
        climb.put_back(self._home)
        if changes_batch or space.must_change:
            bench.stage("Trying other batch sizes")
            self._batches = Batches(trials, checks, climb.best, 0.86)
            self._batches.choose()
        bench.stage("Confirming beside the baseline")
        last_s = 3 * trials.cost_s(climb.best)  # for the last diagnosis
        return self._conclude(
            Confirmation(trials, self._finalists(), bench.budget_s - last_s), True
        )

    def so_far(self) -> Outcome | None:
        """After an interruption: the best that has passed its checks. It runs nothing."""
        if self._climb is None or (self.trials.space.must_change and not self._changed()):
            return None
        self._bench.note("The search was interrupted. Continue it with --resume.")
        return self._conclude(Confirmation(self.trials, None, 0), False)

    def _prepare(self, path: Path | None, resume: bool) -> None:
        bench = self._bench
        setup, baseline = inspection.describe(bench)
        saved = Journal.resume(path, bench.config, setup) if path and resume else None
        if resume and not saved:
            bench.note("There was no saved search to resume, so this one starts anew.", True)
        first: list[Trial] = []
        if saved:
            journal, facts = saved
        else:
            facts, first = inspection.inspect(bench, self._machine, setup, baseline)
        bench.fit_window(facts.split.total_s)
        space = Space(bench, facts)
        self.trials = Trials(
            bench, space, journal if saved else Journal.begin(path, bench.config, facts)
        )
        if saved and key(facts.baseline) not in self.trials.known:
            first = [Trial(facts.baseline, "ok", inspection.now(), timing=facts.timing)]
        elif saved:
            bench.note(f"Resumed after {len(self.trials.history)} saved trials.", True)
        for trial in first:
            self.trials.record(trial)
        self._checks = Checks(self.trials)

    def _reserve(self) -> None:
        assert self._climb
        round_s = sum(map(self.trials.cost_s, (self.trials.space.baseline, self._climb.best)))
        ample_s = min(10 * round_s, 0.15 * self._bench.budget_s)
        self._bench.reserve_s = max((FEWEST_ROUNDS + 1) * round_s, ample_s)

    def _changed(self) -> Settings | None:
        return self._batches.best if self._batches else None

    def _finalists(self) -> list[Settings]:
        assert self._climb
        return [
            settings for settings in (self._home, self._climb.best, self._changed()) if settings
        ]

    def _conclude(self, confirmation: Confirmation, finished: bool) -> Outcome:
        assert self._climb
        bench, trials, climb = self._bench, self.trials, self._climb
        facts, changed = trials.space.facts, self._changed()
        same = climb.best if confirmation.beats(climb.best, self._home) else self._home
        if key(climb.best) != key(same):
            bench.note(f"Not clearly faster when timed again: {trials.space.label(climb.best)}.")
        best = same
        if changed and (trials.space.must_change or confirmation.beats(changed, same, LEAST_GAIN)):
            best = changed
        if not trials.works(best):
            reason = trials.known[key(best)].trial.reason
            raise bench.config_error(
                f"search: {trials.space.label(best)} cannot be used: {reason}."
            )
        if finished and not confirmation.confirmed:
            needed = budget_of(2 * bench.elapsed_s + 8 * bench.reserve_s)
            bench.note(
                f"The budget was too small to confirm the result. A budget of {needed} would do."
            )
        elif finished and confirmation.leads_in_doubt(climb.best, same):
            bench.note(
                "The readings varied too much to confirm a gain. Search again on a quieter "
                f"machine, or with a budget of {budget_of(2 * bench.budget_s)}."
            )
        elif finished and climb.untried_s > 0.1 * bench.budget_s:
            needed = budget_of(bench.budget_s + 2 * climb.untried_s)
            bench.note(
                f"Some settings were not tried, for lack of time. A budget of {needed} would do."
            )
        shares = dict(climb.worth)
        if best is changed:
            shares["batch_size"] = confirmation.ratio(best, same).value
            if not bench.config.learning_check:
                bench.note(
                    f"The learning check is off: nothing shows that batch {best.batch_size}, with "
                    "its scaled rate, learns as well as yours."
                )
        measured = confirmation.measured(best)
        after = self._diagnose(best, measured.samples_per_s) if finished else None
        other = Choice(settings=same, measured=confirmation.measured(same))
        tuned = Tuned(
            settings=best,
            measured=measured,
            checks=self._passed(best),
            same_batch=other if best.batch_scale != 1 else None,
            machine=resources.identity(),
            workload=fingerprint(bench.config, facts.setup),
            notes=bench.notes,
        )
        timing = trials.known[key(best)].trial.timing
        return Outcome(
            tuned=tuned,
            config=bench.config,
            facts=facts,
            trials=trials.history,
            search_s=bench.elapsed_s,
            before=diagnosis.diagnose(facts, facts.baseline, facts.split),
            after=after,
            usage=timing.usage if timing else None,
            shares=shares,
            curves=self._batches.curves if self._batches else [],
        )

    def _passed(self, best: Settings) -> Passed:
        baseline, loading = self.trials.space.baseline, (*WORKERS, "cache", "batch_size")
        traded = best.batch_scale == 1 and best.accumulate != baseline.accumulate
        checked = self._bench.config.learning_check
        return Passed(
            data="passed" if best.only(loading) != baseline.only(loading) else "not_needed",
            numerics="passed" if traded or needs_numerics(baseline, best) else "not_needed",
            learning="not_needed" if best.batch_scale == 1 else "passed" if checked else "skipped",
        )

    def _diagnose(self, best: Settings, rate: float) -> Diagnosis | None:
        bench, trials, facts = self._bench, self.trials, self.trials.space.facts
        if best == facts.baseline:
            total_s = best.batch_size * facts.setup.world_size / rate
            return diagnosis.diagnose(facts, best, replace(facts.split, total_s=total_s))
        if bench.elapsed_s + 2 * trials.cost_s(best) > 1.1 * bench.budget_s:
            return None
        probe = probes.SplitTime(best, bench.window_s * 0.7, rate, trials.cache_rows)
        split = bench.runner.run(probe, trials.timeout_s(best, 3 * trials.cost_s(best)))
        return diagnosis.diagnose(facts, best, split) if isinstance(split, Split) else None
