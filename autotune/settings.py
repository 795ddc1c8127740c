"""Everything that a search can change, as one frozen model."""

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator

_SPELLINGS = {
    **dict.fromkeys(("off", "no", "false", "null"), "none"),
    "bfloat16": "bf16",
    "float16": "fp16",
    "half": "fp16",
    "max_autotune": "max-autotune",
    "max-autotune-no-cudagraphs": "max-autotune",
}


def _word(value: Any) -> Any:
    word = str(value).strip().lower().removeprefix("torch.")
    return _SPELLINGS.get(word, word)


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _optional(value: Any) -> Any:
    return None if isinstance(value, str) and value.strip().lower() == "none" else value


Word = BeforeValidator(_word)
Optional = BeforeValidator(_optional)
Count = Annotated[int, Field(ge=0), BeforeValidator(_number)]
Size = Annotated[int, Field(ge=1), BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)]


class Settings(BaseModel):
    """How to run a training job. `None` leaves PyTorch as it is."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    device: Annotated[str, Word] = "cpu"
    batch_size: Size = 32
    accumulate: Size = 1
    lr: Positive = 1e-3
    warmup_steps: Count = 0
    lr_scale: Positive = 1.0
    batch_scale: Positive = 1.0
    num_workers: Count = 0
    prefetch_factor: Annotated[Size | None, Optional] = None
    persistent_workers: bool = False
    pin_memory: bool = False
    num_threads: Annotated[Size | None, Optional] = None
    worker_threads: Annotated[Size | None, Optional] = None
    reset_affinity: bool = False
    cache: Annotated[Literal["none", "memory", "device"], Word] = "none"
    autocast: Annotated[Literal["none", "bf16", "fp16"], Word] = "none"
    tf32: Annotated[bool | None, Optional] = None
    cudnn_benchmark: Annotated[bool | None, Optional] = None
    channels_last: bool = False
    fused_optimizer: bool = False
    cuda_graph: bool = False
    compile: Annotated[Literal["none", "default", "max-autotune", "traced"], Word] = "none"
    keep_freed_memory: bool = False

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", device):
            raise ValueError("expected cpu, cuda, cuda:N or mps")
        return device

    @property
    def on_cuda(self) -> bool:
        return self.device.startswith("cuda")

    @property
    def samples_per_update(self) -> int:
        """In one process."""
        return self.batch_size * self.accumulate

    def replace(self, **changes: Any) -> "Settings":
        """A validated copy with some settings changed."""
        return Settings(**{**self.__dict__, **changes})

    def changes_from(self, other: "Settings") -> dict[str, Any]:
        """The settings that differ from `other`, with their values here."""
        return {name: value for name, value in self if value != getattr(other, name)}

    def only(self, names: tuple[str, ...]) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in names)


# Follow from the samples per update; never searched on their own.
DERIVED = ("lr", "warmup_steps", "lr_scale", "batch_scale")
# Mean nothing without workers.
WORKER_OPTIONS = ("prefetch_factor", "persistent_workers", "worker_threads", "reset_affinity")
WORKERS = ("num_workers", *WORKER_OPTIONS)
# Compiled code is built for these values, so a change costs another compilation.
COMPILED_FOR = (
    *("device", "batch_size", "num_threads", "autocast", "tf32", "channels_last", "compile"),
    "keep_freed_memory",
)
# Can change the numbers that a step computes.
NUMERICS = (
    *("device", "autocast", "tf32", "cudnn_benchmark", "channels_last", "fused_optimizer"),
    *("cuda_graph", "compile"),
)


def spell(value: Any) -> str:
    """A setting's value as a config would have it."""
    if isinstance(value, float):
        return f"{value:.4g}"
    return "default" if value is None else str(value).lower()


def describe(changes: dict[str, Any]) -> str:
    return ", ".join(f"{name}: {spell(value)}" for name, value in changes.items())
