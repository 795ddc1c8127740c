"""Two ways to record a function of tensors: as compiled kernels, and as a CUDA Graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from autotune.runtime import private

Function = Callable[..., Sequence[Tensor]]
_built: dict[Any, Function] = {}  # the trials of a search build one trace for many models


@contextmanager
def leaving_no_mark(tensors: list[Tensor], device: torch.device) -> Iterator[None]:
    """Undo a rehearsal's random draws, and its changes to `tensors`."""
    saved = [tensor.detach().clone() for tensor in tensors]
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        for tensor, values in zip(tensors, saved):
            tensor.detach().copy_(values)


def traced(function: Function, examples: list[Tensor]) -> Function:
    """Runs `function`, and returns it compiled, with no Python or autograd left in it."""
    copies = [example.detach().clone() for example in examples]
    graph, held = _with_held_tensors_as_inputs(private.trace(function, copies))
    inputs = [*held, *copies]
    layout = [(t.shape, t.stride(), t.dtype, t.device) for t in inputs]
    shared = len({tensor.untyped_storage().data_ptr() for tensor in inputs})
    flags = torch.get_num_threads(), torch.backends.cuda.matmul.allow_tf32
    key = (graph.code, *layout, shared, *flags)
    if key not in _built:
        _built[key] = private.build(graph, inputs)
    built = _built[key]
    if all(copy.stride() == example.stride() for copy, example in zip(copies, examples)):
        return lambda *batch: built(*held, *batch)
    return lambda *batch: built(*held, *[tensor.clone() for tensor in batch])


def _with_held_tensors_as_inputs(module: GraphModule) -> tuple[GraphModule, list[Tensor]]:
    """The compiler would take weights and buffers for constants, or bind itself to this model's."""
    graph = module.graph
    first = graph.find_nodes(op="placeholder")[:1] or [next(iter(graph.nodes))]
    start = graph.inserting_before(first[0])
    with start:
        anchor = graph.placeholder("anchor")
    held: dict[int, tuple[Tensor, torch.fx.Node]] = {}
    for node in graph.find_nodes(op="get_attr"):
        tensor = getattr(module, str(node.target))
        if not isinstance(tensor, Tensor):
            continue
        if id(tensor) not in held:
            with graph.inserting_before(anchor):
                held[id(tensor)] = tensor.detach(), graph.placeholder(f"held_{len(held)}")
        node.replace_all_uses_with(held[id(tensor)][1])
        graph.erase_node(node)
    graph.erase_node(anchor)
    graph.set_codegen(torch.fx.graph.CodeGen())
    # A new module keeps only the attributes that its graph still reads.
    return GraphModule(module, graph), [tensor for tensor, _ in held.values()]


class CudaGraph:
    """The calls into CUDA, apart from the logic, which tests also run against a double."""

    def __init__(self, like: "CudaGraph | None") -> None:
        """Graphs never run at once, and their results are copied out, so they share memory."""
        self._graph = torch.cuda.CUDAGraph()
        self._stream: torch.cuda.Stream = like._stream if like else torch.cuda.Stream()
        self._pool: Any = like._graph.pool() if like else None
        self.replay = self._graph.replay

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """Libraries set up each stream on first use, which a capture does not allow."""
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.synchronize()

    @contextmanager
    def capturing(self) -> Iterator[None]:
        stream = torch.cuda.current_stream()
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        state = generator.clone_state()
        try:
            # In the global mode, the loader's pin-memory thread could break the capture.
            with torch.cuda.graph(self._graph, self._pool, self._stream, "thread_local"):
                yield
        except Exception:
            # A failed capture leaves its stream current, and the generator in capture mode.
            torch.cuda.set_stream(stream)
            generator.graphsafe_set_state(state)
            raise


def captured(function: Function, examples: list[Tensor], graph: CudaGraph) -> Function:
    """Runs nothing. What the returned function gives back is overwritten by the next replay."""
    inputs = [example.detach().clone() for example in examples]
    with graph.capturing():
        outputs = function(*inputs)

    def replay(*batch: Tensor) -> Sequence[Tensor]:
        for static, tensor in zip(inputs, batch):
            static.copy_(tensor, non_blocking=True)
        graph.replay()
        return outputs

    return replay
