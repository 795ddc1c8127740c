"""The timing of a cache in a script, which must not count the filling as the cache's speed."""

import itertools
import time

import pytest
import scripts
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from autotune.live.account import Account
from autotune.live.handlers import ScriptHandlers
from autotune.live.probes import job, timing
from autotune.measure import requests

BATCHES = 20


class Rows(Dataset):
    def __len__(self):
        return 8 * BATCHES

    def __getitem__(self, row):
        return torch.full((4,), float(row))


def training():
    net = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-6)
    loader = DataLoader(Rows(), 8)
    while True:
        for batch in loader:
            optimizer.zero_grad()
            net(batch).mean().backward()
            optimizer.step()
            yield


@pytest.mark.parametrize("begun", [1, BATCHES - 1, BATCHES])
@pytest.mark.parametrize("window", [3, BATCHES, 2 * BATCHES])
def test_the_filling_is_left_out_wherever_it_begins_and_ends(begun, window, monkeypatch):
    def measure(hooks, device, window_s, most_s):
        """Time so many steps. Each works for 1 s, and waits 100 s while the cache fills."""
        wait_s = 0.0
        for _ in range(window):
            wait_s += 100 * (not hooks.loaders.training.reader.cache.complete)
            yield
        return timing.Pace(1.0, wait_s / window, 0.0, 0.0, 0.0, cut_short=False)

    monkeypatch.setattr(timing, "measure", measure)
    with scripts.attached() as hooks:
        steps = training()
        list(itertools.islice(steps, begun))
        hooks.loaders.trained_on = hooks.loaders.watched[0].signature
        account = Account(hooks, time.monotonic(), starting_s=0.0)
        model = job.ModelGraph((), torch.device("cpu"), 0, frozenset())
        handlers = ScriptHandlers(hooks, model, hooks.apply, account)
        settings = handlers.baseline.replace(cache="memory")
        answer = handlers.answer(requests.MeasureThroughput(settings, 0.1))
        with pytest.raises(StopIteration) as ended:
            while True:
                next(answer)
                next(steps)
    assert ended.value.value.samples_per_s > 0.5 * 8
