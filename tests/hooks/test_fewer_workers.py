"""Fewer workers, the workers of evaluation loaders, and what checking them costs."""

import os
import random

import libraries
import numpy as np
import pytest
import scripts
import torch
from test_workers import ROWS, Rows, Scheduled, assert_as_written, epochs
from torch.utils.data import DataLoader, TensorDataset, default_collate, get_worker_info

from autotune.hooks import dataloader
from autotune.hooks.loader_passes import Passes
from autotune.live.probes import loader_inspection
from autotune.runtime.data import contents
from autotune.runtime.data.fingerprint import Fingerprint
from autotune.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")


def with_process(samples):
    return default_collate(samples), os.getpid()


def readers(loader):
    return {process for _, process in loader}


class Drawing:
    def __iter__(self):
        return (torch.randint(ROWS, (4,)).tolist() for _ in range(9))


@pytest.mark.parametrize("count", [0, 1])
def test_fewer_workers_leave_a_samplers_draws_between_the_same_draws_of_the_loop(count):
    processes = []

    def script():
        loader = DataLoader(Rows(), batch_sampler=Drawing(), collate_fn=with_process, num_workers=2)
        seen = [(batch.tolist(), process, torch.rand(1).item()) for batch, process in loader]
        processes.append({process for _, process, _ in seen[2:]})
        return [each[::2] for each in seen]

    assert not assert_as_written(script, num_workers=count)
    assert len(processes[0] - {os.getpid()}) == count


def shuffles(samples):
    return default_collate(random.sample(samples, len(samples)))


@pytest.mark.parametrize(
    ("read", "collate", "reason"),
    [
        (lambda _: np.random.rand(), None, "draws random numbers"),
        (float, shuffles, "draws random numbers"),
        (lambda _: get_worker_info().id if get_worker_info() else 0, None, "which worker"),
    ],
)
def test_workers_on_which_the_batches_depend_all_stay(read, collate, reason):
    script = lambda: epochs(DataLoader(Rows(read), 8, collate_fn=collate, num_workers=2), 1)
    assert reason in assert_as_written(script, num_workers=1)


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(1).item()])
def test_a_draw_that_the_check_missed_brings_the_workers_back(draw, monkeypatch):
    monkeypatch.setattr(loader_inspection, "inspect_loader", lambda *_: dataloader.DataFacts())

    def script():
        random.seed(0)
        np.random.seed(0)
        read = lambda row: draw() if row == 30 else float(row)
        return (
            epochs(DataLoader(Rows(read), 8, num_workers=1), 1),
            random.random(),
            np.random.rand(),
        )

    assert_as_written(script, num_workers=0)


@pytest.mark.parametrize("persistent", [False, True])
def test_with_no_workers_a_change_shows_no_sooner_than_with_them(persistent):
    def script():
        loader = DataLoader(
            Scheduled(), 8, collate_fn=with_process, num_workers=1, persistent_workers=persistent
        )
        seen = []
        for _ in range(3):
            for batch, process in loader:
                if len(seen) > 24:
                    loader.dataset.stage += 1
                seen += batch.tolist()
                processes.append(process)
        return seen

    processes = []
    assert_as_written(script, num_workers=0)
    assert set(processes[2:18]) == {os.getpid()}


def test_workers_are_not_taken_from_a_loop_that_writes_to_its_dataset():
    def script():
        labels = np.zeros(ROWS)
        loader = DataLoader(Rows(lambda row: labels[row]), 8, num_workers=1)
        return [(batch.tolist(), labels.fill(labels[0] + 1)) for _ in range(2) for batch in loader]

    assert "the loop changes its dataset" in assert_as_written(script, num_workers=0)


def test_persistent_workers_come_back_with_the_copy_that_they_began_with():
    def script():
        labels = torch.zeros(ROWS)
        dataset = Rows(lambda row: labels[row])
        loader = DataLoader(dataset, 8, num_workers=1, persistent_workers=True)
        return [(epochs(loader, 1), labels.add_(1).sum().item()) for _ in range(3)]

    assert_as_written(script, num_workers=0)


def test_workers_stay_where_more_threads_would_give_other_bits():
    script = lambda: epochs(
        DataLoader(Rows(lambda _: torch.get_num_threads()), 8, num_workers=1), 1
    )
    assert "more threads" in assert_as_written(script, num_workers=0)


def test_a_loop_that_writes_to_its_batches_never_reaches_the_workers_dataset():
    def script():
        values = torch.zeros(6, 2)
        for (batch,) in DataLoader(TensorDataset(values), None, num_workers=1):
            batch += 1
        return values.tolist()

    assert_as_written(script, num_workers=0)


