"""Describes a group of private torch names, and how to find out whether they still work."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Group:
    """Private names that the same settings need.

    Nothing may look one up unguarded at import, so that a missing name costs only those settings.
    """

    title: str
    names: tuple[str, ...]  # each as `module:attribute`
    self_test: Callable[[], bool]  # quick, and leaves the process and its generators as they were

    def missing_name(self) -> str:
        """Return the first name that this torch lacks, or an empty string."""
        for name in self.names:
            try:
                pkgutil.resolve_name(name)
            except (ImportError, AttributeError):
                return name.replace(":", ".")
        return ""
