"""The usual GPU scripts get a CUDA Graph, and train as they would without one."""

import gc

import pytest
import scripts
import torch

from autotune import AutotuneWarning
from autotune.errors import Cause
from autotune.runtime import process
from autotune.runtime.replay import cuda_graphs

pytestmark = pytest.mark.cuda

LOOP = """
net.to(device)
{setup}
for epoch in range(3):
    for x, y in loader:
        opt.zero_grad()
{step}
        loss.backward()
        opt.step()
        log.append(loss.item())
log.append(torch.rand(1).item())
"""
MOVED = "x, y = x.to(device), y.to(device)", "loss = F.mse_loss(net(x), y)"


def loop(*step, setup=""):
    return LOOP.format(setup=setup, step="\n".join(" " * 8 + line for line in step))


def replays_of(text, device="cuda", **changes):
    """Return the replays, once the result is seen to be the script's own."""
    with scripts.attached(**changes) as hooks:
        ours = scripts.run(text, outlined=True, device=device)
        replays = hooks.steps.replays
    scripts.assert_alike(ours, scripts.run(text, device=device))
    return replays


def count(replays):
    return sum(replay.replays for replay in replays)


def needs_two_devices():
    if torch.cuda.device_count() < 2:
        pytest.skip("there is one GPU")


def test_a_script_on_the_second_device_is_replayed_there():
    needs_two_devices()
    assert count(replays_of(loop(*MOVED), "cuda:1", cuda_graph=True)) > 30
    assert torch.cuda.current_device() == 0


def test_a_step_on_two_devices_gets_no_graph():
    needs_two_devices()
    text = loop(MOVED[0], "loss = F.mse_loss(net(x).to('cuda:1'), y.to('cuda:1'))")
    with pytest.warns(AutotuneWarning, match="Keep the step on one device"):
        (replay,) = replays_of(text, "cuda:0", cuda_graph=True)
    assert replay.problem.cause is Cause.NO_GRAPH and not replay.replays


def test_a_graph_that_holds_no_work_is_refused(monkeypatch):
    def run_and_record_nothing(graphs, function):
        return lambda: None, function()

    monkeypatch.setattr(cuda_graphs.Graphs, "capture", run_and_record_nothing)
    text = loop(*MOVED, setup="net.eval()")  # with no dropout, whose draws would give it away
    with pytest.warns(AutotuneWarning, match="did not give what eager PyTorch gives"):
        assert not count(replays_of(text, cuda_graph=True))


@pytest.mark.parametrize(
    "step",
    [
        ["out = net(x.to(device))", "loss = F.mse_loss(out, y.to(device))"],
        ["loss = F.mse_loss(net(x.cuda()), y.cuda(non_blocking=True))"],
        ["loss = F.mse_loss(net(x.double().view(-1, 6).to(device, torch.float32)), y.to(device))"],
        ["loss = F.mse_loss(net(x.to(device) + torch.randn(8, 6).to(device)), y.to(device))"],
        ["loss = F.mse_loss(net(x.to(device).mul_(2)), x.to(device)[:, :1])"],
    ],
    ids=["to", "cuda", "reshaped", "drawn on the host", "copied twice"],
)
def test_a_copy_inside_the_step_is_made_before_the_graph(step):
    assert count(replays_of(loop(*step), cuda_graph=True)) > 30


@pytest.mark.parametrize(
    ("noise", "said"),
    [("seen.add_(1).to(device)", "in place"), ("torch.rand(()).to(device) * seen", "on the CPU")],
)
def test_other_work_on_the_host_runs_as_written(noise, said):
    step = f"loss = F.mse_loss(net(x.to(device) + {noise}), y.to(device))"
    with pytest.warns(AutotuneWarning, match=said):
        assert not count(replays_of(loop(step, setup="seen = torch.ones(())"), cuda_graph=True))


