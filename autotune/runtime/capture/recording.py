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
from autotune.errors import Cause
from autotune.runtime import process, support
from autotune.runtime.capture import first_run, kernels, refusals, room, value_checks
from autotune.runtime.capture.background import Compiler, NotYet
from autotune.runtime.capture.cuda_graphs import Captured, Graphs
from autotune.runtime.capture.first_run import Rewind, agree
from autotune.runtime.capture.gradients import Delivery, Pending
from autotune.runtime.capture.refusals import Unrecordable
from autotune.runtime.capture.uploads import Uploads
from autotune.runtime.capture.variant import Variant

# The relative error that reordered sums can give: in float32 on a CPU, in TF32, and in 16 bits.
_EXACT, _TF32, _HALF = 0.01, 0.05, 0.25
# By which a variant may move the loss, where the script has 32 bits.
_TF32_LOSS, _HALF_LOSS = 0.005, 0.05


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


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
        examples = list(map(refusals.value, refusals.outputs(graph)))
        self._device = examples[loss].device
        kind = self._device.type
        if compile_mode != "none" and (problem := support.why_no_compiler(kind)):
            raise Unrecordable(problem, Cause.NO_COMPILER)
        self._uploads = Uploads.of(graph) if graphs is not None else None
        if self._uploads:
            graph = self._uploads.rest
            inputs = self._uploads.examples(inputs)
        if graphs is not None:
            refusals.check_for_cuda_graph(graph, self._device)
        self.graph, self.loss, self._mode, self._graphs = graph, loss, compile_mode, graphs
        # Small fp16 gradients vanish unless the script's scale is applied first. So a replay takes
        # the last scale that `backward` was given as one more input.
        self.scale: float | None = None
        self._scales: list[Tensor] = []
        if attaches and _casts_to_fp16(graph):
            self.scale = 1.0
            like = examples[loss]
            self._scales = [torch.ones(like.shape, dtype=like.dtype, device=self._device)]
        self._variant, self._compiler = variant, compiler
        self._forward = variant.of(graph, self._device) if variant else graph
        self._traced: tuple[GraphModule, str] | None = None
        cast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self.precision = partial(torch.autocast, kind, *cast)  # as the script has it here
        self.count = len(examples)
        self.differentiable = [i for i, t in enumerate(examples) if getattr(t, "requires_grad", 0)]
        self.trained = [i for i, tensor in enumerate(inputs) if tensor.requires_grad]
        # Another output that needs a gradient may meet a later backward pass.
        self._attaches = attaches or len(self.differentiable) > 1
        self._seen = [weakref.ref(tensor) for tensor in (*inputs, *self._scales)]
        self.owners: list[int] = []  # the inputs that get a gradient
        self.written: list[int] = []
        self.draws = self.recomputed = False
        self.pending: Pending | None = None
        self.delivery = Delivery()
        self._function: Any = None
        self._run: Any = None

    @property
    def is_built(self) -> bool:
        return self._run is not None

    def release(self) -> None:
        """Let go of the tensors. Dynamo keeps the recording itself until the process ends."""
        self._function = None
        self._run = None
        self.pending = None
        self.delivery = Delivery()

    def rescale(self, scale: float) -> None:
        """Compute the gradients of later replays at this scale."""
        self.scale = scale
        self._scales[0].fill_(scale)

    def _joint(self, *inputs: Tensor) -> list[Tensor]:
        return self._differentiate(self._forward, inputs)

    def _differentiate(self, forward: Any, inputs: Sequence[Tensor]) -> list[Tensor]:
        leaves = list(inputs)
        scale = leaves.pop() if self._scales else None
        for index in self.trained:
            leaves[index] = inputs[index].detach().requires_grad_()
        with torch.enable_grad():
            outputs = forward(*leaves)
        with _torch.without_autocast():
            wanted = [leaves[index] for index in self.trained]
            found = torch.autograd.grad(outputs[self.loss], wanted, scale, allow_unused=True)
        self.owners = [index for index, each in zip(self.trained, found) if each is not None]
        return [*map(Tensor.detach, outputs), *(each for each in found if each is not None)]

    def _build(self, given: Sequence[Tensor]) -> None:
        inputs = [tensor.data for tensor in given]
        if self._mode != "none":
            if self._traced is None:
                with _fresh_casts(), self._variant.products():
                    graph = kernels.trace(value_checks.with_flag(self._joint, self._device), inputs)
                    self._traced = graph, kernels.key_of(graph, inputs, self._mode)
            self._compiler.wait_for(self._traced[0], inputs, self._mode, self._traced[1])
        room.require_for_check(inputs, self.trained, self._device)
        rewind = Rewind(inputs, self._device)
        before = process.generator_states(self._device)
        try:
            with _fresh_casts():
                expected = first_run.on_host(self._differentiate(self.graph, inputs))
                self.written, drawn = rewind.written(), process.generator_states(self._device)
                self.draws = not all(map(torch.equal, before, drawn))
                changed = first_run.on_host([inputs[index] for index in self.written])
                self._check_layout(inputs, expected)
                with self._variant.products():
                    run = self._compile(given, inputs)
                rewind()
                results = run(*inputs)
            count, tolerance = self.count, self._tolerance()
            if not (
                agree(results[:count], expected[:count], tolerance)
                and agree([results[self.loss]], [expected[self.loss]], self._loss_tolerance())
                and agree(results[count:], expected[count:], tolerance)
                and agree([inputs[index] for index in self.written], changed, tolerance)
                and all(map(torch.equal, drawn, process.generator_states(self._device)))
            ):
                problem = "its first run did not give what eager PyTorch gives"
                raise Unrecordable(problem, Cause.MISMATCH if self._variant else Cause.UNRECORDABLE)
        finally:
            rewind()
        self._note_copies(inputs, results)
        self._run = run

    def _loss_tolerance(self) -> float:
        if self._variant.autocast != "none":
            return _HALF_LOSS
        return _TF32_LOSS if self._variant.tf32 else _HALF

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
        self._function = self._joint
        if self._traced:
            graph, key = self._traced
            self._function = value_checks.heeding_flag(
                kernels.build(graph, inputs, self._mode, key)
            )
        if self._variant.tf32:
            self._function = process.tf32_products()(self._function)
        if self._graphs is None:
            return self._function
        room.require_for_graph(self._device)
        self._copied = {i for i, seen in enumerate(self._seen) if seen() is not given[i]}
        captured = Captured(self._function, inputs, self._copied, self.written, self._graphs)
        captured.spoil(self.loss)
        return captured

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
        rewind = Rewind(detached, self._device)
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
        if self._graphs is None or self._device.type != "cuda":
            return self._replay(inputs)
        # A graph holds the work of the current device alone, and is empty for any other.
        with torch.cuda.device(self._device):
            if not self._uploads:
                return self._replay(inputs)
            state = torch.get_rng_state()
            try:
                return self._replay(self._uploads(inputs))
            except Exception:  # the step will run as written, and draw again
                torch.set_rng_state(state)
                raise

    def _replay(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        static = self._graphs is not None
        if static or self._run is None:
            self._prepare((*inputs, *self._scales))
        pending = self.pending = Pending(self, inputs, self._attaches)
        try:
            results = self._run(*inputs, *self._scales)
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
