"""Builds datasets and loops from parts, and compares their batches with a plain DataLoader's.

For a long run, set AUTOTUNE_EXAMPLES to a few thousand.
"""

import os
import random
import tempfile
import types
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import scripts
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils import data

from autotune import Settings, make_loader
from autotune.runtime.data import witness

ROWS, BATCH, EPOCHS = 70, 8, 5
SHARED = types.SimpleNamespace(labels=None, generator=None, reads=0)


class InFiles:
    def __init__(self, folder):
        self.folder = folder
        for row in range(ROWS):
            self[row] = row

    def __getitem__(self, row):
        return int((self.folder / f"{row}.txt").read_text())

    def __setitem__(self, row, label):
        (self.folder / f"{row}.txt").write_text(str(label))


class InRecords:
    def __init__(self, _):
        self.records = [types.SimpleNamespace(labels=[row]) for row in range(ROWS)]

    def __getitem__(self, row):
        return self.records[row].labels[0]

    def __setitem__(self, row, label):
        self.records[row].labels[0] = label


HOMES = {
    "list": lambda _: list(range(ROWS)),
    "dict": lambda _: {row: row for row in range(ROWS)},
    "array": lambda _: np.arange(ROWS),
    "strided": lambda _: np.arange(3 * ROWS)[::-3],
    "tensor": lambda _: torch.arange(ROWS),
    "memmap": lambda folder: np.memmap(folder / "labels", int, "w+", shape=ROWS),
    "records": InRecords,
    "files": InFiles,
}
DRAWS = {
    "none": lambda _: 0.0,
    "python": lambda _: random.random(),
    "numpy": lambda _: np.random.rand(),
    "torch": lambda _: torch.rand(1).item(),
    "own": lambda dataset: dataset.generator.random(),
    "global": lambda _: SHARED.generator.random(),
}


def append(dataset, row):
    with open(dataset.log, "a") as log:
        log.write(f"{row}\n")


WRITES = {
    "nothing": lambda dataset, row: None,
    "attribute": lambda dataset, row: setattr(dataset, "reads", dataset.reads + 1),
    "global": lambda dataset, row: setattr(SHARED, "reads", SHARED.reads + 1),
    "array": lambda dataset, row: np.add.at(dataset.visits, row, 1),
    "file": append,
}


class Built(data.Dataset):
    def __init__(self, folder, home, is_global, draws, writes, odd_rows):
        SHARED.labels = HOMES[home](folder)
        SHARED.generator, SHARED.reads = np.random.default_rng(1), 0
        self.labels = None if is_global else SHARED.labels
        self.generator, self.reads, self.visits = random.Random(2), 0, np.zeros(ROWS)
        self.draw, self.write, self.odd_rows = DRAWS[draws], WRITES[writes], odd_rows
        self.log = folder / "log"
        self.log.touch()

    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        value = float((SHARED.labels if self.labels is None else self.labels)[row])
        if row in self.odd_rows:
            self.write(self, row)
            value += self.draw(self)
        return value


class Lazy:
    """Each batch starts where the loop says."""

    def __init__(self, place):
        self.place = place

    def __iter__(self):
        for _ in range(6):
            yield [(self.place[0] + step) % ROWS for step in range(BATCH)]


SAMPLERS = {
    "in order": lambda _: {},
    "shuffled": lambda _: {"shuffle": True},
    "seeded": lambda _: {"shuffle": True, "generator": torch.Generator().manual_seed(3)},
    "whole batches": lambda _: {"shuffle": True, "drop_last": True},
    "repeating": lambda _: {"sampler": data.WeightedRandomSampler([1] * ROWS, ROWS)},
    "lazy": lambda place: {"batch_sampler": Lazy(place)},
}
PARTS = {
    "home": st.sampled_from(list(HOMES)),
    "is_global": st.booleans(),
    "draws": st.sampled_from(["none"] * 4 + list(DRAWS)),
    "writes": st.sampled_from(["nothing"] * 4 + list(WRITES)),
    "odd_rows": st.sampled_from([range(ROWS), {0}, {41}, {ROWS - 1}]),
}
LOOPS = {
    "sampler": st.sampled_from(list(SAMPLERS)),
    "edits": st.dictionaries(st.integers(1, EPOCHS - 1), st.integers(0, ROWS - 1), max_size=3),
    "edits_each_batch": st.booleans(),
    "stops_after": st.sampled_from([None, None, 3, 9]),
    "collate": st.sampled_from([None, torch.tensor]),
}


def train(build, parts, sampler, edits, edits_each_batch, stops_after, collate):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        dataset, place, seen = Built(Path(folder), **parts), [0], []
        loader = build(dataset, collate_fn=collate, **SAMPLERS[sampler](place))
        for epoch in range(EPOCHS):
            if epoch in edits:
                SHARED.labels[edits[epoch]] = 1000 * epoch
            for step, batch in enumerate(loader, 1):
                seen.append(batch.tolist())
                place[0] += 5
                if edits_each_batch and sampler == "in order":  # as in correcting noisy labels
                    SHARED.labels[BATCH * (step - 1)] = 1000 * epoch + step
                if step == stops_after:
                    break
        effects = dataset.reads, SHARED.reads, dataset.visits.tolist(), dataset.log.read_text()
        return seen, effects, random.random(), np.random.rand(), torch.rand(1).item()


def plain(dataset, **options):
    size = {} if "batch_sampler" in options else {"batch_size": BATCH}
    return data.DataLoader(dataset, **size, **options)


def examples(share):
    count = max(1, int(share * int(os.environ.get("AUTOTUNE_EXAMPLES", 100))))
    return settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")
@examples(1)
@given(
    st.sampled_from(["memory", "prefix"]),
    st.fixed_dictionaries(PARTS),
    st.fixed_dictionaries(LOOPS),
)
def test_a_cache_changes_nothing(cache, parts, loop):
    def cached(dataset, **options):
        return make_loader(dataset, Settings(batch_size=BATCH, cache=cache), **options)

    with patch.object(witness, "READ_AGAIN_FIRST", BATCH):  # so that these few epochs use the cache
        assert train(cached, parts, **loop) == train(plain, parts, **loop)


@pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")
@examples(0.15)
@given(
    st.fixed_dictionaries(
        {
            "cache": st.sampled_from(["none", "memory", "prefix"]),
            "persistent_workers": st.booleans(),
        }
    ),
    # Workers draw other numbers from the global generators, as a DataLoader's own do.
    st.fixed_dictionaries({**PARTS, "draws": st.sampled_from(["none", "none", "own", "global"])}),
    st.fixed_dictionaries(LOOPS),
)
def test_added_workers_change_nothing(changes, parts, loop):
    with (
        patch.object(witness, "READ_AGAIN_FIRST", BATCH),
        scripts.attached(num_workers=1, **changes),
    ):
        ours = train(plain, parts, **loop)
    assert ours == train(plain, parts, **loop)
