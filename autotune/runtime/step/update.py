"""The second half of a step: unscale, clip, warm up, and move the weights."""

import weakref
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from autotune import _torch
from autotune.errors import warn
from autotune.runtime.capture.cuda_graphs import Graphs
from autotune.runtime.capture.refusals import Unrecordable
from autotune.runtime.step import optimizers
from autotune.runtime.step.direct import DirectKernel, OptimizerSnapshot
from autotune.settings import Settings

_MOST_RECORDINGS = 4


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
        self._warmup_steps, self._accumulate = settings.warmup_steps, settings.accumulate
        self._records = settings.cuda_graph and settings.accumulate == 1
        self._recorded: RecordedUpdate | None = None
        self._last_gradient: weakref.ref[Tensor] | None = None
        self._recordings = 0
        self.zeroed: set[int] = set()  # the ids of the parameters
        self._kernel: DirectKernel | None = None
        self.scaler = torch.amp.GradScaler(device.type) if settings.autocast == "fp16" else None
        self.updates = 0
        self.grad_norm: Tensor | None = None

    def __call__(self, batches: int) -> None:
        """Update with the mean of the gradients of so many batches."""
        groups = self.optimizer.param_groups
        if len(groups) != self._groups or (self.scaler and not self._recorded):
            self._adapter.adapt(self.optimizer)  # a scaler asks beforehand whether it is fused
            self._groups = len(groups)
        if batches < self._accumulate and (gradients := self.gradients()):
            _torch.foreach_div_(gradients, batches / self._accumulate)
        if self._records and self._replayed():
            pass
        elif self.updates < self._warmup_steps:
            self.step_with([{"lr": rate} for rate in self.rates()])
        else:
            self._step()
        self.updates += 1

    def zero_grad(self) -> None:
        for group in self.optimizer.param_groups:
            for p in group["params"]:
                p.grad = None
        if self._records:
            self.zeroed.clear()
            self.zeroed.update(map(id, optimizers.parameters(self.optimizer)))

    def _replayed(self) -> bool:
        """Once a replay keeps giving the very same gradient tensors, the update is a graph too."""
        if _torch.step_is_observed(self.optimizer) or not self._adapter.fuses:
            return False
        if self._recorded and self._recorded.replay():
            return True
        gradients, last = self.gradients(), self._last_gradient and self._last_gradient()
        self._last_gradient = weakref.ref(gradients[0]) if gradients else None
        if not gradients or last is not gradients[0] or not DirectKernel.suits(self.optimizer):
            return False
        self._recorded, self._recordings = None, self._recordings + 1
        if self._recordings > _MOST_RECORDINGS:  # as under a scheduler that changes the betas
            self._records = False
            return False
        self._adapter.adapt(self.optimizer)
        if not all(
            self.optimizer.state.get(p) or isinstance(self.optimizer, SGD)
            for p in OptimizerSnapshot(self.optimizer).active
        ):
            return False  # the state was cleared, and a capture cannot create it
        try:
            self._recorded = RecordedUpdate(self)
        except Unrecordable as refusal:
            self._records = False
            warn(f"The update stays outside the CUDA Graph: {refusal}.")
        return bool(self._recorded and self._recorded.replay())

    def gradients(self) -> list[Tensor]:
        return [p.grad for p in optimizers.parameters(self.optimizer) if p.grad is not None]

    def rates(self) -> list[Any]:
        """For the coming update."""
        share = min(1.0, (self.updates + 1) / (self._warmup_steps or 1))
        return [group["lr"] * share for group in self.optimizer.param_groups]

    def step_with(self, changes: list[dict[str, Any]], direct: bool = True) -> None:
        """The groups get their values back, or a scheduler would compound the change."""
        groups = self.optimizer.param_groups
        kept = [{name: group[name] for name in change} for group, change in zip(groups, changes)]
        for group, change in zip(groups, changes):
            group.update(change)
        try:
            self._step(direct)
        finally:
            for group, values in zip(groups, kept):
                group.update(values)

    def _step(self, direct: bool = True) -> None:
        optimizer = self.optimizer
        if self.scaler:
            self.scaler.unscale_(optimizer)
        if self._clip_norm is not None:
            tensors = optimizers.parameters(optimizer)
            self.grad_norm = nn.utils.clip_grad_norm_(tensors, self._clip_norm)
        if self.scaler:
            self.scaler.step(optimizer)
            self.scaler.update()
        elif not (direct and self._adapter.fuses) or _torch.step_is_observed(optimizer):
            optimizer.step()
        elif self._kernel is None or not self._kernel.step():
            optimizer.step()
            self._kernel = DirectKernel(optimizer) if DirectKernel.suits(optimizer) else None


class RecordedUpdate:
    """The update as a CUDA Graph. The rates live in tensors, so that they can still change."""

    def __init__(self, updater: Updater) -> None:
        self._updater, optimizer = updater, updater.optimizer
        self._rates = [float(rate) for rate in updater.rates()]
        self._tensors = [torch.tensor(rate, device=updater.device) for rate in self._rates]
        self._state, self._frozen = OptimizerSnapshot(optimizer), self._options()
        self._gradients = updater.gradients()
        flags = {"capturable": True} if "capturable" in optimizer.defaults else {}
        changes = [{"lr": rate, **flags} for rate in self._tensors]
        self._graphs = Graphs()  # on a stream of its own, so that it can go alone
        self._replay, _ = self._graphs.capture(lambda: updater.step_with(changes, False), False)
        self._grad_norm = updater.grad_norm

    def _options(self) -> list[dict[str, Any]]:
        groups = self._updater.optimizer.param_groups
        return [{k: v for k, v in group.items() if k not in ("params", "lr")} for group in groups]

    def replay(self) -> bool:
        """False, with nothing changed, if something that it froze is no longer so."""
        updater, gradients = self._updater, self._state.gradients()
        if gradients is None or not all(map(is_, gradients, self._gradients)):
            return False
        if self._options() != self._frozen:
            return False
        rates = [float(rate) for rate in updater.rates()]
        if rates != self._rates:
            self._rates = rates
            for tensor, rate in zip(self._tensors, rates):
                tensor.fill_(rate)
        self._replay()
        updater.grad_norm = self._grad_norm
        _torch.mark_stepped(updater.optimizer)
        return True
