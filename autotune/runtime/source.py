"""Tells the user's code from libraries, and finds the line that is running."""

import dis
import functools
import linecache
import os
import sys
import sysconfig
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import torch

import autotune

PACKAGE = os.path.dirname(autotune.__file__) + os.sep
_PLUMBING = (
    os.path.dirname(torch.__file__) + os.sep,
    PACKAGE,
    "<frozen",
    "<string>",
    "<eval_with_key>",
)
_STANDARD = sysconfig.get_path("stdlib")


@functools.cache
def is_users(filename: str) -> bool:
    installed = "site-packages" in filename or "dist-packages" in filename
    return not (installed or filename.startswith((_STANDARD, *_PLUMBING)))


def is_users_class(kind: type) -> bool:
    codes = (getattr(member, "__code__", None) for member in vars(kind).values())
    return any(isinstance(code, types.CodeType) and is_users(code.co_filename) for code in codes)


def place(filename: str, line: int | None) -> str:
    text = linecache.getline(filename, line or 0).strip()
    return f"{os.path.basename(filename)}:{line}" + (f" (`{text:.80}`)" if text else "")


def blame(frames: Iterable[tuple[types.FrameType, int]]) -> str:
    """The innermost line that is the user's, or else a library's, if any. `frames` go outwards."""
    lines = [(frame.f_code.co_filename, line) for frame, line in frames]
    known = [line for line in lines if is_users(line[0])]
    known += [line for line in lines if not line[0].startswith(_PLUMBING)]
    return place(*known[0]) if known else ""


def running_line(inside: types.FrameType) -> str:
    """Among the calls that `inside` has made. Further out is the training loop."""
    frames = traceback.walk_stack(sys._getframe())
    return blame(takewhile(lambda item: item[0] is not inside, frames)) or "the step"


def failing_line(error: BaseException) -> str:
    return blame(reversed(list(traceback.walk_tb(error.__traceback__))))


@contextmanager
def each_line(after: Callable[[str, int], None]) -> Iterator[None]:
    """Call `after(file, line)` when a line of the user's code has run, or has called more of it."""
    last: list[tuple[str, int]] = []

    def follow(frame: types.FrameType, event: str, _: Any) -> Any:
        if event == "call":
            return follow if is_users(frame.f_code.co_filename) else None
        if last:
            after(*last.pop())
        running: types.FrameType | None = frame.f_back if event == "return" else frame
        while running and not is_users(running.f_code.co_filename):
            running = running.f_back
        if running and running.f_trace is follow:
            last.append((running.f_code.co_filename, running.f_lineno))
        return follow

    previous = sys.gettrace()
    sys.settrace(follow)
    try:
        yield
    finally:
        sys.settrace(previous)


@functools.cache
def names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that a function reads, and every name that it mentions."""
    read = {op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"}
    mentioned = set(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            read |= names_in(inner)[0]
            mentioned |= names_in(inner)[1]
    return frozenset(read), frozenset(mentioned)
