"""One graph of a step, made into one function for its forward and its backward pass."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from autotune import _torch
from autotune.runtime import process
from autotune.runtime.capture import kernels, refusals, value_checks
from autotune.runtime.capture.background import Compiler, NotYet
from autotune.runtime.capture.cuda_graphs import Captured, Graphs
from autotune.runtime.capture.gradients import Delivery, Pending
from autotune.runtime.capture.refusals import Unrecordable
from autotune.runtime.capture.variant import Variant

# The relative error that reordered sums can give: in float32 on a CPU, in TF32, and in 16 bits.
_EXACT, _TF32, _HALF = 0.01, 0.05, 0.25
_HALF_LOSS = 0.05  # by which 16 bits may move the loss, where the script has 32
_SMALL = 0.01  # of the largest gradient. A smaller one may be nothing but rounding noise


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Rewind:
    """Puts the inputs and the generators back, so that trial runs leave no mark."""

    def __init__(self, inputs: Sequence[Tensor], device: torch.device) -> None:
        self._inputs, self._device = inputs, device
        self._saved = [tensor.to("cpu", copy=True) for tensor in inputs]
        self._versions = list(map(_torch.version, inputs))
        self._random = process.generator_states(device)

    def written(self) -> list[int]:
        """BatchNorm's kernels change a tensor and not its version."""
        return [
            index
            for index, (now, was) in enumerate(zip(self._inputs, self._saved))
            if _torch.version(now) != self._versions[index]
            or not torch.allclose(now.cpu(), was, 0, 0, equal_nan=True)
        ]

    def __call__(self) -> None:
        for index in self.written():
            self._inputs[index].copy_(self._saved[index])
            self._versions[index] = _torch.version(self._inputs[index])
        process.set_generator_states(self._random, self._device)


@contextmanager
def _fresh_casts() -> Iterator[None]:
    """Autocast would reuse a weight's cast from outside the recording."""
    was = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was)
        torch.clear_autocast_cache()


def _agree(ours: Sequence[Tensor], theirs: Sequence[Tensor], tolerance: float) -> bool:
    def size(tensor: Tensor) -> float:
        return float(torch.linalg.vector_norm(tensor.nan_to_num(0, 0, 0)))

    # Integers, such as an argmax, can flip on a rounding error.
    pairs = [(a.cpu(), b) for a, b in zip(ours, theirs) if b.is_floating_point() or b.is_complex()]
    pairs = [(a, b) if b.is_complex() else (a.float(), b.float()) for a, b in pairs]
    floor = _SMALL * max((size(b) for _, b in pairs), default=0)
    overflowed = any(b.isnan().any() for _, b in pairs)  # as a gradient scaler's first steps do
    return (overflowed or not any(a.isnan().any() for a, _ in pairs)) and all(
        size(a - b) <= tolerance * max(size(b), floor) for a, b in pairs
    )


def _casts_to_fp16(graph: GraphModule) -> bool:
    values = map(refusals.value, refusals.nodes(graph))
    return any(getattr(each, "dtype", None) is torch.float16 for each in values)


