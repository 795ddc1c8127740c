"""`make_step` in eager mode against a plain PyTorch loop, and the process-wide settings."""

import copy
import io
import os
import subprocess
import sys
import warnings
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.testing import assert_close

import autotune
from autotune import AutotuneWarning, ConfigError, Settings, make_step
from autotune.runtime import support

pytestmark = pytest.mark.filterwarnings("error::autotune.errors.AutotuneWarning")
FUSED = Settings(fused_optimizer=True)
OPTIMIZERS = {
    "adam": partial(optim.Adam, lr=0.01, weight_decay=0.1, amsgrad=True),
    "adamw": partial(optim.AdamW, lr=0.01),
    "sgd": partial(optim.SGD, lr=0.01),
    "nesterov": partial(optim.SGD, lr=0.01, momentum=0.9, nesterov=True),
    "adagrad": partial(optim.Adagrad, lr=0.01),
}


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def regress(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


def batches(count, shape=(4,)):
    return [(torch.randn(6, *shape), torch.randn(6, 1)) for _ in range(count)]


def twins(optimizer="adamw", make=mlp):
    model = make()
    other = copy.deepcopy(model)
    build = OPTIMIZERS.get(optimizer, optimizer)
    return model, build(model.parameters()), other, build(other.parameters())


def plain_update(model, optimizer, *group, clip_norm=None):
    optimizer.zero_grad()
    (sum(regress(model, batch) for batch in group) / len(group)).backward()
    norm = clip_norm and nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
    optimizer.step()
    return norm


def assert_same_weights(model, other, tolerance=1e-5):
    assert_close(model.state_dict(), other.state_dict(), atol=tolerance, rtol=0)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_matches_a_plain_loop_through_freezing_and_a_new_rate(name, fused):
    model, optimizer, other, plain = twins(name)
    step = make_step(model, optimizer, Settings(fused_optimizer=fused), step=regress)
    for number, batch in enumerate(batches(12)):
        for each, its_optimizer in ((model, optimizer), (other, plain)):
            each[0].requires_grad_(number not in (0, 1, 6, 7))
            its_optimizer.param_groups[0]["lr"] = 0.01 if number < 4 else 0.03
        expected = regress(other, batch).detach()
        assert_close(step(batch), expected)
        plain_update(other, plain, batch)
    assert_same_weights(model, other)


@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    "schedule",
    [
        partial(lr_scheduler.StepLR, step_size=2, gamma=0.5),
        partial(lr_scheduler.OneCycleLR, max_lr=0.05, total_steps=10),
    ],
)
def test_the_warm_up_multiplies_the_schedulers_rate(schedule, fused):
    model, optimizer, other, plain = twins()
    schedulers = schedule(optimizer), schedule(plain)
    settings = Settings(warmup_steps=5, fused_optimizer=fused)
    step, group = make_step(model, optimizer, settings, step=regress), plain.param_groups[0]
    for number, batch in enumerate(batches(8), 1):
        step(batch)
        rate = group["lr"]
        assert optimizer.param_groups[0]["lr"] == rate
        group["lr"] = rate * min(1, number / 5)
        plain_update(other, plain, batch)
        group["lr"] = rate
        for scheduler in schedulers:
            scheduler.step()
    assert_same_weights(model, other)


def test_accumulation_and_flush_update_with_the_clipped_mean_gradient():
    model, optimizer, other, plain = twins("sgd")
    step = make_step(model, optimizer, Settings(accumulate=3), step=regress, clip_norm=0.5)
    assert step.grad_norm is None
    for group in (batches(3), batches(2), batches(3), batches(1)):
        for number, batch in enumerate(group, 1):
            assert_close(step(batch), regress(other, batch).detach())
            assert step.updated == (number == 3)
        assert step.flush() == step.updated == (len(group) < 3)
        assert_close(step.grad_norm, plain_update(other, plain, *group, clip_norm=0.5))
        assert_same_weights(model, other)


def test_sparse_gradients_accumulate_and_turn_fusing_off():
    model, optimizer, other, plain = twins("sgd", lambda: nn.EmbeddingBag(9, 1, sparse=True))
    with pytest.warns(AutotuneWarning, match="fused optimizer is off.*sparse"):
        step = make_step(model, optimizer, FUSED.replace(accumulate=2), step=regress)
    group = [(torch.randint(9, (6, 2)), target) for _, target in batches(2)]
    step(group[0]), step(group[1])
    plain_update(other, plain, *group)
    assert_same_weights(model, other)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", ["adamw", "nesterov", "adagrad"])
