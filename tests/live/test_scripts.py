"""`run`, `search` and `diagnose` on scripts, as a user types them."""

import json
import os
import re
from pathlib import Path

import pytest

from autotune import ConfigError, tuned
from autotune.cli import script
from autotune.live.options import build_job, parse_pins

TRAIN = """\
import os, sys, time, torch
from torch import nn

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 64
    def __getitem__(self, row):
        time.sleep(0.001)
        return torch.full((4,), row / 64)

def upload():
    time.sleep(float(os.environ.get("UPLOAD", 0)))

torch.manual_seed(0)
net = nn.Linear(4, int(os.environ.get("WIDTH", 1)))
optimizer = torch.optim.Adam(net.parameters())
loader = torch.utils.data.DataLoader(Slow(), 8, shuffle=True)
for epoch in range(int(sys.argv[1])):
    for x in loader:
        optimizer.zero_grad()
        loss = (net(x) - 1).square().mean()
        loss.backward()
        optimizer.step()
        upload()
    if os.environ.get("DIE") and torch.get_num_threads() == 2:
        os._exit(9)
    torch.save({"net": net, "optimizer": optimizer}, "last.pt")
    if os.path.exists("train.tuned.yaml") and epoch > 2:
        untried = open("train.tuned.yaml").read().partition("untried")[2]
        # A cheaper setting can win, and have the file written, before the cache is affordable.
        if os.environ.get("UNTIL_TRIED", "cache") not in untried:
            break
print(loss.item(), os.environ.get("WANDB_MODE"))
"""
EAGER = "--set", "compile=none", "--set=autocast=none"


@pytest.fixture
def call(call):
    Path("train.py").write_text(TRAIN)
    return call


@pytest.mark.parametrize(
    ("typed", "ours", "theirs"),
    [
        ("run --budget 1m t.py --budget 2", "run --budget 1m -- t.py", ("--budget", "2")),
        ("run python3 -m pack.age -h", "run -- pack.age", ("-h",)),
        ("search --json -o x.py t.py a", "search --json -o x.py -- t.py", ("a",)),
        ("search config.yaml --json", "search config.yaml --json", None),
    ],
)
def test_everything_after_the_scripts_name_is_the_scripts(typed, ours, theirs, monkeypatch):
    monkeypatch.setattr(script, "given", [])
    assert script.split(typed.split()) == ours.split()
    assert [command.arguments for command in script.given] == ([theirs] if theirs else [])


@pytest.mark.parametrize(
    ("pin", "said"),
    [
        ("batch_size=64", "write a config"),
        ("workers=2", "num_workers"),
        ("compile", "NAME=VALUE"),
        ("cache=ram", "--set cache"),
    ],
)
def test_a_wrong_pin_names_its_remedy(pin, said):
    with pytest.raises(ConfigError, match=said):
        build_job(parse_pins([pin]), None)


def test_it_is_python_to_the_script(call):
    text = "import sys\nprint(__name__, __file__, sys.argv, sys.path[0], input())\n"
    Path("my job.py").write_text(text + "sys.exit(3 // int(sys.argv[1]))")
    for words in (["my job.py", "1", "--help"], ["my job.py", "0"], ["-m", "my job", "1"]):
        theirs = call(*words, python=True, input="typed\n")
        ours = call("run", *words, input="typed\n")
        assert (ours.returncode, ours.stdout) == (theirs.returncode, theirs.stdout)
        (said,) = ours.stderr.removeprefix(theirs.stderr).splitlines()
        assert ("failed before its first step" if theirs.stderr else "never trained") in said


def test_a_script_that_never_trains_fails_a_search(call):
    Path("idle.py").write_text("print('hello')")
    done = call("search", "--json", "idle.py")
    assert (done.returncode, done.stdout) == (1, "") and "never trained" in done.stderr


@pytest.mark.slow
def test_a_study_goes_on_in_the_next_run_and_its_file_is_applied_while_the_job_matches(
    call, monkeypatch
):
    assert "too short" in call("run", *EAGER, "train.py", "1").stderr
    done = call("run", *EAGER, "train.py", "100000")
    assert re.search(r"In force: .*cache: memory.*\n(.*\n)?.*[Ww]hole run", done.stderr), (
        done.stderr
    )
    assert "combinations" in tuned.read("train.tuned.yaml").untried
    assert sorted(os.listdir()) == ["last.pt", "train.py", "train.tuned.yaml"]
    written = Path("train.tuned.yaml").read_text()
    assert "lr:" not in written and "batch_size: 8" in written

    applied = call("run", "--budget=0", "train.py", "3").stderr
    assert re.search("In force: .*cache: memory", applied) and "Not yet tried" not in applied
    assert Path("train.tuned.yaml").read_text() == written

    monkeypatch.setenv("UNTIL_TRIED", "combinations")
    call("run", *EAGER, "--budget=10s", "--report", "report.html", "train.py", "100000")
    assert "combinations" not in tuned.read("train.tuned.yaml").untried
    assert tuned.read("train.tuned.yaml").measured.speedup > 2
    assert "autotune run" in Path("report.html").read_text()
    assert b"autotune" not in Path("last.pt").read_bytes()
    again = call("run", "train.py", "3")
    assert "cache: memory" in again.stderr and "Wrote" not in again.stderr
    monkeypatch.setenv("WIDTH", "2")
    assert "not applied: the model changed" in call("run", "train.py", "1").stderr


