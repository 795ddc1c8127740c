"""Compares a recording's first run with eager PyTorch, and undoes what both runs changed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from autotune import _torch
from autotune.runtime import process

_SMALL = 0.01  # of the largest gradient. A smaller one may be nothing but rounding noise


def on_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return copies that take none of the device's memory."""
    return [tensor.to("cpu", copy=True) for tensor in tensors]


class Rewind:
    """Puts the inputs and the generators back, so that trial runs leave no mark."""

    def __init__(self, inputs: Sequence[Tensor], device: torch.device) -> None:
        self._inputs = inputs
        self._device = device
        self._saved = on_host(inputs)
        self._versions = list(map(_torch.version, inputs))
        self._random = process.generator_states(device)

    def written(self) -> list[int]:
        """Return the changed inputs. BatchNorm's kernels change a tensor and not its version."""
        return [
            index
            for index, (now, was) in enumerate(zip(self._inputs, self._saved))
            if _torch.version(now) != self._versions[index]
            or not torch.allclose(now.cpu(), was, 0, 0, equal_nan=True)
        ]

    def __call__(self) -> None:
        for index in self.written():
            self._inputs[index].copy_(self._saved[index])
            self._versions[index] = _torch.version(self._inputs[index])
        process.set_generator_states(self._random, self._device)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.cpu() if tensor.is_complex() else tensor.cpu().float()


def _size(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.nan_to_num(0, 0, 0)))


def agree(ours: Sequence[Tensor], theirs: Sequence[Tensor], tolerance: float) -> bool:
    """Return whether each relative error is within the tolerance. It copies one pair at a time."""
    # Integers, such as an argmax, can flip on a rounding error.
    pairs = [(a, b) for a, b in zip(ours, theirs) if b.is_floating_point() or b.is_complex()]
    floor = _SMALL * max((_size(_widened(b)) for _, b in pairs), default=0)
    overflowed = any(b.isnan().any() for _, b in pairs)  # as a gradient scaler's first steps do
    for pair in pairs:
        one, other = map(_widened, pair)
        if one.isnan().any() and not overflowed:
            return False
        if _size(one - other) > tolerance * max(_size(other), floor):
            return False
    return True
