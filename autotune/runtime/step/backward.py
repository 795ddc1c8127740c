"""The first half of a step: the user's loss, and its gradients."""

import dis
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autotune.errors import Cause, ConfigError, Reason, warn
from autotune.runtime import private, source, tree
from autotune.runtime.process import autocast
from autotune.settings import Settings

Step = Callable[[Any, Any], Any]


def choose_step(model: nn.Module, step: Step | None, loss: Any, device: torch.device) -> Step:
    """The user's step, or the one that their loss or their model implies."""
    if step is not None and loss is not None:
        raise ConfigError("`step` and `loss` say the same thing. Keep one.")
    if step is not None:
        return step
    if loss is not None:
        loss = loss() if isinstance(loss, type) else loss
        return partial(_supervised, loss.to(device) if isinstance(loss, nn.Module) else loss)
    if hasattr(model, "training_step"):
        return _TrainingStep(model)
    return _own_loss


def _supervised(loss: Callable[[Any, Any], Tensor], model: nn.Module, batch: Any) -> Tensor:
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        raise ConfigError("`loss` needs batches of (input, target). For others, give a `step`.")
    return loss(model(batch[0]), batch[1])


def _own_loss(model: nn.Module, batch: Any) -> Tensor:
    output = model(**batch) if isinstance(batch, Mapping) else None
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None:
        raise ConfigError(
            "Nothing says how to compute the loss. Give `step` or `loss`, or for a Hugging Face "
            "model, batches that hold `labels`."
        )
    return loss


class _TrainingStep:
    """A LightningModule's. The batch index is counted only if read: a count stops any replay."""

    def __init__(self, model: Any) -> None:
        method = inspect.unwrap(model.training_step)
        names = list(inspect.signature(model.training_step).parameters)[1:2]
        used = [op.argval for op in dis.get_instructions(method) if op.opname.startswith("LOAD_")]
        used = [name for names in used for name in (names if type(names) is tuple else [names])]
        self.indexed, self.counts, self.index = bool(names), bool(names) and names[0] in used, 0

    def __call__(self, model: Any, batch: Any) -> Any:
        output = model.training_step(*((batch, self.index) if self.indexed else (batch,)))
        if self.counts:
            self.index += 1
        return output


def loss_of(output: Any) -> Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ConfigError(
            f"The step returned {found}. Return the loss as a tensor of one value, "
            'or a dict with it under "loss".'
        )
    return loss


class Backward:
    """Adds one batch's gradients to the parameters, and returns the step's result, detached."""

    def __init__(self, model: nn.Module, step: Step, settings: Settings, scaler: Any) -> None:
        self.model, self.step, self._scaler = model, step, scaler
        self._autocast = None if settings.autocast == "none" else autocast(settings)
        self._compiled: Step | None = None
        self._size: int | None = None
        self.problem = ""
        if settings.compile in ("default", "max-autotune"):
            self._compiled = torch.compile(step, options=private.compile_options(settings.compile))

    def __call__(self, batch: Any) -> Any:
        if self._compiled is None:
            return self.backward(batch)
        size = tree.length(batch)
        self._size = max(size, self._size or 0)
        if size < self._size:  # an epoch's last batch is not worth a compilation
            return self.backward(batch)
        try:
            return self.backward(batch, self._compiled)
        except Exception as error:
            if not private.is_compiler_failure(error):
                raise
            output = self.backward(batch)
            self._compiled, self.problem = None, explain(error)
            warn(f"torch.compile is off: {self.problem}. The step runs eagerly.")
            return output

    def backward(self, batch: Any, step: Step | None = None) -> Any:
        """Never compiled, unless `step` is."""
        step = step or self.step
        if self._autocast is None:
            output = step(self.model, batch)
        else:
            with self._autocast:
                output = step(self.model, batch)
        loss = loss_of(output)
        (self._scaler.scale(loss) if self._scaler else loss).backward()
        if output is loss:
            return loss.detach()
        return tree.mapped(lambda tensor: tensor.detach().clone(), output)


def explain(error: Exception) -> str:
    """Why a compilation or a recording failed, in a line."""
    if "InvalidCxxCompiler" in f"{error!r} {error}":
        return Reason(
            "no working C++ compiler was found. Install g++, or set CXX", Cause.NO_COMPILER
        )
    message = (str(error).strip().splitlines() or [""])[0]
    line = source.failing_line(error) or "the step"
    return f"{line} raised {type(error).__name__}: {message:.200}"