@pytest.mark.slow
def test_a_setting_that_killed_the_process_is_not_tried_again(call, monkeypatch):
    Path("train.py").write_text(TRAIN.replace("Slow(), 8", "Slow(), 32"))
    monkeypatch.setenv("DIE", "1")
    assert call("run", "--set", "num_threads=2", "train.py", "2").returncode == 9
    done = call("run", "--set", "num_threads=2", "train.py", "2")
    assert done.returncode == 0 and "an earlier run died" in done.stderr


@pytest.mark.slow
def test_diagnose_names_the_slow_line_and_loses_no_file(call, monkeypatch):
    monkeypatch.setenv("UPLOAD", "0.04")
    Path("last.pt").write_text("a week of training")
    done = call("diagnose", "--json", "train.py", "12")
    found = json.loads(done.stdout)
    assert found["bottleneck"] == "rest" and "train.py:12" in found["findings"][0]
    assert sum(found["timeline"].values()) == pytest.approx(1)
    assert Path("last.pt").read_text() == "a week of training" and "disabled" in done.stderr


LISTS = """\
import time, warnings, numpy as np, torch
warnings.simplefilter("ignore")
torch.manual_seed(0)
net = torch.nn.Linear(512, 1)
optimizer = torch.optim.SGD(net.parameters(), 1e-3)
states = list(np.ones((64, 512), np.float32))
began = time.monotonic()
while time.monotonic() - began < 50:
    batch = torch.tensor(states)
    optimizer.zero_grad()
    net(batch).square().mean().backward()
    optimizer.step()
"""


@pytest.mark.slow
@pytest.mark.thorough
def test_a_run_ends_with_the_largest_finding_that_needs_an_edit(call):
    Path("lists.py").write_text(LISTS)
    last = call("run", "--exact", "lists.py").stderr.splitlines()[-1]
    assert re.search(r"An edit would help: .*lists.py:9 .*np.stack", last), last


@pytest.mark.slow
def test_search_stops_the_script(call):
    done = call("search", "--json", "--budget=5s", *EAGER, "-o", "x.yaml", "train.py", "1000000")
    assert (
        json.loads(done.stdout)["settings"]["cache"]
        == tuned.read("x.yaml").settings.cache
        == "memory"
    )


RANKS = """\
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer, threads = torch.optim.Adam(net.parameters()), []
for _ in range(100000):
    net(torch.randn(8, 4)).sum().backward()
    optimizer.step()
    threads.append(torch.get_num_threads())
    found = open("ranks.tuned.yaml").read() if os.path.exists("ranks.tuned.yaml") else ""
    dist.all_reduce(done := torch.tensor(int(bool(found) and "- num_threads" not in found)))
    if done:
        break
print(threads, file=open(f"{dist.get_rank()}.txt", "w"))
"""


@pytest.mark.slow
def test_all_ranks_change_at_the_same_step(call):
    Path("ranks.py").write_text(RANKS)
    torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    pins = "--set=num_threads=1,2", "--set=fused_optimizer=false"  # which could use up the budget
    words = "-m", "autotune", "run", "--budget=20s", *pins, "ranks.py"
    done = call(*torchrun, *words, python=True, timeout=200)
    assert done.returncode == 0 and done.stderr.count("Wrote") == 1, done.stderr
    assert (
        Path("0.txt").read_text() == Path("1.txt").read_text() and "2" in Path("1.txt").read_text()
    )


@pytest.mark.slow
def test_a_jupyter_kernel_loads_the_extension(call):
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    loop = TRAIN.replace("int(sys.argv[1])", "100000").replace("train.tuned", "notebook.tuned")
    cells = "%load_ext autotune", loop, "import autotune; autotune.disable()"
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook, timeout=200).execute()
    assert "cache: memory" in notebook.cells[-1].outputs[0].text
