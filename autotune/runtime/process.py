"""The settings that belong to the whole process, and the device."""

import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from autotune.errors import warn
from autotune.machine import allocator
from autotune.runtime import private
from autotune.settings import Settings, describe

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_told: set[Settings] = set()


def usable(settings: Settings) -> Settings:
    """The settings, less what this machine cannot run. Says so once."""
    changes: dict[str, Any] = {}
    cause = f"this machine has no {settings.device} device"
    if settings.on_cuda and torch.cuda.is_available():
        if (torch.device(settings.device).index or 0) >= torch.cuda.device_count():
            changes = {"device": "cuda"}
        elif settings.autocast == "bf16" and torch.cuda.get_device_capability() < (8, 0):
            changes, cause = {"autocast": "none"}, "this GPU only emulates bf16"
    elif settings.on_cuda or (settings.device == "mps" and not torch.backends.mps.is_available()):
        changes = {"device": "cpu", "cuda_graph": False, "pin_memory": False}
        if settings.autocast not in private.cpu_precisions():
            changes["autocast"] = "none"
    elif settings.cuda_graph:
        changes, cause = {"cuda_graph": False}, f"the device is {settings.device}, not cuda"
    if not changes:
        return settings
    degraded = settings.replace(**changes)
    if settings not in _told:
        _told.add(settings)
        warn(
            f"Running with {describe(degraded.changes_from(settings))}, because {cause}. "
            "Search again on this machine for its best settings."
        )
    return degraded


def device_of(settings: Settings) -> torch.device:
    """Under torchrun, `cuda` is this process's own GPU."""
    if settings.on_cuda and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        return torch.device(
            "cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
        )
    return torch.device(settings.device)


def apply(settings: Settings) -> Settings:
    """Apply the process-wide settings, and return the settings as this machine can run them."""
    settings = usable(settings)
    device = device_of(settings)
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    if settings.num_threads is not None:
        torch.set_num_threads(settings.num_threads)
    if settings.tf32 is not None:
        # Setting `fp32_precision` would make the getters that Inductor and Lightning call raise.
        torch.backends.cuda.matmul.allow_tf32 = settings.tf32
    if settings.cudnn_benchmark is not None:
        torch.backends.cudnn.benchmark = settings.cudnn_benchmark
    if settings.keep_freed_memory:
        allocator.keep_freed_memory()
    return settings


def autocast(settings: Settings) -> AbstractContextManager[Any]:
    """The tuned precision, for a forward pass. Safe round a whole loop too."""
    settings = usable(settings)
    if settings.autocast == "none":
        return nullcontext()
    kind = torch.device(settings.device).type
    return torch.autocast(kind, _DTYPES[settings.autocast], cache_enabled=False)


@contextmanager
def restored() -> Iterator[None]:
    """Undo `apply` afterwards, but for the allocator."""
    threads, benchmark = torch.get_num_threads(), torch.backends.cudnn.benchmark
    tf32, precision = torch.backends.cuda.matmul.allow_tf32, torch.backends.fp32_precision  # type: ignore[attr-defined]
    try:
        with warnings.catch_warnings():
            yield
    finally:
        torch.set_num_threads(threads)
        torch.backends.cudnn.benchmark = benchmark
        # Transformers sets this one, and the next getter raises until it is put back.
        torch.backends.fp32_precision = precision  # type: ignore[attr-defined]
        if torch.backends.cuda.matmul.allow_tf32 != tf32:
            torch.backends.cuda.matmul.allow_tf32 = tf32


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def gpu_uuid(device: torch.device) -> str | None:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
