"""A search's wall clock. A deadline is a time in seconds since the search began."""

import math
from collections.abc import Callable
from dataclasses import dataclass

_WINDOWS = 180  # about so many measurements fit in a budget
_SHORTEST_WINDOW_S, _LONGEST_WINDOW_S = 0.2, 1.5  # noise rules below, and nothing is gained above
_AMPLE_BATCHES, _AMPLE_S = 60, 0.2  # a measurement that has both is long enough
_LEAST_PATIENCE_S = 60.0
OVERTIME = 1.1  # of the budget, for work without which the result would stay open


@dataclass(frozen=True)
class Budget:
    total_s: float
    clock: Callable[[], float]
    began: float

    @property
    def elapsed_s(self) -> float:
        return self.clock() - self.began

    def left_s(self, until: float) -> float:
        return until - self.elapsed_s

    def part(self, fraction: float, until: float) -> float:
        """The deadline that leaves a stage so much of the time from now to `until`."""
        return self.elapsed_s + fraction * self.left_s(until)

    @property
    def patience_s(self) -> float:
        """The timeout of what must be measured in any case."""
        return max(_LEAST_PATIENCE_S, 2 * self.total_s)

    def advice(self, wanted_s: list[float]) -> str:
        """One budget for all the stages that asked for more time."""
        needed_s = max(self.total_s, self.elapsed_s) + max(wanted_s)
        return f"A budget of {rounded_up(needed_s)} should do."

    def window_s(self, batch_s: float = math.inf) -> float:
        """How long one measurement lasts. A quick job need not spend a large budget."""
        window_s = min(max(self.total_s / _WINDOWS, _SHORTEST_WINDOW_S), _LONGEST_WINDOW_S)
        return min(window_s, max(_AMPLE_S, _AMPLE_BATCHES * batch_s))


def rounded_up(seconds: float) -> str:
    """As a config would have it."""
    if seconds > 7200:
        return f"{math.ceil(seconds / 3600)}h"
    return f"{math.ceil(seconds / 60)}m" if seconds > 60 else f"{math.ceil(seconds / 10) * 10}s"
