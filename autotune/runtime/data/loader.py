"""`make_loader`: what a DataLoader would yield, on the device, as fast as the settings allow."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from autotune.errors import warn
from autotune.runtime import distributed, tree
from autotune.runtime.data import fingerprint, stores
from autotune.runtime.data.cache import Cache, Cleared, Encoder, Unfit
from autotune.runtime.data.workers import worker_options
from autotune.runtime.process import device_of, usable
from autotune.settings import Settings

_OVERRIDES = ("num_workers", "prefetch_factor", "persistent_workers", "pin_memory")
_PASSED_ON = ("timeout", "multiprocessing_context")


def _counted(collate: Callable[[Any], Any], batched: bool, samples: Any) -> tuple[int, Any]:
    count = len if isinstance(samples, list) else tree.length  # `__getitems__` may collate
    return count(samples) if batched else 1, collate(samples)


class Loader:
    """Iterate it once an epoch. `delivered` counts the samples that it has yielded."""

    def __init__(
        self, dataset: Any, settings: Settings, train: bool, options: dict[str, Any]
    ) -> None:
        settings = usable(settings)
        settings = settings.replace(**{k: options.pop(k) for k in _OVERRIDES if k in options})
        self.dataset, self.device, self.delivered = dataset, device_of(settings), 0
        self._settings, self._init = settings, options.pop("worker_init_fn", None)
        stream = isinstance(dataset, IterableDataset)
        if options.get("batch_sampler") is None:
            options.setdefault("batch_size", settings.batch_size)
            sharded = train and not stream and distributed.world_size() > 1
            if sharded and options.get("sampler") is None:
                options["sampler"] = distributed.Shard(dataset, bool(options.pop("shuffle", None)))
        self._options = options
        # It checks the arguments, and makes the samplers and the collate function.
        self._plain = DataLoader(dataset, **self._without_workers())
        self.sampler, self.batch_sampler = self._plain.sampler, self._plain.batch_sampler
        self.batch_size, self.drop_last = self._plain.batch_size, self._plain.drop_last
        self.collate_fn = self._plain.collate_fn
        self._live: DataLoader[Any] | None = None
        self._state: fingerprint.Fingerprint | None = None
        self._changes = 0
        self.cache: Cache | None = None
        self.cache_problem = ""
        if settings.cache != "none":
            if stream or self.batch_sampler is None or not hasattr(dataset, "__len__"):
                self._stop_caching("it is not read in batches of numbered rows")
            else:
                there = train and settings.cache == "device" and self.device.type != "cpu"
                self.cache = Cache(dataset, self.collate_fn, self.device if there else None)

    def _without_workers(self) -> dict[str, Any]:
        return {name: value for name, value in self._options.items() if name not in _PASSED_ON}

    def __len__(self) -> int:
        return len(self._plain)

    def invalidate(self) -> None:
        """Drop the cache and the workers, after a change that the loader cannot notice."""
        self._live = self._state = None
        if self.cache:
            self.cache.clear()

    def __iter__(self) -> Iterator[Any]:
        self._notice_changes()
        if self.cache:
            # A DataLoader draws its workers' seed now, and the order with the first batch.
            seed = torch.empty((), dtype=torch.int64).random_(generator=self._plain.generator)
            return self._from_cache(self.cache, int(seed))
        if self._live is None:
            count = partial(_counted, self.collate_fn, self.batch_sampler is not None)
            options = self._options if self._settings.num_workers else self._without_workers()
            options = {**options, **worker_options(self._settings, self._init)}
            self._live = DataLoader(self.dataset, **{**options, "collate_fn": count})
        return self._delivering(iter(self._live))

    def _delivering(self, batches: Iterable[tuple[int, Any]]) -> Iterator[Any]:
        moves, pinned = self.device.type != "cpu", self._settings.pin_memory
        for samples, batch in batches:
            self.delivered += samples
            if moves or _may_be_elsewhere():
                batch = tree.to_device(batch, self.device, pinned and self.device.type == "cuda")
            yield batch

    def _notice_changes(self) -> None:
        persistent = self._settings.num_workers and self._settings.persistent_workers
        if not (self.cache or persistent):
            return
        state = self._fingerprint()
        changed = self._state is not None and state.digest != self._state.digest
        try:
            stale = not changed and self.cache is not None and not self.cache.recheck()
        except Unfit as problem:
            self._stop_caching(problem.args[0])
            return self._notice_changes()
        if changed or stale:
            self._changes += 1
            borrowed = self.cache and self.cache.borrowed
            self.invalidate()
            if self.cache and not borrowed and self._changes > 1:
                self._stop_caching("it keeps changing between epochs, or is random")
                return self._notice_changes()
        elif self.cache and self.cache.rechecks == 1:  # a first read here may set attributes
            known, state = state, self._fingerprint()
            self._keep_handles_from_workers(known, state)
        self._state = state

    def _fingerprint(self) -> fingerprint.Fingerprint:
        # Workers hold copies of the collate function too. A cache runs it anew for each batch.
        return fingerprint.Fingerprint(
            self.dataset if self.cache else (self.dataset, self.collate_fn)
        )

    def _keep_handles_from_workers(
        self, before: fingerprint.Fingerprint, after: fingerprint.Fingerprint
    ) -> None:
        """Our own reading must not open a file that later workers would inherit."""
        if len(after.handles) > len(before.handles):
            self._settings = self._settings.replace(num_workers=0)

    def _stop_caching(self, problem: str) -> None:
        self.cache, self.cache_problem, self._state = None, problem, None
        warn(
            f"The cache is off for this dataset: {problem}. Every sample is read anew, "
            "which is slower than tuned. Search again with `cache: none`."
        )

    def _move(self, value: Any) -> Any:
        if self.device.type == "cpu" and not _may_be_elsewhere():
            return value
        pin = self._settings.pin_memory and self.device.type == "cuda"
        if pin:
            value = tree.mapped(lambda t: t.pin_memory() if t.is_cpu else t, value)
        return tree.to_device(value, self.device, pin)

    def _from_cache(self, cache: Cache, seed: int) -> Iterator[Any]:
        try:
            # A sampler over some of the rows never completes the cache.
            order = self._whole_order() if cache.complete or not cache.miss_share else None
        except Unfit as problem:
            self._stop_caching(problem.args[0])
            order = None
        if order is None:
            assert self.batch_sampler is not None
            yield from self._filling(cache, seed, iter(self.batch_sampler))
            return
        size, left = self.batch_size or 1, len(order)
        if cache.has(order):
            for batch in cache.batches(order, size, self._move):
                self.delivered += size if left > size else left
                left -= size
                yield batch
        else:
            yield from self._filling(cache, seed, map(Tensor.tolist, order.split(size)))
        if self._shuffles_itself and self._plain.generator:
            # RandomSampler draws one more order as it runs out.
            torch.randperm(len(self.dataset), generator=self._plain.generator)

    def _filling(self, cache: Cache, seed: int, batches: Iterator[Any]) -> Iterator[Any]:
        waiting: deque[list[Any]] = deque()
        while self.cache:
            parallel = self._settings.num_workers and cache.miss_share > 0.1 and not cache.complete
            workers = partial(self._fill_with_workers, seed) if parallel else None
            unserved = list(waiting)
            waiting.clear()
            batches = chain(unserved, batches)
            try:
                for samples, batch in cache.fill(batches, waiting, workers, self._move):
                    self.delivered += samples
                    yield batch
            except stores.Mismatch:
                cache.clear(packed=True)
            except Cleared:
                self._state = self._fingerprint()
            except Unfit as problem:
                self._stop_caching(problem.args[0])
                yield from self._delivering(problem.read)
            else:
                # A first read may set attributes. Without a read, any change is the script's.
                if self._state and not workers and cache.miss_share:
                    known, self._state = self._state, self._fingerprint()
                    self._keep_handles_from_workers(known, self._state)
                return
        count = partial(_counted, self.collate_fn, True)
        yield from self._delivering(self._reader(seed, chain(waiting, batches), count, self._init))

    @property
    def _shuffles_itself(self) -> bool:
        return type(self.sampler) is RandomSampler and self._options.get("sampler") is None

    def _whole_order(self) -> Tensor | None:
        """The epoch's rows, for the samplers that can give them all at once."""
        sampler: Any = self.sampler
        if self.batch_size is None or type(self.batch_sampler) is not BatchSampler:
            return None
        rows = len(self.dataset)
        if type(sampler) is SequentialSampler and len(sampler) == rows:
            order = torch.arange(rows)
        elif self._shuffles_itself:
            generator = sampler.generator or torch.Generator().manual_seed(
                int(torch.empty((), dtype=torch.int64).random_())
            )
            order = torch.randperm(rows, generator=generator)
        elif type(sampler).__module__.startswith(("torch.utils.data", distributed.__name__)):
            order = torch.arange(rows)[torch.tensor(list(sampler), dtype=torch.int64)]
        else:
            return None
        return order[: len(order) - len(order) % self.batch_size] if self.drop_last else order

    def _fill_with_workers(self, seed: int, wanted: Iterable[list[int]], encode: Any) -> Any:
        encoder = Encoder(encode, self._init)
        return self._reader(seed, wanted, encoder, encoder.start, pin_memory=False)

    def _reader(self, seed: int, batches: Any, collate: Any, init: Any, **changes: Any) -> Any:
        """A DataLoader for these batches alone."""
        settings = self._settings.replace(persistent_workers=False, **changes)
        passed = {name: self._options[name] for name in _PASSED_ON if name in self._options}
        return DataLoader(
            self.dataset,
            batch_sampler=batches,
            collate_fn=collate,
            generator=torch.Generator().manual_seed(seed),
            **worker_options(settings, init),
            **(passed if settings.num_workers else {}),
        )


def _may_be_elsewhere() -> bool:
    """A dataset can hold GPU tensors only once CUDA has started."""
    return torch.cuda.is_initialized()


def make_loader(dataset: Any, settings: Settings, *, train: bool = True, **options: Any) -> Loader:
    """A loader with the tuned settings. `options` are DataLoader's, and override the settings.

    `train=False` is for validation data: it is never sharded, and never cached on the device.
    """
    return Loader(dataset, settings, train, options)
