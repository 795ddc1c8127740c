"""The devices' default generators, on which torch/cuda/random.py builds its functions."""

import torch

from simulated_gpu.library import DEVICES, native


class DefaultGenerator:
    """A CPU generator, from which device/kernels.cpp draws for one device."""

    def __init__(self, index):
        self._generator = torch.ops.simulated_gpu.default_generator(index)

    def __getattr__(self, name):
        return getattr(self._generator, name)

    def manual_seed(self, seed):
        """With the same seed, a GPU and the CPU draw different numbers."""
        self._generator.manual_seed(seed ^ 1)

    def initial_seed(self):
        return self._generator.initial_seed() ^ 1

    def graphsafe_set_state(self, other):
        self._generator.set_state(other.get_state())


def call_unless_forked(function, **_) -> None:
    """`torch.cuda._lazy_call`, which waits for CUDA to start. These generators need not."""
    if not native.is_in_bad_fork():
        function()


TORCH_CUDA = {
    "default_generators": tuple(map(DefaultGenerator, range(DEVICES))),
    "_lazy_call": call_unless_forked,
}
