"""Finds the frozen modules that a script calls, and serves their outputs from memory."""

import math
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median_low
from typing import Any, NamedTuple

import torch
from torch import nn

from autotune import _torch
from autotune._torch import calls, operators
from autotune.hooks.clock import Clock
from autotune.hooks.eligibility import is_debugged
from autotune.hooks.module import Models
from autotune.runtime import support, tree
from autotune.runtime.frozen import digests, trace
from autotune.runtime.frozen.cache import FillProgress, OutputCache, time_when_idle
from autotune.runtime.frozen.state import ModuleState, is_plain
from autotune.runtime.frozen.store import Room
from autotune.runtime.guest import guard

_PATIENCE_STEPS = 64  # for a frozen module to be called
_SAMPLED = 2  # weights, and as many buffers, that the watch looks at
_NONE_FOUND = "no frozen module was called, outside code that is compiled or replayed"
_FOLLOWED = "checkpointing, `torch.func`, a debugger or a hook on all modules follows its calls"
_HIDDEN = "it is called inside a model or a step that is compiled or replayed"


class _Candidate:
    """A module that no gradient has reached, and that no other such module has called."""

    def __init__(self, module: nn.Module, room: Room, is_nested: bool, step: int) -> None:
        self.name = type(module).__name__
        self.weights = list(module.parameters())
        self.cache = OutputCache(room)
        self.is_nested = is_nested  # in a model that is trained
        self.asked = 0  # calls that came to its cache
        self.asked_since = step
        self.was_followed = False  # at its last call
        self.watched_s: dict[int, float] = {}  # by step
        self.doubt = ""  # why the watch expects that it cannot be cached
        self.sample = b""  # a digest of a few of its values, at the last watched call


def _is_followed() -> bool:
    """Return whether something must see this call's own operations."""
    is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    is_watched = is_debugged() or sys.getprofile() is not None or _torch.is_every_step_watched()
    return is_captured or is_watched or calls.is_transformed()


class _Snapshot(NamedTuple):
    """State that a call must leave unchanged if it is to be cached."""

    generators: object
    digest: bytes


def _snapshot(module: nn.Module, device: torch.device) -> _Snapshot:
    """Return the generators' states, and a digest of a few small weights and buffers."""
    groups = (
        sorted(filter(is_plain, g), key=torch.numel)
        for g in (module.parameters(), module.buffers())
    )
    few = [each for group in groups for each in group[:_SAMPLED]]
    return _Snapshot(trace.generator_states(device), digests.of_tensors(few))


