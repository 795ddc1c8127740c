"""A fused kernel walks raw memory. It stays right, or steps aside."""

import types
import warnings

import fused_kernels
import pytest
import torch
from torch import nn
from twins import adam, convnet, data, follows, mlp, mse, same_training, sgd

import autotune

FUSED = autotune.Settings(fused_optimizer=True)


def through_numpy(model, optimizer, index):
    if index == 12:
        for p in model.parameters():
            p.data = torch.from_numpy(p.detach().numpy().copy())


def test_replaced_parameters_are_the_ones_updated():

    def change(model, optimizer, index):
        if index == 12:
            model[2] = nn.Linear(8, 1)
            optimizer.param_groups[0]["params"] = list(model.parameters())

    same_training(follows(mse, change, mlp, adam), FUSED)


def test_a_wrapper_under_a_scheduler_still_runs():

    def script(make):
        model = mlp()
        optimizer, mask = adam(model), (torch.rand(8, 4) > 0.5).float()
        inner = optimizer.step

        def masked(self):
            inner()
            model[0].weight.data.mul_(mask)

        optimizer.step = types.MethodType(masked, optimizer)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 12)
        train = make(model, optimizer, mse)
        for batch in data():
            train(batch)
            scheduler.step()
        return model

    same_training(script, FUSED)


def test_state_follows_a_parameter_that_is_laid_out_anew():
    script = follows(mse, through_numpy, convnet, adam)
    same_training(script, FUSED.replace(channels_last=True), 1e-3)


def test_a_sliced_parameter_is_updated_where_it_is():

    def make_model():
        model = mlp()
        model[0].weight = nn.Parameter(torch.randn(8, 8)[:, :4])
        return model

    same_training(follows(mse, None, make_model, adam), FUSED)


def test_bf16_weights_all_move():
    make_model = lambda: nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 1)).bfloat16()
    step = lambda model, batch: mse(model, [batch[0].bfloat16(), batch[1]])
    same_training(follows(step, None, make_model), FUSED, 0.02)


def transposing(optimizer, *_):
    p = optimizer.param_groups[0]["params"][0]
    p.grad = (p.grad * 0.5).t().contiguous().t()


CHANGES = {
    "hook_sets_a_gradient": lambda m, o: o.register_step_pre_hook(transposing),
    "sliced_later": lambda m, o: setattr(m[0].weight, "data", m[0].weight.data.repeat(1, 2)[:, :4]),
    "state_laid_out_anew": lambda m, o: o.state[m[0].weight].update(
        {k: v.t().contiguous().t() for k, v in o.state[m[0].weight].items() if v.dim() == 2}
    ),
    "dampening": lambda m, o: o.param_groups[0].update(dampening=0.5),
    "maximize": lambda m, o: o.param_groups[0].update(maximize=True, lr=1e-3),
    "listed_twice": lambda m, o: o.param_groups[0]["params"].append(m[0].weight),
    "own_step": lambda m, o: setattr(o, "step", lambda: None),
}
OPTIMIZERS = {
    "adam": adam,
    "sgd": lambda model: torch.optim.SGD(model.parameters(), 0.01, 0.9),
    "adagrad": lambda model: torch.optim.Adagrad(model.parameters(), 0.01),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_in_mid_run(name, optimizer):
    def change(model, optimizer, index):
        return index == 8 and CHANGES[name](model, optimizer)

    same_training(follows(mse, change, mlp, OPTIMIZERS[optimizer]), FUSED)


def trained(make_optimizer, settings=FUSED, change=None, make_model=mlp, step=mse, tolerance=1e-4):
    """Require the same training as plain PyTorch's, and return the tuned run's updater."""
    script = follows(step, change, make_model, make_optimizer)
    return same_training(script, settings, tolerance)[0]._updater


def first_weight(updater):
    return updater.optimizer.param_groups[0]["params"][0]


def observe(model, optimizer, index):
    if index == 0:
        optimizer.register_step_post_hook(lambda *_: None)


@pytest.mark.parametrize("change", [None, observe])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_kernel_makes_the_updates_and_the_groups_keep_their_flags(name, change, monkeypatch):
    fused_updates = fused_kernels.watch(monkeypatch)
    updater = trained(OPTIMIZERS[name], change=change)
    assert fused_updates(first_weight(updater)) == (23 if name == "adam" else 24)
    assert updater.fused.has_passed and not updater.optimizer.param_groups[0]["fused"]


@pytest.mark.parametrize("change", [None, observe])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    "fault", [fused_kernels.too_fast, lambda options: {**options, "lr": torch.nan}]
)
def test_a_wrong_kernel_never_moves_a_weight(fault, name, change, monkeypatch):
    fused_updates = fused_kernels.watch(monkeypatch, fault)
    updater = trained(OPTIMIZERS[name], change=change, tolerance=0)
    assert fused_updates(first_weight(updater)) == 0
    assert "not that of your optimizer" in updater.fused.problem and not updater.fused.has_passed


