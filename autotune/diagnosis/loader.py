"""Findings about the loader: which of its parts takes the time, and what would shorten that."""

from collections.abc import Iterator

from autotune.diagnosis.case import MOST_GAIN, Case, spell_time

_LARGE = 0.3  # of the loader's time
_WORTH_TELLING = 1.1
_MUCH_GROWTH_BYTES = 1024  # for each sample: a quarter of a page


def _gain(case: Case, share: float) -> str:
    """If so much of the loader's time went."""
    split = case.split
    left_s = max(split.total_s - share * split.loader_s, split.step_s + split.copy_s)
    if (gain := split.total_s / left_s) > MOST_GAIN:
        return f", for more than {MOST_GAIN:.0f}x"
    return f", for up to {gain:.1f}x" if gain >= _WORTH_TELLING else ""


def _parts(case: Case) -> Iterator[str]:
    data, cached = case.facts.data, case.settings.cache != "none"
    parts = {"sampler": data.sampler_s, "reading": data.sample_s, "collation": data.collate_s}
    if data.in_tensors:  # whose rows were not timed one by one
        parts["reading"] = max(0, case.split.loader_s / case.split.batch_size - sum(parts.values()))
        parts["reading"] += data.sample_s
    if cached or not (total_s := sum(parts.values())):
        return
    sampler, reading, collation = (seconds / total_s for seconds in parts.values())
    yield (
        f"Of the loader's time, the sampler takes {sampler:.0%}, reading {reading:.0%} and "
        f"collation {collation:.0%}."
    )
    if sampler > _LARGE:
        yield (
            "Neither a cache nor workers can shorten the sampler's part. Draw longer epochs, or "
            f"draw them more cheaply, such as with replacement{_gain(case, sampler)}."
        )
    if collation > _LARGE and not data.in_tensors:
        yield "The collate function runs for every batch. Move its work into `__getitem__`."
    if data.file_bytes:
        yield (
            f"Every sample is read from a file and parsed anew: {data.file_bytes / 1024:,.0f} KiB "
            f"and {spell_time(data.sample_s)} each."
        )
    if not data.no_cache and reading + collation > _LARGE:
        removed = reading + (0 if data.ragged else collation)
        yield (
            "The samples never change, yet each is fetched anew in every epoch. Use "
            f"`cache: memory`{_gain(case, removed)}."
        )
    elif data.has_prefix and data.prefix_s is not None:
        removed = 1 - data.prefix_s / data.sample_s
        yield (
            f"{removed:.0%} of the reading comes before anything random, and is the same in every "
            f"epoch. Use `cache: prefix`{_gain(case, reading * removed)}."
        )
    elif data.random:
        yield (
            f"Random augmentation on the CPU takes {spell_time(data.sample_s)} a sample. Add "
            "workers, mark what comes before the random part with `@autotune.cached`, or augment "
            "whole batches on the device."
        )
    if data.hot_lines:
        lines = "; ".join(f"{share:.0%} in {line}" for line, share in data.hot_lines)
        yield f"The time to read a sample goes to these lines: {lines}."


def _workers(case: Case) -> Iterator[str]:
    data, cores = case.facts.data, case.facts.machine.cores
    if data.no_workers:
        yield f"Workers cannot help: {data.no_workers}."
    elif data.worker_cores == 1 and cores > 1 and not case.settings.reset_affinity:
        yield (
            f"Workers share one core of the {cores} after they fork, so more workers "
            "add nothing. `reset_affinity: true` gives them the job's cores back."
            + case.result("reset_affinity", "With it they load {:.2f}x as fast.")
        )
    elif case.tried.get("workers", 0) >= _WORTH_TELLING:
        yield f"With workers the job ran at {case.tried['workers']:.2f}x the speed."
    elif "workers" in case.tried:
        yield f"More workers do not help: they ran at {case.tried['workers']:.2f}x the speed."


def findings(case: Case) -> Iterator[str]:
    data = case.facts.data
    if data.wrong_with_workers:
        yield f"With workers, your job reads wrong data: {data.no_workers}."
    if case.data_matters:
        yield from _parts(case)
        yield from _workers(case)
    if case.settings.active_workers and data.worker_growth_bytes > _MUCH_GROWTH_BYTES:
        yield (
            f"Each worker's memory grows by {data.worker_growth_bytes / 1024:.1f} KiB a sample, "
            "since it copies every page of Python objects that it reads. Keep the records in "
            "NumPy or Arrow arrays."
        )
