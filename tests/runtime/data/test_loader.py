"""`make_loader` against DataLoader, and on datasets that a cache or a worker could spoil."""

import cProfile
import multiprocessing
import os
import pstats
import random
from collections import namedtuple
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import pytest
import read_count
import threadpoolctl
import torch
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, default_collate

from autotune import AutotuneWarning, Settings, loader_kwargs, make_loader
from autotune.machine import affinity, resources
from autotune.runtime.data import witness

pytestmark = [
    pytest.mark.filterwarnings("error::autotune.errors.AutotuneWarning"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]
CACHED = Settings(batch_size=4, cache="memory")
FILLED_BY_WORKERS = CACHED.replace(num_workers=2)
PERSISTENT = Settings(batch_size=4, num_workers=1, persistent_workers=True)
Pair = namedtuple("Pair", "features name")


class Rows(data.Dataset):
    def __init__(self, rows=14, sample=float):
        self.rows, self.sample, self.epoch = rows, sample, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.rows

    def __getitem__(self, row):
        read_count.add()
        return self.sample(int(row) + 100 * self.epoch)


def pad(samples):
    return pad_sequence(samples, batch_first=True)


def identity(samples):
    return samples


def ragged(row):
    return torch.arange(row % 5)


SAMPLES = {
    "float": lambda n: n / 3,
    "text": lambda n: f"row {n}",
    "tuple": lambda n: (torch.full((2, 3), n, dtype=torch.bfloat16), n, n % 2 == 0),
    "dict": lambda n: {"x": np.full(2, n, np.float32), "name": str(n), "more": {"y": [n, 0.5]}},
    "namedtuple": lambda n: Pair(torch.tensor(n), str(n).encode()),
    "texts": lambda n: [str(n), str(-n)],
    "int_or_float": lambda n: n if n % 3 else n + 0.1,
}
ORDERS = {
    "sequential": lambda rows, generator: {},
    "shuffled": lambda rows, generator: {"shuffle": True},
    "subset": lambda rows, g: {"sampler": data.SubsetRandomSampler(range(0, rows, 2), g)},
    "weighted": lambda rows, g: {"sampler": data.WeightedRandomSampler([1] * rows, 9, True, g)},
    "repeats": lambda rows, g: {"sampler": data.RandomSampler(range(rows), True, 2 * rows, g)},
    "list": lambda rows, generator: {"sampler": list(reversed(range(rows)))},
    "batches": lambda rows, _: {"batch_sampler": [[rows - 1, 0, 0], np.arange(rows)]},
}


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        assert ours.dtype == theirs.dtype and torch.equal(ours.cpu(), theirs.cpu())
    elif isinstance(ours, Mapping):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for own, other in zip(ours, theirs, strict=True):
            assert_same(own, other)
    else:
        assert ours == theirs


def assert_like_dataloader(dataset, settings, options=dict, epochs=3, **reference):
    def run(build):
        torch.manual_seed(1)
        loader = build(options())
        return len(loader), [list(loader) for _ in range(epochs)], torch.rand(1)

    def plain(given):
        size = {} if "batch_sampler" in given else {"batch_size": settings.batch_size}
        return DataLoader(dataset, **{**size, **given, **reference})

    assert_same(run(lambda given: make_loader(dataset, settings, **given)), run(plain))


def values(loader):
    return torch.cat(list(loader)).tolist()


def cache_is_dropped(cause=""):
    return pytest.warns(AutotuneWarning, match=f"The cache is off.*{cause}")


@examples(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    kind=st.sampled_from([*SAMPLES, "tensors", "part_of_tensors", "ragged"]),
    rows=st.integers(1, 24),
    size=st.integers(1, 9),
    order=st.sampled_from(list(ORDERS)),
    seeded=st.booleans(),
    drop_last=st.booleans(),
    cache=st.sampled_from(["memory", "device", "none"]),
)
def test_yields_what_a_dataloader_yields(kind, rows, size, order, seeded, drop_last, cache):
    tensors = TensorDataset(torch.randn(rows, 3), torch.arange(rows))
    special = {"tensors": tensors, "part_of_tensors": Subset(tensors, range(rows)[::-1])}
    dataset = special.get(kind) or Rows(rows, SAMPLES.get(kind, ragged))
    collate = {"ragged": pad, "int_or_float": identity}.get(kind)

    def options():
        generator = torch.Generator().manual_seed(2) if seeded else None
        dropping = {} if order == "batches" else {"drop_last": drop_last}
        ordering = ORDERS[order](rows, generator)
        return {"generator": generator, "collate_fn": collate, **ordering, **dropping}

    assert_like_dataloader(dataset, Settings(batch_size=size, cache=cache), options)


@pytest.mark.parametrize("cache", ["none", "memory"])
@pytest.mark.parametrize(("sample", "collate"), [(SAMPLES["dict"], None), (ragged, pad)])
def test_workers_yield_what_a_dataloader_yields(cache, sample, collate):
    settings = FILLED_BY_WORKERS.replace(cache=cache, prefetch_factor=3)
    options = {"shuffle": True, "collate_fn": collate}
    assert_like_dataloader(Rows(sample=sample), settings, options.copy, epochs=2)


def test_shapes_that_differ_only_between_batches_are_cached():
    assert_like_dataloader(Rows(sample=ragged), CACHED.replace(batch_size=1))


def test_samples_of_a_class_that_cannot_be_pickled_are_cached():
    local = namedtuple("Local", "x y")
    assert_like_dataloader(Rows(sample=lambda n: local(n, -n)), CACHED)


def test_an_empty_dataset_yields_nothing():
    assert_like_dataloader(Rows(0), CACHED)


def test_a_sampler_may_count_from_the_end():
    options = {"sampler": data.SubsetRandomSampler([-1, -2, 0])}
    assert_like_dataloader(TensorDataset(torch.arange(9)), CACHED, options.copy)


def test_two_zipped_loaders_shuffle_as_two_dataloaders():
    def run(build):
        torch.manual_seed(0)
        return list(zip(build(), build()))

    ours = run(lambda: make_loader(Rows(), CACHED, shuffle=True))
    assert_same(ours, run(lambda: DataLoader(Rows(), 4, shuffle=True)))


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(10))


