"""Five narrow layers on 8,000 rows: the time goes to launching tiny kernels."""

import torch
from torch import nn
from torch.utils.data import TensorDataset


def make_model(width: int = 100) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs in (8, width, width, width):
        layers += [nn.Linear(inputs, width), nn.PReLU()]
    return nn.Sequential(*layers, nn.Linear(width, 1))


def make_dataset(rows: int = 8_000) -> TensorDataset:
    rng = torch.Generator().manual_seed(0)
    x = torch.randn(rows, 8, generator=rng)
    y = (x[:, :4] * x[:, 4:]).sin().sum(1, keepdim=True)
    return TensorDataset(x, y + 0.05 * torch.randn(rows, 1, generator=rng))


def step(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    x, y = batch
    return nn.functional.mse_loss(model(x), y)
