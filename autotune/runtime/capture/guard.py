"""Watches the Python values that a recording freezes: attributes, closures and globals."""

import functools
import logging
import types
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain, count
from operator import attrgetter, is_
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from autotune.runtime import private, source
from autotune.runtime.data.fingerprint import GENERATORS
from autotune.runtime.tree import Fixed

_DEPTH = 4  # of plain objects and containers, below a module or a function
_LARGE = 256  # items; beyond that, only a container's length is watched
_OPAQUE = (type, types.ModuleType, logging.Logger, Dataset, DataLoader, Optimizer)
_requires_grad = attrgetter("requires_grad")


class Snapshot:
    """Tells, in C and in microseconds, whether live views still show the very same objects."""

    def __init__(self, views: list[Iterable[Any]]) -> None:
        self._views = views
        self.values = list(chain.from_iterable(views))

    def holds(self) -> bool:
        now = list(chain.from_iterable(self._views))
        return len(now) == len(self.values) and all(map(is_, now, self.values))


class _Names:
    """A live view of some of a namespace."""

    def __init__(self, namespace: dict[str, Any], names: list[str]) -> None:
        self._get, self._names = namespace.get, names

    def __iter__(self) -> Iterator[Any]:
        return map(self._get, self._names)


class _Cells:
    def __init__(self, cells: list[types.CellType]) -> None:
        self._cells = cells

    def __iter__(self) -> Iterator[Any]:
        return iter([cell.cell_contents for cell in self._cells])


def _is_set(cell: types.CellType) -> bool:
    return cell != types.CellType()


class Reach:
    """Everything that some objects and functions can read, as far as Python shows it."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self.views: list[Iterable[Any]] = []
        self.names: list[str] = []  # one for each value in the views
        self.tensors: list[Tensor] = []
        self.arrays: list[np.ndarray] = []
        self.large: list[Any] = []
        self.generators: list[Any] = []
        self.functions: list[types.FunctionType] = []
        self._seen: set[int] = set()
        for name, root in roots.items():
            self._visit(name, root, _DEPTH)

    def _watch(self, prefix: str, keys: Iterable[Any], view: Iterable[Any], depth: int) -> None:
        self.views.append(view)
        named = [(f"{prefix}{key}", value) for key, value in zip(keys, view)]
        self.names += [name for name, _ in named]
        for name, value in named:
            self._visit(name, value, depth)

    def _visit(self, name: str, item: Any, depth: int) -> None:
        if isinstance(item, str | int | float | None) or id(item) in self._seen:
            return
        self._seen.add(id(item))
        if isinstance(item, Tensor):
            self.tensors.append(item)
        elif isinstance(item, np.ndarray):
            self.arrays += [item] * (item.size <= _LARGE)
        elif isinstance(item, GENERATORS):
            self.generators.append(item)
        elif isinstance(item, nn.Module):
            self._module(name, item)
        elif isinstance(item, types.FunctionType):
            self._function(item)
        elif isinstance(item, types.MethodType | staticmethod | classmethod):
            self._visit(name, item.__func__, depth)
            self._visit("self", getattr(item, "__self__", None), depth)
        elif isinstance(item, property):
            self._visit(name, item.fget, depth)
        elif isinstance(item, functools.partial):
            for part in (item.func, item.args, item.keywords):
                self._visit(name, part, _DEPTH)
        elif isinstance(item, type):
            for base in filter(source.is_users_class, item.__mro__):
                self._watch(f"{base.__name__}.", vars(base), vars(base).values(), 2)
        elif depth and not isinstance(item, _OPAQUE):
            self._container(name, item, depth - 1)

    def _container(self, name: str, item: Any, depth: int) -> None:
        if isinstance(item, dict | list | tuple | set) and len(item) > _LARGE:
            self.large.append(item)
        elif isinstance(item, dict):
            self._watch(f"{name}.", item, item.values(), depth)
        elif isinstance(item, list | tuple | set):
            self._watch(f"{name}.", count(), item, depth)
        elif isinstance(getattr(item, "__dict__", None), dict):
            self._watch(f"{name}.", vars(item), vars(item).values(), depth)
            self._visit(name, type(item), depth)

    def _module(self, name: str, module: nn.Module) -> None:
        members = vars(module)
        bookkeeping = (v for k, v in members.items() if k in _BOOKKEEPING and k != "training")
        self._seen.update(map(id, bookkeeping))
        for table in (members.get(key, {}) for key in private.MODULE_TABLES):
            self._watch(f"{name}.", table, table.values(), _DEPTH)
        self._watch(f"{name}.", members, members.values(), _DEPTH)
        self._visit(name, type(module), _DEPTH)

    def _function(self, function: types.FunctionType) -> None:
        code = function.__code__
        cells = {n: c for n, c in zip(code.co_freevars, function.__closure__ or ()) if _is_set(c)}
        if cells:
            self._watch("", cells, _Cells(list(cells.values())), _DEPTH)
        if not source.is_users(code.co_filename):
            return
        self.functions.append(function)
        self._visit(function.__name__, function.__defaults__, _DEPTH)
        read, mentioned = source.names_in(code)
        names = sorted(read & function.__globals__.keys())
        if names:
            self._watch("", names, _Names(function.__globals__, names), _DEPTH)
        for name in names:
            module = function.__globals__[name]
            file = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
            if file and source.is_users(file):
                used = sorted(mentioned & vars(module).keys())
                self._watch(f"{name}.", used, _Names(vars(module), used), _DEPTH)


_BOOKKEEPING = frozenset(vars(nn.Module()))


class Guard:
    """The state of a model and its step at one moment."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self.reach = reach = Reach(roots)
        self._dense = [tensor for tensor in reach.tensors if not tensor.is_sparse]
        self._snapshot = Snapshot(reach.views)
        self._details = self._read_details()

    def _read_details(self) -> list[Any]:
        reach, tensors = self.reach, self._dense
        return [
            *map(Tensor.data_ptr, tensors),
            *map(_requires_grad, tensors),
            *[len(a or ()) + len(b or ()) for a, b in map(private.gradient_hooks, tensors)],
            *map(np.ndarray.tobytes, reach.arrays),
            *map(len, reach.large),
        ]

    def holds(self) -> bool:
        return self._snapshot.holds() and self._read_details() == self._details

    def key(self) -> Hashable:
        """Equal for two moments at which the step would do the same."""
        return *map(Fixed, self._snapshot.values), *self._details

    def difference(self, later: "Guard") -> str:
        """The name of something that differs at the later moment."""
        before = dict(zip(self.reach.names, map(Fixed, self._snapshot.values)))
        after = zip(later.reach.names, map(Fixed, later._snapshot.values))
        return next((f"`{name}`" for name, value in after if before.get(name) != value), "a value")
