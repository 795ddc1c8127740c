"""Checks a script's dataset in another process, where reading leaves no mark.

That is a forked copy. Where workers start by spawn, or there is no fork, it is a rehearsal of one.
"""

import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from autotune.live.probes import reading, rehearsal
from autotune.records import DataFacts
from autotune.runtime import forked
from autotune.runtime.data import effects, gather, generators, reads, stores
from autotune.runtime.data.workers import start_method_of
from autotune.trial.probes import dataset

_TIMEOUT_S = 60.0

_COMPARED_ROWS = 4
_THREADS = "a batch comes out differently with more threads than the one that a worker has"
_DESCRIPTORS = "/proc/self/fd"


def _reopen_files(positions: dict[int, int]) -> None:
    """In a forked copy: stop sharing the positions of open files with the script."""
    for descriptor, position in positions.items():
        private = os.open(f"{_DESCRIPTORS}/{descriptor}", os.O_RDONLY)
        os.lseek(private, position, os.SEEK_SET)
        os.dup2(private, descriptor)
        os.close(private)


def _kill(copy: forked.Forked, owner: int) -> None:
    """Kill the copy, unless this is a later fork of the process that owns it."""
    if os.getpid() == owner:
        copy.kill()


def _in_a_fork(
    function: Callable[[], object], *, in_background: bool = False
) -> Callable[[], object]:
    """Start a function in a copy of this process, and return what waits for its result."""

    def without_writing() -> object:
        if in_background:
            _reopen_files(positions)
        effects.mute_open_files()
        effects.forbid_writes()
        try:
            return function()
        except effects.Forbidden:
            return reading.WRITES

    positions = dataset.file_positions()  # which the copy shares
    copy = forked.Forked(without_writing, threads=1)

    def result() -> object:
        try:
            return copy.result(_TIMEOUT_S)
        finally:
            if not in_background:
                for descriptor, position in positions.items():
                    with suppress(OSError):
                        os.lseek(descriptor, position, os.SEEK_SET)

    weakref.finalize(result, _kill, copy, os.getpid())
    return result


def _small_batch(loader: DataLoader[Any], rows: list[Any], threads: int) -> bytes | None:
    """Return these rows as one packed batch, made with so many threads, or None if that fails."""
    torch.set_num_threads(threads)
    samples = reads.read(loader.dataset, rows)
    with suppress(Exception):  # it may insist on a whole batch, or make what cannot be copied
        return stores.pack(dataset.collated(loader, samples))
    return None


def _inspect(loader: DataLoader[Any], forks: bool, with_workers: bool) -> DataFacts:
    """Return what reading shows, and whether a batch depends on the process that makes it."""
    facts = reading.inspect(loader, forks=forks, with_workers=with_workers and forks)
    if facts.random or facts.keeps_workers or not with_workers:
        return facts
    rows = dataset.first_keys(loader, _COMPARED_ROWS)
    mark = generators.Mark()
    in_a_worker = _small_batch(loader, rows, threads=1)
    if mark.rewind():
        return replace(facts, random=True)
    if loader.num_workers and in_a_worker != _small_batch(loader, rows, threads=2):
        return replace(facts, keeps_workers=_THREADS)
    return facts


def _needs_no_reading(loader: DataLoader[Any], with_workers: bool) -> bool:
    """Return whether only library code that we know would read, here or in a worker."""
    runs_more = loader.worker_init_fn or loader.collate_fn is not default_collate
    if with_workers and (runs_more or start_method_of(loader) != "fork"):
        return False
    if stores.in_tensors(loader.dataset):
        return not (with_workers and _is_on_device(loader))
    return gather.can_gather(loader)


def _is_on_device(loader: DataLoader[Any]) -> bool:
    tensors = stores.tensors_of(loader.dataset)[0] if stores.in_tensors(loader.dataset) else []
    return not all(tensor.is_cpu for tensor in tensors)


def _needs_rehearsal(loader: DataLoader[Any], with_workers: bool) -> bool:
    """Return whether a fork cannot do the check: there is none, or workers start otherwise."""
    return not forked.AVAILABLE or (with_workers and start_method_of(loader) != "fork")


def prepare(loader: DataLoader[Any], with_workers: bool) -> Callable[[], bool]:
    """Begin the slow part of `inspect_loader`, while training goes on.

    Return a function that says whether that part is done.
    """
    if _needs_no_reading(loader, with_workers) or not _needs_rehearsal(loader, with_workers):
        return lambda: True
    return rehearsal.of(loader).is_done


def inspect_loader(
    loader: DataLoader[Any], with_workers: bool, in_background: bool
) -> DataFacts | Callable[[], DataFacts]:
    """Return whether the dataset may be cached, and whether its workers may change.

    If the check can run in the background and is asked to, return what waits for it instead.
    """
    if _needs_no_reading(loader, with_workers):
        return DataFacts(in_tensors=True, on_device=_is_on_device(loader))
    if not forked.AVAILABLE:
        return rehearsal.of(loader).findings(loader).facts
    forks = start_method_of(loader) == "fork"
    in_background = in_background and forks and os.path.isdir(_DESCRIPTORS)
    result = _in_a_fork(lambda: _inspect(loader, forks, with_workers), in_background=in_background)
    if in_background:
        return lambda: _facts(result())
    found = _facts(result())
    if not _needs_rehearsal(loader, with_workers) or (found.no_workers and found.keeps_workers):
        return found
    rehearsed = rehearsal.of(loader).findings(loader).facts
    return replace(
        found,
        no_workers=found.no_workers or rehearsed.no_workers,
        keeps_workers=found.keeps_workers or rehearsed.keeps_workers,
    )


def _facts(found: object) -> DataFacts:
    """Return the facts that a forked copy sent, or a refusal if it sent anything else."""
    if isinstance(found, str):
        return reading.refused(found)
    if not isinstance(found, DataFacts):
        return reading.refused(
            f"it could not be checked in a copy of this process ({found!s:.200})"
        )
    return found


def cached_batch_s(loader: DataLoader[Any], cache: str) -> float | None:
    """Return what a batch will take once the cache is full, if that can be measured."""
    if not forked.AVAILABLE:
        return rehearsal.of(loader).findings(loader).cached_batch_s
    found = _in_a_fork(lambda: reading.cached_batch_s(loader, cache))()
    return found if isinstance(found, float) else None
