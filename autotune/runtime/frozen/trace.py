"""Follows a call operator by operator, and notes what a cache could not repeat."""

import dis
import functools
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor

from autotune import _torch
from autotune._torch import calls, operators
from autotune._torch.operators import Operator
from autotune.imports import gc_paused
from autotune.runtime import process, source, tree
from autotune.runtime.data import effects, generators
from autotune.runtime.frozen import digests
from autotune.runtime.frozen.batch import modes
from autotune.runtime.frozen.state import ModuleState, is_plain
from autotune.runtime.guest import guard
from autotune.runtime.snapshot import Snapshot

Branches = tuple[bool, ...]  # what a call read from tensors for its `if`s, in order
DRAWS = "it draws random numbers, as dropout does in training mode"
CHANGES_TENSOR = "it changes a buffer or its input, as BatchNorm does in training mode"
CHANGES_STATE = "its call changes an attribute or a global"
_READS_VALUES = "it reads a tensor's values in Python, or makes a shape from them"
_LEAVING_TORCH = {"numpy", "tolist", "data_ptr", "_to_dlpack", "apply_", "map_"}
_OUTSIDE_WORLD = {"time", "io", "_io", "_socket"}
_CLOCKS = {"now", "today", "utcnow", "urandom"}


class _Mode(_torch.TorchDispatchMode):
    """A dispatch mode that does not import Dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes seconds


class _Decided(BaseException):
    """Ends a call early. The module's own `except Exception` must not go on."""


