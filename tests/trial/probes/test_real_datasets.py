"""Datasets of real libraries, and loaders of unusual kinds, as the inspection judges them."""

import itertools
import os
import sys

import libraries
import numpy as np
import pytest
import torch
from jobs import Rows
from torch.utils.data import DataLoader, Sampler

import autotune
from autotune import Settings
from autotune.measure import requests
from autotune.trial.handlers import answer

BASELINE = Settings(batch_size=8)
VALUES = np.arange(64) / 64


class Table(Rows):
    def __init__(self, table, read):
        super().__init__()
        self.table, self.read = table, read

    def value(self, index):
        return self.read(self.table, index)


def from_pandas():
    import pandas as pd

    frame = pd.DataFrame({"x": VALUES, "name": list(map(str, VALUES)), "kind": ["a", "b"] * 32})
    return Table(frame.astype({"kind": "category"}), lambda t, i: t.iloc[i]["x"] + 0 * t.x[i])


def from_polars():
    import polars as pl

    return Table(pl.DataFrame({"x": VALUES}), lambda table, index: table.row(index)[0])


def from_arrow():
    import pyarrow as pa

    return Table(pa.table({"x": VALUES}), lambda table, index: table["x"][index].as_py())


def from_hugging_face():
    from datasets import Dataset

    return Table(Dataset.from_dict({"x": VALUES}), lambda table, index: table[index]["x"])


def from_memory_map():
    np.save("rows.npy", VALUES)
    return Table(np.load("rows.npy", mmap_mode="r"), np.take)


def from_hdf5():
    import h5py

    with h5py.File("rows.h5", "w") as file:
        file["x"] = VALUES
    return Table(h5py.File("rows.h5"), lambda file, index: file["x"][index])


class Lmdb(Rows):
    def __init__(self):
        import lmdb

        super().__init__()
        self.environment = None
        with lmdb.open("rows.lmdb") as environment, environment.begin(write=True) as writing:
            for index, value in enumerate(VALUES):
                writing.put(b"%d" % index, b"%f" % value)

    def value(self, index):
        import lmdb

        self.environment = self.environment or lmdb.open("rows.lmdb", readonly=True, lock=False)
        with self.environment.begin() as reading:
            return float(reading.get(b"%d" % index))


class SharedPosition(Rows):
    def __init__(self):
        super().__init__()
        VALUES.tofile("rows.bin")
        self.file = os.fdopen(os.open("rows.bin", os.O_RDONLY), "rb", 0)

    def value(self, index):
        self.file.seek(8 * index)
        return np.frombuffer(self.file.read(8))[0]


@pytest.mark.parametrize(
    "dataset",
    [from_pandas, from_polars, from_arrow, from_hugging_face, from_memory_map, from_hdf5, Lmdb],
)
def test_reading_a_table_changes_nothing_so_it_gets_a_cache(workload, dataset):
    job = workload(dataset=dataset)
    assert answer(job, requests.InspectData(BASELINE, 0.1)).no_cache == ""
    assert (
        answer(
            job, requests.MeasureThroughput(BASELINE.replace(cache="memory"), 0.02)
        ).samples_per_s
        > 0
    )


@pytest.mark.parametrize("dataset", [from_pandas, from_hugging_face, from_memory_map, Lmdb])
def test_workers_run_after_our_own_reading(workload, dataset):
    job, settings = workload(dataset=dataset), BASELINE.replace(num_workers=2)
    assert answer(job, requests.InspectData(BASELINE, 0.1)).no_workers == ""
    assert answer(job, requests.InspectWorkers(settings, 0, False)).problem == ""
    assert answer(job, requests.MeasureThroughput(settings, 0.02)).samples_per_s > 0


@pytest.mark.slow
def test_the_users_own_unsafe_workers_are_named_and_never_passed(tmp_path, monkeypatch):
    from jobs import mlp, regress

    monkeypatch.chdir(tmp_path)
    keys = {"model": mlp, "dataset": SharedPosition, "step": regress, "progress": False}
    pins = {"compile": "none", "batch_size": 8}
    result = autotune.search(
        **keys, baseline={"batch_size": 8, "num_workers": 2}, search=pins, budget=5
    )
    assert result.settings.num_workers == 0 and "reads wrong data today" in str(result.notes)


class Endless(Sampler):
    def __iter__(self):
        return itertools.cycle(range(64))


class Doubling(DataLoader):
    def __iter__(self):
        return ([2 * x, y] for x, y in super().__iter__())


class MerelyIterable:
    def __iter__(self):
        return iter(DataLoader(Rows(), 8))


@pytest.mark.parametrize(
    "loader",
    [lambda: DataLoader(Rows(), 8, sampler=Endless()), lambda: Doubling(Rows(), 8), MerelyIterable],
)
def test_an_unusual_loader_is_timed_with_its_own_batches(workload, loader):
    job = workload(dataset=loader)
    settings = Settings(**answer(job, requests.DescribeJob(Settings())).implied)
    answer(job, requests.InspectData(settings, 0.1))
    assert answer(job, requests.MeasureThroughput(settings, 0.02)).samples_per_s > 0
    torch.testing.assert_close(job.batches(settings, 1)[0], next(iter(loader())))


@pytest.mark.parametrize("changes", [{"cache": "memory"}, {"num_workers": 1}])
def test_graphs_are_batched_as_pytorch_geometric_does(changes):
    data = libraries.require("torch_geometric.data")
    graphs = [data.Data(torch.randn(n, 2), torch.randint(n, (2, 5))) for n in range(2, 18)]
    collate = data.Batch.from_data_list
    loader = autotune.make_loader(graphs, BASELINE.replace(**changes), collate_fn=collate)
    for _ in range(2):
        for ours, theirs in zip(loader, DataLoader(graphs, 8, collate_fn=collate), strict=True):
            torch.testing.assert_close(ours.to_dict(), theirs.to_dict())
    assert not loader.cache_problem


def test_a_slow_sampler_is_told_from_slow_reading(workload):
    class Slow(Sampler):
        def __len__(self):
            return 64

        def __iter__(self):
            return (index for index in range(64) if sum(range(200_000)))

    facts = answer(
        workload(dataset=lambda: DataLoader(Rows(), 8, sampler=Slow())),
        requests.InspectData(BASELINE, 0.2),
    )
    assert facts.sampler_s > 5 * (facts.sample_s + facts.collate_s)


@pytest.mark.parametrize("line", ["import accelerate", "from accelerate import Accelerator"])
def test_a_job_that_imports_accelerate_is_known_to_need_a_dataloader(workload, tmp_path, line):
    (tmp_path / "own_loop.py").write_text(f"{line}\nfrom jobs import mlp\n")
    job = workload(model=f"{tmp_path}/own_loop.py:mlp", loop="own")
    try:
        assert answer(job, requests.DescribeJob(BASELINE)).accelerate
    finally:
        sys.modules.pop("own_loop", None)
