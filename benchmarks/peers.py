"""Ask other tuners for their pick, as switches that the yardstick then times."""

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from yardstick import Job


def _words(**switches: object) -> str:
    pairs = ((key, int(value) if value is True else value) for key, value in switches.items())
    return " ".join(f"{key}={value}" for key, value in pairs if value)


def loadtune(job: Job, steps: int) -> str:
    import loadtune

    def train_step(
        model: nn.Module, optimizer: torch.optim.Optimizer, batch: list[Tensor], on: torch.device
    ) -> Tensor:
        optimizer.zero_grad()
        loss = job.step(model, [tensor.to(on) for tensor in batch])
        loss.backward()
        optimizer.step()
        return loss

    workload = loadtune.Workload(
        name="job",
        make_dataset=job.make_dataset,
        make_model=job.make_model,
        train_step=train_step,
        make_optimizer=lambda model: job.make_optimizer(model.parameters(), job.lr),
        default_batch_size=job.batch_size,
    )
    result = loadtune.tune(workload, steps=steps, warmup=max(steps // 10, 2), verbose=False)
    if result.speedup <= 1:  # `best` is its best trial even when the baseline was faster
        return ""
    knobs, cuda = result.best.knobs, torch.cuda.is_available()
    once = " persistent=0" if knobs.num_workers and not knobs.persistent_workers else ""
    words = _words(
        workers=knobs.num_workers,
        prefetch=knobs.prefetch_factor,
        pin=knobs.pin_memory,
        threads=knobs.num_threads,
        compile=knobs.compile and "default",
        bf16=knobs.amp and not cuda,
        fp16=knobs.amp and cuda,
    )
    return words + once


def pytorch_autotune(job: Job) -> str:
    """It tunes the step alone, and wants `(input, target)` batches and a loss function."""
    import pytorch_autotune

    model, inputs = job.make_model(), []
    batch = next(iter(DataLoader(job.make_dataset(), job.batch_size)))
    with model.register_forward_pre_hook(lambda _, args: inputs.extend(args)):
        job.step(model, batch)
    rest = [tensor.cuda() for tensor in batch[:-1]]
    pick = pytorch_autotune.autotune(
        model,
        (inputs[0], batch[-1]),
        loss_fn=lambda output, target: job.step(lambda _: output, [*rest, target]),
        optimizer=job.config["optimizer"]["factory"].rsplit(":")[-1],
        lr=job.lr,
        budget="fast",
        cache=False,
        verbose=False,
    ).config
    return _words(
        tf32=pick.precision != "fp32_default",
        cudnn_benchmark=pick.precision != "fp32_default",
        bf16=pick.precision == "amp_bf16",
        fp16=pick.precision == "amp_fp16",
        compile=pick.compile != "off" and pick.compile,
        channels_last=pick.channels_last,
        fused=pick.fused_opt,
    )
