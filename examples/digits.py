"""A complete training script: classify scikit-learn's handwritten digits with tuned settings.

autotune search configs/digits.yaml -o tuned.yaml
python examples/digits.py tuned.yaml
"""

import sys
import time

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import autotune

EPOCHS = 40


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)
    )


def make_dataset(held_out: bool = False) -> TensorDataset:
    """Every fifth image is held out."""
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    rows = (torch.arange(len(labels)) % 5 == 0) == held_out
    return TensorDataset(pixels[rows].float() / 16, labels[rows].long())


@torch.no_grad()
def accuracy(model: nn.Module) -> float:
    device = next(model.parameters()).device
    pixels, labels = (tensor.to(device) for tensor in make_dataset(held_out=True).tensors)
    return (model.eval()(pixels).argmax(1) == labels).float().mean().item()


def main(tuned: str = "tuned.yaml") -> None:
    torch.manual_seed(0)
    settings = autotune.load(tuned)
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=settings.lr)
    loader = autotune.make_loader(make_dataset(), settings, shuffle=True)
    train_step = autotune.make_step(model, optimizer, settings, loss=F.cross_entropy)
    began = time.perf_counter()
    for _ in range(EPOCHS):
        for batch in loader:
            train_step(batch)
        train_step.flush()
    seconds = time.perf_counter() - began
    print(f"Held-out accuracy: {accuracy(model):.1%}, after {EPOCHS} epochs in {seconds:.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
