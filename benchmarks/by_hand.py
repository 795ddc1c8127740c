"""Compares `autotune search` with compiling, bf16 and channels-last by hand, in steady state.

    python benchmarks/by_hand.py [NAME ...] [--steps N]

Each program in `programs/` runs as written, and with each edit applied to its outermost trained
modules. They wait for each other half-way, and the second halves are timed in turns, as `turns.py`
describes. Where an edit gains 10 % or more, the program is searched, and its tuned file is timed in
the same way beside the best edit, three times. The last column is that speed as a share of the
edit's, and the target is 95 %.
"""

import atexit
import json
import os
import runpy
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from types import MethodType
from typing import Any

import gallery
import turns
from expert import MODEL_EDITS, edit_models
from torch.optim import Optimizer

WORTHWHILE_GAIN = 1.1
SHORTENING = 2  # of a program's own number of steps
PAIRS = 3
SEARCH_LENGTHS = 30  # times a program's steps, so that it outlasts its search, which then stops it
INSIDE = "--inside"
RECORD = "steps.json"


def record_steps(steps: int) -> list[float]:
    """Return a list that gains the time of each step of the first optimizer to be made.

    A step hook would turn autotune's fused update off, so this wraps `step` as a scheduler does.
    """
    times: list[float] = []
    plain_init = Optimizer.__init__

    def step(optimizer: Optimizer, *arguments: Any, **named: Any) -> Any:
        result = type(optimizer).step(optimizer, *arguments, **named)
        times.append(time.perf_counter())
        if len(times) == steps // 2:
            Path(turns.GATE).touch()
        return result

    def init(optimizer: Optimizer, *arguments: Any, **named: Any) -> None:
        Optimizer.__init__ = plain_init
        plain_init(optimizer, *arguments, **named)
        optimizer.step = MethodType(step, optimizer)

    Optimizer.__init__ = init
    return times


def run_inside(words: list[str]) -> None:
    """Do what `python WORDS` does, with the edit that BY_HAND names, and record the steps."""
    times = record_steps(int(words[-1]))
    edit = os.environ.get("BY_HAND")
    applied = edit_models(MODEL_EDITS[edit]) if edit else {}

    def write_record() -> None:
        applies = not edit or any(applied.values())
        Path(RECORD).write_text(json.dumps(times if applies else []))

    if os.environ.get("RANK", "0") == "0":
        atexit.register(write_record)
    if words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__")
    else:
        sys.argv = words
        sys.path.insert(0, str(Path(words[0]).parent))
        runpy.run_path(words[0], run_name="__main__")


def steady_step_s(times: Sequence[float]) -> float:
    """Return the mean time of a step in the run's second half."""
    later = times[len(times) // 2 :]
    return (later[-1] - later[0]) / (len(later) - 1)


def time_steps(
    name: str, folder: Path, steps: int, starts: Mapping[str, Sequence[str]]
) -> dict[str, float | str]:
    """Return the seconds of a step for each contender, or the reason why there is no such figure.

    A contender has the edit that it is named after, if any, and its own words before the program.
    """
    commands = {}
    for key, start in starts.items():
        words = [str(Path(__file__).resolve()), INSIDE, *start]
        command = gallery.command(name, folder / key, words, steps)
        (command.folder / turns.GATE).unlink(missing_ok=True)
        edit = key if key in MODEL_EDITS else ""
        commands[key] = replace(command, environment={**command.environment, "BY_HAND": edit})
    results: dict[str, float | str] = {}
    for key, outcome in gallery.race(commands).items():
        if not outcome.finished:
            results[key] = "fails"
        elif times := json.loads((folder / key / RECORD).read_text()):
            results[key] = steady_step_s(times)
        else:
            results[key] = "does not apply"
    return results


def search(name: str, folder: Path, steps: int) -> list[str] | None:
    """Return the words that run a program with its search's result, if the search gave one."""
    tuned = folder / f"{name}.tuned.yaml"
    words = ["-m", "autotune", "search", "--budget", "1m", "-o", str(tuned)]
    outcome = gallery.run(name, folder / "tuned", words, SEARCH_LENGTHS * steps)
    print(outcome.stdout, outcome.stderr, file=sys.stderr)
    run = [*gallery.AUTOTUNE_RUN, "--budget", "0", "--tuned", str(tuned)]
    return run if tuned.exists() else None


def compare(name: str, folder: Path, steps: int, edit: str, tuned_run: Sequence[str]) -> str:
    """Return the tuned speed as a share of the edit's: a median of pairs, with their range."""
    shares = []
    for _ in range(PAIRS):
        tuned_s, edited_s = time_steps(name, folder, steps, {"tuned": tuned_run, edit: ()}).values()
        if isinstance(tuned_s, str) or isinstance(edited_s, str):
            return "fails"
        shares.append(edited_s / tuned_s)
    return f"{median(shares):.0%} ({min(shares):.0%}\N{EN DASH}{max(shares):.0%})"


def measure(name: str, folder: Path, steps: int) -> list[str]:
    """Return a program's cells. Those that need no measuring are left out."""
    starts = dict.fromkeys(["plain", *MODEL_EDITS], ())
    plain_s, *edited = time_steps(name, folder, steps, starts).values()
    if isinstance(plain_s, str):
        return [plain_s]

    def describe(step_s: float | str) -> str:
        return step_s if isinstance(step_s, str) else f"{plain_s / step_s:.2f}x"

    cells = [f"{plain_s * 1e3:.1f} ms", *map(describe, edited)]
    best_s = min(step_s for step_s in (plain_s, *edited) if isinstance(step_s, float))
    if plain_s / best_s < WORTHWHILE_GAIN:
        return cells
    tuned_run = search(name, folder, steps)
    if tuned_run is None:
        return [*cells, "no tuned file"]
    best_edit = list(MODEL_EDITS)[edited.index(best_s)]
    return [*cells, compare(name, folder, steps, best_edit, tuned_run)]


def main() -> None:
    options = gallery.make_parser(__doc__).parse_args()
    header = ["Program", "Step", *MODEL_EDITS, "`autotune search`, of the best edit"]
    gallery.print_header(header)
    for name in options.names:
        with tempfile.TemporaryDirectory() as folder:
            steps = options.steps or gallery.own_steps(name) // SHORTENING
            cells = measure(name, Path(folder), steps)
        gallery.print_row([f"`{name}`", *cells], len(header))


if __name__ == "__main__":
    if sys.argv[1:2] == [INSIDE]:
        run_inside(sys.argv[2:])
    else:
        main()
