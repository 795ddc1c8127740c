"""Attaches to a script once it has imported torch, and says at the end what was done."""

import atexit
import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from autotune import errors
from autotune.errors import ConfigError
from autotune.imports import gc_paused, when_imported
from autotune.live.launcher import Finder
from autotune.live.options import Options
from autotune.live.shutdown import Shutdown, inspect_shutdown
from autotune.patches import Patches
from autotune.report import closing_lines as words
from autotune.runtime import guest, source
from autotune.runtime.guest import Guard, guard

if TYPE_CHECKING:
    from autotune.live.controller import Controller


def _describe(fault: Exception) -> str:
    """Say where in autotune a fault arose and what it was, for the user to report."""
    frames = traceback.extract_tb(fault.__traceback__)
    ours = [frame for frame in frames if frame.filename.startswith(source.PACKAGE)] or frames
    place = f"{os.path.basename(ours[-1].filename)}:{ours[-1].lineno}"
    text = " ".join(f"{type(fault).__name__}: {fault}".split())
    return (
        f"autotune failed at {place} ({text:.200}). The script runs as written. Please report this"
    )


class Session:
    """Ties autotune to one process, from before torch is imported until the closing lines.

    `controller` is None until the script imports torch. `on_attach` is given it before it begins.
    With `owns_process`, the script was started by autotune, which may then shorten its exit.
    """

    def __init__(
        self, options: Options, began: float | None = None, *, owns_process: bool = False
    ) -> None:
        self._owns_process = owns_process
        self.options = options
        self._began = began or time.monotonic()
        self._pid = os.getpid()
        self.controller: Controller | None = None
        self.on_attach: Callable[[Controller], None] = lambda _: None
        self.notes: list[str] = []
        self._has_failed = False
        self.patches = Patches()  # of the standard library
        self._is_open = False
        self._starting_s = 0.0
        self._earlier_error = getattr(sys, "last_value", None)

    def start(self) -> None:
        """Install the import hook and the handlers, and attach as soon as torch is imported."""
        self._starting_s = time.monotonic() - self._began
        self._is_open = True
        Guard.on_fault = self._on_fault
        guest.watch_handlers(self.patches.replace)
        Finder.install()
        errors.listeners.append(self.notes.append)
        when_imported("torch", self._attach)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._detach_in_child)
        atexit.register(self.finish)

    def _attach(self, _: object) -> None:
        """Create the controller and begin, now that torch is imported."""
        if not self._is_open or self._has_failed or self._pid != os.getpid() or self.controller:
            return
        with guard:
            began = time.monotonic()
            with gc_paused():
                from autotune.live.controller import Controller

            starting_s = self._starting_s + time.monotonic() - began
            self.controller = Controller(self.options, self.notes.append, self._began, starting_s)
            self.on_attach(self.controller)
            self.controller.begin()

    def _on_fault(self, fault: Exception) -> None:
        """Turn tuning off at the first failure of our own code."""
        if self._has_failed or self._pid != os.getpid():
            return
        self._has_failed = True
        if self.controller is None:
            self.notes.append(f"Tuning is off: {_describe(fault)}.")
            return
        with guard:  # which ignores a second fault
            self.controller.turn_off(_describe(fault))

    @property
    def gave_up(self) -> bool:
        """Whether tuning is off, for a reason that the notes give."""
        return self._has_failed or bool(self.controller and self.controller.hooks.is_off)

    def _detach_in_child(self) -> None:
        """Let a process that the script forks train as written."""
        if self._is_open and self.controller:
            self.controller.hooks.detach()
        self._is_open = False

    def close(self) -> None:
        """End the tuning and save its results, without printing anything."""
        self._is_open = False
        Finder.remove()
        if self.controller:
            with guard:
                self.controller.end()
        errors.listeners.remove(self.notes.append)

    def finish(self, *, restore: bool = False) -> None:
        """Close the session, undo its patches, and print the closing lines.

        With `restore`, the process goes on, and gets PyTorch back as it was.
        """
        if not self._is_open:
            return
        self.close()
        lines = self.notes
        shutdown = Shutdown()
        with guard:
            if self._owns_process and self.controller and not (restore or self.gave_up):
                shutdown = inspect_shutdown()
                self.controller.account.shutdown = shutdown
            lines = self._summary()
        if self.controller:
            with guard:
                if restore:
                    self.controller.hooks.close()
                else:
                    self.controller.hooks.steps.close()
        Guard.on_fault = None
        self.patches.undo()
        guest.unwatch_handlers()
        with suppress(OSError, ValueError):  # the script may have closed either
            sys.stdout.flush()
        with suppress(OSError, ValueError):
            sys.stderr.write(words.block(lines))
        shutdown.begin()

    def write_report(self) -> str:
        """Write the HTML report if one was asked for, and return a line that says how that went."""
        path = self.options.report
        outcome = self.controller and self.controller.outcome
        if path and outcome:
            from autotune.live.study import write_report

            try:
                write_report(outcome, path, str(self.options.tuned and self.options.tuned.name))
            except ConfigError as error:
                return str(error)
            return f"Wrote {path.name}."
        return "There is no report, since no study ended in this run." if path else ""

    def _summary(self) -> list[str]:
        """Return the closing lines, after writing the report if there is to be one."""
        if self.gave_up:
            return self.notes
        error = getattr(sys, "last_value", None)  # which Python sets when it prints a traceback
        has_failed = error is not self._earlier_error and isinstance(error, Exception)
        if self.controller is None:
            return [*self.notes, words.never_trained(self.options.name, has_failed=has_failed)]
        from autotune.live import closing

        lines = closing.lines(self.controller, self.options, self.notes, has_failed=has_failed)
        if self.controller.is_first and not has_failed:
            return [*lines, self.write_report()]
        return lines
