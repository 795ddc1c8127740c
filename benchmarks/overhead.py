"""What `make_step` and `make_loader` cost, in time and in memory.

    python benchmarks/overhead.py [--rounds 9] [--seconds 1] [--only time|memory]

Time: `tabular_mlp` on one thread, against the same eager switches written by hand, and against a
bare traced step that calls Adam's kernel directly and has no guards. Both rivals slice tensors that
are in memory. A figure is the median ratio of times over interleaved rounds, with its range.

Memory: how far a fresh process's peak resident size grows over two epochs that fill and then read a
cache, over the bytes of the cached tensors. A tiny dataset goes first, to page the code in.
"""

import argparse
import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import contest
import torch
import train
import yardstick
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.data import Dataset, default_collate
from yardstick import Batch, Job, Step, Switches

import autotune


def bare_traced_step(job: Job, model: nn.Module, _: Switches) -> Step:
    """The least that a step can do. It ignores buffers, other shapes and changing rates."""
    names, weights = zip(*((name, p.detach()) for name, p in model.named_parameters()))
    means, squares = ([torch.zeros_like(weight) for weight in weights] for _ in range(2))
    steps = [torch.zeros(()) for _ in weights]
    adam = {"lr": job.lr, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0, "eps": 1e-8}
    adam |= {"amsgrad": False, "maximize": False}

    def gradients(*flat: Tensor) -> tuple[Tensor, ...]:
        leaves = [weight.detach().requires_grad_() for weight in flat[: len(weights)]]
        call = partial(torch.func.functional_call, model, dict(zip(names, leaves)))
        loss = job.step(call, flat[len(weights) :])
        return loss.detach(), *(grad.contiguous() for grad in torch.autograd.grad(loss, leaves))

    example = [*weights, *(column.clone() for column in job.make_dataset()[: job.batch_size])]
    run = torch._inductor.compile(make_fx(gradients)(*example), example)

    def step(batch: Batch) -> Tensor:
        loss, *grads = run(*weights, *batch)
        torch._foreach_add_(steps, 1)
        torch._fused_adam_(weights, grads, means, squares, [], steps, **adam)
        return loss

    return step


def time_table(rounds: int, seconds: float) -> str:
    job = Job(contest.CONFIGS / "tabular_mlp.yaml")
    by_hand = partial(yardstick.start, job, Switches(resident=1, fused=1, threads=1))
    settings = autotune.Settings(
        batch_size=job.batch_size, lr=job.lr, cache="memory", fused_optimizer=True, num_threads=1
    )
    builds = {
        "eager by hand": by_hand,
        "eager": partial(train.start, job, settings),
        "traced by hand": partial(by_hand, build=bare_traced_step),
        "traced": partial(train.start, job, settings.replace(compile="traced")),
    }
    with ExitStack() as stack:
        contenders = {k: stack.enter_context(contest.Contender(b)) for k, b in builds.items()}
        rates = contest.interleave(contenders, rounds, seconds)
    if len(rates) < len(builds):
        raise SystemExit(1)
    rows = [
        [way, contest.spread(contest.ratios(rates[f"{way} by hand"], rates[way])), target]
        for way, target in (("eager", "1.03x"), ("traced", "1.30x"))
    ]
    return contest.markdown(["Step", "Time over the same by hand", "Target"], rows)


class Generated(Dataset):
    """Makes each sample when asked, so that only the cache holds any."""

    def __init__(self, rows: int, floats: int, ragged: bool) -> None:
        self.rows, self.floats, self.ragged = rows, floats, ragged

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        length = self.floats // 2 + index * 7919 % self.floats if self.ragged else self.floats
        return torch.full((length,), float(index)), torch.tensor(index)


def pad(samples: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    values, labels = zip(*samples)
    return nn.utils.rnn.pad_sequence(values, batch_first=True), torch.stack(labels)


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def cache_peak(rows: int, floats: int, ragged: bool) -> tuple[int, int]:
    """The tensors' bytes, and the growth of the peak resident size."""
    collate: Callable[..., object] = pad if ragged else default_collate
    for count in (64, rows):
        dataset = Generated(count, floats, ragged)
        before = _status_bytes("VmRSS")
        loader = autotune.make_loader(
            dataset, autotune.Settings(cache="memory"), shuffle=True, collate_fn=collate
        )
        for _ in range(2):
            for _ in loader:
                pass
    grown = _status_bytes("VmHWM") - before
    assert loader.cache, loader.cache_problem
    return sum(tensor.nbytes for row in range(rows) for tensor in dataset[row]), grown


def memory_table() -> str:
    rows = []
    for layout, ragged in (("columns", False), ("ragged, packed", True)):
        for count, floats in ((10_000, 8_192), (100_000, 256)):
            held, grown = contest.isolated(partial(cache_peak, count, floats, ragged))
            sizes = [f"{count:,} of {floats // 256} KiB", f"{held / 2**20:.0f} MiB"]
            rows.append([layout, *sizes, f"{grown / held:.2f}x", "1.10x"])
    return contest.markdown(["Cache", "Samples", "Tensors", "Peak over tensors", "Target"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=1.0)
    parser.add_argument("--only", choices=["time", "memory"])
    options = parser.parse_args()
    if options.only != "memory":
        print(time_table(options.rounds, options.seconds), flush=True)
    if options.only != "time":
        print(memory_table())
