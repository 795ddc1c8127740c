"""The caches for data that cannot simply be kept as it is.

    python benchmarks/caching.py

MONAI: `photo_crops` with `cache: prefix`, in turns with MONAI's CacheDataset set up by hand, each
at its best number of workers. The accelerator is emulated.
Disk: a new process's first two epochs of `parquet_landmarks`, loader alone, from the disk cache and
from its files, which the system has in memory.
Memory: what `cache: prefix` adds to a process and its two workers, over the bytes that it keeps.
"""

import os
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from statistics import median

import contest
import psutil
import torch
import train
import yardstick
from contest import Contender, ratios, spread
from torch.utils.data import DataLoader, Subset
from yardstick import Job, Run

import autotune

CORES = len(os.sched_getaffinity(0))
WORKERS, ROUNDS = sorted({0, CORES - 1, CORES}), 7
PHOTO_BYTES = 256 * 341 * 3  # once it is resized


def by_monai(job: Job, workers: int) -> Run:
    import numpy as np
    from monai import data, transforms
    from PIL import Image

    photos = job.make_dataset()
    resize, *random_part = photos.transform.transforms
    augment = type(photos.transform)(random_part)

    class Augment(transforms.Randomizable, transforms.Transform):
        def __call__(self, sample: tuple) -> tuple:
            return augment(Image.fromarray(sample[0])), sample[1]

    def read(sample: dict) -> tuple:
        return np.asarray(resize(photos.loader(sample["path"]))), sample["label"]

    rows = [{"path": path, "label": label} for path, label in photos.samples]
    steps = transforms.Compose([transforms.Lambda(read, track_meta=False), Augment()], False)
    job.make_dataset = lambda: data.CacheDataset(rows, steps, progress=False, copy_cache=False)
    return yardstick.start(job, yardstick.parse(f"workers={workers} threads=1"))


def against_monai() -> str:
    job = Job(contest.CONFIGS / "photo_crops.yaml")
    contest.isolated(lambda: len(job.make_dataset()))
    with ExitStack() as stack:
        contenders = {}
        for count in WORKERS:
            workers = {"num_workers": count, "persistent_workers": bool(count)}
            ours = autotune.Settings(cache="prefix", num_threads=1, **workers)
            builders = {"ours": partial(train.start, job, ours)}
            builders["monai"] = partial(by_monai, job, count)
            for name, build in builders.items():
                contenders[f"{name} {count}"] = stack.enter_context(Contender(build))
        rates = contest.interleave(contenders, ROUNDS, 1.0)
    best = [
        max((rates[f"{name} {count}"] for count in WORKERS), key=median)
        for name in ("ours", "monai")
    ]
    return spread(ratios(*best))


def two_epochs_s(job: Job, cache: str) -> list[float]:
    torch.set_num_threads(1)
    dataset = job.make_dataset()
    settings = autotune.Settings(batch_size=64, cache=cache)
    make_loader = autotune.make_loader
    times = [time.perf_counter()]
    loader = DataLoader(dataset, 64) if cache == "none" else make_loader(dataset, settings)
    for _ in range(2):
        for _ in loader:
            pass
        times.append(time.perf_counter())
    return [ended - began for began, ended in pairwise(times)]


def from_disk() -> list[list[str]]:
    job = Job(contest.CONFIGS / "parquet_landmarks.yaml")
    files, disk = (partial(two_epochs_s, job, cache) for cache in ("none", "disk"))
    contest.isolated(disk)
    rounds = [ratios(contest.isolated(files), contest.isolated(disk)) for _ in range(ROUNDS)]
    return [
        [f"{name} epoch from disk, over the files", spread(speeds), "10x"]
        for name, speeds in zip(("First", "Second"), zip(*rounds))
    ]


def _tree_bytes() -> int:
    here = psutil.Process()
    return sum(each.memory_full_info().pss for each in (here, *here.children(recursive=True)))


def second_epoch(rows: int, cache: str) -> tuple[int, float]:
    """The memory of the whole process tree at its end, and the time of both epochs."""
    photos = Job(contest.CONFIGS / "photo_crops.yaml").make_dataset()
    settings = autotune.Settings(
        batch_size=4, cache=cache, num_workers=2, persistent_workers=True, num_threads=1
    )
    loader, began = autotune.make_loader(Subset(photos, range(rows)), settings), time.perf_counter()
    for _ in range(2):
        for _ in loader:
            pass
    return _tree_bytes(), time.perf_counter() - began


def memory() -> list[list[str]]:
    plain, small, large = (
        contest.isolated(partial(second_epoch, rows, cache))
        for rows, cache in ((640, "none"), (64, "prefix"), (640, "prefix"))
    )
    grown = large[0] - plain[0]
    return [
        ["Memory over the kept bytes", f"{grown / (640 * PHOTO_BYTES):.2f}x", "1.1x at most"],
        ["Memory at ten times the rows", f"{large[0] / small[0]:.1f}x", "10x at most"],
        ["Time at ten times the rows", f"{large[1] / small[1]:.1f}x", "10x at most"],
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["AUTOTUNE_CACHE_DIR"] = folder
        rows = [["Speed over MONAI's CacheDataset", against_monai(), "1x"]]
        rows += [*from_disk(), *memory()]
    print(contest.markdown(["What", "Measured", "Target"], rows))
