"""A graph in lower precision or in channels-last, with results of the kind that it had.

Only the graph changes. The script's weights, and the tensors that it gets back, stay as they were.
"""

from collections import ChainMap
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.nn import functional

from autotune._torch import calls
from autotune.runtime.numerics import Precision
from autotune.runtime.process import DTYPES, tf32_products
from autotune.runtime.replay import refusals

_LAYOUTS = {
    **dict.fromkeys((torch.conv2d, torch.conv_transpose2d), torch.channels_last),
    **dict.fromkeys((torch.conv3d, torch.conv_transpose3d), torch.channels_last_3d),
}
_RESHAPES = {"view": "reshape", "view_as": "reshape_as"}
# These assign their random numbers in the order of their first argument's memory.
_DRAWING = (
    functional.dropout,
    functional.alpha_dropout,
    torch.dropout,
    torch.bernoulli,
    torch.rand_like,
    torch.randn_like,
)
# On a GPU these choose their kernel, and so their dropout masks, by the type. With each is the
# position of its `dropout_p`.
_ATTENTIONS = {
    functional.scaled_dot_product_attention: 4,
    functional.multi_head_attention_forward: 10,
}
_HALVES = (torch.float16, torch.bfloat16)


def _in_order(tensor: Tensor, order: list[int], inverse: list[int]) -> Tensor:
    """Return the tensor with its dimensions laid out in memory in `order`."""
    return tensor.permute(order).contiguous().permute(inverse)


def _as_written(graph: Graph, node: Node, example: object, *, dtype: bool, layout: bool) -> Node:
    """Add nodes that give a result the `dtype` and the `layout` of its example."""
    if not isinstance(example, Tensor):
        return node
    if dtype and example.is_floating_point():
        node = graph.call_method("to", (node, example.dtype))
    if layout and example.dim() > 1 and example.layout == torch.strided:
        strides = calls.example_strides(example)
        order = sorted(range(example.dim()), key=lambda dim: -strides[dim])
        if order == sorted(order):
            return graph.call_method("contiguous", (node,))
        inverse = [order.index(dim) for dim in range(example.dim())]
        return graph.call_function(_in_order, (node, order, inverse))
    return node


def under_autocast(
    function: Callable[..., Any], *positional: Any, **options: Any
) -> Callable[..., Any]:
    """Return the function within `torch.autocast(*positional, **options)`, for Dynamo to read."""

    def cast(*arguments: Any, **named: Any) -> Any:
        with torch.autocast(*positional, **options):
            return function(*arguments, **named)

    return cast


def _drops_attention(node: Node) -> bool:
    """Return whether a node is an attention with dropout."""
    if node.target not in _ATTENTIONS:
        return False
    place = _ATTENTIONS[node.target]
    return bool(node.args[place] if len(node.args) > place else node.kwargs.get("dropout_p"))


def has_convolutions(module: GraphModule) -> bool:
    """Return whether a graph has a convolution that channels-last applies to."""
    return any(node.target in _LAYOUTS for node in module.graph.nodes)


def own_precision(module: GraphModule, device: torch.device) -> Precision:
    """Return the precision of a graph as it is written."""
    values = map(refusals.value, refusals.nodes(module))
    if any(getattr(each, "dtype", None) in _HALVES for each in values):
        return Precision.HALF
    return Precision.FLOAT32 if device.type == "cpu" else Precision.TF32


@dataclass(frozen=True)
class Variant:
    """The settings that change how a graph computes. It is false if it changes nothing."""

    autocast: str = "none"
    channels_last: bool = False
    tf32: bool = False

    def __bool__(self) -> bool:
        return self.channels_last or bool(self.precision)

    @property
    def precision(self) -> Precision:
        """The lowest precision that these settings ask for."""
        return Precision.HALF if self.autocast != "none" else Precision(self.tf32)

    @property
    def precision_setting(self) -> str:
        """The name of the setting that lowers the precision most."""
        return "autocast" if self.autocast != "none" else "tf32"

    def in_own_layout(self) -> "Variant":
        """Return this variant without channels-last."""
        return replace(self, channels_last=False)

    def products(self) -> AbstractContextManager[None]:
        """Return a context that sets the precision of float32 products, which no graph holds."""
        return tf32_products() if self.tf32 else nullcontext()

    def rewrite(self, module: GraphModule, device: torch.device) -> GraphModule:
        """Return a copy of the graph that `cast` turns into this variant."""
        graph = Graph()
        copies: dict[Node, Node] = {}
        casts = self.autocast != "none"
        draws_by_type = casts and device.type != "cpu"

        def restored(node: Node, *, dtype: bool) -> Node:
            example = refusals.value(node)
            return _as_written(graph, copies[node], example, dtype=dtype, layout=self.channels_last)

        for node in module.graph.nodes:
            if node.op == "output":
                graph.output(
                    tuple(restored(each, dtype=casts) for each in refusals.outputs(module))
                )
                continue
            changed: dict[Node, Node] = {}
            first = node.args[0] if node.args else None
            if node.target in _DRAWING and isinstance(first, Node):
                changed = {first: restored(first, dtype=draws_by_type)}
            elif draws_by_type and _drops_attention(node):
                changed = {each: restored(each, dtype=True) for each in node.all_input_nodes}
            elif self.channels_last and node.target in _LAYOUTS and len(node.args) > 1:
                layout: dict[str, Any] = {"memory_format": _LAYOUTS[node.target]}
                changed = {node.args[1]: graph.call_method("to", (copies[node.args[1]],), layout)}
            copy = graph.node_copy(node, ChainMap(changed, copies).__getitem__)
            copies[node] = copy
            if draws_by_type and _drops_attention(node):
                copy.target = under_autocast(node.target, device.type, enabled=False)
            is_retyped = any(isinstance(each, torch.dtype) for each in node.args)
            if self.channels_last and node.op == "call_method" and not is_retyped:
                copy.target = _RESHAPES.get(node.target, node.target)
        return GraphModule(module, graph)

    def cast(self, function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
        """Return the function under this variant's autocast."""
        if self.autocast == "none":
            return function
        return under_autocast(function, device.type, DTYPES[self.autocast], cache_enabled=False)

    def of(self, module: GraphModule, device: torch.device) -> Callable[..., Sequence[Tensor]]:
        """Return a function that runs the graph as this variant, but for `products`."""
        return self.cast(self.rewrite(module, device).forward, device)
