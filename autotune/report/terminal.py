"""Progress on stderr and results on stdout."""

import logging
import sys
import time
from typing import TextIO

from rich import box
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from autotune import units
from autotune.records import Diagnosis, Event
from autotune.report import text
from autotune.tuner.outcome import Outcome, Verification

_LOG = logging.getLogger("autotune")


class _Screen:
    """A console that prints everything as `Text`, so that users' words are never markup."""

    def __init__(self, stream: TextIO | None) -> None:
        # A Jupyter kernel sets FORCE_COLOR, which rich would take for a terminal.
        terminal = stream is not None and stream.isatty()
        self.console = Console(
            file=stream, quiet=stream is None, force_terminal=terminal, force_jupyter=False
        )

    def text(self, words: str, style: str = "") -> Text:
        """Return the words with escapes for whatever is unsafe, or not in the encoding."""
        encoding = self.console.encoding
        words = text.printable(words).encode(encoding, "backslashreplace").decode(encoding)
        return Text(words, style)

    def say(self, words: str = "", style: str = "") -> None:
        """Print a line unwrapped, so that code can be copied and a log can be searched."""
        self.console.print(self.text(words, style), soft_wrap=True)

    def section(self, title: str, items: list[str]) -> None:
        """Print a title and a bulleted list."""
        self.say()
        self.say(title, "bold")
        for item in items:
            self.say("- " + item.replace("\n", "\n  "))

    def table(self, heads: list[str], rows: list[list[str]]) -> None:
        """Print a table, with all columns but the first aligned right."""
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for index, head in enumerate(heads):
            table.add_column(head, justify="right" if index else "left", overflow="fold")
        for row in rows:
            table.add_row(*map(self.text, row))
        self.console.print(table)


class ProgressDisplay(logging.Handler):
    """Shows a search's progress: a live bar on a terminal, and plain lines anywhere else.

    Enter it as a context, and call it with each event.
    """

    def __init__(self, budget_s: float, quiet: bool = False) -> None:
        super().__init__()
        self._screen = _Screen(None if quiet else sys.stderr)
        self._budget_s = budget_s
        self._began = time.monotonic()
        self._stage = "Starting"
        self._trials = 0
        self._best = 0.0
        self._live: Live | None = None

    def __enter__(self) -> "ProgressDisplay":
        if not _LOG.hasHandlers():  # a program that has set up logging gets the records there
            _LOG.addHandler(self)
        console = self._screen.console
        if console.is_terminal and not console.is_dumb_terminal:
            self._live = Live(
                console=console,
                get_renderable=self._bar,
                refresh_per_second=2,  # it shares the cores with what is being timed
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start(refresh=True)
        return self

    def emit(self, record: logging.LogRecord) -> None:
        """Show a log record as a note."""
        self(Event("note", record.getMessage()))

    def __exit__(self, *_: object) -> None:
        _LOG.removeHandler(self)
        if self._live:
            self._live.stop()
            self._live = None

    def __call__(self, event: Event) -> None:
        line = event.text
        if event.kind == "stage":
            self._stage = event.text
        elif trial := event.trial:
            self._trials += 1
            speed = trial.samples_per_s
            if trial.status == "ok":
                self._best = max(self._best, speed or 0)
            result = [f"{units.number(speed)} samples/s"] if speed else []
            if trial.status != "ok":
                result.append(trial.status.replace("_", " "))
            line = f"Trial {self._trials}: {', '.join(result)} ({event.text or 'the baseline'})"
            if reason := trial.reason.strip():
                line += f": {reason.splitlines()[0]}"
        if not self._live:
            self._screen.say(f"[{_clock(time.monotonic() - self._began)}] {line}")
        elif event.kind == "note":
            self._screen.say(line)

    def _bar(self) -> Table:
        elapsed = time.monotonic() - self._began
        words = f"{_clock(elapsed)}/{_clock(self._budget_s)}"
        if self._trials:
            words += f"  {self._trials} trial{'s' if self._trials > 1 else ''}"
        if self._best:
            words += f"  best {units.number(self._best)}/s"
        line = self._screen.text(words, "cyan")
        line.append_text(self._screen.text("  " + " ".join(self._stage.split()), "default"))
        row = Table.grid(padding=(0, 1), expand=True)
        row.add_column(width=16)
        row.add_column(ratio=1, no_wrap=True, overflow="crop")
        row.add_row(ProgressBar(self._budget_s, elapsed, complete_style="cyan"), line)
        return row


def _clock(seconds: float) -> str:
    return f"{int(seconds) // 60}:{int(seconds) % 60:02}"


def show(outcome: Outcome, tuned_path: str) -> None:
    """Print the result of a search."""
    screen = _Screen(sys.stdout)
    changes = text.changes(outcome)
    if changes:
        columns = 4 if any(change.worth for change in changes) else 3
        rows = [[*row[:3], units.times(row.worth) if row.worth else ""] for row in changes]
        screen.say()
        screen.table(["Setting", "Before", "After", "Worth"][:columns], [r[:columns] for r in rows])
        if columns == 4:
            screen.say(text.WORTH_MEANS, "dim")
    screen.say()
    screen.say(text.headline(outcome), "bold green" if changes else "bold")
    for sentence in text.summary(outcome):
        screen.say(sentence)
    screen.say(f"Checks: {', '.join(map(' '.join, text.checks(outcome).items()))}.")
    if outcome.tuned.notes:
        screen.section("Notes", outcome.tuned.notes)
    if after := outcome.after:
        title = f"What limits {text.timed_part(outcome)} now: {text.bottleneck(after)}"
        screen.section(title, after.findings)
    if outcome.edits is not None:
        screen.section(f"`autotune run` applies {tuned_path}.", outcome.edits)
        return
    screen.section("Paste into your training script:", [])
    screen.say()
    screen.say(text.paste_lines(outcome, tuned_path))


def show_diagnosis(diagnosis: Diagnosis) -> None:
    """Print where the time goes, and what to do about it."""
    screen = _Screen(sys.stdout)
    split = diagnosis.split
    screen.say(f"Bottleneck: {text.bottleneck(diagnosis)}", "bold")
    screen.say()
    phases = {name: share * split.total_s for name, share in diagnosis.timeline.items()}
    rows = [
        [name, units.duration(seconds), f"{seconds / split.total_s:.0%}" if split.total_s else ""]
        for name, seconds in (phases or text.parts(split)).items()
        if seconds or phases
    ]
    each = "Per step" if phases else f"Per batch of {split.batch_size}"
    screen.table(["Part", each, "Of the whole"], rows)
    if not phases:
        screen.say(text.PARTS_OVERLAP, "dim")
    if diagnosis.memory:
        screen.say()
        screen.say(text.memory(diagnosis.memory))
    if diagnosis.findings:
        screen.section("Findings", diagnosis.findings)


def show_verification(verification: Verification, tuned_path: str) -> None:
    """Print whether a tuned file still holds, with the new figures and any problems."""
    screen = _Screen(sys.stdout)
    measured = verification.measured
    if verification.holds:
        screen.say(f"{tuned_path} still holds.", "bold green")
    else:
        screen.say(f"{tuned_path} no longer holds. Search again.", "bold red")
    if measured:
        low, high = map(units.times, measured.speedup_interval)
        screen.say(
            f"Now {units.times(measured.speedup)} the baseline's speed ({low} to {high}), at "
            f"{units.number(measured.samples_per_s)} samples/s. "
            f"The file says {units.times(verification.promised.speedup)}."
        )
    for title, items in (("Problems", verification.problems), ("Notes", verification.notes)):
        if items:
            screen.section(title, items)
