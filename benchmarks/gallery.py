"""Runs the programs in `programs/` under `python` and `autotune run`, and prints a row for each.

    python benchmarks/gallery.py [NAME ...] [--steps N] [--set NAME=VALUE]...

Each program runs under `python`, and twice under `autotune run` with empty caches. Those times are
whole runs, start-up included. Programs so short seldom repay a compilation, so a last run pins the
model's settings, by default the compiler and channels-last, and shows what they reach.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

PROGRAMS = Path(__file__).resolve().parent / "programs"
NAMES = sorted(path.stem for path in PROGRAMS.glob("*.py"))
LAUNCHERS = {"ddp_cnn": ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")}
AUTOTUNE_RUN = ("-m", "autotune", "run")

PINS = ("compile=default", "channels_last=true")

FLOAT32_TOLERANCE = 0.01  # The programs' rates keep a change of rounding below this.
AUTOCAST_TOLERANCE = 0.05

_RESULT = re.compile(r"^RESULT (.+)$", re.MULTILINE)
_REACHED = re.compile(r"^autotune: (.+) reached ([\d.]+)% of the models' [\d,]+ call", re.MULTILINE)
_NOT_REACHED = re.compile(r"^autotune: Not reached: (.+)$", re.MULTILINE)
_IN_FORCE = re.compile(
    r"^autotune: (?:Changed|Ran with) (.+?)(?:, as you pinned)?\.$", re.MULTILINE
)


@dataclass(frozen=True)
class Reach:
    settings: str
    percent: float


@dataclass(frozen=True)
class Outcome:
    """What one run of a program printed, and how long it took."""

    status: int
    seconds: float
    stdout: str
    stderr: str

    @property
    def losses(self) -> list[float]:
        found = _RESULT.search(self.stdout)
        return json.loads(found[1]) if found else []

    @property
    def finished(self) -> bool:
        return self.status == 0 and bool(self.losses)

    @property
    def reach(self) -> Reach | None:
        found = _REACHED.search(self.stderr)
        return Reach(found[1], float(found[2])) if found else None

    @property
    def in_force(self) -> str:
        return ", ".join(_IN_FORCE.findall(self.stderr))


def own_steps(name: str) -> int:
    """Return the number of steps that a program trains for by default."""
    found = re.search(r"^STEPS = .* (\d+)$", (PROGRAMS / f"{name}.py").read_text(), re.MULTILINE)
    assert found
    return int(found[1])


def run(
    name: str,
    folder: Path,
    start: Sequence[str] = (),
    steps: int | None = None,
    own_caches: bool = False,
) -> Outcome:
    """Run a program in `folder`, with `start` between `python` and its path."""
    command = [sys.executable, *LAUNCHERS.get(name, ()), *start, str(PROGRAMS / f"{name}.py")]
    if steps:
        command.append(str(steps))
    caches = ("TORCHINDUCTOR_CACHE_DIR", "AUTOTUNE_CACHE_DIR") if own_caches else ()
    environment = os.environ | dict.fromkeys(caches, str(folder / "cache"))
    began = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return Outcome(done.returncode, time.perf_counter() - began, done.stdout, done.stderr)


def loss_difference(ours: Sequence[float], plain: Sequence[float]) -> float:
    """Return the largest relative difference, or infinity if the losses cannot be compared."""
    if len(ours) != len(plain) or not all(map(math.isfinite, [*ours, *plain])):
        return math.inf
    return max(abs(one - other) / abs(other) for one, other in zip(ours, plain))


def describe_losses(tuned: Sequence[Outcome], plain: Outcome) -> str:
    difference = max(loss_difference(outcome.losses, plain.losses) for outcome in tuned)
    uses_autocast = any("autocast" in outcome.in_force for outcome in tuned)
    tolerance = AUTOCAST_TOLERANCE if uses_autocast else FLOAT32_TOLERANCE
    verdict = "yes" if difference <= tolerance else "**no**"
    return f"{verdict}, {difference:.2%}"


def describe_reach(outcome: Outcome) -> str:
    for reason in _NOT_REACHED.findall(outcome.stderr):
        print(f"Not reached: {reason}", file=sys.stderr)
    reach = outcome.reach
    return f"{reach.settings}: {reach.percent:g} %" if reach else "**nothing**"


def measure(name: str, pins: Sequence[str], steps: int | None) -> list[str]:
    """Return a program's cells. Those after a failure are left out."""
    pinned = [*AUTOTUNE_RUN, *(f"--set={pin}" for pin in pins)]
    outcomes = []
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as other:
        runs = ((folder, ()), (folder, AUTOTUNE_RUN), (folder, AUTOTUNE_RUN), (other, pinned))
        for where, start in runs:
            outcome = run(name, Path(where), start, steps, own_caches=where == folder)
            if not outcome.finished:
                print(outcome.stderr, file=sys.stderr)
                runner = "autotune run" if start else "python"
                return [f"**no**: status {outcome.status} under `{runner}`"]
            outcomes.append(outcome)
    plain, first, second, last = outcomes
    return [
        "yes",
        describe_losses((first, second, last), plain),
        describe_reach(last),
        f"{plain.seconds:.1f} s",
        f"{plain.seconds / first.seconds:.2f}x",
        f"{plain.seconds / second.seconds:.2f}x",
        second.in_force or ("study unfinished" if "before the study" in second.stderr else "none"),
    ]


def print_row(cells: Sequence[str], columns: int) -> None:
    padded = [cell.replace("|", r"\|") for cell in cells] + [""] * (columns - len(cells))
    print(f"| {' | '.join(padded)} |", flush=True)


def print_header(header: Sequence[str]) -> None:
    print_row(header, len(header))
    print_row(["---"] * len(header), len(header))


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser for the programs' names and their number of steps."""

    def program(name: str) -> str:
        if name not in NAMES:
            raise argparse.ArgumentTypeError(f"{name} is not one of {', '.join(NAMES)}")
        return name

    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", type=program, default=NAMES, metavar="NAME")
    parser.add_argument("--steps", type=int, help="in place of each program's own number")
    return parser


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--set", action="append", default=[], dest="pins", metavar="NAME=VALUE")
    options = parser.parse_args()
    pins = options.pins or PINS
    header = [
        "Program",
        "Finishes",
        "Same losses",
        "Pinned: reached, of the calls",
        "`python`",
        "First `run`",
        "Second `run`",
        "Its settings",
    ]
    print_header(header)
    for name in options.names:
        print_row([f"`{name}`", *measure(name, pins, options.steps)], len(header))


if __name__ == "__main__":
    main()
