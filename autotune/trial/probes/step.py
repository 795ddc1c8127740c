"""Runs the step a few times, to find which settings it allows."""

import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from autotune import _torch
from autotune._torch.operators import Operator
from autotune.errors import ConfigError
from autotune.measure.requests import InspectStep
from autotune.records import StepFacts
from autotune.runtime import process, source, tree
from autotune.runtime.replay.refusals import KEEP_IN_TENSORS, VALIDATE_ARGS, validates
from autotune.runtime.step import foreach, layers, optimizers
from autotune.runtime.step.backward import Backward
from autotune.trial import loops
from autotune.trial.workload import Workload

_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__, Tensor.__format__}
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Operations(_torch.TorchDispatchMode):
    """Counts a step's operations, and finds the lines that read a value and so wait for a GPU."""

    def __init__(self) -> None:
        super().__init__()
        self._caller = sys._getframe(1)
        self.count = 0
        self.waits: dict[str, str] = {}  # each with its remedy

    def note_wait(self) -> None:
        """Record that the user's line that is now running waits for the device."""
        frames = takewhile(
            lambda item: item[0] is not self._caller, traceback.walk_stack(sys._getframe())
        )
        lines = [(frame.f_code.co_filename, line) for frame, line in frames]
        remedy = VALIDATE_ARGS if validates(lines) else KEEP_IN_TENSORS
        self.waits.setdefault(source.blame(lines) or "the step", remedy)

    def __torch_dispatch__(
        self,
        op: Operator,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        self.count += 0 if op.is_view else 1
        is_data_dependent = bool(_DATA_DEPENDENT.intersection(op.tags))
        if op is torch.ops.aten.index.Tensor:
            is_data_dependent = any(
                i.dtype in (torch.bool, torch.uint8) for i in tree.tensors(args[1])
            )
        if is_data_dependent:
            self.note_wait()
        return op(*args, **(kwargs or {}))


class _Reads(TorchFunctionMode):
    """Notes calls such as `tolist` as waits. On a CPU, they never reach the dispatcher."""

    def __init__(self, operations: Operations) -> None:
        super().__init__()
        self._operations = operations

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in _READS:
            self._operations.note_wait()
        return func(*args, **(kwargs or {}))


def inspect(workload: Workload, request: InspectStep) -> StepFacts:
    """Run the forward and backward passes on a new model, and return what the step allows."""
    settings = process.apply(request.settings).replace(compile="none")
    config = workload.config
    device = process.device_of(settings)
    model = workload.new_model()
    optimizer = loops.loop_of(workload).optimizer(workload, model)
    facts: dict[str, Any] = {
        "trained_tensors": sum(p.requires_grad for p in model.parameters()),
        "convolutions": bool(layers.convolution_weights(model)),
        "anomaly_detection": torch.is_anomaly_enabled(),
        "recurrent": layers.has_rnn(model),
        "no_fusing": optimizers.why_not_fused(optimizer, model.to(device)) if optimizer else "",
    }
    if optimizer:
        facts["no_foreach"] = foreach.why_not(optimizer)
    if config.update or not getattr(model, "automatic_optimization", True):
        return StepFacts(**facts)
    if config.supports.trainer:
        del model, optimizer
        model = workload.new_model()  # one that no Trainer holds
    backward = Backward(
        model.to(device).train(),
        workload.step(model, device),
        settings,
        updater=None,
        records=False,
    )

    def batch(size: int) -> Any:
        (first,) = workload.batches(settings.replace(batch_size=size), 1)
        return tree.to_device(tree.mapped(Tensor.clone, first), device, keep=settings.keep_on_host)

    # A step that needs its trainer runs only in there.
    with suppress(Exception) if config.supports.trainer else nullcontext():
        example = batch(settings.batch_size)
        operations = Operations()
        if any(map(torch.nn.parameter.is_lazy, model.parameters())):
            backward(batch(settings.batch_size))
        with _Reads(operations), operations:
            backward(example)
        if all(p.grad is None for p in model.parameters()):
            raise ConfigError(
                "step: gives the model no gradient. Use the model that the step is passed."
            )
        facts["operations"] = operations.count
        facts["waits"] = tuple(operations.waits)
        facts["wait_remedies"] = tuple(operations.waits.values())
        try:
            backward(batch(1))
        except (RuntimeError, ValueError, IndexError, AssertionError):
            facts["accepts_one"] = False
    return StepFacts(**facts)
