"""The optimizer seam: times each update, and makes it with a fused kernel where that is the same.

The optimizer's groups keep their flags, so its checkpoints and pickles are the script's own.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.optim import SGD, Optimizer

from autotune import _torch
from autotune.attach.clock import Clock
from autotune.attach.patches import Patches
from autotune.runtime import source
from autotune.runtime.guest import guard, reraise_signal
from autotune.runtime.step import optimizers
from autotune.runtime.step.direct import DirectKernel

_CHECKED_VALUES = 256  # of each tensor. These optimizers treat every value alike
_TOLERANCE = 0.01  # of the update


def _subclasses(kind: type) -> list[type]:
    children: list[type] = kind.__subclasses__()
    return [each for inner in children for each in (inner, *_subclasses(inner))]


def _miniature(optimizer: Optimizer) -> Optimizer:
    """A copy with the first few values of each weight, gradient and state."""

    def some(tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        return (tensor.flatten()[:_CHECKED_VALUES] if tensor.dim() else tensor).detach().clone()

    groups, state = [], {}
    for group in optimizer.param_groups:
        active = [p for p in group["params"] if p.grad is not None]
        groups.append({**group, "params": list(map(some, active))})
        for p, twin in zip(active, groups[-1]["params"]):
            twin.grad = some(p.grad)
            state[twin] = {k: some(value) for k, value in optimizer.state.get(p, {}).items()}
    return _torch.optimizer_like(optimizer, groups, state)


def _agrees(optimizer: Optimizer, plain_step: Callable[[Any], Any]) -> bool:
    def weights(twin: Optimizer) -> Tensor:
        return torch.cat([p.flatten().cpu().double() for p in optimizers.parameters(twin)])

    theirs, ours = _miniature(optimizer), _miniature(optimizer)
    before = weights(theirs)
    plain_step(theirs)
    DirectKernel(ours).step()
    rounding = max(torch.finfo(p.dtype).eps for p in optimizers.parameters(ours)) * before.norm()
    allowed = _TOLERANCE * (weights(theirs) - before).norm() + rounding
    return not (weights(ours) - weights(theirs)).norm() > allowed


def _step_other_groups(optimizer: Optimizer, plain_step: Any, done: list[Any]) -> None:
    """Make the script's own update, but for the groups that a failed kernel had finished."""
    groups = optimizer.param_groups
    if done:
        optimizer.param_groups = [each for each in groups if id(each) not in map(id, done)]
    try:
        plain_step(optimizer)
    finally:
        optimizer.param_groups = groups


class Updates:
    def __init__(self, clock: Clock, patches: Patches, drop: Callable[[str, str], None]) -> None:
        self._clock, self._patches, self._drop = clock, patches, drop
        self._kernels: weakref.WeakKeyDictionary[Any, DirectKernel] = weakref.WeakKeyDictionary()
        self._checked: weakref.WeakSet[Any] = weakref.WeakSet()
        self._fuses = self._inside = False
        self.fused_steps, self.line = 0, ""
        prepare, zero = getattr(Optimizer, _torch.PREPARES_STEP), Optimizer.zero_grad

        def prepared(optimizer: Optimizer) -> None:
            prepare(optimizer)
            if self._inside:
                return
            with guard:
                clock.optimizers.add(optimizer)
                self.line = self.line or source.callers_line(sys._getframe())
                self._wrap(type(optimizer))

        def zero_grad(optimizer: Optimizer, set_to_none: bool = True) -> None:
            if is_compiling() or not (self._fuses and set_to_none):
                return zero(optimizer, set_to_none)
            for group in optimizer.param_groups:
                for p in group["params"]:
                    p.grad = None
            return None

        patches.replace(Optimizer, _torch.PREPARES_STEP, prepared)
        patches.replace(Optimizer, "zero_grad", zero_grad)
        for kind in _subclasses(Optimizer):  # a notebook may have made its optimizer already
            if getattr(vars(kind).get("step"), "hooked", False):
                self._wrap(kind)

    def why_not_fused(self) -> str:
        problems = [
            optimizers.why_not_fused(each)
            or ("" if DirectKernel.suits(each) else "it would need a change to your optimizer")
            for each in self._clock.optimizers
        ]
        return min(problems, key=len, default="the script has no optimizer")

    def configure(self, fuses: bool) -> None:
        if self._fuses and not fuses:
            for optimizer in list(self._kernels):
                optimizers.count_steps_as_made(optimizer)
            self._kernels.clear()
        self._fuses = fuses

    def _wrap(self, kind: Any) -> None:
        plain, clock = kind.step, self._clock
        if self._patches.has_made(plain):
            return
        fusable = _torch.is_torchs(plain)

        def step(optimizer: Optimizer, *arguments: Any, **named: Any) -> Any:
            if is_compiling() or self._inside or not (self._patches.active and clock.is_trainer()):
                return plain(optimizer, *arguments, **named)
            self._inside = True
            try:
                if self._fuses and fusable and self._may_fuse(optimizer):
                    result = self._fused_step(optimizer, plain, *arguments, **named)
                else:
                    result = plain(optimizer, *arguments, **named)
            finally:
                self._inside = False
            clock.updated(optimizer)
            return result

        self._patches.replace(kind, "step", step)

    def _may_fuse(self, optimizer: Optimizer) -> bool:
        with guard:
            # The scaler leaves its work to an optimizer that the script fused itself.
            if "found_inf" in vars(optimizer) or _torch.has_step_hooks(optimizer):
                return False
            return optimizer in self._kernels or DirectKernel.suits(optimizer)
        return False

    def _fused_step(self, optimizer: Any, plain: Any, *arguments: Any, **named: Any) -> Any:
        loss = None
        if closure := arguments[0] if arguments else named.get("closure"):
            with torch.enable_grad():
                loss = closure()
        done: list[Any] = []
        with guard:
            kernel = self._kernels.get(optimizer)
            gradients = kernel.gradients() if kernel else None
            if gradients is None and (kernel := self._new_kernel(optimizer, plain)):
                gradients = kernel.gradients()
            if kernel and gradients is not None:
                kernel.update(gradients, done)
                self.fused_steps += 1
                return loss
        _step_other_groups(optimizer, plain, done)
        return loss

    def _new_kernel(self, optimizer: Optimizer, plain: Any) -> DirectKernel | None:
        """Return a kernel for the optimizer as it is now, once its update has passed the check."""
        self._kernels.pop(optimizer, None)
        active = [p for p in optimizers.parameters(optimizer) if p.grad is not None]
        has_state = isinstance(optimizer, SGD) or all(map(optimizer.state.get, active))
        if not (active and has_state and DirectKernel.suits(optimizer)):
            return None
        try:
            if optimizer not in self._checked and not _agrees(optimizer, plain):
                self._drop("fused_optimizer", "its update is not that of your optimizer")
                return None
            kernel = DirectKernel(weakref.proxy(optimizer))
        except RuntimeError as error:
            reraise_signal(error)
            self._drop("fused_optimizer", f"it raised {error!r:.200}")
            return None
        self._checked.add(optimizer)
        self._kernels[optimizer] = kernel
        return kernel
