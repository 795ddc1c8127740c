"""Which cards are simulated, which one is current, and what `torch.cuda` says about them."""

import os
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from simulated_gpu.library import DEVICES, native

AMPERE = (8, 0)  # the first cards with bf16 and TF32


@dataclass(frozen=True)
class Card:
    memory_mib: float
    capability: tuple[int, int]
    product_s: float  # for which a matrix product or a convolution keeps the queue busy

    @classmethod
    def from_environment(cls) -> "Card":
        major, minor = os.environ.get("SIMULATED_GPU_CAPABILITY", "8.6").split(".")
        return cls(
            memory_mib=float(os.environ.get("SIMULATED_GPU_MIB", 4096)),
            capability=(int(major), int(minor)),
            product_s=float(os.environ.get("SIMULATED_GPU_PRODUCT_S", 0)),
        )


fitted = Card.from_environment()


def fit(card: Card) -> None:
    """Make both devices cards of this kind. Their tensors stay."""
    global fitted
    fitted = card
    native.set_product_s(card.product_s)
    native.set_has_tf32_cores(card.capability >= AMPERE)
    for index in range(DEVICES):
        native.memory_counts(index).contents.total = int(card.memory_mib * 2**20)


def index_of(device) -> int:
    """The index of a device in any of its spellings. With none, the current device's."""
    if device is not None and not isinstance(device, int):
        device = torch.device(device).index
    return native.get_device() if device is None else device


def lazy_init() -> None:
    if native.is_in_bad_fork():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    native.start()


def is_initialized() -> bool:
    return bool(native.has_started() and not native.is_in_bad_fork())


def exchange_device(index: int) -> int:
    """Select a device, unless the index is negative, and return the one that was current."""
    previous = native.get_device()
    if index >= DEVICES:
        raise RuntimeError("CUDA error: invalid device ordinal")
    if index >= 0:
        native.set_device(index)
    return previous


def get_device_properties(device=None) -> SimpleNamespace:
    return SimpleNamespace(
        name="Simulated GPU",
        major=fitted.capability[0],
        minor=fitted.capability[1],
        uuid=f"simulated-{index_of(device)}",
        total_memory=int(fitted.memory_mib * 2**20),
        multi_processor_count=80,
    )


TORCH_CUDA = {
    "is_available": lambda: True,
    "device_count": lambda: 1 if os.environ.get("CUDA_VISIBLE_DEVICES") == "0" else DEVICES,
    "init": lazy_init,
    "_lazy_init": lazy_init,
    "is_initialized": is_initialized,
    "_is_in_bad_fork": lambda: bool(native.is_in_bad_fork()),
    "current_device": lambda: index_of(None),
    "set_device": lambda device: exchange_device(index_of(device)),
    # Dynamo keeps a table of torch's functions, in which these must be two.
    "_exchange_device": lambda index: exchange_device(index),
    "_maybe_exchange_device": lambda index: exchange_device(index),
    "get_device_properties": get_device_properties,
    "is_bf16_supported": lambda including_emulation=True: (
        including_emulation or fitted.capability >= AMPERE
    ),
}