class Batches(Rows):
    def __getitems__(self, rows):
        return {"x": torch.tensor(rows)}


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Stream(), {}),
        (Rows(), {"batch_size": None}),
        ({"a": 1, "b": 2}, {"sampler": ["b", "a"]}),
        (Batches(), {"collate_fn": identity, "shuffle": True}),
        (Rows(sample=lambda n: lambda: n), {"collate_fn": lambda calls: [c() for c in calls]}),
    ],
    ids=["stream", "unbatched", "named_rows", "whole_batches", "uncopyable"],
)
def test_what_cannot_be_cached_is_read_plainly(dataset, options):
    with cache_is_dropped():
        loader = make_loader(dataset, CACHED, **options)
        torch.manual_seed(0)
        ours = [list(loader), list(loader)]
    plain = DataLoader(dataset, **{"batch_size": 4, **options})
    torch.manual_seed(0)
    assert_same(ours, [list(plain), list(plain)])


def test_a_cache_that_would_not_fit_is_never_built(monkeypatch):
    monkeypatch.setattr(resources, "usable_memory", lambda: (2**30, 100))
    with cache_is_dropped("needs"):
        assert_like_dataloader(Rows(), CACHED)


@pytest.mark.parametrize("cache", ["none", "memory"])
def test_it_describes_itself_and_counts_its_samples(cache):
    dataset = Rows()
    loader = make_loader(dataset, CACHED.replace(cache=cache), train=False)
    assert (len(loader), loader.dataset, list(loader.sampler)) == (4, dataset, list(range(14)))
    assert values(loader) == values(loader) == list(range(14))
    assert loader.delivered == 28


def test_whole_batches_count_as_their_samples():
    loader = make_loader(Batches(), Settings(batch_size=4), collate_fn=identity)
    list(loader)
    assert loader.delivered == 14