class Peek(_Mode):
    """Runs a call only until it has taken the branches of a known one, or has left them all."""

    def __init__(self, known: Sequence[Branches]) -> None:
        super().__init__()
        self._known = known
        self.branches: Branches = ()

    def __torch_dispatch__(
        self,
        op: Operator,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = op(*args, **kwargs or {})
        if _is_branch(result, args):
            taken = (*self.branches, result)
            self.branches = taken
            if taken in self._known or all(each[: len(taken)] != taken for each in self._known):
                raise _Decided
        return result

    def __exit__(self, kind: Any, error: Any, trace: Any) -> Any:
        super().__exit__(kind, error, trace)
        return kind is _Decided


def _is_branch(result: object, args: object) -> bool:
    """Return whether an operator gave Python a boolean from a tensor, as for an `if`."""
    return type(result) is bool and bool(tree.tensors(args))


@functools.cache
def _why_unsafe(code: CodeType) -> str:
    """Return what one of the user's functions may do that no trace shows."""
    if not source.is_users(code.co_filename):
        return ""
    names = {each.opname for each in dis.get_instructions(code)}
    if any(name.endswith("EXC_MATCH") for name in names):
        return f"`{code.co_name}` catches errors, so one row's could change all the others"
    return CHANGES_STATE if "STORE_GLOBAL" in names else ""


def _is_stdlib(namespace: dict[str, Any]) -> bool:
    return str(namespace.get("__name__")).partition(".")[0] in sys.stdlib_module_names


@dataclass
class _Global:
    """A live view of one name."""

    namespace: dict[str, Any]
    name: str

    def __iter__(self) -> Iterator[object]:
        yield self.namespace.get(self.name)


def _members_of(value: object) -> Iterable[object]:
    """Return a live view of what a container or an object of settings holds."""
    if isinstance(value, list | set):
        return value
    if callable(value) or isinstance(value, ModuleType):
        return ()
    return (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()


class OperatorTrace(_Mode):
    """The trace of one call. A *use* is an operator's reading of a tensor made from the rows.

    With `like`, the call takes that one's branches. `edges` then has digests of each use's first
    and last slice, along the dimension whose size differs from that call's.
    """

    def __init__(
        self,
        state: ModuleState,
        rows: list[Tensor],
        given: list[Tensor],
        like: "OperatorTrace | None" = None,
    ) -> None:
        super().__init__()
        self.problem = ""
        self.operators: list[str] = []
        self.shapes: list[torch.Size] = []  # by use
        self.indexed: list[int] = []  # the sizes of the dimensions in which rows' values pick
        self.edges: list[tuple[bytes, ...]] = []
        self.branches: Branches = ()
        self.is_half = False
        self._state = state
        self.functions: dict[CodeType, dict[str, Any]] = {}  # that ran, with their globals
        self._like = like
        self._existing = set(map(calls.storage_of, (*state.tensors, *given)))
        # By storage: a bit for each use that it was made from, above a bit for the rows themselves.
        self._sources = dict.fromkeys(map(calls.storage_of, rows), 1)

    @contextmanager
    def following(self, device: torch.device) -> Iterator[None]:
        """Trace the block, and set `problem` if it draws, writes out or changes a mode."""
        before = modes()
        drawn = generator_states(device)
        with ExitStack() as stack:
            # Casts that autocast has kept from other calls would pass for unknown tensors.
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            writes = stack.enter_context(effects.watching())
            fresh = stack.enter_context(generators.counting_fresh())
            # The collector's callbacks and finalizers would pass for the module's own calls.
            stack.enter_context(gc_paused())
            stack.enter_context(self)
            stack.callback(sys.setprofile, None)
            sys.setprofile(self._see_python)
            yield
        if fresh or generator_states(device) != drawn:
            self.problem = DRAWS
        elif writes.target:
            self._refuse(f"it writes to {writes.target}")
        elif modes() != before:
            self._refuse(CHANGES_STATE)

    def uses_behind(self, outputs: list[Tensor]) -> list[int]:
        """Note the outputs as last uses, and return all the uses that they were made from."""
        if not self._existing.isdisjoint(map(calls.storage_of, outputs)):
            self._refuse("it returns its input, or a tensor that it holds")
        bits = self._use(outputs)
        if not all(self._sources.get(calls.storage_of(each)) for each in outputs):
            self._refuse("it returns something other than one row for each row of its input")
        return [use for use in range(len(self.shapes)) if (bits >> (use + 1)) & 1]

    def other_globals(self) -> Snapshot:
        """Return the globals that the call could read and the state lacks, such as a library's."""
        views: list[Iterable[Any]] = []
        for code, namespace in self.functions.items():
            if not source.blame([(code.co_filename, 0)]) or _is_stdlib(namespace):
                continue
            for name in source.names_in(code).globals & namespace.keys():
                if (namespace.get("__name__"), name) not in self._state.ambient:
                    views += [_Global(namespace, name), _members_of(namespace[name])]
        return Snapshot(views)

    def _refuse(self, problem: str) -> None:
        self.problem = self.problem or problem

    def _see_python(self, frame: FrameType, event: str, callee: object) -> None:
        """Notice the calls that no operator shows."""
        if event == "call":
            self.functions[frame.f_code] = frame.f_globals
            self._refuse(_why_unsafe(frame.f_code))
        elif event == "c_call":
            name = getattr(callee, "__name__", "")
            is_outside = name in _CLOCKS or getattr(callee, "__module__", "") in _OUTSIDE_WORLD
            if (is_outside or name in _LEAVING_TORCH) and _is_the_modules(frame):
                self._refuse(f"it calls `{name}`, whose result a cache cannot follow")

    def __torch_dispatch__(
        self,
        op: Operator,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if self.problem:
            return op(*args, **kwargs)
        bits = 0
        with guard:
            bits = self._before(op, args, kwargs)
        result = op(*args, **kwargs)
        with guard:
            if _is_branch(result, args):
                return self._branch(result)
            self._after(op, args, kwargs, result, bits)
        return result

    def _before(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
        """Note an operator, and return the bits of the uses that its results are made from."""
        name = str(op)
        self.operators.append(name)
        given = tree.tensors((args, kwargs))
        written = operators.written(op, args, kwargs)
        if op.namespace not in ("aten", "prim", "profiler"):
            self._refuse(f"it calls {name}, which is not one of PyTorch's own operators")
        if "linalg" in name and "norm" not in name:
            self._refuse(f"it calls {name}, whose error for one row it might catch for them all")
        if calls.backward_pass() != -1:
            self._refuse("it runs a backward pass")
        if not all(map(is_plain, given)):
            self._refuse("it uses tensors that are sparse, nested or quantized")
        if not self._existing.isdisjoint(map(calls.storage_of, written)):
            self._refuse(CHANGES_TENSOR)
        if any(isinstance(each, torch.Generator) for each in (*args, *kwargs.values())):
            self._refuse(DRAWS)
        if self.problem or _is_lifted(op) or operators.reads_only_shapes(op):
            return 0
        for storage in map(calls.storage_of, given):
            if storage not in self._sources and storage not in self._existing:
                self._refuse("it reads a tensor that is neither its own nor an argument")
        for dim, index in operators.indices(op, args):
            if self._sources.get(calls.storage_of(index)):
                self.indexed += args[0].shape[dim:][:1]
        return self._use(given)

    def _after(
        self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any], result: Any, bits: int
    ) -> None:
        """Note the uses that an operator's results, and the tensors it wrote, are made from."""
        made = tree.tensors(result)
        if bits and (operators.shape_depends_on_values(op, args) or not (made or result is None)):
            self._refuse(_READS_VALUES)
        read = () if _is_lifted(op) else set(map(calls.storage_of, tree.tensors((args, kwargs))))
        for tensor in (*made, *operators.written(op, args, kwargs)):
            self.is_half |= tensor.dtype in (torch.float16, torch.bfloat16)
            if (storage := calls.storage_of(tensor)) not in self._existing:
                # New memory may have the address of some that was freed.
                earlier = self._sources.get(storage, 0) if storage in read else 0
                self._sources[storage] = earlier | bits

    def _use(self, tensors: list[Tensor]) -> int:
        """Note a use of each tensor that is made from the rows, and return the bits behind them."""
        bits = 0
        for tensor in tensors:
            if sources := self._sources.get(calls.storage_of(tensor)):
                if self._like:
                    self.edges.append(self._edges_of(tensor, self._like))
                self.shapes.append(tensor.shape)
                bits |= sources | (1 << len(self.shapes))
        return bits

    def _edges_of(self, tensor: Tensor, like: "OperatorTrace") -> tuple[bytes, ...]:
        """Return digests of the first and last slice along the batch's dimension, if any."""
        use = len(self.shapes)
        sizes = zip(tensor.shape, like.shapes[use] if use < len(like.shapes) else ())
        along = next((dim for dim, (one, other) in enumerate(sizes) if one != other), None)
        if along is None or not tensor.numel():
            return ()
        return tuple(digests.of_tensors([tensor.select(along, end)]) for end in (0, -1))

    def _branch(self, result: bool) -> bool:
        """Note a branch, and return the way to take: that of `like`, where there is one."""
        if self._like and len(self.branches) < len(self._like.branches):
            result = self._like.branches[len(self.branches)]
        elif not self._state.holds():  # a `Peek` ends the call here
            self._refuse(CHANGES_STATE)
        self.branches = (*self.branches, result)
        return result


def _is_lifted(op: object) -> bool:
    """Return whether the operator brings in a new tensor, as from `torch.tensor`."""
    return op is torch.ops.aten.lift_fresh.default


def _is_the_modules(frame: FrameType) -> bool:
    """Return whether a frame is neither an import's, nor ours while we follow an operator."""
    if frame.f_code.co_filename.startswith(source.PACKAGE):
        return False
    return not effects.is_importing()


def generator_states(device: torch.device) -> tuple[dict[str, bytes], bytes]:
    """Return the states of the global random generators and the device's, for comparing."""
    on_device = process.generator_states(device)[1:]
    return generators.global_states(), digests.of_tensors(on_device)
