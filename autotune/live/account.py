"""What autotune has cost a running script so far, and what it has saved."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from autotune import imports
from autotune.hooks.install import TrainingHooks
from autotune.live.shutdown import Shutdown
from autotune.records import Balance
from autotune.settings import Settings


@dataclass
class _Period:
    """The steps during which one set of settings was the best, in seconds at their own pace."""

    speedup: float
    seconds: float = 0.0
    steps: int = 0

    def saved_s(self, highest: float, plain_step_s: float) -> float:
        """Return the time that these steps have saved, with a speed-up of at most `highest`.

        Steps that have become slower since they were timed save no more than they did then. The
        cause may add as much to a plain step, or may be a cost of the settings themselves.
        """
        speedup = min(self.speedup, highest)
        saved_s = self.seconds * (speedup - 1)
        if not plain_step_s or speedup < 1:
            return saved_s
        return min(saved_s, self.steps * plain_step_s * (1 - 1 / speedup))


class Account:
    """Credits the steps with the gain of the best settings, and charges what trials lose to those.

    Args:
        began: When the process began, by `time.monotonic`.
        starting_s: What autotune took to import and to attach.
    """

    def __init__(self, hooks: TrainingHooks, began: float, starting_s: float) -> None:
        self._hooks = hooks
        self._began = began
        self._starting_s = starting_s
        self.plain_step_s = 0.0  # a step as the script has it, where that is known
        self.saved_elsewhere_s: Callable[[], float] = lambda: 0.0  # by the extras
        self.shutdown = Shutdown()  # known once the script has ended
        self._leader: Settings | None = None
        self._periods = [_Period(1.0)]
        self._saved_filling_s = 0.0
        self._lost_s = 0.0  # signed, so that the noise of level trials cancels
        self._steps = 0
        self._step_s = 0.0

    @property
    def speedup(self) -> float:
        """The speed-up of the steps under the best settings."""
        return self._periods[-1].speedup

    @property
    def is_filling(self) -> bool:
        """Whether a cache has yet to give the speed that was measured for it."""
        loader = self._hooks.loaders.training
        return bool(loader and loader.reader and loader.reader.is_filling)

    def follow(self, leader: Settings, speedup: float) -> None:
        """Credit the coming steps with this gain, and this leader's past steps too."""
        self.update()
        if self._leader not in (None, leader):
            self._periods.append(_Period(speedup))
        self._leader = leader
        self._periods[-1].speedup = speedup

    def update(self) -> None:
        """Book the steps since the last call."""
        clock = self._hooks.clock
        seconds = clock.step_s - self._step_s
        if self.is_filling:
            saved_s = (clock.steps - self._steps) * self.plain_step_s - seconds
            self._saved_filling_s += max(0.0, min(saved_s, seconds * (self.speedup - 1)))
        else:
            self._periods[-1].seconds += seconds
            self._periods[-1].steps += clock.steps - self._steps
        self._steps = clock.steps
        self._step_s = clock.step_s

    def charge(self, lost_s: float) -> None:
        """Book what a trial's steps took more than the leader's would have."""
        self.update()
        self._lost_s += lost_s
        self._periods[-1].seconds = max(0.0, self._periods[-1].seconds - lost_s)

    def balance(self) -> Balance:
        """Book the latest steps, and return the run's cost and savings so far."""
        self.update()
        clock = self._hooks.clock
        # An earlier leader's figure may date from a time of other load.
        highest = max(1.0, self.speedup)
        saved_s = sum(each.saved_s(highest, self.plain_step_s) for each in self._periods)
        saved_s += self._saved_filling_s + self.saved_elsewhere_s()
        # What the script's imports were spared pays for our own first.
        starting_s = self._starting_s - imports.spared_s()
        uncollected_s = max(0.0, -starting_s)
        run_s = time.monotonic() - self._began
        if self.shutdown.is_quick:
            uncollected_s += self.shutdown.collection_s
        elif self.shutdown.collection_s:
            run_s += self.shutdown.collection_s
            uncollected_s = 0.0  # the exit makes up for what the imports left uncollected
        own_s = max(0.0, starting_s) + clock.own_s + self.shutdown.cost_s
        return Balance(
            run_s=run_s,
            cost_s=own_s + max(0.0, self._lost_s),
            saved_s=saved_s + uncollected_s,
            step_share=clock.step_share,
            uncollected_s=uncollected_s,
        )
