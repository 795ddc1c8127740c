"""Compressed 3-D scans. One `__getitem__` reads a whole scan, and cuts a random patch from it.

The accelerator is emulated: the step sleeps for as long as a GPU would work.
"""

import random
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

ACCELERATOR_SAMPLES_PER_S = 400


class Patches(Dataset):
    def __init__(self, paths: list[Path], side: int = 48) -> None:
        self.paths, self.side = paths, side

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        with np.load(self.paths[index]) as scan:
            image, mask = scan["image"], scan["mask"]
        corner = [random.randrange(length - self.side) for length in image.shape]
        patch = tuple(slice(start, start + self.side) for start in corner)
        image[patch] += random.randint(-20, 20)  # in place: a cache must not keep this
        return torch.from_numpy(image[patch] / np.float32(1000))[None], torch.from_numpy(
            mask[patch].copy()
        )


def make_model() -> nn.Module:
    return nn.Linear(48, 48)


def make_dataset(scans: int = 96) -> Dataset:
    folder = Path(tempfile.gettempdir()) / "scans"
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{index}.npz" for index in range(scans)]
    for index, path in enumerate(paths):
        if not path.exists():
            image = np.random.default_rng(index).normal(0, 200, (96, 128, 128)).astype("int16")
            np.savez_compressed(path, image=image, mask=(image > 300).astype("uint8"))
    return Patches(paths)


def step(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    image, mask = batch
    time.sleep(len(image) / ACCELERATOR_SAMPLES_PER_S)
    return nn.functional.mse_loss(model(image[:, 0, 0]), mask[:, 0].float())
