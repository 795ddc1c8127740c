"""The trial process: builds the workload once, and answers probes until its input ends."""

import faulthandler
import os
import pickle
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any


def main(parcel: str, group: str) -> None:
    # The pipes move aside, so that the user's code can print and read as it likes.
    questions, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()

    from autotune.runtime import process
    from autotune.trial import faults, ranks
    from autotune.trial.workload import Workload

    def answer(question: Callable[[], Any]) -> None:
        try:
            result = question()
        except (Exception, SystemExit) as error:
            result = faults.classify(error)
        if isinstance(result, faults.Failure):
            for workload in built:
                workload.recover()
        pickle.dump(result, answers)
        answers.flush()

    def build() -> None:
        if group:
            ranks.join(group)
        built.append(Workload(Path(parcel)))

    built: list[Workload] = []
    sys.argv[1:] = []
    answer(build)
    while questions.peek(1):
        with process.restored():
            answer(partial(pickle.load(questions), built[0]))
    os._exit(0)