class Recording:
    """Dynamo's code calls it in place of the graph. It leaves the gradients in `pending`."""

    def __init__(
        self,
        graph: GraphModule,
        loss: int,
        inputs: list[Tensor],
        compile_mode: str,
        graphs: Graphs | None,
        attaches: bool,
        variant: Variant,
        compiler: Compiler,
    ) -> None:
        """With `attaches`, the loss has a backward pass of its own, for a script to call."""
        self.graph, self.loss, self._mode, self._graphs = graph, loss, compile_mode, graphs
        outputs: Any = graph.graph.output_node().args[0]
        examples = list(map(refusals.value, outputs))
        self._device = examples[loss].device
        if graphs is not None:
            refusals.check_for_cuda_graph(graph, self._device)
        kind = self._device.type
        if attaches and _casts_to_fp16(graph):
            raise Unrecordable("your fp16 gradients must be scaled before they are computed")
        self._variant, self._compiler = variant, compiler
        self._forward = variant.of(graph, self._device) if variant else graph
        self._traced: tuple[GraphModule, str] | None = None
        cast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self.precision = partial(torch.autocast, kind, *cast)  # as the script has it here
        self.count = len(outputs)
        self.differentiable = [i for i, t in enumerate(examples) if getattr(t, "requires_grad", 0)]
        self.trained = [i for i, tensor in enumerate(inputs) if tensor.requires_grad]
        # Another output that needs a gradient may meet a later backward pass.
        self._attaches = attaches or len(self.differentiable) > 1
        self._seen = [weakref.ref(tensor) for tensor in inputs]
        self.owners: list[int] = []  # the inputs that get a gradient
        self.written: list[int] = []
        self.draws = self.recomputed = False
        self.pending: Pending | None = None
        self.delivery = Delivery()
        self._run: Any = None

    @property
    def is_built(self) -> bool:
        return self._run is not None

    def _joint(self, *inputs: Tensor) -> list[Tensor]:
        return self._differentiate(self._forward, inputs)

    def _differentiate(self, forward: Any, inputs: Sequence[Tensor]) -> list[Tensor]:
        leaves = list(inputs)
        for index in self.trained:
            leaves[index] = inputs[index].detach().requires_grad_()
        with torch.enable_grad():
            outputs = forward(*leaves)
        with _torch.without_autocast():
            wanted = [leaves[index] for index in self.trained]
            found = torch.autograd.grad(outputs[self.loss], wanted, allow_unused=True)
        self.owners = [index for index, each in zip(self.trained, found) if each is not None]
        return [*map(Tensor.detach, outputs), *(each for each in found if each is not None)]

    def _build(self, given: Sequence[Tensor]) -> None:
        inputs = [tensor.data for tensor in given]
        if self._mode != "none":
            if self._traced is None:
                with _fresh_casts():
                    graph = kernels.trace(value_checks.with_flag(self._joint, self._device), inputs)
                self._traced = graph, kernels.key_of(graph, inputs, self._mode)
            self._compiler.wait_for(self._traced[0], inputs, self._mode, self._traced[1])
        rewind = _Rewind(inputs, self._device)
        before = process.generator_states(self._device)
        try:
            with _fresh_casts():
                expected = [t.to("cpu", copy=True) for t in self._differentiate(self.graph, inputs)]
                self.written, drawn = rewind.written(), process.generator_states(self._device)
                self.draws = not all(map(torch.equal, before, drawn))
                changed = [inputs[index].to("cpu", copy=True) for index in self.written]
                self._check_layout(inputs, expected)
                run = self._compile(given, inputs)
                rewind()
                results = run(*inputs)
            count, tolerance = self.count, self._tolerance()
            if not (
                _agree(results[:count], expected[:count], tolerance)
                and _agree([results[self.loss]], [expected[self.loss]], self._loss_tolerance())
                and _agree(results[count:], expected[count:], tolerance)
                and _agree([inputs[index] for index in self.written], changed, tolerance)
                and all(map(torch.equal, drawn, process.generator_states(self._device)))
            ):
                raise Unrecordable("its first run did not give what eager PyTorch gives")
        finally:
            rewind()
        self._note_copies(inputs, results)
        self._run = run

    def _loss_tolerance(self) -> float:
        return _HALF if self._variant.autocast == "none" else _HALF_LOSS

    def _tolerance(self) -> float:
        if self._variant.autocast != "none":
            return _HALF
        halves = (torch.float16, torch.bfloat16)
        values = [refusals.value(node) for node in refusals.nodes(self.graph)]
        if any(getattr(each, "dtype", None) in halves for each in values):
            return _HALF
        return _EXACT if self._device.type == "cpu" else _TF32

    def _check_layout(self, inputs: list[Tensor], results: list[Tensor]) -> None:
        if any(result.layout != torch.strided for result in results):
            raise Unrecordable(
                "the model has sparse gradients. Use `sparse=False` in its embeddings"
            )
        storages = [_storage(tensor) for tensor in inputs]
        if any(storages.count(storages[index]) > 1 for index in self.written):
            raise Unrecordable(
                "the step changes a tensor that shares its memory with another. Clone it first"
            )

    def _compile(self, given: Sequence[Tensor], inputs: list[Tensor]) -> Any:
        self._function: Any = self._joint
        if self._traced:
            graph, key = self._traced
            self._function = value_checks.heeding_flag(
                kernels.build(graph, inputs, self._mode, key)
            )
        if self._graphs is None:
            return self._function
        self._copied = {i for i, seen in enumerate(self._seen) if seen() is not given[i]}
        return Captured(self._function, inputs, self._copied, self.written, self._graphs)

    def _note_copies(self, inputs: list[Tensor], results: Sequence[Tensor]) -> None:
        """Autograd gives each gradient memory of its own, laid out like its tensor."""
        storages = [_storage(tensor) for tensor in (*inputs, *results)]
        self._relaid = [
            place
            for place, (owner, gradient) in enumerate(zip(self.owners, results[self.count :]))
            if storages.count(_storage(gradient)) > 1
            or gradient.stride() != torch.empty_like(inputs[owner], device="meta").stride()
        ]

    def _capture_anew(self, inputs: Sequence[Tensor], moved: list[int]) -> None:
        """A weight that was replaced stays where it is now. Anything else may move again."""
        self._copied |= {index for index in moved if not isinstance(inputs[index], nn.Parameter)}
        detached = [tensor.data for tensor in inputs]
        rewind = _Rewind(detached, self._device)
        try:
            assert self._graphs is not None
            with _fresh_casts():
                self._run = Captured(
                    self._function, detached, self._copied, self.written, self._graphs
                )
        finally:
            rewind()

    def _prepare(self, inputs: Sequence[Tensor]) -> None:
        try:
            if self._run is None:
                self._build(inputs)
            elif moved := self._run.moved(inputs):
                self._capture_anew(inputs, moved)
        except (Unrecordable, NotYet):
            raise
        except Exception as error:
            raise refusals.from_failure(error) from None

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        static = self._graphs is not None
        if static or self._run is None:
            self._prepare(inputs)
        pending = self.pending = Pending(self, inputs, self._attaches)
        try:
            results = self._run(*inputs)
        except value_checks.InvalidValues:
            if self._attaches:
                pending.undo()
            raise
        outputs, gradients = results[: self.count], list(results[self.count :])
        for place in self._relaid:
            gradients[place] = torch.empty_like(inputs[self.owners[place]]).copy_(gradients[place])
        pending.gradients, pending.static = gradients, static
        if static:
            outputs = [output.clone() for output in outputs]
        return pending.attach(outputs) if self._attaches else outputs
