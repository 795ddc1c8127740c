"""`make_step`: one call trains on one batch, with the tuned settings."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from autotune.errors import ConfigError, warn
from autotune.runtime import distributed, process, tree
from autotune.runtime.step import layers
from autotune.runtime.step.backward import Backward, Step, choose_step
from autotune.runtime.step.update import Updater
from autotune.settings import Settings


class TrainStep:
    """The function that `make_step` returns: each call trains on one batch.

    Every `accumulate`-th call updates the weights with the mean gradient. The model and the
    optimizer stay yours: schedulers, changed rates, `eval()`, freezing and checkpoints behave as in
    eager PyTorch. The optimizer's step hooks see unscaled gradients, so they are the place for
    custom clipping or an EMA.

    Attributes:
        device: The device that holds the model.
        updated: Whether the last call or `flush` made an update. Step a per-update scheduler when
            it is true. An update that fp16's gradient scaler skipped counts too.
        replay: What records and replays the step, or None if nothing does. It is for autotune's
            own use.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        settings: Settings,
        step: Step,
        clip_norm: float | None,
    ) -> None:
        self.device = process.device_of(settings)
        self.updated = False
        self._accumulate = settings.accumulate
        self._pending_batches = 0
        self._moves_batches = self.device.type != "cpu"
        self._keep_on_host = settings.keep_on_host
        self._updater = Updater(model, optimizer, settings, self.device, clip_norm)
        self._parallel: DistributedDataParallel | None = None
        self._why_no_replay = ""
        if distributed.world_size() > 1 or isinstance(model, DistributedDataParallel):
            self._parallel, step = distributed.parallel(model, step)
            if settings.is_replayed:
                self._why_no_replay = "a step is not replayed under DistributedDataParallel"
                warn(
                    f"CUDA Graphs and tracing are off: {self._why_no_replay}. "
                    "Search under torchrun for the best settings there."
                )
        records = settings.is_replayed and not self._why_no_replay
        self._backward = Backward(model, step, settings, self._updater, records=records)
        self.replay = self._backward.replay
        if settings.cuda_graph and settings.accumulate == 1:
            self._backward.borrowers = self._updater.zeroed
        self._unchecked_model: nn.Module | None = model

    def __call__(self, batch: Any) -> Any:
        """Add one batch's gradients, and update the weights if an update is due.

        The gradients of the optimizer's parameters are cleared before each update's first batch.

        Args:
            batch: What your step takes. Unless the device is the CPU, it is moved there, except
                for the fields in `keep_on_host`.

        Returns:
            What your step returned, detached and safe to keep.

        Raises:
            ConfigError: The step returned no loss of one value, the batch does not suit `loss` or
                the model, or it lacks a field that `keep_on_host` names. Errors of your own step
                are passed on.

        Warns:
            AutotuneWarning: The whole model is in eval mode at the first call, though it has
                layers that train differently, or a setting had to be turned off.
        """
        # Only now, since the script may call `train` after `make_step`.
        if self._unchecked_model is not None:
            _warn_if_in_eval_mode(self._unchecked_model)
            self._unchecked_model = None
        if self._moves_batches:
            batch = tree.to_device(batch, self.device, keep=self._keep_on_host)
        is_last = self._pending_batches + 1 >= self._accumulate
        if self._pending_batches == 0:
            self._updater.zero_grad()
        if self._parallel and not is_last:
            with self._parallel.no_sync():
                output = self._backward(batch)
        else:
            output = self._backward(batch)
        self.updated = is_last
        batches = self._pending_batches + 1
        self._pending_batches = 0 if is_last else batches
        if is_last:
            self._updater(batches)
        return output

    def flush(self) -> bool:
        """Update with the mean gradient of the batches left over from accumulation.

        Call it at the end of an epoch. Under DistributedDataParallel, every rank must call it.

        Returns:
            Whether any batches were left over, and so whether there was an update.
        """
        batches = self._pending_batches
        self._pending_batches = 0
        self.updated = batches > 0
        if batches:
            if self._parallel:
                distributed.average(self._updater.gradients(), self._parallel)
            self._updater(batches)
        return self.updated

    @property
    def grad_norm(self) -> Tensor | None:
        """The last update's gradient norm before clipping, or None without `clip_norm`.

        It is None before the first update too. The tensor is a copy, and safe to keep.
        """
        norm = self._updater.grad_norm
        return None if norm is None else norm.clone()

    @property
    def compiled_runs(self) -> int:
        """How often code from `compile: default` or `max-autotune` has run."""
        return self._backward.engine.compiled if self._backward.engine else 0

    @property
    def preparations(self) -> int:
        """A count that grows with each step that is slow because it records or compiles."""
        engine = self._backward.engine
        recordings = self.replay.recordings if self.replay else 0
        return recordings + (engine.preparations if engine else 0)

    @property
    def problem(self) -> str:
        """Why one of the settings is not in force, or an empty string."""
        parts = (self._backward, self._updater.fused, self._updater.foreach)
        return next((part.problem for part in parts if part and part.problem), self._why_no_replay)

    def state_dict(self) -> dict[str, Any]:
        """Return the warm-up's progress and the gradient scaler's state, for a checkpoint.

        Call it after an update or after `flush`, since accumulated gradients are not saved. Save
        the model and the optimizer as usual.
        """
        scaler = self._updater.scaler
        return {"updates": self._updater.updates, "scaler": scaler.state_dict() if scaler else {}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from a checkpoint, and drop the batches accumulated since the last update.

        Args:
            state: What `state_dict` returned. Its scaler is used only if this step has one too.
        """
        self._updater.updates = state["updates"]
        self._pending_batches = 0
        if self._updater.scaler and state["scaler"]:
            self._updater.scaler.load_state_dict(state["scaler"])


def _warn_if_in_eval_mode(model: nn.Module) -> None:
    """Warn if the whole model is in eval mode, and that changes what it computes."""
    modules = list(model.modules())
    if not any(module.training for module in modules) and any(map(layers.has_modes, modules)):
        warn(
            "The whole model is in eval mode, so it trains with dropout off and BatchNorm frozen. "
            "`from_pretrained` returns it that way. Call `model.train()` first."
        )


def _warn_if_rate_is_unscaled(optimizer: Optimizer, settings: Settings) -> None:
    """Warn if the optimizer still has the learning rate for the original batch size."""
    rates = [
        float(group.get("max_lr", group.get("initial_lr", group["lr"])))
        for group in optimizer.param_groups
    ]
    unscaled = settings.lr / settings.lr_scale

    def has_rate(rate: float) -> bool:
        return any(math.isclose(rate, own, rel_tol=1e-3) for own in rates)

    if has_rate(unscaled) and not has_rate(settings.lr):
        warn(
            f"The batch size was changed, and the rate with it, to {settings.lr:.3g}, but the "
            f"optimizer still has {unscaled:.3g}. Pass `settings.lr`, or multiply your own rates "
            "by `settings.lr_scale`, or load the file with `same_batch=True`."
        )


def make_step(
    model: nn.Module,
    optimizer: Optimizer,
    settings: Settings,
    *,
    step: Step | None = None,
    loss: Callable[..., Any] | None = None,
    clip_norm: float | None = None,
) -> TrainStep:
    """Move the model, apply the settings, and return a function that trains on one batch.

    Give `step` or `loss`, or neither for a LightningModule or a Hugging Face model. The
    process-wide settings are applied as by `apply`. With several ranks under torchrun, the step
    runs under DistributedDataParallel, and a process group is started if there is none.

    Args:
        model: The model. It is moved to the settings' device in place.
        optimizer: The model's one optimizer. Make it with `lr=settings.lr`, or use `scale_lr`.
        settings: The tuned settings, as from `autotune.load`.
        step: `step(model, batch)` returns the loss as a tensor of one value, or a dict with it
            under "loss". It must not call `backward` or the optimizer.
        loss: `loss(output, target)`, for batches of (input, target). A class is called with no
            arguments to make it, and a module is moved to the device.
        clip_norm: The norm to which the optimizer's gradients are clipped before each update.

    Returns:
        A `TrainStep`. Call it with each batch.

    Raises:
        ConfigError: `optimizer` is not one `torch.optim.Optimizer`, or both `step` and `loss`
            are given.

    Warns:
        AutotuneWarning: A setting cannot be used with this machine, model or optimizer, and is
            off. Or the batch size was changed, and the optimizer still has the old rate.
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ConfigError(
            f"make_step needs one optimizer, but got a {type(optimizer).__name__}. "
            "For several, write the loop with `autotune.apply` and `autotune.autocast`."
        )
    settings = process.apply(settings)
    device = process.device_of(settings)
    model.to(device)
    if settings.channels_last:
        layers.use_channels_last(model)
    if settings.autocast == "bf16" and settings.on_cuda and layers.has_rnn(model):
        warn(f"Autocast is off: {layers.RNN_IN_BF16}. Use `autocast: fp16`.")
        settings = settings.replace(autocast="none")
    _warn_if_rate_is_unscaled(optimizer, settings)
    return TrainStep(model, optimizer, settings, choose_step(model, step, loss, device), clip_norm)
