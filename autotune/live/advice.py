"""Profiles a few seconds of a long `autotune run`, for the one edit that its last lines suggest."""

import sys
from typing import TYPE_CHECKING

import torch

from autotune._torch import calls
from autotune.hooks.install import TrainingHooks
from autotune.live.account import Account

if TYPE_CHECKING:  # a short run never imports it
    from autotune.profiler.profiler import Profiler
    from autotune.profiles import Profile

_AFTER_S = 4.0  # of the run's steps: a shorter one has more use for its allowance
_PROFILE_S = 2.0
_LONGEST_PROFILE_S = 10.0
_COST_S = 0.1  # to import the profiler, and for its sampler
_TRACING_COST = 6  # in steps, for the three that are traced
# The part of its time that the sampler costs a loop. One that is mostly Python loses the most.
_LEAST_SAMPLING_COST = 0.03
_MOST_SAMPLING_COST = 0.25


class Advice:
    """Takes one profile, once the allowance covers it. The study waits meanwhile."""

    def __init__(self, hooks: TrainingHooks, account: Account, device: torch.device) -> None:
        self._hooks = hooks
        self._account = account
        self._device = device
        self._profiler: Profiler | None = None
        self._profile: Profile | None = None
        self._step_s = 0.0  # before the profile
        self._sampled_from = (0, 0.0)  # the clock's steps and their time, as the tracing ended
        # Whether a profile may yet be started. Python 3.10 gets none, since tracing there rewrites
        # the dictionary that a script took from `locals()`.
        self.is_open = sys.version_info >= (3, 11)

    @property
    def is_watching(self) -> bool:
        return self._profiler is not None

    def start_if_due(self, spare_s: float) -> None:
        """Start the profile, if the run has trained for a while and can pay for it."""
        hooks = self._hooks
        clock = hooks.clock
        if not self.is_open or clock.step_s < _AFTER_S:
            return
        self._step_s = clock.step_s / clock.steps
        most_s = _COST_S + _TRACING_COST * self._step_s + _MOST_SAMPLING_COST * _PROFILE_S
        # A graph hides the modules' calls, and the profiler's patch would have it compiled again.
        if hooks.models.is_on or hooks.steps.is_on or calls.has_compiled():
            self.is_open = False
        elif spare_s > most_s:
            from autotune.profiler.profiler import Profiler

            self.is_open = False
            self._profiler = Profiler(_PROFILE_S, longest_s=_LONGEST_PROFILE_S)
            self._profiler.start(self._device)

    def end_step(self) -> None:
        """Pass a step on to the profiler, and stop that when it is done."""
        assert self._profiler
        if self._profiler.is_tracing:
            self._sampled_from = self._hooks.clock.steps, self._hooks.clock.step_s
        self._profiler.end_step()
        if self._profiler.is_done:
            self.stop()

    def stop(self) -> None:
        """End a profile that is being taken, and charge what it slowed the steps by."""
        profiler = self._profiler
        if profiler is None:
            return
        self._profiler = None
        self._profile = profiler.stop()
        traced_s = max(0.0, profiler.traced_s - profiler.traced_steps * self._step_s)
        self._account.charge(traced_s + self._sampling_cost() * self._profile.samples.total_s)

    def _sampling_cost(self) -> float:
        """Return the part of the sampled steps' time by which they were slower than before."""
        clock = self._hooks.clock
        steps, step_s = self._sampled_from
        sampled_s = clock.step_s - step_s
        slowed = 1 - (clock.steps - steps) * self._step_s / sampled_s if sampled_s else 0.0
        return min(max(slowed, _LEAST_SAMPLING_COST), _MOST_SAMPLING_COST)

    def line(self) -> str:
        """Return the largest finding that needs an edit, or nothing if none is known."""
        if self._profile is None or self._profile.samples.total_s < _PROFILE_S / 2:
            return ""
        from autotune.diagnosis.findings import largest_edit

        finding = largest_edit(self._profile)
        return f"An edit would help: {finding.text}" if finding else ""
