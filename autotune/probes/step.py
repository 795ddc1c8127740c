"""Runs the step a few times, to find which settings it allows."""

from contextlib import nullcontext, suppress
from typing import Any

import torch

from autotune.errors import ConfigError
from autotune.probes.questions import InspectStep
from autotune.records import StepFacts
from autotune.runtime import process, tree
from autotune.runtime.capture.scout import Scout
from autotune.runtime.step import optimizers
from autotune.runtime.step.backward import Backward
from autotune.workload import loops
from autotune.workload.workload import Workload


def inspect(workload: Workload, probe: InspectStep) -> StepFacts:
    settings, config = process.apply(probe.settings).replace(compile="none"), workload.config
    device, model = process.device_of(settings), workload.new_model()
    optimizer = loops.loop_of(workload).optimizer(workload, model)
    if config.supports.trainer:
        model = workload.new_model()  # one that no Trainer holds
    facts: dict[str, Any] = {
        "trained_tensors": sum(p.requires_grad for p in model.parameters()),
        "convolutions": bool(optimizers.convolution_weights(model)),
        "no_fusing": optimizers.why_not_fused(optimizer, model.to(device)) if optimizer else "",
    }
    if config.update or not getattr(model, "automatic_optimization", True):
        return StepFacts(**facts)
    backward = Backward(model.to(device), workload.step(model, device), settings, None)

    def batch(size: int) -> Any:
        (first,) = workload.batches(settings.replace(batch_size=size), 1)
        return tree.to_device(tree.mapped(torch.Tensor.clone, first), device)

    # A step that needs its trainer runs only in there.
    with suppress(Exception) if config.supports.trainer else nullcontext():
        backward(batch(settings.batch_size))
        if all(p.grad is None for p in model.parameters()):
            raise ConfigError(
                "step: gives the model no gradient. Use the model that the step is passed."
            )
        scout = Scout({"model": model, "step": backward.step}, settings.on_cuda)
        example = batch(settings.batch_size)
        model.zero_grad()
        scout.run(lambda: backward(example))
        facts |= {"operations": scout.operations, "no_recording": scout.problem}
        facts["waits"] = tuple(dict.fromkeys(scout.waits))
        try:
            backward(batch(1))
        except (RuntimeError, ValueError, IndexError, AssertionError):
            facts["accepts_one"] = False
    return StepFacts(**facts)
