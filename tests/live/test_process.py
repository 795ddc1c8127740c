"""Under `autotune run`, a script's modules, generators and signal handlers stay its own."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
START = """\
import random, signal, time, torch
torch.manual_seed(0)
random.seed(0)
net = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(net.parameters())
loader = torch.utils.data.DataLoader(torch.randn(64, 4), 8, shuffle=True)

def epoch():
    for x in loader:
        optimizer.zero_grad()
        loss = net(x).square().mean()
        loss.backward()
        optimizer.step()
        time.sleep(0.002)
"""
EAGER = "--set=compile=none", "--set=autocast=none"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(text, plain=False):
        Path("train.py").write_text(START + text)
        start = [] if plain else ["-m", "autotune", "run", *EAGER]
        command = [sys.executable, *start, "train.py"]
        return subprocess.run(command, capture_output=True, text=True, timeout=240)

    return run


def test_its_modules_and_its_draws_are_its_own(run):
    for name in ("statistics", "optuna", "rich"):
        Path(f"{name}.py").write_text("OWNER = 'script'")
    # A busy machine takes longer to afford a study, so this trains until one has written its file.
    text = """
import os
epochs = 0
while {goes_on}:
    epoch()
    epochs += 1
import optuna, rich, statistics
print(epochs, optuna.OWNER, rich.OWNER, statistics.OWNER, random.random(), torch.rand(1).item())
"""
    ours = run(text.format(goes_on="epochs < 300 or not os.path.exists('train.tuned.yaml')"))
    plain = run(text.format(goes_on=f"epochs < {ours.stdout.split()[0]}"), plain=True)
    assert ours.stdout == plain.stdout != ""
    assert "Tuning is off" not in ours.stderr
    assert "Wrote" in ours.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="no SIGALRM")
def test_every_exception_of_its_signal_handler_reaches_it(run):
    text = """
def expire(number, frame):
    raise TimeoutError

signal.signal(signal.SIGALRM, expire)
caught = 0
for _ in range(40):
    deadline = time.monotonic() + 20
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        while time.monotonic() < deadline:
            epoch()
    except TimeoutError:
        caught += 1
print(caught, signal.getsignal(signal.SIGALRM) is expire)
"""
    assert run(text).stdout.split() == ["40", "True"]


def test_a_lock_that_an_interrupted_fork_left_held_does_not_stop_the_study(run):
    text = """
import logging, os
logging._lock.acquire()
while not os.path.exists("train.tuned.yaml"):
    epoch()
print("finished")
"""
    ours = run(text)
    assert ours.stdout == "finished\n"
    assert "Wrote" in ours.stderr


@pytest.mark.parametrize(
    "broken",
    [
        "dataloader.Loaders._find",
        "dataloader.Loaders.note_start",
        "step.Steps._replayed",
        "clock.Clock._tick",
    ],
)
def test_a_fault_of_ours_turns_tuning_off_and_the_script_goes_on(run, broken):
    text = "for _ in range(3):\n    epoch()\nprint(net.weight.tolist())\n"
    fault = f"from autotune.hooks import clock, dataloader, step\n{broken} = None\n"
    ours = run(fault + text)
    assert ours.stdout == run(text, plain=True).stdout != ""
    assert ours.stderr.count("Tuning is off") == 1


def test_an_invalid_state_file_does_not_stop_it(run):
    Path(".train.tuned.yaml.state").write_text('{"version": 1, "best": {"num_workers": -3}}')
    ours = run("epoch()\nprint('done')")
    assert (ours.returncode, ours.stdout) == (0, "done\n")
    assert "Tuning is off" not in ours.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="no SIGTERM")
def test_sigterm_in_the_study_leaves_no_lock_and_no_traceback(run):
    text = """
import sys
while "autotune.tuner.running" not in sys.modules:
    epoch()
signal.raise_signal(signal.SIGTERM)
"""
    ours = run(text)
    assert ours.returncode == -15
    assert "Traceback" not in ours.stderr
    assert not [path for path in Path().iterdir() if path.suffix == ".lock"]
