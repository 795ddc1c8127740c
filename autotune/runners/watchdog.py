"""Outlives a search just long enough to end its trial processes and restore the user's files.

It runs as a script of its own, reads `+pid` and `-pid` lines, and acts when its input ends, which
it does after `kill -9` too. So it imports nothing but the standard library.
"""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

# A larger file that is opened for update is most likely a dataset, mapped and only read.
LARGEST_UPDATED_BYTES = 2**30
_COPY_WAIT_S, _MOST_LISTED = 60, 12


def _stamp(path: str) -> list[int] | None:
    with suppress(OSError):
        found = os.lstat(path)
        return [found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino]
    return None


class Originals:
    """A folder with the files as they were before any trial. The ranks of a node share it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._kept: set[str] = set()
        self._new: set[str] = set()

    def keep(self, path: str, in_place: bool) -> None:
        """If the copy cannot be made, this raises, and so the write does not happen."""
        if path in self._kept:
            return
        copy = self.folder / hashlib.sha256(os.fsencode(path)).hexdigest()
        record = copy.with_suffix(".json")
        try:
            copy.with_suffix(".claim").touch(exist_ok=False)
        except FileExistsError:  # another process is at it
            deadline = time.monotonic() + _COPY_WAIT_S
            while not record.exists() and time.monotonic() < deadline:
                time.sleep(0.01)
        if not record.exists():
            stamp, kind = _stamp(path), "file"
            if stamp is None or os.path.dirname(path) in self._new:
                kind, stamp = "new", None
                self._new.add(path)
            elif os.path.isdir(path) and not os.path.islink(path):
                kind = "folder"
            elif not (os.path.isfile(path) or os.path.islink(path)):
                kind = "special"
            elif in_place and stamp[0] > LARGEST_UPDATED_BYTES:
                kind = "large"
            else:
                shutil.copy2(path, copy, follow_symlinks=False)
            copy.with_suffix(".part").write_text(json.dumps([path, kind, stamp]))
            copy.with_suffix(".part").replace(record)
        self._kept.add(path)

    def changed(self, kind: str) -> list[tuple[str, Path]]:
        """The paths of that kind that are not as they were, each with its copy."""
        records = ((json.loads(file.read_text()), file) for file in self.folder.glob("*.json"))
        return sorted(
            (path, file.with_suffix(""))
            for (path, found, stamp), file in records
            if found == kind and _stamp(path) != stamp
        )

    def restore(self) -> list[str]:
        """What could not be restored, in words."""
        problems = []
        for path, _ in self.changed("folder"):
            with suppress(OSError):
                os.makedirs(path, exist_ok=True)
        for path, copy in self.changed("file"):
            try:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                if os.path.islink(path) or (copy.is_symlink() and os.path.lexists(path)):
                    os.unlink(path)
                shutil.copy2(copy, path, follow_symlinks=False)
            except OSError as error:
                problems.append(
                    f"{path} could not be restored ({error.strerror}). It is in {copy}."
                )
        return problems

    def join(self) -> Path:
        (self.folder / "users").mkdir(mode=0o700, parents=True, exist_ok=True)
        (member := self.folder / "users" / str(os.getpid())).touch()
        return member

    def leave(self, member: Path) -> None:
        """The last to leave restores the files, when no trial can write any more."""
        member.unlink()
        try:
            member.parent.rmdir()
        except OSError:
            return
        if problems := self.restore():
            print(*problems, sep="\n", file=sys.stderr)
        else:
            shutil.rmtree(self.folder, ignore_errors=True)


def kill(pid: int) -> None:
    """End a trial process and the loader workers that it started."""
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(pid)], capture_output=True)
    else:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)


class Watchdog:
    """The search's end of it."""

    def __init__(self, scratch: Path) -> None:
        launch = os.environ.get("TORCHELASTIC_RUN_ID") and f"autotune-originals-{os.getppid()}"
        self.originals = Originals(scratch.with_name(launch or f"{scratch.name}-originals"))
        self.originals.folder.mkdir(mode=0o700, exist_ok=True)
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, scratch, self.originals.join()],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            **own_group(),
        )

    def tell(self, line: str) -> None:
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.write(f"{line}\n".encode())

    def notes(self) -> list[str]:
        def listed(kind: str) -> str:
            paths = [path for path, _ in self.originals.changed(kind)]
            tops = [path for path in paths if os.path.dirname(path) not in paths]
            names = [os.path.relpath(p) if p.startswith(os.getcwd() + os.sep) else p for p in tops]
            more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
            return ", ".join(names[:_MOST_LISTED]) + more

        texts = {
            "file": "Your code changed {} while it was measured. That is undone.",
            "new": "Your code made {} while it was measured. That stays.",
            "large": "Your code changed {} in place. That was too large, and is NOT undone.",
        }
        return [text.format(names) for kind, text in texts.items() if (names := listed(kind))]

    def close(self) -> None:
        """Returns when the files are restored."""
        self.tell("end")  # a process that the caller forked meanwhile may hold the pipe open
        self._process.communicate()


def own_group() -> dict[str, Any]:
    """Arguments for Popen, so that Ctrl-C in the terminal does not reach the process."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"start_new_session": True}


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    running: set[int] = set()
    for line in sys.stdin:
        if line[0] not in "+-":
            break
        (running.add if line[0] == "+" else running.discard)(int(line[1:]))
    for pid in running:
        kill(pid)
    time.sleep(0.2 if running else 0)  # for a write that was under way
    Originals(Path(sys.argv[2]).parents[1]).leave(Path(sys.argv[2]))
    shutil.rmtree(sys.argv[1], ignore_errors=True)
