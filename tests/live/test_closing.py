"""What a run says at its end, and what `--exact` keeps."""

import re
from pathlib import Path

import pytest

from autotune import ConfigError, tuned
from autotune.live.options import Options, build_job, is_zero
from autotune.live.tuned_file import TunedFile, keep_observed
from autotune.records import Balance
from autotune.report import closing_lines as words
from autotune.settings import Settings

TRAIN = """\
import os, sys, torch
from torch import nn
torch.set_num_threads(1)
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(40, 33), nn.Tanh(), nn.Linear(33, 1))
optimizer = torch.optim.Adam(net.parameters(), 0.03)
for step in range(30):
    optimizer.zero_grad()
    (net(torch.randn(8, 40)) - 1).square().mean().backward()
    optimizer.step()
print([p.tolist() for p in net.parameters()])
assert not sys.argv[1:]
"""
FILE = """\
settings: {device: cpu, fused_optimizer: true, num_threads: 1}
measured: {samples_per_s: 2000, baseline_samples_per_s: 1000, speedup: 2, confirmed: true%s}
"""


@pytest.fixture
def call(call):
    Path("train.py").write_text(TRAIN)
    Path("train.tuned.yaml").write_text(FILE % "")
    return call


def test_a_loss_is_printed_as_a_loss():
    assert "about 0.96x the speed of plain python, a loss." in words.whole_run(Balance(50, 2), "")
    assert "about 1.36x the speed of plain python. 2.0 s" in words.whole_run(Balance(50, 2, 20), "")


def test_plain_pytorch_is_named_only_where_the_user_can_write_it():
    changes = {"num_workers": 2, "fused_optimizer": True}
    assert len(words.edits(changes, "train.py:3", "train.py:4")) == 2
    assert not words.edits(changes, "", "")


@pytest.mark.parametrize(
    ("typed", "zero"), [("0", True), ("0s", True), ("05", False), ("0.5", False)]
)
def test_a_budget_of_nothing_is_told_from_a_small_one(typed, zero):
    assert is_zero(typed) == zero


def test_an_exact_run_refuses_a_pin_that_rounds():
    Options(
        "run", "a.py", None, build_job({"compile": "none", "cache": "memory"}, None), is_exact=True
    )
    with pytest.raises(ConfigError, match="`num_threads` changes the rounding"):
        Options("run", "a.py", None, build_job({"num_threads": 1}, None), is_exact=True)


def test_without_a_loader_the_file_names_no_batch_size_and_counts_steps(tmp_path):
    baseline = Settings(batch_size=35)
    found = tuned.Tuned(
        settings=baseline.replace(fused_optimizer=True),
        measured=tuned.Measured(samples_per_s=700, baseline_samples_per_s=350),
        workload={"script": "plain", "config": "0 batch_size: 35"},
    )
    keep_observed(found, baseline, has_loader=False).save(tmp_path / "tuned.yaml")
    assert not re.search("35|lr|batch_size", (tmp_path / "tuned.yaml").read_text())
    saved = TunedFile.read(tmp_path / "tuned.yaml")
    assert saved.changes == {"fused_optimizer": True}
    assert (saved.file.measured.samples_per_s, saved.measured(baseline).samples_per_s) == (20, 700)


@pytest.mark.slow
def test_rounding_is_named_and_an_exact_run_ends_with_pythons_bits(call):
    plain = call("train.py", python=True).stdout
    ours = call("run", "train.py")
    assert "In force: fused_optimizer: true.\n" in ours.stderr  # the script chose one thread itself
    assert "Rounding differs under `fused_optimizer`" in ours.stderr and ours.stdout != plain
    assert "Whole run: about" in ours.stderr and "in an earlier run" in ours.stderr
    exact = call("run", "--exact", "train.py")
    assert "In force: nothing." in exact.stderr and exact.stdout == plain
    figures = r"about ([\d.]+)x .* ([\d.]+) s of its ([\d.]+) s .*?(?:saved about ([\d.]+) s\.)?$"
    gain, cost_s, run_s, uncollected_s = map(
        float, re.search(figures, exact.stderr, re.M).groups(0)
    )
    assert gain == pytest.approx(1 + (uncollected_s - cost_s) / run_s, abs=0.01 + 0.1 / run_s)
    assert "The training steps" not in exact.stderr


@pytest.mark.slow
def test_a_figure_from_a_time_of_other_load_is_not_repeated(call):
    Path("train.tuned.yaml").write_text(FILE % ", under_load: true")
    said = call("run", "train.py").stderr
    assert "other programs kept the cores busy" in said and "Whole run: about" not in said


@pytest.mark.slow
def test_an_optimizer_that_the_script_fuses_is_not_listed(call):
    Path("train.py").write_text(TRAIN.replace("0.03)", "0.03, fused=True)"))
    assert "In force: nothing." in call("run", "train.py").stderr


@pytest.mark.slow
def test_a_traceback_and_a_refused_pin_get_one_line_each(call):
    said = call("run", "train.py", "fail").stderr.partition("AssertionError\n")[2]
    assert said == "autotune: train.py failed, with these in force: fused_optimizer: true.\n"
    said = call("run", "--set=num_workers=2", "train.py").stderr
    assert said.count("num_workers") == 1 and "stays as the script has it" in said
