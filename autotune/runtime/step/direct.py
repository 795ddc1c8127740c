"""Calls an optimizer's fused kernel directly. The Python round it takes four times as long."""

from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from autotune import _torch
from autotune.runtime.snapshot import Snapshot
from autotune.runtime.step import optimizers

_SGD_OPTIONS = ("weight_decay", "momentum", "lr", "dampening", "nesterov", "maximize")


class _Parameters:
    """A live view of each group's list."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        self._groups = groups

    def __iter__(self) -> Iterator[Any]:
        return map(itemgetter("params"), self._groups)


class OptimizerSnapshot:
    """Whether an optimizer still has the same groups, parameters and state, where they were."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._groups, self._state = optimizer.param_groups, optimizer.state
        lists = [group["params"] for group in self._groups]
        views: list[Any] = [self._groups, self._state.values(), _Parameters(self._groups), *lists]
        self._snapshot = Snapshot([*views, *(state.values() for state in self._state.values())])
        tensors = optimizers.parameters(optimizer)
        self.active = [p for p in tensors if p.grad is not None]
        self._idle = [p for p in tensors if p.grad is None]
        self._places = list(map(Tensor.data_ptr, self.active))
        self._contiguous = all(map(Tensor.is_contiguous, self.active))
        self._strides = list(map(Tensor.stride, self.active))

    def _laid_out_alike(self, tensors: list[Tensor]) -> bool:
        try:
            if self._contiguous:  # which is quicker to ask
                return all(map(Tensor.is_contiguous, tensors))
            return list(map(Tensor.stride, tensors)) == self._strides
        except (TypeError, RuntimeError):  # a gradient is None, or sparse
            return False

    def gradients(self) -> list[Tensor] | None:
        """Of the active parameters. None if anything has changed."""
        optimizer, active = self._optimizer, self.active
        gradients: list[Any] = [p.grad for p in active]
        same = (
            optimizer.param_groups is self._groups
            and optimizer.state is self._state
            and self._snapshot.holds()
            and list(map(Tensor.data_ptr, active)) == self._places
            and self._laid_out_alike(active)
            and self._laid_out_alike(gradients)
            and not (self._idle and any(p.grad is not None for p in self._idle))
        )
        return gradients if same else None


class _StepCounter:
    """Advances all of a group's step counts with one addition, as views of one tensor.

    The counts stay where the optimizer keeps them, which for plain Adam is the CPU. The kernel
    reads float32 counts beside the weights, and so may get a copy.
    """

    def __init__(self, states: Sequence[dict[str, Any]], device: torch.device) -> None:
        counts = torch.stack([state["step"] for state in states])
        for state, count in zip(states, counts):
            state["step"] = count
        self._own = counts
        self._read = counts.to(device, torch.float32)
        self.steps = list(self._read)
        self._counts: Any = counts.numpy() if counts.is_cpu else counts  # NumPy adds far sooner
        self._copied = None if self._read is counts else counts.tolist()

    def add(self, amount: int) -> None:
        if self._copied is None:
            self._counts += amount
            return
        # A copy waits for the GPU, so it is made only if the script has changed a count.
        if self._counts.tolist() != self._copied:
            self._read.copy_(self._own)
        self._counts += amount
        self._read += amount
        self._copied = self._counts.tolist()


class DirectKernel:
    """Made after a real `optimizer.step()`, which has created the state."""

    @staticmethod
    def suits(optimizer: Optimizer) -> bool:
        return (
            type(optimizer) in (Adam, AdamW, SGD)
            and not optimizers.why_not_fused(optimizer)
            and all(
                len({(p.device, p.dtype) for p in group["params"]}) <= 1
                and not any(isinstance(v, Tensor) for v in (group["lr"], *group.get("betas", ())))
                for group in optimizer.param_groups
            )
        )

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._sgd = optimizer, isinstance(optimizer, SGD)
        self._kernels: Any = {n: _torch.fused_kernel(n) for n in optimizers.KERNELS.values()}
        self._plans: list[tuple[Any, ...]] = []
        for group in optimizer.param_groups:
            optimizers.lay_out(optimizer, group, True)
            if active := [p for p in group["params"] if p.grad is not None]:
                states = [optimizer.state.get(p, {}) for p in active]
                counter = None if self._sgd else _StepCounter(states, active[0].device)
                self._plans.append((group, active, self._state_lists(states), counter))
        self._snapshot = OptimizerSnapshot(optimizer)

    def _state_lists(self, states: list[dict[str, Any]]) -> list[list[Tensor]]:
        names = ("momentum_buffer",) if self._sgd else ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
        return [[s[name] for s in states if s.get(name) is not None] for name in names]

    def step(self) -> bool:
        """False, with nothing changed, if the optimizer is no longer as it was."""
        gradients = self.gradients()
        if gradients is not None:
            self.update(gradients, [])
        return gradients is not None

    def gradients(self) -> list[Tensor] | None:
        """Return what `update` takes, or None if the optimizer is no longer as it was."""
        option = "momentum" if self._sgd else "amsgrad"  # which decides what state there is
        for group, _, state, _ in self._plans:
            if bool(group[option]) != bool(state[-1]) or group.get("dampening"):
                return None
        return self._snapshot.gradients()

    def update(self, gradients: list[Tensor], done: list[Any]) -> None:
        """Update group by group, and add each to `done`. After a failure the rest are untouched."""
        with _torch.without_autograd():
            for group, active, state, counter in self._plans:
                own, gradients = gradients[: len(active)], gradients[len(active) :]
                if self._sgd:
                    options = {name: group[name] for name in _SGD_OPTIONS}
                    self._kernels["sgd"](active, own, *state, is_first_step=False, **options)
                else:
                    self._adam_step(group, active, own, state, counter)
                done.append(group)
        # So that autograd still notices a weight that changed under a pending backward pass.
        torch.autograd.graph.increment_version(self._snapshot.active)
        _torch.mark_stepped(self._optimizer)

    def _adam_step(
        self, group: Any, active: Any, grads: Any, state: Any, counter: _StepCounter
    ) -> None:
        # In torch 2.6 the class alone says how the weights decay.
        decoupled = group.get("decoupled_weight_decay", isinstance(self._optimizer, AdamW))
        counter.add(1)
        try:
            self._kernels["adamw" if decoupled else "adam"](
                active,
                grads,
                *state,
                counter.steps,
                lr=group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=group["amsgrad"],
                maximize=group["maximize"],
            )
        except (RuntimeError, TypeError):  # it checks its arguments before it moves anything
            counter.add(-1)
            raise
