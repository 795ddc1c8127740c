"""Microscope frames simulated on the fly: no disk, and all the cost in the loader's workers.

With `one_core=True` every worker confines itself to a single core, as some OpenMP
runtimes do after a fork. More workers then add nothing until their affinity is restored.
"""

import os

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset


class SimulatedFrames(Dataset):
    def __init__(self, count: int, side: int, emitters: int) -> None:
        self.count, self.side, self.emitters = count, side, emitters

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        axis = torch.arange(float(self.side))
        x, y = torch.rand(2, self.emitters, 1, 1) * self.side
        distance = (axis[:, None] - y) ** 2 + (axis - x) ** 2
        photons = torch.poisson(10 + 80 * torch.exp(-distance / 6).sum(0))
        return photons[None] / 100, torch.exp(-distance.clamp(max=30)).sum(0)[None]


def _confine_to_one_core() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def make_model(channels: int = 48) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs in (1, channels, channels, channels):
        layers += [nn.Conv2d(inputs, channels, 3, padding=1), nn.ELU()]
    return nn.Sequential(*layers, nn.Conv2d(channels, 1, 1))


def make_dataset(count: int = 65_536, side: int = 40, one_core: bool = False) -> Dataset:
    if one_core:
        os.register_at_fork(after_in_child=_confine_to_one_core)
    return SimulatedFrames(count, side, emitters=25)


def step(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    frames, targets = batch
    return F.mse_loss(model(frames), targets)
