"""Tells whether some code drew a random number."""

import pickle
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from autotune.errors import Cause, Reason

OWN = Reason("reading it draws random numbers from a generator of its own", Cause.STATEFUL_DATASET)
KINDS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
GLOBAL = {
    "random": random.random.__self__,  # type: ignore[attr-defined]
    "numpy.random": np.random.rand.__self__,  # type: ignore[attr-defined]
    "torch": torch.default_generator,
}


def state(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.SystemRandom):
        return b""
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        _, words, *rest = generator.get_state()
        return np.asarray(words).tobytes() + repr(rest).encode()
    return str(hash(generator.getstate())).encode()


def is_global(generator: Any) -> bool:
    return any(generator is known for known in GLOBAL.values())


def global_states() -> dict[str, bytes]:
    return {name: state(generator) for name, generator in GLOBAL.items()}


def moved(before: dict[str, bytes]) -> str:
    """Why the dataset is random, if a global generator has moved since `before`."""
    names = [name for name, now in global_states().items() if now != before[name]]
    if not names:
        return ""
    return Reason(f"reading it draws random numbers from `{names[0]}`", Cause.RANDOM_DATASET)


@contextmanager
def counting_fresh() -> Iterator[list[None]]:
    """An unseeded `default_rng()` or `Random()` moves no generator. Here it adds to the list."""
    entropy, reseed = vars(random)["_urandom"], random.Random.seed
    thread = threading.get_ident()  # others make generators as they pass batches between processes
    made: list[None] = []

    def urandom(size: int) -> Any:
        if threading.get_ident() == thread:
            made.append(None)
        return entropy(size)

    def seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        if a is None and threading.get_ident() == thread:
            made.append(None)
        reseed(self, a, version)

    with patch.object(random, "_urandom", urandom), patch.object(random.Random, "seed", seed):
        yield made