def test_a_kernel_that_would_not_skip_an_overflow_is_refused(monkeypatch):
    fused_kernels.watch(monkeypatch, lambda options: {**options, "found_inf": None})
    model = mlp()
    train = autotune.make_step(model, sgd(model), FUSED.replace(autocast="fp16"), step=mse)
    with pytest.warns(autotune.AutotuneWarning, match="not that of your optimizer"):
        train([torch.randn(4, 4), torch.full((4, 1), 1e6)])
    assert all(p.isfinite().all() for p in model.parameters())


def test_a_kernel_that_is_wrong_only_in_a_graph_is_refused(double, monkeypatch):
    def fault(options):
        return fused_kernels.too_fast(options) if torch.is_tensor(options["lr"]) else options

    fused_kernels.watch(monkeypatch, fault)
    updater = trained(adam, double.replace(fused_optimizer=True))
    assert "not that of your optimizer" in updater.fused.problem


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD, torch.optim.Adagrad])
def test_a_tensor_rate_is_followed(kind, monkeypatch):
    fused_updates = fused_kernels.watch(monkeypatch)
    updater = trained(
        lambda model: kind(model.parameters(), torch.tensor(0.02)),
        change=lambda model, optimizer, index: optimizer.param_groups[0]["lr"].mul_(0.9),
    )
    assert fused_updates(first_weight(updater)) >= 23


def test_a_group_may_mix_types(monkeypatch):
    def make_model():
        model = mlp()
        model[0].gain = nn.Parameter(torch.ones(1, dtype=torch.float64))
        return model

    def step(model, batch):
        return mse(model, batch) * model[0].gain.float().sum()

    fused_updates = fused_kernels.watch(monkeypatch)
    updater = trained(adam, make_model=make_model, step=step)
    assert {fused_updates(p) for p in updater.optimizer.param_groups[0]["params"]} == {23}


def test_a_compiled_optimizer_step_still_trains(recording_torch):
    def compile_step(model, optimizer, index):
        if index == 4:
            optimizer.step = torch.compile(optimizer.step, backend="eager")

    trained(adam, change=compile_step)


@pytest.mark.cuda
@pytest.mark.parametrize("graph", [False, True])
def test_fp16_does_not_wait_for_the_gpu_and_saves_its_counts_on_the_cpu(graph):
    model = mlp()
    optimizer = adam(model)
    settings = FUSED.replace(device="cuda", autocast="fp16", cuda_graph=graph)
    train = autotune.make_step(model, optimizer, settings, step=mse)
    train.load_state_dict({"updates": 0, "scaler": {**train.state_dict()["scaler"], "scale": 64.0}})
    batches = [[x.cuda(), y.cuda()] for x, y in data(12)]
    batches[9][1].fill_(1e6)
    for batch in batches[:8]:
        train(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in batches[8:]:
            train(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    counts = [state["step"] for state in optimizer.state_dict()["state"].values()]
    assert {(count.device.type, float(count)) for count in counts} == {("cpu", 11.0)}
    assert bool(train._updater._recorded) == graph
    assert all(p.isfinite().all() for p in model.parameters())


def test_a_patch_on_the_optimizers_class_still_runs(monkeypatch):
    calls, step = [], torch.optim.Adam.step
    model = mlp()
    train = autotune.make_step(model, adam(model), FUSED, step=mse)
    for index, batch in enumerate(data(8)):
        if index == 4:
            monkeypatch.setattr(torch.optim.Adam, "step", lambda self: calls.append(step(self)))
        train(batch)
    assert len(calls) == 4


def test_a_model_in_eval_mode_is_named_once_if_that_matters():
    for layer, count in ((nn.Dropout(0.1), 1), (nn.Tanh(), 0)):
        model = nn.Sequential(layer, nn.Linear(4, 1)).eval()
        train = autotune.make_step(model, sgd(model), FUSED, step=mse)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            list(map(train, data(3)))
        assert sum("model.train()" in str(each.message) for each in caught) == count
