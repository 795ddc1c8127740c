"""Commands that are timed in turns never run together, and do not see each other's turns."""

import os
import sys
from importlib import import_module
from itertools import groupby
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="Linux only")]

WORK = """\
import sys, time
began = time.perf_counter()
with open("../log", "a", buffering=1) as log:
    for step in range(40):
        if step == int(sys.argv[2]):
            open(sys.argv[3], "w").close()
        until = time.process_time() + 0.01
        while time.process_time() < until:
            pass
        print(sys.argv[1], file=log)
print(time.perf_counter() - began)
"""


@pytest.fixture
def race(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    turns = import_module("turns")

    def race(**gates):
        commands = {}
        for name, step in gates.items():
            (tmp_path / name).mkdir()
            words = [sys.executable, "-c", WORK, name, str(step), turns.GATE]
            commands[name] = turns.Command(words, tmp_path / name, os.environ, own_clock=True)
        return turns.run_in_turns(commands), (tmp_path / "log").read_text().split()

    return race


def test_each_runs_in_stretches_and_its_clock_counts_only_those(race):
    finished, log = race(a=-1, b=-1, c=-1)
    assert len(list(groupby(log))) > len(finished)
    assert all(0.4 <= float(each.stdout) <= each.seconds for each in finished.values())


def test_one_that_is_at_the_gate_waits_for_the_other(race):
    _, log = race(early=0, late=39)
    assert log[: len(log) - log[::-1].index("late")].count("early") <= 25
