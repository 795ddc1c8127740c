"""Batches that a worker could not send, for which the loop would wait for ever."""

import collections
import threading
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from test_workers import Rows, assert_as_written
from torch.utils.data import DataLoader

from autotune.live.probes import loader_inspection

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


@pytest.mark.cuda
@pytest.mark.parametrize("where", ["the samples", "its batches"])
def test_no_workers_are_added_for_what_is_already_on_the_gpu(where):
    class OnGpu(Rows):
        def __getitem__(self, index):
            return torch.tensor(super().__getitem__(index)).cuda()

    loader = DataLoader(OnGpu(), 8) if where == "the samples" else loader_of(torch.Tensor.cuda)
    reason = loader_inspection.inspect_loader(loader, True, False).no_workers
    assert f"{where} are already on the GPU" in reason
