"""A hand-written loop with two optimizers: a GAN that learns points on a ring of radius 1.

autotune search configs/gan.yaml -o tuned.yaml
python examples/gan.py tuned.yaml
"""

import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import autotune

EPOCHS, NOISE, LR = 10, 8, 1e-3


def _network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


def make_model() -> nn.ModuleDict:
    return nn.ModuleDict({"generator": _network(NOISE, 2), "critic": _network(2, 1)})


def make_dataset(rows: int = 16_384) -> TensorDataset:
    rng = torch.Generator().manual_seed(0)
    ring = F.normalize(torch.randn(rows, 2, generator=rng))
    return TensorDataset(ring + 0.02 * torch.randn(rows, 2, generator=rng))


def make_update(model: nn.ModuleDict) -> Callable[[list[Tensor]], Tensor]:
    generator, critic = model["generator"], model["critic"]
    for_generator, for_critic = (
        torch.optim.Adam(part.parameters(), LR, betas=(0.5, 0.999)) for part in (generator, critic)
    )

    def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    def update(batch: list[Tensor]) -> Tensor:
        (real,) = batch
        fake = generator(torch.randn(len(real), NOISE, device=real.device))
        descend(for_critic, (F.softplus(-critic(real)) + F.softplus(critic(fake.detach()))).mean())
        return descend(for_generator, F.softplus(-critic(fake)).mean())

    return update


def main(tuned: str = "tuned.yaml") -> None:
    torch.manual_seed(0)
    settings = autotune.apply(autotune.load(tuned))
    model = make_model().to(settings.device)
    update = make_update(model)
    loader = autotune.make_loader(make_dataset(), settings, shuffle=True)
    for _ in range(EPOCHS):
        for batch in loader:
            with autotune.autocast(settings):
                update(batch)
    radii = model["generator"](torch.randn(1_000, NOISE, device=settings.device)).norm(dim=1)
    print(f"Radius of the generated points: {radii.mean():.2f} ± {radii.std():.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
