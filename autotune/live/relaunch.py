"""Starts under autotune the other ranks that a script starts by running itself again.

Lightning does so by default when it has several devices: `python train.py`, with another
LOCAL_RANK. Only rank 0 would then be tuned, and the slowest rank sets the pace.
"""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from autotune.imports import speed_up_large_imports
from autotune.live.launcher import Command, launch
from autotune.live.options import Options, build_job
from autotune.live.session import Session
from autotune.runtime.guest import guard
from autotune.trial.protection import protect

_START = f"import {__name__}; {__name__}.main()"


def _is_another_rank(words: object, variables: Mapping[str, str] | None, path: str) -> bool:
    """Return whether these arguments of Popen run the script again, with another local rank."""
    if not isinstance(words, list | tuple) or variables is None:
        return False
    if variables.get("LOCAL_RANK", "0") == os.environ.get("LOCAL_RANK", "0"):
        return False
    module = sys.modules["__main__"].__spec__
    script = ["-m", module.name] if module else [path]
    return list(words[: len(script) + 1]) == [sys.executable, *script]


def start_ranks_alike(session: Session, command: Command, protection: Sequence[Path] = ()) -> None:
    """From now on, start such ranks as this one was started. `protection` is `protect`'s."""
    options = session.options
    path = os.path.abspath(command.target)
    order = {
        "mode": options.mode,
        "tuned": options.tuned and str(options.tuned),
        "pins": options.job.config.search,
        "is_exact": options.is_exact,
        "protection": list(map(str, protection)),
    }
    construct = subprocess.Popen.__init__

    def construct_rank(
        process: "subprocess.Popen[Any]", args: Any, *arguments: Any, **named: Any
    ) -> None:
        with guard:
            if _is_another_rank(args, named.get("env"), path):
                args = [sys.executable, "-c", _START, json.dumps(order), *args[1:]]
        construct(process, args, *arguments, **named)

    session.patches.replace(subprocess.Popen, "__init__", construct_rank)


def main() -> None:
    """Run the script as one of the ranks that follow rank 0."""
    order = json.loads(sys.argv[1])
    is_module = sys.argv[2] == "-m"
    target, *arguments = sys.argv[3:] if is_module else sys.argv[2:]
    speed_up_large_imports()
    if order["protection"]:
        protect(*map(Path, order["protection"]))
    tuned = order["tuned"] and Path(order["tuned"])
    job = build_job(order["pins"], None)
    options = Options(order["mode"], target, tuned, job, is_exact=order["is_exact"])
    Session(options, owns_process=True).start()
    launch(Command(target, tuple(arguments), is_module))
