"""Follows the calls of every `nn.Module`, to tell training from evaluation and rollouts."""

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from autotune._torch import calls as private
from autotune.machine.thread_stack import RawStack
from autotune.patches import Patches
from autotune.profiler import stacks
from autotune.profiler.device import Device
from autotune.profiler.inputs import Inputs
from autotune.runtime import support, tree
from autotune.runtime.guest import guard

_MOST_RESULTS = 8  # of a call, through any of which the backward pass may go


@dataclass(eq=False)
class ModelSite:
    """The calls of one model from one stack, in one mode."""

    model: nn.Module
    stack: RawStack
    is_eval: bool
    rows: int
    takes_a_slice: bool  # of a larger tensor, as a loop over stored data gives
    steps: set[int] = field(default_factory=set)
    calls: int = 0
    builds_graph: bool = False
    is_differentiated: bool = False


@dataclass(eq=False)
class Call:
    """One call of a model that no other model has called."""

    site: ModelSite
    step: int
    is_running: bool = True
    backward_passes: int = 0  # through its results. A loss may itself take their gradient
    following: "Call | None" = None

    def on_backward(self, _: object) -> None:
        self.backward_passes += 1
        self.site.is_differentiated = True


def _new_site(model: nn.Module, stack: RawStack, given: object) -> ModelSite:
    dense = [each for each in tree.tensors(given) if each.layout == torch.strided]
    first = next((each for each in dense if not each.is_nested), None)
    if first is None:
        return ModelSite(model, stack, not model.training, 0, False)
    rows = len(first) if first.dim() > 1 else 1
    return ModelSite(model, stack, not model.training, rows, private.is_slice(first))


class ModuleCalls:
    """Patches `nn.Module.__call__`. It notes nothing until `thread` is set.

    Attributes:
        running: The modules that are being called, from the outermost inwards.
        latest: The last call of an outermost module that has weights.
    """

    def __init__(self, patches: Patches, device: Device, inputs: Inputs) -> None:
        self._device = device
        self._inputs = inputs
        self._has_weights: dict[int, bool] = {}
        self.modules: dict[int, nn.Module] = {}  # by `id`, since a module may define `__eq__`
        self.sites: dict[tuple[int, RawStack, bool, bool], ModelSite] = {}
        self.thread: int | None = None
        self.step = 0
        self.running: list[int] = []
        self.latest: Call | None = None
        self._is_transformed = bool if support.why_no_recording() else private.is_transformed
        patches.replace(nn.Module, "__call__", self._replacement_for(nn.Module.__call__))

    def _replacement_for(self, plain: Callable[..., Any]) -> Callable[..., Any]:
        def call(module: nn.Module, /, *arguments: Any, **named: Any) -> Any:
            if is_compiling() or self.thread != threading.get_ident() or private.dynamo_callback():
                return plain(module, *arguments, **named)
            depth = len(self.running)
            outermost = None
            with guard:
                outermost = self._enter(module, (arguments, named), sys._getframe(1))
            try:
                result = plain(module, *arguments, **named)
                self._device.drain()
            finally:
                del self.running[depth:]
                if outermost:
                    outermost.is_running = False
            if outermost and torch.is_grad_enabled():
                with guard:
                    _await_backward(outermost, result)
            return result

        if not support.why_no_recording():
            private.hide_from_dynamo(call)
        return call

    def _enter(self, module: nn.Module, given: object, caller: FrameType) -> Call | None:
        """Note that a module starts, and return its call if it is an outermost model."""
        self._device.drain()
        key = id(module)
        if key not in self.modules:
            self.modules[key] = module
            self._has_weights[key] = next(module.parameters(), None) is not None
        is_inside = self.latest is not None and self.latest.is_running
        call = None
        if self._has_weights[key] and not self._is_transformed():
            self._inputs.note(module, given, self.running, is_outermost=not is_inside)
            call = None if is_inside else self._begin(module, given, stacks.capture(caller))
        self.running.append(key)
        return call

    def _begin(self, model: nn.Module, given: object, stack: RawStack) -> Call:
        key = id(model), stack, model.training, torch.is_grad_enabled()
        if key not in self.sites:
            self.sites[key] = _new_site(model, stack, given)
        call = Call(self.sites[key], self.step)
        call.site.calls += 1
        call.site.steps.add(self.step)
        if self.latest:
            self.latest.following = call
        self.latest = call
        return call

    def names(self) -> dict[int, str]:
        """Return a name for each module that was called, such as `Net.blocks.3 (Block)`."""
        names: dict[int, str] = {}
        for key, module in self.modules.items():  # a parent is called before its children
            if key in names:
                continue
            root = type(module).__name__
            names[key] = root
            for path, inner in module.named_modules():
                names.setdefault(id(inner), f"{root}.{path} ({type(inner).__name__})")
        return names


def _await_backward(call: Call, result: object) -> None:
    """Have the call told when a backward pass reaches its results."""
    results: list[Tensor] = tree.tensors(result)[:_MOST_RESULTS]
    for tensor in results:
        if tensor.grad_fn is not None:
            call.site.builds_graph = True
            tensor.grad_fn.register_prehook(call.on_backward)
    if not results and not call.site.is_eval:  # such as a distribution, which hides its tensors
        call.site.is_differentiated = True
