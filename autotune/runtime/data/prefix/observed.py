"""Sees what a call depends on besides its arguments: files, random numbers, and the outside."""

import functools
import os
import stat
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest.mock import patch

from autotune.runtime import source
from autotune.runtime.data import contents, generators

Stamps = dict[str, tuple[int, ...]]
_NO_DATA = ("/proc/", "/sys/", "/dev/null", source.PACKAGE, source.TORCH)
_CODE = (".py", ".pyc", ".so", "__pycache__")
_READS = {"open", "os.listdir", "os.scandir", "sqlite3.connect"}
_OUTSIDE = {"socket.connect", "socket.sendto", "subprocess.Popen", "os.system"}
_UNEXPLAINED_BYTES = 512  # asking how much was read reads about a hundred
_active: dict[int, list["Observed"]] = {}


class Observed:
    def __init__(self) -> None:
        self.files: Stamps = {}  # as they were before they were read
        self.drew = False
        self.unknown = ""  # what else it depends on, if we cannot follow that


def note(path: Any) -> None:
    watching = _active.get(threading.get_ident())
    if watching and isinstance(path, str | bytes | os.PathLike):
        _active.pop(threading.get_ident())
        try:
            name = os.fsdecode(path)  # a relative one is checked from wherever it is used next
            if not (name.startswith(_NO_DATA) or name.endswith(_CODE) or name in sys.path):
                for each in watching:
                    each.files.setdefault(name, contents.stamp(name))
        finally:
            _active[threading.get_ident()] = watching


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _active:
        return
    if event in _READS and not _is_importing():
        note(arguments[0])
    elif event in _OUTSIDE or (event == "open" and arguments[0] == "/dev/urandom"):
        for each in _active.get(threading.get_ident(), ()):
            each.unknown = "it asks another program or machine"


def _is_importing() -> bool:
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_filename != "<frozen importlib._bootstrap>":
        if source.is_users(frame.f_code.co_filename):
            return False
        frame = frame.f_back
    return frame is not None


_listen = functools.cache(lambda: sys.addaudithook(_audit))
_stat = os.stat


def _noting_stat(path: Any, *arguments: Any, **named: Any) -> os.stat_result:
    """Whether a label's file exists is an input too."""
    if not _is_importing():
        note(path)
    return _stat(path, *arguments, **named)


def _bytes_read() -> int:
    with suppress(OSError), open("/proc/thread-self/io", "rb", buffering=0) as file:
        return int(file.read(200).split()[1])
    return 0


def open_files() -> set[str]:
    """That are open for reading, or mapped, as a database is. Only Linux says."""
    found = set()
    for folder in ("/proc/self/fd", "/proc/self/map_files"):
        for name in os.listdir(folder) if os.path.isdir(folder) else ():
            with suppress(OSError):
                path = os.readlink(f"{folder}/{name}")
                if stat.S_ISREG(_stat(path).st_mode) and ".so." not in path:
                    found.add(path)
    return found


def are_unchanged(files: Stamps) -> bool:
    return all(contents.stamp(path) == tuple(stamp) for path, stamp in files.items())


@contextmanager
def observing(own_generators: Iterable[Any] = (), has_handles: bool = False) -> Iterator[Observed]:
    _listen()
    seen, thread, own = Observed(), threading.get_ident(), list(own_generators)
    states, read = (generators.global_states(), list(map(generators.state, own))), _bytes_read()
    modules = len(sys.modules)
    _active.setdefault(thread, []).append(seen)
    try:
        with generators.counting_fresh() as fresh, patch.object(os, "stat", _noting_stat):
            yield seen
    finally:
        _active[thread].pop()
        if not _active[thread]:
            del _active[thread]
    now = generators.global_states(), list(map(generators.state, own))
    seen.drew = bool(fresh) or now != states
    explained = seen.files or has_handles or len(sys.modules) != modules
    if not explained and _bytes_read() - read > _UNEXPLAINED_BYTES:
        seen.unknown = "it reads a file that we cannot name"
