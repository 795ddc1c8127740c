"""What each kind of training loop supports. A runner declares one of these."""

from dataclasses import dataclass

from autotune.settings import RECORDED, in_scope


@dataclass(frozen=True)
class Capabilities:
    name: str
    settings: frozenset[str]  # that it can apply
    traces: bool = False
    fp16_devices: tuple[str, ...] = ("cuda",)  # where it has a gradient scaler
    trainer: str = ""  # who owns the loop, if the user does not
    unused_keys: tuple[str, ...] = ()  # of a config, since the trainer has its own
    builds_loader: bool = False
    is_script: bool = False  # its trials are its own steps


# A new setting of the step is left out of the other loops until they are taught it.
_ANYWHERE = frozenset({*in_scope("process", "batch", "rate", "loader", "workers"), "autocast"})
_IN_TRAINERS = _ANYWHERE | {"accumulate", "channels_last", "fused_optimizer"}
LOOPS = {
    "autotune": Capabilities(
        "`loop: autotune`",
        _ANYWHERE | set(in_scope("cache", "step")),
        traces=True,
        fp16_devices=("cpu", "cuda", "mps"),
    ),
    "own": Capabilities("`loop: own`", _ANYWHERE - {"warmup_steps"} | {"cache"}, fp16_devices=()),
    "lightning": Capabilities(
        "`loop: lightning`",
        _IN_TRAINERS,
        trainer="the LightningModule",
        unused_keys=("step", "loss", "scheduler", "optimizer"),
    ),
    "transformers": Capabilities(
        "`loop: transformers`",
        _IN_TRAINERS | {"compile"},
        trainer="the Trainer",
        unused_keys=("step", "loss", "scheduler"),
        builds_loader=True,
    ),
}
# The batch, the rates and the device stay the script's.
_IN_SCRIPTS = {*in_scope("process", "loader", "workers", "cache"), *RECORDED, "fused_optimizer"}
SCRIPT = Capabilities(
    "this script",
    frozenset(_IN_SCRIPTS - {"device", "keep_on_host"}),
    traces=True,
    fp16_devices=(),
    is_script=True,
)
