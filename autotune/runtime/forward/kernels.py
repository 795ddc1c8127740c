"""Compiles one part of a graph with Inductor."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from autotune._torch import dynamo
from autotune.runtime import guest, source
from autotune.runtime.forward.isolated import Declined, Isolated
from autotune.runtime.replay import kernels, refusals, value_checks
from autotune.runtime.replay.variant import under_autocast

_FEWEST_OPERATIONS = 3  # with fewer, and no weights, there is nothing to fuse


def _entry(function: Callable[..., Any], inputs: Any) -> Any:
    """Call the function. Dynamo keeps graphs by code object, so each part gets a copy of this."""
    return function(*inputs)


def examples_of(graph: GraphModule) -> list[Any]:
    """Return Dynamo's example value for each of the graph's inputs."""
    return list(map(refusals.value, graph.graph.find_nodes(op="placeholder")))


def is_worth_compiling(graph: GraphModule) -> bool:
    """Return whether the graph has enough operations, or any with weights."""
    operations = [node for node in graph.graph.nodes if node.op.startswith("call_")]
    count = sum(isinstance(refusals.value(node), Tensor) for node in operations)
    has_weights = any(isinstance(each, nn.Parameter) for each in examples_of(graph))
    return count >= _FEWEST_OPERATIONS or bool(count and has_weights)


def _method(name: str) -> Callable[..., Any]:
    """Return a function that calls the named method of its first argument."""

    def method(owner: Any, *arguments: Any, **named: Any) -> Any:
        return getattr(owner, name)(*arguments, **named)

    return method


def _cast_node_by_node(graph: Graph) -> None:
    """Replace the nodes that open and close autocast, which torch 2.10 cannot read again."""
    entered: list[Node] = []
    for node in list(graph.nodes):
        if dynamo.autocast_change(node) > 0:
            entered.append(node)
        elif dynamo.autocast_change(node) < 0:
            graph.erase_node(node)
            graph.erase_node(entered.pop())
        elif entered and node.op in ("call_function", "call_method"):
            function = _method(node.target) if node.op == "call_method" else node.target
            for block in reversed(entered):
                function = under_autocast(function, *block.args)
            node.op = "call_function"
            node.target = function


def _prepared(graph: GraphModule, part: Isolated) -> GraphModule:
    """Return the graph as the variant, with its unused results detached and its values checked."""
    module = part.variant.rewrite(graph, part.device)
    examples = examples_of(graph)
    for node in module.graph.nodes:
        if dynamo.reads_data(node.target):
            if any(isinstance(examples[index], nn.Parameter) for index in part.written):
                raise refusals.Unrecordable("it changes weights through `.data`")
            node.target = torch.detach
    output: Any = module.graph.output_node()
    results = list(output.args[0])
    with module.graph.inserting_before(output):
        for index in set(part.differentiable) - part.used:
            results[index] = module.graph.call_method("detach", (results[index],))
    output.args = (tuple(results),)
    value_checks.add_flag(module.graph, part.device)
    _cast_node_by_node(module.graph)
    module.recompile()
    return module


def _with_fixed_sizes(inputs: Sequence[Any], examples: list[Any]) -> list[Any]:
    """Return aliases of the inputs, in which only the sizes that Dynamo saw change are dynamic."""
    aliases = []
    for given, example in zip(inputs, examples):
        alias = given
        if isinstance(given, Tensor):
            alias = given.detach().requires_grad_(given.requires_grad)
            for dim, size in enumerate(example.shape):
                if isinstance(size, int):
                    dynamo.fix_size(alias, dim)
        aliases.append(alias)
    return aliases


class _Stop(Exception):
    """Ends the first call once the part is compiled, and before it runs."""


class Kernels:
    """A part's compiled code, with the guards of all that the compiler assumed.

    The model's graph was read before anything was known of its backward pass, and most such graphs
    are never worth compiling. So Dynamo reads the part again here, which is quick.
    """

    def __init__(
        self, graph: GraphModule, part: Isolated, inputs: Sequence[Any], mode: str
    ) -> None:
        examples = examples_of(graph)
        sizes = [
            n for each in examples for n in (each.shape if isinstance(each, Tensor) else [each])
        ]
        is_dynamic = any(isinstance(size, torch.SymInt) for size in sizes)
        self._function = part.variant.cast(_prepared(graph, part).forward, part.device)
        built: list[Any] = []

        def stop(*_: object) -> None:
            raise _Stop

        def backend(module: GraphModule, given: list[Any]) -> Any:
            built.append(dynamo.inductor_compile(module, given, kernels.options(mode)))
            return stop

        entry = dynamo.own_copy(_entry)
        strict = dynamo.strict(source.is_users, **dynamo.RECORDING_OPTIONS)
        with strict, dynamo.independent_sizes():
            self._compiled = dynamo.compile(
                entry, backend=backend, fullgraph=True, dynamic=is_dynamic
            )
            with contextlib.suppress(_Stop):
                self._compiled(self._function, tuple(_with_fixed_sizes(inputs, examples)))
        found = dynamo.Entry.of(entry, built[0]) if built else None
        if found is None:
            raise refusals.Unrecordable("Dynamo does not show its compiled code")
        self._entry = found
        self._call = value_checks.checking_flag(lambda *given: found.call(self._function, given))

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        caches_casts = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # as in the check, during which it was compiled
        try:
            if self._entry.holds({"function": self._function, "inputs": inputs}):
                return self._call(*inputs)
        except Exception as error:  # eager PyTorch then raises its own, if it has one
            guest.reraise_signal(error)
        finally:
            torch.set_autocast_cache_enabled(caches_casts)
        raise Declined
