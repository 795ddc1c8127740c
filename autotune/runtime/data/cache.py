"""A cache that fills while the first epoch runs, and checks that it is right to exist."""

import pickle
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate, get_worker_info

from autotune.machine import resources
from autotune.runtime.data import generators, reads, stores
from autotune.runtime.data.order import Order

_RECHECKED_ROWS = 2
Move = Callable[[Any], Any]


class Unfit(Exception):
    """Why this dataset must not be cached. `read` has the counted batch that showed it, if any."""

    def __init__(self, problem: str, *read: tuple[int, Any]) -> None:
        super().__init__(problem)
        self.read = read


class Encoder:
    """The collate function of the workers that fill a cache. It reports on their reading too."""

    def __init__(self, encode: Callable[..., Any], init: Callable[[int], None] | None) -> None:
        self._encode, self._init = encode, init

    def start(self, worker: int) -> None:
        if self._init:
            self._init(worker)
        info: Any = get_worker_info()
        self._monitor = reads.ReadMonitor(info.dataset)

    def __call__(self, samples: list[Any]) -> tuple[Any, str]:
        return _encoded(self._encode, samples, self._monitor)


def _encoded(encode: Callable[..., Any], samples: Any, seen: reads.ReadMonitor) -> Any:
    if not isinstance(samples, list):
        return None, "its `__getitems__` returns whole batches, not a list of samples"
    if reads.need_gradient(samples[:1]):
        return None, reads.NEEDS_GRADIENT
    try:
        return encode(samples), seen.problem()
    except (pickle.PicklingError, TypeError, AttributeError, ValueError) as error:
        return None, f"its samples cannot be copied ({error})"


class Cache:
    """Methods raise `Unfit` before they serve anything that a DataLoader would not have."""

    def __init__(self, dataset: Any, collate: Any, device: torch.device | None) -> None:
        self.dataset, self._device = dataset, device
        self._picker = random.Random(0)
        self.clear(collate)

    def clear(self, collate: Any, packed: bool = False) -> None:
        rows = self.rows = len(self.dataset)
        self._collate = collate
        self._filled = np.zeros(rows, bool)
        self._sized = False
        self.borrowed = self.has_just_read = False
        self.miss_share = 1.0  # in the last epoch
        self.store: stores.Columns | stores.Packed
        if packed or self._collate is not default_collate:
            self.store = stores.Packed(rows, self._collate)
        else:
            self.store = stores.Columns(rows, self._device)

    @property
    def complete(self) -> bool:
        if isinstance(self.store, stores.Columns) and not self._sized:
            self.borrowed = stores.in_tensors(self.dataset) and len(self._filled) > 0
            if self.borrowed:
                self._allocating(self.store.adopt, *stores.tensors_of(self.dataset))
                self._filled[:] = self._sized = True
        return bool(self._filled.all())

    @property
    def device_bytes(self) -> int:
        return self.store.nbytes if self._device and isinstance(self.store, stores.Columns) else 0

    def has(self, order: Tensor) -> bool:
        return bool(self._filled.all() or self._filled[order.numpy()].all())

    def recheck(self, after_read: Callable[[], None]) -> bool:
        """Read a few cached rows again, for what no fingerprint shows. Are they the same?"""
        if len(self._filled) != len(self.dataset):
            self.clear(self._collate)
        if self.borrowed or not self._sized:
            return True
        full = self._filled.all()
        known: Any = range(len(self._filled)) if full else np.flatnonzero(self._filled)
        rows = [int(row) for row in self._picker.choices(known, k=min(_RECHECKED_ROWS, len(known)))]
        before = generators.global_states()
        try:
            same = all(self.store.holds([row], reads.read(self.dataset, [row])) for row in rows)
        except Exception as error:  # it may need what only a worker sets up
            raise Unfit(f"reading a row again in this process raised {error!r:.100}") from None
        after_read()
        if problem := generators.moved(before):
            raise Unfit(problem)
        return same

    def fill(
        self,
        order: Order,
        workers: Callable[[Iterable[list[int]], Callable[..., Any]], Iterable[Any]] | None,
    ) -> Iterator[Any]:
        """Serve an epoch, reading only the missing rows."""
        asked: deque[list[int]] = deque()
        served = missed = 0
        store, waiting = self.store, order.taken

        def wanted() -> Iterator[list[int]]:
            for rows in order:
                missing = [row for row in dict.fromkeys(self._ints(rows)) if not self._filled[row]]
                asked.append(missing or ([int(rows[0])] if workers else []))
                yield asked[-1]

        for encoded, problem in (workers or self._read_here)(wanted(), store.encode):
            rows = asked.popleft()
            if problem and encoded is not None and len(rows) == len(waiting[0]):
                # Reading these rows again would visit them twice, or skip their random draws.
                raise Unfit(problem, (len(rows), store.decode(encoded)))
            if problem:
                raise Unfit(problem)
            if rows:
                self._put(rows, encoded)
            index = torch.tensor(self._ints(waiting[0]), device="cpu")
            served, missed = served + len(index), missed + len(rows)
            (batch,) = store.batches(index, len(index), _as_it_is)
            self.has_just_read = bool(rows)
            order.served()
            yield len(index), batch
        self.miss_share = missed / max(served, 1)

    def _read_here(self, wanted: Iterable[list[int]], encode: Any) -> Iterator[Any]:
        seen, dirty = reads.ReadMonitor(self.dataset), False
        for rows in wanted:
            if not rows:
                yield None, ""
                continue
            seen.begin()
            dirty = True
            yield _encoded(encode, reads.read(self.dataset, rows), seen)
        seen.begin()
        if dirty and (problem := seen.problem(thorough=True)):
            raise Unfit(problem)

    def _ints(self, rows: Iterable[Any]) -> list[int]:
        try:
            numbers = [row.__index__() for row in rows]
        except (AttributeError, TypeError):
            numbers = [-1]
        if not numbers or not 0 <= min(numbers) <= max(numbers) < len(self._filled):
            raise Unfit("its sampler yields keys that are not row numbers")
        return numbers

    def _put(self, rows: list[int], encoded: Any) -> None:
        if not self._sized and encoded is not None:
            self._check_room(self.store.size(encoded) / len(rows) * len(self._filled))
        self._allocating(self.store.put, rows, encoded)
        self._filled[rows] = self._sized = True

    def _check_room(self, needed: float) -> None:
        on_device = self._device is not None and isinstance(self.store, stores.Columns)
        free = resources.usable_memory()[1]
        if not on_device and needed > 0.9 * free:
            raise Unfit(f"it needs {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB are free")

    @staticmethod
    def _allocating(action: Callable[..., None], *arguments: Any) -> None:
        try:
            action(*arguments)
        except torch.OutOfMemoryError:
            raise Unfit("it does not fit on the device") from None

    def batches(self, order: Tensor, size: int, move: Move, keep: Any) -> Iterator[Any]:
        if not len(order):
            return iter(())
        if keep:  # only a whole batch shows which field is which
            return map(move, self.store.batches(order, size, _as_it_is))
        return self.store.batches(order, size, move)


def _as_it_is(value: Any) -> Any:
    return value
