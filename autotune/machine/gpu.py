"""NVML. A figure that the driver cannot give (none installed, WSL, MIG) is `None`."""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import pynvml

T = TypeVar("T")


@functools.cache
def _start(process: int) -> None:
    """Start NVML once in each process, since that takes milliseconds."""
    pynvml.nvmlInit()


def _ask(query: Callable[[], T]) -> T | None:
    try:
        _start(os.getpid())
        return query()
    except pynvml.NVMLError:
        return None


def _about(uuid: str | None, query: Callable[[Any], T]) -> T | None:
    """By UUID, because NVML's indices ignore CUDA_VISIBLE_DEVICES."""
    if uuid is None:
        return None
    name = uuid if uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}"
    return _ask(lambda: query(pynvml.nvmlDeviceGetHandleByUUID(name)))


def busy_percent(uuid: str | None) -> float | None:
    return _about(uuid, lambda gpu: float(pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu))


def used_bytes(uuid: str | None) -> int | None:
    return _about(uuid, lambda gpu: int(pynvml.nvmlDeviceGetMemoryInfo(gpu).used))


def energy_joules(uuid: str | None) -> float | None:
    return _about(uuid, lambda gpu: pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000)


def visible_names() -> list[str]:
    """The GPUs that CUDA would see, found without starting CUDA."""

    def names() -> list[str]:
        gpus = [pynvml.nvmlDeviceGetHandleByIndex(n) for n in range(pynvml.nvmlDeviceGetCount())]
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible is not None:
            wanted = [word.strip() for word in visible.split(",") if word.strip()]
            prefixes = tuple(word for word in wanted if word.startswith("GPU-"))
            gpus = [
                gpu
                for index, gpu in enumerate(gpus)
                if str(index) in wanted or pynvml.nvmlDeviceGetUUID(gpu).startswith(prefixes)
            ] + [pynvml.nvmlDeviceGetHandleByUUID(w) for w in wanted if w.startswith("MIG-")]
        return [pynvml.nvmlDeviceGetName(gpu) for gpu in gpus]

    return _ask(names) or []
