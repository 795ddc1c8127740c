"""Decides, after each of a script's steps, which settings the next one runs with."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from autotune import tuned
from autotune.attach.seams import Seams
from autotune.errors import NOT_REACHED, ConfigError
from autotune.imports import uncollected
from autotune.machine import resources
from autotune.probes.script import job, reach, vetting
from autotune.probes.script.answers import Answers
from autotune.report import script as words
from autotune.runtime import distributed, support
from autotune.runtime.draws import kept_generators
from autotune.runtime.guest import guard
from autotune.session import kernel_trial
from autotune.session.options import Options
from autotune.session.progress import Progress, State
from autotune.session.ranks import Ranks, is_first_rank
from autotune.session.saved import Saved
from autotune.settings import IRREVERSIBLE, RECORDED, Settings, describe

if TYPE_CHECKING:  # a run with a tuned file never imports the search
    from autotune.runtime.capture.background import When
    from autotune.session.study import Study
    from autotune.tuner.outcome import Outcome

_DEVICES = ("cpu", "cuda", "mps")
_SETTLED_S, _SETTLED_STEPS = 0.25, 3  # of training, before which a study is not worth its imports
_SURVIVED_STEPS = 8  # after which a setting is not blamed for the process's death
_COMPILING_PAYS_AFTER_S = 30.0  # for each further model, where no core is free


class Tuning:
    def __init__(self, options: Options, note: Callable[[str], None]) -> None:
        self._options, self._note = options, note
        self.on_finish: Callable[[], None] = lambda: None
        self.seams, self.is_first = Seams(vetting.vet), is_first_rank()
        self.progress = Progress(options.tuned if self.is_first else None)
        self.saved: Saved | None = None
        self.answers: Answers | None = None
        self.study: Study | None = None
        self.outcome: Outcome | None = None
        self.wrote = False
        self._model: job.Model | None = None
        self._ranks: Ranks | None = None
        self._searches = True
        self._trial: Iterator[None] | None = None
        self._cores = 1
        self._resumes, self._earlier_s, self._wanted_at_s = False, 0.0, math.inf
        self._survived: dict[str, set[Any]] = {}

    def begin(self) -> None:
        """Apply what earlier runs found, and the pins, from the script's first step."""
        options, seams, state = self._options, self.seams, self.progress.state
        if options.mode == "run" and options.tuned and options.tuned.exists():
            try:
                self.saved = Saved.read(options.tuned)
            except ConfigError as error:
                self._note(f"{error} The script runs untuned, and that file is left as it is.")
                self._searches = False
        # Lightning starts its other ranks later.
        if self.saved and (changed := self.saved.machine_changes(but="processes")):
            self._forget_saved(changed)
        for name, value in state.killed.items():
            seams.dropped[name] = (
                f"an earlier run died while `{describe({name: value})}` was new. "
                f"Delete {self.progress.path and self.progress.path.name} to try it again"
            )
        first = {k: v for k, v in state.best.items() if k not in IRREVERSIBLE}
        if self.saved:
            first, seams.loaders.trained_on = (
                self.saved.changes,
                self.saved.file.workload.get("loader"),
            )
            first |= state.next_run
        elif options.mode != "run" or distributed.world_size() > 1:
            first = {}
        seams.loaders.trained_on = seams.loaders.trained_on or state.identity.get("loader")
        seams.steps.not_outlined = options.calling_file
        seams.steps.when_to_compile = self._when_to_compile
        seams.clock.on_backward, seams.clock.on_step = self._see_model, self._first_step
        self.apply(first | options.pins)

    def _forget_saved(self, causes: list[str]) -> None:
        assert self._options.tuned
        self._note(f"{self._options.tuned.name} is not applied: {'; '.join(causes)}.")
        self.saved = None

    def apply(self, changes: dict[str, Any]) -> None:
        """A value that is new to this run is written down first, in case the process dies of it."""
        known, state = self._survived, self.progress.state
        plain = self.answers.baseline if self.answers else Settings()
        new = {
            name: value
            for name, value in changes.items()
            if value not in known.get(name, ()) and name not in self.seams.dropped
            if value != getattr(plain, name)
        }
        if new != state.trying:
            state.trying = new
            self.progress.save()
        with kept_generators():
            self.seams.apply(changes)

    def _note_survival(self) -> None:
        if trying := self.progress.state.trying:
            for name, value in trying.items():
                self._survived.setdefault(name, set()).add(value)
            self.progress.state.trying = {}
            self.progress.save()

    def trained_s(self) -> float:
        return self._earlier_s + self.seams.clock.step_s

    def _when_to_compile(self) -> "When":
        """A tuned file's runs compile at one step, so that they repeat exactly."""
        options, seams = self._options, self.seams
        if self.saved or options.mode != "run" or "compile" in options.pins:
            return "now"
        loader = seams.loaders.training
        workers = loader.reader.settings.active_workers if loader and loader.reader else 0
        on_cpu = self._model and self._model.device.type == "cpu"
        if on_cpu and torch.get_num_threads() + workers < self._cores:
            return "background"
        if self.study and not self.study.runner.finished:
            return "now"  # the search has waited until it pays
        self._wanted_at_s = min(self._wanted_at_s, self.trained_s())
        if self.trained_s() < self._wanted_at_s + _COMPILING_PAYS_AFTER_S:
            return "later"
        self._wanted_at_s = math.inf
        return "now"

    def _see_model(self, loss: Tensor) -> None:
        self.seams.clock.on_backward = None
        with guard:
            self._model = job.Model.of(loss)
            if (kind := self._model.device.type) not in _DEVICES:
                self.turn_off(f"the model is on `{kind}`, and only cpu, cuda and mps are tuned")

    @kept_generators()
    def _first_step(self) -> None:
        seams, state = self.seams, self.progress.state
        model = self._model or job.Model((), torch.device("cpu"), 0, frozenset())
        answers = self.answers = Answers(seams, model, self.apply)
        answers.on_survived, identity = self._note_survival, answers.setup.identity
        if self._options.mode == "run":
            answers.trained_s = self.trained_s
        seams.loaders.trained_on, self._cores = identity["loader"], resources.usable_cores()
        if self.saved and (changed := self.saved.mismatches(identity)):
            self._forget_saved(changed)
        if self.saved and (changed := self.saved.machine_changes()):
            self._forget_saved(changed)
        self._resumes = state.identity == identity
        self._earlier_s = state.trained_s if self._resumes else 0.0
        changes = dict(seams.changes if self.saved or self._resumes else self._options.pins)
        for name, value in list(changes.items()):
            reason = answers.why_not(name, value)
            if reason and changes.pop(name) != getattr(answers.baseline, name):
                self._note(f"`{name}` stays as the script has it: {reason}.")
        self.apply(changes)
        self._ranks = Ranks.joined()
        if self._ranks:
            self._share_refusals(self._ranks)
        self.is_first = is_first_rank()
        if not self.is_first and self._ranks:
            seams.clock.on_step = self._follow
        else:
            self._searches = self._searches and self.is_first and not self.saved
            seams.clock.on_step = self._lead
            if self.saved and state.next_run:
                self._trial = self._try_kernels(self.saved, answers)

    def _share_refusals(self, ranks: Ranks) -> None:
        """Have a model's setting that fails its check on one rank go off on all of them."""
        seams = self.seams

        def tell(name: str, reason: str) -> None:
            if name in RECORDED:
                ranks.refuse(name, reason)

        def follow() -> None:
            for name, reason in ranks.new_refusals():
                if name not in seams.dropped:
                    seams.drop(name, reason)

        for name, reason in seams.dropped.items():
            tell(name, reason)
        seams.on_drop = tell
        seams.models.before_step = follow

    def _follow(self) -> None:
        assert self._ranks
        if (changes := self._ranks.hear()) is not None and changes != self.seams.changes:
            self.seams.apply(changes)
        if not self._ranks.following:
            self._settle()

    def _lead(self) -> None:
        clock = self.seams.clock
        if not self.study and clock.steps >= _SURVIVED_STEPS:
            self._note_survival()
        more = self._search() if self._searches else clock.steps < _SURVIVED_STEPS
        if self._trial:
            more = next(self._trial, True) is None or more
        if self._ranks:
            self._ranks.tell(self.seams.changes, more)
        if not more:
            self._settle()

    def _try_kernels(self, saved: Saved, answers: Answers) -> Iterator[None]:
        """Keep `cudnn_benchmark`, and add it to the tuned file, only if it is faster."""
        name, path, changes = kernel_trial.NAME, self._options.tuned, self.seams.changes
        assert path
        if changes.get(name) and name not in self._options.pins:
            settings = answers.baseline.replace(**changes)
            if (yield from kernel_trial.wins(answers, settings, saved.file.measured.samples_per_s)):
                try:
                    self.saved = saved.adding(path, **{name: True})
                    self._note(f"`{name}` is faster than the last run, so {path.name} now has it.")
                except ConfigError as error:
                    self._note(str(error))
            else:
                self.apply({other: value for other, value in changes.items() if other != name})
        self.progress.state.next_run = {}

    def _search(self) -> bool:
        """Go on with the study, and return whether it needs more steps."""
        clock, waits = self.seams.clock, self._options.mode == "run" and not self._resumes
        if clock.steps < _SETTLED_STEPS or (waits and clock.step_s < _SETTLED_S):
            return True
        study = self.study = self.study or self._start_study()
        study.runner.tick()
        if not study.runner.finished:
            return True
        if study.runner.error:
            raise study.runner.error
        self.apply(self.changes if self.outcome else {})
        return False

    @kept_generators()
    def _start_study(self) -> "Study":
        with uncollected():
            from autotune.session.study import Study

        answers, path = self.answers, self._options.tuned
        assert answers
        study = Study(self._options, answers, self._publish)
        for name in self._options.pins.keys() & answers.fixed.keys():
            if self._options.pins[name] != getattr(answers.baseline, name):
                study.unpin(name, answers.fixed[name])
        journal = Path(f"{path}.journal") if self.progress.is_ours else None
        study.start(journal, self._resumes, self.progress.state.eager_best)
        return study

    @property
    def changes(self) -> dict[str, Any]:
        """From the script as written."""
        changes = self.seams.changes
        if self.answers:
            found = self.outcome and self.outcome.tuned.settings
            changes = self.answers.changes(found or self.answers.baseline.replace(**changes))
        return {name: value for name, value in changes.items() if name not in self.seams.dropped}

    def pinned_changes(self, but: Collection[str]) -> dict[str, Any]:
        """Return the pins that change the script, which hold unless the baseline is being timed."""
        assert self.answers
        search = self._options.job.config.search
        pins = {name: values[0] for name, values in search.items() if len(values) == 1}
        changes = self.answers.changes(self.answers.baseline.replace(**pins))
        return {
            name: value
            for name, value in changes.items()
            if name not in but and not self.answers.why_not(name, value)
        }

    def not_reached(self) -> list[str]:
        """Say which parts of the script no setting can reach, and why."""
        answers = self.answers
        lines = reach.out_of_reach(self.seams)
        if answers is None:
            return lines
        parts = {"the loader": answers.fixed.get("num_workers")}
        whole = answers.fixed.get("channels_last") or support.why_no_recording()
        if whole and not lines:
            parts["the model"] = whole
        elif not whole:
            step = "the step as a whole, for `compile: traced` or a CUDA Graph"
            parts[step] = answers.no_replay
        return lines + [f"{NOT_REACHED}{part}: {why}." for part, why in parts.items() if why]

    @property
    def saved_changes(self) -> dict[str, Any] | None:
        if not (self.saved and self.answers):
            return None
        return self.answers.changes(self.answers.baseline.replace(**self.saved.changes))

    @property
    def edits(self) -> list[str]:
        loader = self.seams.loaders.first_trained
        return words.edits(self.changes, loader.line if loader else "", self.seams.updates.line)

    def _publish(self, outcome: "Outcome") -> None:
        self.outcome, path = outcome, self._options.tuned
        notes = [*outcome.tuned.notes, *self.not_reached()]
        outcome = replace(outcome, tuned=outcome.tuned.model_copy(update={"notes": notes}))
        self.outcome = replace(outcome, edits=self.edits)
        if path is None or (not outcome.tuned.measured.confirmed and tuned.is_confirmed(path)):
            return
        try:
            if not self.progress.is_ours:
                raise ConfigError(f"Nothing is saved, since {self.progress.problem}.")
            outcome.tuned.save(path)
            self.wrote = True
        except ConfigError as error:
            self._note(str(error))

    def _settle(self) -> None:
        """From here on, only the steps are counted."""
        self.seams.settle()
        self._keep_progress()
        self.on_finish()

    def _keep_progress(self) -> None:
        progress, study = self.progress, self.study
        progress.state.trying = {}
        if study and (study.is_complete or (self.wrote and self._options.mode == "run")):
            progress.state = State(killed=progress.state.killed)
            is_free = self.wrote and kernel_trial.NAME not in self._options.job.config.search
            if is_free and self.answers and kernel_trial.is_worthwhile(self.answers):
                progress.state.next_run = {kernel_trial.NAME: True}
        elif study and self.answers:
            progress.state.identity = self.answers.setup.identity
            if distributed.world_size() == 1:  # the other ranks could not start with it
                progress.state.best = study.best or progress.state.best
            progress.state.eager_best = study.eager_best
            progress.state.trained_s = self.trained_s()
        progress.save()
        progress.release()

    def turn_off(self, reason: str) -> None:
        """Say why, and let the script run as written from now on."""
        if self.seams.is_off:
            return
        steps = self.seams.clock.steps
        self._note(f"Tuning is off{f' since step {steps}' if steps else ''}: {reason}.")
        self.seams.turn_off()
        self._ranks = self._ranks or Ranks.joined()
        self.end()
        self.on_finish()

    def end(self) -> None:
        """The script has ended, or is to run as written from now on."""
        if self._ranks and self.is_first and self._ranks.following:
            with suppress(RuntimeError):  # the store went with the process group
                self._ranks.tell({}, False)
        if self.study:
            self.study.runner.end()
        self._keep_progress()
