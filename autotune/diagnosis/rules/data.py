"""Rules for the time that a loop waits for its batches."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import dropwhile

from autotune import units
from autotune.diagnosis import places
from autotune.diagnosis.case import NOTABLE, Case, Match
from autotune.profiles import FETCH_MODULE, LOADER_MODULE, Line, Profile, Sample, Samples

_LEAST_WAIT = 0.07  # of the loop's time
_LARGE = 0.3  # of the loader's time
_ROW_S = 10e-6  # to index one row of a tensor and to collate it
_CHEAP_ROW_S = 40e-6  # a row that takes no longer has had no real work done on it
_INDEXED_ROW_S = 120e-6  # or than this, where the dataset has no call or operator that could do any
_LEFT_BY_ONE_COPY = 0.1  # of the time of copying the same values one at a time
_REPEATED = 0.9
_WORTH_TELLING = 1.1


def _waiting(profile: Profile) -> Samples:
    return profile.samples.in_phase("data")


def _fetching(profile: Profile) -> Samples:
    """Return the time in which this process reads and collates rows."""
    return _waiting(profile).where(lambda sample: sample.is_in(FETCH_MODULE))


def _asking_line(samples: Samples) -> Line | None:
    """Return the user's line that asks the loader for a batch."""

    def line(sample: Sample) -> list[Line | None]:
        inside = [index for index, frame in enumerate(sample.stack) if frame.is_in(LOADER_MODULE)]
        return [places.users_line(sample.stack[: min(inside, default=None)])]

    return next(iter(places.ranked(samples, line)), None)


def _saved_by_storing(profile: Profile, share: float) -> float:
    """Return what is saved of a share of the time, if the loader then only indexes tensors."""
    rows = profile.trace.row_reads or next(iter(profile.tensors.input_shape), 0)
    return max(0.0, share - rows * _ROW_S / profile.step_s)


def _starts_an_iterator_each_step(profile: Profile) -> bool:
    return profile.trace.calls[LOADER_MODULE, "__iter__"] > 0


def new_iterator(profile: Profile) -> Iterator[Match]:
    """Find a loader whose iterator is made anew for each batch."""
    starting = _waiting(profile) - _fetching(profile)
    if not _starts_an_iterator_each_step(profile) or starting.share < NOTABLE:
        return
    edit = "Call `iter(loader)` once, take each batch with `next`, and renew it when it runs out."
    if profile.trace.has_one_batch:
        edit = "The loader has only one batch, so take it once, before the loop."
    saved = starting.share
    if not _fetching(profile).share:  # what workers read is in no sample, and must still be read
        saved = _saved_by_storing(profile, saved)
    yield Match(
        "new_iterator",
        "Every step makes a new iterator, which shuffles the whole dataset and starts any workers "
        f"again. {edit}",
        starting,
        "starting the DataLoader",
        saved,
        _asking_line(starting),
    )


def restarted_workers(profile: Profile) -> Iterator[Match]:
    """Find workers that are started and stopped for each of many short epochs."""
    starting = profile.samples.where(
        lambda sample: (
            sample.is_in(LOADER_MODULE)
            and sample.is_inside("multiprocessing.process", "start", "join")
        )
    )
    if starting.share >= NOTABLE and not _starts_an_iterator_each_step(profile):
        yield Match(
            "workers_restarted",
            "Each epoch gets new ones. Give the DataLoader `persistent_workers=True`.",
            starting,
            "starting and stopping workers",
            starting.share,
            is_automatic=True,
        )


def list_of_arrays(profile: Profile) -> Iterator[Match]:
    """Find a tensor that is built from a list of NumPy arrays."""
    lines = profile.trace.arrays_in_lists
    building = profile.samples.where(lambda sample: sample.innermost_line in lines)
    if building.share >= NOTABLE:
        yield Match(
            "list_of_arrays",
            "It is given a list of NumPy arrays, which PyTorch copies one number at a time. Join "
            "them first: `torch.from_numpy(np.stack(arrays))`.",
            building,
            "building a tensor",
            building.share * (1 - _LEFT_BY_ONE_COPY),
        )


