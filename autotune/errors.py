"""The two errors and the one warning that reach a user."""

import warnings


class ConfigError(ValueError):
    """A config, a tuned file or an argument is wrong. The message gives the cause and a remedy."""


class WorkloadError(RuntimeError):
    """The user's own job fails as written. The message holds their traceback."""


class AutotuneWarning(UserWarning):
    """Something was turned off, or may not be what the script intends."""


def warn(message: str) -> None:
    warnings.warn(message, AutotuneWarning, stacklevel=2)