def test_a_refusal_holds_for_one_number_of_workers():
    with scripts.attached(num_workers=0) as hooks:
        loader = DataLoader(Rows(lambda _: random.random()), 8, num_workers=1)
        epochs(loader, 1)
        assert hooks.loaders.problems
        hooks.apply({"num_workers": 2})
        assert not hooks.loaders.problems


def test_eval_workers_go_to_the_loaders_that_are_not_trained_on():
    training, evaluation = (DataLoader(Rows(), size, collate_fn=with_process) for size in (8, 16))
    with scripts.attached() as hooks:
        readers(training)
        hooks.loaders.trained_on = hooks.loaders.watched[0].signature
        hooks.apply({"eval_workers": 1})
        assert readers(training) == {os.getpid()} != readers(evaluation)
        noisy = DataLoader(Rows(lambda _: random.random()), 12, collate_fn=with_process)
        assert readers(noisy) == {os.getpid()}
        assert "draws random numbers" in hooks.loaders.problems["eval_workers"]


def test_the_passes_show_what_workers_cost_and_what_leaving_them_out_saved(monkeypatch):
    now = [0.0]
    start = os.fork

    def fork():
        now[0] += 1
        return start()

    monkeypatch.setattr(dataloader, "perf_counter", lambda: now[0])
    monkeypatch.setattr(os, "fork", fork)
    data = TensorDataset(torch.zeros(ROWS))
    training, evaluation = (DataLoader(data, size, num_workers=1) for size in (8, 16))
    with scripts.attached() as hooks:
        for loader in (training, evaluation) * 2:
            list(loader)
        loaders = hooks.loaders
        loaders.trained_on = loaders.watched[0].signature
        passes = loaders.passes_of(loaders.watched[0], training)
        assert (passes.count, passes.start_s, passes.batches) == (2, 2, 12)
        assert loaders.suggest_eval_workers() == (0, 2) and loaders.eval_saved_s == 0
        hooks.apply({"eval_workers": 0, "num_workers": 0})
        list(evaluation)
        assert loaders.eval_saved_s == pytest.approx(1)
        assert loaders.passes_of(loaders.watched[0], training).start_s == 0


def test_workers_are_expected_to_pay_only_for_slow_reading_and_free_cores():
    slow = Passes(Settings(), Settings(), 0.04, count=1, batches=100, wait_s=8, loop_s=0.1)
    quick = Passes(Settings(), Settings(), 0.04, count=10, batches=100, wait_s=0.1, loop_s=8)
    assert slow.saved_s(4, cores=64) > 5 and slow.saved_s(1, cores=1) < 0 > quick.saved_s(1, 64)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="only Linux checks meanwhile")
@pytest.mark.parametrize("is_safe", [True, False])
def test_a_later_run_trains_while_its_dataset_is_checked(is_safe):
    calls = []
    dataset = Rows(float if is_safe else lambda _: calls.append(1) or len(calls))
    loader = DataLoader(dataset, 2, collate_fn=with_process)
    with scripts.attached(num_workers=1) as hooks:
        hooks.loaders.trained_on = dataloader.WatchedLoader(loader).signature
        here = [process == os.getpid() for _, process in loader]
    assert here == [True] * 16 + [not is_safe] * 8


def test_a_dataset_that_is_dear_to_digest_says_so_before_it_is_read():
    dataset = Rows()
    with scripts.attached() as hooks:
        epochs(loader := DataLoader(dataset, 8), 1)
        watched = hooks.loaders.watch(loader)
        assert hooks.loaders.can_check_within(watched, 600)
        dataset.features = np.broadcast_to(np.zeros(1), (2**40,))
        assert not hooks.loaders.can_check_within(watched, 600)
    with pytest.raises(contents.OutOfTime):
        Fingerprint([[dataset.features]] * 100, within_s=600)


@pytest.mark.thorough
def test_many_graphs_are_digested_whole_without_a_visit_to_each(monkeypatch):
    data = libraries.require("torch_geometric.data")
    graphs = [data.Data(x=torch.zeros(3, 2)) for _ in range(500)]
    visits = []
    parts = Fingerprint._parts
    monkeypatch.setattr(Fingerprint, "_parts", lambda *given: visits.append(1) or parts(*given))
    before = Fingerprint(graphs).total
    assert len(visits) < len(graphs) and Fingerprint(graphs).total == before
    graphs[400].x.numpy()[2, 1] = 1
    assert Fingerprint(graphs).total != before
