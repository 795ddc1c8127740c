"""The rules on which the other `cuda` tests rely. A real GPU should pass the same tests."""

import copy
import io
import os

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.cuda
MIB = 2**20


def test_only_a_copy_crosses_devices():
    ones = torch.ones(2, device="cuda")
    assert (ones * torch.tensor(2.0)).cpu().tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="same device"):
        ones + torch.ones(2)


def test_a_capture_runs_nothing_and_a_replay_reads_the_same_memory():
    count = torch.zeros(1, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = count.add_(1) * 2
    assert count.item() == 0
    graph.replay()
    graph.replay()
    assert (count.item(), doubled.item()) == (2, 4)


def test_a_capture_on_the_wrong_device_is_empty(card):
    count = torch.zeros(1, device="cuda:1")
    with pytest.warns(UserWarning, match="empty"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        count.add_(1)
    assert count.item() == 1


def test_a_pool_keeps_its_memory_until_its_graph_is_reset(card):
    card(memory_mib=torch.cuda.memory_reserved() / MIB + 3)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.ones(2 * MIB, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()
    with pytest.raises(torch.OutOfMemoryError):
        torch.ones(2 * MIB, dtype=torch.uint8, device="cuda")
    graph.reset()
    assert torch.ones(2 * MIB, dtype=torch.uint8, device="cuda").all()


def test_freed_memory_stays_reserved_until_the_cache_is_emptied():
    torch.cuda.empty_cache()
    allocated = torch.cuda.memory_allocated()
    reserved = torch.cuda.memory_reserved()
    torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_allocated() <= allocated
    assert torch.cuda.memory_reserved() >= reserved + 64 * MIB
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved


def test_reading_a_value_waits_for_the_queue():
    one = torch.ones(1, device="cuda")
    torch.cuda._sleep(10**9)
    assert not torch.cuda.current_stream().query()
    one.item()
    assert torch.cuda.current_stream().query()


@pytest.mark.parametrize(("capability", "rounds"), [((8, 0), True), ((7, 5), False)])
def test_tf32_rounds_the_factors_from_ampere_on(card, capability, rounds):
    card(capability=capability)
    factor = torch.full((1, 1), 1 + 2**-12, device="cuda")
    one = torch.ones(1, 1, device="cuda")
    assert (factor @ one).item() > 1
    torch.backends.cuda.matmul.allow_tf32 = True
    assert ((factor @ one).item() == 1) == rounds


def test_the_device_has_a_generator_of_its_own():
    state = torch.get_rng_state()
    torch.cuda.manual_seed(3)
    first = torch.rand(4, device="cuda")
    torch.cuda.manual_seed(3)
    assert torch.equal(torch.rand(4, device="cuda"), first)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_forked_process_cannot_use_cuda():
    torch.ones(1, device="cuda")
    if (child := os.fork()) == 0:
        try:
            torch.ones(1, device="cuda")
        except RuntimeError:
            os._exit(3)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_a_saved_rnn_has_the_gradients_that_it_has_on_the_cpu(kind):
    on_cpu = kind(4, 8)
    file = io.BytesIO()
    torch.save(copy.deepcopy(on_cpu).cuda(), file)
    file.seek(0)
    on_gpu = torch.load(file, weights_only=False)
    inputs = torch.randn(5, 3, 4)
    on_cpu(inputs)[0].sum().backward()
    on_gpu(inputs.cuda())[0].sum().backward()
    for ours, theirs in zip(on_gpu.parameters(), on_cpu.parameters()):
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad, atol=1e-2, rtol=1e-2)
