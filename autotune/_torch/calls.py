"""The private names that tell in what setting a model is called, and a backward pass runs."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from autotune._torch.group import Group

_FRAMES: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
# None unless the caller runs under a `torch.compile`.
dynamo_callback: Callable[[], Any] = getattr(_FRAMES, "get_eval_frame_callback", lambda: None)


def hide_from_dynamo(function: Callable[..., Any], with_callees: bool = False) -> None:
    """Keep Dynamo from compiling a function on its own. It still follows calls through it."""
    actions = _FRAMES._FrameAction
    callees = actions.SKIP if with_callees else actions.DEFAULT
    strategy = _FRAMES._FrameExecStrategy(actions.SKIP, callees)
    _FRAMES.set_code_exec_strategy(function.__code__, strategy)


def backward_pass() -> int:
    """Return the number of the backward pass that is running, or -1."""
    return int(torch._C._current_graph_task_id())


def is_transformed() -> bool:
    """Return whether torch itself is using this call, and so depends on its exact operations.

    It does in `torch.func`, in forward-mode differentiation, in tracing and in checkpointing.
    """
    return bool(
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._get_tracing_state()
        or backward_pass() != -1
        or torch._C._autograd._top_saved_tensors_default_hooks(True)
    )


def compiles_itself(module: torch.nn.Module) -> bool:
    """Return whether the script has compiled or scripted this module."""
    return (
        vars(module).get("_compiled_call_impl") is not None
        or "_orig_mod" in vars(module).get("_modules", ())
        or isinstance(module, torch.jit.ScriptModule)
    )


def retains_graph() -> bool:
    """Return whether the backward pass that is running was given `retain_graph=True`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def example_strides(example: Tensor) -> list[int]:
    """Return the strides of one of Dynamo's fake tensors, as they were when it traced."""
    strides: Any = example.stride()
    return [each if isinstance(each, int) else each.node.hint or 0 for each in strides]


def storage_of(example: object) -> int | None:
    """Return a number that all fake tensors with the same memory share."""
    if isinstance(example, Tensor) and example.layout == torch.strided:
        return example.untyped_storage()._cdata
    return None


def is_slice(tensor: Tensor) -> bool:
    """Return whether a tensor is a view of a small part of another."""
    return tensor._base is not None and tensor._base.numel() > 2 * tensor.numel()


def is_dynamo_imported() -> bool:
    """Return whether Dynamo is imported, as it is once a script has made an optimizer."""
    return "torch._dynamo" in sys.modules


def has_compiled() -> bool:
    """Return whether Dynamo has met any frame in this process. It does not import Dynamo."""
    utils = sys.modules.get("torch._dynamo.utils")
    return bool(utils and (utils.counters.get("frames") or utils.counters.get("stats")))


def _self_test() -> bool:
    seen = []
    leaf = torch.zeros(1, device="cpu", requires_grad=True)
    leaf.register_hook(lambda _: seen.append((retains_graph(), is_transformed())))
    (leaf + 1).backward(retain_graph=True)
    (leaf + 1).backward()
    with torch.autograd.graph.save_on_cpu():
        sees_hooks = is_transformed()
    is_shared = storage_of(leaf) == storage_of(leaf[:]) != storage_of(leaf + 1)
    return seen == [(True, True), (False, True)] and sees_hooks and is_shared


GROUP = Group(
    "calls",
    (
        "torch._C:_dynamo.eval_frame.get_eval_frame_callback",
        "torch._C:_dynamo.eval_frame.set_code_exec_strategy",
        "torch._C:_dynamo.eval_frame._FrameExecStrategy",
        "torch._C:_dynamo.eval_frame._FrameAction",
        "torch._C:_are_functorch_transforms_active",
        "torch._C:_get_tracing_state",
        "torch.autograd.forward_ad:_current_level",
        "torch.nn:Module._compiled_call_impl",
    ),
    _self_test,
)
