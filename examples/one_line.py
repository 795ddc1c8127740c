"""Tune from inside a script, with no config. The first run searches, and later ones load its file.

python examples/one_line.py
"""

import torch
from deep_regression import make_dataset, make_model, step
from torch.utils.data import DataLoader

import autotune


def main() -> None:
    model = make_model()
    loader = DataLoader(make_dataset(), batch_size=256, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

    settings = autotune.load_or_search(
        "tuned.yaml", model=model, loader=loader, optimizer=optimizer, step=step, budget=30
    )

    for group in optimizer.param_groups:
        group["lr"] *= settings.lr_scale  # follows the batch size
    batches = autotune.make_loader(loader.dataset, settings, shuffle=True)
    train_step = autotune.make_step(model, optimizer, settings, step=step)
    for _ in range(40):
        losses = [train_step(batch) for batch in batches]
        train_step.flush()
    print(f"Loss in the last epoch: {torch.stack(losses).mean():.3f}")


if __name__ == "__main__":
    main()
