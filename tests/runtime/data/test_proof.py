"""Datasets that look fixed and are not. Every cache must give what a DataLoader gives."""

import dataclasses
import logging
import os
import random
import sqlite3
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import read_count
import torch
from torch.utils.data import DataLoader, Dataset

from autotune import AutotuneWarning, Settings, make_loader
from autotune.runtime.data import witness
from autotune.runtime.data.fingerprint import Fingerprint

ROWS, RARE, EPOCHS = 400, 333, 6
MODES = ["memory", "prefix", "disk"]
pytestmark = pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")


@pytest.fixture(autouse=True)
def short_proof(monkeypatch, tmp_path):
    """Few rows are read again, so that only what is known of a dataset can save these tests."""
    monkeypatch.setattr(witness, "READ_AGAIN_FIRST", 16)
    monkeypatch.setattr(witness, "READ_AGAIN_SHARE", 0)
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


class Story(Dataset):
    """A dataset, with what its script does to it before a late epoch and what it reports."""

    collate = None

    def __len__(self):
        return ROWS

    def edit(self):
        pass

    def report(self):
        return 0


class BigMatrix(Story):
    def __init__(self):
        self.table = np.zeros((ROWS, 2000))

    def __getitem__(self, row):
        return self.table[row, 1234]

    def edit(self):
        self.table[RARE, 1234] = 1


class TensorData(Story):
    def __init__(self):
        self.table = torch.zeros(2000, ROWS, dtype=torch.bfloat16).T

    def __getitem__(self, row):
        return self.table[row, 1234].float()

    def edit(self):
        self.table.data[RARE, 1234] = 1


@dataclasses.dataclass(slots=True)
class Record:
    path: Path
    tags: list


class Records(Story):
    def __init__(self):
        self.records = [Record(Path(f"{n}.png"), [np.int64(0)]) for n in range(50 * ROWS)]

    def __getitem__(self, row):
        return self.records[50 * row + 7].tags[0]

    def edit(self):
        self.records[50 * RARE + 7].tags[0] = np.int64(1)


class Frame(Story):
    def __init__(self):
        self.frame = pytest.importorskip("pandas").DataFrame(np.zeros((50 * ROWS, 20)))

    def __getitem__(self, row):
        return self.frame.iat[50 * row + 7, 3]

    def edit(self):
        self.frame.iat[50 * RARE + 7, 3] = 1


class LabelFiles(Story):
    def __init__(self):
        for row in range(ROWS):
            Path(f"{row}.txt").write_text("0")

    def __getitem__(self, row):
        return int(Path(f"{row}.txt").read_text())

    def edit(self):
        Path(f"{RARE}.txt").write_text("11")


class ReadByAThread(LabelFiles):
    def __getitem__(self, row):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(super().__getitem__, row).result()


class Mapped(Story):
    """safetensors maps its file, and closes it before the read ends."""

    def __init__(self):
        self.open = pytest.importorskip("safetensors").safe_open
        self.save(0)

    def save(self, label):
        labels = np.zeros(ROWS, int)
        labels[RARE] = label
        pytest.importorskip("safetensors.numpy").save_file({"y": labels}, "y.safetensors")

    def __getitem__(self, row):
        with self.open("y.safetensors", "np") as file:
            return file.get_tensor("y")[row]

    def edit(self):
        self.save(1)


class FileThatAppears(Story):
    def __init__(self):
        Path(f"{RARE}.flag").unlink(missing_ok=True)

    def __getitem__(self, row):
        return os.path.exists(f"{row}.flag")

    def edit(self):
        Path(f"{RARE}.flag").touch()


class Database(Story):
    def __init__(self):
        self.connection = sqlite3.connect(":memory:")
        self.connection.execute("CREATE TABLE labels (row INTEGER PRIMARY KEY)")

    def __getitem__(self, row):
        return len(self.connection.execute("SELECT 1 FROM labels WHERE row = ?", [row]).fetchall())

    def edit(self):
        self.connection.execute("INSERT INTO labels VALUES (?)", [RARE])


