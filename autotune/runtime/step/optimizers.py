"""Changes to the user's optimizer that leave it theirs: its state's layout, and fused kernels."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from autotune.errors import warn
from autotune.runtime import private
from autotune.runtime.capture.guard import Snapshot
from autotune.settings import Settings

_KERNELS: dict[type, str] = {Adam: "adam", AdamW: "adamw", SGD: "sgd", Adagrad: "adagrad"}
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
        waiting += private.inner_schedulers(scheduler)
        for name in {"base_lrs", "max_lrs"} & vars(scheduler).keys():
            setattr(scheduler, name, [lr * settings.lr_scale for lr in getattr(scheduler, name)])


def use_channels_last(model: nn.Module) -> None:
    """A convolution follows its weight's layout, so batches need no converting."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    for weight in convolution_weights(model):
        weight.data = weight.data.to(memory_format=formats[weight.dim()])


def convolution_weights(model: nn.Module) -> list[Tensor]:
    kinds = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)
    return [module.weight for module in model.modules() if isinstance(module, kinds)]


def why_not_fused(optimizer: Optimizer, model: nn.Module) -> str:
    kind, tensors = type(optimizer), parameters(optimizer)
    if kind not in _KERNELS or private.fused_kernel(_KERNELS[kind]) is None:
        return f"PyTorch has no fused kernel for {kind.__name__}"
    if kind is Adagrad and not all(p.is_cpu for p in tensors):
        return "fused Adagrad runs on a CPU only"
    if any(getattr(module, "sparse", False) is True for module in model.modules()):
        return "fused optimizers refuse sparse gradients"
    if not all(p.is_floating_point() for p in tensors if p.requires_grad):
        return "fused optimizers need real floating-point parameters"
    if any(g.get("differentiable") or g.get("dampening") for g in optimizer.param_groups):
        return "the optimizer is differentiable or uses dampening"
    return ""


class Adapter:
    """Keeps an optimizer fit for the settings, also after it loads a checkpoint."""

    def __init__(self, optimizer: Optimizer, model: nn.Module, fuse: bool) -> None:
        problem = why_not_fused(optimizer, model) if fuse else ""
        if problem:
            warn(f"The fused optimizer is off: {problem}. Search again with this optimizer.")
        self._fuse = fuse and not problem
        self._own_flags: list[dict[str, Any]] = []
        self.adapt(optimizer)
        optimizer.register_load_state_dict_post_hook(self.adapt)
        optimizer.register_state_dict_post_hook(self._as_the_user_made_it, prepend=True)

    def adapt(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups[len(self._own_flags) :]:
            self._own_flags.append({k: group[k] for k in ("fused", "foreach") if k in group})
        for group in optimizer.param_groups:
            if self._fuse:
                group.update(fused=True, foreach=None)
                private.let_skip_overflows(optimizer)
            # Fused SGD would keep uninitialised momentum if its first step overflowed.
            zeros = group.get("fused") and group.get("momentum") and not group.get("dampening")
            for p in group["params"]:
                if zeros and optimizer.state[p].get("momentum_buffer") is None:
                    optimizer.state[p]["momentum_buffer"] = torch.zeros_like(p)
                _lay_out(optimizer.state.get(p, {}), p, group)

    def _as_the_user_made_it(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """A checkpoint must also load without autotune, on another device."""
        for group, flags in zip(saved["param_groups"], self._own_flags):
            group.update(flags)
        for key, state in saved["state"].items():
            if isinstance(state.get("step"), Tensor):
                saved["state"][key] = {**state, "step": state["step"].to("cpu", copy=True)}


def _lay_out(state: dict[str, Any], p: Tensor, group: dict[str, Any]) -> None:
    """A fused kernel walks raw memory: state in another layout gives wrong weights, silently."""
    for name, value in state.items():
        if not isinstance(value, Tensor):
            continue
        if name == "step":
            if group.get("fused") or group.get("capturable"):
                state[name] = value.to(p.device, torch.float32)
        elif value.shape == p.shape and (value.device, value.stride()) != (p.device, p.stride()):
            state[name] = torch.empty_like(p, dtype=value.dtype).copy_(value)


class StateSnapshot:
    """Whether an optimizer still has the same groups, parameters and state tensors."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._groups, self._state = optimizer.param_groups, optimizer.state
        views = [self._groups, self._state.values(), *(group["params"] for group in self._groups)]
        self._snapshot = Snapshot([*views, *(state.values() for state in self._state.values())])

    def holds(self) -> bool:
        same = self._optimizer.param_groups is self._groups and self._optimizer.state is self._state
        return same and self._snapshot.holds()


class DirectKernel:
    """Calls the fused kernel as `optimizer.step()` just did, without the Python round it."""

    @staticmethod
    def suits(optimizer: Optimizer) -> bool:
        return type(optimizer) in (Adam, AdamW, SGD) and all(
            group.get("fused") and len({(p.device, p.dtype) for p in group["params"]}) == 1
            for group in optimizer.param_groups
        )

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._sgd = optimizer, isinstance(optimizer, SGD)
        self._idle = [p for p in parameters(optimizer) if p.grad is None]
        self._kernels: Any = {name: private.fused_kernel(name) for name in _KERNELS.values()}
        self._plans: list[tuple[Any, ...]] = []
        for group in optimizer.param_groups:
            if active := [p for p in group["params"] if p.grad is not None]:
                states = [optimizer.state.get(p, {}) for p in active]
                self._plans.append((group, active, self._state_lists(states), _one_counter(states)))
        self._active = list(chain.from_iterable(plan[1] for plan in self._plans))
        self._snapshot = StateSnapshot(optimizer)

    def _state_lists(self, states: list[dict[str, Any]]) -> list[list[Tensor]]:
        names = ("momentum_buffer",) if self._sgd else ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
        return [[s[name] for s in states if s.get(name) is not None] for name in names]

    def step(self) -> bool:
        """False, with nothing changed, if the optimizer is no longer as it was."""
        grads = [p.grad for p in self._active]
        if not self._snapshot.holds() or type(None) in map(type, grads):
            return False
        if self._idle and any(p.grad is not None for p in self._idle):
            return False
        if self._sgd and any(bool(g["momentum"]) != bool(s[0]) for g, _, s, _ in self._plans):
            return False
        with private.without_autograd():
            for group, active, state, counter in self._plans:
                own, grads = grads[: len(active)], grads[len(active) :]
                if self._sgd:
                    self._sgd_step(group, active, own, state)
                else:
                    self._adam_step(group, active, own, state, counter)
        private.mark_stepped(self._optimizer)
        return True

    def _sgd_step(self, group: dict[str, Any], active: Any, grads: Any, state: Any) -> None:
        names = ("weight_decay", "momentum", "lr", "dampening", "nesterov", "maximize")
        options = {name: group[name] for name in names}
        self._kernels["sgd"](active, grads, *state, is_first_step=False, **options)

    def _adam_step(self, group: Any, active: Any, grads: Any, state: Any, counter: Any) -> None:
        counts, steps = counter
        counts += 1
        self._kernels["adamw" if group["decoupled_weight_decay"] else "adam"](
            active,
            grads,
            *state,
            steps,
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=group["amsgrad"],
            maximize=group["maximize"],
        )


def _one_counter(states: list[dict[str, Any]]) -> tuple[Any, list[Tensor]] | None:
    """Make the step counts views of one tensor, so that one addition advances them all."""
    if "step" not in states[0]:
        return None
    counts = torch.stack([state["step"] for state in states])
    for state, count in zip(states, counts):
        state["step"] = count
    return counts.numpy() if counts.is_cpu else counts, [state["step"] for state in states]
