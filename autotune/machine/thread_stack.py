"""Reads the stack of another thread, without that thread running while its frames are held.

A frame that is held keeps its variables after its function has returned. They then die late, and
in the wrong thread. torch keeps guards of thread-local state in such variables, as it does while
it prints a tensor, so the other thread's next operations would be dispatched wrongly.

Python can switch threads wherever Python code runs. So the frames are found, read and dropped
within one call, which runs only C.
"""

import ctypes
import gc
import sys
from collections.abc import Iterable
from itertools import accumulate, chain, repeat, takewhile
from operator import attrgetter, methodcaller
from types import CodeType, FrameType
from typing import Any

# For each call, from the innermost outwards: its code, its line, and its module's name.
RawStack = tuple[tuple[CodeType, int, str], ...]

_call = methodcaller("__call__")
# Reading `frame.f_code` would run the process's audit hooks, which are Python code.
_code_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(
    ("PyFrame_GetCode", ctypes.pythonapi)
)


def _collect_if_due() -> None:
    """Collect now, since before Python 3.12 any allocation may do so, and run finalizers."""
    is_due = gc.isenabled() and 0 < gc.get_threshold()[0] < 2 * gc.get_count()[0]
    if is_due and sys.version_info < (3, 12):
        gc.collect(0)


def stack_of(thread_id: int, alongside: Iterable[object] = ()) -> RawStack:
    """Return a thread's stack, which is empty if the thread has ended.

    Args:
        thread_id: As `threading.get_ident` gives it.
        alongside: Is iterated at the same instant, provided that this runs no Python code.
    """
    frames: list[FrameType] = []
    codes: list[CodeType] = []
    places: list[tuple[int | None, dict[str, Any]]] = []
    innermost = map(methodcaller("get", thread_id), map(_call, [sys._current_frames]))
    outwards = takewhile(bool, accumulate(chain(innermost, repeat("f_back")), getattr))
    steps = chain(
        map(frames.append, outwards),
        map(codes.append, map(_code_of, frames)),
        map(places.append, map(attrgetter("f_lineno", "f_globals"), frames)),
        map(_call, [frames.clear]),
        alongside,
    )
    _collect_if_due()
    list(steps)  # the iterators are lazy, so all of the above happens here
    return tuple(
        (code, line or 0, str(names.get("__name__", "")))
        for code, (line, names) in zip(codes, places, strict=True)
    )
