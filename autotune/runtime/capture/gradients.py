"""A replay computes its gradients early. This hands them over as `backward` would have."""

import weakref
from collections.abc import Container, Sequence
from functools import partial
from operator import is_
from typing import Any

import torch
from torch import Tensor

from autotune import _torch
from autotune.runtime import process


class Delivery:
    """Tells whether gradients can simply be assigned, which is far quicker than autograd."""

    def __init__(self) -> None:
        self._leaves: list[Tensor] = []
        self._nodes: list[Any] = []
        self._hooks: list[Any] = []

    def is_direct(self, owners: list[Tensor]) -> bool:
        if not (self._leaves and all(map(is_, owners, self._leaves))):
            if not all(tensor.is_leaf for tensor in owners):
                return False
            self._leaves = owners
            self._nodes, self._hooks = _torch.accumulator_hooks(owners)
        return not (any(self._hooks) or _torch.have_gradient_hooks(owners))


class Pending:
    """One replay's gradients, and what it takes to compute others."""

    def __init__(self, recording: Any, inputs: Sequence[Tensor], attaches: bool) -> None:
        self._recording, self._inputs = recording, inputs
        self.gradients: list[Tensor] | None = None
        self.static = False  # the next replay overwrites them
        if attaches:
            self._hooks: dict[int, Any] = {}
            self._before = {index: inputs[index].detach().clone() for index in recording.written}
            device = self._device = inputs[recording.trained[0]].device
            self._random = process.generator_states(device) if recording.draws else None

    def is_loss(self, tensor: Tensor) -> bool:
        """As the replay gave it, and not yet differentiated."""
        ours = getattr(tensor.grad_fn, "pending", None) is self and self.gradients is not None
        return ours and tensor.output_nr == self._recording.loss and not self._hooks

    def undo(self) -> None:
        """After a replay that failed part of the way through."""
        for index, before in self._before.items():
            self._inputs[index].data.copy_(before)
        if self._random:
            process.set_generator_states(self._random, self._device)

    def hand_over(self, borrowers: Container[int] = ()) -> None:
        """The tensors whose ids are in `borrowers` may get a gradient that is overwritten later."""
        gradients, self.gradients, inputs = self.gradients, None, self._inputs
        assert gradients is not None
        owners = list(map(inputs.__getitem__, self._recording.owners))
        if not self._recording.delivery.is_direct(owners):
            torch.autograd.backward(
                owners, [g.clone() for g in gradients] if self.static else gradients
            )
            return
        static = self.static
        for owner, gradient in zip(owners, gradients):
            if owner.grad is not None:
                owner.grad.add_(gradient)
            elif static and id(owner) not in borrowers:
                owner.grad = gradient.clone()
            else:
                owner.grad = gradient

    def attach(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.static and self.gradients:  # another replay may come before the backward pass
            self.gradients, self.static = [g.clone() for g in self.gradients], False
        trained = [self._inputs[index] for index in self._recording.trained]
        attached: Sequence[Tensor] = _Attached.apply((self, outputs), *trained)
        others = (i for i in self._recording.differentiable if i != self._recording.loss)
        self._others = {index: weakref.ref(attached[index]) for index in others}
        return attached

    def take_hooks(self) -> None:
        """Before a backward pass. Autograd would call a hook on another result with None."""
        for index, reference in self._others.items():
            if (tensor := reference()) is not None and _torch.is_observed(tensor):
                hooks = _torch.take_hooks(tensor)
                self._hooks[index] = partial(_torch.run_hooks, tensor, hooks)

    def not_differentiable(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        return [t for i, t in enumerate(outputs) if i not in self._recording.differentiable]

    def backward(self, incoming: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        recording = self._recording
        given = {index: each for index, each in enumerate(incoming) if each is not None}
        plain = given.keys() == {recording.loss} and not self._hooks
        if self.gradients and plain and not torch.is_grad_enabled():
            factor = given[recording.loss].reshape(())
            found = dict(zip(recording.owners, _torch.foreach_mul(self.gradients, factor)))
            return [found.get(index) for index in recording.trained]
        return self._recompute(given)

    def _recompute(self, given: dict[int, Tensor]) -> Sequence[Tensor | None]:
        """For any other backward pass, the graph runs again eagerly, with the same draws."""
        recording, higher_order = self._recording, torch.is_grad_enabled()
        recording.recomputed = True
        with torch.enable_grad(), process.same_generators(self._device), recording.precision():
            # Aliases, so that the tensors' own hooks run once, when autograd reaches them.
            inputs = [tensor.view_as(tensor) for tensor in self._inputs]
            for index, before in self._before.items():
                inputs[index] = before.clone().requires_grad_(self._inputs[index].requires_grad)
            if self._random:
                process.set_generator_states(self._random, self._device)
            outputs = recording.graph(*inputs)
        while self._hooks:
            index, hook = self._hooks.popitem()
            outputs[index].register_hook(hook)
        return torch.autograd.grad(
            [outputs[index] for index in given],
            [inputs[index] for index in recording.trained],
            list(given.values()),
            create_graph=higher_order,
            allow_unused=True,
        )


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, replay: tuple[Pending, Sequence[Tensor]], *trained: Tensor) -> Any:
        context.pending, outputs = replay
        context.set_materialize_grads(False)
        outputs = tuple(output.data for output in outputs)  # never views, which cannot be changed
        context.mark_non_differentiable(*context.pending.not_differentiable(outputs))
        return outputs

    @staticmethod
    def backward(context: Any, *incoming: Tensor | None) -> Any:
        return None, *context.pending.backward(incoming)
