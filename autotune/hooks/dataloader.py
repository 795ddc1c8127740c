"""The loader hook: `DataLoader.__iter__` times each batch, and reads it with the settings."""

import math
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sized
from itertools import chain
from time import perf_counter
from types import FunctionType
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from autotune import _torch
from autotune.hooks import loader_checks, loader_passes
from autotune.hooks.clock import Clock
from autotune.hooks.loader_checks import Check, DatasetChecker, InspectLoader
from autotune.hooks.loader_passes import FORK_S, SPAWN_S, Passes
from autotune.patches import Patches, subclasses
from autotune.records import DataFacts
from autotune.runtime import guest, source, tree
from autotune.runtime.data import copies, gather, stores
from autotune.runtime.data.fingerprint import Fingerprint
from autotune.runtime.data.reader import STEPS_TO_SEE_A_CHANGE, Reader
from autotune.runtime.data.transfer import Stay
from autotune.runtime.data.workers import start_method_of
from autotune.settings import LOADING, WORKERS, Settings

_BATCHES_BESIDE_A_CHECK = 16  # a fixed number, so that runs from one tuned file repeat exactly
_OUTDATED = "the script changed its dataset, which its own persistent workers would never see"
# Of each loader: the line of the user's own code that builds it.
_made_at: "weakref.WeakKeyDictionary[DataLoader[Any], str]" = weakref.WeakKeyDictionary()
# Of each loader with an `__iter__` of its own: whether that reads with no `DataLoader.__iter__`.
_reads_alone: "weakref.WeakKeyDictionary[DataLoader[Any], bool]" = weakref.WeakKeyDictionary()


def _can_change_settings(loader: DataLoader[Any]) -> bool:
    """Return whether a `Reader` can serve this loader's batches, with other settings."""
    plain = _torch.iterates_plainly(loader) and getattr(loader, "in_order", True)
    return plain and not (isinstance(loader.dataset, IterableDataset) or _reads_alone.get(loader))


def _children_s() -> float:
    """Return the CPU time of the child processes that have ended."""
    times = os.times()
    return times.children_user + times.children_system


