"""Cross-validation: many models in one run, and no DataLoader. Usage: folds.py [EPOCHS]"""

import sys

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


def train_epoch(
    x: Tensor, y: Tensor, network: nn.Module, loss_fn: nn.Module, opt: Optimizer
) -> None:
    for rows in torch.randperm(len(x)).split(256):
        loss = loss_fn(network(x[rows]), y[rows])
        opt.zero_grad()
        loss.backward()
        opt.step()


def main(epochs: int) -> None:
    torch.manual_seed(0)
    x = torch.randn(6000, 8)
    y = (x[:, :4] * x[:, 4:]).sin().sum(1, keepdim=True)
    for width in (20, 40):
        for fold in range(3):
            held = torch.arange(len(x)) % 3 == fold
            network = nn.Sequential(
                nn.Linear(8, width),
                nn.Tanh(),
                nn.Linear(width, width),
                nn.Tanh(),
                nn.Linear(width, 1),
            )
            opt = torch.optim.Adam(network.parameters(), 3e-3)
            for _ in range(epochs):
                train_epoch(x[~held], y[~held], network, nn.MSELoss(), opt)
            with torch.no_grad():
                error = (network(x[held]) - y[held]).square().mean()
            print(f"width {width}, fold {fold}: {error:.6f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 300)