def pandas_rows(profile: Profile) -> Iterator[Match]:
    """Find a dataset that indexes a DataFrame for each sample."""
    indexing = _fetching(profile).where(
        lambda sample: sample.is_in("pandas") and not sample.is_in("pandas.io")
    )
    if indexing.share >= max(NOTABLE, _LARGE * _fetching(profile).share):
        yield Match(
            "pandas_rows",
            "The dataset asks a DataFrame for each row, and that builds a Series every time. "
            "Convert the columns once, with `to_numpy()`, and index the arrays.",
            indexing,
            "pandas",
            indexing.share,
        )


def wrong_with_workers(case: Case) -> Iterator[Match]:
    """Report workers that deliver other samples than the dataset has."""
    data = case.facts.data
    if data.wrong_with_workers:
        text = f"With workers, your job reads wrong data: {data.no_workers}."
        yield Match("wrong_with_workers", text, is_urgent=True)


def _samplers_part(case: Case) -> float:
    """Return the sampler's part of the loader's time."""
    waiting = _waiting(case.profile)
    if any(sample.stack for sample in waiting):
        drawing = waiting.where(lambda sample: sample.is_in("torch.utils.data.sampler"))
        return drawing.seconds / (waiting.seconds or 1)
    data = case.facts.data
    whole_s = data.sampler_s + data.sample_s + data.collate_s
    if data.in_tensors:  # whose rows were not timed one by one
        whole_s = max(whole_s, case.split.loader_s / case.split.batch_size)
    return data.sampler_s / (whole_s or 1)


def slow_sampler(case: Case) -> Iterator[Match]:
    """Find a sampler that takes much of the loader's time."""
    waiting = _waiting(case.profile)
    part = _samplers_part(case)
    if part > _LARGE and part * waiting.share >= NOTABLE and not case.settings.resident:
        yield Match(
            "slow_sampler",
            f"The sampler takes {part:.0%} of that, which neither a cache nor workers can shorten. "
            "Draw longer epochs, or draw them more cheaply, such as with replacement.",
            waiting,
            "waiting for data",
            part * waiting.share,
            is_general=True,
        )


def reading(case: Case) -> Iterator[Match]:
    """Say why the rows take so long to read."""
    profile = case.profile
    waiting = _waiting(profile)
    if waiting.share < _LEAST_WAIT:
        return
    fetching = _fetching(profile)
    samples = fetching if fetching.share > waiting.share / 2 else waiting
    match = _reading_cause(case, samples)
    data = case.facts.data
    text = match.text
    if data.file_bytes:
        size = units.size(data.file_bytes)
        text = f"Every sample is read from a file and parsed anew: {size} each. {text}"
    if data.hot_lines and not fetching.share:  # the workers' lines are in no sample
        lines = "; ".join(f"{share:.0%} in {line}" for line, share in data.hot_lines)
        text += f" Timed alone, a sample spends {lines}."
    yield replace(match, text=text, samples=samples, is_general=True)


def _is_collating(sample: Sample) -> bool:
    return any("collate" in f"{frame.module}.{frame.function}".lower() for frame in sample.stack)


def _is_in_custom_collate(sample: Sample) -> bool:
    """Return whether a collate function is running that is not PyTorch's own."""
    own = (frame for frame in sample.stack if frame.origin in ("user", "library"))
    return any("collate" in frame.function.lower() for frame in own)


def _is_in_the_dataset(sample: Sample) -> bool:
    """Return whether a fetch is running code of the user's or of a library's."""
    inside = dropwhile(lambda frame: not frame.is_in(FETCH_MODULE), sample.stack)
    return any(frame.origin in ("user", "library") for frame in inside)


def _only_indexes(profile: Profile, samples: Samples, collating: Samples) -> bool:
    """Return whether reading a row is so little work that the cost is in doing it for each."""
    row_s = samples.seconds / profile.steps / profile.trace.row_reads

    def is_working(sample: Sample) -> bool:
        # The trace sees no call of an operator, a NumPy ufunc or a class that is written in C.
        if sample.stack and sample.stack[-1].computes:
            return True
        called = profile.trace.builtins_at(sample)
        return any(not name.startswith("builtins.") for name in called)

    working = (samples - collating).where(is_working)
    return row_s < (_CHEAP_ROW_S if working.seconds > _LARGE * samples.seconds else _INDEXED_ROW_S)


