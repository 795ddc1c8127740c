"""torchvision's ResNet on JPEG files with random crops: the everyday vision job."""

import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.utils.data import ConcatDataset, Dataset
from torchvision import datasets, models, transforms


def make_model(name: str = "resnet50") -> nn.Module:
    return models.get_model(name, num_classes=10)


def make_dataset(files: int = 500, repeats: int = 100, side: int = 224) -> Dataset:
    folder = Path(tempfile.gettempdir()) / f"jpeg-classes-{files}"
    for index in range(files):
        path = folder / str(index % 10) / f"{index}.jpg"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            grain = 8 + 8 * (index % 10)
            noise = np.random.default_rng(index).integers(256, size=(grain, grain, 3), dtype="u1")
            part = path.with_suffix(f".{os.getpid()}")  # several ranks may write at once
            Image.fromarray(noise).resize((500, 375)).save(part, "JPEG", quality=90)
            part.replace(path)
    crop = [transforms.RandomResizedCrop(side), transforms.RandomHorizontalFlip()]
    prepare = transforms.Compose([*crop, transforms.ToTensor(), transforms.Normalize(0.5, 0.25)])
    return ConcatDataset([datasets.ImageFolder(folder, prepare)] * repeats)


def step(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    images, labels = batch
    return F.cross_entropy(model(images), labels)