@pytest.mark.parametrize("settings", [CACHED, FILLED_BY_WORKERS], ids=["here", "workers"])
def test_a_thousand_rows_are_read_again_and_then_one_in_a_hundred(settings):
    loader = make_loader(Rows(3000), settings.replace(batch_size=50), shuffle=True)
    read_count.take()
    counts = []
    for _ in range(4):
        assert sorted(values(loader)) == list(range(3000))
        counts.append(read_count.take())
    read_ahead = 2 * 50 * settings.num_workers
    assert counts[0] == 3000 and 1000 <= counts[1] <= 1000 + read_ahead
    assert counts[2:] == [30, 30] and loader.cache.complete


def test_a_cached_epoch_runs_no_python_for_each_sample(monkeypatch):
    monkeypatch.setattr(witness, "READ_AGAIN_SHARE", 0)
    loader = make_loader(Rows(8000), CACHED.replace(batch_size=3999), drop_last=True)
    list(loader), list(loader)
    with cProfile.Profile() as profile:
        list(loader)
    assert pstats.Stats(profile).total_calls < 4000


def test_rows_that_a_sampler_reaches_late_are_read_then():
    rows = [0, 1, 2]
    loader = make_loader(Rows(), CACHED, sampler=data.SubsetRandomSampler(rows))
    for late in (1, 2, 0, 9, 9):
        rows.append(late)
        assert sorted(values(loader)) == sorted(rows)


RANDOM = {
    "rarely": lambda n: -1.0 if random.random() < 0.01 else float(n),
    "one_row_torch": lambda n: torch.rand(()).item() if n == 9 else float(n),
    "last_row_numpy": lambda n: np.random.rand() if n == 13 else float(n),
}


@pytest.mark.parametrize("kind", RANDOM)
def test_a_random_dataset_gives_the_draws_that_a_dataloader_would(kind):
    def run(loader):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        return [values(loader) for _ in range(3)]

    dataset = Rows(sample=RANDOM[kind])
    with cache_is_dropped("random numbers"):
        assert run(make_loader(dataset, CACHED)) == run(DataLoader(dataset, 4))


def test_workers_notice_one_random_row():
    loader = make_loader(Rows(sample=RANDOM["one_row_torch"]), FILLED_BY_WORKERS)
    with cache_is_dropped("random numbers"):
        first, second = values(loader), values(loader)
    assert first.pop(9) != second.pop(9)
    assert first == second == [n for n in range(14) if n != 9]


class OwnGenerator(Rows):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(0)

    def __getitem__(self, row):
        return self.generator.random() if row == 10 else 0.0


@pytest.mark.parametrize(
    "dataset",
    [
        OwnGenerator(),
        Rows(sample=lambda n: np.random.default_rng().random()),
        Rows(sample=lambda n: random.Random().random()),
    ],
    ids=["own", "fresh", "fresh_python"],
)
def test_other_generators_stay_random(dataset):
    loader = make_loader(dataset, CACHED)
    with cache_is_dropped():
        assert len({values(loader)[10] for _ in range(5)}) == 5


class CountsVisits(Rows):
    def __init__(self):
        super().__init__()
        self.visits = [0] * self.rows

    def __getitem__(self, row):
        self.visits[row] += 1
        return self.visits[row]


def test_state_between_visits_sees_each_row_once_an_epoch():
    loader = make_loader(CountsVisits(), CACHED, shuffle=True)
    with cache_is_dropped("its own state"):
        assert [values(loader) for _ in range(3)] == [[1] * 14, [2] * 14, [3] * 14]


class OpensLazily(Rows):
    file = None

    def __getitem__(self, row):
        self.file = self.file or open(self.path, "rb", buffering=0)  # noqa: SIM115
        self.file.seek(row)
        return self.file.read(1)[0]


def test_a_file_opened_by_the_first_read_is_no_obstacle(tmp_path):
    dataset = OpensLazily()
    dataset.path = tmp_path / "rows"
    dataset.path.write_bytes(bytes(range(14)))
    assert_like_dataloader(dataset, CACHED)
    dataset.file.close()


