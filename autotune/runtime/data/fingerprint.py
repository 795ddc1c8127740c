"""Notices when a dataset changes, and when reading it is not a plain look-up."""

import contextlib
import hashlib
import io
import mmap
import pickle
import random
import socket
import time
import types
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from autotune.errors import Cause, Reason
from autotune.runtime import private

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
STATEFUL = Reason("reading it changes its own state", Cause.STATEFUL_DATASET)
_CHECKED_ELEMENTS = 4096
_HANDLES = (io.FileIO, io.BufferedReader, io.BufferedRandom, io.TextIOWrapper, socket.socket)
_HANDLE_NAMES = ("Connection", "Cursor", "Environment", "FileID", "DatasetID", "OSFile")


def generator_state(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.SystemRandom):
        return b""
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState) or generator is np.random:
        _, words, *rest = generator.get_state()
        return np.asarray(words).tobytes() + repr(rest).encode()
    return str(hash(generator.getstate())).encode()


def global_generators() -> dict[str, bytes]:
    generators = {"random": random, "numpy.random": np.random, "torch": torch.default_generator}
    return {name: generator_state(generator) for name, generator in generators.items()}


def moved_generator(before: dict[str, bytes]) -> str:
    """Why the dataset is random, if a global generator has moved since `before`."""
    moved = [name for name, state in global_generators().items() if state != before[name]]
    return f"reading it draws random numbers from `{moved[0]}`" if moved else ""


def _node(*_: Any) -> None:
    """Stands for any object in a fingerprint, which is never unpickled."""


class Fingerprint(pickle.Pickler):
    """A digest of all that an object holds, and the generators and open handles among it."""

    def __init__(self, root: Any, generators: bool = True) -> None:
        digest = hashlib.blake2b(digest_size=16)
        super().__init__(types.SimpleNamespace(write=digest.update), protocol=4)
        self.generators: list[Any] = []
        self.handles: list[str] = []
        self.code: list[Any] = []  # classes and functions
        self._with_generators = generators
        self.dump(root)
        self.clear_memo()
        self.digest = digest.hexdigest()

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, PurePath):  # a dataset may hold millions
            return _node, (str(item),)
        # As the state, not an argument, so that a cycle through this object ends.
        return NotImplemented if item is _node else (_node, (), [self._contents(item)])

    def _contents(self, item: Any) -> Any:
        if isinstance(item, GENERATORS):
            self.generators.append(item)
            return generator_state(item) if self._with_generators else None
        if isinstance(item, torch.Tensor):
            # An edit through `.numpy()` or `.data` leaves the version as it is.
            values = None
            with contextlib.suppress(TypeError, RuntimeError):
                values = _strided(item.detach().numpy())
            return id(item), private.version(item), values
        if isinstance(item, np.ndarray):
            return item.shape, _strided(item)
        kind = type(item)
        if isinstance(item, type | types.FunctionType | types.ModuleType | mmap.mmap):
            if isinstance(item, type | types.FunctionType):
                self.code.append(item)
            return id(item)
        if kind.__module__.startswith("pyarrow") and kind.__name__ not in _HANDLE_NAMES:
            return id(item)  # immutable, and costly to pickle
        try:
            parts = item.__reduce_ex__(4)
        except Exception:
            handle = isinstance(item, _HANDLES) or kind.__name__ in _HANDLE_NAMES
            if handle and _is_read(item):
                self.handles.append(f"{kind.__module__.lstrip('_')}.{kind.__name__}")
            return id(item), getattr(item, "__dict__", None)
        if isinstance(parts, str):
            return parts
        # A dataset's `__getstate__` may leave out just what matters here.
        held = getattr(item, "__dict__", None) if isinstance(item, Dataset) else None
        return parts[1:3], [list(part or ()) for part in parts[3:5]], held


def _is_read(handle: Any) -> bool:
    return not isinstance(handle, io.IOBase) or (not handle.closed and handle.readable())


def _strided(array: np.ndarray) -> Any:
    picked = array.flat[:: (array.size // _CHECKED_ELEMENTS) | 1]
    return picked.tolist() if array.dtype.hasobject else picked.tobytes()


class ReadMonitor:
    """Follows one process as it reads a dataset, at a small share of its time."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._digest: str | None = None
        self._due = 0.0
        self.begin()

    def begin(self) -> None:
        self._generators = global_generators()

    def problem(self, thorough: bool = False) -> str:
        """What reading did since `begin`. The first read may open files or fill in attributes."""
        problem, began = moved_generator(self._generators), time.monotonic()
        if not problem and (thorough or began >= self._due):
            before, self._digest = self._digest, Fingerprint(self._dataset).digest
            if before not in (None, self._digest):
                problem = STATEFUL
            if before is not None:
                self._due = began + 20 * (time.monotonic() - began)
        self.begin()
        return problem


def read(dataset: Any, rows: Iterable[Any]) -> list[Any]:
    """Samples, fetched as a DataLoader would."""
    several = getattr(dataset, "__getitems__", None)
    return several(list(rows)) if several else [dataset[row] for row in rows]
