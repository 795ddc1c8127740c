"""Real loops, each slow for one cause, which a rule must name and its edit must end."""

import gc
import runpy
import sys
import time
import warnings
import weakref
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, TensorDataset

from autotune import Settings
from autotune.diagnosis import findings
from autotune.machine.thread_stack import stack_of
from autotune.profiler import sampler
from autotune.profiler.profiler import Profiler
from autotune.profiles import Samples
from autotune.records import DataFacts, Facts, Machine, Setup, StepFacts, Timing

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
slow_loops = SimpleNamespace(**runpy.run_path(str(BENCHMARKS / "slow_loops.py")))
Learner = slow_loops.Learner
mlp = slow_loops.mlp
pytestmark = pytest.mark.filterwarnings("ignore:Creating a tensor from a list")
ATTEMPTS = 4  # since a stall of the machine counts for whichever line it falls on
NEEDS = {"pandas_rows": "pandas", "metrics": "sklearn"}


def profile_of(steps, seconds, device="cpu"):
    for _ in range(3):
        next(steps)
    profiler = Profiler(seconds)
    hook = register_optimizer_step_post_hook(lambda *_: profiler.end_step())
    profiler.start(torch.device(device))
    try:
        while not profiler.is_done:
            next(steps)
    finally:
        hook.remove()
        profile = profiler.stop()
        steps.close()
    return profile


def diagnosis_of(profile, device="cpu"):
    split = findings.split_of(profile, 1, lambda work_s: 0.0)
    settings = Settings(device=device)
    facts = Facts(Machine(), Setup(), DataFacts(), StepFacts(), settings, Timing(1), split)
    return findings.diagnose(facts, settings, split, profile=profile)


def profiles(make_steps, device="cpu"):
    """Yield profiles of new loops, each longer than the last."""
    for attempt in range(ATTEMPTS):
        profile = profile_of(make_steps(), 0.5 * 2**attempt, device)
        if profile.steps:
            yield profile


def diagnoses(make_steps, device="cpu"):
    return (diagnosis_of(profile, device) for profile in profiles(make_steps, device))


def share_of(cause, diagnosis):
    found = [each for each in diagnosis.details if cause.startswith(each.cause)]
    return max((each.share or 1.0 for each in found), default=0.0)


@pytest.fixture
def small_heap():
    """Makes a collection take milliseconds, whatever earlier tests have imported and left."""
    gc.freeze()
    objects = [[] for _ in range(200_000)]
    yield objects
    gc.unfreeze()


@pytest.mark.slow
@pytest.mark.usefixtures("small_heap")
@pytest.mark.parametrize("cause", slow_loops.LOOPS)
def test_a_cause_is_found_and_its_edit_removes_it(cause):
    pytest.importorskip(NEEDS.get(cause, "torch"))
    make = slow_loops.LOOPS[cause]
    shares = (share_of(cause, each) for each in diagnoses(lambda: make(False)))
    before = next(filter(None, shares), 0.0)
    assert before > 0
    assert any(share_of(cause, each) < 0.85 * before for each in diagnoses(lambda: make(True)))


SIGNALS = np.random.default_rng(0).random((64, 65_536), dtype=np.float32)
TENSORS = torch.from_numpy(SIGNALS)
MATRIX = np.ones((4096, 128), dtype=np.float32)
ORDER = torch.arange(65_536)


def counted(row):
    total = 0
    for number in range(3000):
        total += number
    return SIGNALS[row, :32]


PREPARED_ROWS = {
    "a ufunc": lambda row: np.sin(SIGNALS[row])[:32],
    "a ufunc in a library": lambda row: np.fft.rfft(SIGNALS[row]).real[:32],
    "an array's operator": lambda row: (SIGNALS[row] ** 0.3)[:32],
    "a tensor's operator": lambda row: (TENSORS[row] / TENSORS[0] % TENSORS[1])[:32],
    "a matrix product": lambda row: (SIGNALS[:8, :4096] @ MATRIX)[0, :32],
    "a class": lambda row: np.float32(np.longdouble(SIGNALS[row]))[:32],
    "plain Python": counted,
    "a method": lambda row: TENSORS[row].cumsum(0)[:32],
}
INDEXED_ROWS = {
    "indexing": lambda row: TENSORS[row][ORDER][:32],
    "indexing in a function": lambda row: INDEXED_ROWS["indexing"](row),
}


def with_rows_that_take(profile, row_s):
    """Return the profile as a machine would give it on which reading a row takes this long."""
    reading_s = profile.samples.in_phase("data").seconds
    scale = row_s * profile.steps * profile.trace.row_reads / reading_s
    items = tuple(replace(each, seconds=each.seconds * scale) for each in profile.samples)
    return replace(profile, samples=Samples(items, profile.samples.total_s * scale))


