"""A decoder-only language model: bound by matrix products, so precision and fusion matter."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

VOCABULARY, CONTEXT = 8_192, 512


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = width // 64
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.attend(x).unflatten(2, (3, self.heads, 64)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.feed(x)


class LanguageModel(nn.Module):
    def __init__(self, width: int, depth: int, vocabulary: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, width))
        blocks = [Block(width) for _ in range(depth)]
        self.body = nn.Sequential(*blocks, nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.body(self.tokens(tokens) + self.positions[: tokens.shape[1]])


def make_model(width: int = 512, depth: int = 6, vocabulary: int = VOCABULARY) -> nn.Module:
    return LanguageModel(width, depth, vocabulary)


def make_dataset(
    documents: int = 16_384, length: int = CONTEXT, vocabulary: int = VOCABULARY
) -> TensorDataset:
    """Text from a Markov chain in which every token has four successors."""
    rng = torch.Generator().manual_seed(0)
    successors = torch.randint(vocabulary, (vocabulary, 4), generator=rng)
    text = [torch.randint(vocabulary, (documents,), generator=rng)]
    for _ in range(length):
        text.append(successors[text[-1], torch.randint(4, (documents,), generator=rng)])
    return TensorDataset(torch.stack(text, 1))


def step(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    (text,) = batch
    return F.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