def test_a_dataset_that_only_a_worker_can_read():
    dataset = Rows(sample=lambda n: n + 0 * data.get_worker_info().id)
    loader = make_loader(dataset, FILLED_BY_WORKERS)
    with cache_is_dropped():
        assert values(loader) == values(loader) == values(loader) == list(range(14))


def test_a_random_collate_function_stays_random():
    def noisy(samples):
        return default_collate(samples) + torch.rand(1)

    assert_like_dataloader(Rows(), CACHED, {"collate_fn": noisy, "shuffle": True}.copy)


def doubling(samples):
    return default_collate([[sample[0].mul_(2)] for sample in samples])


@pytest.mark.parametrize("collate", [None, doubling])
def test_changing_a_sample_or_a_batch_cannot_spoil_the_cache(collate):
    made = Rows(sample=lambda n: (torch.tensor(n),))
    for dataset in [made] if collate else [made, TensorDataset(torch.arange(14))]:
        loader = make_loader(dataset, CACHED, collate_fn=collate)
        for _ in range(4):
            seen = []
            for batch in loader:
                seen += batch[0].tolist()
                batch.pop().zero_()
            assert seen == [n * (2 if collate else 1) for n in range(14)]


def test_a_collate_function_that_changes_the_dataset_goes_on_doing_so():
    ours = make_loader(TensorDataset(torch.arange(14)), CACHED, collate_fn=doubling)
    theirs = DataLoader(TensorDataset(torch.arange(14)), 4, collate_fn=doubling)
    with cache_is_dropped("its own state"):
        for _ in range(4):
            assert_same(list(ours), list(theirs))


WRAPPERS = {
    "bare": lambda dataset: dataset,
    "nested": lambda dataset: ConcatDataset([Rows(60), Subset(dataset, [3])]),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    "settings",
    [CACHED, PERSISTENT, PERSISTENT.replace(cache="memory")],
    ids=["cache", "persistent", "both"],
)
def test_set_epoch_takes_effect(settings, wrapper):
    inner = Rows()
    dataset = WRAPPERS[wrapper](inner)
    loader = make_loader(dataset, settings)
    with nullcontext() if settings.cache == "none" else cache_is_dropped("keeps changing"):
        for epoch in (0, 0, 1, 2, 3):
            inner.set_epoch(epoch)
            assert values(loader) == values(DataLoader(dataset, 4))


def test_one_change_refills_the_cache_and_a_second_ends_it():
    dataset = Rows()
    loader = make_loader(dataset, CACHED)
    list(loader)
    dataset.rows = 20
    assert values(loader) == values(loader) == list(range(20)) and loader.cache.complete
    dataset.rows = 5
    with cache_is_dropped("keeps changing"):
        assert values(loader) == list(range(5))


def test_a_dataset_may_grow_before_its_first_epoch():
    dataset = Rows()
    loader = make_loader(dataset, CACHED)
    dataset.rows = 20
    assert values(loader) == list(range(20))


def test_a_change_made_inside_the_loop_holds_from_the_next_epoch(monkeypatch):
    monkeypatch.setattr(witness, "READ_AGAIN_FIRST", 1)  # so that the third epoch is served
    dataset = list(range(200))
    loader = make_loader(dataset, CACHED, sampler=range(199))
    list(loader), list(loader)
    for _ in loader:
        dataset[7] = -1
    assert values(loader)[7] == -1


def test_tensors_edited_in_place_are_seen_through_a_subset():
    column = torch.zeros(9)
    loader = make_loader(Subset(TensorDataset(column), [8, 2]), CACHED)
    for epoch in range(4):
        column[8] = epoch
        assert [batch[0].tolist() for batch in loader] == [[epoch, 0]]