@pytest.mark.parametrize("kind", [*PREPARED_ROWS, *INDEXED_ROWS])
def test_quick_work_on_a_row_is_not_taken_for_indexing(kind):
    rows = slow_loops.Rows(len(SIGNALS), (PREPARED_ROWS | INDEXED_ROWS)[kind])
    cause = "same_preprocessing" if kind in PREPARED_ROWS else "rows_one_by_one"
    assert any(
        share_of(cause, diagnosis_of(with_rows_that_take(profile, 80e-6)))
        for profile in profiles(lambda: slow_loops.train_on(DataLoader(rows, 32), mlp()))
    )


@pytest.mark.skipif(sys.platform != "linux", reason="other systems' timeouts are too coarse")
def test_python_between_small_operations_gets_its_share():
    def bookkeeping(counter):
        began = time.perf_counter()
        for turn in range(1, 5):
            while time.perf_counter() < began + turn * 40e-6:
                pass
            counter.add_(1)
        return time.perf_counter() - began

    def steps(times):
        learn = Learner(mlp())
        while True:
            learn(torch.randn(64, 32))
            times.append(bookkeeping(torch.zeros(1)))
            yield

    def part_that_is_seen(seconds):
        times = []
        profile = profile_of(steps(times), seconds)
        seen = profile.samples.where(lambda sample: sample.is_inside(__name__, "bookkeeping"))
        return seen.seconds / sum(times[-profile.steps :])

    assert any(0.5 < part_that_is_seen(0.5 * 2**attempt) < 1.5 for attempt in range(ATTEMPTS))


def test_a_late_look_has_the_modules_of_its_own_stack(monkeypatch):
    def late_stack_of(thread_id, alongside):
        time.sleep(0.002)
        return stack_of(thread_id, alongside)

    monkeypatch.setattr(sampler, "stack_of", late_stack_of)
    profile = profile_of(repeating(mlp(), lambda: torch.randn(64, 32)), 2.0)
    inside = profile.samples.where(lambda sample: sample.modules)
    torn = inside.where(lambda sample: not sample.is_inside("autotune.profiler.calls", "call"))
    assert inside.seconds > 0
    assert torn.seconds == 0


def test_a_kept_graph_is_named_with_the_line_that_adds_to_it():
    (holder,) = profile_of(slow_loops.kept_graph(False), 1.0).holders
    with open(holder.line.file) as file:
        assert "total += loss" in file.readlines()[holder.line.number - 1]
    assert (holder.name, holder.keeps_graph) == ("total", True)


def phases_of(steps):
    profile = profile_of(steps, 1.5)
    return {sample.phase for sample in profile.samples if sample.modules}


def with_teacher():
    teacher = mlp(32, 2048).eval()
    learn = Learner(mlp())
    while True:
        inputs = torch.randn(256, 32)
        with torch.no_grad():
            teacher(inputs)
        learn(inputs)
        yield


@pytest.mark.parametrize(
    ("make", "phases"),
    [
        (with_teacher, {"forward"}),
        (lambda: slow_loops.rollouts(False), {"forward", "rollout"}),
        (lambda: slow_loops.gradients_in_evaluation(False), {"forward", "evaluation"}),
        (lambda: slow_loops.small_evaluation_batches(False), {"forward", "evaluation"}),
    ],
)
def test_a_teacher_a_rollout_and_an_evaluation_are_told_apart(make, phases):
    assert phases_of(make()) | {"forward"} == phases


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5000, 8)

    def forward(self, tokens):
        return self.table(tokens) @ self.table.weight.T


def repeating(model, make_inputs):
    learn = Learner(model)
    while True:
        learn(make_inputs())
        yield


def test_a_table_that_is_also_the_output_layer_is_not_called_sparse():
    def tokens():
        return torch.randint(5000, (4,))

    assert profile_of(repeating(nn.Embedding(5000, 8), tokens), 1.0).tensors.tables
    tensors = profile_of(repeating(Tied(), tokens), 1.0).tensors
    assert tensors.trained_tensors == 1 and not tensors.tables


@pytest.mark.parametrize(
    ("layer", "is_new", "is_repeated"),
    [(nn.ReLU(), False, True), (nn.ReLU(), True, False), (nn.Dropout(), False, False)],
)
def test_a_frozen_part_repeats_only_with_the_same_inputs_and_no_dropout(layer, is_new, is_repeated):
    body = nn.Sequential(nn.Linear(8, 32), layer).requires_grad_(False)
    inputs = torch.randn(16, 8)
    steps = repeating(nn.Sequential(body, mlp()), lambda: torch.randn(16, 8) if is_new else inputs)
    tensors = profile_of(steps, 1.0).tensors
    assert tensors.trained_tensors == 4
    assert any(each.repeated > 0.9 for each in tensors.frozen) == is_repeated