SCALED = """
net.to(device)
opt = torch.optim.SGD(net.parameters(), 0.05 / size)
scaler = torch.amp.GradScaler("cuda", **options)
for epoch in range(3):
    for x, y in loader:
        x, y = x.to(device), y.to(device)
        opt.zero_grad()
        with torch.autocast("cuda"):
            loss = size * F.mse_loss(net(x), y)
        scaler.scale(loss).backward()
        scaler.step(opt)
        scaler.update()
        log.append((loss.item() / size, scaler.get_scale()))
"""


@pytest.mark.parametrize(
    "given",
    [
        "size, options = 1e-7, {'init_scale': 2.0**30}",
        "size, options = 1.0, {'init_scale': 2.0**13, 'growth_interval': 3}",
        "size, options = 1.0, {'enabled': False}",
    ],
    ids=["gradients that vanish unscaled", "a scale that overflows and grows", "no scaler"],
)
def test_the_scripts_own_fp16_is_replayed_at_its_own_scale(given):
    assert count(replays_of(given + SCALED, cuda_graph=True)) > 30


@pytest.mark.parametrize("replayed", [False, True])
def test_tf32_reaches_only_the_models_training(replayed):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")
    text = loop(*MOVED, setup="net.insert(2, nn.Linear(8, 8).to(device))")
    with scripts.attached(tf32=True, cuda_graph=replayed) as hooks:
        ours = scripts.run(text, outlined=True, device="cuda")
        assert hooks.models.coverage.reached > 30 and not process.precision_is_chosen()
        assert bool(count(hooks.steps.replays)) == replayed
    theirs = scripts.run(text, device="cuda")
    assert ours["log"] != theirs["log"]
    assert ours["log"] == pytest.approx(theirs["log"], rel=0.01)


@pytest.mark.parametrize("replayed", [False, True])
def test_tf32_is_refused_where_it_changes_the_loss(replayed, card):
    text = loop(
        "x, y = x.to(device), y.to(device)",
        "loss = F.mse_loss(net(x), y)",
        setup="eye = torch.eye(6, device=device)\n"
        "net.register_forward_pre_hook(lambda _, given: (given[0] + 5000) @ eye - 5000)",
    )
    with scripts.attached(tf32=True, cuda_graph=replayed) as hooks:
        ours = scripts.run(text, outlined=True, device="cuda")
        assert list(hooks.dropped) == ["tf32"] and hooks.dropped["tf32"].cause is Cause.MISMATCH
        assert bool(count(hooks.steps.replays)) == replayed
    scripts.assert_alike(ours, scripts.run(text, device="cuda"))


def test_tf32_ends_when_the_script_chooses_its_own_precision():
    strict = "if len(log) == 10: torch.set_float32_matmul_precision('highest')"
    with scripts.attached(tf32=True, cuda_graph=True) as hooks:
        scripts.run(loop(strict, *MOVED), outlined=True, device="cuda")
        assert "own precision" in hooks.dropped["tf32"]


WIDE = "net = nn.Sequential(nn.Linear(6, 512), nn.Tanh(), nn.Linear(512, 1)).to(device)"
HUNGRY = loop(MOVED[0], "loss = F.mse_loss(net(x.repeat(64, 1)), y.repeat(64, 1))", setup=WIDE)


def test_a_job_that_fills_the_card_gets_no_graph(card):
    torch.cuda.reset_peak_memory_stats()
    scripts.run(HUNGRY, device="cuda")
    card(memory_mib=1.5 * torch.cuda.max_memory_allocated() / 2**20)
    with pytest.warns(AutotuneWarning, match=r"\d (bytes|[KMG]iB) of GPU memory"):
        (replay,) = replays_of(HUNGRY, cuda_graph=True)
    assert replay.problem.cause is Cause.NO_HEADROOM


def test_a_graph_that_is_dropped_gives_its_memory_back():
    def reserved():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    with scripts.attached(cuda_graph=True) as hooks:
        scope = scripts.run(HUNGRY, outlined=True, device="cuda")
        del scope["loss"]
        held = reserved()
        hooks.apply({})
        hooks.steps.forget_others()
        assert held - reserved() > 2 * 2**20
