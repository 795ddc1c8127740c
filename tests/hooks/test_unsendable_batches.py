"""Batches that a worker could not send, for which the loop would wait for ever."""

import collections
import os
import threading
import time
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from test_workers import Rows, assert_as_written
from torch.utils.data import DataLoader

from autotune.live.probes import loader_inspection, reading

pytestmark = pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")
Misnamed = collections.namedtuple("Another", "rows")


@dataclass
class Plain:
    rows: torch.Tensor


class Forwarding:
    """Unpickling looks an attribute up before `inner` is set, and so never ends."""

    def __init__(self, rows):
        self.inner = SimpleNamespace(rows=rows)

    def __getattr__(self, name):
        return getattr(self.inner, name)


def of_a_local_class(rows):
    class Local(Plain):
        pass

    return Local(rows)


def loader_of(wrap):
    return DataLoader(Rows(), 8, collate_fn=lambda samples: wrap(torch.tensor(samples)))


def why_no_workers(wrap):
    return loader_inspection.inspect_loader(loader_of(wrap), True, False).no_workers


@pytest.mark.parametrize(
    ("wrap", "reason"),
    [
        (of_a_local_class, "could not send"),
        (Misnamed, "could not send"),
        (Forwarding, "could not send"),
        (lambda rows: SimpleNamespace(rows=rows, later=lambda: 0), "could not send"),
        (lambda rows: SimpleNamespace(rows=rows, each=(x for x in rows)), "could not send"),
        (lambda rows: SimpleNamespace(rows=rows, names={"a": 1}.keys()), "could not send"),
        (lambda rows: SimpleNamespace(rows=rows, lock=threading.Lock()), "could not send"),
        (lambda rows: SimpleNamespace(rows=rows, by=collections.defaultdict(lambda: 0)), "send"),
        (lambda rows: Plain(rows.requires_grad_() * 2), "need a gradient"),
    ],
)
def test_no_workers_are_added_and_the_script_is_told_why(wrap, reason):
    assert reason in why_no_workers(wrap)
    script = lambda: [batch.rows.tolist() for _ in range(2) for batch in loader_of(wrap)]
    assert reason in assert_as_written(script, num_workers=1)


@pytest.mark.parametrize("wrap", [Plain, lambda rows: {"rows": rows, "sparse": rows.to_sparse()}])
def test_a_batch_that_can_be_sent_may_have_workers(wrap):
    assert not why_no_workers(wrap)


def only_in(process):
    def wrap(rows):
        if os.getpid() != process:
            raise RuntimeError("another process")
        return Plain(rows)

    return wrap


def test_a_collate_function_that_fails_in_a_worker_gets_none():
    wrap = only_in(os.getpid())
    script = lambda: [batch.rows.tolist() for _ in range(2) for batch in loader_of(wrap)]
    assert "collate function failed" in assert_as_written(script, num_workers=1)


@pytest.mark.parametrize("wrap", [Plain, of_a_local_class])
@pytest.mark.parametrize("grouping", [{"batch_size": 8}, {"batch_sampler": [[*range(8)]] * 2}])
def test_a_collate_function_that_insists_on_a_whole_batch_is_given_one(grouping, wrap):
    slow_rows = Rows(lambda row: time.sleep(0.03) or row)  # so that only a few are timed
    collate = lambda samples: wrap(torch.tensor(samples).view(8))
    loader = DataLoader(slow_rows, **grouping, collate_fn=collate)
    reason = loader_inspection.inspect_loader(loader, True, False).no_workers
    assert not reason if wrap is Plain else "could not send" in reason


class OnGpu(Rows):
    def __getitem__(self, index):
        return torch.tensor(super().__getitem__(index)).cuda()


def loaders_that_use_the_gpu():
    torch.zeros(1).cuda()  # after which a forked process cannot use it
    through_gpu = loader_of(lambda rows: rows.cuda().cpu())
    return DataLoader(OnGpu(), 8), loader_of(torch.Tensor.cuda), through_gpu


@pytest.mark.cuda
@pytest.mark.parametrize("which", range(3))
def test_a_script_that_loads_with_the_gpu_gets_no_workers(which):
    script = lambda: [batch.tolist() for batch in loaders_that_use_the_gpu()[which]]
    assert "CUDA" in assert_as_written(script, num_workers=1)


@pytest.mark.cuda
@pytest.mark.parametrize(("which", "what"), [(0, "the samples"), (1, "its batches")])
def test_what_is_already_on_the_gpu_cannot_come_from_a_worker(which, what):
    facts = reading.inspect(loaders_that_use_the_gpu()[which], forks=False)
    assert f"{what} are already on the GPU" in facts.no_workers
