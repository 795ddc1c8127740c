"""Attaches to a script once it has imported torch, and says at the end what was done."""

import atexit
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from autotune import errors
from autotune.attach.launcher import Finder
from autotune.errors import ConfigError
from autotune.imports import uncollected, when_imported
from autotune.report import script as words
from autotune.session.options import Options

if TYPE_CHECKING:
    from autotune.session.tuning import Tuning

NEVER_TRAINED = (
    "{} never trained: it called neither `backward` nor an optimizer's `step`. "
    "Check its arguments, and that it trains in this process"
)


class Session:
    def __init__(self, options: Options, began: float | None = None) -> None:
        self.options, self._began, self._pid = options, began or time.monotonic(), os.getpid()
        self.tuning: Tuning | None = None
        self.on_attach: Callable[[Tuning], None] = lambda _: None
        self.notes: list[str] = []
        self._open = False

    def start(self) -> None:
        self._open = True
        Finder.install()
        errors.listeners.append(self.notes.append)
        when_imported("torch", self._attach)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._detach_in_child)
        atexit.register(self.finish)

    def _attach(self, _: Any) -> None:
        if self._open and self._pid == os.getpid() and self.tuning is None:
            with uncollected():
                from autotune.session.tuning import Tuning

            self.tuning = Tuning(self.options, self.notes.append)
            self.on_attach(self.tuning)

    def _detach_in_child(self) -> None:
        """A process that the script forks trains as written."""
        if self._open and self.tuning:
            self.tuning.seams.detach()
        self._open = False

    def close(self) -> None:
        self._open = False
        Finder.remove()
        if self.tuning:
            self.tuning.end()
        errors.listeners.remove(self.notes.append)

    def finish(self, restore: bool = False) -> None:
        """With `restore`, the process goes on, and gets PyTorch back as it was."""
        if not self._open:
            return
        self.close()
        text = words.block(self._summary())
        if self.tuning:
            self.tuning.seams.close() if restore else self.tuning.seams.steps.close()
        with suppress(OSError, ValueError):  # the script may have closed either
            sys.stdout.flush()
        with suppress(OSError, ValueError):
            sys.stderr.write(text)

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
        if tuning is None or tuning.answers is None:
            return [*self.notes, NEVER_TRAINED.format(self.options.name) + "."]
        if not tuning.is_first:
            return []
        seams, outcome, path = tuning.seams, tuning.outcome, self.options.tuned
        refused = seams.dropped | ({} if tuning.study else seams.loaders.problems)
        notes = [*self.notes, *(f"`{name}` is off: {why}." for name, why in refused.items())]
        found = outcome.tuned if outcome else tuning.saved.file if tuning.saved else None
        if found is None:
            kept = tuning.study and not tuning.progress.problem and path
            state = "The next run goes on from its trials." if kept else "Nothing is saved."
            ended = f"The script ended before the study did. {state}"
            return [*notes, *(tuning.study.context.notes if tuning.study else ()), ended]
        baseline, clock = tuning.answers.baseline, seams.clock
        samples = clock.steps * baseline.batch_size * tuning.answers.setup.world_size
        run = words.Run(time.monotonic() - self._began, clock.step_s, clock.own_s, samples)
        whole = not refused and (bool(outcome) or tuning.changes == tuning.saved_changes)
        lines = words.speed(tuning.changes, found.measured, run, whole)
        if outcome:
            lines += [f"As plain PyTorch: {'; '.join(tuning.edits)}."] if tuning.edits else []
            slowest = (outcome.after or outcome.before).bottleneck
            lines.append(words.advice(slowest, baseline.device != "cpu", baseline.batch_size))
            notes = [*found.notes, *notes[len(self.notes) :]] if found.notes else notes
        if tuning.wrote and path:
            lines.append(f"Wrote {path.name}, which the next run applies from its first step.")
        return [*notes, *lines, self.write_report()]
