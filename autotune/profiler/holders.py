"""Finds the user's variables that hold more and more, and the lines that add to them."""

import dis
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from types import CodeType, ModuleType

import numpy as np
from torch import Tensor, nn

from autotune.profiler import stacks
from autotune.profiles import Holder, Line
from autotune.runtime.autograd_graph import nodes_behind

_DEPTH = 3  # of attributes and items below a variable
_LOOKED_AT = 8  # of a container's latest items, which stand for all
_NAMED_ITEMS = 32  # a dictionary with more is one container, and not a record of named parts
_MANY_GRAPHS = 2.5  # times a step's nodes. A loop may well keep the last step's
_MUCH_BYTES = 2**20
_ADDERS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault"}


@dataclass(frozen=True)
class _Size:
    bytes: int
    is_on_device: bool
    keeps_graph: bool


def _is_users(value: object) -> bool:
    module = sys.modules.get(type(value).__module__)
    return stacks.origin_of(getattr(module, "__file__", None) or "<frozen>") == "user"


def _variables(
    name: str, value: object, depth: int, seen: set[int]
) -> Iterator[tuple[str, object]]:
    """Yield the tensors, arrays and containers that a variable is or has, with their names.

    Nothing here runs the user's code: attributes are read from `__dict__`.
    """
    kind = type(value)
    if id(value) in seen or issubclass(kind, (ModuleType, type, nn.Parameter)):
        return
    seen.add(id(value))
    if isinstance(value, dict) and depth and dict.__len__(value) <= _NAMED_ITEMS:
        for key, item in list(dict.items(value)):
            if type(key) is str:
                yield from _variables(f"{name}[{key!r}]", item, depth - 1, seen)
    elif issubclass(kind, Tensor) or kind in (np.ndarray, list, deque, dict, defaultdict):
        if getattr(value, "maxlen", None) is None:
            yield name, value
    elif depth and _is_users(value) and kind.__dictoffset__:
        for key, item in list(object.__getattribute__(value, "__dict__").items()):
            yield from _variables(f"{name}.{key}", item, depth - 1, seen)


def _arrays_in(value: object, depth: int) -> Iterator[tuple[Tensor | np.ndarray, float]]:
    """Yield some of the tensors and arrays in a value, each with how many it stands for."""
    if type(value) is Tensor or type(value) is np.ndarray:
        yield value, 1.0
    elif depth and type(value) in (list, tuple, deque, dict, defaultdict):
        items = list(value.values()) if isinstance(value, dict) else value
        assert isinstance(items, list | tuple | deque)
        latest = list(islice(reversed(items), _LOOKED_AT))
        for item in latest:
            for array, count in _arrays_in(item, depth - 1):
                yield array, count * len(items) / len(latest)


def _size_of(value: object, step_nodes: int) -> _Size:
    arrays = list(_arrays_in(value, _DEPTH))
    tensors = [array for array, _ in arrays if isinstance(array, Tensor)]
    too_many = round(_MANY_GRAPHS * step_nodes)
    nodes = nodes_behind(tensors, 4 * too_many)
    operations = sum(not hasattr(node, "variable") for node in nodes)
    return _Size(
        bytes=round(sum(_bytes_of(array) * count for array, count in arrays)),
        is_on_device=any(not tensor.is_cpu for tensor in tensors),
        keeps_graph=operations > too_many > 0,
    )


def _bytes_of(array: Tensor | np.ndarray) -> int:
    if isinstance(array, Tensor):
        return array.numel() * array.element_size()
    return array.nbytes


def _lines_adding_to(name: str, code: CodeType) -> Iterator[Line]:
    """Yield the lines that name a variable, and assign to it or add an item to something."""
    for number, instructions in stacks.instructions_by_line(code).items():
        uses = [each.opname for each in instructions if _names(each, name)]
        adds = any(
            each.opname == "STORE_SUBSCR" or any(_names(each, adder) for adder in _ADDERS)
            for each in instructions
        )
        is_assigned = any(use.startswith("STORE") for use in uses) and len(uses) > 1
        if is_assigned or (uses and adds):
            yield Line(code.co_filename, number)


def _names(instruction: dis.Instruction, name: str) -> bool:
    # Since Python 3.13, one instruction can load two variables.
    values = instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)
    return any(type(value) is str and value == name for value in values)


class Holders:
    """Measures the variables of the user's running functions, now and then."""

    def __init__(self) -> None:
        self._sizes: dict[str, list[_Size]] = defaultdict(list)
        self._codes: set[CodeType] = set()

    def measure(self, step_nodes: int) -> None:
        """Add one measurement. `step_nodes` is the size of one step's autograd graph."""
        seen: set[int] = set()
        spaces: list[dict[str, object]] = []
        for frame in stacks.outwards(sys._getframe()):
            if stacks.may_look_into(frame.f_code):
                self._codes.add(frame.f_code)
                spaces += [stacks.variables_of(frame), dict(frame.f_globals)]
        found: dict[str, object] = {}
        for space in spaces:
            for name, value in space.items():
                if not name.startswith("__"):
                    found = dict(_variables(name, value, _DEPTH, seen)) | found
        for name, value in found.items():
            self._sizes[name].append(_size_of(value, step_nodes))

    def growing(self, codes: Iterable[CodeType], executed: frozenset[Line]) -> Iterator[Holder]:
        """Yield those that grew. The line is sought in `codes`, and first among the `executed`."""
        codes = {*codes, *self._codes}
        for name, sizes in self._sizes.items():
            rises = [now.bytes - was.bytes for was, now in pairwise(sizes)]
            is_steady = sum(rise > 0 for rise in rises) >= 2 and min(rises) >= 0
            grown_bytes = sum(rises) if is_steady and sum(rises) > _MUCH_BYTES else 0
            keeps_graph = any(size.keeps_graph for size in sizes)
            if not (grown_bytes or keeps_graph):
                continue
            last_word = name.replace("[", ".").rpartition(".")[2].strip("']")
            lines = [line for code in codes for line in _lines_adding_to(last_word, code)]
            line = max(lines, key=lambda each: (each in executed, each), default=None)
            yield Holder(name, line, keeps_graph, grown_bytes, sizes[-1].is_on_device)