class WatchedLoader:
    """The record of one of the script's loaders: its own settings, its counts and its checks."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset = loader.dataset
        self.collate_fn = loader.collate_fn
        self.facts: dict[bool, DataFacts] = {}  # by whether workers were tried
        self.inspected_state: Fingerprint | None = None  # the facts hold for this state alone
        self.check: Check | None = None
        self.check_due = math.inf  # the count of batches at which its result is taken
        self.is_written: bool | None = None  # whether the loop changes the dataset in an epoch
        self.reader: Reader | None = None
        self.batches = 0
        self.epochs = 0
        self.start_s = 0.0  # of the latest epoch, to its first batch
        self.trains = True
        self.shapes: list[list[int]] = []
        self.adopt(loader)

    def adopt(self, loader: DataLoader[Any]) -> None:
        """Make this the record of a loader, which may replace another on the same dataset."""
        self.loader = weakref.ref(loader)
        self.wanted: Settings | None = None  # the latest request, before any refusal
        self.can_change = _can_change_settings(loader)
        self.line = _made_at.get(loader, "")  # where the user's own code builds it
        size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        self.own = Settings(
            device="cuda" if loader.pin_memory and torch.cuda.is_available() else "cpu",
            batch_size=size if isinstance(size, int) and size > 0 else 1,
            num_workers=loader.num_workers,
            prefetch_factor=loader.prefetch_factor or None,
            persistent_workers=bool(loader.persistent_workers),
            pin_memory=bool(loader.pin_memory),
        )
        try:
            self.length: float = len(loader) or math.inf
        except (TypeError, NotImplementedError, OverflowError):
            self.length = math.inf
        self.signature = (
            f"{type(self.dataset).__name__} by {type(loader.sampler).__name__}, in batches of "
            f"{self.own.batch_size}, with {loader.num_workers} workers"
        )
        if self.reader:
            self.reader.read_from(weakref.proxy(loader))


class _Batches:
    """A timed iterator of a DataLoader. Like PyTorch's, it goes on after an error."""

    def __init__(self, loaders: "Loaders", watched: WatchedLoader, loader: DataLoader[Any]) -> None:
        self._loaders = loaders
        self._watched = watched
        self._loader = loader
        began = perf_counter()
        self._reader = watched.reader if loaders.reads(watched) else None
        if self._reader:
            self._epoch = self._reader.begin()
            self._batches: Iterator[Any] = self._reader.serve(*self._epoch)
        else:
            self._batches = _torch.iterate(loader)
        watched.epochs += 1
        self._passes = loaders.passes_of(watched, loader)
        self._children_s = _children_s()
        self._has_ended = False
        self._steps = loaders.clock.steps
        self._served_at = perf_counter()
        self._start_s = self._served_at - began
        self._is_first = True

    def __iter__(self) -> Iterator[Any]:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_batches"), name)

    def __next__(self) -> Any:
        guest.reraise_swallowed()
        watched = self._watched
        passes = self._passes
        # A loader's very first batch pays for the model's warm-up too.
        if not self._is_first and self._steps == self._loaders.clock.steps and watched.batches > 1:
            passes.loop_s += perf_counter() - self._served_at
        if watched.batches >= watched.check_due:
            with guest.guard:
                self._loaders.take_check(watched)
        began = perf_counter()
        try:
            batch = next(self._batches)
        except StopIteration:
            self._end(perf_counter() - began)
            raise
        except BaseException as error:
            if not self._recover(error):
                raise
            return next(self)
        took_s = perf_counter() - began
        watched.batches += 1
        passes.batches += 1
        if self._is_first:
            self._is_first = False
            passes.count += 1
            passes.start_s += self._start_s + took_s
            with guest.guard:
                self._loaders.note_start(watched, batch, self._start_s + took_s)
        else:
            passes.wait_s += took_s
            if watched.trains:
                self._loaders.clock.data_s += took_s
        self._steps = self._loaders.clock.steps
        self._served_at = perf_counter()
        return batch

    def _end(self, took_s: float) -> None:
        """Count the wait for the workers to stop."""
        self._steps = -1
        if self._is_first or self._has_ended:
            return
        self._has_ended = True
        self._passes.start_s += took_s
        self._passes.workers_cpu_s += _children_s() - self._children_s
        self._loaders.starts_s += took_s

    def _recover(self, error: BaseException) -> bool:
        """Resume the epoch after an error. Return whether to read the batch again, as written."""
        if not self._reader:
            return False
        order = self._epoch[0]
        assert order
        failed = isinstance(error, Exception) and not guest.signal_exception(error)
        again = failed and self._loaders.drop_changes(self._watched, error)
        if failed and not again and order.taken:
            order.served()
        order.put_back()
        self._batches = self._reader.serve(*self._epoch)
        return again


class _OwnBatches:
    """Times the iterator of a subclass's own `__iter__`, and otherwise stands in for it."""

    __slots__ = ("__weakref__", "_autotune_timing")  # any other attribute is the iterator's
    _autotune_timing: "_OwnEpoch"

    def __init__(self, epoch: "_OwnEpoch") -> None:
        object.__setattr__(self, "_autotune_timing", epoch)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return self._autotune_timing.next_batch()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._autotune_timing.batches, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._autotune_timing.batches, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._autotune_timing.batches.__reduce_ex__(protocol)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._autotune_timing.batches)


class _SizedOwnBatches(_OwnBatches):
    """The stand-in for an iterator that has a length."""

    __slots__ = ()

    def __len__(self) -> int:
        return len(self._autotune_timing.batches)


class _OwnEpoch:
    """One pass of a subclass's own iterator. It is timed unless another loader's hook times it."""

    def __init__(
        self, loaders: "Loaders", loader: DataLoader[Any], batches: Any, start_s: float
    ) -> None:
        self.batches = batches
        self._loaders = loaders
        self._loader: DataLoader[Any] | None = loader  # until the first batch
        self._start_s = start_s
        self._watched: WatchedLoader | None = None

    def next_batch(self) -> Any:
        """Return the iterator's next batch, and count the wait for it."""
        guest.reraise_swallowed()
        loaders = self._loaders
        activity = loaders.activity
        began = perf_counter()
        batch = next(self.batches)
        took_s = perf_counter() - began
        if self._loader is not None:
            loader = self._loader
            self._loader = None
            with guest.guard:
                # A generator calls `super().__iter__()` only now.
                if _reads_alone.setdefault(loader, loaders.activity == activity):
                    self._begin(loader, batch, took_s)
        elif watched := self._watched:
            watched.batches += 1
            if watched.trains and loaders.activity == activity:
                loaders.clock.data_s += took_s
        return batch

    def _begin(self, loader: DataLoader[Any], batch: object, took_s: float) -> None:
        """Start to watch the loader, whose first batch has just come."""
        watched = self._loaders.watch(loader)
        watched.epochs += 1
        watched.batches += 1
        self._loaders.note_start(watched, batch, self._start_s + took_s)
        self._watched = watched