def test_persistent_workers_follow_changes_once_the_cache_is_dropped():
    noise = []
    dataset = Rows(sample=lambda n: n + 0.0 * (random.random() if noise else 0))
    loader = make_loader(dataset, PERSISTENT.replace(cache="memory"))
    list(loader)
    noise.append(True)
    with cache_is_dropped("random numbers"):
        list(loader)
    dataset.set_epoch(1)
    assert values(loader) == list(range(100, 114))


def test_persistent_workers_persist_while_nothing_changes():
    loader = make_loader(Rows(sample=lambda _: os.getpid()), PERSISTENT)
    (worker,) = {*values(loader), *values(loader)}
    assert worker != os.getpid()


@pytest.mark.parametrize("settings", [CACHED, PERSISTENT], ids=["cache", "persistent"])
def test_invalidate_shows_what_cannot_be_noticed(settings):
    table = list(range(14))
    loader = make_loader(Rows(sample=lambda n: table[n]), settings)
    for epoch in range(3):
        table[5] = -epoch
        loader.invalidate()
        assert values(loader) == table


def test_invalidate_while_the_cache_fills():
    loader, seen = make_loader(Rows(), CACHED), []
    for batch in loader:
        seen += batch.tolist()
        if len(seen) == 8:
            loader.invalidate()
    assert seen == values(loader) == list(range(14))


@pytest.mark.parametrize("settings", [CACHED, FILLED_BY_WORKERS, PERSISTENT])
def test_an_abandoned_epoch_does_no_harm(settings):
    loader = make_loader(Rows(30), settings, shuffle=True)
    for _ in range(2):
        abandoned = iter(loader)
        next(abandoned), next(abandoned)
        assert sorted(values(loader)) == list(range(30))


def test_an_abandoned_epoch_leaves_the_generator_as_a_dataloader_would():
    def run(loader):
        return [next(iter(loader)), list(loader), list(loader)]

    def options():
        return {"shuffle": True, "generator": torch.Generator().manual_seed(0)}

    dataset = TensorDataset(torch.arange(30))
    ours = run(make_loader(dataset, CACHED, **options()))
    assert_same(ours, run(DataLoader(dataset, 4, **options())))


def test_the_datasets_own_error_reaches_the_script():
    with pytest.raises(ZeroDivisionError):
        list(make_loader(Rows(sample=lambda n: 1 / (n - 6)), CACHED))


def test_a_hugging_face_dataset_and_collator():
    datasets = pytest.importorskip("datasets")
    collators = pytest.importorskip("transformers.data.data_collator")
    rows = [{"input_ids": list(range(1, n % 5 + 2))} for n in range(14)]
    dataset = datasets.Dataset.from_list(rows).shuffle(seed=0)
    options = {"collate_fn": collators.DataCollatorWithFlattening(), "shuffle": True}
    assert_like_dataloader(dataset, CACHED, options.copy, epochs=4)
    table = datasets.Dataset.from_dict({"x": [[n, 0.5] for n in range(9)], "y": list("abcdefghi")})
    assert_like_dataloader(table.with_format("torch"), CACHED, epochs=4)


def surroundings(_):
    pools = [p["num_threads"] for p in threadpoolctl.threadpool_info() if p["user_api"] == "blas"]
    return {
        "cores": len(affinity.current()),
        "blas": max(pools, default=0),
        "torch": torch.get_num_threads(),
        "started": os.environ.get("STARTED_WORKER", ""),
    }


def note_start(worker):
    os.environ["STARTED_WORKER"] = str(worker)


def in_a_worker(settings, **options):
    (batch,) = make_loader(Rows(1, surroundings), settings, collate_fn=identity, **options)
    return batch[0]


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_worker_threads_and_the_users_own_start_up(method):
    settings = Settings(num_workers=1, worker_threads=2, cache="memory")
    seen = in_a_worker(settings, multiprocessing_context=method, worker_init_fn=note_start)
    assert seen["started"] == "0" and seen["blas"] in (0, 2)
    assert seen["torch"] in {"fork": [1], "spawn": [2], "forkserver": [1, 2]}[method]


