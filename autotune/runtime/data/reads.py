"""Reads samples as a DataLoader does, and notices when that is not a plain look-up."""

import time
from collections.abc import Iterable
from typing import Any

from autotune.errors import Cause, Reason
from autotune.runtime import tree
from autotune.runtime.data import generators
from autotune.runtime.data.fingerprint import Fingerprint

STATEFUL = Reason("reading it changes its own state", Cause.STATEFUL_DATASET)
NEEDS_GRADIENT = Reason(
    "its samples need a gradient, which a copy would not pass on", Cause.NEEDS_GRADIENT
)
_READING_PER_LOOK = 20  # so that fingerprints take a twentieth of the time


def read(dataset: Any, rows: Iterable[Any]) -> list[Any]:
    several = getattr(dataset, "__getitems__", None)
    return several(list(rows)) if several else [dataset[row] for row in rows]


def need_gradient(samples: Any) -> bool:
    return any(tensor.requires_grad for tensor in tree.tensors(samples))


class ReadMonitor:
    """Follows one process as it reads a dataset."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._digest: bytes | None = None
        self._latest: Fingerprint | None = None
        self._due = 0.0
        self.begin()

    @property
    def fingerprint(self) -> Fingerprint:
        self._latest = self._latest or Fingerprint(self._dataset)
        return self._latest

    def begin(self) -> None:
        self._generators = generators.global_states()

    def problem(self, thorough: bool = False) -> str:
        """What reading did since `begin`. The first read may open files or fill in attributes."""
        problem, began = generators.moved(self._generators), time.monotonic()
        was_set = self._latest is not None and self._latest.changed_its_objects()
        if not problem and (thorough or was_set or began >= self._due):
            self._latest = Fingerprint(self._dataset)
            before, self._digest = self._digest, self._latest.digest
            if before not in (None, self._digest):
                problem = STATEFUL
            if before is not None:
                self._due = began + _READING_PER_LOOK * (time.monotonic() - began)
        self.begin()
        return problem
