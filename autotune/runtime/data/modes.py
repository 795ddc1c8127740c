"""Which cache a script's other datasets get, given the one that was chosen for its training set."""

from typing import Any

from autotune.machine import resources
from autotune.records import CACHE_ROOM, DataFacts


def choose(wanted: str, facts: DataFacts, dataset: Any) -> tuple[str, str]:
    """The mode, and why it is `none` if it is."""
    if facts.no_cache:
        return "none", facts.no_cache
    needed, free = facts.sample_bytes * len(dataset), resources.usable_memory()[1]
    if not facts.in_tensors and needed > CACHE_ROOM * free:
        return (
            "none",
            f"it would take {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB are free",
        )
    return "memory", ""
