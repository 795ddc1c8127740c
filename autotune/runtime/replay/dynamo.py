"""Has Dynamo turn a step into one graph, and guard every value that the step reads."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from autotune._torch import dynamo
from autotune.errors import ignoring_warnings
from autotune.runtime import source, support
from autotune.runtime.replay import refusals
from autotune.runtime.replay.refusals import Unrecordable

# Given the graph, which of its outputs is the loss, and its inputs: what is to run in its place.
Backend = Callable[[GraphModule, int, list[Tensor]], Callable[..., Sequence[Tensor]]]


@torch.compiler.allow_in_graph
def _mark(loss: Tensor) -> Tensor:
    """Put a node in the graph by which `_loss_position` finds the loss."""
    return loss.detach()


def _entry(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Call the step and mark its loss. This is the function that Dynamo compiles."""
    if not torch.compiler.is_compiling():
        return None  # a guard failed
    loss, rest = function(*arguments)
    _mark(loss)
    return loss, rest


class _Captured(Exception):
    """Ends the first call before the graph runs, and so before any of the step's side effects."""


def _loss_position(module: GraphModule) -> int:
    """Remove the mark from the graph, and return which of its outputs is the loss."""
    (marker,) = module.graph.find_nodes(op="call_function", target=_mark)
    loss = marker.args[0]
    module.graph.erase_node(marker)
    module.recompile()
    outputs: Any = refusals.outputs(module)
    if loss not in outputs or not (isinstance(loss, Node) and refusals.value(loss).requires_grad):
        raise Unrecordable("the loss is not computed from anything that needs a gradient")
    return int(outputs.index(loss))


@contextmanager
def _strict_tracing() -> Iterator[None]:
    """Set Dynamo's options for a recording, hide its warnings, and restore `random` afterwards.

    Dynamo's code draws from `random` before it calls the graph, and feeds it the numbers.
    """
    state = random.getstate()
    try:
        with ignoring_warnings(), dynamo.strict(source.is_users, **dynamo.RECORDING_OPTIONS):
            yield
    finally:
        random.setstate(state)


class Guarded:
    """`function(*arguments)`, which returns the loss and anything else, as one guarded graph.

    Making one runs nothing. It raises `Unrecordable` for what is not known to be safe.
    """

    def __init__(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], backend: Backend
    ) -> None:
        if problem := support.why_no_dynamo():
            raise Unrecordable(problem)
        entry = dynamo.own_copy(_entry)
        found: list[Any] = []

        def compile_graph(module: GraphModule, inputs: list[Tensor]) -> Any:
            try:
                refusals.check(module, inputs)
                found.append(backend(module, _loss_position(module), inputs))
            except Unrecordable as refusal:
                found.append(refusal)
            return lambda *inputs: self._run(*inputs)

        def stop(*_: Any) -> None:
            raise _Captured

        self._run: Any = stop
        with _strict_tracing(), dynamo.noting_functions() as self.functions:
            self._compiled = dynamo.compile(
                entry, backend=compile_graph, fullgraph=True, dynamic=False
            )
            try:
                self._compiled(function, arguments)
            except _Captured:
                pass
            except Exception as error:
                raise refusals.from_dynamo(error) from None
        if not found:
            raise Unrecordable("Dynamo is turned off, as by `torch.compiler.set_stance`")
        if isinstance(found[0], Unrecordable):
            raise found[0]
        self.run = self._run = found[0]
        # torch.compile's wrappers would add half to the smallest models' step.
        self._entry = dynamo.Entry.of(entry, self.run)

    def __call__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """Replay the step. Return None, with nothing run, if a value that it reads has changed."""
        if self._entry is None:
            with torch.compiler.set_stance("eager_on_recompile"):
                return self._compiled(function, arguments)
        if self._entry.holds({"function": function, "arguments": arguments}):
            return self._entry.call(function, arguments)
        return None

    def change(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> str:
        """Return, in words, what differs from when the step was recorded."""
        given = {"function": function, "arguments": arguments}
        return refusals.changing(self._entry.changed_at(given) if self._entry else [])
