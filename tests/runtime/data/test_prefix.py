"""`cache: prefix` and `cache: disk`, with the real libraries."""

import os
import pickle
import random
import subprocess
import sys
from pathlib import Path

import libraries
import numpy as np
import pytest
import read_count
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

import autotune
from autotune import AutotuneWarning, Settings
from autotune.machine import cache_folder, resources
from autotune.runtime.data import witness
from autotune.runtime.data.prefix import storage, values

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
ROWS = 8


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    for row in range(ROWS):
        np.save(f"{row}.npy", pixels(row))


def pixels(row):
    return np.random.default_rng(row).integers(256, size=(24, 24, 3), dtype="uint8")


def noisy(value):
    value = np.array(value) if not isinstance(value, np.ndarray) else value
    value[0] = random.randrange(100)  # in place
    return torch.tensor(np.array(value, "float32"))


class Files(Dataset):
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        return self.read(row)


def epoch(loader, seed=0):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
    return torch.cat([torch.as_tensor(batch).as_subclass(torch.Tensor) for batch in loader])


def cached(dataset, cache="prefix", **settings):
    return autotune.make_loader(dataset, Settings(batch_size=4, cache=cache, **settings))


def pictures():
    image = pytest.importorskip("PIL.Image")
    for row in range(ROWS):
        image.fromarray(pixels(row)).save(f"{row}.png")
    return image


def torchvision_v1():
    image, kit = pictures(), pytest.importorskip("torchvision.transforms")
    steps = kit.Compose([kit.Resize(16), kit.RandomCrop(8), kit.ToTensor()])
    return lambda row: steps(image.open(f"{row}.png").convert("RGB"))


def torchvision_v2():
    image, kit = pictures(), pytest.importorskip("torchvision.transforms.v2")
    steps = kit.Compose([kit.ToImage(), kit.Resize(16), kit.ColorJitter(0.5), kit.RandomCrop(8)])
    return lambda row: steps(image.open(f"{row}.png"), row)[0]


def albumentations():
    pictures()
    cv2, kit = map(pytest.importorskip, ("cv2", "albumentations"))
    boxes = kit.BboxParams("pascal_voc")
    steps = kit.Compose([kit.Resize(16, 16), kit.RandomCrop(12, 12)], boxes, seed=0)

    def read(row):
        made = steps(image=cv2.imread(f"{row}.png"), bboxes=[[2, 3, 20, 21, 0]])
        return made["image"] + np.sum(made["bboxes"])

    return read


def monai():
    kit = libraries.require("monai.transforms")
    steps = [kit.LoadImaged("x"), kit.ScaleIntensityd("x"), kit.RandSpatialCropd("x", (8, 2))]
    steps = kit.Compose(steps).set_random_state(0)
    return lambda row: steps({"x": f"{row}.npy"})["x"]


def pillow():
    image = pictures()
    return lambda row: noisy(image.open(f"{row}.png").resize((8, 8)))


