"""Camera-sized JPEG files, resized and then cropped at random: fine-tuning on a fast GPU.

The accelerator is emulated: the step sleeps for as long as a GPU would work.
"""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset
from torchvision import datasets, transforms

ACCELERATOR_SAMPLES_PER_S = 1000


def make_model() -> nn.Module:
    return nn.Linear(3, 10)


def make_dataset(files: int = 640) -> Dataset:
    folder = Path(tempfile.gettempdir()) / f"photos-{files}"
    for index in range(files):
        path = folder / str(index % 10) / f"{index}.jpg"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            noise = np.random.default_rng(index).integers(256, size=(60, 80, 3), dtype="uint8")
            part = path.with_suffix(f".{os.getpid()}")  # several ranks may write at once
            Image.fromarray(noise).resize((1280, 960)).save(part, "JPEG", quality=90)
            part.replace(path)
    crop = [transforms.Resize(256), transforms.RandomCrop(224), transforms.RandomHorizontalFlip()]
    prepare = transforms.Compose([*crop, transforms.ToTensor(), transforms.Normalize(0.5, 0.25)])
    return datasets.ImageFolder(folder, prepare)


def step(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    images, labels = batch
    time.sleep(len(images) / ACCELERATOR_SAMPLES_PER_S)
    return F.cross_entropy(model(images[:, :, 0, 0]), labels)
