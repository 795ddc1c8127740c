"""A trial never costs the user a file."""

import os
import pathlib
import shutil
import signal
import sqlite3
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from jobs import job, regress

from autotune import ConfigError, Settings
from autotune.probes import questions
from autotune.records import Timing
from autotune.runners.local import LocalRunner
from autotune.tuner.journal import Journal
from autotune.tuner.lock import sole_writer

OLD = b"a week of training"
NAMES = [
    "open",
    "append",
    "torch",
    "safetensors",
    "numpy",
    "replaced",
    "removed",
    "moved",
    "tree/deep/file",
    "target",
]


def destroy(model, batch):
    from safetensors.torch import save_file

    if os.path.exists("removed"):
        pathlib.Path("open").write_text("trial")
        with open("append", "a") as file:
            file.write("trial")
        torch.save(model.state_dict(), "torch")
        save_file(model.state_dict(), "safetensors")
        np.ones(3).tofile("numpy")
        torch.save(1, "scratch")
        os.replace("scratch", "replaced")
        os.remove("removed")
        shutil.move("moved", "elsewhere")
        shutil.rmtree("tree")
        pathlib.Path("link").write_text("trial")
        with sqlite3.connect("database") as database:
            database.execute("drop table runs")
        os.mkdir("runs")
        pathlib.Path("runs/log").touch()
    return regress(model, batch)


@pytest.mark.slow
def test_every_file_is_as_it_was_and_new_ones_are_listed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tree/deep").mkdir(parents=True)
    for name in NAMES:
        (tmp_path / name).write_bytes(OLD)
    (tmp_path / "link").symlink_to("target")
    with sqlite3.connect("database") as database:
        database.execute("create table runs (loss)")
    before = {name: (tmp_path / name).stat().st_mtime_ns for name in NAMES}
    runner = LocalRunner(job(step=destroy))
    try:
        assert isinstance(runner.run(questions.Time(Settings(), 0.01), 120), Timing)
        assert (tmp_path / "torch").read_bytes() != OLD
        notes = runner.side_effects()
    finally:
        runner.close()
    assert {name: (tmp_path / name).read_bytes() for name in NAMES} == dict.fromkeys(NAMES, OLD)
    assert {name: (tmp_path / name).stat().st_mtime_ns for name in NAMES} == before
    assert sqlite3.connect("database").execute("select * from runs").fetchall() == []
    assert "made elsewhere, runs while" in notes[1]


SEARCH = """
import autotune, torch
def step(model, batch):
    torch.save(model.state_dict(), "last.pt")
    return model(batch).sum()
autotune.search(model=lambda: torch.nn.Linear(2, 1), dataset=lambda: torch.ones(64, 2), step=step)
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_files_come_back_after_an_interruption(tmp_path, how):
    checkpoint = tmp_path / "last.pt"
    checkpoint.write_bytes(OLD)
    search = subprocess.Popen([sys.executable, "-c", SEARCH], cwd=tmp_path, stderr=subprocess.PIPE)
    while checkpoint.read_bytes() == OLD and search.poll() is None:
        time.sleep(0.1)
    search.send_signal(how)
    search.communicate(timeout=120)  # the watchdog shares its stderr
    assert search.returncode and checkpoint.read_bytes() == OLD


def test_a_second_search_on_one_output_is_refused(tmp_path):
    output = tmp_path / "tuned.yaml"
    with (
        sole_writer(output),
        pytest.raises(ConfigError, match="another search"),
        sole_writer(output),
    ):
        pass
    with sole_writer(output):
        pass
    assert not list(tmp_path.iterdir())


def test_a_journal_that_cannot_be_written_says_so_and_the_study_goes_on(tmp_path):
    journal = Journal()
    journal.save_to(tmp_path / "journal")
    (tmp_path / "journal").unlink()
    (tmp_path / "journal").symlink_to("/dev/full")
    journal.append_logs([{"trial": 1}])
    assert "No space left" in journal.problem and journal.read_logs(0) == [{"trial": 1}]
