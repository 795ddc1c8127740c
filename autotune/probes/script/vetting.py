"""Checks a script's dataset in a forked copy of the process, where reading leaves no mark."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from autotune.probes import dataset, questions, workers
from autotune.records import DataFacts
from autotune.runtime import forked
from autotune.runtime.data import effects, stores, witness
from autotune.runtime.data.reader import Reader
from autotune.runtime.data.transfer import Stay
from autotune.runtime.data.workers import start_method
from autotune.settings import Settings

_READING_S, _TIMEOUT_S = 0.04, 60.0
_CACHED_BATCHES = 4
_WRITES = "reading it writes to a file"
_WOULD_RERUN = "each would start by importing your script again. Set `num_workers` in the script"


class _Loader:
    """As `dataset.Data`."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader, self.dataset = loader, loader.dataset
        self.stream = isinstance(self.dataset, IterableDataset)
        context = loader.multiprocessing_context
        self.forks = (context.get_start_method() if context else start_method()) == "fork"

    def plain_loader(self, settings: Settings) -> Any:
        return self._loader

    def close_what_we_opened(self) -> None:
        """Whatever is open, the script opened."""


def _apart(function: Callable[[], Any]) -> Any:
    if not forked.AVAILABLE:
        return RuntimeError("this system cannot fork")

    def without_writing() -> Any:
        effects.forbid_writes()
        try:
            return function()
        except effects.Forbidden:
            return _WRITES

    positions = dataset.file_positions()  # which the copy shares
    try:
        return forked.Forked(without_writing, threads=1).result(_TIMEOUT_S)
    finally:
        for descriptor, position in positions.items():
            with suppress(OSError):
                os.lseek(descriptor, position, os.SEEK_SET)


def vet(loader: DataLoader[Any], with_workers: bool) -> DataFacts:
    data, settings = _Loader(loader), Settings(batch_size=loader.batch_size or 1, num_workers=2)
    if not with_workers and stores.in_tensors(loader.dataset):
        return DataFacts(
            in_tensors=True, on_device=not stores.tensors_of(data.dataset)[0][0].is_cpu
        )

    def inspect() -> DataFacts:
        facts = dataset.inspect(data, questions.InspectData(settings, _READING_S))
        if not data.forks and not loader.num_workers:
            return replace(facts, no_workers=_WOULD_RERUN)
        if facts.no_workers and (facts.keeps_workers or not loader.num_workers):
            return facts
        if not (with_workers and data.forks):
            return facts
        found = workers.inspect(data, questions.InspectWorkers(settings, 0, facts.may_draw))
        return replace(
            facts,
            no_workers=facts.no_workers or found.problem,
            keeps_workers=facts.keeps_workers or found.keeps_workers,
            wrong_with_workers=facts.wrong_with_workers or found.wrong,
            worker_cores=found.cores,
        )

    if isinstance(found := _apart(inspect), DataFacts):
        return found
    problem = f"it could not be checked in a copy of this process ({found!s:.200})"
    if found == _WRITES:
        problem = _WRITES
    return DataFacts(no_cache=problem, no_workers=problem, keeps_workers=problem)


def cached_batch_s(loader: DataLoader[Any], cache: str) -> float | None:
    """What a batch will take once the cache is full, from a few batches."""

    mode: Any = "prefix" if cache == "disk" else cache

    def measure() -> float:
        rows = list(islice(loader.batch_sampler or (), _CACHED_BATCHES))
        few = DataLoader(loader.dataset, batch_sampler=rows, collate_fn=loader.collate_fn)
        reader, times = Reader(few, Settings(cache=mode), Stay(), False), []
        starts = []
        for _ in range(3):  # to fill it, to read every row again, and to serve from it
            began = time.perf_counter()
            batches = iter(reader)
            next(batches)
            starts.append(time.perf_counter() - began)
            began = time.perf_counter()
            count = sum(1 for _ in islice(batches, len(rows) - 1))
            times.append((time.perf_counter() - began) / max(count, 1))
            list(batches)
        if stores.in_tensors(loader.dataset):
            return times[-1]
        # Each epoch starts with a digest, and reads some rows again.
        return times[-1] + starts[-1] / len(loader) + witness.READ_AGAIN_SHARE * times[1]

    with torch.no_grad():
        found = _apart(measure)
    return found if isinstance(found, float) else None
