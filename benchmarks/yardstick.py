"""Train a config's job in plain PyTorch with hand-picked switches, and print samples per second.

    python benchmarks/yardstick.py configs/tabular_mlp.yaml resident=1 fused=1 threads=1

It shares no code with the product, so it is an independent check on the product's figures.
After a warm-up it times the loader and the step together: over whole epochs where they are short,
and otherwise over whole rounds of the workers, which deliver in bursts.
Each epoch's short last batch is dropped, so that compiled code and graphs see one shape.
"""

import importlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from ruamel.yaml import YAML
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

Batch = Any  # a sequence of tensors
Step = Callable[[Batch], Any]


class Job:
    """A config file's model, dataset, step and optimizer, with their `args` bound."""

    def __init__(self, path: str | Path) -> None:
        self.config = config = YAML(typ="safe").load(Path(path))
        config.setdefault("optimizer", "torch.optim:Adam")
        for key in ("model", "dataset", "step", "optimizer"):
            reference = config[key] if isinstance(config[key], dict) else {"factory": config[key]}
            where, name = reference["factory"].rsplit(":", 1)
            if where.endswith(".py"):  # absolute, so that a copy of the config works anywhere
                where = (Path(path).parent / where).resolve()
            config[key] = {"factory": f"{where}:{name}", "args": reference.get("args", {})}
        self.batch_size, self.lr = config["baseline"]["batch_size"], config["baseline"]["lr"]
        self.make_model, self.make_dataset = self._bind("model"), self._bind("dataset")
        self.step, self.make_optimizer = self._bind("step"), self._bind("optimizer")

    def _bind(self, key: str) -> Callable[..., Any]:
        where, name = self.config[key]["factory"].rsplit(":", 1)
        if where.endswith(".py"):
            sys.path.insert(0, str(Path(where).parent))
            where = Path(where).stem
        function, args = getattr(importlib.import_module(where), name), self.config[key]["args"]
        return partial(function, **args) if args else function


@dataclass(frozen=True)
class Switches:
    device: str = "cpu"
    batch: int = 0  # 0: the job's own
    workers: int = 0
    persistent: int = 1
    prefetch: int = 0  # 0: PyTorch's default
    pin: int = 0
    threads: int = 0  # 0: PyTorch's default
    resident: int = 0  # whole dataset as tensors on the device; wrong for random datasets
    bf16: int = 0
    fp16: int = 0
    tf32: int = 0
    cudnn_benchmark: int = 0
    channels_last: int = 0
    fused: int = 0
    graph: int = 0  # forward, backward and optimizer in one CUDA Graph
    compile: str = ""  # a torch.compile mode


class Run:
    """An endless training loop that is timed a window at a time."""

    def __init__(
        self, epoch: Callable[[], Iterable[Batch]], step: Step, rows: int, workers: int, device: str
    ) -> None:
        self.step, self.rows, self.round, self.device = step, rows, max(workers, 1), device
        self.stream = self._endless(epoch)
        self.epochs, self.rate = 0, 0.0

    def _endless(self, epoch: Callable[[], Iterable[Batch]]) -> Iterator[Batch]:
        while True:
            self.epochs += 1
            yield from epoch()

    def warm_up(self, epochs: int = 0) -> "Run":
        """`epochs` whole ones, and then enough steps to finish compiling and capturing."""
        while self.epochs <= epochs:
            self.step(next(self.stream))
        for _ in range(1 if self.device == "cpu" else 12):
            self.step(next(self.stream))
        self.measure(0.2)
        return self

    def measure(self, seconds: float) -> float:
        """Samples per second, over about this long."""
        stream, step, clock = self.stream, self.step, time.perf_counter
        epochs = round(seconds * self.rate / self.rows)
        samples = steps = 0
        self._wait()
        start = clock()
        while True:
            batch = next(stream)
            step(batch)
            samples, steps = samples + batch[0].shape[0], steps + 1
            if epochs:
                if samples >= epochs * self.rows:
                    break
            elif steps % self.round == 0 and clock() - start >= seconds:
                break
        self._wait()
        self.rate = samples / (clock() - start)
        return self.rate

    def _wait(self) -> None:
        if self.device != "cpu":
            torch.accelerator.synchronize()

    def only(self, part: str) -> "Run":
        """The `loader` with no step, or the `step` on a few batches that are already there."""
        if part == "loader":
            self.step = lambda batch: None
        elif part == "step":
            kept, deadline = [], time.perf_counter() + 1
            while len(kept) < 8 or (len(kept) < 256 and time.perf_counter() < deadline):
                kept.append([tensor.clone() for tensor in next(self.stream)])
            self.stream, self.round, self.epochs = cycle(kept), 1, sys.maxsize
        return self


