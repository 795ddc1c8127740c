"""A cache of whole samples, which serves a row only once it is shown that reading it would too.

A row is *stored* when it has been read, and *kept* once a digest has shown that the process which
read it left the dataset as it was. No row is served from the store before the first thousand that
came round again were read anew and were the same. Those readings are the ones that the loop gets,
so a dataset that turns out to be random has been read exactly as a DataLoader would have.
"""

import math
import random
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from autotune import units
from autotune.machine import resources
from autotune.runtime.data import observed, stores, witness
from autotune.runtime.data.filling import HERE, LOOK, Report, Watched, as_it_is
from autotune.runtime.data.order import Order

_RECHECKED_AT_ONCE = 64
_MOST_MEMORY_SHARE = 0.9  # of what is free
Collate = Callable[[list[Any]], Any]
Move = Callable[[Any], Any]
Workers = Callable[[Iterable[list[int]], Watched], Iterable[Report]]


class Unfit(Exception):
    """The dataset must not be cached. `read` has the counted batch that showed it, if any."""

    def __init__(self, problem: str, *read: tuple[int, Any]) -> None:
        super().__init__(problem)
        self.read = read


class Cache:
    """Keeps a dataset's whole samples, on the host or on `device`.

    Methods raise `Unfit` before they serve anything that a DataLoader would not have.

    Attributes:
        borrowed: Whether the store holds the dataset's own tensors, and so needs no filling.
        has_just_read: Whether the dataset was read for the last batch of `fill`.
        miss_share: The share of rows that the last full epoch of `fill` had to read.
    """

    def __init__(self, dataset: Any, collate: Collate, device: torch.device | None) -> None:
        self.dataset = dataset
        self._device = device
        self._picker = random.Random(0)
        self.clear(collate)

    def clear(self, collate: Collate, packed: bool = False) -> None:
        """Start empty. `packed` keeps samples one by one, even under default collation."""
        rows = len(self.dataset)
        self.rows = rows
        self._collate = collate
        self._stored = np.zeros(rows, bool)
        self._kept = np.zeros(rows, bool)
        self._stored_count = 0
        self._read_again = 0
        self._pending: defaultdict[int, list[int]] = defaultdict(list)  # by the process that read
        self._files: observed.Stamps = {}
        self._may_lend = collate is not default_collate
        self._is_sized = False
        self.borrowed = False
        self.has_just_read = False
        self.miss_share = 1.0
        self.store: stores.Columns | stores.Packed
        if packed or self._collate is not default_collate:
            self.store = stores.Packed(rows, self._collate)
        else:
            self.store = stores.Columns(rows, self._device)
        self._here = Watched(self.dataset, self.store.encode)

    @property
    def is_proven(self) -> bool:
        """Whether enough rows have come out the same again that kept ones may be served."""
        needed = min(witness.READ_AGAIN_FIRST, self._stored_count)
        return self.borrowed or 0 < needed <= self._read_again

    @property
    def complete(self) -> bool:
        """Whether every row may be served. Asking adopts the tensors of a dataset of tensors."""
        if isinstance(self.store, stores.Columns) and not self._is_sized:
            self.borrowed = stores.in_tensors(self.dataset) and self.rows > 0
            if self.borrowed:
                self._allocating(self.store.adopt, *stores.tensors_of(self.dataset))
                self._kept[:] = True
                self._is_sized = True
        return self.is_proven and bool(self._kept.all())

    @property
    def device_bytes(self) -> int:
        return self.store.nbytes if self._device and isinstance(self.store, stores.Columns) else 0

    def has(self, order: Tensor) -> bool:
        """Return whether all of these rows may be served."""
        return self.is_proven and bool(self._kept.all() or self._kept[order.numpy()].all())

    def is_current(self) -> bool:
        """Return whether the dataset's length, and every file that was read, are as they were."""
        return self.rows == len(self.dataset) and observed.are_unchanged(self._files)

    def recheck(self) -> bool:
        """Read some kept rows again, for what no digest shows, and return whether any was read."""
        if self._pending[HERE]:  # the last epoch was left early
            self._take([], self._here.__getitems__(LOOK))
        if self.borrowed or not self.is_proven:
            return False
        kept = np.flatnonzero(self._kept)
        count = math.ceil(witness.READ_AGAIN_SHARE * len(kept))
        picked = kept[self._picker.sample(range(len(kept)), count)].tolist()
        for start in range(0, count, _RECHECKED_AT_ONCE):
            rows = picked[start : start + _RECHECKED_AT_ONCE]
            try:
                report = self._here.__getitems__(rows)
            except Exception as error:  # it may need what only a worker sets up
                raise Unfit(f"reading a row again in this process raised {error!r:.100}") from None
            if problem := report.problem or self._difference(rows, report.encoded):
                raise Unfit(problem)
        return bool(count)

    def fill(self, order: Order, workers: Workers | None, count: int) -> Iterator[tuple[int, Any]]:
        """Serve an epoch, reading what cannot be served from the store, with `count` workers."""
        asked: deque[list[int]] = deque()
        is_whole_epoch = not order.has_served  # or else the cache was turned on in its middle
        served = 0
        read = 0

        def wanted() -> Iterator[list[int]]:
            for batch in order:
                rows = self._row_numbers(batch)
                asked.append([r for r in rows if not self._kept[r]] if self.is_proven else rows)
                yield asked[-1]
            # Workers are asked in turn. Here, with no row waiting, any change would be the loop's.
            digests = count if workers else int(bool(self._pending[HERE]))
            for _ in range(digests):
                asked.append(LOOK)
                yield LOOK

        if workers:
            self._may_lend = False  # a worker's batch is a copy in any case
            self._pending = defaultdict(list, {HERE: self._pending[HERE]})
            reports = iter(workers(wanted(), Watched(self.dataset, self.store.encode)))
        else:
            reports = map(self._here.__getitems__, wanted())
        for report in reports:
            rows = asked.popleft()
            if rows is LOOK:
                self._take([], report)
                continue
            batch = self._row_numbers(order.taken[0])
            item = len(batch), self._batch(batch, rows, report)
            try:
                self._check_lending(item[1], report)
                while asked and asked[0] is LOOK:  # the loop may never ask beyond this batch
                    asked.popleft()
                    self._take([], next(reports))
            except Unfit as problem:
                raise Unfit(problem.args[0], item) from None
            served += len(batch)
            read += len(rows)
            self.has_just_read = bool(rows)
            order.served()
            yield item
        if is_whole_epoch:
            self.miss_share = read / max(served, 1)

    def _batch(self, batch: list[int], rows: list[int], report: Report) -> Any:
        """Store the rows that were read for a batch, and make the batch."""
        try:
            self._take(rows, report)
        except Unfit as problem:
            # Reading these rows again would visit them twice, or skip their random draws.
            if rows == batch and (report.samples is not None or report.encoded is not None):
                raise Unfit(problem.args[0], (len(batch), self._as_read(report))) from None
            if report.encoded is not None:
                self._put(rows, report.encoded)
                raise Unfit(problem.args[0], (len(batch), self._from_store(batch))) from None
            raise
        return self._as_read(report) if rows == batch else self._from_store(batch)

    def _as_read(self, report: Report) -> Any:
        """Return the batch of the samples that were just read."""
        is_collated = isinstance(self.store, stores.Columns) and report.encoded is not None
        if report.samples is None or is_collated:
            return self.store.decode(report.encoded)
        return self._collate(report.samples)

    def _from_store(self, rows: list[int]) -> Any:
        (batch,) = self.store.batches(torch.tensor(rows, device="cpu"), len(rows), as_it_is)
        return batch

    def _take(self, rows: list[int], report: Report) -> None:
        """Check a report and store its rows. After a digest, its process's rows become kept."""
        if problem := report.problem or self._difference(rows, report.encoded):
            raise Unfit(problem)
        for path, stamp in report.files.items():
            self._files.setdefault(path, stamp)
        if rows:
            self._put(rows, report.encoded)
            self._pending[report.process] += rows
        if report.looked:
            self._kept[self._pending.pop(report.process, [])] = True

    def _difference(self, rows: list[int], encoded: Any) -> str:
        """Compare the rows that are stored already with what has just been read."""
        places = np.flatnonzero(self._stored[rows]).tolist()
        if not places:
            return ""
        if encoded is None:  # rows of unlike shapes, which happen to have been read together
            return ""
        self._read_again += len(places)
        is_same = self.store.holds([rows[place] for place in places], encoded, places)
        return "" if is_same else witness.DIFFERS

    def _check_lending(self, batch: Any, report: Report) -> None:
        """Raise `Unfit` if the first batch read here holds the dataset's own objects."""
        if self._may_lend and report.samples is not None:
            self._may_lend = False
            if witness.shares_objects(self.dataset, batch):
                raise Unfit(witness.LENDS)

    def _row_numbers(self, rows: Iterable[Any]) -> list[int]:
        """Return a sampler's keys as row numbers, or raise `Unfit`."""
        try:
            numbers = [row.__index__() for row in rows]
        except (AttributeError, TypeError):
            numbers = [-1]
        if not numbers or not 0 <= min(numbers) <= max(numbers) < self.rows:
            raise Unfit("its sampler yields keys that are not row numbers")
        return numbers

    def _put(self, rows: list[int], encoded: Any) -> None:
        if not self._is_sized and encoded is not None:
            self._check_room(self.store.size(encoded) / len(rows) * self.rows)
        self._allocating(self.store.put, rows, encoded)
        self._stored_count += len({row for row in rows if not self._stored[row]})
        self._stored[rows] = True
        self._is_sized = True

    def _check_room(self, needed: float) -> None:
        """Raise `Unfit` if a store on the host would not fit in the free memory."""
        on_device = self._device is not None and isinstance(self.store, stores.Columns)
        free = resources.usable_memory()[1]
        if not on_device and needed > _MOST_MEMORY_SHARE * free:
            raise Unfit(f"it needs {units.size(needed)}, and {units.size(free)} are free")

    @staticmethod
    def _allocating(action: Callable[..., None], *arguments: Any) -> None:
        """Run an action, and raise `Unfit` if the device runs out of memory."""
        try:
            action(*arguments)
        except torch.OutOfMemoryError:
            raise Unfit("it does not fit on the device") from None

    def batches(
        self, order: Tensor, size: int, move: Move, keep: tuple[str | int, ...]
    ) -> Iterator[Any]:
        """Return the moved batches of these kept rows. `keep` names fields left on the host."""
        if not len(order):
            return iter(())
        if keep:  # only a whole batch shows which field is which
            return map(move, self.store.batches(order, size, as_it_is))
        return self.store.batches(order, size, move)