def test_fp16_skips_an_overflow_even_in_the_first_step(name, fused):
    model, optimizer, other, plain = twins(name)
    settings = Settings(autocast="fp16", fused_optimizer=fused)
    step = make_step(model, optimizer, settings, step=regress)
    step.load_state_dict({"updates": 0, "scaler": {**step.state_dict()["scaler"], "scale": 256.0}})
    step((torch.randn(6, 4), torch.full((6, 1), 1e6)))
    assert_same_weights(model, other, 0)
    assert step.state_dict()["scaler"]["scale"] == 128
    for batch in batches(3):
        step(batch)
        plain_update(other, plain, batch)
    assert_same_weights(model, other, 2e-3)


@pytest.mark.parametrize("settings", [FUSED, Settings(autocast="fp16"), Settings(accumulate=2)])
def test_step_hooks_see_unscaled_gradients_at_every_update(settings):
    model, optimizer, other, plain = twins("sgd")
    step = make_step(model, optimizer, settings, step=lambda m, b: regress(m, b) / 100)
    seen, (batch,) = [], batches(1)
    optimizer.register_step_pre_hook(lambda *_: seen.append(model[2].bias.grad.clone()))
    for _ in range(4):
        step(batch)
    plain_update(other, plain, batch)
    assert len(seen) == 4 // settings.accumulate
    assert_close(seen[0] * 100, other[2].bias.grad, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("load_first", [True, False])
@pytest.mark.parametrize("name", ["adamw", "nesterov", "adagrad"])
@pytest.mark.parametrize("convolution", [nn.Conv2d, nn.Conv3d])
def test_channels_last_and_fusing_continue_a_plain_checkpoint(convolution, name, load_first):
    def make():
        return nn.Sequential(convolution(3, 4, 2), nn.Tanh(), nn.Flatten(), nn.Linear(4, 1))

    model, optimizer, other, plain = twins(name, make)
    shape = other[0].weight.shape[1:]
    for batch in batches(2, shape):
        plain_update(other, plain, batch)

    def load():
        model.load_state_dict(other.state_dict())
        optimizer.load_state_dict(through_a_file(plain.state_dict()))

    if load_first:
        load()
    step = make_step(model, optimizer, FUSED.replace(channels_last=True), step=regress)
    if not load_first:
        load()
    for batch in batches(3, shape):
        step(batch)
        plain_update(other, plain, batch)
    assert model[0].weight.stride(1) == 1
    assert_same_weights(model, other)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_checkpoint_continues_without_autotune(name):
    model, optimizer, other, plain = twins(name)
    step = make_step(model, optimizer, FUSED, step=regress)
    for batch in batches(3):
        step(batch)
    saved = through_a_file(optimizer.state_dict())
    assert saved["param_groups"] == plain.state_dict()["param_groups"]
    other.load_state_dict(model.state_dict())
    plain.load_state_dict(saved)
    for batch in batches(3):
        step(batch)
        plain_update(other, plain, batch)
    assert_same_weights(model, other)


def test_resuming_continues_the_warm_up_and_the_scaler():
    model, optimizer, other, resumed = twins()
    settings = FUSED.replace(warmup_steps=20, autocast="fp16")
    step = make_step(model, optimizer, settings, step=regress)
    later = make_step(other, resumed, settings, step=regress)
    for batch in batches(6):
        step(batch)
    for source, target in ((model, other), (optimizer, resumed), (step, later)):
        target.load_state_dict(through_a_file(source.state_dict()))
    for batch in batches(4):
        step(batch), later(batch)
    assert step.state_dict() == later.state_dict()
    assert_same_weights(model, other, 0)


def test_results_are_detached_and_safe_to_keep():
    def with_metrics(model, batch):
        return {"loss": regress(model, batch), "bias": model[2].bias, "name": "train"}

    model, optimizer, other, _ = twins()
    result = make_step(model, optimizer, Settings(), step=with_metrics)(*batches(1))
    assert not result["loss"].requires_grad and result["name"] == "train"
    assert_close(result["bias"], other[2].bias.detach())


@pytest.mark.parametrize("loss", [nn.MSELoss, nn.MSELoss(), nn.functional.mse_loss])
def test_a_loss_stands_in_for_the_step(loss):
    model, optimizer, other, _ = twins()
    (batch,) = batches(1)
    step = make_step(model, optimizer, Settings(), loss=loss)
    assert_close(step(batch), regress(other, batch).detach())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give `step` or `loss`"),
        ({"step": regress, "loss": nn.MSELoss}, "Keep one"),
        ({"step": lambda model, batch: model(batch[0])}, r"shape \(6, 1\)"),
        ({"step": lambda model, batch: regress(model, batch).item()}, "returned float"),
    ],
)
def test_a_wrong_step_is_explained(options, message):
    model, optimizer, *_ = twins()
    with pytest.raises(ConfigError, match=message):
        make_step(model, optimizer, Settings(), **options)(*batches(1))


