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


def mean(values: Sequence[float], confidence: float = 0.95, trimmed: bool = False) -> Estimate:
    """With Student's two-sided interval. One value bounds nothing.

    `trimmed` leaves out the highest and the lowest fifth, with Tukey and McLaughlin's interval.
    """
    count = len(values)
    cut = count // 5 if trimmed else 0
    kept = sorted(values)[cut : count - cut]
    middle = statistics.fmean(kept)
    if count < 2 or not math.isfinite(middle):
        return Estimate(middle, -math.inf, math.inf)
    spread = statistics.stdev([kept[0]] * cut + kept + [kept[-1]] * cut)
    error = spread * math.sqrt(count) / len(kept)
    margin = float(stdtrit(len(kept) - 1, (1 + confidence) / 2)) * error
    return Estimate(middle, middle - margin, middle + margin)


def ratio(above: Sequence[float], below: Sequence[float]) -> Estimate:
    """Of measurements taken in pairs, so that a machine's drift cancels."""
    logs = mean([math.log(a / b) for a, b in zip(above, below)], trimmed=True)
    return Estimate(*(math.exp(min(log, 700)) for log in logs))
