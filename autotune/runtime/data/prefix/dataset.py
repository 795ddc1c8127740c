"""Stands in for a dataset. It keeps whole samples if they never vary, and else their start."""

import json
import os
from collections.abc import Callable
from typing import Any

from torch.utils.data import Dataset, Subset, get_worker_info

from autotune import _torch
from autotune.runtime.data import reads
from autotune.runtime.data.prefix import homes, observed
from autotune.runtime.data.prefix.memo import MISSING, Memo, Site, key_of, using
from autotune.runtime.data.prefix.readers import intercepting
from autotune.runtime.data.prefix.records import NOTE
from autotune.runtime.data.stores import pack

_NOT_WHOLE = key_of("its samples vary")
_SEARCHED_READS = 2  # in each process: what they leave open is something that later ones read


def _reads_rows_apart(dataset: Any) -> bool:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return not getattr(dataset, "__getitems__", None)


class Prefixed(Dataset[Any]):
    def __init__(self, dataset: Any, on_disk: bool, shared: bool = True) -> None:
        self.dataset, inner = dataset, dataset
        while isinstance(inner, Subset):
            inner = inner.dataset
        name = type(inner).__name__
        self.memo = Memo(name, on_disk, homes.Memory(f"{name}-{len(dataset)}" if shared else ""))
        self.epochs = 0
        self._whole: Site | None = None
        self._varies = False
        self.restart()

    def __len__(self) -> int:
        return len(self.dataset)

    def __getstate__(self) -> dict[str, Any]:
        whole = self._whole and Site(
            self._whole.label, self._whole.digest, None, self._whole.problem
        )
        return {**vars(self), "_whole": whole, "_monitor": None, "_noted": set()}

    def restart(self) -> None:
        """After the dataset has changed, no whole sample is what it was."""
        self._whole, self._misses = None, 0
        self._monitor: reads.ReadMonitor | None = None
        self._noted: set[str] = set()
        self.memo.forget()

    def check(self) -> bool:
        """In the training process. True if what workers know of the cache no longer holds."""
        memo = self.memo
        memo.plans.clear()
        known = self._whole
        if known is None and not self._varies:
            known = self._whole = self._identify()
        if known is None:
            return False
        records = memo.records(known)
        self._varies = records.get(key_of(_NOT_WHOLE, known.digest)) is not None
        notes = [json.loads(note or "null") for note in records.notes()]
        if all(
            note and (note[0] != known.digest.hex() or observed.are_unchanged(note[1]))
            for note in notes
        ):
            return False
        if records is memo.memory.records:
            known.digest = os.urandom(len(known.digest))
        else:
            homes.path_of(known.label, known.digest).unlink(missing_ok=True)
        self._noted.clear()
        memo.forget()
        return True

    def _identify(self) -> Site:
        """Only other processes need a digest of every value, which takes long to compute."""
        if self.memo.on_disk or int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
            return Site.of(self.memo.name, self.dataset)
        return Site(self.memo.name, os.urandom(32))

    def __getitem__(self, row: Any) -> Any:
        return self.__getitems__([row])[0]

    def __getitems__(self, rows: list[Any]) -> Any:
        whole, memo = self._whole, self.memo
        if whole is None or self._varies:
            return self._read_beginnings(rows)
        samples = [memo.get(whole, key_of(whole.digest, _plain(row))) for row in rows]
        missing = [row for row, sample in zip(rows, samples) if sample is MISSING]
        if not missing:
            return samples
        if not self._misses and len(missing) > 1 and _reads_rows_apart(self.dataset):
            # One row shows whether it is random, and the others then have their beginnings kept.
            first = [sample is MISSING for sample in samples].index(True) + 1
            return [*self.__getitems__(rows[:first]), *self.__getitems__(rows[first:])]
        if len(missing) == len(rows) or not _reads_rows_apart(self.dataset):
            return self._read_whole(whole, rows)
        read = iter(self._read_whole(whole, missing))
        return [next(read) if sample is MISSING else sample for sample in samples]

    def _read_beginnings(self, rows: list[Any]) -> Any:
        with intercepting(), using(self.memo):
            if not _reads_rows_apart(self.dataset):
                self.memo.begin(_plain(rows[0]))
                return reads.read(self.dataset, rows)
            samples = []
            for row in rows:
                self.memo.begin(_plain(row))
                samples.append(self.dataset[row])
        return samples

    def _read_whole(self, whole: Site, rows: list[Any]) -> Any:
        memo = self.memo
        monitor = self._monitor = self._monitor or reads.ReadMonitor(self.dataset)
        self._misses += 1
        searched = self._misses <= _SEARCHED_READS
        before = observed.open_files() if searched else set()
        held = monitor.fingerprint
        with intercepting(), observed.observing(held.generators, bool(held.handles)) as seen:
            samples = reads.read(self.dataset, rows)
            for path in observed.open_files() - before if searched else ():
                observed.note(path)
        monitor.begin()
        listed = isinstance(samples, list) and len(samples) == len(rows)
        if seen.drew or not listed or reads.need_gradient(samples) or monitor.problem(searched):
            self._varies = True
            memo.records(whole).put(key_of(_NOT_WHOLE, whole.digest), [])
            return samples
        if seen.unknown and not whole.problem:
            memo.keep_off_disk(whole, seen.unknown)
        # A sample may depend on a file that an earlier one opened, so any change voids them all.
        new = {path: stamp for path, stamp in seen.files.items() if path not in self._noted}
        if not new or memo.write(whole, NOTE, [json.dumps([whole.digest.hex(), new]).encode()]):
            self._noted.update(new)
            for row, sample in zip(rows, samples):
                memo.put(whole, key_of(whole.digest, _plain(row)), sample, {})
        return samples


def _plain(row: Any) -> Any:
    try:
        return row.__index__()
    except (AttributeError, TypeError):
        return pack(row)


class Unwrapping:
    """A worker's init function, after which `get_worker_info()` has the user's own dataset."""

    def __init__(self, then: Callable[[int], None] | None) -> None:
        self._then = then

    def __call__(self, worker: int) -> None:
        info: Any = get_worker_info()
        _torch.set_workers_dataset(info.dataset.dataset)
        if self._then:
            self._then(worker)