def test_ignoring_the_scaled_rate_warns():
    model, optimizer, *_ = twins()
    settings = Settings(lr=0.02, lr_scale=2, batch_scale=4)
    with pytest.warns(AutotuneWarning, match="optimizer still has 0.01"):
        make_step(model, optimizer, settings, step=regress)
    scheduler = lr_scheduler.LinearLR(optimizer, 0.5)
    autotune.scale_lr(optimizer, settings, [scheduler])
    make_step(model, optimizer, settings, step=regress)


def test_apply_sets_what_is_given_and_leaves_the_rest():
    backends = torch.backends
    autotune.apply(Settings(num_threads=2, tf32=True, cudnn_benchmark=True))
    autotune.apply(Settings())
    assert torch.get_num_threads() == 2
    assert backends.cuda.matmul.allow_tf32 and backends.cudnn.benchmark
    assert torch.get_float32_matmul_precision() == "high"


def test_autocast_round_a_whole_loop_sees_new_weights():
    layer, inputs = nn.Linear(1, 1, bias=False), torch.ones(1, 1)
    with autotune.autocast(Settings(autocast="bf16")):
        assert layer(inputs).dtype == torch.bfloat16
        nn.init.constant_(layer.weight, 3)
        assert layer(inputs).item() == 3
    with autotune.autocast(Settings()):
        assert layer(inputs).dtype == torch.float32


def test_cuda_settings_train_on_a_laptop_with_one_message(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    settings = FUSED.replace(device="cuda:1", cuda_graph=True, pin_memory=True, cache="device")
    settings = settings.replace(autocast="fp16", tf32=True, batch_size=2)
    model, optimizer, *_ = twins()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader = autotune.make_loader(torch.utils.data.TensorDataset(*batches(1)[0]), settings)
        step = make_step(model, optimizer, settings, step=regress)
        with autotune.autocast(settings):
            assert all(step(batch).isfinite() for batch in loader)
    (message,) = [str(warning.message) for warning in caught]
    assert "device: cpu" in message and "no cuda:1 device" in message


WITHOUT_A_COMPILER = """
import torch, autotune
for mode in ("default", "traced"):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    settings = autotune.Settings(compile=mode)
    step = autotune.make_step(model, optimizer, settings, step=lambda m, x: (m(x) * 2).sum())
    for _ in range(5):
        step(torch.ones(1, 1))
    print(model.weight.item(), step.problem)
"""


def test_a_missing_compiler_is_named_and_costs_no_step(tmp_path, recording_torch):
    missing = {"CXX": str(tmp_path / "c++"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", WITHOUT_A_COMPILER]
    run = subprocess.run(command, env=os.environ | missing, capture_output=True, text=True)
    expected = "-10.0 no working C++ compiler was found. Install g++, or set CXX"
    assert run.stdout.splitlines() == [expected] * 2, run.stderr
    assert run.stderr.count("AutotuneWarning: ") == 2


def test_fp16_steps_aside_for_a_tensor_that_the_optimizer_does_not_own():
    model, _, other, _ = twins()
    step = make_step(
        model, optim.SGD(model[2].parameters(), 0), Settings(autocast="fp16"), step=regress
    )
    (batch,) = batches(1)
    with pytest.warns(AutotuneWarning, match="Autocast is off"):
        step(batch)
    regress(other, batch).backward()
    assert_close(model[0].bias.grad, other[0].bias.grad, atol=0.01, rtol=0.01)


def test_channels_last_waits_for_a_lazy_convolution():
    model = nn.Sequential(nn.LazyConv2d(4, 3), nn.Flatten())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    settings = Settings(channels_last=True)
    train = make_step(model, optimizer, settings, step=lambda model, x: model(x).mean())
    for _ in range(2):
        train(torch.randn(2, 3, 5, 5))
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert not model[0].weight.is_contiguous()


def test_torch_compile_is_off_where_dynamo_cannot_be_relied_on(monkeypatch):
    monkeypatch.setattr(support, "FIRST_RECORDING_TORCH", (99, 0))
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    settings = Settings(compile="default")
    with pytest.warns(AutotuneWarning, match=r"torch\.compile is off: .* needs torch 99\.0"):
        step = make_step(model, optimizer, settings, step=lambda m, x: m(x).sum())
    assert step(torch.ones(1, 1)) > step(torch.ones(1, 1))
