"""`torch.cuda`'s memory functions, and storages on the device. device/memory.cpp has the rules."""

import torch

from simulated_gpu.cards import index_of
from simulated_gpu.library import Counts, native


def counts_of(device) -> Counts:
    return native.memory_counts(index_of(device)).contents


def memory_stats_as_nested_dict(device=None) -> dict:
    """torch/cuda/memory.py derives `memory_stats`, `memory_allocated` and the rest from this."""
    counts = counts_of(device)
    allocated = {
        "current": counts.allocated,
        "peak": counts.peak_allocated,
        "allocated": counts.ever_allocated,
    }
    reserved = {"current": counts.reserved, "peak": counts.peak_reserved}
    return {"allocated_bytes": {"all": allocated}, "reserved_bytes": {"all": reserved}}


def reset_peak_memory_stats(device=None) -> None:
    counts = counts_of(device)
    counts.peak_allocated = counts.allocated
    counts.peak_reserved = counts.reserved


def mem_get_info(device=None) -> tuple[int, int]:
    counts = counts_of(device)
    return counts.total - counts.reserved, counts.total


def empty_cache() -> None:
    native.empty_cache()


def new_storage(cls, *arguments, **named):
    """`UntypedStorage.__new__`, which `deepcopy` and `torch.load` call with a device."""
    device = named.get("device")
    if device is not None and torch.device(device).type == "cuda":
        return torch.empty(arguments or 0, dtype=torch.uint8, device=device).untyped_storage()
    return torch._C.StorageBase.__new__(cls, *arguments, **named)


TORCH_CUDA = {
    "memory_stats_as_nested_dict": memory_stats_as_nested_dict,
    "reset_peak_memory_stats": reset_peak_memory_stats,
    "mem_get_info": mem_get_info,
    "get_per_process_memory_fraction": lambda device=None: 1.0,
    "empty_cache": empty_cache,
}
