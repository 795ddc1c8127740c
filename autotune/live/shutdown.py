"""Spares a script the garbage collection at Python's exit, where that has nothing to finalize.

On its way out, Python collects and frees the several hundred thousand objects that importing torch
made, which takes about a second. That matters only to an object with a finalizer, such as a file
that was never closed. So the objects are looked through once, and frozen if none has work left.
"""

import dis
import gc
import inspect
import io
import sys
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress
from types import GeneratorType
from typing import Any, cast

import psutil

from autotune.runtime import source

_SCANS_PER_COLLECTION = 16.0  # what collecting at exit takes, in units of one look at all objects
_FORGETTING = ("RESUME", "LOAD_CONST", "LOAD_FAST", "STORE_ATTR", "RETURN_")  # instructions
_HANDLING = ("PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH")  # the last two until Python 3.10
# nanobind, on which Triton 3.9 is built, prints a page about leaks if its functions outlive Python.
_REPORTS_LEAKS = "nb_func"
_IN_MEMORY = (io.BytesIO, io.StringIO)
_FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)


@dataclass(frozen=True)
class Shutdown:
    """How the process will end.

    Attributes:
        is_quick: Whether the collection can be left out.
        collection_s: An estimate of what it takes.
        cost_s: What finding this out took.
    """

    is_quick: bool = False
    collection_s: float = 0.0
    cost_s: float = 0.0

    def begin(self) -> None:
        """Hide all objects from the collector, if that is safe."""
        if self.is_quick:
            gc.freeze()


def _only_forgets(kind: type) -> bool:
    """Return whether a class's `__del__` does no more than to set plain attributes to constants."""
    code = getattr(inspect.getattr_static(kind, "__del__"), "__code__", None)
    if code is None or inspect.getattr_static(kind, "__setattr__") is not object.__setattr__:
        return False
    if any(
        isinstance(inspect.getattr_static(kind, name, None), property) for name in code.co_names
    ):
        return False
    return all(each.opname.startswith(_FORGETTING) for each in dis.get_instructions(code))


def _may_be_finalized(kind: type) -> bool:
    """Return whether anything can happen when an instance dies, or when what it refers to does."""
    if kind is weakref.ref or kind.__name__ == _REPORTS_LEAKS:
        return True
    has_finalizer = any("__del__" in vars(base) for base in kind.__mro__)
    return has_finalizer and not _only_forgets(kind)


def _standard_streams() -> set[int]:
    """Return the ids of the streams that Python flushes itself, with their buffers."""
    streams = [sys.__stdin__, sys.__stdout__, sys.__stderr__]
    buffers = [getattr(stream, "buffer", None) for stream in streams]
    files = [getattr(buffer, "raw", None) for buffer in buffers]
    return set(map(id, [*streams, *buffers, *files]))


def _has_clean_up(generator: Any) -> bool:
    """Return whether closing a generator may run a `finally`, an `except` or a `with`."""
    code = generator.gi_code
    is_idle = inspect.getgeneratorstate(generator) in (inspect.GEN_CREATED, inspect.GEN_CLOSED)
    if is_idle or code.co_filename.startswith(source.PACKAGE):
        return False
    return any(each.opname in _HANDLING for each in dis.get_instructions(code))


def _has_work_left(value: object) -> bool:
    """Return whether the finalizer of an object that has one could still do anything."""
    if type(value) is weakref.ref:
        code = getattr(value.__callback__, "__code__", None)
        return code is not None and source.is_users(code.co_filename)
    if type(value) is GeneratorType:
        return _has_clean_up(value)
    if type(value) in _FILES:
        return not cast(io.IOBase, value).closed
    return type(value) not in _IN_MEMORY


def _has_open_output() -> bool:
    """Return whether a file or a connection is open that an extension's destructor may flush."""
    process = psutil.Process()
    is_writing = any(file.fd > 2 and file.mode != "r" for file in process.open_files())
    return is_writing or bool(process.net_connections())


def inspect_shutdown() -> Shutdown:
    """Look through the process as it exits. Only Linux says in what mode its files are open."""
    if sys.platform != "linux":
        return Shutdown()
    began = time.perf_counter()
    cpu_began = time.thread_time()
    is_quick = False
    collection_s = 0.0
    # A class may be unhashable, and a stream detached.
    with suppress(TypeError, ValueError, OSError, psutil.Error):
        objects = gc.get_objects()
        kinds = list(map(type, objects))
        collection_s = _SCANS_PER_COLLECTION * (time.thread_time() - cpu_began)
        finalized = set(filter(_may_be_finalized, set(kinds)))
        found = compress(objects, map(finalized.__contains__, kinds))
        streams = _standard_streams()
        has_work = any(_has_work_left(each) for each in found if id(each) not in streams)
        is_quick = not (has_work or _has_open_output())
    return Shutdown(is_quick, collection_s, time.perf_counter() - began)
