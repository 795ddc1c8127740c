"""`make_loader` means what DataLoader means while a script changes things."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from twins import seed

import autotune

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
WAYS = {
    "plain": {},
    "cache": {"cache": "memory"},
    "filled_by_workers": {"cache": "memory", "num_workers": 1},
    "workers": {"num_workers": 1},
    "persistent": {"num_workers": 1, "persistent_workers": True},
}
OFFSET = 0


@pytest.fixture(params=WAYS)
def settings(request):
    return autotune.Settings(batch_size=8, **WAYS[request.param])


def same_batches(script, settings):
    seed()
    wanted = script(lambda dataset, **options: DataLoader(dataset, 8, **options))
    seed()
    found = script(lambda dataset, **options: autotune.make_loader(dataset, settings, **options))
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)


class Rows(Dataset):
    def __init__(self, rows=64):
        self.x, self.scale = torch.arange(rows * 2.0).view(rows, 2), 1.0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row] * self.scale, row


def epochs(make_dataset=Rows, change=None, count=4, **options):
    def script(make):
        dataset = make_dataset()
        loader, got = make(dataset, **{"shuffle": True, **options}), []
        for epoch in range(count):
            if change:
                change(dataset, loader, epoch)
            got += list(loader)
        return got

    return script


def nested(make):
    loader, got = make(Rows()), []
    for _ in range(3):
        for index, batch in enumerate(loader):
            got.append(batch)
            if index == 2:
                for _ in loader:  # the training loss, every so many steps
                    pass
    return got


def doubled(samples):
    return torch.stack([x for x, _ in samples]) * 2


def test_a_new_collate_function_takes_effect(settings):

    def change(dataset, loader, epoch):
        if epoch == 2:
            loader.collate_fn = doubled

    same_batches(epochs(change=change), settings)


@pytest.mark.parametrize("workers", [0, 1])
def test_learnable_rows_get_their_gradient(workers):
    settings = autotune.Settings(batch_size=8, cache="memory", num_workers=workers)

    def script(make):
        class Codes(Dataset):
            def __init__(self):
                self.codes = nn.Parameter(torch.ones(32, 2))

            def __len__(self):
                return 32

            def __getitem__(self, row):
                return self.codes[row]

        dataset = Codes()
        optimizer, loader = torch.optim.SGD([dataset.codes], 0.1), make(dataset)
        w = torch.ones(2, requires_grad=True)
        for _ in range(3):
            for batch in loader:
                optimizer.zero_grad()
                (batch * w).square().sum().backward()
                optimizer.step()
        return [dataset.codes.detach()]

    same_batches(script, settings)


def test_a_change_inside_an_epoch_holds_from_the_next_batch(settings):

    def script(make):
        dataset, got = Rows(), []
        loader = make(dataset)
        for _ in range(3):
            for batch in loader:
                got.append(batch)
                if len(got) == 10:
                    dataset.scale = 2.0
        return got

    same_batches(script, settings)


def test_a_class_attribute_takes_effect(settings):

    class Scaled(Rows):
        def __getitem__(self, row):
            return self.x[row] * self.factor

    change = lambda dataset, loader, epoch: setattr(Scaled, "factor", 1.0 + epoch)
    same_batches(epochs(Scaled, change, shuffle=False), settings)


def test_an_epoch_inside_an_epoch(settings):
    same_batches(nested, settings)


def test_two_iterators_at_once(settings):
    def script(make):
        loader = make(Rows(), shuffle=True)
        return [list(zip(loader, loader)) for _ in range(2)]

    same_batches(script, settings)


def test_a_new_batch_size_takes_effect_or_is_refused_as_by_a_dataloader(settings):
    def change(dataset, loader, epoch):
        loader.batch_sampler.batch_size = 8 + 3 * epoch
        with pytest.raises(ValueError, match="batch_size"):
            loader.batch_size = 4

    same_batches(epochs(change=change), settings)


class Shifted(Rows):
    def __getitem__(self, row):
        return self.x[row] + (OFFSET if row == 63 else 0)


CHANGES = {
    "global": lambda dataset, patch: patch.setitem(globals(), "OFFSET", 5),
    "method": lambda dataset, patch: patch.setattr(
        Shifted, "__getitem__", lambda self, row: -self.x[row]
    ),
    "in_place": lambda dataset, patch: dataset.x[63].zero_(),
    "class": lambda dataset, patch: patch.setattr(
        dataset,
        "__class__",
        type("Other", (Shifted,), {"__getitem__": lambda self, row: self.x[0]}),
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_other_changes_inside_an_epoch(settings, name):
    def script(make):
        dataset, got = Shifted(), []
        loader = make(dataset)
        with pytest.MonkeyPatch.context() as patch:
            for _ in range(3):
                for batch in loader:
                    got.append(batch)
                    if len(got) == 10:
                        CHANGES[name](dataset, patch)
        return got

    same_batches(script, settings)


def test_a_dataset_that_changes_with_every_batch(settings):
    def script(make):
        dataset, got = Rows(), []
        for batch in make(dataset, shuffle=True):
            got.append(batch)
            dataset.scale += 1
        return got

    same_batches(script, settings)


def test_an_endless_sampler(settings):
    def script(make):
        sampler = torch.utils.data.RandomSampler(range(64), replacement=True, num_samples=10**10)
        return list(itertools.islice(make(Rows(), sampler=sampler), 40))

    same_batches(script, settings)
