"""One Parquet file per sample, parsed on every visit: deterministic, and worth caching."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset

POINTS, KEPT_POINTS, KEPT_FRAMES, SIGNS = 543, 42, 16, 20


def _write_clip(path: Path, index: int) -> None:
    rng = np.random.default_rng(index)
    frames = int(rng.integers(16, 48))
    pose = np.random.default_rng(index % SIGNS).normal(size=(POINTS, 3))
    xyz = (0.1 * pose + rng.normal(size=(frames, POINTS, 3))).reshape(-1, 3).astype("float32")
    columns = {"frame": np.repeat(np.arange(frames), POINTS), **dict(zip("xyz", xyz.T))}
    part = path.with_suffix(f".{os.getpid()}")  # several ranks may write at once
    pq.write_table(pa.table(columns), part)
    part.replace(path)


class LandmarkClips(Dataset):
    def __init__(self, files: list[Path]) -> None:
        self.files = files

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        table = pq.ParquetFile(self.files[index]).read(use_threads=False)
        xyz = np.stack([table[axis].to_numpy() for axis in "xyz"], 1).reshape(-1, POINTS, 3)
        frames = np.linspace(0, len(xyz) - 1, KEPT_FRAMES).astype(int)
        return torch.from_numpy(xyz[frames, :KEPT_POINTS].reshape(KEPT_FRAMES, -1)), index % SIGNS


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Linear(KEPT_POINTS * 3, 128),
        nn.GELU(),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(KEPT_FRAMES * 128, SIGNS),
    )


def make_dataset(count: int = 2_048) -> Dataset:
    folder = Path(tempfile.gettempdir()) / "landmark-clips"
    folder.mkdir(exist_ok=True)
    files = [folder / f"{index}.parquet" for index in range(count)]
    for index, path in enumerate(files):
        if not path.exists():
            _write_clip(path, index)
    return LandmarkClips(files)


def step(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    clips, signs = batch
    return F.cross_entropy(model(clips), signs)
