"""Two real ranks against one process. Run as a script, this file is what each rank does."""

import os
import socket
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import autotune
from autotune import Settings

pytestmark = pytest.mark.slow

WAYS = {
    "plain": {},
    "cached": {"cache": "memory", "fused_optimizer": True},
    "accumulated": {"accumulate": 3},  # 5 batches an epoch, so two are flushed
    "own_wrapper": {"accumulate": 2},
    "traced": {"compile": "traced"},
}


def train(way, batch_size):
    torch.manual_seed(0)
    dataset = TensorDataset(torch.randn(36, 4), torch.randn(36, 1))
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    settings, trained, order = Settings(batch_size=batch_size, **WAYS[way]), model, {}
    if "RANK" not in os.environ:
        settings = settings.replace(compile="none")
        order = {"sampler": DistributedSampler(dataset, 1, 0)}
    elif way == "own_wrapper":
        trained, order = DistributedDataParallel(model), {"sampler": DistributedSampler(dataset)}
    loader = autotune.make_loader(dataset, settings, **(order or {"shuffle": True}))
    step = autotune.make_step(trained, optimizer, settings, loss=nn.MSELoss, clip_norm=1.0)
    for epoch in range(3):
        if order:
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            step(batch)
        step.flush()
    assert ("not replayed" in step.problem) == settings.is_replayed
    return model.state_dict()


def run_rank(folder):
    results = {}
    for way in WAYS:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", autotune.AutotuneWarning)
            weights = train(way, batch_size=4)
        ours = [str(w.message) for w in caught if w.category is autotune.AutotuneWarning]
        results[way] = weights, ours
    torch.save(results, folder / f"{os.environ['RANK']}.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", __file__, str(folder)]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(command, env=environment) as launcher:
        try:
            assert launcher.wait(300) == 0
        finally:
            launcher.terminate()  # unlike a kill, this ends the ranks too
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("way", WAYS)
def test_two_ranks_end_with_the_weights_of_one_process(ranks, way):
    expected = train(way, batch_size=8)
    for results in ranks:
        torch.testing.assert_close(results[way][0], expected)


def test_only_tracing_is_turned_off_and_it_says_so(ranks):
    messages = {way: said for way, (_, said) in ranks[0].items() if said}
    assert list(messages) == ["traced"]
    assert "tracing are off" in messages["traced"][0]


@pytest.fixture(params=[0, 2])
def rank(request, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    monkeypatch.setenv("RANK", str(request.param))
    return request.param


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("cache", ["none", "memory"])
@pytest.mark.parametrize("dataset", [list(range(11)), TensorDataset(torch.arange(11))])
def test_shards_pads_and_reshuffles_as_distributed_sampler(rank, dataset, cache, shuffle):
    loader = autotune.make_loader(dataset, Settings(batch_size=3, cache=cache), shuffle=shuffle)
    sampler = DistributedSampler(dataset, 3, rank, shuffle=shuffle)
    plain = DataLoader(dataset, 3, sampler=sampler)
    for epoch in (0, 1, 2, 7, 8):
        if epoch == 7:
            loader.sampler.set_epoch(7)
        sampler.set_epoch(epoch)
        assert len(loader) == len(plain)
        torch.testing.assert_close(list(loader), list(plain))


def test_unbatched_workers_advance_one_epoch_at_a_time(rank):
    rows = list(range(11))
    loader = autotune.make_loader(rows, Settings(num_workers=1), shuffle=True, batch_size=None)
    assert list(loader) == list(DistributedSampler(rows, 3, rank))


@pytest.mark.parametrize("options", [{"train": False}, {"sampler": range(11)}])
def test_validation_data_and_the_users_sampler_are_not_sharded(rank, options):
    (batch,) = autotune.make_loader(list(range(11)), Settings(), **options)
    assert batch.tolist() == list(range(11))


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]))
