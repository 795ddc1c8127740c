"""The second half of a step: unscale, clip, warm up, and move the weights."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autotune.runtime import private
from autotune.runtime.step import optimizers
from autotune.runtime.step.optimizers import DirectKernel, StateSnapshot
from autotune.settings import Settings


class Updater:
    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        settings: Settings,
        device: torch.device,
        clip_norm: float | None,
    ) -> None:
        self.optimizer, self._clip_norm, self.device = optimizer, clip_norm, device
        self._adapter = optimizers.Adapter(optimizer, model, settings.fused_optimizer)
        self._groups = len(optimizer.param_groups)
        self._warmup_steps = settings.warmup_steps
        # A graph holds on to the state tensors, which the direct kernel replaces.
        self._direct = settings.fused_optimizer and not settings.cuda_graph
        self._kernel: DirectKernel | None = None
        self.scaler = torch.amp.GradScaler(device.type) if settings.autocast == "fp16" else None
        self.updates = 0
        self.grad_norm: Tensor | None = None

    def __call__(self, batches: int) -> None:
        """Update with the mean of the gradients of so many batches."""
        groups = self.optimizer.param_groups
        if len(groups) != self._groups:
            self._adapter.adapt(self.optimizer)
            self._groups = len(groups)
        if batches > 1 and (gradients := self.gradients()):
            private.foreach_div_(gradients, batches)
        if self.updates < self._warmup_steps:
            self.step_with([{"lr": rate} for rate in self.rates()])
        else:
            self._step()
        self.updates += 1

    def zero_grad(self) -> None:
        for group in self.optimizer.param_groups:
            for p in group["params"]:
                p.grad = None

    def gradients(self) -> list[Tensor]:
        return [p.grad for p in optimizers.parameters(self.optimizer) if p.grad is not None]

    def rates(self) -> list[Any]:
        """For the coming update."""
        share = min(1.0, (self.updates + 1) / (self._warmup_steps or 1))
        return [group["lr"] * share for group in self.optimizer.param_groups]

    def step_with(self, changes: list[dict[str, Any]]) -> None:
        """The groups get their values back, or a scheduler would compound the change."""
        groups = self.optimizer.param_groups
        kept = [{name: group[name] for name in change} for group, change in zip(groups, changes)]
        for group, change in zip(groups, changes):
            group.update(change)
        try:
            self._step()
        finally:
            for group, values in zip(groups, kept):
                group.update(values)

    def _step(self) -> None:
        optimizer = self.optimizer
        if self.scaler:
            self.scaler.unscale_(optimizer)
        if self._clip_norm is not None:
            tensors = optimizers.parameters(optimizer)
            self.grad_norm = nn.utils.clip_grad_norm_(tensors, self._clip_norm)
        if self.scaler:
            self.scaler.step(optimizer)
            self.scaler.update()
        elif not self._direct or private.step_is_observed(optimizer):
            optimizer.step()
        elif self._kernel is None or not self._kernel.step():
            optimizer.step()
            self._kernel = DirectKernel(optimizer) if DirectKernel.suits(optimizer) else None

    def frozen(self) -> list[dict[str, Any]] | None:
        """What a graph of the update would freeze, or None if it must stay outside."""
        if private.step_is_observed(self.optimizer):
            return None
        groups = self.optimizer.param_groups
        return [{k: v for k, v in group.items() if k not in ("params", "lr")} for group in groups]


class RecordedUpdate:
    """An update inside a CUDA Graph. It reads the rates from tensors on the device."""

    def __init__(self, updater: Updater) -> None:
        self._updater = updater
        self._rates = [float(rate) for rate in updater.rates()]
        self._tensors = [torch.tensor(rate, device=updater.device) for rate in self._rates]
        self._grad_norm: Tensor | None = None
        self._state = StateSnapshot(updater.optimizer)

    def record(self) -> None:
        updater = self._updater
        flags = {"capturable": True} if "capturable" in updater.optimizer.defaults else {}
        updater.step_with([{"lr": rate, **flags} for rate in self._tensors])
        self._grad_norm = updater.grad_norm

    def holds(self) -> bool:
        return self._state.holds()

    def before_replay(self) -> None:
        updater = self._updater
        rates = [float(rate) for rate in updater.rates()]
        if rates != self._rates:
            self._rates = rates
            for tensor, rate in zip(self._tensors, rates):
                tensor.fill_(rate)
        updater.updates += 1
        updater.grad_norm = self._grad_norm
        private.mark_stepped(updater.optimizer)
