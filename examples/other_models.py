"""Two small jobs of other sorts: a recommender made of embeddings, and a recurrent classifier."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

USERS, ITEMS = 1_000, 500
SYMBOLS, CLASSES = 32, 4


class Recommender(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(USERS, width), nn.Embedding(ITEMS, width)
        self.item_bias = nn.Embedding(ITEMS, 1)
        for table in self.parameters():
            nn.init.normal_(table, std=0.1)

    def forward(self, pairs: torch.Tensor) -> torch.Tensor:
        users, items = pairs.unbind(1)
        return (self.users(users) * self.items(items)).sum(1) + self.item_bias(items)[:, 0]


def make_ratings(rows: int = 100_000) -> TensorDataset:
    rng = torch.Generator().manual_seed(0)
    tastes, traits = torch.randn(USERS, 4, generator=rng), torch.randn(ITEMS, 4, generator=rng)
    users, items = (torch.randint(count, (rows,), generator=rng) for count in (USERS, ITEMS))
    ratings = (tastes[users] * traits[items]).sum(1) / 2 + 0.3 * torch.randn(rows, generator=rng)
    return TensorDataset(torch.stack([users, items], 1), ratings)


def rating_step(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    pairs, ratings = batch
    return F.mse_loss(model(pairs), ratings)


class SequenceClassifier(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.symbols = nn.Embedding(SYMBOLS, width)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, CLASSES)

    def forward(self, sequences: torch.Tensor) -> torch.Tensor:
        _, last = self.gru(self.symbols(sequences))
        return self.head(last[0])


def make_sequences(rows: int = 16_000, length: int = 12) -> TensorDataset:
    """Each class draws its symbols with odds of its own."""
    rng = torch.Generator().manual_seed(0)
    odds = (0.5 * torch.randn(CLASSES, SYMBOLS, generator=rng)).exp()
    labels = torch.randint(CLASSES, (rows,), generator=rng)
    return TensorDataset(torch.multinomial(odds[labels], length, True, generator=rng), labels)


def sequence_step(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    sequences, labels = batch
    return F.cross_entropy(model(sequences), labels)