def pillow_converted():
    image = pictures()

    def read(row):
        picture = image.open(f"{row}.png").convert("L")
        picture.putpixel((5, 5), picture.getpixel((5, 5)) // 2 + random.randrange(9))
        return noisy(picture)

    return read


def archive():
    for row in range(ROWS):
        np.savez_compressed(f"{row}.npz", x=pixels(row))
    return lambda row: noisy(np.load(f"{row}.npz")["x"])


def saved_tensors():
    for row in range(ROWS):
        torch.save({"x": torch.tensor(pixels(row))}, f"{row}.pt")
    return lambda row: torch.load(f"{row}.pt")["x"].add_(random.randrange(9))


def tables(read):
    pandas = pytest.importorskip("pandas")
    for row in range(ROWS):
        pandas.DataFrame({"x": pixels(row)[0, :, 0], "s": "text"}).to_parquet(f"{row}.parquet")
    return lambda row: noisy(np.array(read(f"{row}.parquet")["x"]).copy())


def data_frames():
    pandas = pytest.importorskip("pandas")
    return tables(lambda path: pandas.read_parquet(path))


def arrow():
    parquet = pytest.importorskip("pyarrow.parquet")
    return tables(lambda path: parquet.ParquetFile(path).read())


@autotune.cached
def parsed(path):
    return np.frombuffer(Path(path).read_bytes(), "uint8")[-64:].copy()


def marked():
    return lambda row: noisy(parsed(f"{row}.npy"))


KINDS = [torchvision_v1, torchvision_v2, albumentations, monai, pillow, pillow_converted, archive]
KINDS += [saved_tensors, data_frames, arrow, marked]


@pytest.mark.filterwarnings("error::autotune.AutotuneWarning")
@pytest.mark.parametrize("cache", ["prefix", "disk"])
@pytest.mark.parametrize("kind", KINDS)
def test_batches_are_a_plain_loaders_and_their_beginning_is_kept(kind, cache, monkeypatch):
    plain, loader = DataLoader(Files(kind()), 4), cached(Files(kind()), cache)
    for seed in range(3):
        assert torch.equal(epoch(loader, seed), epoch(plain, seed))
    loaded, load = [], values.load
    monkeypatch.setattr(values, "load", lambda *a, **k: loaded.append(load(*a, **k)) or loaded[-1])
    monkeypatch.setattr(values, "dump", None)  # nothing is left to store
    assert torch.equal(epoch(loader, 3), epoch(plain, 3)) and len(loaded) >= ROWS
    counts = [
        plan.count
        for plan in loader.prefixed.memo.plans.values()
        if hasattr(plan, "count") and not isinstance(plan, tuple)
    ]
    assert counts == {
        torchvision_v1: [1],
        torchvision_v2: [2],
        albumentations: [1],
        monai: [2],
    }.get(kind, [])
    assert bool(cache_folder.files()) == (cache == "disk")


def test_a_broken_picture_raises_where_the_dataset_catches_it():
    image = pictures()
    Path("3.png").write_bytes(Path("3.png").read_bytes()[:200])

    def read(row):
        try:
            picture = image.open(f"{row}.png").convert("RGB")
        except OSError:
            picture = image.new("RGB", (24, 24))
        return noisy(picture)

    loader = cached(Files(read))
    assert all(torch.equal(epoch(loader), epoch(DataLoader(Files(read), 4))) for _ in range(3))


def test_a_transform_that_is_changed_takes_effect():
    image, kit = pictures(), pytest.importorskip("torchvision.transforms")
    steps = kit.Compose([kit.Resize(16), kit.RandomHorizontalFlip(), kit.ToTensor()])
    loader = cached(Files(lambda row: steps(image.open(f"{row}.png").convert("RGB"))))
    epoch(loader), epoch(loader)
    steps.transforms[0].size = 8
    assert epoch(loader).shape[-1] == 8 and len(steps.transforms) == 3


def test_a_marked_function_that_is_random_stays_random():
    draw = autotune.cached(lambda row: np.random.default_rng().normal(size=2))
    loader = cached(Files(draw))
    with pytest.warns(AutotuneWarning, match="random"):
        assert len({epoch(loader).sum().item() for _ in range(3)}) == 3


def test_a_dataset_that_counts_its_visits_is_not_frozen():
    class Counting(Files):
        def __getitem__(self, row):
            self.read[row] += 1
            return self.read[row]

    for _ in range(2):
        loader = cached(Counting([0] * 100), "disk")
        assert [set(epoch(loader).tolist()) for _ in range(3)] == [{1}, {2}, {3}]


def logged(row):
    read_count.add()
    return np.load(f"{row}.npy")


@pytest.fixture
def reads(monkeypatch):
    """How many samples any process has read, since it was last asked.

    In these tests one batch is read again before the first is served, and none after that.
    """
    monkeypatch.setattr(witness, "READ_AGAIN_FIRST", 1)
    monkeypatch.setattr(witness, "READ_AGAIN_SHARE", 0)
    read_count.take()
    return read_count.take


def test_workers_share_one_copy_and_see_the_users_dataset(reads):
    def init(_):
        assert type(get_worker_info().dataset) is Files

    settings = Settings(batch_size=2, cache="prefix", num_workers=2)
    loader = autotune.make_loader(Files(logged), settings, shuffle=True, worker_init_fn=init)
    epoch(loader, 0), epoch(loader, 1)
    assert reads() > ROWS
    epoch(loader, 2)
    assert reads() == 0


def test_what_does_not_fit_is_read_anew(reads, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_CACHE_LIMIT", "9kB")
    loader = cached(Files(logged), "disk")
    with pytest.warns(AutotuneWarning, match="no more room"):
        first = epoch(loader)
    assert reads() == ROWS and torch.equal(epoch(loader), first) and reads()
    assert torch.equal(epoch(loader), first) and 0 < reads() < ROWS
    assert sum(found.st_size for _, found in cache_folder.files()) <= 9000


def test_memory_that_runs_short_stops_the_filling(reads, monkeypatch):
    loader = cached(Files(logged))
    monkeypatch.setattr(resources, "usable_memory", lambda: (2**30, 0))
    with pytest.warns(AutotuneWarning, match="no more memory"):
        assert torch.equal(epoch(loader), epoch(loader)) and reads() == 2 * ROWS


def test_the_disk_outlives_a_loader_and_is_never_stale(reads, monkeypatch):
    def fresh(read=logged):
        return epoch(cached(Files(read), "disk"))

    first = fresh()
    assert reads() == ROWS and torch.equal(fresh(), first) and reads() == 4  # one batch
    np.save("5.npy", pixels(99))
    assert torch.equal(fresh()[5], torch.tensor(pixels(99)))
    for factor in (2, 3):
        assert torch.equal(fresh(lambda row, by=factor: by * logged(row))[0], factor * first[0])
    labelled = lambda row: np.array(os.path.exists(f"{row}.txt"))
    assert not fresh(labelled).any()
    Path("2.txt").touch()
    assert fresh(labelled).sum() == 1


def test_the_disk_is_not_used_where_bytes_are_not_counted(reads, monkeypatch):
    monkeypatch.setattr("autotune.runtime.data.effects.COUNTS_BYTES", False)
    for _ in range(2):
        with pytest.warns(UserWarning, match="memory"):
            loader = cached(Files(logged), "disk")
            first = epoch(loader)
        assert torch.equal(epoch(loader), first)
        assert reads() == ROWS + 4  # each loader fills its own, and reads one batch again


def test_a_file_that_was_opened_on_the_first_read_counts_for_every_sample():
    h5py = pytest.importorskip("h5py")

    class Lazy(Files):
        def __getitem__(self, row):
            self.read = self.read or h5py.File("rows.h5")
            return self.read["x"][row]

    for value in (1, 2):
        with h5py.File("rows.h5", "w") as file:
            file["x"] = np.full(ROWS, value)
        dataset = Lazy(None)
        assert set(epoch(cached(dataset, "disk")).tolist()) == {value}
        dataset.read.close()


def test_what_comes_from_another_program_is_not_kept_across_runs():
    read = lambda row: int(subprocess.check_output(["cat", "value"]))
    for value in (1, 2):
        Path("value").write_text(str(value))
        with pytest.warns(AutotuneWarning, match="not kept: it asks another program"):
            assert set(epoch(cached(Files(read), "disk")).tolist()) == {value}


@pytest.mark.parametrize("damage", ["cut", "flipped", "header"])
def test_a_damaged_file_is_mended(damage, reads):
    first = epoch(cached(Files(logged), "disk"))
    ((path, found),) = cache_folder.files()
    data = bytearray(path.read_bytes())
    data[3 if damage == "header" else found.st_size - 100] ^= 0xFF
    path.write_bytes(data[:-1000] if damage == "cut" else data)
    assert torch.equal(epoch(cached(Files(logged), "disk")), first) and reads() > ROWS
    assert torch.equal(epoch(cached(Files(logged), "disk")), first) and reads() == 4


def test_loading_runs_no_code():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    with pytest.raises(values.Unstorable):
        values.load(bytearray().join(values.dump(Trap())), restricted=True)
    assert not Path("sprung").exists()


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="each rank keeps its own")
def test_ranks_and_spawned_workers_open_the_same_memory(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    first, second = storage.MemoryStorage("test"), storage.MemoryStorage("test")
    first.records.put(b"k" * 16, [b"value"])
    assert pickle.loads(pickle.dumps(second)).records.get(b"k" * 16) == b"value"


def test_the_command_lists_and_clears_only_our_files():
    epoch(cached(Files(lambda row: row), "disk"))
    (other := cache_folder.folder() / "notes.txt").touch()
    words = [sys.executable, "-m", "autotune", "cache"]
    assert "Files-" in subprocess.check_output(words, text=True)
    subprocess.check_output([*words, "clear"])
    assert list(cache_folder.folder().iterdir()) == [other]
