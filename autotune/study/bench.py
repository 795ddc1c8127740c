"""What every stage works with: the runner, the budget, and a way to tell the user."""

import math
from collections.abc import Callable
from typing import TypeVar

from autotune.config import Job
from autotune.errors import ConfigError, WorkloadError
from autotune.records import Event, Failure
from autotune.trial.probes import Probe
from autotune.trial.runner import Runner

T = TypeVar("T")
_AMPLE_BATCHES, _AMPLE_S = 200, 1 / 3  # a reading that has both is long enough


class Bench:
    def __init__(
        self, job: Job, runner: Runner, emit: Callable[[Event], None], began: float | None = None
    ) -> None:
        self.job, self.config, self.runner, self.emit = job, job.config, runner, emit
        self._began = runner.clock() if began is None else began
        self.budget_s = job.config.budget
        self.window_s = min(max(self.budget_s / 180, 0.2), 1.5)
        self.patience_s = max(60.0, 2 * self.budget_s)  # for what must be measured in any case
        self.reserve_s = 0.0  # for the confirmation
        self.notes: list[str] = []

    @property
    def elapsed_s(self) -> float:
        return self.runner.clock() - self._began

    def left_s(self, share: float) -> float:
        """Until a stage that may run to this share of the budget must end."""
        return min(share * self.budget_s, self.budget_s - self.reserve_s) - self.elapsed_s

    def fit_window(self, batch_s: float) -> None:
        """A quick job gains little from longer readings, so a large budget need not be spent."""
        self.window_s = min(self.window_s, max(_AMPLE_S, _AMPLE_BATCHES * batch_s))

    def stage(self, text: str) -> None:
        self.emit(Event("stage", text))

    def note(self, text: str, at_once: bool = False) -> None:
        if text not in self.notes:
            self.notes.append(text)
            if at_once:
                self.emit(Event("note", text))

    def config_error(self, text: str) -> ConfigError:
        return ConfigError(f"{self.job.source}: {text}" if self.job.source else text)

    def fatal(self, failure: Failure) -> Exception:
        """For a failure of the job as the user wrote it."""
        if failure.bad_config:
            return self.config_error(failure.reason)
        if failure.kind == "rejected":
            return self.config_error(f"baseline: cannot run as it is written: {failure.reason}.")
        advice = " If it is only slow, raise the budget." * (failure.kind == "timeout")
        return WorkloadError(
            f"{failure.details.rstrip()}\n\nThe job fails as it is written, before any tuning: "
            f"{failure.reason.rstrip('.')}.{advice}".lstrip()
        )

    def require(self, probe: Probe[T]) -> T:
        answer = self.runner.run(probe, self.patience_s)
        if isinstance(answer, Failure):
            raise self.fatal(answer)
        return answer


def budget_of(seconds: float) -> str:
    """Rounded up, as a config would have it."""
    if seconds > 7200:
        return f"{math.ceil(seconds / 3600)}h"
    return f"{math.ceil(seconds / 60)}m" if seconds > 60 else f"{math.ceil(seconds / 10) * 10}s"
