"""Outlives a search just long enough to end its trial processes, even after `kill -9`.

It runs as a script of its own, reads `+pid` and `-pid` lines, and acts when its input ends.
"""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress


def kill(pid: int) -> None:
    """End a trial process and the loader workers that it started."""
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(pid)], capture_output=True)
    else:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    running: set[int] = set()
    for line in sys.stdin:
        (running.add if line[0] == "+" else running.discard)(int(line[1:]))
    for pid in running:
        kill(pid)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
