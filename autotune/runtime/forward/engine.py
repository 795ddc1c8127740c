"""Has Dynamo read a call, with graph breaks, and gives each graph that it finds to a check."""

import logging
import types
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from autotune._torch import calls, dynamo
from autotune.errors import Cause, Reason, ignoring_warnings
from autotune.runtime import guest, source
from autotune.runtime.forward import parts
from autotune.runtime.forward.graph import CheckedGraph
from autotune.runtime.forward.plan import Plan
from autotune.runtime.forward.watch import Effect, loss_change
from autotune.runtime.numerics import LossCheck
from autotune.runtime.replay import refusals
from autotune.runtime.replay.refusals import Unrecordable

_MOST_GRAPHS = 12  # for one function
# One function has graphs for training, for evaluation and for changing sizes. Each further one
# must be called so many times as often as the last before it is compiled.
_USUAL_GRAPHS = 4
_BACK_OFF = 4
_MOST_PASSES = 16  # backward passes that may come before one whose loss is known


def _entry(function: Callable[..., Any], arguments: Sequence[Any], named: dict[str, Any]) -> Any:
    """Call the function. Dynamo keeps graphs by code object, so each key gets a copy of this."""
    return function(*arguments, **named)


def _is_not_the_compilers(record: logging.LogRecord) -> bool:
    return not record.name.startswith("torch.")


@contextmanager
def quiet() -> Iterator[None]:
    """Keep the warnings and the log of torch's compiler out of the user's output."""
    names = [name for name in list(logging.root.manager.loggerDict) if name.startswith("torch")]
    loggers = [logging.root, *map(logging.root.manager.loggerDict.get, names)]
    handlers = {each for logger in loggers for each in getattr(logger, "handlers", ())}
    handlers = {each for each in handlers if _is_not_the_compilers not in each.filters}
    for handler in handlers:
        handler.addFilter(_is_not_the_compilers)
    try:
        with ignoring_warnings():
            yield
    finally:
        for handler in handlers:
            handler.removeFilter(_is_not_the_compilers)


class Forward:
    """Runs calls as its `plan` says, wherever that has been checked, and as written elsewhere.

    `on_refusal(setting, reason)` is told of a setting that fails a check, which is then off.
    """

    def __init__(self, plan: Plan, on_refusal: Callable[[str, Reason], None]) -> None:
        self.plan = plan
        self.current = Plan()  # for the call that is running
        self.served = 0  # runs of a graph under the plan
        self.compiled = 0  # those of them that ran compiled code
        self.preparations = 0  # graphs that were read, watched or built
        self.preparing_s = 0.0
        self.obstacles: list[str] = []  # why some of the code runs as written
        self._on_refusal = on_refusal
        self._compile = dynamo.with_graph_breaks(self._backend, self._read)
        self._entries: dict[Hashable, Any] = {}
        self._inner_entries: dict[Hashable, Any] = {}
        self._graphs: Counter[types.CodeType] = Counter()
        self._reading: Any = None  # the code that Dynamo is reading
        self._effects: list[tuple[str, LossCheck, Effect]] = []
        self._passes: set[int] = set()  # that brought those effects

    def call(
        self,
        key: Hashable,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        named: dict[str, Any],
        is_training: bool = True,
    ) -> Any:
        """Return `function(*arguments, **named)`. Calls with the same `key` share their graphs.

        Only training gets a lower precision, since evaluation decides when to stop, and rollouts
        what to learn from.
        """
        if key not in self._entries:
            self._entries[key] = self._compile(dynamo.own_copy(_entry))
        self.current = self.plan if is_training else self.plan.in_own_precision()
        return self._entries[key](function, arguments, named)

    def entry_within(self, key: Hashable) -> Any:
        """Return a function `(function, arguments, named)` that Dynamo reads, within a call."""
        if key not in self._inner_entries:
            self._inner_entries[key] = dynamo.own_copy(_entry)
        return self._inner_entries[key]

    def count_compiled_run(self) -> None:
        """Count a run of compiled code."""
        self.served += 1
        self.compiled += 1

    def refuse(self, setting: str, reason: Reason) -> None:
        """Turn a setting off for all graphs, and report why."""
        self.plan = self.plan.without(setting)
        self.current = self.current.without(setting)
        self._on_refusal(setting, reason)

    def note_obstacle(self, reason: str) -> None:
        """Record a reason why some of the code runs as written, unless it is known."""
        if reason not in self.obstacles:
            self.obstacles.append(reason)

    def judge(self, setting: str, check: LossCheck, effect: Effect) -> None:
        """Hold what the running backward pass shows of a lower precision, until it has ended."""
        self._effects.append((setting, check, effect))
        self._passes.add(calls.backward_pass())
        if len(self._passes) > _MOST_PASSES:  # as where a script uses only `autograd.grad`
            self.after_backward(None)

    def after_backward(self, loss: object) -> None:
        """Judge a lower precision by the loss that has just been differentiated."""
        if not self._effects:
            return
        found = self._effects
        self._effects = []
        self._passes.clear()
        setting, _, _ = found[0]
        if not (isinstance(loss, Tensor) and loss.numel() == 1):
            problem = "no `backward` starts from a single loss, by which to judge it"
            self.refuse(setting, Reason(problem, Cause.MISMATCH))
        else:
            change = loss_change([effect for *_, effect in found], float(loss.detach()))
            problems = [check.add(change) for check in {check for _, check, _ in found}]
            if any(problems):
                self.refuse(setting, Reason(max(problems), Cause.MISMATCH))

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Count the block as set-up. Any failure in it is raised as `Unrecordable`."""
        began = perf_counter()
        self.preparations += 1
        try:
            with quiet():
                yield
        except Unrecordable:
            raise
        except Exception as error:
            raise refusals.from_failure(error) from None
        finally:
            self.preparing_s += perf_counter() - began

    def _read(self, code: types.CodeType, convert: Callable[[], Any]) -> Any:
        """Have Dynamo convert one frame, or note the obstacle and return None."""
        options = {**dynamo.CALL_OPTIONS, "recompile_limit": _MOST_GRAPHS}
        self._reading = code
        with guest.guard:
            try:
                with self.preparing(), dynamo.strict(source.is_users, **options):
                    return self._converted(convert)
            except Unrecordable as refusal:
                self.note_obstacle(refusal.reason)
        return None

    def _converted(self, convert: Callable[[], Any]) -> Any:
        """Return what `convert` does, and raise Dynamo's failures as `Unrecordable`."""
        try:
            return convert()
        except dynamo.failure_type() as error:
            if isinstance(inner := getattr(error, "inner_exception", None), Unrecordable):
                raise inner from None
            guest.reraise_signal(error)
            lines, what = refusals.of_dynamos_error(error)
            where = source.blame(lines) or "its call"
            raise Unrecordable(f"Dynamo could not read {where}: {what}") from None

    def _backend(self, module: GraphModule, inputs: list[Any]) -> CheckedGraph:
        """Take a graph from Dynamo, and return what is to be called in its place."""
        code = self._reading
        module = parts.runnable(module, inputs)
        self._graphs[code] += 1
        if self._graphs[code] == _MOST_GRAPHS:
            lines = [line for node in module.graph.nodes for line in refusals.lines_of(node)]
            self.note_obstacle(f"{refusals.changing(lines)} keeps changing")
        unusual = max(0, self._graphs[code] - _USUAL_GRAPHS)
        return CheckedGraph(module, self, compiles_from=2 * _BACK_OFF**unusual)