def test_worker_threads_limit_blas():
    with threadpoolctl.threadpool_limits(2, user_api="blas"):
        assert in_a_worker(Settings(num_workers=1, worker_threads=1))["blas"] <= 1


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no affinity call")
def test_reset_affinity_gives_workers_the_jobs_cores():
    cores, settings = os.sched_getaffinity(0), Settings(num_workers=1)
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert in_a_worker(settings)["cores"] == 1
        assert in_a_worker(settings.replace(reset_affinity=True))["cores"] == len(affinity.AT_START)
    finally:
        os.sched_setaffinity(0, cores)


def test_loader_kwargs_build_a_dataloader_and_name_the_cache():
    with pytest.warns(AutotuneWarning, match="cannot carry `cache: memory`"):
        loader = DataLoader(Rows(), **loader_kwargs(PERSISTENT.replace(cache="memory")))
    assert loader.persistent_workers and values(loader) == list(range(14))
    assert loader_kwargs(Settings(prefetch_factor=4, persistent_workers=True))["num_workers"] == 0


class Fields(Mapping):
    def __init__(self, x, y):
        self.fields = {"x": x, "y": y}

    def __getitem__(self, name):
        return self.fields[name]

    def __iter__(self):
        return iter(self.fields)

    def __len__(self):
        return 2


@dataclass
class Movable:
    device: str = ""

    def to(self, device):
        return Movable(device.type)


@pytest.mark.parametrize("cache", ["none", "memory"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_any_mapping_and_any_object_with_to_are_moved(device, cache, monkeypatch):
    if device == "cpu":  # batches are moved to the CPU too, once they could be elsewhere
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    settings = CACHED.replace(device=device, cache=cache)
    loader = make_loader(Rows(4), settings, collate_fn=lambda s: Fields(torch.tensor(s), Movable()))
    (batch,) = loader
    assert batch["x"].device.type == batch["y"].device == device


@pytest.mark.cuda
@pytest.mark.parametrize("cache", ["none", "memory", "device"])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("sample", "collate"), [(SAMPLES["dict"], None), (ragged, pad)])
def test_pinned_batches_arrive_on_the_gpu(cache, workers, sample, collate):
    settings = CACHED.replace(device="cuda", cache=cache, pin_memory=True, num_workers=workers)
    options = {"shuffle": True, "collate_fn": collate}
    assert_like_dataloader(Rows(sample=sample), settings, options.copy, pin_memory=cache == "none")
    for batch in make_loader(Rows(sample=sample), settings, **options):
        assert (batch if collate else batch["x"]).is_cuda


@pytest.mark.cuda
@pytest.mark.parametrize("train", [True, False])
def test_only_training_data_is_kept_on_the_gpu(train):
    column = torch.randn(1024, 1024)
    before = torch.cuda.memory_stats().get("allocated_bytes.all.allocated", 0)
    settings = CACHED.replace(device="cuda", cache="device")
    (batch,) = next(iter(make_loader(TensorDataset(column), settings, train=train)))
    taken = torch.cuda.memory_stats()["allocated_bytes.all.allocated"] - before
    assert batch.is_cuda and (taken >= column.nbytes) == train


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("cache", ["none", "memory", "device"])
def test_a_dataset_that_holds_cuda_tensors(device, cache):
    column = torch.randn(14, 3, device="cuda")
    settings = CACHED.replace(device=device, cache=cache)
    for dataset in (TensorDataset(column), Rows(sample=lambda n: (column[n], n))):
        assert_like_dataloader(dataset, settings, {"shuffle": True}.copy)
        assert {batch[0].device.type for batch in make_loader(dataset, settings)} == {device}


def test_a_cached_subset_of_tensors_is_served_without_a_copy_of_them():
    rows = torch.arange(20.0)
    dataset = Subset(Subset(TensorDataset(rows), range(5, 20)), [3, -1, 0, 7])
    loader = make_loader(dataset, Settings(batch_size=3, cache="memory"))
    assert [batch.tolist() for (batch,) in loader] == [[8, 19, 5], [12]]
    assert loader.cache.store._columns[0] is rows
