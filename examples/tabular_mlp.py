"""A two-layer network on 100,000 rows: so small that a GPU loses to a CPU."""

import torch
from torch import nn
from torch.utils.data import TensorDataset


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(121, 64), nn.ReLU(), nn.Linear(64, 1))


def make_dataset(rows: int = 100_000) -> TensorDataset:
    rng = torch.Generator().manual_seed(0)
    x = torch.randn(rows, 121, generator=rng)
    hidden = torch.tanh(x @ torch.randn(121, 16, generator=rng) / 11)
    y = hidden @ torch.randn(16, 1, generator=rng) / 4
    return TensorDataset(x, y + 0.1 * torch.randn(rows, 1, generator=rng))


def step(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    x, y = batch
    return nn.functional.mse_loss(model(x), y)