class Environment(Story):
    def __init__(self):
        os.environ.pop("RARE_LABEL", None)

    def __getitem__(self, row):
        return int(os.environ.get("RARE_LABEL", 0)) if row == RARE else 0

    def edit(self):
        os.environ["RARE_LABEL"] = "1"

    def report(self):
        return int(os.environ.pop("RARE_LABEL"))


GENERATOR = random.Random()


class RareDraw(Story):
    def __init__(self):
        GENERATOR.seed(0)

    def __getitem__(self, row):
        return GENERATOR.random() if row == RARE else 0.0


class RareCount(Story):
    count = 0

    def __init__(self):
        RareCount.count = 0

    def __getitem__(self, row):
        RareCount.count += row == RARE
        return 0

    def report(self):
        return RareCount.count


class RareCountInAnArray(Story):
    def __init__(self):
        self.counts = np.zeros(ROWS, int)

    def __getitem__(self, row):
        self.counts[row] += row == RARE
        return 0

    def report(self):
        return int(self.counts.sum())


class AppendsToALog(Story):
    def __init__(self):
        Path("bad.log").write_text("")

    def __getitem__(self, row):
        if row == RARE:
            with open("bad.log", "a") as log:
                log.write("x")
        return 0

    def report(self):
        return len(Path("bad.log").read_text())


class KeepsALogOpen(AppendsToALog):
    def __init__(self):
        self.log = open("bad.log", "w")  # noqa: SIM115

    def __getitem__(self, row):
        if row == RARE:
            self.log.write("x")
        return 0

    def report(self):
        self.log.close()
        return super().report()


class Logs(AppendsToALog):
    def __init__(self):
        self.logger = logging.Logger("rows")
        self.logger.addHandler(logging.FileHandler("bad.log", "w"))

    def __getitem__(self, row):
        if row == RARE:
            self.logger.warning("bad")
        return 0

    def report(self):
        self.logger.handlers[0].close()
        return super().report()


class LendsRecords(Story):
    collate = list

    def __init__(self):
        self.records = [{"seen": 0} for _ in range(ROWS)]

    def __getitem__(self, row):
        return self.records[row]

    def step(self, batch):
        for record in batch:
            record["seen"] += 1

    def report(self):
        return sum(record["seen"] for record in self.records)


class LendsViews(LendsRecords):
    def __init__(self):
        self.seen = np.zeros((ROWS, 1))

    def __getitem__(self, row):
        return {"seen": torch.from_numpy(self.seen[row])}

    def report(self):
        return float(self.seen.sum())


STORIES = [
    BigMatrix,
    TensorData,
    Records,
    Frame,
    LabelFiles,
    ReadByAThread,
    Mapped,
    FileThatAppears,
    Database,
    Environment,
    RareDraw,
    RareCount,
    RareCountInAnArray,
    AppendsToALog,
    KeepsALogOpen,
    Logs,
    LendsRecords,
    LendsViews,
]


def tell(story, build):
    dataset, seen = story(), []
    loader = build(dataset, collate_fn=dataset.collate)
    for epoch in range(EPOCHS):
        if epoch == EPOCHS - 2:
            dataset.edit()
        for batch in loader:
            if not dataset.collate:
                seen += batch.tolist()
            elif epoch >= EPOCHS - 2:
                dataset.step(batch)
    return seen, dataset.report()


@pytest.mark.parametrize("cache", MODES)
@pytest.mark.parametrize("story", STORIES)
def test_a_cache_gives_what_a_dataloader_gives(story, cache):
    settings = Settings(batch_size=16, cache=cache)
    ours = tell(story, lambda dataset, **given: make_loader(dataset, settings, **given))
    theirs = tell(story, lambda dataset, **given: DataLoader(dataset, 16, **given))
    assert ours == theirs and (any(theirs[0]) or theirs[1])


