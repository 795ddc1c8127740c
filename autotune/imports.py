"""Hooks that run around a module's import, and that pause garbage collection during it."""

import gc
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.machinery import PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any

Around = Callable[[], AbstractContextManager[object]]
# Python 3.12 freezes a few hundred objects. More are the program's, and must stay frozen.
_MOST_FROZEN_BY_PYTHON = 2000
_COLLECTION_OVERHEAD = 0.13  # of an import of torch, torchvision or Transformers
_MANY_OBJECTS = 10_000
_paused_s: list[float] = []  # the CPU time of each import that ran without collection


class _Finder:
    """A finder that has one module's code run inside a context."""

    def __init__(self, name: str, around: Around) -> None:
        self._name = name
        self._around = around
        self._busy = False

    def find_spec(self, name: str, *_: object) -> Any:
        if name != self._name or self._busy:
            return None
        self._busy = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._busy = False
        if spec and spec.loader:
            spec.loader = LoaderAround(spec.loader, self._around)
        return spec


class LoaderProxy:
    """A module loader that passes on whatever a subclass does not override."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class LoaderAround(LoaderProxy):
    """A loader that runs a module's code inside a context."""

    def __init__(self, loader: Any, around: Around) -> None:
        super().__init__(loader)
        self._around = around

    def exec_module(self, module: Any) -> None:
        """Give the module its real loader back, and run it inside the context."""
        module.__loader__ = self._loader
        module.__spec__.loader = self._loader
        with self._around():
            self._loader.exec_module(module)


def when_imported(name: str, then: Callable[[ModuleType], None]) -> None:
    """Call `then` with a module once it is imported, or now if it already is."""

    @contextmanager
    def afterwards() -> Iterator[None]:
        yield
        then(sys.modules[name])

    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, afterwards))


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause garbage collection inside the block.

    This is for imports, whose objects all live on: collecting takes a fifth of torch's start.
    """
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            _resume_collecting()


def _resume_collecting() -> None:
    """Turn collection on again, without a pass over a large import's new objects."""
    is_large = gc.get_count()[0] > _MANY_OBJECTS
    if is_large and gc.get_freeze_count() < _MOST_FROZEN_BY_PYTHON:
        gc.freeze()  # and so into the oldest generation, unexamined
        gc.unfreeze()
    gc.enable()


class _CollectionPauser:
    """A finder that finds nothing, and pauses garbage collection while a library is imported.

    Python holds a lock for each import, and drops it at the end, also after an error. Waiting for
    that wraps no loader, and so adds no frame to a traceback or to a warning.
    """

    def find_spec(self, name: str, path: Any = None, *_: object) -> None:
        lock = _import_lock(name) if gc.isenabled() else None
        spec = PathFinder.find_spec(name, path) if lock else None
        if spec and "-packages" in (spec.origin or ""):  # the user's own modules may even train
            gc.disable()
            finalizer = weakref.finalize(lock, self._resume, time.process_time())
            finalizer.atexit = False

    def _resume(self, began: float) -> None:
        _paused_s.append(time.process_time() - began)
        _resume_collecting()


def _import_lock(name: str) -> object | None:
    """Return the lock of the module's import, if that is under way."""
    reference = getattr(sys.modules.get("_frozen_importlib"), "_module_locks", {}).get(name)
    return reference and reference()


def speed_up_large_imports() -> None:
    """From now on, collect no garbage during the import of an installed library."""
    sys.meta_path.insert(0, _CollectionPauser())


def spared_s() -> float:
    """Estimate how much longer the script's large imports would have taken under `python`."""
    return _COLLECTION_OVERHEAD * sum(_paused_s)
