"""Train on several processes. `make_loader` shards the data, and `make_step` averages gradients.

torchrun --nproc-per-node 2 -m autotune search configs/deep_regression.yaml -o tuned.yaml
torchrun --nproc-per-node 2 examples/ddp.py tuned.yaml
"""

import sys

import torch
from deep_regression import make_dataset, make_model, step
from torch import distributed as dist

import autotune


def main(tuned: str = "tuned.yaml") -> None:
    settings = autotune.apply(autotune.load(tuned))
    dist.init_process_group("nccl" if settings.on_cuda else "gloo")
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=settings.lr)
    loader = autotune.make_loader(make_dataset(), settings, shuffle=True)
    train_step = autotune.make_step(model, optimizer, settings, step=step)
    for epoch in range(1, 11):
        losses = [train_step(batch) for batch in loader]
        train_step.flush()
        if dist.get_rank() == 0:
            print(f"Epoch {epoch}: loss {torch.stack(losses).mean():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