class Calls(Story):
    def __init__(self, read):
        self.read = read

    def __getitem__(self, row):
        read_count.add()
        return self.read(row)


def reads_in_a_late_epoch(dataset, cache):
    loader = make_loader(dataset, Settings(batch_size=16, cache=cache))
    list(loader), list(loader)
    read_count.take()
    list(loader)
    return read_count.take()


def warns_once(row):
    warnings.warn("a library's remark", stacklevel=1)
    return row


@pytest.mark.parametrize("cache", MODES)
@pytest.mark.parametrize("read", [float, warns_once, lambda row: np.load("rows.npy")[row]])
@pytest.mark.filterwarnings("ignore:a library's remark")
def test_a_fixed_dataset_is_not_read_again(read, cache):
    np.save("rows.npy", np.arange(ROWS))
    assert reads_in_a_late_epoch(Calls(read), cache) == 0


@pytest.mark.parametrize("cache", MODES)
def test_what_a_dataset_prints_is_printed_in_every_epoch(cache, capsys):
    reads_in_a_late_epoch(Calls(lambda row: row == RARE and bool(print("bad row"))), cache)
    assert capsys.readouterr().out.count("bad row") == 3


@pytest.mark.skipif(not os.path.exists("/proc/thread-self/io"), reason="only Linux counts bytes")
@pytest.mark.parametrize("cache", MODES)
def test_what_comes_from_a_file_with_no_name_is_not_kept(cache):
    Path("rows").write_bytes(bytes(4096))
    descriptor = os.open("rows", os.O_RDONLY)
    with pytest.warns(AutotuneWarning, match="cannot name"):
        reads = reads_in_a_late_epoch(Calls(lambda _: len(os.pread(descriptor, 4096, 0))), cache)
    os.close(descriptor)
    assert reads == ROWS


@pytest.mark.parametrize("cache", MODES)
def test_a_generator_that_cannot_be_seen_shows_in_the_rows_that_are_read_again(cache):
    def run(build):
        read_count.take()  # its offset stands for the state of a generator that is written in C
        loader = build(Calls(lambda _: os.lseek(read_count.DESCRIPTOR, 0, os.SEEK_CUR)))
        return [torch.cat(list(loader)).tolist() for _ in range(4)]

    with pytest.warns(AutotuneWarning, match="came out differently"):
        ours = run(lambda dataset: make_loader(dataset, Settings(batch_size=16, cache=cache)))
    assert ours == run(lambda dataset: DataLoader(dataset, 16))


@pytest.mark.parametrize("cache", MODES)
def test_a_change_that_cannot_be_seen_shows_in_the_share_of_each_epoch(cache, monkeypatch):
    monkeypatch.setattr(witness, "READ_AGAIN_SHARE", 0.1)
    hidden = threading.Lock()
    loader = make_loader(Calls(lambda _: hidden.locked()), Settings(batch_size=16, cache=cache))
    list(loader), list(loader)
    with hidden, pytest.warns(AutotuneWarning, match="came out differently"):
        list(loader)
        assert torch.cat(list(loader)).all()


def test_a_digest_of_sliding_windows_reads_each_value_once():
    series = np.zeros(2**20)
    windows = np.lib.stride_tricks.sliding_window_view(series, 2**19)  # 2 TiB, if written out
    before = Fingerprint(windows).total
    series[-1] = 1
    assert Fingerprint(windows).total != before


def test_two_loaders_in_a_zip_leave_their_generators_as_dataloaders_do():
    def run(build):
        generators = [torch.Generator().manual_seed(seed) for seed in (1, 2)]
        loaders = [build(range(50), shuffle=True, generator=each) for each in generators]
        return [[(a.tolist(), b.tolist()) for a, b in zip(*loaders)] for _ in range(5)]

    settings = Settings(batch_size=16, cache="memory")
    ours = run(lambda rows, **given: make_loader(rows, settings, **given))
    assert ours == run(lambda rows, **given: DataLoader(rows, 16, **given))
