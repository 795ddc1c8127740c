"""The two errors and the one warning that reach a user, and the causes of failures."""

import enum
import warnings
from collections.abc import Callable


class ConfigError(ValueError):
    """A config, a tuned file or an argument is wrong. The message gives the cause and a remedy."""


class WorkloadError(RuntimeError):
    """The user's own job fails as written. The message holds their traceback."""


class AutotuneWarning(UserWarning):
    """Something was turned off, or may not be what the script intends."""


class Cause(enum.StrEnum):
    """The causes that some code acts on. It never reads a message to find them."""

    OTHER = enum.auto()
    BAD_CONFIG = enum.auto()
    STATEFUL_DATASET = enum.auto()
    WRONG_WITH_WORKERS = enum.auto()
    NEEDS_GRADIENT = enum.auto()
    UNPICKLABLE = enum.auto()
    NO_HEADROOM = enum.auto()
    NO_COMPILER = enum.auto()
    UNRECORDABLE = enum.auto()
    FAILED_CAPTURE = enum.auto()  # which can leak its memory until the process ends
    OUR_FAULT = enum.auto()
    ANOTHER_RANK = enum.auto()


class Reason(str):
    """Words for the user that carry their cause."""

    cause: Cause

    def __new__(cls, text: str, cause: Cause = Cause.OTHER) -> "Reason":
        reason = super().__new__(cls, text)
        reason.cause = cause
        return reason


class Rejected(Exception):
    """In a trial: the settings ran, but the runtime had to turn one of them off."""


# In a user's script, our warnings are gathered for its end, whatever filters the script has set.
listeners: list[Callable[[str], None]] = []


def warn(message: str) -> None:
    if listeners:
        listeners[-1](message)
    else:
        warnings.warn(message, AutotuneWarning, stacklevel=2)
