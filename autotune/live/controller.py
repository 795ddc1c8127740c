"""Decides, after each of a script's steps, which settings the next one runs with.

The script owns the loop, so the controller works only in callbacks. One run goes like this:

1. **Begin.** `Session` calls `begin` once the script has imported torch. It applies the tuned file
   and the pins, so that they hold from the first step.
2. **The first step.** The first backward pass shows the model (`_see_model`). When that step ends,
   `_first_step` describes the job, forgets what was found for another job, takes back the changes
   that this script cannot have, and plans what to try.
3. **Each later step.** Rank 0 runs `_lead`, and the other ranks copy its changes in `_follow`.
   Now and then `_poll` advances the extras, and starts the study once the allowance covers it.
   The study's requests are answered from the script's own steps, and `_publish` saves each of its
   results. While nothing is being timed, most steps skip the callback (`Clock.skips_until`).
4. **Finalize.** When nothing is left to try, `_finalize` removes the hooks that served only for
   tuning, and saves. `search` and `diagnose` stop the script here. Under `run` it trains on, and
   `_watch_late` serves the extras and the advice's profile for as long as they need it.
5. **End.** `end` is called when the script ends, which may be during any of the above. It unwinds
   the study, saves, and releases the state file. After a fault of ours, `turn_off` calls it early,
   and the script goes on as written.

Throughout, "changes" are the settings that differ from the script's own, by name, and the
"allowance" is the time that tuning may still cost (`Balance.spare_s`). Those of `HELD_APART` are
not timed by the search: `extras` and `kernel_trial` decide them.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from autotune import tuned
from autotune.hooks.install import TrainingHooks
from autotune.imports import gc_paused
from autotune.live import kernel_trial
from autotune.live.account import Account
from autotune.live.advice import Advice
from autotune.live.crash_guard import CrashGuard
from autotune.live.extras import Extras, only_extras
from autotune.live.files import Files
from autotune.live.handlers import ScriptHandlers
from autotune.live.options import DIAGNOSIS_S, Options
from autotune.live.probes import job, loader_inspection, reach
from autotune.live.ranks import Ranks, is_first_rank
from autotune.live.saving import ResultSaver
from autotune.live.tuned_file import TunedFile
from autotune.machine import resources
from autotune.report import closing_lines as words
from autotune.runtime.draws import kept_generators
from autotune.runtime.guest import guard
from autotune.settings import HELD_APART, RECORDED, TUNED_SEPARATELY, WORKERS, Settings

if TYPE_CHECKING:  # a run with nothing to try never imports the search
    from autotune.live.study import ScriptStudy
    from autotune.profiler.profiler import Profiler
    from autotune.runtime.replay.background import When
    from autotune.tuner.outcome import Outcome

Changes = dict[str, Any]
_DEVICES = ("cpu", "cuda", "mps")
_SETTLED_S = 0.25  # of training, before which its pace says little
_SETTLED_STEPS = 3
_SURVIVED_STEPS = 8  # after which a setting is not blamed for the process's death
_COMPILING_PAYS_AFTER_S = 30.0  # for each further model, where no core is free
_FILLING_S = 30.0  # of training, for which a study waits for the frozen modules' cache
_STUDY_S = 0.08  # for its imports, and its first timings
# Between two polls of the allowance and the extras, each of which takes about half a millisecond.
_PAUSE_SHARE = 0.05  # of the training so far
_SHORTEST_PAUSE_S = 0.05
_LONGEST_PAUSE_S = 0.5
_SHORTEST_STEP_S = 1e-4  # that is assumed when a pause is turned into a count of steps


class Controller:
    """Holds one run's settings: from the tuned file and the pins, and then from the study.

    Args:
        note: Takes a sentence for the closing lines.
        began: When the process began, by `time.monotonic`.
        starting_s: What autotune took to import and to attach.

    Attributes:
        on_finish: Called when the settings are final, or when tuning is turned off.
        is_first: Whether this process is rank 0, or the only one.
        handlers: None until the first step has ended.
        outcome: The study's result so far.
        earlier_speedup: The figure in the tuned file that the run began with.
    """

    def __init__(
        self, options: Options, note: Callable[[str], None], began: float, starting_s: float
    ) -> None:
        self._options = options
        self._note = note
        self.on_finish: Callable[[], None] = lambda: None
        self.hooks = TrainingHooks(loader_inspection.inspect_loader)
        self.is_first = is_first_rank()
        self.account = Account(self.hooks, began, starting_s)
        self.files = Files(options, note, is_first=self.is_first)
        self._crash_guard = CrashGuard(self.hooks, self.files.progress)
        self.handlers: ScriptHandlers | None = None
        self.study: ScriptStudy | None = None
        self.outcome: Outcome | None = None
        self.searches = False  # whether this run may try anything
        self.timed: tuple[Changes, tuned.Measured] | None = None  # the best, with its figures
        self.earlier_speedup: float | None = None
        self._model: job.ModelGraph | None = None
        self._ranks: Ranks | None = None
        self._extras: Extras | None = None
        self._saver: ResultSaver | None = None
        self.advice: Advice | None = None
        self._profiler: Profiler | None = None
        self._first_held_apart: Changes = {}  # of `HELD_APART`, that the run begins with
        self._first_changes: Changes = {}  # the other changes, until the study has a result
        self._asked: Changes = {}  # the latest that were given to `apply`
        self._asked_at = 0  # in steps
        self._kernel_trial: Iterator[None] | None = None
        self._cores = 1
        self._next_poll = 0.0  # by `perf_counter`
        self._study_due_s = math.inf  # the allowance at which the study starts
        self._compile_wanted_at_s = math.inf  # in seconds of training

    def begin(self) -> None:
        """Apply what earlier runs found, and the pins, from the script's first step."""
        hooks = self.hooks
        self._crash_guard.drop_fatal_settings()
        if self._options.mode == "diagnose":
            from autotune.profiler.profiler import Profiler

            self._profiler = Profiler(DIAGNOSIS_S)
        hooks.loaders.trained_on = self.files.trained_on
        hooks.steps.not_outlined = self._options.calling_file
        hooks.steps.when_to_compile = self._when_to_compile
        hooks.clock.on_backward = self._see_model
        hooks.clock.on_step = self._first_step
        self._first_changes = self.files.first_changes()
        # Whether workers would change the random draws is known only once there is a dataset.
        deferred = WORKERS if self._options.is_exact else ()
        self.apply(
            {name: value for name, value in self._first_changes.items() if name not in deferred}
        )

    def apply(self, changes: Changes) -> None:
        """Put changes in force, with those that are held apart from the search.

        A value that is new to this run is written down first, in case the process dies of it.
        """
        self._asked = changes
        self._asked_at = self.hooks.clock.steps
        changes = self._held_apart | changes
        self._crash_guard.note_new(changes, self.handlers.baseline if self.handlers else Settings())
        with kept_generators():
            self.hooks.apply(changes)

    @property
    def _has_survived(self) -> bool:
        """Whether the settings have run for a while. Those in a trial count once it has ended."""
        return self.hooks.clock.steps >= self._asked_at + _SURVIVED_STEPS and self._rest_until > 0

    @property
    def _rest_until(self) -> float:
        """The time before which the study needs to see no step. It is 0 during a timing."""
        if self.handlers and self.study and not self.study.runner.is_finished:
            return self.handlers.waits_until if self.handlers.waits_until > perf_counter() else 0.0
        return math.inf

    @property
    def _held_apart(self) -> Changes:
        """The changes that stay in force whatever the search is timing."""
        return self._first_held_apart | (self._extras.changes if self._extras else {})

    def _when_to_compile(self) -> "When":
        """Return whether a step is to be compiled now, later, or in the background.

        A tuned file's runs compile at one step, so that they repeat exactly.
        """
        options = self._options
        hooks = self.hooks
        if options.mode != "run" or self._first_changes.get("compile", "none") != "none":
            return "now"
        loader = hooks.loaders.training
        workers = loader.reader.settings.active_workers if loader and loader.reader else 0
        on_cpu = self._model and self._model.device.type == "cpu"
        if on_cpu and torch.get_num_threads() + workers < self._cores:
            return "background"
        if self.study and not self.study.runner.is_finished:
            return "now"  # the search has waited until it pays
        self._compile_wanted_at_s = min(self._compile_wanted_at_s, hooks.clock.step_s)
        if hooks.clock.step_s < self._compile_wanted_at_s + _COMPILING_PAYS_AFTER_S:
            return "later"
        self._compile_wanted_at_s = math.inf
        return "now"

    def _see_model(self, loss: Tensor) -> None:
        """Read the model from the first loss, and turn tuning off if its device is unsupported."""
        self.hooks.clock.on_backward = None
        with guard:
            self._model = job.ModelGraph.of(loss)
            if (kind := self._model.device.type) not in _DEVICES:
                self.turn_off(f"the model is on `{kind}`, and only cpu, cuda and mps are tuned")

    @kept_generators()
    def _first_step(self) -> None:
        """Describe the job, settle the first changes, and choose the callback for later steps."""
        options = self._options
        hooks = self.hooks
        model = self._model or job.ModelGraph((), torch.device("cpu"), 0, frozenset())
        handlers = ScriptHandlers(hooks, model, self.apply, self.account, is_exact=options.is_exact)
        self.handlers = handlers
        handlers.on_survived = self._crash_guard.note_survival
        handlers.is_frugal = options.mode == "run"
        handlers.profiler = self._profiler
        identity = handlers.setup.identity
        hooks.loaders.trained_on = identity["loader"]
        self._cores = resources.usable_cores()
        self.files.forget_other_jobs(identity)
        self._take_first_changes(handlers)
        self._ranks = Ranks.joined()
        if self._ranks:
            self._share_refusals(self._ranks)
        self.is_first = is_first_rank()
        if not self.is_first and self._ranks:
            hooks.clock.on_step = self._follow
            return
        self.searches = self.is_first and self.files.is_open and not options.only_applies
        self._plan(handlers)
        if options.mode == "run" and not (options.only_applies or self._ranks):
            self.advice = Advice(hooks, self.account, model.device)
        hooks.clock.on_step = self._lead

    def _take_first_changes(self, handlers: ScriptHandlers) -> None:
        """Keep those of the first changes that this script can have, and take up their figures."""
        changes = handlers.changes(handlers.baseline.replace(**self.files.first_changes()))
        for name, value in list(changes.items()):
            if reason := handlers.why_not(name, value):
                del changes[name]
                self._note(f"`{name}` stays as the script has it: {reason}.")
        apart = set(TUNED_SEPARATELY) | (set(HELD_APART) - self._options.pins.keys())
        self._first_held_apart = {name: value for name, value in changes.items() if name in apart}
        self._first_changes = {name: value for name, value in changes.items() if name not in apart}
        handlers.paging_s = self.files.state.paging_s
        self.apply(self._first_changes)
        if self.files.saved and self.files.saved.file.measured.baseline_samples_per_s:
            measured = self.files.saved.measured(handlers.baseline)
            settings = handlers.baseline.replace(**self.files.saved.changes)
            self.timed = _searched(handlers.changes(settings)), measured
            self.earlier_speedup = measured.speedup
            handlers.take_plain_pace(measured.baseline_samples_per_s)
            if self.timed[0] == _searched(changes):
                self.account.follow(
                    handlers.baseline.replace(**self._first_changes), measured.speedup
                )

    def _plan(self, handlers: ScriptHandlers) -> None:
        """Decide what this run tries, and at what allowance its study starts."""
        options = self._options
        state = self.files.state
        allowed = set(filter(options.allows, TUNED_SEPARATELY)) - {*options.pins, *state.tried}
        if options.is_exact:
            allowed.discard("eval_workers")  # which may change the random draws
        tries = self.searches and options.mode != "diagnose"
        inherited = only_extras(self._first_held_apart)
        extras = Extras(self.hooks, inherited, allowed if tries else set(), self.account.balance)
        if self.files.saved and inherited == only_extras(self.files.saved.changes):
            extras.inherit(self.files.saved.file.measured)
        self._extras = extras
        self._saver = ResultSaver(options, self.hooks, self.files, handlers, extras)
        self.account.saved_elsewhere_s = lambda: extras.saved_s
        if not self.searches:
            return
        self._study_due_s = _STUDY_S + self.files.least_needed_s()
        if self.files.saved and self._first_held_apart.get(kernel_trial.NAME) and state.next_run:
            self._kernel_trial = self._try_kernels(self.files.saved, handlers)

    def _share_refusals(self, ranks: Ranks) -> None:
        """Have a model's setting that fails its check on one rank go off on all of them."""
        hooks = self.hooks

        def tell(name: str, reason: str) -> None:
            if name in RECORDED:
                ranks.refuse(name, reason)

        def follow() -> None:
            for name, reason in ranks.new_refusals():
                if name not in hooks.dropped:
                    hooks.drop(name, reason)

        for name, reason in hooks.dropped.items():
            tell(name, reason)
        hooks.on_drop = tell
        hooks.models.before_step = follow

    def _follow(self) -> None:
        """After a step on any rank but the first, apply the changes that rank 0 has sent."""
        assert self._ranks
        if self._ranks.skips_step():
            return
        if (changes := self._ranks.receive()) is not None and changes != self.hooks.changes:
            self.hooks.apply(changes)
        if not self._ranks.is_following:
            self._finalize()

    def _lead(self) -> None:
        """After a step on rank 0, advance all trials, and finalize if none needs more steps."""
        clock = self.hooks.clock
        if self._ranks and self._ranks.skips_step():
            return
        if self._give_step_to_profile():
            return
        # The trial yields None until it has ended.
        if self._kernel_trial and next(self._kernel_trial, True):
            self._kernel_trial = None
        self._poll()
        if self.advice and self.advice.is_watching:
            clock.skips_until = 0.0
            return
        has_more = bool(self._kernel_trial) or self._advance_study()
        if self._options.mode == "run":
            is_watching = bool(self._extras and self._extras.watches_calls)
            has_more = has_more or is_watching or clock.steps < _SURVIVED_STEPS
        may_rest = not self._kernel_trial and clock.steps >= _SURVIVED_STEPS
        skips_until = min(self._next_poll, self._rest_until) if may_rest else 0.0
        if self._ranks:  # which must rest for the same steps, and so cannot go by the time
            rest_s = max(0.0, skips_until - perf_counter())
            quiet_steps = int(rest_s / max(clock.last_s, _SHORTEST_STEP_S))
            self._ranks.send(self.hooks.changes, quiet_steps, has_more=has_more)
        else:
            clock.skips_until = skips_until
        if not has_more:
            self._finalize()

    def _give_step_to_profile(self) -> bool:
        """Return whether a profile is being taken, and if so pass it the step.

        Nothing changes meanwhile.
        """
        if not (self.advice and self.advice.is_watching):
            return False
        self.advice.end_step()
        return True

    def _poll(self) -> None:
        """Now and then, book the steps, go on with the extras, and start the study if it is due."""
        extras = self._extras
        if extras is None or perf_counter() < self._next_poll:
            return
        clock = self.hooks.clock
        pause_s = min(max(_PAUSE_SHARE * clock.step_s, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)
        self._next_poll = perf_counter() + pause_s
        if self._has_survived:
            self._crash_guard.note_survival()
        is_frugal = self._options.mode == "run"
        spare_s = self.account.balance().spare_s if is_frugal else math.inf
        before = extras.changes
        with kept_generators():
            extras.tick(spare_s)
        if extras.changes != before:
            self.apply(self._asked)
        has_pace = clock.steps >= _SETTLED_STEPS and (clock.step_s >= _SETTLED_S or not is_frugal)
        # A pair of timings on either side of the frozen cache's filling would claim its gain.
        frozen = self.hooks.frozen
        is_filling = frozen.is_on and frozen.saved_s <= 0 and clock.step_s < _FILLING_S
        is_due = self._study_due_s < math.inf and self._study_due_s <= spare_s
        if has_pace and not is_filling and is_due and not (self.study or self._kernel_trial):
            self.study = self._start_study()
        elif self.advice and self._rest_until and not (self._kernel_trial or extras.is_timing):
            with kept_generators():
                self.advice.start_if_due(spare_s)

    def _try_kernels(self, saved: TunedFile, handlers: ScriptHandlers) -> Iterator[None]:
        """Keep `cudnn_benchmark` only if it is faster than the last run was without it."""
        name = kernel_trial.NAME
        settings = handlers.baseline.replace(**self._first_changes)
        before = saved.measured(handlers.baseline).samples_per_s
        if (yield from kernel_trial.wins(handlers, settings, before)):
            self._note(f"`{name}` is faster than the last run, so the tuned file now has it.")
        else:
            del self._first_held_apart[name]
            self.apply(self._first_changes)
        self.files.state.next_run = {}
        self.files.state.tried.append(name)

    def _advance_study(self) -> bool:
        """Go on with the study, and return whether it needs more steps."""
        study = self.study
        if study is None:
            return self._study_due_s < math.inf
        if study.runner.is_finished:
            return False
        study.runner.tick()
        if not study.runner.is_finished:
            return True
        if study.runner.error:
            raise study.runner.error
        self.apply(self._found_changes if self.outcome else {})
        return False

    @kept_generators()
    def _start_study(self) -> "ScriptStudy":
        """Import the search, and prepare it to go on from what earlier runs found."""
        with gc_paused():
            from autotune.live.study import ScriptStudy
            from autotune.tuner.running import Earlier

        handlers = self.handlers
        assert handlers
        study = ScriptStudy(self._options, handlers, self._publish)
        for name in self._options.pins.keys() & handlers.fixed.keys():
            if self._options.pins[name] != getattr(handlers.baseline, name):
                study.unpin(name, handlers.fixed[name])
        state = self.files.state
        earlier = Earlier()
        if state.identity:
            earlier = Earlier(
                self._first_changes, trials=self.files.progress.trials(), tried=state.tried
            )
        if self.files.saved:
            notes = [note for note in self.files.saved.file.notes if note.startswith("`")]
            measured = self.files.saved.measured(handlers.baseline)
            earlier = replace(earlier, changes=self._first_changes, measured=measured, notes=notes)
        study.start(earlier)
        return study

    @property
    def study_notes(self) -> list[str]:
        return self.study.context.notes if self.study else []

    @property
    def _found_changes(self) -> Changes:
        """The search's best, or else those that the run began with."""
        if self.handlers and self.outcome:
            return self.handlers.changes(self.outcome.tuned.settings)
        return self._first_changes

    @property
    def changes(self) -> Changes:
        """The best so far, whatever trial was running when the script ended."""
        return self.beyond_the_scripts(self._held_apart | self._found_changes)

    @property
    def in_force(self) -> Changes:
        """What the latest step ran with."""
        return self.beyond_the_scripts(self.hooks.changes)

    def beyond_the_scripts(self, changes: Changes) -> Changes:
        """Return the changes that were not dropped, and that the script has not made itself."""
        own = self.hooks.own_values
        return {
            name: value
            for name, value in changes.items()
            if name not in self.hooks.dropped and (name not in own or own[name] != value)
        }

    def not_reached(self) -> list[str]:
        """Say which parts of the script no setting can reach, and why."""
        if self.handlers is None:
            return reach.out_of_reach(self.hooks)
        return reach.not_reached(self.hooks, self.handlers.fixed, self.handlers.no_replay)

    @property
    def edits(self) -> list[str]:
        """The changes that a few words of plain PyTorch would make."""
        loader = self.hooks.loaders.first_trained
        return words.edits(self.changes, loader.line if loader else "", self.hooks.updates.line)

    def _publish(self, outcome: "Outcome") -> None:
        """Take the study's result so far, and write it to the tuned file."""
        assert self.handlers
        self.outcome = outcome
        changes = self._found_changes
        self.timed = _searched(changes), outcome.tuned.measured
        self.account.follow(outcome.tuned.settings, outcome.tuned.measured.speedup)
        self.handlers.take_plain_pace(outcome.tuned.measured.baseline_samples_per_s)
        notes = [*outcome.tuned.notes, *self.not_reached()]
        self.outcome = replace(
            outcome.revised(notes=notes), edits=self.edits, step_share=self.hooks.clock.step_share
        )
        self._save_progress()

    def _finalize(self) -> None:
        """Make the settings final, and save them.

        From here on, only the steps are counted, and the extras that need no more go on.
        """
        self.hooks.finalize()
        self._crash_guard.note_survival()
        self._save_progress()
        if self._extras and not self._ranks and self._options.mode == "run":
            self.hooks.clock.on_step = self._watch_late
        self.on_finish()

    def _watch_late(self) -> None:
        """After a step with final settings, serve the extras and the advice until they are done."""
        assert self._extras
        if self._give_step_to_profile():
            return
        self._poll()
        is_watching = bool(self.advice and self.advice.is_watching)
        may_watch = is_watching or bool(self.advice and self.advice.is_open)
        self.hooks.clock.skips_until = 0.0 if is_watching else self._next_poll
        if not (self._extras.is_open or self.account.is_filling or may_watch):
            self.hooks.clock.on_step = None

    def _save_progress(self) -> None:
        """Save what this run has found so far, or only the state if it has no file to write."""
        has_result = self.outcome or self.files.saved
        if not (self.searches and has_result and self._saver):
            self.files.progress.save()
            return
        search = self.study.search if self.study else None
        self._saver.save(
            self.outcome, search, self._first_held_apart, is_trying_kernels=bool(self._kernel_trial)
        )

    def turn_off(self, reason: str) -> None:
        """Say why, and let the script run as written from now on."""
        if self.hooks.is_off:
            return
        steps = self.hooks.clock.steps
        since = f" since step {steps}" if steps else ""
        self._note(f"Tuning is off{since}: {reason}.")
        self.hooks.turn_off()
        self._ranks = self._ranks or Ranks.joined()
        self.end()
        self.on_finish()

    def end(self) -> None:
        """Unwind the study, save, and release the state file.

        The script has ended, or is to run as written from now on.
        """
        if self._ranks and self.is_first and self._ranks.is_following:
            with suppress(RuntimeError):  # the store went with the process group
                self._ranks.send({}, has_more=False)
        if self.advice:
            self.advice.stop()
        if self.study:
            self.study.runner.end()
        self.files.state.trying = {}
        self._save_progress()
        self.files.progress.release()


def _searched(changes: Changes) -> Changes:
    """Return the changes that the search times, and to which its figures belong."""
    return {name: value for name, value in changes.items() if name not in HELD_APART}
