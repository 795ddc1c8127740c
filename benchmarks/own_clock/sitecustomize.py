"""Hides from a process the time for which `turns.py` has stopped it.

autotune times its trials, and watches for other load. Without this it would take each of the other
contenders' turns for a slow step. The file in TURNS_MISSED holds doubles: the seconds that the
process has missed, and then each field of each core's `psutil.cpu_times` in those seconds.
"""

import mmap
import os
import time
from collections.abc import Callable
from typing import Any

import psutil

# Only for reading: a file that is open for writing would cost the script autotune's shorter exit.
with open(os.environ["TURNS_MISSED"], "rb") as file:
    missed = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)).cast("d")


def own(read: Callable[[], Any], subtract: Callable[[Any], Any]) -> Callable[..., Any]:
    """Return a function that gives a reading less what was missed, also if it is stopped midway."""

    def read_own(**_: bool) -> Any:
        while True:
            missed_s = missed[0]
            result = subtract(read())
            if missed[0] == missed_s:
                return result

    return read_own


def less_missed_times(cores: list[Any]) -> list[Any]:
    fields = iter(missed[1:])
    return [core._make(value - next(fields) for value in core) for core in cores]


time.perf_counter = own(time.perf_counter, lambda now: now - missed[0])
time.monotonic = own(time.monotonic, lambda now: now - missed[0])
cpu_times = psutil.cpu_times
psutil.cpu_times = own(lambda: cpu_times(percpu=True), less_missed_times)