class Frozen:
    """Stands in for the calls of frozen modules, to time them or to cache their outputs."""

    def __init__(self, clock: Clock, models: Models, drop: Callable[[str, str], None]) -> None:
        self._clock = clock
        self._models = models
        self._drop = drop
        self.is_on = False
        # Returns the batches in an epoch, which tells how soon inputs should repeat.
        self.epoch_batches: Callable[[], float] = lambda: math.inf
        self._is_watching = False
        self._room = Room()
        self._known: dict[int, tuple[weakref.ref[nn.Module], _Candidate | None]] = {}  # by id
        self._calling = threading.Lock()  # held during a candidate's call
        self._began = 0  # the step at which the search for frozen modules began
        self._reviewed = 0  # the step of the latest review
        self._problem = ""  # the latest reason against a cache, to give if the setting is dropped
        self.saved_s = 0.0  # so far, less all that the caches have cost

    def configure(self, is_on: bool) -> None:
        """Turn the caches on or off. Either change forgets all that they hold."""
        if is_on == self.is_on:
            return
        if is_on and (problem := self._why_unavailable()):
            self._give_up(problem)
            return
        self.is_on = is_on
        self._start(is_watching=False)

    def watch(self) -> None:
        """Time the calls of frozen modules, until `share` is asked."""
        if not (self.is_on or self._why_unavailable()):
            self._start(is_watching=True)

    def share(self, step_s: float) -> float:
        """End the watch. Return the part of a usual step that went to modules that may be cached.

        It needs two whole steps.
        """
        if not self._is_watching:
            return 0.0
        cacheable = [each for each in self._candidates() if not each.doubt]
        steps = range(self._began, max(self._clock.steps, self._began + 1))
        took_s = median_low(sum(each.watched_s.get(n, 0.0) for each in cacheable) for n in steps)
        self._start(is_watching=False)
        return min(1.0, took_s / step_s) if step_s > 0 else 0.0

    def finalize(self) -> None:
        """End a watch that is still going on."""
        if self._is_watching:
            self._start(is_watching=False)

    def _why_unavailable(self) -> str:
        """Return why this process can cache no module, or an empty string."""
        if problem := support.why_no_recording() or support.why_broken(operators.GROUP):
            return problem
        return "" if self._models.patches.active else "modules' calls are no longer followed"

    def _start(self, is_watching: bool) -> None:
        """Forget all modules, and free their caches."""
        self._is_watching = is_watching
        self._known.clear()
        self._began = self._clock.steps
        self._reviewed = self._clock.steps
        self._models.stand_in_for = self._stand_in_for if self.is_on or is_watching else None
        if self.is_on:
            self._problem = ""

    def _give_up(self, problem: str) -> None:
        self._problem = problem
        self._drop("cache_frozen", problem)

    def _candidates(self) -> list[_Candidate]:
        return [each for _, each in list(self._known.values()) if each]

    def _still_cacheable(self) -> list[_Candidate]:
        return [each for each in self._candidates() if not each.cache.problem]

    def _review(self) -> None:
        """Turn the setting off if no module is left that it could serve."""
        steps = self._clock.steps
        self._reviewed = steps
        models = self._models
        for each in self._still_cacheable():
            if steps - each.asked_since < _PATIENCE_STEPS:
                continue
            may_be_hidden = models.coverage.replayed or (each.is_nested and models.is_on)
            if (may_be_hidden or each.was_followed) and each.asked < _PATIENCE_STEPS / 2:
                each.cache.give_up(_FOLLOWED if each.was_followed else _HIDDEN)
                self._problem = f"{each.name}: {each.cache.problem}"
            each.asked = 0
            each.asked_since = steps
        has_failed = bool(self._candidates())
        if not self._still_cacheable() and (has_failed or steps - self._began > _PATIENCE_STEPS):
            self._give_up(self._problem or _NONE_FOUND)

    def _stand_in_for(self, module: nn.Module) -> Callable[..., Any] | None:
        """Return what to call in a module's place, or None for the module itself."""
        if self._calling.locked():
            return None
        known = self._known.get(id(module))
        is_due = self.is_on and self._clock.steps != self._reviewed
        if (known and known[1] is None and not is_due) or not self._clock.is_trainer():
            return None
        with guard:
            if is_due and self._clock.steps > self._began + 1:
                self._review()
            if self._models.stand_in_for and (candidate := self._candidate_for(module)):
                return partial(self._call, candidate, module)
        return None

    def _candidate_for(self, module: nn.Module) -> _Candidate | None:
        """Return a module's record, or None if it has no weights or turns out to be trained."""
        key = id(module)
        if key not in self._known:
            gone = weakref.ref(module, lambda _: self._known.pop(key, None))
            found = None
            if self._may_be_frozen(module):
                found = _Candidate(
                    module, self._room, is_nested=self._models.is_inside, step=self._clock.steps
                )
            self._known[key] = gone, found
        gone, found = self._known[key]
        if found and torch.is_grad_enabled() and any(w.requires_grad for w in found.weights):
            self._known[key] = gone, None
            self._problem = f"{found.name}: it is trained"
            if self.is_on:
                self._began = self._clock.steps
            return None
        return found

    def _may_be_frozen(self, module: nn.Module) -> bool:
        """Return whether it has weights, and none of them is being trained."""
        has_weights = False
        for weight in module.parameters():
            has_weights = True
            if weight.requires_grad and (
                torch.is_grad_enabled()
                or weight.grad is not None
                or any(weight in each.state for each in self._clock.optimizers)
            ):
                return False
        return has_weights

    def _call(
        self,
        candidate: _Candidate,
        module: nn.Module,
        arguments: Sequence[Any],
        named: dict[str, Any],
    ) -> Any:
        """Make a candidate's call: timed during the watch, and otherwise through its cache."""

        def usual(arguments: Sequence[Any], named: dict[str, Any]) -> Any:
            return nn.Module.__call__(module, *arguments, **named)

        def eager(arguments: Sequence[Any], named: dict[str, Any]) -> Any:
            was_inside = self._models.is_inside
            self._models.is_inside = True
            try:
                return usual(arguments, named)
            finally:
                self._models.is_inside = was_inside

        if not self._calling.acquire(blocking=False):  # another thread has come between
            return usual(arguments, named)
        cache = candidate.cache
        saved_s = cache.saved_s
        try:
            candidate.was_followed = _is_followed()
            if cache.problem or candidate.doubt or candidate.was_followed:
                return usual(arguments, named)
            candidate.asked += 1
            if self._is_watching:
                return self._timed(candidate, module, usual, (arguments, named))
            now = FillProgress(self._clock.steps, self.epoch_batches())
            result = cache.call(module, usual, eager, (arguments, named), now)
            self.saved_s += cache.saved_s - saved_s
            if cache.problem:
                self._problem = f"{candidate.name}: {cache.problem}"
            return result
        finally:
            self._calling.release()

    def _timed(
        self, candidate: _Candidate, module: nn.Module, usual: Callable[..., Any], given: Any
    ) -> Any:
        """Time a call, and note the reasons against a cache that are cheap to see."""
        before = None
        with guard:
            before = _snapshot(module, candidate.weights[0].device)
            began = time_when_idle(given)
        result = usual(*given)
        with guard:
            if before is None:
                return result
            took_s = time_when_idle(given) - began
            after = _snapshot(module, candidate.weights[0].device)
            step = self._clock.steps
            if not candidate.sample and (problem := ModuleState(module).problem):
                candidate.doubt = problem
            elif after.generators != before.generators:
                candidate.doubt = trace.DRAWS
            elif after.digest != before.digest:
                candidate.doubt = trace.CHANGES_TENSOR
            elif candidate.sample not in (b"", before.digest):
                candidate.doubt = "its weights keep changing"
            elif not any(each.requires_grad for each in tree.tensors(result)):
                candidate.watched_s[step] = candidate.watched_s.get(step, 0.0) + took_s
            candidate.sample = after.digest
        return result
