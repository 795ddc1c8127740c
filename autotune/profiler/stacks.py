"""Turns Python's frames into plain data."""

import dis
import functools
from collections import defaultdict
from collections.abc import Iterator
from inspect import CO_OPTIMIZED
from types import CodeType, FrameType

from autotune.machine.thread_stack import RawStack
from autotune.profiles import Frame, Line, Origin, Stack
from autotune.runtime import source

_GIVE_LOCALS = frozenset({"locals", "vars"})


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame, and then each of its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    """Return the name of the module whose code a frame runs."""
    return str(frame.f_globals.get("__name__", ""))


def capture(frame: FrameType | None) -> RawStack:
    """Return this thread's stack in a form that is quick to make, and holds no variables."""
    return tuple((each.f_code, each.f_lineno or 0, module_of(each)) for each in outwards(frame))


@functools.cache
def origin_of(filename: str) -> Origin:
    """Return who wrote a file."""
    if filename.startswith(source.PACKAGE):
        return "autotune"
    if filename.startswith(source.TORCH):
        return "torch"
    if source.is_users(filename):
        return "user"
    return "library" if source.is_installed(filename) else "python"


def may_look_into(code: CodeType) -> bool:
    """Return whether this is the user's code, and its variables can be read unnoticed.

    Before Python 3.13, reading or tracing a function's frame rewrites the dictionary that
    `locals()` gave it, which a script may keep as its config.
    """
    if origin_of(code.co_filename) != "user":
        return False
    return not code.co_flags & CO_OPTIMIZED or _GIVE_LOCALS.isdisjoint(code.co_names)


def variables_of(frame: FrameType) -> dict[str, object]:
    """Return a frame's variables, and leave no copy on it that would keep them alive."""
    snapshot = frame.f_locals
    variables = dict(snapshot)
    if frame.f_code.co_flags & CO_OPTIMIZED and type(snapshot) is dict:
        snapshot.clear()
    return variables


def instructions_by_line(code: CodeType) -> dict[int, list[dis.Instruction]]:
    """Return a function's instructions by the number of their line."""
    by_line: dict[int, list[dis.Instruction]] = defaultdict(list)
    starts = dict(dis.findlinestarts(code))
    number = code.co_firstlineno
    for instruction in dis.get_instructions(code):
        number = starts.get(instruction.offset) or number
        by_line[number].append(instruction)
    return by_line


def _computes(instruction: dis.Instruction) -> bool:
    """Return whether an instruction is a call, or an operator other than indexing."""
    name = instruction.opname
    if name in ("BINARY_SUBSCR", "BINARY_SLICE") or instruction.argrepr == "[]":  # Python 3.14's
        return False
    return name.startswith(("CALL", "BINARY_", "INPLACE_", "UNARY_", "COMPARE_"))


@functools.lru_cache(maxsize=4096)
def _computing_lines(code: CodeType) -> frozenset[int]:
    by_line = instructions_by_line(code)
    return frozenset(number for number in by_line if any(map(_computes, by_line[number])))


@functools.lru_cache(maxsize=4096)
def _frame(code: CodeType, number: int, module: str) -> Frame:
    function = getattr(code, "co_qualname", code.co_name)  # new in Python 3.11
    origin = origin_of(code.co_filename)
    computes = origin not in ("torch", "autotune") and number in _computing_lines(code)
    return Frame(Line(code.co_filename, number), module, function, origin, computes)


def resolve(stack: RawStack) -> Stack:
    """Return the frames of a captured stack, from the outermost inwards."""
    return tuple(_frame(*each) for each in reversed(stack))
