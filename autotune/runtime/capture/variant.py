"""A recorded graph in lower precision or in channels-last, with results of the kind it had.

Only the graph changes. The script's weights, and the tensors that it gets back, stay as they were.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.nn import functional

from autotune.runtime.capture import refusals
from autotune.runtime.process import DTYPES, tf32_products

_LAYOUTS = {
    **dict.fromkeys((torch.conv2d, torch.conv_transpose2d), torch.channels_last),
    **dict.fromkeys((torch.conv3d, torch.conv_transpose3d), torch.channels_last_3d),
}
_DROPOUTS = (functional.dropout, torch.dropout)


def _like(tensor: Tensor, dtype: torch.dtype, contiguous: bool) -> Tensor:
    return tensor.to(dtype).contiguous() if contiguous else tensor.to(dtype)


def _laid_out(weight: Tensor, layout: torch.memory_format) -> Tensor:
    return weight.to(memory_format=layout)


@dataclass(frozen=True)
class Variant:
    autocast: str = "none"
    channels_last: bool = False
    tf32: bool = False

    def __bool__(self) -> bool:
        return self.autocast != "none" or self.channels_last or self.tf32

    def products(self) -> AbstractContextManager[None]:
        """Set the precision of float32 matrix products, which is no part of a graph."""
        return tf32_products() if self.tf32 else nullcontext()

    def of(self, module: GraphModule, device: torch.device) -> Callable[..., Sequence[Tensor]]:
        graph, copies = Graph(), dict[Node, Node]()

        def as_written(node: Any) -> Node:
            example = refusals.value(node)
            return graph.call_function(
                _like, (copies[node], example.dtype, example.is_contiguous())
            )

        for node in module.graph.nodes:
            if node.op == "output":
                graph.output(tuple(map(as_written, node.args[0])))
                continue
            if node.target in _DROPOUTS and node.args:  # so that it draws the same mask
                changed = {0: as_written(node.args[0])}
            elif self.channels_last and node.target in _LAYOUTS and len(node.args) > 1:
                arguments = copies[node.args[1]], _LAYOUTS[node.target]
                changed = {1: graph.call_function(_laid_out, arguments)}
            else:
                changed = {}
            copy = copies[node] = graph.node_copy(node, copies.__getitem__)
            for place, argument in changed.items():
                copy.update_arg(place, argument)
            if node.op == "call_method" and node.target == "view" and self.channels_last:
                copy.target = "reshape"
        run: Any = GraphModule(module, graph).forward
        if self.autocast != "none":
            run = torch.autocast(device.type, DTYPES[self.autocast], cache_enabled=False)(run)
        return run
