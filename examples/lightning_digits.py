"""Train with Lightning's Trainer from a tuned file.

autotune search configs/lightning_digits.yaml -o tuned.yaml
python examples/lightning_digits.py tuned.yaml
"""

import sys
from typing import Any

import digits
import lightning as L
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader

import autotune


class Classifier(L.LightningModule):
    def __init__(self, lr: float = 1e-3) -> None:
        super().__init__()
        self.network, self.lr = digits.make_model(), lr

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        pixels, labels = batch
        return F.cross_entropy(self.network(pixels), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.lr)


class Digits(L.LightningDataModule):
    def __init__(self, batch_size: int = 32, **loader_options: Any) -> None:
        super().__init__()
        self.batch_size, self.loader_options = batch_size, loader_options

    def train_dataloader(self) -> DataLoader:
        dataset = digits.make_dataset()
        return DataLoader(dataset, self.batch_size, shuffle=True, **self.loader_options)


def main(tuned: str = "tuned.yaml") -> None:
    L.seed_everything(0)
    settings = autotune.load(tuned)
    model = Classifier(lr=settings.lr)
    trainer = L.Trainer(
        **autotune.lightning_kwargs(settings),
        max_epochs=20,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model, datamodule=Digits(**autotune.loader_kwargs(settings)))
    print(f"Held-out accuracy: {digits.accuracy(model.network):.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
