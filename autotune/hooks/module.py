"""The model hook: `nn.Module.__call__` gives each model autocast, a layout and the compiler.

A model is any module with weights that the program calls itself. Nothing is kept on it, so its
copies, pickles and `state_dict` are the script's own.
"""

import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.utils.weak import WeakIdKeyDictionary

from autotune._torch import calls
from autotune.errors import Cause, Reason
from autotune.hooks import eligibility
from autotune.hooks.clock import Clock
from autotune.hooks.eligibility import Model
from autotune.hooks.evaluation import EvalSettings, Evaluation
from autotune.patches import Patches
from autotune.runtime import process, source, support
from autotune.runtime.forward.layout import count_convolutions
from autotune.runtime.forward.plan import OWN_PRECISION, Plan
from autotune.runtime.forward.shapes import shapes_of
from autotune.runtime.guest import guard
from autotune.settings import RECORDED, Settings

if TYPE_CHECKING:  # it imports Dynamo, which a script may never need
    from autotune.runtime.forward.engine import Forward

_MOST_MODELS = 64  # of different shapes. A program with more makes new ones all the time
_TOO_MANY = "the script keeps making models of new shapes"
_FIRST_OR_RARE = "the first calls, and those with a rare shape, run as written"
_EVALUATED = "evaluation and frozen models keep their precision"
_NOT_REPLAYED = "those steps were not replayed"
_WAITING = "those steps ran while the replay was being compiled or checked"
_OUTSIDE_STEP = "it is called outside the lines that are replayed"
_NO_GRAPH = "those calls were being checked, or Dynamo found no graph in them that could be changed"
_NO_SCALER = "fp16 needs a gradient scaler, which is never added to a script"
_SYNC_EVERY = 16  # evaluation calls, of which one is waited for to learn what a GPU takes for it
_CALLS_BEFORE_SUSPENDING = 32  # of evaluation, with no training between them


class _Inspected(NamedTuple):
    """What was found of a module at its first call."""

    model: Model | None
    is_frozen: bool
    reference: weakref.ref[nn.Module]  # its callback forgets all this


class _Moment(NamedTuple):
    """A time, and what evaluation had come to by then."""

    time_s: float = 0.0
    seconds: float = 0.0
    calls: int = 0


@dataclass
class Coverage:
    """What became of the models' calls while one choice of settings was in force."""

    calls: int = 0
    reached: int = 0
    compiled: int = 0
    replayed: int = 0
    not_replayed: int = 0
    missed: Counter[tuple[Model, str]] = field(default_factory=Counter)  # with the reason

    def copy(self) -> "Coverage":
        """Return a snapshot of the counts."""
        return replace(self, missed=self.missed.copy())

    def since(self, earlier: "Coverage") -> "Coverage":
        """Return what has been counted since an earlier snapshot."""
        return Coverage(**{k: value - getattr(earlier, k) for k, value in vars(self).items()})


_attached: Any = None  # the Models whose patch is in place


def _replacement_for(plain: Callable[..., Any]) -> Callable[..., Any]:
    """Return the new `__call__`. Dynamo reads it too, and must find nothing but `plain` in it."""

    def call(module: nn.Module, /, *arguments: Any, **named: Any) -> Any:
        if is_dynamo_compiling():
            return plain(module, *arguments, **named)
        callback = calls.dynamo_callback()
        is_idle = callback is None and _attached.is_inside and not _attached.stand_in_for
        if is_idle or is_compiling():  # every layer's call comes here, so the usual case is first
            pass
        elif callback is not None:
            if entry := _attached.entry_for_layer(module):
                return entry(plain, (module, *arguments), named)
        elif _attached.stand_in_for and (stand_in := _attached.stand_in_for(module)):
            return stand_in(arguments, named)
        elif not _attached.is_inside:
            return _attached.call_outermost(plain, module, arguments, named)
        return plain(module, *arguments, **named)

    calls.hide_from_dynamo(call)
    calls.hide_from_dynamo(Models.entry_for_layer, with_callees=True)
    return call


