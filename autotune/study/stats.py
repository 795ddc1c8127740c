"""Means with their uncertainty."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from scipy.special import stdtrit


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def mean(values: Sequence[float], confidence: float = 0.95) -> Estimate:
    """With Student's two-sided interval. One value bounds nothing."""
    middle, count = statistics.fmean(values), len(values)
    if count < 2 or not math.isfinite(middle):
        return Estimate(middle, -math.inf, math.inf)
    error = statistics.stdev(values) / math.sqrt(count)
    margin = float(stdtrit(count - 1, (1 + confidence) / 2)) * error
    return Estimate(middle, middle - margin, middle + margin)


def ratio(above: Sequence[float], below: Sequence[float]) -> Estimate:
    """Of readings taken in pairs, so that a machine's drift cancels."""
    logs = mean([math.log(a / b) for a, b in zip(above, below)])
    return Estimate(*(math.exp(min(log, 700)) for log in logs))
