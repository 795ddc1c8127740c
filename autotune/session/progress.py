"""What one run of a script leaves for the next, beside the study's journal."""

import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from autotune.errors import ConfigError
from autotune.tuner.lock import sole_writer


class State(BaseModel):
    identity: dict[str, Any] = {}  # of the job, if its study is unfinished
    best: dict[str, Any] = {}
    eager_best: dict[str, Any] | None = None  # once only the recordings are left to try
    trained_s: float = 0.0
    trying: dict[str, Any] = {}  # found here at the start, they have killed the process
    killed: dict[str, Any] = {}


class Progress:
    """Only the run that holds the lock reads or writes it."""

    def __init__(self, tuned: Path | None) -> None:
        self.state, self.problem, self._lock = State(), "", ExitStack()
        self.path = tuned and tuned.with_name(f".{tuned.name}.state")
        self.is_ours, self._pid = False, os.getpid()
        if tuned is None or self.path is None:
            return
        try:
            self._lock.enter_context(sole_writer(tuned))
        except ConfigError:
            self.problem = f"another run is writing {tuned.name}"
            return
        except OSError as error:
            self.problem = f"{tuned} cannot be written: {error.strerror}"
            return
        self.is_ours = True
        with suppress(OSError, ValueError):
            self.state = State.model_validate_json(self.path.read_bytes())
        self.state.killed |= self.state.trying
        self.state.trying = {}

    def save(self) -> None:
        if self.is_ours and self.path and self._pid == os.getpid():
            with suppress(OSError):
                if self.state == State():
                    self.path.unlink()
                else:
                    self.path.write_text(self.state.model_dump_json())

    def release(self) -> None:
        self.is_ours = False
        self._lock.close()
