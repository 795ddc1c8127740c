"""Times the programs in `programs/` under `python`, as an expert edits them, and under autotune.

    python benchmarks/gallery.py [NAME ...] [--rounds N] [--results FILE] [--length SHARE]
    python benchmarks/gallery.py [NAME ...] --exact
    python benchmarks/gallery.py [NAME ...] --reach [--set NAME=VALUE]...

A round is four whole processes for each program, start-up and exit included: `python`, the expert's
edit, a first `autotune run` with no tuned file and empty caches, and a second, which follows the
first run of the round before. They take turns on the machine, as `turns.py` describes. A speed is
the ratio to `python` in the same round, and a cell is the median over the rounds, with its range.

The expert's edits are in `edits/`. Where a program has several candidates, a short run of each
picks one before its first round. Each round is added to the results file as it ends. The same
command resumes from that file, and `--rounds 0` only prints its table.

`--exact` checks that two plain runs and two of `autotune run --exact` end with the same weights.
`--reach` pins the model's settings, by default the compiler and channels-last, and shows the share
of the model's calls that they reach. Either exits with status 1 if a program fails its check.
"""

import argparse
import importlib
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import turns

PROGRAMS = Path(__file__).resolve().parent / "programs"
EXPERT = PROGRAMS.parent / "expert.py"
NAMES = sorted(path.stem for path in PROGRAMS.glob("[!_]*.py"))
LAUNCHERS = {"ddp_cnn": ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")}
AUTOTUNE_RUN = ("-m", "autotune", "run")

PICKING_SHARE = 0.15  # of a program's own steps, for the short run of each candidate
FEWEST_STEPS = 16
PINS = ("compile=default", "channels_last=true")

FLOAT32_TOLERANCE = 0.01  # The programs' rates keep a change of rounding below this.
AUTOCAST_TOLERANCE = 0.05

_RESULT = re.compile(r"^RESULT (.+)$", re.MULTILINE)
_WEIGHTS = re.compile(r"^WEIGHTS (\w+)$", re.MULTILINE)
_MAIN = re.compile(r"MAIN ([\d.]+)")
_REACHED = re.compile(r"^autotune: (.+) reached ([\d.]+)% of the models' [\d,]+ call", re.MULTILINE)
_NOT_REACHED = re.compile(r"^autotune: Not reached: (.+)$", re.MULTILINE)
_IN_FORCE = re.compile(r"In force: (.+?)\.?$", re.MULTILINE)
_GAIN = re.compile(r"Whole run: about ([\d.]+)x")


@dataclass(frozen=True)
class Reach:
    settings: str
    percent: float


@dataclass(frozen=True)
class Outcome(turns.Finished):
    """What one run of a program printed, and how long it took."""

    @property
    def losses(self) -> list[float]:
        found = _RESULT.search(self.stdout)
        return json.loads(found[1]) if found else []

    @property
    def weights(self) -> str | None:
        found = _WEIGHTS.search(self.stdout)
        return found[1] if found and self.finished else None

    @property
    def finished(self) -> bool:
        return self.status == 0 and bool(self.losses)

    @property
    def main_seconds(self) -> float:
        """Return the time of an edited program without its imports, or infinity if it failed."""
        found = _MAIN.search(self.stderr)
        return float(found[1]) if found and self.finished else math.inf

    @property
    def reach(self) -> Reach | None:
        found = _REACHED.search(self.stderr)
        return Reach(found[1], float(found[2])) if found else None

    @property
    def in_force(self) -> str:
        found = _IN_FORCE.search(self.stderr)
        return found[1] if found else ""

    @property
    def printed_gain(self) -> float | None:
        found = _GAIN.search(self.stderr)
        return float(found[1]) if found else None


@dataclass(frozen=True)
class Round:
    """One run of a program by each contender."""

    name: str
    steps: int
    edits: str
    outcomes: dict[str, Outcome]

    @property
    def finished(self) -> bool:
        return all(outcome.finished for outcome in self.outcomes.values())

    def speed(self, contender: str, over: str = "python") -> float:
        return self.outcomes[over].seconds / self.outcomes[contender].seconds


def own_steps(name: str, share: float = 1.0) -> int:
    """Return a share of the number of steps that a program trains for by default."""
    found = re.search(r"^STEPS = .* (\d+)$", (PROGRAMS / f"{name}.py").read_text(), re.MULTILINE)
    assert found
    return max(FEWEST_STEPS, round(share * int(found[1])))


def command(
    name: str,
    folder: Path,
    start: Sequence[str] = (),
    steps: int | None = None,
    own_caches: bool = False,
) -> turns.Command:
    """Copy a program to `folder`, and return its command with `start` after `python`.

    The tuned file goes beside the copy, and autotune's state goes in the folder too. So does the
    compiler's cache, with `own_caches`.
    """
    program = folder / f"{name}.py"
    if not program.exists():
        folder.mkdir(parents=True, exist_ok=True)
        for file in (program.name, "_digest.py"):
            shutil.copy(PROGRAMS / file, folder)
    words = [sys.executable, *LAUNCHERS.get(name, ()), *start, str(program)]
    if steps:
        words.append(str(steps))
    environment = os.environ | {"AUTOTUNE_CACHE_DIR": str(folder / "cache")}
    if own_caches:
        environment["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    return turns.Command(words, folder, environment, own_clock=bool(start))


def run(
    name: str,
    folder: Path,
    start: Sequence[str] = (),
    steps: int | None = None,
    own_caches: bool = False,
) -> Outcome:
    """Run a program alone. The arguments are those of `command`."""
    what = command(name, folder, start, steps, own_caches)
    began = time.perf_counter()
    done = subprocess.run(
        what.words, cwd=folder, env=what.environment, capture_output=True, text=True
    )
    return Outcome(done.returncode, time.perf_counter() - began, done.stdout, done.stderr)


def race(commands: dict[str, turns.Command]) -> dict[str, Outcome]:
    """Run commands in turns, and show the errors of failures."""
    outcomes = {key: Outcome(**vars(each)) for key, each in turns.run_in_turns(commands).items()}
    show_failures(outcomes.values())
    return outcomes


def show_failures(outcomes: Iterable[Outcome]) -> None:
    for outcome in outcomes:
        if not outcome.finished:
            print(f"Failed with status {outcome.status}:", outcome.stderr, file=sys.stderr)


def run_in_order(name: str, steps: int, starts: Sequence[Sequence[str]]) -> list[Outcome]:
    """Run a program once with each start, in one new folder, and show the errors of failures."""
    with tempfile.TemporaryDirectory() as folder:
        outcomes = [run(name, Path(folder), start, steps, own_caches=True) for start in starts]
    show_failures(outcomes)
    return outcomes


def pick_edits(name: str, folder: Path) -> str:
    """Return the fastest of the expert's candidates for a program."""
    candidates: Sequence[str] = importlib.import_module(f"edits.{name}").CANDIDATES
    if len(candidates) == 1:
        return candidates[0]
    steps = own_steps(name, PICKING_SHARE)
    outcomes = race(
        {each: command(name, folder, (str(EXPERT), each), steps) for each in candidates}
    )
    seconds = {edits: outcome.main_seconds for edits, outcome in outcomes.items()}
    print(f"{name}, seconds of each candidate: {seconds}", file=sys.stderr)
    return min(seconds, key=seconds.__getitem__)


def run_round(name: str, steps: int, earlier: Sequence[Round], folders: Path) -> Round:
    """Time the four contenders. A first run leaves its folder for the next round's second."""
    plain = folders / "plain"
    used = folders / f"{steps}-steps-{len(earlier)}"
    fresh = folders / f"{steps}-steps-{len(earlier) + 1}"
    edits = earlier[0].edits if earlier else pick_edits(name, plain)
    # A round that was cut off has left a run too many in both.
    if fresh.exists() or not used.exists():
        shutil.rmtree(fresh, ignore_errors=True)
        shutil.rmtree(used, ignore_errors=True)
        run(name, used, AUTOTUNE_RUN, steps, own_caches=True)
    outcomes = race(
        {
            "python": command(name, plain, (), steps),
            "expert": command(name, plain, (str(EXPERT), edits), steps),
            "first": command(name, fresh, AUTOTUNE_RUN, steps, own_caches=True),
            "second": command(name, used, AUTOTUNE_RUN, steps, own_caches=True),
        }
    )
    return Round(name, steps, edits, outcomes)


def read_rounds(results: Path) -> list[Round]:
    """Return the rounds in a results file, without any line that was cut off."""
    rounds = []
    for line in results.read_text().splitlines() if results.exists() else []:
        try:
            fields = json.loads(line)
        except json.JSONDecodeError:
            continue
        outcomes = {key: Outcome(**each) for key, each in fields.pop("outcomes").items()}
        rounds.append(Round(**fields, outcomes=outcomes))
    return rounds


def collect_rounds(steps: dict[str, int], count: int, results: Path) -> dict[str, list[Round]]:
    """Run the rounds that the results file lacks, and return each program's finished rounds.

    Every program has its first round before any has its second, so a run that is cut off still
    fills the table. A round that failed stays in the file, and is run again on resuming.
    """
    saved = [each for each in read_rounds(results) if each.finished]
    rounds = {
        name: [each for each in saved if each.name == name and each.steps == steps[name]]
        for name in steps
    }
    for index in range(count):
        for name, earlier in rounds.items():
            if len(earlier) != index:
                continue
            latest = run_round(name, steps[name], earlier, results.with_suffix(".runs") / name)
            with results.open("a") as file:
                file.write("\n" + json.dumps(asdict(latest)))
            times = (f"{key} {each.seconds:.1f} s" for key, each in latest.outcomes.items())
            print(f"{name}, round {index + 1}: {', '.join(times)}", file=sys.stderr)
            if latest.finished:
                earlier.append(latest)
    return rounds


def loss_difference(ours: Sequence[float], plain: Sequence[float]) -> float:
    """Return the largest relative difference, or infinity if the losses cannot be compared."""
    if len(ours) != len(plain) or not all(map(math.isfinite, [*ours, *plain])):
        return math.inf
    return max(abs(one - other) / abs(other) for one, other in zip(ours, plain))


def keeps_losses(outcome: Outcome, plain: Outcome) -> bool:
    tolerance = AUTOCAST_TOLERANCE if "autocast" in outcome.in_force else FLOAT32_TOLERANCE
    return outcome.finished and loss_difference(outcome.losses, plain.losses) <= tolerance


def describe_losses(rounds: Sequence[Round], *contenders: str) -> str:
    pairs = [(each.outcomes[key], each.outcomes["python"]) for each in rounds for key in contenders]
    difference = max(loss_difference(ours.losses, plain.losses) for ours, plain in pairs)
    return f"{say(all(keeps_losses(*pair) for pair in pairs))}, {difference:.2%}"


def say(holds: bool) -> str:
    return "yes" if holds else "**no**"


def describe_spread(values: Sequence[float], unit: str = "x", digits: int = 2) -> str:
    """Return the median, and the range if there are several values."""
    text = f"{median(values):.{digits}f}{unit}"
    if len(values) == 1:
        return text
    return f"{text} ({min(values):.{digits}f}\N{EN DASH}{max(values):.{digits}f})"


def describe_printed_gain(rounds: Sequence[Round], contender: str) -> str:
    """Return the median gain that autotune printed, and how far that is from the measured one."""
    printed = [gain for each in rounds if (gain := each.outcomes[contender].printed_gain)]
    if not printed:
        return "none"
    measured = median(each.speed(contender) for each in rounds)
    return f"{median(printed):.2f}x ({median(printed) / measured - 1:+.0%})"


def print_speeds(rounds: dict[str, list[Round]]) -> None:
    ratios = {
        "Expert": ("expert", "python"),
        "First `run`": ("first", "python"),
        "Second `run`": ("second", "python"),
        "Second over expert": ("second", "expert"),
    }
    header = ["Program", "Rounds", "`python`", *ratios, "Printed, first", "Printed, second"]
    print_header(header)
    medians = []
    for name, own in rounds.items():
        if not own:
            print_row([f"`{name}`", "**none finished**"], len(header))
            continue
        speeds = [[each.speed(*pair) for each in own] for pair in ratios.values()]
        medians.append(list(map(median, speeds)))
        plain = describe_spread([each.outcomes["python"].seconds for each in own], " s", 1)
        printed = [describe_printed_gain(own, contender) for contender in ("first", "second")]
        cells = [str(len(own)), plain, *map(describe_spread, speeds), *printed]
        print_row([f"`{name}`", *cells], len(header))
    for label, summarize in (("Geometric mean", geometric_mean), ("Worst", min)):
        cells = [f"{summarize(column):.2f}x" for column in zip(*medians)]
        print_row([label, "", "", *cells], len(header))


def print_settings(rounds: dict[str, list[Round]]) -> None:
    header = ["Program", "Steps", "Expert's edits", "Same losses", "In force", "Same losses"]
    print_header(header)
    for name, own in rounds.items():
        if not own:
            continue
        in_force = dict.fromkeys(each.outcomes["second"].in_force or "none" for each in own)
        cells = [
            str(own[0].steps),
            own[0].edits.replace(",", ", "),
            describe_losses(own, "expert"),
            "; or ".join(in_force),
            describe_losses(own, "first", "second"),
        ]
        print_row([f"`{name}`", *cells], len(header))


def check_exact(name: str, steps: int) -> tuple[bool, list[str]]:
    """Return whether every run ends with the first plain run's weights, and the row's cells."""
    exact = (*AUTOTUNE_RUN, "--exact")
    plain, *others = run_in_order(name, steps, [(), (), exact, exact])
    same = [plain.weights is not None and each.weights == plain.weights for each in others]
    cells = [say(agrees) if each.finished else "**fails**" for agrees, each in zip(same, others)]
    return all(same), [plain.weights or "**fails**", *cells, others[-1].in_force or "none"]


def check_reach(pins: Sequence[str], name: str, steps: int) -> tuple[bool, list[str]]:
    """Return whether a run with pinned settings keeps the losses, and the row's cells."""
    pinned = (*AUTOTUNE_RUN, *(f"--set={pin}" for pin in pins))
    plain, tuned = run_in_order(name, steps, [(), pinned])
    same = keeps_losses(tuned, plain)
    return same, [say(same), describe_reach(tuned)]


def describe_reach(outcome: Outcome) -> str:
    for reason in _NOT_REACHED.findall(outcome.stderr):
        print(f"Not reached: {reason}", file=sys.stderr)
    reach = outcome.reach
    return f"{reach.settings}: {reach.percent:g} %" if reach else "**nothing**"


def print_checks(
    check: Callable[[str, int], tuple[bool, list[str]]], columns: list[str], steps: dict[str, int]
) -> bool:
    """Print a row for each program as its check ends, and return whether all passed."""
    header = ["Program", *columns]
    print_header(header)
    verdicts = []
    for name in steps:
        passed, cells = check(name, steps[name])
        verdicts.append(passed)
        print_row([f"`{name}`", *cells], len(header))
    return all(verdicts)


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


def main() -> bool:
    """Return whether every program finished, and passed the check that was asked for."""
    parser = make_parser(__doc__)
    parser.add_argument("--length", type=float, default=1.0, help="a share of each one's steps")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--results", type=Path, help="the file to add to; by default a new one")
    checks = parser.add_mutually_exclusive_group()
    checks.add_argument("--exact", action="store_true")
    checks.add_argument("--reach", action="store_true")
    parser.add_argument("--set", action="append", default=[], dest="pins", metavar="NAME=VALUE")
    options = parser.parse_args()
    if options.pins and not options.reach:
        parser.error("--set needs --reach")
    steps = {name: options.steps or own_steps(name, options.length) for name in options.names}
    if options.exact:
        columns = ["Weights", "`python` again", "First `run`", "Second `run`", "In force"]
        return print_checks(check_exact, columns, steps)
    if options.reach:
        columns = ["Same losses", "Reached, of the calls"]
        return print_checks(partial(check_reach, options.pins or PINS), columns, steps)
    results = options.results or Path(tempfile.mkdtemp()) / "gallery.jsonl"
    print(f"To resume, add --results {results}", file=sys.stderr)
    rounds = collect_rounds(steps, options.rounds, results)
    print_speeds(rounds)
    print()
    print_settings(rounds)
    return all(len(own) >= options.rounds for own in rounds.values())


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
