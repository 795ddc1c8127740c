"""Counts the memory that a recording's check or its CUDA Graph would take, before it takes any."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autotune import units
from autotune.errors import Cause
from autotune.machine import resources
from autotune.runtime.replay.refusals import Unrecordable

_HOST_SHARE = 0.5  # of the free memory. The kernel ends a process that takes too much
# A graph keeps a step's memory in a pool of its own. Beside it there must be room for an eager
# step, such as an epoch's last, and as much again for what has not run yet, such as evaluation.
_STEPS_OF_ROOM = 3


def require_for_check(inputs: Sequence[Any], trained: list[int], device: torch.device) -> None:
    """Refuse unless the host can hold a copy of the weights, and the gradients to compare."""
    gradients = sum(inputs[index].nbytes for index in trained)
    sets = 2 if device.type == "cpu" else 1
    copies = sum(tensor.nbytes for tensor in inputs if isinstance(tensor, Tensor))
    needed = copies + sets * gradients
    free = resources.usable_memory()[1]
    if needed > _HOST_SHARE * free:
        raise Unrecordable(
            f"checking it takes {units.size(needed)} of host memory for a copy of the model, "
            f"and only {units.size(free)} are free"
        )


def _allowed_share(device: torch.device) -> float:
    """Return the share of the GPU to which the program has limited itself."""
    try:
        return torch.cuda.get_per_process_memory_fraction(device)
    except (AttributeError, RuntimeError):  # only torch's own allocators keep such a limit
        return 1.0


def _free_bytes(device: torch.device) -> float:
    """Return the GPU memory that this process may still take, after emptying torch's cache."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    allowed = _allowed_share(device) * total
    return min(free, allowed - torch.cuda.memory_reserved(device))


def require_for_graph(device: torch.device) -> None:
    """Refuse unless the GPU has room for a graph. Call it just after an eager step.

    The peak is the program's so far: resetting it would change what the program reads there.
    """
    if device.type != "cuda":
        return
    step = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    needed = _STEPS_OF_ROOM * step
    free = _free_bytes(device)
    if needed > free:
        raise Unrecordable(
            f"a graph and the eager steps beside it need {units.size(needed)} of GPU memory, "
            f"and only {units.size(free)} are free",
            Cause.NO_HEADROOM,
        )
