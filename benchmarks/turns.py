"""Times whole processes that take turns on the machine, a tenth of a second at a time.

A shared machine's speed can swing by half within seconds, so two runs in a row differ by more than
most gains. Here only one command runs at a time, with all the cores, and the others are stopped. So
all meet the same swings. A command's time is the sum of its turns. This needs Linux.
"""

import mmap
import os
import select
import signal
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

TURN_S = 0.1
GATE = "at-the-gate"  # a command that makes this file in its folder waits for the others to do so
OWN_CLOCK = Path(__file__).resolve().parent / "own_clock"


@dataclass(frozen=True)
class Command:
    """What to run. With `own_clock`, its clocks stand still between its turns."""

    words: Sequence[str]
    folder: Path
    environment: Mapping[str, str]
    own_clock: bool = False


@dataclass(frozen=True)
class Finished:
    """What a command printed, and how long its turns took."""

    status: int
    seconds: float
    stdout: str
    stderr: str


def read_counters() -> list[float]:
    """Return the time and the cores' times, in the order that `own_clock` expects."""
    cores = psutil.cpu_times(percpu=True)
    return [time.perf_counter(), *(value for core in cores for value in core)]


class Contender:
    """A command's process and its descendants, which run only inside `take_turn`."""

    def __init__(self, command: Command, stack: ExitStack) -> None:
        self._command = command
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._stopped_at = read_counters()
        (self._folder / "missed").write_bytes(bytes(8 * len(self._stopped_at)))
        with (self._folder / "missed").open("r+b") as file:
            self._missed = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
        self._process: psutil.Popen | None = None
        self._tree: list[psutil.Process] = []
        self._seconds = 0.0
        stack.callback(self._signal, signal.SIGKILL)

    def _start(self) -> psutil.Popen:
        command = self._command
        environment = dict(command.environment)
        if command.own_clock:
            paths = filter(None, [str(OWN_CLOCK), environment.get("PYTHONPATH")])
            environment["PYTHONPATH"] = os.pathsep.join(paths)
            environment["TURNS_MISSED"] = str(self._folder / "missed")
        with (self._folder / "out").open("w") as out, (self._folder / "err").open("w") as err:
            return psutil.Popen(
                command.words, cwd=command.folder, env=environment, stdout=out, stderr=err
            )

    def _signal(self, number: int) -> None:
        for process in self._tree:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    @property
    def is_at_the_gate(self) -> bool:
        return (self._command.folder / GATE).exists()

    def take_turn(self) -> Finished | None:
        """Run for one turn, and return the result if the command has ended."""
        now = read_counters()
        for index, (value, before) in enumerate(zip(now, self._stopped_at)):
            self._missed[index] += value - before
        self._signal(signal.SIGCONT)
        if self._process is None:
            self._process = self._start()
            self._tree = [self._process]
        handle = os.pidfd_open(self._process.pid)
        has_ended = select.select([handle], [], [], TURN_S)[0]
        os.close(handle)
        self._signal(signal.SIGSTOP)
        self._stopped_at = read_counters()
        self._seconds += self._stopped_at[0] - now[0]
        if has_ended:
            printed = ((self._folder / name).read_text() for name in ("out", "err"))
            return Finished(int(self._process.wait()), self._seconds, *printed)
        self._tree = [self._process, *self._process.children(recursive=True)]
        self._signal(signal.SIGSTOP)  # for the children that began in this turn
        return None


def run_in_turns(commands: Mapping[str, Command]) -> dict[str, Finished]:
    """Run all the commands to their end, and return the result of each."""
    finished: dict[str, Finished] = {}
    with ExitStack() as stack:
        contenders = {name: Contender(command, stack) for name, command in commands.items()}
        while running := [name for name in contenders if name not in finished]:
            behind = [name for name in running if not contenders[name].is_at_the_gate]
            for name in behind or running:
                if result := contenders[name].take_turn():
                    finished[name] = result
    return {name: finished[name] for name in commands}
