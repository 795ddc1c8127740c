"""3-D segmentation with heavy random augmentation on the CPU. Samples must never be cached."""

import math
import random

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset


def _block(inputs: int, outputs: int, kernel: tuple[int, int, int]) -> nn.Module:
    pad = (kernel[0] // 2, kernel[1] // 2, kernel[2] // 2)
    return nn.Sequential(
        nn.Conv3d(inputs, outputs, kernel, padding=pad, bias=False),
        nn.BatchNorm3d(outputs),
        nn.ReLU(),
    )


class PyramidNet(nn.Module):
    """Sums features from five scales at full resolution."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.stem = _block(1, channels, (1, 3, 3))
        self.scales = nn.ModuleList(_block(channels, channels, (1, 3, 3)) for _ in range(5))
        self.head = nn.Sequential(_block(channels, channels, (3, 1, 1)), nn.Conv3d(channels, 2, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        total = coarse = self.stem(x)
        for scale in self.scales:
            coarse = scale(F.max_pool3d(coarse, (1, 2, 2)))
            total = total + F.interpolate(coarse, size=total.shape[2:])
        return self.head(total)


class AugmentedVolumes(Dataset):
    def __init__(self, count: int, side: int) -> None:
        rng = torch.Generator().manual_seed(0)
        blobs = F.interpolate(torch.randn(count, 5, 8, 8, generator=rng), size=side, mode="bicubic")
        self.masks = (blobs > 0.3).float()
        self.images = blobs + 0.5 * torch.randn(blobs.shape, generator=rng)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        pair = torch.stack([self.images[index], self.masks[index]])
        if random.random() < 0.5:
            pair = pair.flip(random.choice((2, 3)))
        if random.random() < 0.5:
            angle = random.uniform(-math.pi / 2, math.pi / 2)
            cos, sin = math.cos(angle), math.sin(angle)
            turn = torch.tensor([[cos, -sin, 0], [sin, cos, 0]]).expand(2, 2, 3)
            grid = F.affine_grid(turn, list(pair.shape), align_corners=False)
            pair = F.grid_sample(pair, grid, align_corners=False)
        image = pair[:1]
        if random.random() < 0.5:
            image = F.avg_pool3d(image, (1, 5, 5), stride=1, padding=(0, 2, 2))
        return image * random.uniform(0.7, 1.3), (pair[1] > 0.5).long()


def make_model(channels: int = 18) -> nn.Module:
    return PyramidNet(channels)


def make_dataset(count: int = 256, side: int = 256) -> Dataset:
    return AugmentedVolumes(count, side)


def step(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    image, mask = batch
    return F.cross_entropy(model(image), mask)