class Loaders:
    """Patches `DataLoader`, keeps a record of each loader, and gives each its settings."""

    def __init__(
        self,
        clock: Clock,
        patches: Patches,
        drop: Callable[[str, str], None],
        inspect_loader: InspectLoader,
    ) -> None:
        self.clock = clock
        self._drop = drop
        self._checker = DatasetChecker(clock, inspect_loader)
        self._patches = patches
        self._iterations = 0  # calls of `DataLoader.__iter__`
        self.starts_s = 0.0  # of all epochs
        self._passes: dict[tuple[str, tuple[Any, ...]], Passes] = {}  # by signature and settings
        self._eval_workers: int | None = None
        self.watched: list[WatchedLoader] = []
        self._changes: dict[str, Any] = {}
        self.may_change = True  # then every epoch has a reader, which can hand it over
        self.trained_on: str | None = None  # the signature of the loaders that get the workers
        self.first_trained: WatchedLoader | None = None
        self.problems: dict[str, str] = {}  # why the training loader did not get a setting

        def iterate(loader: DataLoader[Any]) -> Any:
            timed = None
            self._iterations += 1
            if patches.active and clock.is_trainer():
                with guest.guard:
                    has_own = type(loader).__iter__ is not DataLoader.__iter__
                    if has_own and sys._getframe(1).f_code.co_name == "__init__":
                        _reads_alone[loader] = True  # it keeps one iterator for all its epochs
                    if not _reads_alone.get(loader):
                        watched = self.watch(loader)
                        timed = watched if self.may_change or self.reads(watched) else None
            return _Batches(self, timed, loader) if timed else _torch.iterate(loader)

        def construct(loader: DataLoader[Any], *arguments: Any, **named: Any) -> None:
            plain(loader, *arguments, **named)
            with guest.guard:
                _made_at[loader] = source.users_call(sys._getframe(1))
                self._time_own_iterator(type(loader))

        plain = DataLoader.__init__
        patches.replace(DataLoader, "__init__", construct)
        patches.replace(DataLoader, "__iter__", iterate)
        for kind in subclasses(DataLoader):  # a notebook may have made its loader already
            self._time_own_iterator(kind)

    def _time_own_iterator(self, kind: type) -> None:
        """Wrap the `__iter__` of a subclass, which may never reach `DataLoader.__iter__`."""
        owner = next(each for each in kind.__mro__ if "__iter__" in vars(each))
        own = vars(owner)["__iter__"]
        patches = self._patches
        if owner is DataLoader or not patches.active or patches.has_made(own):
            return
        if not isinstance(own, FunctionType):
            return

        def iterate(loader: DataLoader[Any]) -> Any:
            is_outermost = type(loader).__iter__ is iterate
            if not (is_outermost and self._may_time(loader)):
                return own(loader)
            activity = self.activity
            began = perf_counter()
            batches = own(loader)
            start_s = perf_counter() - began
            with guest.guard:
                if _reads_alone.get(loader, self.activity == activity):
                    proxy = _SizedOwnBatches if isinstance(batches, Sized) else _OwnBatches
                    return proxy(_OwnEpoch(self, loader, batches, start_s))
            return batches

        patches.replace(owner, "__iter__", iterate)

    def _may_time(self, loader: DataLoader[Any]) -> bool:
        """Return whether a subclass's own iterator is to be timed now."""
        if not (self._patches.active and self.may_change and self.clock.is_trainer()):
            return False
        # A wrapper may inherit from DataLoader only to pass for one, and never call its `__init__`.
        return issubclass(type(loader), DataLoader) and "num_workers" in vars(loader)

    @property
    def activity(self) -> tuple[int, float, float]:
        """A value that changes whenever a DataLoader is iterated, or a wait for one is counted."""
        return self._iterations, self.starts_s, self.clock.data_s

    def watch(self, loader: DataLoader[Any]) -> WatchedLoader:
        """Return the record of a loader whose epoch begins, with the present settings."""
        watched = self._find(loader)
        if watched.reader:
            watched.reader.end_epoch()
        watched.wanted = None  # the dataset may have changed
        self._configure(watched)
        return watched

    def passes_of(self, watched: WatchedLoader, loader: DataLoader[Any]) -> Passes:
        """Return the totals to which a pass that begins now belongs."""
        settings = watched.reader.settings if watched.reader else watched.own
        worker_s = FORK_S if start_method_of(loader) == "fork" else SPAWN_S
        new = Passes(watched.own, settings, worker_s)
        passes = self._passes.setdefault((watched.signature, settings.values_of(LOADING)), new)
        passes.may_change &= watched.can_change
        return passes

    def _passes_like(self, signature: str) -> list[Passes]:
        """Return the totals of the loaders with this signature, for each choice of settings."""
        return [each for key, each in self._passes.items() if key[0] == signature and each.count]

    def _evaluations(self) -> Iterator[list[Passes]]:
        """Return the totals of each kind of loader that is not trained on."""
        signatures = {signature for signature, _ in self._passes} - {self.trained_on}
        return map(self._passes_like, sorted(signatures) if self.trained_on else ())

    def suggest_eval_workers(self) -> tuple[int, float] | None:
        """Return a better `eval_workers`, and the seconds that it would have saved so far."""
        return loader_passes.suggest_workers(chain.from_iterable(self._evaluations()))

    @property
    def eval_saved_s(self) -> float:
        """The seconds that `eval_workers` has saved so far, batch for batch."""
        return loader_passes.saved_by_workers_s(self._evaluations())

    def note_start(self, watched: WatchedLoader, batch: object, start_s: float) -> None:
        """Record an epoch's first batch, and how long it took to come."""
        watched.start_s = start_s
        self.starts_s += start_s
        if not self.clock.steps and torch.is_grad_enabled():
            self.first_trained = watched
        if watched.collate_fn is default_collate and not watched.shapes:
            floats = (t for t in tree.tensors(batch) if t.is_floating_point())
            watched.shapes = [list(t.shape[1:]) for t in floats]

    def _find(self, loader: DataLoader[Any]) -> WatchedLoader:
        """Return a loader's record, which is made if there is none.

        A new loader on the dataset of one that is gone takes over its record, and so its cache.
        """
        for watched in self.watched:
            if watched.loader() is loader and watched.dataset is loader.dataset:
                return watched
        gone = [each for each in self.watched if each.loader() in (None, loader)]
        same = [
            each
            for each in gone
            if each.dataset is loader.dataset and each.collate_fn is loader.collate_fn
        ]
        found = same[0] if same else WatchedLoader(loader)
        found.adopt(loader)
        self.watched = [*(each for each in self.watched if each not in gone), found]
        return found

    def can_check_within(self, watched: WatchedLoader, seconds: float) -> bool:
        """Return whether `facts` would take no longer. Asking takes a twentieth of that at most."""
        return loader_checks.can_check_within(watched, seconds)

    def facts(self, watched: WatchedLoader, workers: bool = False) -> DataFacts:
        """Return the facts of the dataset as it is now. With `workers`, those are tried too."""
        facts = self._checker.facts(watched, workers, in_background=False)
        assert facts
        return facts

    def take_check(self, watched: WatchedLoader) -> None:
        """Finish a check that training has gone on beside, and apply what waited for it."""
        watched.check_due = math.inf
        watched.wanted = None
        self._configure(watched)

    def reads(self, watched: WatchedLoader) -> bool:
        """Return whether the loader's next epoch is served by its `Reader`."""
        reader = watched.reader
        changed = reader and (reader.settings != watched.own or reader.holds_the_programs_copy)
        is_waiting = watched.check or watched.check_due < math.inf
        return watched.can_change and bool(self.may_change or changed or is_waiting)

    def configure(self, changes: dict[str, Any]) -> None:
        """Give every loader these changes, and its own values for all other settings."""
        before = self._changes | {"eval_workers": self._eval_workers}
        for name in ("num_workers", "eval_workers"):  # one number may be safe where another is not
            if changes.get(name) not in (None, before.get(name)):
                self.problems.pop(name, None)
        self._changes = {name: value for name, value in changes.items() if name in LOADING}
        self._eval_workers = changes.get("eval_workers")
        for watched in self.watched:
            self._configure(watched)

    def _wanted(self, watched: WatchedLoader, loader: DataLoader[Any]) -> Settings:
        """Return the settings that are asked of a loader, before their safety is checked."""
        changes = {k: v for k, v in self._changes.items() if watched.trains or k == "cache"}
        if not watched.trains and self._eval_workers is not None:
            changes["num_workers"] = self._eval_workers
        settings = watched.own.replace(**changes)
        if settings.pin_memory and torch.cuda.is_available():
            settings = settings.replace(device="cuda")
        if settings.cache != "none" and stores.in_tensors(watched.dataset):
            return settings.replace(cache="memory")  # which copies nothing
        if settings.cache != "none" and gather.can_gather(loader):
            # A `worker_init_fn` is left out only if the workers may be taken away.
            workers = 0 if loader.worker_init_fn else loader.num_workers
            return settings.with_values_from(watched.own, WORKERS).replace(
                cache="memory", num_workers=workers
            )
        return settings

    def _configure(self, watched: WatchedLoader) -> None:
        """Give one loader as much of the wanted settings as is safe."""
        loader = watched.loader()
        watched.trains = self.trained_on in (None, watched.signature)
        if loader is None or not watched.can_change:
            return
        if watched.reader and watched.reader.is_outdated:
            self._refuse(watched, _OUTDATED)
            return
        wanted = self._wanted(watched, loader)
        if wanted == watched.wanted:
            return
        watched.wanted = wanted
        watched.check_due = math.inf
        if watched.reader is None:
            own = watched.own
            watched.reader = Reader(weakref.proxy(loader), own, Stay(), train=False, is_guest=True)
        watched.reader.configure(self._with_safe_workers(watched, loader, wanted))

    def _refuse(self, watched: WatchedLoader, problem: str) -> None:
        """Record why a loader keeps its own number of workers."""
        if watched.trains:
            self.problems["num_workers"] = problem
        elif self._eval_workers is not None:
            self.problems["eval_workers"] = problem
            for passes in self._passes_like(watched.signature):
                passes.may_change = False

    def _with_safe_workers(
        self, watched: WatchedLoader, loader: DataLoader[Any], settings: Settings
    ) -> Settings:
        """Return the settings, with the script's own workers unless a change is known safe."""
        own = watched.own
        count = settings.num_workers
        changes_persistence = count > 0 and settings.persistent_workers != own.persistent_workers
        if count == own.num_workers and not changes_persistence:
            return settings
        is_plain = loader.collate_fn is default_collate and not loader.worker_init_fn
        if not count and is_plain and settings.resident and stores.in_tensors(watched.dataset):
            return settings
        # Before the first step, only an earlier run can have said which loader trains.
        is_early = self.trained_on is not None and not self.clock.steps and not watched.epochs
        facts = self._checker.facts(
            watched, workers=True, in_background=is_early and watched.trains
        )
        if facts is None:
            if count != own.num_workers:  # the same workers can wait for the next epoch
                watched.check_due = _BATCHES_BESIDE_A_CHECK
            return settings.with_values_from(own, WORKERS)
        if problem := loader_checks.why_not_workers(watched, facts, count):
            self._refuse(watched, problem)
            return settings.with_values_from(own, WORKERS)
        # With one batch to an epoch, no change of the dataset can fall into an epoch.
        is_one_batch = watched.epochs > 1 and watched.batches <= watched.epochs
        if not (count or settings.resident or is_one_batch) and watched.is_written is None:
            watched.check_due = watched.batches + STEPS_TO_SEE_A_CHANGE
            return settings.with_values_from(own, WORKERS)
        if changes_persistence and facts.keeps_workers:
            self.problems["persistent_workers"] = facts.keeps_workers
            return settings.replace(persistent_workers=own.persistent_workers)
        return settings

    def drop_changes(self, watched: WatchedLoader, error: BaseException) -> bool:
        """Drop a loader's changed settings after an error, and return whether it had any."""
        assert watched.reader
        changed = watched.reader.settings.changes_from(watched.own).keys() & LOADING
        last = str(error).strip().rpartition("\n")[2]
        reason = f"reading a batch raised {type(error).__name__}: {last:.200}"
        names = changed
        if isinstance(error, copies.NeedsWorkers):
            reason = last
            names = {"num_workers"}
        for name in names:
            is_eval = name == "num_workers" and not watched.trains
            self._drop("eval_workers" if is_eval else name, reason)
        watched.reader.configure(watched.own)
        watched.wanted = None
        return bool(changed)

    @property
    def training(self) -> WatchedLoader | None:
        """The latest loader that is like the first to be trained on."""
        alike = (each for each in reversed(self.watched) if each.signature == self.trained_on)
        return next((each for each in alike if each.loader() is not None), None)

    def free_idle_caches(self) -> None:
        """Free the caches of the loaders whose settings no longer use one."""
        for watched in self.watched:
            if watched.reader and watched.reader.settings.cache == "none":
                watched.reader.cache = None
                watched.reader.prefixed = None
