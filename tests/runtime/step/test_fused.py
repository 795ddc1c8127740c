"""A fused kernel walks raw memory. It stays right, or steps aside."""

import types
import warnings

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
