"""Tells our arguments from a script's, and starts the script outside the argument parser."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from autotune.cli import BEGAN
from autotune.errors import ConfigError
from autotune.live.launcher import Command, launch
from autotune.live.options import Mode, Options, build_job, is_zero, parse_pins
from autotune.live.relaunch import start_ranks_alike
from autotune.live.session import Session

_WITH_VALUES = ("--tuned", "--budget", "--set", "--report", "--output", "-o")
MODULE = "-m"
given: list[Command] = []  # as `split` found it
waiting: list[Callable[[], None]] = []  # what is to run once the parser has returned


def split(words: list[str]) -> list[str]:
    """Return the words that are ours, and put the script's command in `given` if there is one.

    Everything after a script's name is the script's.
    """
    if words[:1] not in (["run"], ["search"], ["diagnose"]):
        return words
    at = 1
    while at < len(words) and words[at].startswith("-") and words[at] not in (MODULE, "--"):
        at += 2 if words[at] in _WITH_VALUES else 1
    ours = words[:at]
    rest = words[at:]
    rest = rest[1:] if rest[:1] == ["--"] else rest
    names_python = bool(rest) and re.fullmatch(r"python[\d.]*(\.exe)?", os.path.basename(rest[0]))
    if names_python:
        rest = rest[1:]
        if rest[:1] == ["-u"]:
            os.environ["PYTHONUNBUFFERED"] = "1"
            rest = rest[1:]
    is_module = rest[:1] == [MODULE]
    rest = rest[1:] if is_module else rest
    if not rest:
        return ours
    if words[0] != "run" and not (names_python or is_module or rest[0].endswith(".py")):
        return words
    given.append(Command(rest[0], tuple(rest[1:]), is_module))
    return [*ours, "--", rest[0]]


def prepare(
    mode: Mode,
    tuned: Path | None = None,
    budget: str | None = None,
    pins: list[str] | None = None,
    report: Path | None = None,
    as_json: bool = False,
    exact: bool = False,
) -> Options:
    """Check the options for the script in `given`, and put its start in `waiting`."""
    (command,) = given
    command.check()
    path = None if mode == "diagnose" else (tuned or Path(f"{command.name}.tuned.yaml")).absolute()
    if Path(command.target).resolve() in (each.resolve() for each in (path, report) if each):
        raise ConfigError(f"{command.target}: would be overwritten. Choose another file.")
    only_applies = mode == "run" and is_zero(budget)
    job = build_job(parse_pins(pins or []), None if only_applies else budget)
    report = report and report.absolute()
    options = Options(
        mode, command.target, path, job, report, is_exact=exact, only_applies=only_applies
    )

    def start() -> None:
        if mode == "run":
            session = Session(options, BEGAN, owns_process=True)
            session.start()
            start_ranks_alike(session, command)
            launch(command)
        else:
            from autotune.live.observe import Observation

            Observation(options, as_json, BEGAN).run(command)

    waiting.append(start)
    return options
