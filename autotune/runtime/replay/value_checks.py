"""The checks of values that eager operations make, and that compiled kernels leave out.

BCE refuses what is no probability, and a look-up refuses a negative index. A compiled step would
go on with NaNs, or count from the end. So a trace also computes whether its values were valid.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from autotune import _torch

Function = Callable[..., Sequence[Tensor]]


class InvalidValues(Exception):
    """Eager PyTorch must run this step, and raise its own error."""


def _in_range(index: Tensor, count: int) -> Tensor:
    return (index >= 0) & (index < count)


def _probabilities(input: Tensor, target: Tensor, *_: Any, **__: Any) -> Tensor:
    return ((input >= 0) & (input <= 1)).all() & ((target >= 0) & (target <= 1)).all()


def _classes(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    *_: Any,
    **__: Any,
) -> Tensor | None:
    if target.is_floating_point():
        return None
    return _in_range(target, input.shape[min(1, input.dim() - 1)]) | (target == ignore_index)


def _embedded(input: Tensor, weight: Tensor, *_: Any, **__: Any) -> Tensor:
    return _in_range(input, len(weight))


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor | None:
    return _in_range(input, num_classes) if num_classes > 0 else None


def _along(input: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> Tensor | None:
    return _in_range(index, input.shape[dim]) if input.dim() else None


_SCATTERING = ("scatter", "scatter_add", "scatter_reduce", "index_add")  # also have in-place forms
_INDEXING = ("gather", "index_select", *_SCATTERING)
# Each check takes its operation's arguments, and returns which values are valid, if it can tell.
_CHECKS: dict[Any, Callable[..., Tensor | None]] = {
    functional.binary_cross_entropy: _probabilities,
    functional.cross_entropy: _classes,
    functional.nll_loss: _classes,
    functional.embedding: _embedded,
    functional.one_hot: _one_hot,
    **{getattr(torch, name): _along for name in _INDEXING},
    **{getattr(Tensor, name): _along for name in _INDEXING},
    **{getattr(Tensor, f"{name}_"): _along for name in _SCATTERING},
}


class _Checking(TorchFunctionMode):
    """Collects the result of the check of each operation in `_CHECKS` that runs within it."""

    def __init__(self) -> None:
        super().__init__()
        self.valid: list[Tensor] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in _CHECKS and (valid := _CHECKS[func](*args, **kwargs or {})) is not None:
            self.valid.append(valid)
        return func(*args, **kwargs or {})


def with_flag(function: Function, device: torch.device) -> Function:
    """Return `function` with one more result, for tracing: whether its values were all valid."""

    def flagged(*inputs: Tensor) -> Sequence[Tensor]:
        with _Checking() as checking:
            results = function(*inputs)
        return [*results, _all_valid(device, *checking.valid)]

    return flagged


def _all_valid(device: torch.device, *checks: Tensor | None) -> Tensor:
    """Reduce the checks' results to one boolean on `device`."""
    valid = torch.ones((), dtype=torch.bool, device=device)
    for each in checks:
        if each is not None:
            valid = valid & each.all().to(device)
    return valid


def add_flag(graph: Graph, device: torch.device) -> None:
    """Give one of Dynamo's graphs the same last result as `with_flag` gives a function."""
    checks = []
    for node in list(graph.nodes):
        target = getattr(Tensor, node.target, None) if node.op == "call_method" else node.target
        if node.op.startswith("call_") and target in _CHECKS:
            with graph.inserting_before(node):
                checks.append(graph.call_function(_CHECKS[target], node.args, node.kwargs))
    output: Any = graph.output_node()
    with graph.inserting_before(output):
        output.args = ((*output.args[0], graph.call_function(_all_valid, (device, *checks))),)


def checking_flag(kernels: Function) -> Function:
    """Return `kernels` with the last result, the flag, checked and taken off.

    On the CPU it raises `InvalidValues`. On a GPU it fails as eager kernels do, without waiting.
    """

    def checked(*inputs: Tensor) -> Sequence[Tensor]:
        *results, valid = kernels(*inputs)
        if not valid.is_cpu:
            _torch.assert_on_device(valid)
        elif not valid:
            raise InvalidValues
        return results

    return checked