def _reading_cause(case: Case, samples: Samples) -> Match:
    profile = case.profile
    data = case.facts.data
    rows = profile.trace.row_reads
    can_cache = not data.no_cache and "cache" in case.facts.supports.settings
    if case.settings.resident:
        return Match(
            "waiting_for_data", "The samples are cached already.", None, "waiting for data"
        )
    collating = samples.where(_is_collating)
    is_custom = collating.where(_is_in_custom_collate).seconds > samples.seconds / 2
    if is_custom:
        return Match(
            "collation",
            "The collate function runs for every batch. Move what depends on one sample alone into "
            "the dataset, or let workers do it.",
            activity="collating batches",
            saved=_saved_by_workers(case, collating.share),
        )
    is_plain = bool(_fetching(profile).share) and not any(map(_is_in_the_dataset, samples))
    if is_plain and not collating.share:
        return Match(
            "waiting_for_data",
            "The samples need no work, so this is the DataLoader's own cost. Index the tensors "
            "yourself, with the parts of a `torch.randperm`.",
            activity="waiting for data",
        )
    if is_plain or (rows > 1 and not data.random and _only_indexes(profile, samples, collating)):
        return Match(
            "rows_one_by_one",
            "The DataLoader indexes the dataset for every row of every batch, and stacks the rows "
            "again. Index the whole batch at once: give it `batch_size=None` and "
            "`sampler=BatchSampler(...)`, or slice the tensors yourself.",
            activity="reading rows one by one",
            saved=samples.share * (1 - _LEFT_BY_ONE_COPY),
            is_automatic=can_cache,
        )
    if not data.no_cache or profile.tensors.repeated > _REPEATED:
        setting = ", as `cache: memory` does" if can_cache else ""
        return Match(
            "same_preprocessing",
            "The samples never change, yet each is prepared anew in every epoch. Prepare them "
            f"once, and keep the results{setting}.",
            activity="preparing samples",
            saved=_saved_by_storing(profile, samples.share),
            is_automatic=can_cache,
        )
    if data.has_prefix and data.prefix_s is not None:
        part = 1 - data.prefix_s / data.sample_s
        return Match(
            "same_preprocessing",
            f"{part:.0%} of the reading comes before anything random, and is the same in every "
            "epoch. Keep that part, as `cache: prefix` does.",
            activity="preparing samples",
            saved=part * samples.share,
            is_automatic=True,
        )
    if data.random:
        return Match(
            "augmentation",
            f"Each draws random numbers, so it is made anew, in {units.duration(data.sample_s)}. "
            "Add workers, mark what comes before the random part with `@autotune.cached`, or "
            "augment whole batches on the device.",
            activity="preparing samples",
            saved=_saved_by_workers(case, samples.share),
        )
    return Match(
        "waiting_for_data",
        "Do once, before the loop, whatever is the same in every epoch. For the rest, give the "
        "DataLoader more workers.",
        activity="waiting for data",
        saved=_saved_by_workers(case, samples.share),
    )


def _saved_by_workers(case: Case, share: float) -> float | None:
    """Return what more workers save, where that was timed, or where a GPU leaves the cores free."""
    if "workers" in case.tried:
        return max(0.0, 1 - 1 / case.tried["workers"])
    if case.settings.device == "cpu" or case.facts.data.no_workers:
        return None
    present = max(1, case.settings.active_workers)
    return share * max(0.0, 1 - present / max(1, case.facts.cores - 1))


def workers(case: Case) -> Iterator[Match]:
    """Say what more workers would do for a loop that waits for data."""
    if case.settings.resident or _waiting(case.profile).share < 2 * NOTABLE:
        return
    data = case.facts.data
    cores = case.facts.machine.cores
    speed = case.tried.get("workers")
    if data.no_workers:
        yield Match("workers", f"Workers cannot help: {data.no_workers}.", is_fault=False)
    elif data.worker_cores == 1 and cores > 1 and not case.settings.reset_affinity:
        yield Match(
            "workers_on_one_core",
            f"Workers share one core of the {cores} after they fork, so more workers "
            "add nothing. `reset_affinity: true` gives them the job's cores back."
            + case.result("reset_affinity", "With it they load {:.2f}x as fast."),
            is_automatic=True,
        )
    elif speed and speed >= _WORTH_TELLING:
        yield Match("workers", f"With workers the job ran at {speed:.2f}x the speed.")
    elif speed:
        text = f"More workers do not help: they ran at {speed:.2f}x the speed."
        yield Match("workers", text, is_fault=False)