def make_epoch(dataset: Any, size: int, s: Switches) -> Callable[[], Iterable[Batch]]:
    if s.resident:
        if isinstance(dataset, TensorDataset):
            columns = dataset.tensors
        else:
            columns = next(iter(DataLoader(dataset, len(dataset))))
        columns = [column.to(s.device) for column in columns]

        def slices() -> Iterable[Batch]:
            order = torch.randperm(len(dataset), device=s.device)[: len(dataset) // size * size]
            return zip(*(column[order].split(size) for column in columns))

        return slices
    loader = DataLoader(
        dataset,
        size,
        shuffle=True,
        drop_last=True,
        num_workers=s.workers,
        pin_memory=bool(s.pin) and s.device != "cpu",
        persistent_workers=bool(s.workers and s.persistent),
        prefetch_factor=s.prefetch if s.workers and s.prefetch else None,
    )
    if s.device == "cpu":
        return lambda: loader
    return lambda: ([t.to(s.device, non_blocking=bool(s.pin)) for t in batch] for batch in loader)


def make_step(job: Job, model: nn.Module, s: Switches) -> Step:
    options = {"fused": True} if s.fused else {}
    if s.graph and "Adam" in job.config["optimizer"]["factory"]:
        options["capturable"] = True
    optimizer = job.make_optimizer(model.parameters(), job.lr, **options)
    forward = torch.compile(job.step, mode=s.compile) if s.compile else job.step
    dtype = torch.bfloat16 if s.bf16 else torch.float16 if s.fp16 else None
    scaler = torch.amp.GradScaler(s.device) if s.fp16 else None

    def eager(batch: Batch) -> Tensor:
        optimizer.zero_grad()
        if dtype:
            with torch.autocast(s.device, dtype):
                loss = forward(model, batch)
        else:
            loss = forward(model, batch)
        if scaler:
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        else:
            loss.backward()
            optimizer.step()
        return loss.detach()

    return graphed(eager) if s.graph else eager


def graphed(eager: Step) -> Step:
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    calls, inputs, loss = 0, None, None

    def step(batch: Batch) -> Tensor:
        nonlocal calls, inputs, loss
        calls += 1
        if calls <= 3:
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                early = eager(batch)
            torch.cuda.synchronize()
            return early
        if inputs is None:
            inputs = [part.clone() for part in batch]
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                loss = eager(inputs)
        for static, part in zip(inputs, batch):
            static.copy_(part)
        graph.replay()
        return loss

    return step


def start(job: Job, s: Switches, part: str = "both", build: Callable[..., Step] = make_step) -> Run:
    """The job with these switches, warmed up."""
    if s.threads:
        torch.set_num_threads(s.threads)
    torch.backends.cudnn.benchmark = bool(s.cudnn_benchmark)
    torch.backends.cuda.matmul.allow_tf32 = bool(s.tf32)
    torch.manual_seed(0)
    dataset, size = job.make_dataset(), s.batch or job.batch_size
    model = job.make_model().to(s.device)
    if s.channels_last:
        volumes = any(p.dim() == 5 for p in model.parameters())
        model.to(memory_format=torch.channels_last_3d if volumes else torch.channels_last)
    epoch, rows = make_epoch(dataset, size, s), len(dataset) // size * size
    return Run(epoch, build(job, model, s), rows, s.workers, s.device).only(part).warm_up()


def parse(words: str) -> Switches:
    """From text such as `fused=1 compile=default`. A later word overrides an earlier one."""
    pairs = (word.split("=", 1) for word in words.split())
    return Switches(**{key: int(text) if text.isdecimal() else text for key, text in pairs})


if __name__ == "__main__":
    if len(sys.argv) < 2 or not os.path.isfile(sys.argv[1]):
        sys.exit(__doc__)
    began = time.perf_counter()
    run = start(Job(sys.argv[1]), parse(" ".join(sys.argv[2:])))
    setup_s = round(time.perf_counter() - began, 1)
    print(json.dumps({"samples_per_s": round(run.measure(2), 1), "setup_s": setup_s}))
