"""Attaches to a script once it has imported torch, and says at the end what was done."""

import atexit
import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from autotune import errors
from autotune.attach.launcher import Finder
from autotune.attach.patches import Patches
from autotune.errors import NOT_REACHED, ConfigError
from autotune.imports import uncollected, when_imported
from autotune.report import script as words
from autotune.runtime import guest, source
from autotune.runtime.guest import Guard, guard
from autotune.session.options import Options
from autotune.settings import RECORDED, Settings

if TYPE_CHECKING:
    from autotune.session.tuning import Tuning

NEVER_TRAINED = (
    "{} never trained: it called neither `backward` nor an optimizer's `step`. "
    "Check its arguments, and that it trains in this process"
)


def _describe(fault: Exception) -> str:
    frames = traceback.extract_tb(fault.__traceback__)
    ours = [frame for frame in frames if frame.filename.startswith(source.PACKAGE)] or frames
    place = f"{os.path.basename(ours[-1].filename)}:{ours[-1].lineno}"
    text = " ".join(f"{type(fault).__name__}: {fault}".split())
    return (
        f"autotune failed at {place} ({text:.200}). The script runs as written. Please report this"
    )


def _coverage(tuning: "Tuning", changes: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the changes that took effect, and lines on what they reached and what they did not."""
    from autotune.probes.script import reach

    seams = tuning.seams
    coverage = seams.models.coverage_of(Settings(**changes))
    idle = reach.idle_settings(seams, changes, coverage) if coverage.calls else {}
    changes = {name: value for name, value in changes.items() if name not in idle}
    names = [name for name in Settings(**changes).changes_from(Settings()) if name in RECORDED]
    lines = [f"{NOT_REACHED}the model, by `{name}`: {reason}." for name, reason in idle.items()]
    others = [line for line in tuning.not_reached() if not any(map(line.count, idle.values()))]
    if names and coverage.calls:
        lines += [reach.coverage_line(names, coverage), *reach.missed_calls(coverage)]
    return changes, [*lines, *others]


class Session:
    def __init__(self, options: Options, began: float | None = None) -> None:
        self.options, self._began, self._pid = options, began or time.monotonic(), os.getpid()
        self.tuning: Tuning | None = None
        self.on_attach: Callable[[Tuning], None] = lambda _: None
        self.notes: list[str] = []
        self._has_failed = False
        self.patches = Patches()  # of the standard library
        self._open = False

    def start(self) -> None:
        self._open = True
        Guard.on_fault = self._on_fault
        guest.watch_handlers(self.patches.replace)
        Finder.install()
        errors.listeners.append(self.notes.append)
        when_imported("torch", self._attach)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._detach_in_child)
        atexit.register(self.finish)

    def _attach(self, _: Any) -> None:
        if not self._open or self._has_failed or self._pid != os.getpid() or self.tuning:
            return
        with guard:
            with uncollected():
                from autotune.session.tuning import Tuning

            self.tuning = Tuning(self.options, self.notes.append)
            self.on_attach(self.tuning)
            self.tuning.begin()

    def _on_fault(self, fault: Exception) -> None:
        if self._has_failed or self._pid != os.getpid():
            return
        self._has_failed = True
        if self.tuning is None:
            self.notes.append(f"Tuning is off: {_describe(fault)}.")
            return
        with guard:  # which ignores a second fault
            self.tuning.turn_off(_describe(fault))

    @property
    def gave_up(self) -> bool:
        """Whether tuning is off, for a reason that the notes give."""
        return self._has_failed or bool(self.tuning and self.tuning.seams.is_off)

    def _detach_in_child(self) -> None:
        """A process that the script forks trains as written."""
        if self._open and self.tuning:
            self.tuning.seams.detach()
        self._open = False

    def close(self) -> None:
        self._open = False
        Finder.remove()
        if self.tuning:
            with guard:
                self.tuning.end()
        errors.listeners.remove(self.notes.append)

    def finish(self, restore: bool = False) -> None:
        """With `restore`, the process goes on, and gets PyTorch back as it was."""
        if not self._open:
            return
        self.close()
        lines = self.notes
        with guard:
            lines = self._summary()
        if self.tuning:
            with guard:
                self.tuning.seams.close() if restore else self.tuning.seams.steps.close()
        Guard.on_fault = None
        self.patches.undo()
        guest.unwatch_handlers()
        with suppress(OSError, ValueError):  # the script may have closed either
            sys.stdout.flush()
        with suppress(OSError, ValueError):
            sys.stderr.write(words.block(lines))

    def write_report(self) -> str:
        path, outcome = self.options.report, self.tuning and self.tuning.outcome
        if path and outcome:
            from autotune.session.study import write_report

            try:
                write_report(outcome, path, str(self.options.tuned and self.options.tuned.name))
            except ConfigError as error:
                return str(error)
            return f"Wrote {path.name}."
        return "There is no report, since no study ended in this run." if path else ""

    def _summary(self) -> list[str]:
        tuning = self.tuning
        if self.gave_up:
            return self.notes
        if tuning is None or tuning.answers is None:
            pins = self.options.pins
            covered = _coverage(tuning, pins)[1] if tuning and tuning.seams.models.calls else []
            return [*self.notes, NEVER_TRAINED.format(self.options.name) + ".", *covered]
        if not tuning.is_first:
            return []
        seams, outcome, path = tuning.seams, tuning.outcome, self.options.tuned
        refused = seams.dropped | ({} if tuning.study else seams.loaders.problems)
        notes = [*self.notes, *(f"`{name}` is off: {why}." for name, why in refused.items())]
        found = outcome.tuned if outcome else tuning.saved.file if tuning.saved else None
        if found is None:
            kept = tuning.study and not tuning.progress.problem and path
            state = "The next run goes on from its trials." if kept else "Nothing is saved."
            notes += tuning.study.context.notes if tuning.study else []
            pins, covered = _coverage(tuning, tuning.pinned_changes(but=refused))
            ended = f"The script ended before the study did. {state}"
            return [*notes, words.pinned(pins), *covered, ended]
        baseline, clock = tuning.answers.baseline, seams.clock
        samples = clock.steps * baseline.batch_size * tuning.answers.setup.world_size
        run = words.Run(time.monotonic() - self._began, clock.step_s, clock.own_s, samples)
        whole = not refused and (bool(outcome) or tuning.changes == tuning.saved_changes)
        changes, covered = _coverage(tuning, tuning.changes)
        lines = words.speed(changes, found.measured, run, whole and changes == tuning.changes)
        lines += [*covered, *(note for note in found.notes if note.startswith(NOT_REACHED))]
        if outcome:
            lines += [f"As plain PyTorch: {'; '.join(tuning.edits)}."] if tuning.edits else []
            slowest = (outcome.after or outcome.before).bottleneck
            lines.append(words.advice(slowest, baseline.device != "cpu", baseline.batch_size))
            others = [note for note in found.notes if not note.startswith(NOT_REACHED)]
            notes = [*others, *notes[len(self.notes) :]] if others else notes
        if tuning.wrote and path:
            lines.append(f"Wrote {path.name}, which the next run applies from its first step.")
        return [*notes, *lines, self.write_report()]
