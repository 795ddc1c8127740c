"""Changes to the user's optimizer that leave it theirs: its state's layout, and fused kernels."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from autotune import _torch
from autotune.errors import warn
from autotune.runtime import support
from autotune.settings import Settings

KERNELS: dict[type, str] = {Adam: "adam", AdamW: "adamw", SGD: "sgd", Adagrad: "adagrad"}
_RATES = ("lr", "initial_lr", "max_lr", "min_lr")


def parameters(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def scale_lr(optimizer: Optimizer, settings: Settings, schedulers: Iterable[Any] = ()) -> None:
    """Multiply every group's rate by `lr_scale`, also where existing `schedulers` keep a copy."""
    for group in optimizer.param_groups:
        group.update({name: group[name] * settings.lr_scale for name in _RATES if name in group})
    waiting = list(schedulers)
    while waiting:
        scheduler = waiting.pop()
        waiting += _torch.inner_schedulers(scheduler)
        for name in {"base_lrs", "max_lrs"} & vars(scheduler).keys():
            setattr(scheduler, name, [lr * settings.lr_scale for lr in getattr(scheduler, name)])


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and (
        tensor.is_contiguous()
        or tensor.stride() == torch.empty_like(tensor, device="meta").stride()
    )


def why_group_is_not_fused(group: dict[str, Any]) -> str:
    """A fused kernel walks raw memory, and gives wrong weights in silence where that misleads."""
    if group.get("differentiable") or group.get("dampening"):
        return "the optimizer is differentiable or uses dampening"
    addresses = []
    for p in group["params"]:
        if not p.requires_grad or nn.parameter.is_lazy(p):
            continue
        if not p.is_floating_point() or type(p) not in (Tensor, nn.Parameter):
            return "fused optimizers need plain, real floating-point parameters"
        if p.is_cpu and p.dtype not in (torch.float32, torch.float64):
            return "the CPU's fused kernels are not right for 16-bit weights"
        if not _is_dense(p):
            return "a parameter is a slice of a larger tensor. Clone it"
        if p.grad is not None and p.grad.layout != torch.strided:
            return "fused optimizers refuse sparse gradients"
        if p.numel():
            addresses.append(p.data_ptr())
    if len(set(addresses)) < len(addresses):
        return "a weight is in the optimizer twice, and so gets two updates a step. List it once"
    return ""


def why_not_fused(optimizer: Optimizer, model: nn.Module | None = None) -> str:
    if problem := support.why_no_fusing():
        return problem
    kind, tensors = type(optimizer), parameters(optimizer)
    if kind not in KERNELS or _torch.fused_kernel(KERNELS[kind]) is None:
        return f"PyTorch has no fused kernel for {kind.__name__}"
    if kind is Adagrad and not all(p.is_cpu for p in tensors):
        return "fused Adagrad runs on a CPU only"
    if model is not None and any(getattr(m, "sparse", False) is True for m in model.modules()):
        return "fused optimizers refuse sparse gradients"
    return next(filter(None, map(why_group_is_not_fused, optimizer.param_groups)), "")


class Adapter:
    """Keeps an optimizer fit for the settings, also after it loads a checkpoint."""

    def __init__(self, optimizer: Optimizer, model: nn.Module, fuse: bool) -> None:
        self._optimizer, self.fuses, self.problem = optimizer, fuse, ""
        self._own_flags: list[dict[str, Any]] = []
        if fuse and (problem := why_not_fused(optimizer, model)):
            self._stop_fusing(problem)
        self.adapt(optimizer)
        optimizer.register_load_state_dict_post_hook(self.adapt)
        optimizer.register_state_dict_post_hook(self._as_the_user_made_it, prepend=True)
        if self.fuses:
            _torch.before_each_group(optimizer, self._prepare)

    def _stop_fusing(self, problem: str) -> None:
        self.fuses, self.problem = False, problem
        for group, flags in zip(self._optimizer.param_groups, self._own_flags):
            group.update(flags)
        count_steps_as_made(self._optimizer)
        _torch.let_skip_overflows(self._optimizer, bool(self._optimizer.defaults.get("fused")))
        warn(f"The fused optimizer is off: {problem}.")

    def _prepare(self, group: dict[str, Any]) -> None:
        if self.fuses and (problem := why_group_is_not_fused(group)):
            self._stop_fusing(problem)
        lay_out(self._optimizer, group, bool(group.get("fused")))

    def adapt(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups[len(self._own_flags) :]:
            self._own_flags.append({k: group[k] for k in ("fused", "foreach") if k in group})
        for group in optimizer.param_groups:
            if self.fuses:
                group.update(fused=True, foreach=None)
                _torch.let_skip_overflows(optimizer, True)
            self._prepare(group)

    def _as_the_user_made_it(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """A checkpoint must also load without autotune, on another device."""
        for group, flags in zip(saved["param_groups"], self._own_flags):
            group.update(flags)
        for key, state in saved["state"].items():
            if isinstance(state.get("step"), Tensor):
                saved["state"][key] = {**state, "step": state["step"].to("cpu", copy=True)}


def _counts_on_device(group: dict[str, Any]) -> bool:
    """Return whether PyTorch keeps this group's step counts beside its weights."""
    return bool(group.get("fused") or group.get("capturable"))


def lay_out(optimizer: Optimizer, group: dict[str, Any], fused: bool) -> None:
    """Gives each gradient and state tensor its parameter's device and layout."""
    for p in group["params"]:
        if nn.parameter.is_lazy(p) or p.layout != torch.strided:
            continue
        # Fused SGD would keep uninitialised momentum if its first step overflowed.
        momentum = fused and group.get("momentum") and not group.get("dampening")
        if momentum and p.grad is not None and optimizer.state[p].get("momentum_buffer") is None:
            optimizer.state[p]["momentum_buffer"] = torch.zeros_like(p)
        if fused and p.grad is not None:
            p.grad = _like(p, p.grad)
        state = optimizer.state.get(p, {})
        for name, value in state.items():
            if isinstance(value, Tensor) and name != "step":
                state[name] = _like(p, value)
            elif isinstance(value, Tensor) and _counts_on_device(group):
                state[name] = value.to(p.device, torch.float32)


def count_steps_as_made(optimizer: Optimizer) -> None:
    """After fused steps: each count is a tensor of its own again, where PyTorch would keep it."""
    for group in optimizer.param_groups:
        there = _counts_on_device(group)
        for p in group["params"]:
            if isinstance(count := optimizer.state.get(p, {}).get("step"), Tensor):
                optimizer.state[p]["step"] = count.to(p.device if there else "cpu", copy=True)


def _like(p: Tensor, value: Tensor) -> Tensor:
    if value.shape != p.shape or value.layout != torch.strided:
        return value
    if value.device == p.device and (value.stride() == p.stride() or not _is_dense(p)):
        return value
    return torch.empty_like(p, dtype=value.dtype).copy_(value.detach())
