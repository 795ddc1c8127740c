"""Keeps two searches from writing one tuned file."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from autotune.errors import ConfigError
from autotune.machine import cache_folder


def _lock_file(output: Path) -> Path:
    """In the cache folder, since a process that is killed leaves its lock file behind."""
    folder = cache_folder.folder()
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK | os.X_OK):  # as in a container with no home
        return output.with_name(f".{output.name}.lock")
    name = os.fsencode(os.path.normcase(os.path.realpath(output)))
    return folder / f"{hashlib.sha256(name).hexdigest()[:16]}.lock"


@contextmanager
def sole_writer(output: Path) -> Iterator[None]:
    """Hold the right to write this file. The system releases it when a search is killed."""
    lock = FileLock(_lock_file(output), thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise ConfigError(
            f"{output}: another search is writing it. Wait, or choose another file with -o."
        ) from None
    try:
        yield
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()
