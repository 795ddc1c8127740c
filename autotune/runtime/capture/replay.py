"""Record a step once, and replay it for as long as what it froze stays the same."""

from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from autotune.errors import warn
from autotune.runtime import tree
from autotune.runtime.capture import recorders
from autotune.runtime.capture.guard import Guard
from autotune.runtime.capture.scout import Scout
from autotune.runtime.step import optimizers
from autotune.runtime.step.backward import Backward, explain
from autotune.runtime.step.optimizers import DirectKernel
from autotune.runtime.step.update import RecordedUpdate, Updater
from autotune.settings import Settings

_MOST_RECORDINGS = 8
_MOST_KEYS = 256
_PATIENCE = 64  # steps in a row with a new key, before a rest
_REST = 1024  # eager steps, with no looking


@dataclass
class Recording:
    """One key's history, and in time its recording."""

    first_call: int
    seen: int = 0
    written: list[Tensor] | None = None  # known once a step has been scouted
    run: recorders.Function | None = None
    graph: recorders.CudaGraph | None = None
    update: RecordedUpdate | None = None
    result: tree.Spec = None
    results: int = 0
    owners: list[Tensor] = field(default_factory=list)  # of the gradients, which follow the results
    others: list[Tensor] = field(default_factory=list)


class Replay:
    """Called like `Backward`. `updated` says that the replay has made the update too."""

    def __init__(self, backward: Backward, updater: Updater, settings: Settings) -> None:
        self._backward, self._updater = backward, updater
        self._traces, self._graphs = settings.compile == "traced", settings.cuda_graph
        self._accumulates = settings.accumulate > 1
        self._roots = {"model": backward.model, "step": backward.step}
        self._with_update = self._graphs and not self._accumulates
        self._frozen: Any = None
        self._groups = 0
        self._states: dict[Hashable, dict[Hashable, Recording]] = {}
        self._recorded: list[Recording] = []
        self._guard = Guard(self._roots)
        self._known: dict[Hashable, Recording] = {}
        self._states[self._guard.key()] = self._known
        self._calls = self._strangers = self._self_changes = self._resting = 0
        self._cause = "the batches keep changing in shape, or in a value that is not a tensor"
        self.recordings = self.replays = 0
        self.updated = self._stopped = False
        self.problem = ""

    def __call__(self, batch: Any, first: bool) -> Any:
        """`first` is the first batch of an update, which replaces the gradients."""
        self._calls += 1
        self.updated = False
        if self._stopped or self._resting > self._calls:
            return self._eagerly(batch, first)
        if not self._guard.holds():
            self._enter_state()
        if self._with_update or len(self._updater.optimizer.param_groups) != self._groups:
            self._follow_optimizer()
        tensors: list[Tensor] = []
        spec = tree.flatten(batch, tensors)
        key = spec, *[(t.shape, t.stride(), t.dtype, t.requires_grad) for t in tensors]
        recording = self._known.get(key)
        if recording is None or recording.run is None:
            recording = self._known.setdefault(key, Recording(self._calls))
            if not self._is_due(recording) or not self._record(recording, spec, tensors):
                return self._get_to_know(recording, batch, first)
        return self._replay(recording, tensors, first)

    def _replay(self, recording: Any, tensors: list[Tensor], first: bool) -> Any:
        self.replays += 1
        self._strangers = 0
        if recording.update:
            recording.update.before_replay()
            self.updated = True
        outputs = recording.run(*tensors)
        results, gradients = outputs[: recording.results], outputs[recording.results :]
        if recording.graph:
            results = [result.clone() for result in results]
            if self._accumulates:
                gradients = [gradient.clone() for gradient in gradients]
        if first:
            for p, gradient in zip(recording.owners, gradients):
                p.grad = gradient
            for p in recording.others:  # None, not zero: AdamW moves a parameter with a zero
                p.grad = None
        else:
            for p, gradient in zip(recording.owners, gradients):
                p.grad = gradient if p.grad is None else p.grad.add_(gradient)
        if recording.result is None:
            return results[0]
        return tree.unflatten(recording.result, iter(results))

    def _eagerly(self, batch: Any, first: bool, scout: Scout | None = None) -> Any:
        if first:
            self._updater.zero_grad()
        if scout:
            return scout.run(lambda: self._backward.backward(batch))
        return self._backward(batch)

    def _enter_state(self) -> None:
        before, self._guard = self._guard, Guard(self._roots)
        key = self._guard.key()
        if key not in self._states:
            self._cause = f"{before.difference(self._guard)} keeps changing"
        self._known = self._states.pop(key, {})
        self._states[key] = self._known
        if len(self._states) > _MOST_RECORDINGS:
            self._drop(list(self._states.pop(next(iter(self._states))).values()))

    def _follow_optimizer(self) -> None:
        groups = len(self._updater.optimizer.param_groups)
        stale, self._groups = groups != self._groups, groups
        if self._with_update:
            frozen = self._updater.frozen()
            if frozen is None or not (stale or self._frozen in (None, frozen)):
                self._with_update, stale = False, True  # a hook, or a scheduler that moves betas
            self._frozen = frozen
        if stale or not all(r.update.holds() for r in self._recorded if r.update):
            self._drop(self._recorded)

    def _drop(self, recordings: list[Recording]) -> None:
        dropped = set(map(id, recordings))
        self._recorded = [r for r in self._recorded if id(r) not in dropped]
        for known in self._states.values():
            for key in [key for key, r in known.items() if id(r) in dropped]:
                del known[key]

    def _sightings_needed(self) -> int:
        """More for each recording made, so that recording never becomes the main cost."""
        if self._traces:
            return 4 ** (self.recordings + 1) if self.recordings else 2
        return 3 * 2 ** (self.recordings // 4)

    def _is_due(self, recording: Recording) -> bool:
        rare = recording.seen < 0.1 * (self._calls - recording.first_call)
        wanted = not (self._traces and self.recordings and rare)
        return wanted and recording.written is not None

    def _get_to_know(self, recording: Recording, batch: Any, first: bool) -> Any:
        recording.seen += 1
        self._strangers = self._strangers + 1 if recording.seen == 1 else 0
        if self._strangers >= _PATIENCE:
            self._resting, self._strangers = self._calls + _REST, 0
            self._say(f"{self._cause}. The step runs eagerly until that stops")
        if len(self._known) > _MOST_KEYS:
            self._drop([r for r in self._known.values() if r.run is None])
        ready = recording.written is None and recording.seen >= self._sightings_needed()
        if self._stopped or not (ready or self._self_changes >= 2):
            output = self._eagerly(batch, first)
            self._self_changes = 0 if self._guard.holds() else self._self_changes + 1
            return output
        scout = Scout(self._roots, self._updater.device.type == "cuda")
        output = self._eagerly(batch, first, scout)
        self._self_changes = 0
        if scout.problem:
            self._stop(scout.problem)
        elif ready:
            recording.written = [*scout.written, *self._backward.model.buffers()]
        return output

    def _record(self, recording: Recording, spec: tree.Spec, tensors: list[Tensor]) -> bool:
        trained = optimizers.parameters(self._updater.optimizer)
        leaves = [*trained, *(t for t in self._guard.reach.tensors if t.is_leaf)]
        gradients = [p.grad for p in leaves]

        def function(*inputs: Tensor) -> list[Tensor]:
            for p in leaves:
                p.grad = None
            results: list[Tensor] = []
            output = self._backward(tree.unflatten(spec, iter(inputs)))
            recording.result, recording.results = tree.flatten(output, results), len(results)
            recording.owners = [p for p in trained if p.grad is not None]
            recording.others = [p for p in trained if p.grad is None]
            return results + [p.grad for p in trained if p.grad is not None]

        if any(p.grad is not None and p.grad.is_sparse for p in trained):
            self._stop("the model has sparse gradients. Use `sparse=False` in its embeddings")
            return False
        try:
            recording.run = self._make(recording, function, tensors)
        except Exception as error:
            self._stop(explain(error))
            return False
        finally:
            for p, gradient in zip(leaves, gradients):
                p.grad = gradient
        self.recordings += 1
        self._recorded.append(recording)
        self._drop(self._recorded[:-_MOST_RECORDINGS])
        return True

    def _make(self, recording: Recording, function: Any, tensors: list[Tensor]) -> Any:
        updater = self._updater
        like = next((r.graph for r in self._recorded), None)
        graph = recording.graph = recorders.CudaGraph(like) if self._graphs else None
        with recorders.leaving_no_mark(recording.written or [], updater.device):
            run = recorders.traced(function, tensors) if self._traces else function
            with graph.warming_up() if graph else nullcontext():
                run(*[tensor.clone() for tensor in tensors])
        if graph is None:
            return run
        if not (self._with_update and DirectKernel.suits(updater.optimizer)):
            return recorders.captured(run, tensors, graph)
        update = recording.update = RecordedUpdate(updater)

        def whole(*inputs: Tensor) -> Any:
            outputs = run(*inputs)
            for p, gradient in zip(recording.owners, outputs[recording.results :]):
                p.grad = gradient
            update.record()
            return outputs

        return recorders.captured(whole, tensors, graph)

    def _stop(self, problem: str) -> None:
        self._stopped, self.problem = True, ""
        self._drop(self._recorded)
        self._say(problem)

    def _say(self, problem: str) -> None:
        if not self.problem:
            self.problem = problem
            warn(f"{'CUDA Graphs are' if self._graphs else 'Tracing is'} off: {problem}.")
