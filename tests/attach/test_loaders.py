import os

import pytest
import scripts
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info


class Rows(Dataset):
    def __init__(self, in_worker=lambda: None):
        self.in_worker = in_worker

    def __len__(self):
        return 60

    def __getitem__(self, row):
        if get_worker_info() and row == 40:
            self.in_worker()
        return row


class Doubling(DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


def epochs(loader, between=lambda n: None):
    torch.manual_seed(0)
    seen = []
    for _ in range(2):
        for batch in loader:
            seen.append(batch.tolist())
            between(len(seen))
    return seen


@pytest.mark.parametrize("kind", [DataLoader, Doubling])
def test_every_sample_comes_once_and_in_order_while_the_settings_change(kind):
    turns = [{"num_workers": 2}, {"cache": "memory"}, {}, {"cache": "prefix", "num_workers": 1}]
    with scripts.attached() as seams:
        ours = epochs(kind(Rows(), 4, shuffle=True), lambda n: seams.apply(turns[n // 3 % 4]))
    assert ours == epochs(kind(Rows(), 4, shuffle=True))


def fail():
    raise OSError("only in a worker")


@pytest.mark.parametrize("trouble", [fail, lambda: os._exit(1)])
def test_workers_that_fail_are_dropped_and_no_batch_is_lost(trouble):
    with scripts.attached(num_workers=2) as seams:
        ours = epochs(DataLoader(Rows(trouble), 4))
        assert "reading a batch raised" in seams.dropped["num_workers"]
    assert ours == epochs(DataLoader(Rows(), 4))


def test_the_datasets_own_error_reaches_the_script_which_can_go_on():
    class Broken(Rows):
        def __getitem__(self, row):
            return row if row != 5 else 1 // 0

    with scripts.attached(cache="memory"):
        batches = iter(DataLoader(Broken(), 4))
        next(batches)
        with pytest.raises(ZeroDivisionError):
            next(batches)
        assert next(batches).tolist() == [8, 9, 10, 11]


def test_workers_are_not_added_to_a_dataset_that_would_repeat_its_draws():
    class Noisy(Rows):
        generator = torch.Generator()

        def __getitem__(self, row):
            return torch.rand((), generator=self.generator)

    with scripts.attached(num_workers=2) as seams:
        values = [value for batch in epochs(DataLoader(Noisy(), 4)) for value in batch]
        assert "random generator" in seams.loaders.problems["num_workers"]
    assert len(set(values)) == 120
