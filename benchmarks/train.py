"""A user's script: load a tuned file, train a config's job with it, and print samples per second.

    python benchmarks/train.py configs/tabular_mlp.yaml tuned.yaml [--same-batch]

It times `make_loader` and `make_step` with the yardstick's timer, in steady state: once the cache
has filled and compilation is over, and over whole epochs where they are short.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from yardstick import Job, Run

import autotune


def start(job: Job, settings: autotune.Settings, part: str = "both") -> Run:
    """The job with these settings, warmed up."""
    torch.manual_seed(0)
    settings = autotune.apply(settings)
    dataset, model = job.make_dataset(), job.make_model()
    optimizer = job.make_optimizer(model.parameters(), settings.lr)
    loader = autotune.make_loader(dataset, settings, shuffle=True)
    train_step = autotune.make_step(model, optimizer, settings, step=job.step)
    if settings.cache != "none":
        for _ in loader:
            pass
    workers = 0 if loader.cache else settings.num_workers
    run = Run(lambda: loader, train_step, len(dataset), workers, settings.device).only(part)
    if settings.compile != "none" or settings.cuda_graph:
        for _ in range(8):  # a recording is made after a few eager steps
            run.step(next(run.stream))
    return run.warm_up()


def from_file(job: Job, tuned: Path, same_batch: bool, part: str = "both") -> Run:
    return start(job, autotune.load(tuned, same_batch=same_batch), part)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("tuned", type=Path)
    parser.add_argument("--same-batch", action="store_true")
    parser.add_argument("--seconds", type=float, default=2.0)
    options = parser.parse_args()
    began = time.perf_counter()
    run = from_file(Job(options.config), options.tuned, options.same_batch)
    setup_s = round(time.perf_counter() - began, 1)
    print(json.dumps({"samples_per_s": round(run.measure(options.seconds), 1), "setup_s": setup_s}))
