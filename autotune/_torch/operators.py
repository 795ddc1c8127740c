"""What the dispatcher knows about an operator, and what else a module's call runs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from autotune._torch.group import Group

# What a dispatch mode is given. Importing this module must need no private name.
if TYPE_CHECKING:
    Operator = torch._ops.OpOverload
else:
    Operator = object


def written(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the arguments that the operator declares that it changes."""
    if not op._schema.is_mutable:
        return []
    found: list[Any] = []
    for index, argument in enumerate(op._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            value = args[index] if index < len(args) else kwargs.get(argument.name)
            found += value if isinstance(value, list | tuple) else [value]
    return [each for each in found if isinstance(each, Tensor)]


def reads_only_shapes(op: Operator) -> bool:
    """Return whether this is an operator such as `zeros_like` or `new_empty`."""
    name = op.overloadpacket.__name__
    return bool(name.endswith("_like") or name.startswith("new_"))


def indices(op: Operator, args: Sequence[Any]) -> list[tuple[int, Tensor]]:
    """Return each tensor that indexes the first argument, after the dimension that it indexes."""
    name = op.overloadpacket.__name__.strip("_")
    if name in ("index", "index_put", "index_put_impl"):
        return [(dim, each) for dim, each in enumerate(args[1]) if each is not None]
    if name.startswith(("gather", "scatter", "index_")):
        return [(args[1], args[2])]
    if name.startswith(("embedding", "take", "put")):
        return [(dim, args[1]) for dim in range(args[0].dim())]
    return []


def call_hooks(module: torch.nn.Module) -> list[Any]:
    """Return a module's own forward pre-hooks and forward hooks."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def shape_depends_on_values(op: Operator, args: Sequence[Any]) -> bool:
    """Return whether the shape of an operator's result depends on its arguments' values."""
    if op is torch.ops.aten.index.Tensor:
        return any(each is not None and each.dtype in (torch.bool, torch.uint8) for each in args[1])
    return torch.Tag.dynamic_output_shape in op.tags


def _self_test() -> bool:
    aten = torch.ops.aten
    pair = torch.zeros(1, device="cpu"), torch.ones(1, device="cpu")
    return (
        [each is pair[0] for each in written(aten.add_.Tensor, pair, {})] == [True]
        and not written(aten.add.Tensor, pair, {})
        and reads_only_shapes(aten.zeros_like.default)
        and shape_depends_on_values(aten.nonzero.default, pair[:1])
    )


GROUP = Group("operators", ("torch:ops.aten.add.Tensor._schema",), _self_test)
