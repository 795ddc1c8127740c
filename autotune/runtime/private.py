"""Every private torch API that the project uses. A caller turns a missing one into a message."""

from collections.abc import Callable, Sequence
from importlib import import_module
from operator import attrgetter
from typing import Any
from unittest.mock import patch

import torch
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

_OPTIMIZERS = import_module("torch.optim.optimizer")
# The dictionaries in which a module keeps its members and hooks.
MODULE_TABLES = (
    *("_parameters", "_buffers", "_modules"),
    *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
)
# Inductor's own generator would give other dropout masks than eager PyTorch for one seed.
_EAGER_RANDOM = {"fallback_random": True}

gradient_hooks = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
foreach_div_ = torch._foreach_div_


def version(tensor: torch.Tensor) -> int:
    """Counts a tensor's in-place changes."""
    return 0 if tensor.is_inference() else tensor._version


def fused_kernel(name: str) -> Callable[..., None] | None:
    return getattr(torch, f"_fused_{name}_", None)


def step_is_observed(optimizer: Optimizer) -> bool:
    """Whether anything but a scheduler would notice if `optimizer.step` were not called."""
    wrapper = optimizer.__dict__.get("step")
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _OPTIMIZERS._global_optimizer_pre_hooks
        or _OPTIMIZERS._global_optimizer_post_hooks
        or (wrapper is not None and not hasattr(wrapper, "_wrapped_by_lr_sched"))
    )


def mark_stepped(optimizer: Any) -> None:
    """A scheduler warns unless it finds this."""
    optimizer._opt_called = True


def let_skip_overflows(optimizer: Any) -> None:
    """The scaler then leaves an overflow to the fused kernel, and does not wait for the GPU."""
    optimizer._step_supports_amp_scaling = True


def cpu_precisions() -> tuple[str, ...]:
    """The autocast types that this CPU has instructions for."""
    native = {
        "bf16": ("_is_avx512_bf16_supported", "_is_amx_tile_supported"),
        "fp16": ("_is_amx_fp16_supported",),
    }
    return tuple(
        name
        for name, queries in native.items()
        if any(getattr(torch.cpu, query, bool)() for query in queries)
    )


def trace(function: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> torch.fx.GraphModule:
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function)(*inputs)


def build(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Callable[..., Any]:
    """Compiles the graph, and runs it once."""
    from torch import _inductor

    # The replay's key already holds every shape and stride.
    built: Any = _inductor.compile(graph, list(inputs), {**_EAGER_RANDOM, "size_asserts": False})
    return _unwrapped(built, inputs)


def _unwrapped(built: Callable[..., Any], inputs: list[torch.Tensor]) -> Callable[..., Any]:
    """The kernels alone, if a run shows that torch's wrappers only pass tensors to and fro.

    The wrappers take a tenth of the smallest models' step.
    """
    from torch._inductor.output_code import CompiledFxGraph

    call, called, passed = CompiledFxGraph.__call__, [], []

    def watched(code: Any, given: list[Any]) -> Any:
        called.append(code.current_callable)
        passed.extend(given)
        results = call(code, given)
        passed.extend(results)
        return results

    with patch.object(CompiledFxGraph, "__call__", watched):
        outside = [*inputs, *built(*inputs)]
    if len(called) != 1 or list(map(id, passed)) != list(map(id, outside)):
        return built
    (kernels,) = called

    def run(*tensors: torch.Tensor) -> Any:
        with without_autograd(), torch._C._DisableAutocast():  # the trace has its own casts
            return kernels(list(tensors))

    return run


def compile_options(mode: str) -> dict[str, Any]:
    from torch import _inductor

    name = "max-autotune-no-cudagraphs" if mode == "max-autotune" else mode
    return {**_inductor.list_mode_options(name), **_EAGER_RANDOM}


def is_compiler_failure(error: BaseException) -> bool:
    from torch._dynamo.exc import TorchDynamoException

    return isinstance(error, TorchDynamoException)


def compile_like_a_fresh_script(ragged: bool) -> None:
    """Trials at many batch sizes must not make torch.compile generalise, or give up."""
    from torch._dynamo import config

    config.automatic_dynamic_shapes = ragged
    config.recompile_limit = 64


def inner_schedulers(scheduler: Any) -> list[Any]:
    """The parts of a SequentialLR or a ChainedScheduler."""
    return list(getattr(scheduler, "_schedulers", ()))


# As `torch.no_grad`, in a fifth of the time.
without_autograd = getattr(torch._C, "_AutoDispatchBelowAutograd", torch.no_grad)