class Models:
    """Patches `nn.Module.__call__`, and makes each call of a model with the settings for it.

    Attributes:
        all: The models that have been called, by class and shapes of weights.
        is_inside: Whether a model's call is running, so that further calls are of its layers.
        script_casts: Whether the script's training uses autocast itself.
    """

    def __init__(
        self, clock: Clock, drop: Callable[[str, str], None], evaluation: Evaluation
    ) -> None:
        self.evaluation = evaluation
        self._clock = clock
        self._drop = drop
        self._plan = Plan()
        self._known: dict[
            int, _Inspected
        ] = {}  # by `id`, which is far quicker than a weak dictionary
        self._phase_start = _Moment()  # of the latest run of evaluation calls
        self._suspended: _Moment | None = None  # when the patch was taken off
        self._is_recorded = False  # whether training has a setting that is counted in `coverage`
        self._layers: Any = WeakIdKeyDictionary()  # what `entry_for_layer` has found
        self._running: Forward | None = None  # the engine, during a call through it
        self._coverages: dict[Hashable, Coverage] = defaultdict(Coverage)
        self.is_inside = False
        self._has_stepped = False
        self.all: dict[Hashable, Model] = {}
        self.calls = 0
        self.coverage = self.coverage_of(Settings())
        self.engine: Forward | None = None
        self.evaluator: Forward | None = None  # the engine for `eval_compile`
        self.script_casts = False
        self.training_line: tuple[str, int] | None = None  # that calls a model in the first step
        # While lines run as written for which a replay may yet stand in: the models that they call.
        self.in_region: list[Model] | None = None
        self.replay_waits = False  # for the compiler, or for a check
        self.before_step: Callable[[], None] = lambda: None
        # Returns what is to be called in a module's place, with its arguments, or else None.
        self.stand_in_for: Callable[[nn.Module], Callable[..., Any] | None] | None = None
        self.patches = Patches()
        if not support.why_no_recording():
            self._patch()

    @property
    def is_on(self) -> bool:
        return bool(self._plan)

    @property
    def preparations(self) -> int:
        return self.engine.preparations if self.engine else 0

    def coverage_of(self, settings: Settings) -> Coverage:
        """Return the counts of the calls that were made under these settings."""
        return self._coverages[settings.replace(tf32=settings.tf32 or None).values_of(RECORDED)]

    def configure(self, settings: Settings) -> None:
        """Make the calls that follow with these settings."""
        self._resume_patch()
        self._plan = Plan.of(settings)
        self._is_recorded = bool(self._plan) or settings.is_replayed
        self.coverage = self.coverage_of(settings)
        self.in_region = None

    def count_replay(self, models: list[Model]) -> None:
        """Count the calls of these models, for which a replay has stood in."""
        self.evaluation.end_phase()
        count = len(models) or 1
        self.calls += count
        self.coverage.calls += count
        self.coverage.reached += count
        self.coverage.compiled += count
        self.coverage.replayed += count

    def after_backward(self, loss: object) -> None:
        """Note that a backward pass has ended, and let the engine judge its precision by `loss`."""
        self.in_region = None
        self._resume_patch()
        if self.engine:
            self._has_stepped = True
            with guard:
                self.engine.after_backward(loss)

    def close(self) -> None:
        """Give `nn.Module` its own call back."""
        self._plan = Plan()
        self.evaluation.trial = None
        self.evaluation.release()
        self.patches.undo()

    def _patch(self) -> None:
        global _attached
        _attached = self
        self.patches.replace(nn.Module, "__call__", _replacement_for(nn.Module.__call__))

    def _suspend_patch(self) -> None:
        """Take the patch off until the next backward pass, so that a long rollout costs nothing."""
        is_needed = self.evaluation.is_on or self.stand_in_for or not self._clock.steps
        if not is_needed and self.patches.has_made(nn.Module.__call__):
            self._suspended = _Moment(perf_counter(), self.evaluation.seconds)
            self.patches.undo()
            self.patches.active = True

    def _resume_patch(self) -> None:
        """Put the patch back. Evaluation counts as having gone on at the pace that it had."""
        if (suspended := self._suspended) and self.patches.active:
            self._suspended = None
            phase = self._phase_start
            share = (suspended.seconds - phase.seconds) / (suspended.time_s - phase.time_s)
            self.evaluation.seconds += share * (perf_counter() - suspended.time_s)
            self.evaluation.end_phase()
            self._patch()

    def call_outermost(
        self,
        plain: Callable[..., Any],
        module: nn.Module,
        arguments: tuple[Any, ...],
        named: dict[str, Any],
    ) -> Any:
        """Call a module that no model has called."""
        known = None
        if self.patches.active and self._clock.is_trainer():
            known = self._known.get(id(module)) or self._inspect(module)
        if known is None or (model := known.model) is None:
            return plain(module, *arguments, **named)
        evaluation = self.evaluation
        self.is_inside = True
        try:
            is_evaluated = self.in_region is None and (
                not torch.is_grad_enabled()
                or (known.is_frozen and not eligibility.needs_gradients(module, (arguments, named)))
            )
            if is_evaluated and not model.problem:
                return self._evaluate(plain, model, module, arguments, named)
            if evaluation.in_phase:
                evaluation.end_phase()
            return self._call_as_planned(plain, model, module, arguments, named)
        finally:
            self.is_inside = False

    def _call_as_planned(
        self,
        plain: Callable[..., Any],
        model: Model,
        module: nn.Module,
        arguments: tuple[Any, ...],
        named: dict[str, Any],
    ) -> Any:
        """Make a call with the settings for training."""
        engine = None
        with guard:
            engine = self._engine_for(model, module, (arguments, named))
        if engine is None:
            return plain(module, *arguments, **named)
        coverage = self.coverage
        served = engine.served
        compiled = engine.compiled
        try:
            return self._call_engine(engine, model, module, arguments, named)
        finally:
            coverage.reached += engine.served > served
            coverage.compiled += engine.compiled > compiled
            if engine.served == served:
                coverage.missed[model, _NO_GRAPH] += 1

    def _evaluate(
        self,
        plain: Callable[..., Any],
        model: Model,
        module: nn.Module,
        arguments: tuple[Any, ...],
        named: dict[str, Any],
    ) -> Any:
        """Make a call that needs no gradients, and time it. Rollouts make very many."""
        evaluation = self.evaluation
        trial = evaluation.trial
        way = trial.choose() if trial else evaluation.way
        threads = evaluation.threads
        if way.eval_threads != threads.count:
            with guard:
                threads.switch(way.eval_threads)
        if not evaluation.in_phase:
            evaluation.in_phase = True
            evaluation.phases += 1
            self._phase_start = _Moment(perf_counter(), evaluation.seconds, evaluation.calls)
        evaluation.calls += 1
        if model.convolutions > evaluation.convolutions:
            evaluation.convolutions = model.convolutions
        device = model.device
        evaluation.device = device
        waits = device and (
            trial or (evaluation.is_watched and evaluation.calls % _SYNC_EVERY == 1)
        )
        if device and waits:
            process.synchronize(device)
        own_s = self._clock.own_s
        began = perf_counter()
        threads.is_held = True
        try:
            if way.eval_compile or (way.eval_channels_last and model.convolutions):
                self.calls += 1
                result = self._with_kernels(way, plain, model, module, arguments, named)
            elif self._is_recorded:
                result = self._call_as_planned(plain, model, module, arguments, named)
            else:
                self.calls += 1
                if evaluation.calls - self._phase_start.calls == _CALLS_BEFORE_SUSPENDING:
                    self._suspend_patch()
                result = plain(module, *arguments, **named)
        finally:
            threads.is_held = False
        ended = perf_counter()
        own_s = self._clock.own_s - own_s
        evaluation.seconds += ended - began - own_s
        if device and waits:
            process.synchronize(device)
            queued_s = perf_counter() - ended
            evaluation.seconds += queued_s * (1 if trial else min(_SYNC_EVERY, evaluation.calls))
            ended += queued_s
        if trial:
            with guard:
                trial.add((model, *shapes_of((arguments, named))), began, ended, own_s > 0)
        return result

    def _with_kernels(
        self,
        way: EvalSettings,
        plain: Callable[..., Any],
        model: Model,
        module: nn.Module,
        arguments: tuple[Any, ...],
        named: dict[str, Any],
    ) -> Any:
        """Make an evaluation call compiled, which chooses the layout too, or in channels-last."""
        evaluation = self.evaluation
        lays_out = way.eval_channels_last and model.convolutions
        watched = eligibility.WATCHED  # stands if the guarded lines fail
        engine = None
        with guard:
            watched = eligibility.why_watched()
            if way.eval_compile:
                is_usual = model.shapes[False].admit((arguments, named))
                if reason := watched or eligibility.why_unreadable(model, module):
                    evaluation.count("eval_compile", reason)
                elif is_usual:
                    engine = self.evaluator or self._start_evaluator()
        if engine:
            compiled = engine.compiled
            try:
                return self._call_engine(engine, model, module, arguments, named)
            finally:
                reason = "" if engine.compiled > compiled else _NO_GRAPH
                evaluation.count("eval_compile", reason)
                if lays_out:
                    evaluation.count("eval_channels_last", reason)
        if lays_out and not watched:
            return evaluation.call_channels_last(plain, module, arguments, named)
        if lays_out:
            evaluation.count("eval_channels_last", watched)
        return plain(module, *arguments, **named)

    def _start_evaluator(self) -> "Forward | None":
        """Make the engine for `eval_compile`, or drop that setting if Dynamo is not available."""
        drop = self.evaluation.drop
        plan = Plan(compile="default")
        self.evaluator = self._new_engine(plan, lambda _, reason: drop("eval_compile", reason))
        return self.evaluator

    def entry_for_layer(self, module: nn.Module) -> Any:
        """Return a way into Dynamo for one of torch's own layers, if it is called after a break.

        A graph break inside a loop or a Sequential makes Dynamo give up that whole function. It
        goes on with the user's modules that are called from there, but never with torch's.
        """
        if self._running is None or not type(module).__module__.startswith("torch.nn."):
            return None
        if module not in self._layers:
            shapes = [weight.shape for weight in module.parameters()]
            self._layers[module] = shapes and self._running.entry_within((type(module), *shapes))
        return self._layers[module] if self._clock.is_trainer() else None

    def _inspect(self, module: nn.Module) -> _Inspected | None:
        """Inspect a module at its first call, and remember what was found."""
        with guard:
            weights = list(module.parameters())
            if any(map(nn.parameter.is_lazy, weights)):
                return None  # until it has made them
            is_model = weights and not eligibility.only_wraps(module)
            self._known[id(module)] = _Inspected(
                self._model_of(module, weights) if is_model else None,
                not any(weight.requires_grad for weight in weights),
                weakref.ref(module, partial(self._known.pop, id(module))),
            )
        return self._known.get(id(module))

    def _model_of(self, module: nn.Module, weights: list[nn.Parameter]) -> Model:
        """Return the record that a module shares with all of its class and shapes."""
        problem = eligibility.why_out_of_reach(module, weights)
        key: Hashable = type(module), problem, *(weight.shape for weight in weights)
        if key not in self.all and len(self.all) >= _MOST_MODELS:
            key = _TOO_MANY
            problem = _TOO_MANY
        if key not in self.all:
            line = source.callers_line(sys._getframe())
            self.all[key] = Model(
                type(module).__name__,
                line,
                problem,
                count_convolutions(module),
                any(map(eligibility.skips_padding, module.modules())),
            )
        if weights[0].device.type in ("cuda", "mps"):
            self.all[key].device = weights[0].device
        return self.all[key]

    def _engine_for(self, model: Model, module: nn.Module, given: object) -> "Forward | None":
        """Count a call, and return the engine unless the call is to run as written."""
        self.calls += 1
        has_gradients = torch.is_grad_enabled()
        if has_gradients and not self._clock.steps:
            self.script_casts |= eligibility.is_casting()
            self.training_line = source.outside_torch(sys._getframe())
        if self._has_stepped and self._plan:
            self._has_stepped = False
            self.before_step()
        self.coverage.calls += 1
        if self.in_region is not None:
            self.in_region.append(model)
            self.coverage.not_replayed += not self.replay_waits
            reason = _WAITING if self.replay_waits else _NOT_REPLAYED
        elif not self._plan:
            reason = _OUTSIDE_STEP
        else:
            reason = model.problem or self._why_as_written(model, module, has_gradients)
            if not (reason or model.shapes[has_gradients].admit(given)):
                reason = _FIRST_OR_RARE
        if reason:
            self.coverage.missed[model, reason] += 1
            return None
        return self._start_engine()

    def _why_as_written(self, model: Model, module: nn.Module, has_gradients: bool) -> str:
        """Return why this call can have none of the planned settings, or an empty string."""
        if reason := eligibility.why_watched() or eligibility.why_unreadable(model, module):
            return reason
        if has_gradients and module.training:
            return ""
        return "" if self._plan.in_own_precision() else _EVALUATED

    def _start_engine(self) -> "Forward | None":
        """Return the engine with the plan, less the settings that this process cannot have."""
        variant = self._plan.variant
        if variant.tf32 and process.precision_is_chosen():
            self._drop("tf32", OWN_PRECISION)
        if variant.autocast == "fp16":
            self._drop("autocast", _NO_SCALER)
        self.engine = self.engine or self._new_engine(self._plan, self._drop)
        if self.engine:
            self.engine.plan = self._plan
        return self.engine

    def _new_engine(self, plan: Plan, drop: Callable[[str, str], None]) -> "Forward | None":
        """Make an engine, or drop the plan's settings if Dynamo is not available.

        That may import Dynamo, which takes over a second and counts as our own time.
        """
        began = perf_counter()
        engine = None
        if problem := support.why_no_dynamo():
            for name in plan.settings:
                drop(name, Reason(problem, Cause.NO_COMPILER))
        else:
            from autotune.runtime.forward.engine import Forward

            engine = Forward(plan, drop)
        self._clock.own_s += perf_counter() - began
        return engine

    def _call_engine(
        self,
        engine: "Forward",
        model: Model,
        module: nn.Module,
        arguments: tuple[Any, ...],
        named: dict[str, Any],
    ) -> Any:
        """Call a module through an engine, whose preparations count as our own time."""
        preparing_s = engine.preparing_s
        has_gradients = torch.is_grad_enabled()
        is_training = has_gradients and module.training
        self._running = engine
        try:
            return engine.call((model, has_gradients), module, arguments, named, is_training)
        finally:
            self._running = None
            self._clock.own_s += engine.preparing_s - preparing_s
