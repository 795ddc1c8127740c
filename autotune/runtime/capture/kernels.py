"""Compiles a function of tensors into kernels, with no Python or autograd left in it.

The project's private Inductor and tracing APIs are all here.
"""

from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.fx import GraphModule

from autotune.runtime import private

Function = Callable[..., Sequence[Tensor]]
_built: dict[Any, Function] = {}  # a search, or a cross-validation, builds one trace many times


def options(mode: str) -> dict[str, Any]:
    from torch import _inductor

    tuned = mode == "max-autotune"
    chosen = _inductor.list_mode_options("max-autotune-no-cudagraphs") if tuned else {}
    # Inductor's own generator would give other dropout masks than eager PyTorch for one seed.
    return {**chosen, "fallback_random": True}


def trace(function: Function, inputs: Sequence[Tensor]) -> GraphModule:
    """On fake tensors, so that nothing runs, and reading a value raises."""
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx

    mode = FakeTensorMode(allow_non_fake_inputs=True)
    fakes = [mode.from_tensor(tensor) for tensor in inputs]
    with mode:
        return make_fx(function)(*fakes)


def build(graph: GraphModule, inputs: list[Tensor], mode: str) -> Function:
    """Runs the kernels once. They check strides, which some operations mispredict."""
    from torch import _inductor

    layout = [(t.shape, t.stride(), t.dtype, t.device) for t in inputs]
    constants = [repr(t.tolist()) for t in (*graph.buffers(), *graph.parameters())]
    key = (graph.code, *layout, *constants, mode, torch.get_num_threads(), private.tf32())
    if key not in _built:
        with private.without_autocast():  # the trace has its own casts
            built: Any = _inductor.compile(graph, list(inputs), options(mode))
            _built[key] = _unwrapped(built, inputs)
    return _built[key]


def _unwrapped(built: Callable[..., Any], inputs: list[Tensor]) -> Function:
    """The kernels alone, if a run shows that torch's wrappers only pass tensors to and fro.

    The wrappers take a tenth of the smallest models' step.
    """
    from torch._inductor.output_code import CompiledFxGraph

    call, called, passed = CompiledFxGraph.__call__, [], []

    def observed(code: Any, given: list[Any]) -> Any:
        called.append(code.current_callable)
        passed.extend(given)
        results = call(code, given)
        passed.extend(results)
        return results

    with patch.object(CompiledFxGraph, "__call__", observed):
        outside = [*inputs, *built(*inputs)]
    plain = len(called) == 1 and list(map(id, passed)) == list(map(id, outside))
    kernels = called[0] if plain else lambda tensors: built(*map(Tensor.detach, tensors))

    def run(*tensors: Tensor) -> Any:
        with private.without_autograd(), private.without_autocast():
            return kernels(list(tensors))

    return run
