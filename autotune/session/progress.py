"""What one run of a script leaves for the next, beside the study's journal."""

import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field

from autotune import documents
from autotune.capabilities import SCRIPT
from autotune.errors import ConfigError, warn
from autotune.settings import Settings
from autotune.tuner.lock import sole_writer


def _valid(changes: dict[str, Any]) -> dict[str, Any]:
    if unknown := changes.keys() - SCRIPT.settings:
        raise ValueError(f"{min(unknown)} is no setting of a script")
    settings = Settings(**changes)
    return {name: getattr(settings, name) for name in changes}


Changes = Annotated[dict[str, Any], AfterValidator(_valid)]


class State(BaseModel):
    identity: dict[str, str] = {}  # of the job, if its study is unfinished
    best: Changes = {}
    eager_best: Changes | None = None  # once only the recordings are left to try
    trained_s: float = Field(default=0.0, ge=0, allow_inf_nan=False)
    trying: Changes = {}  # found here at the start, they have killed the process
    killed: Changes = {}
    next_run: Changes = {}  # to be tried from its first step, on top of the tuned file


class Progress:
    """Only the run that holds the lock reads or writes it."""

    def __init__(self, tuned: Path | None) -> None:
        self.state, self.problem, self._lock = State(), "", ExitStack()
        self.path = tuned and tuned.with_name(f".{tuned.name}.state")
        self.is_ours, self._pid = False, os.getpid()
        if tuned is None or self.path is None:
            return
        try:
            documents.check_writable(tuned)
        except ConfigError:
            self.problem = f"{tuned} cannot be written. Choose another file with --tuned"
            return
        try:
            self._lock.enter_context(sole_writer(tuned))
        except ConfigError:
            self.problem = f"another run is writing {tuned.name}"
            return
        self.is_ours = True
        try:
            self.state = State.model_validate_json(self.path.read_bytes())
        except FileNotFoundError:
            pass
        except (OSError, ValueError):
            warn(f"{self.path.name} is damaged, so the trials of earlier runs are not used.")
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
