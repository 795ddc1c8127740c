"""Observes the dataset being read in one process: what it costs, and what it changes."""

import os
import pickle
import random
import stat
import statistics
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain, cycle, islice
from typing import Any, Protocol

import numpy as np
import psutil
import torch
from torch.utils.data import DataLoader, default_collate

from autotune.errors import Cause, Reason
from autotune.measure import lines
from autotune.measure.requests import InspectData
from autotune.records import DataFacts
from autotune.runtime import process, tree
from autotune.runtime.data import generators, reads, stores, witness
from autotune.runtime.data.fingerprint import Fingerprint
from autotune.settings import Settings
from autotune.trial.probes import loading_costs, sending

_MOST_ROWS = 2048
_READ_TWICE = 32  # the most rows that are read again, to see whether they vary
_SLOW_SAMPLE_S = 50e-6  # a quicker read is not worth profiling
_MIN_FILE_BYTES = 256  # for each sample. Less counts as reading no file
# Samples are ragged if the largest exceeds the smallest by this factor and this margin.
_RAGGED_FACTOR = 1.05
_RAGGED_MARGIN_BYTES = 16
_STATEFUL = (
    "reading changes state that the dataset or the collate function keeps, and each worker "
    "would change only its own copy. Keep that state outside, or compute it from the index"
)
_RESEEDS = "reading it seeds a global generator, which acts on whichever process reads"
_HIDDEN_DRAWS = (
    "it gives two values for one row from no generator that we can see, such as OpenCV's, "
    "and every worker might repeat its draws"
)
_LOADS_LAZILY = "its first read fills it in, which each new worker does anew"
_USES_WORKERS_SEED = "it reads its worker's seed, which is new only when the worker is"


class Data(Protocol):
    """The data to inspect: a config's workload, or a script's loader."""

    dataset: Any
    stream: bool

    @property
    def forks(self) -> bool:
        """Whether the loader's workers start by fork."""

    def plain_loader(self, settings: Settings) -> Any:
        """Return an ordinary DataLoader of the dataset."""

    def close_lazy_handles(self) -> None:
        """Take whatever our reads have opened out of the dataset."""


def generator_states(*roots: object) -> set[bytes]:
    """Return the states of the generators in `roots` that workers would get copies of."""
    own = (g for g in Fingerprint(roots).generators if not generators.is_global(g))
    return set(map(generators.state, own)) - {b""}


def first_keys(loader: DataLoader[Any], count: int) -> list[Any]:
    """Return the first indices that the loader's sampler or batch sampler gives."""
    batches = loader.batch_sampler
    return list(islice(loader.sampler if batches is None else chain.from_iterable(batches), count))