@pytest.mark.parametrize("adds_noise", [False, True])
def test_a_frozen_body_is_known_to_get_the_batch_within_the_first_epoch(adds_noise):
    def steps():
        body = [nn.Linear(8, 32).requires_grad_(False), nn.Linear(32, 32).requires_grad_(False)]
        learn = Learner(nn.Sequential(*body, mlp()))
        for (batch,) in DataLoader(TensorDataset(torch.randn(1_000_000, 8)), 4):
            learn(batch + torch.rand(8) if adds_noise else batch)
            yield

    frozen = profile_of(steps(), 1.0).tensors.frozen
    assert [each.takes_the_batch for each in frozen] == [not adds_noise] * 2


@pytest.mark.parametrize(
    ("row", "mean"),
    [([5, 6, 7] + [0] * 29, 3), ([9] * 28 + [1, 2, 3, 4], 4), ([0, 1] + [0] * 28 + [1, 0], None)],
)
def test_padding_is_one_value_that_fills_an_end(row, mean):
    steps = repeating(nn.Embedding(10, 4), lambda: torch.tensor([row] * 4))
    padding = profile_of(steps, 1.0).tensors.padding
    assert (padding.mean if padding and padding.mean < 16 else None) == mean


def test_a_sound_loop_is_told_so_with_its_slowest_module():
    def steps():
        model = nn.Sequential(nn.Linear(512, 2048), nn.Linear(2048, 1))
        inputs = torch.randn(256, 512)
        return repeating(model, lambda: inputs)

    assert any(
        each.details[0].cause == "nothing_wrong"
        and next(iter(each.modules)) == "Sequential.0 (Linear)"
        and each.memory.host_peak_bytes > 2**20
        for each in diagnoses(steps)
    )


def test_a_profile_changes_no_result_and_leaves_nothing_behind():
    def weights_after(profiler):
        torch.manual_seed(0)
        learn = Learner(nn.Sequential(nn.Dropout(), mlp()))
        profiler and profiler.start(torch.device("cpu"))
        for (batch,) in DataLoader(TensorDataset(torch.randn(80, 32)), 8, shuffle=True):
            learn(batch)
            profiler and profiler.end_step()
        profiler and profiler.stop()
        return [*learn.model.parameters(), torch.get_rng_state()]

    def state():
        hooks = sys.gettrace(), sys.getprofile(), warnings.showwarning, list(warnings.filters)
        return nn.Module.__call__, sys.getswitchinterval(), gc.isenabled(), hooks

    plain = weights_after(None)
    before = state()
    assert all(map(torch.equal, plain, weights_after(Profiler(60))))
    assert state() == before


def profiled_steps(count):
    learn = Learner(mlp())
    profiler = Profiler(60)
    profiler.start(torch.device("cpu"))
    for _ in range(count):
        learn(torch.randn(4, 32))
        profiler.end_step()
    profiler.stop()


def test_a_variable_that_the_script_deletes_is_not_kept_alive():
    def train():
        large = torch.zeros(8)
        alive = weakref.ref(large)
        profiled_steps(6)
        del large
        return alive()

    assert train() is None


@pytest.mark.skipif(sys.version_info < (3, 11), reason="any profile function rewrites it there")
def test_a_config_that_the_script_took_from_locals_stays_as_it_was():
    def train(rate=0.1):
        config = locals()
        later = profiled_steps(6)
        return config, later

    assert train()[0] == {"rate": 0.1}


def on_gpu(host_s):
    """Each step gives the device 10 ms of work in the model, and reads the loss."""

    class Busy(nn.Linear):
        def forward(self, inputs):
            torch.cuda._sleep(10_000_000)
            return super().forward(inputs)

    learn = Learner(Busy(4, 1).cuda(), torch.optim.SGD)
    inputs = torch.randn(8, 4).cuda()
    while True:
        time.sleep(host_s)
        learn(inputs).item()
        yield


@pytest.mark.cuda
def test_a_busy_gpus_time_goes_to_its_work_and_not_to_the_line_that_waits():
    assert any(
        each.timeline["forward"] > 0.7 and not share_of("waits_for_gpu", each)
        for each in diagnoses(lambda: on_gpu(0.0), "cuda")
    )


@pytest.mark.cuda
def test_a_read_is_blamed_where_the_gpu_then_stands_idle():
    assert any(
        finding.cause == "waits_for_gpu" and ".item()" in finding.text and finding.gain < 2.2
        for each in diagnoses(lambda: on_gpu(0.008), "cuda")
        for finding in each.details
    )
