"""Puts the simulated device's functions in place of those that a CPU-only torch lacks."""

import torch

from simulated_gpu import cards, generators, graphs, memory, recurrent, streams
from simulated_gpu.library import native


def install() -> None:
    native.install()
    cards.fit(cards.fitted)
    recurrent.register()
    for part in (cards, generators, graphs, memory, streams):
        for name, replacement in part.TORCH_CUDA.items():
            for module in (torch.cuda, torch.cuda.memory, torch.cuda.random):
                if hasattr(module, name):
                    setattr(module, name, replacement)
    torch.UntypedStorage.__new__ = staticmethod(memory.new_storage)
    torch.Tensor.record_stream = lambda tensor, stream: None  # one queue frees nothing too early
    torch._C._cuda_clearCublasWorkspaces = lambda: None
