"""Which cache a script's other datasets get, given the one that was chosen for its training set."""

from typing import Any

from autotune.machine import resources
from autotune.records import DataFacts


def choose(wanted: str, facts: DataFacts, dataset: Any) -> tuple[str, str]:
    """The mode, and why it is `none` if it is."""
    if wanted == "disk" and not facts.in_tensors and hasattr(dataset, "__len__"):
        return wanted, ""
    rows = len(dataset) if hasattr(dataset, "__len__") else 0
    problem = facts.why_not_resident(rows, resources.usable_memory()[1])
    if not problem:
        return "memory", ""
    return (
        ("prefix", "") if facts.has_prefix or (wanted == "prefix" and rows) else ("none", problem)
    )
