"""What the proof of `cache: memory` costs as each epoch starts.

    python benchmarks/proof.py [NAME ...]

Each dataset is built at a tenth of its size and whole. Two epochs fill and prove the cache. Then a
cached epoch and a plain DataLoader's are timed once, each training a two-layer perceptron
of width 256 with Adam, in batches of 32. The proof is the cached epoch's wait for its first batch.
"""

import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import contest
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import autotune

BATCH, WIDTH = 32, 256


class Array(Dataset):
    title, rows = "A 1 GiB array", 2**18

    def __init__(self, rows: int, _: Path) -> None:
        self.items = np.random.default_rng(0).random((rows, 1024), np.float32)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, row: int) -> torch.Tensor:
        values = self.items[row]
        return torch.from_numpy((values - values.mean()) / values.std())


class Records(Array):
    title, rows = "A million Python records", 10**6

    def __init__(self, rows: int, _: Path) -> None:
        self.items = [{"name": f"row {n}", "age": n % 90, "price": n / rows} for n in range(rows)]

    def __getitem__(self, row: int) -> torch.Tensor:
        record = self.items[row]
        return torch.tensor([len(record["name"]) / 10, record["age"] / 90, record["price"]])


class Files(Array):
    title, rows = "100,000 files", 10**5

    def __init__(self, rows: int, folder: Path) -> None:
        self.items = [str(folder / f"{row}.npy") for row in range(rows)]
        for row, path in enumerate(self.items):
            np.save(path, np.full(256, row / rows, np.float32))

    def __getitem__(self, row: int) -> torch.Tensor:
        return torch.from_numpy(np.load(self.items[row]))


def measure(kind: type[Array], rows: int) -> tuple[float, float, float]:
    """Return the seconds of the proof, of a cached epoch and of a plain one."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        dataset = kind(rows, Path(folder))
        model = nn.Sequential(nn.Linear(len(dataset[0]), WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))
        optimizer = torch.optim.Adam(model.parameters())

        def epoch(loader: Iterable[Any]) -> tuple[float, float]:
            began = time.perf_counter()
            first_s = 0.0
            for batch in loader:
                first_s = first_s or time.perf_counter() - began
                optimizer.zero_grad()
                (model(batch) - batch[:, :1]).square().mean().backward()
                optimizer.step()
            return first_s, time.perf_counter() - began

        settings = autotune.Settings(device="cpu", batch_size=BATCH, cache="memory")
        cached = autotune.make_loader(dataset, settings, shuffle=True)
        plain = DataLoader(dataset, BATCH, shuffle=True)
        for _ in range(2):
            sum(1 for _ in cached)
        if cached.cache_problem:
            raise RuntimeError(cached.cache_problem)
        proof_s, cached_s = epoch(cached)
        _, plain_s = epoch(plain)
    return proof_s, cached_s, plain_s


def main() -> None:
    table = []
    for kind in (Array, Records, Files):
        if sys.argv[1:] and kind.__name__.lower() not in sys.argv[1:]:
            continue
        tenth_s = contest.isolated(lambda kind=kind: measure(kind, kind.rows // 10))[0]
        proof_s, cached_s, plain_s = contest.isolated(lambda kind=kind: measure(kind, kind.rows))
        shares = [f"{proof_s / epoch_s:.1%}" for epoch_s in (cached_s, plain_s)]
        growth, gain = f"{proof_s / tenth_s:.1f}x", f"{plain_s / cached_s:.2f}x"
        table.append([kind.title, f"{proof_s:.2f} s", growth, *shares, gain])
    header = ["Data", "Proof", "Over a tenth", "Of a cached epoch", "Of a plain one", "Gain"]
    print(contest.markdown(header, table))


if __name__ == "__main__":
    main()