def file_positions() -> dict[int, int]:
    """Return the position of each file that is open for reading, by its descriptor."""
    positions = {}
    for descriptor in range(3, 1024):
        with suppress(OSError):
            if stat.S_ISREG(os.fstat(descriptor).st_mode):
                os.read(descriptor, 0)
                positions[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return positions


def _bytes_read() -> int:
    """Return the bytes that this process has read so far, or 0 if the system does not say."""
    with suppress(AttributeError, psutil.Error):  # only Linux counts reads from the page cache
        return int(psutil.Process().io_counters().read_chars)
    return 0


def _packed(sample: object) -> bytes | None:
    """Return a sample as bytes, or None if it cannot be serialized."""
    with suppress(pickle.PicklingError, TypeError, AttributeError, ValueError):
        return stores.pack(sample)
    return None


def _first_problem(problems: Mapping[str, object]) -> str:
    """Return the first key whose value is true, or an empty string."""
    return next((problem for problem, found in problems.items() if found), "")


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Start the global generators from a seed, and put them back afterwards."""
    with process.restored_generators(torch.device("cpu")):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        yield


def _randomness(dataset: Any, rows: list[Any]) -> tuple[bool, bool]:
    """Return whether reading seeds a global generator, and whether it varies under one seed."""

    def read_from(seed: int) -> tuple[list[bytes | None], dict[str, bytes]]:
        with seeded(seed):
            samples = [_packed(reads.read(dataset, [row])[0]) for row in rows]
            return samples, generators.global_states()

    samples, states = read_from(1)
    other_states = read_from(2)[1]
    reseeds = any(states[name] == other_states[name] for name in states)
    return reseeds, read_from(1)[0] != samples


def collated(loader: DataLoader[Any], samples: list[Any]) -> object:
    """Return the loader's batch of these samples, or of the first if it does not group them."""
    return loader.collate_fn(samples[0] if loader.batch_sampler is None else samples)


def _first_samples(workload: Data, loader: DataLoader[Any]) -> list[Any]:
    """Return the samples of one whole batch, as the loader groups them."""
    if workload.stream:
        return list(islice(workload.dataset, loader.batch_size or 1))
    if loader.batch_sampler is None:
        return reads.read(workload.dataset, first_keys(loader, 1))
    return reads.read(workload.dataset, next(iter(loader.batch_sampler)))


def _try_collating(
    workload: Data, loader: DataLoader[Any], samples: list[Any]
) -> tuple[object, str]:
    """Return a batch and an empty string, or None and the reason why none could be made.

    In a forked process, a collate function fails if it uses the GPU, as it would in a worker.
    """
    with suppress(Exception):  # it may insist on a whole batch
        return collated(loader, samples), ""
    try:
        return collated(loader, _first_samples(workload, loader)), ""
    except Exception as error:  # the user's function may raise anything
        failure = f"{type(error).__name__}: {error!s:.150}"
        return None, f"its collate function failed in another process ({failure})"


def inspect(workload: Data, request: InspectData) -> DataFacts:
    """Read the dataset for a while, and return its costs and what rules out a cache or workers.

    The order of the statements matters, since any read may change what a later one observes.
    """
    dataset = workload.dataset
    loader = workload.plain_loader(request.settings)
    keys = [] if workload.stream else first_keys(loader, _MOST_ROWS)

    def samples(rows: Iterable[object]) -> Iterator[Any]:
        return iter(dataset) if workload.stream else (reads.read(dataset, [k])[0] for k in rows)

    # The first read may open files or fill in attributes.
    open_before = file_positions().keys()
    watcher = witness.Witness(dataset)
    unread = watcher.state
    with watcher.watching() as opening:
        first = next(samples(keys))
        opening.samples = first
    loads_lazily = not unread.matches(watcher.digest(), watcher.digest, only_opened=True)
    on_device = any(not tensor.is_cpu for tensor in tree.tensors(first))
    with suppress(Exception):  # it may insist on a whole batch
        collated(loader, [first])

    # Take the state that later reads should leave unchanged.
    roots = dataset, loader.collate_fn
    state_before = Fingerprint(roots, with_generators=False).total
    generators_before = generator_states(*roots)
    digest_before = Fingerprint(dataset).digest
    globals_before = generators.global_states()
    positions = {number: at for number, at in file_positions().items() if number in open_before}

    # Read rows for the given time.
    sizes: list[int] = []
    early_samples: list[bytes | None] = []
    batch_samples: list[Any] = []
    read_s = 0.0
    read_before = _bytes_read()
    with watcher.watching() as reading, generators.counting_fresh() as fresh:
        began = time.perf_counter()
        read_began = began
        for sample in islice(samples(keys), _MOST_ROWS):
            read_s += time.perf_counter() - read_began
            packed = _packed(sample)
            sizes.append(len(packed or b""))
            if len(early_samples) < _READ_TWICE:
                early_samples.append(packed)
            if len(batch_samples) < request.settings.batch_size:
                batch_samples.append(sample)
            read_began = time.perf_counter()
            if read_began - began > request.seconds and len(sizes) > 1:
                break
    file_bytes = (_bytes_read() - read_before) // max(len(sizes), 1)

    # Read the first rows again, to see whether they vary and why.
    twice = early_samples[: max(2, len(sizes) // 4)]
    differs = not workload.stream and twice != list(map(_packed, samples(keys[: len(twice)])))
    drawn = generators.moved(globals_before)
    if fresh and not drawn:
        drawn = "reading it draws random numbers from an unseeded generator"
    unproven = opening.problem or reading.problem or watcher.look()
    is_explained = bool(fresh) or workload.stream
    varies = bool(keys) and (differs or bool(drawn))
    reseeds = False
    is_hidden = False
    if varies:
        reseeds, is_hidden = _randomness(dataset, keys[: len(twice)])

    # See what reading, and then collating, has changed.
    after = Fingerprint(dataset)
    has_changed = after.digest != digest_before
    has_many_records = after.records > loading_costs.MANY_RECORDS
    began = time.perf_counter()
    batch, not_collated = _try_collating(workload, loader, batch_samples)
    collate_s = (time.perf_counter() - began) / max(len(batch_samples), 1)
    draws = generator_states(*roots) != generators_before
    reached = Fingerprint(roots, with_generators=False)
    is_stateful = reached.total != state_before
    shares_objects = (
        not loader.num_workers
        and loader.collate_fn is not default_collate
        and witness.shares_objects(dataset, batch)
    )

    # Find the side effects that make it matter which process reads.
    writing = opening if opening.writes else reading
    effects = {
        _STATEFUL: is_stateful,
        writing.problem: writing.writes,
        _RESEEDS: reseeds,
        _HIDDEN_DRAWS: is_hidden and not (is_explained or draws),
        witness.LENDS: shares_objects,
        f"it holds {reached.unread}": reached.unread,
        not_collated: not_collated,
    }
    effect = _first_problem(effects)
    names = reached.mentioned
    uses_seed = draws or "initial_seed" in names or {"get_worker_info", "seed"} <= names
    lifetime_problems = {_USES_WORKERS_SEED: uses_seed, _LOADS_LAZILY: loads_lazily}

    cache_problems = {
        "it is a stream": workload.stream,
        reads.NEEDS_GRADIENT: reads.need_gradient(first),
        drawn: bool(drawn),
        "reading it draws from a generator of its own": draws and (has_changed or differs),
        witness.STATEFUL: has_changed,
        "it gives two values for one row": differs,
        "its samples cannot be copied": None in early_samples,
        witness.LENDS: shares_objects,
    }

    # Measure what reading costs.
    sample_s = read_s / max(len(sizes), 1)
    is_slow = sample_s > _SLOW_SAMPLE_S and not stores.in_tensors(dataset)
    ragged = bool(sizes) and max(sizes) > _RAGGED_FACTOR * min(sizes) + _RAGGED_MARGIN_BYTES
    again = islice(samples(cycle(keys)), _MOST_ROWS)
    hot_lines = lines.hottest(again, request.seconds / 2) if is_slow else ()
    copyable = is_slow and keys and None not in early_samples and not reads.need_gradient(first)
    prefix_s, prefix_bytes = loading_costs.prefix(dataset, keys) if copyable else (None, 0)
    no_workers = _why_no_workers(workload, loader.collate_fn, first, effect, positions)
    no_workers = no_workers or sending.why_not_sent(batch)
    growth_bytes = 0
    if has_many_records and keys and workload.forks and not no_workers:
        growth_bytes = loading_costs.worker_growth_bytes(dataset, keys[::-1], request.seconds / 2)
    return DataFacts(
        in_tensors=stores.in_tensors(dataset),
        on_device=on_device,
        sample_s=sample_s,
        sample_bytes=int(statistics.fmean(sizes or [0])),
        largest_bytes=max(sizes, default=0),
        file_bytes=file_bytes if file_bytes > _MIN_FILE_BYTES else 0,
        ragged=ragged,
        largest_row=keys[sizes.index(max(sizes))] if ragged and keys else None,
        random=bool(drawn) or draws or (differs and not is_stateful),
        may_draw=draws or workload.stream or len(sizes) < len(dataset),
        no_cache=_first_problem(cache_problems) or unproven,
        keeps_workers=effect or _first_problem(lifetime_problems),
        hot_lines=hot_lines,
        no_workers=no_workers,
        wrong_with_workers=getattr(no_workers, "cause", None) is Cause.WRONG_WITH_WORKERS,
        prefix_s=prefix_s,
        prefix_bytes=prefix_bytes,
        sampler_s=0.0 if workload.stream else loading_costs.sampler_s(loader),
        collate_s=collate_s,
        worker_growth_bytes=growth_bytes,
    )


def _why_no_workers(
    workload: Data, collate: object, sample: object, effect: str, positions: dict[int, int]
) -> str:
    """Return why workers must not read this dataset, or an empty string.

    Args:
        effect: A side effect of reading that was already found, if any.
        positions: The earlier positions of the files that were open before the first read.
    """
    if problem := sending.why_not_shared(sample, "the samples") or effect:
        return problem
    if not workload.forks:
        return ""
    workload.close_lazy_handles()
    handles = Fingerprint((workload.dataset, collate)).handles
    now = file_positions()
    moved = any(now.get(number, at) != at for number, at in positions.items())
    if handles or moved:
        what = f"an open {handles[0]}" if handles else "an open file"
        return Reason(
            f"the dataset holds {what}, whose position forked workers would share. "
            "Open it on the first read, and not in `__init__`",
            Cause.WRONG_WITH_WORKERS if moved else Cause.OTHER,
        )
    return ""
