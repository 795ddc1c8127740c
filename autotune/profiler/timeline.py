"""Gives each sampled moment its phase, and a GPU's work to the code that launched it."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from autotune.profiler import stacks
from autotune.profiler.calls import ModelSite
from autotune.profiler.sampler import Moment
from autotune.profiles import (
    LOADER_MODULE,
    READS,
    CallSite,
    Frame,
    Phase,
    Sample,
    Samples,
    Stack,
    Trace,
)

_LOADERS = ("torch.utils.data", "autotune.runtime.data", "autotune.hooks.dataloader")
_UPDATES = ("torch.optim", "torch.nn.utils.clip_grad", "torch.amp.grad_scaler")
_OUR_UPDATES = (
    "autotune.hooks.optimizer",
    "autotune.runtime.step.update",
    "autotune.runtime.step.fused",
)
_COPIES = ("Tensor.to", "Tensor.cuda")
_HELPERS_PER_CALL = 3  # calls of a teacher or a target network, for each that is trained
_FEW_ROWS = 0.25  # of a training batch: a rollout acts on no more at a time


def _phase_of_frame(frame: Frame) -> Phase | None:
    if frame.is_in("autotune.runtime.data.transfer"):
        return "transfer"
    if frame.is_in(*_LOADERS):
        return "data"
    if frame.name == "backward" and frame.is_in("torch", "autotune.profiler"):
        return "backward"
    if frame.name == "grad" and frame.module == "torch.autograd":
        return "backward"
    if frame.is_in(*_UPDATES, *_OUR_UPDATES) or frame.name == "finish_update":
        return "update"
    return None


def _phase_of_stack(stack: Stack) -> Phase | None:
    """Return the phase that a stack shows by itself.

    The innermost frame that tells decides, since an optimizer's step may run the whole closure.
    """
    for index in reversed(range(len(stack))):
        phase = _phase_of_frame(stack[index])
        is_closure = phase == "update" and any(
            inner.origin in ("user", "library") and "closure" in inner.name
            for inner in stack[index:]
        )
        if phase and not is_closure:
            return phase
    return None


def _is_the_profilers(stack: Stack) -> bool:
    """Return whether the thread was doing our work, and neither waiting nor calling on."""
    ours = [frame.name for frame in stack if frame.is_in("autotune.profiler")]
    return bool(ours) and ours[-1] not in ("call", "backward", "drain")


def classify(sites: Sequence[ModelSite], steps: int, has_loader: bool) -> dict[ModelSite, Phase]:
    """Return what the calls of each site are for."""
    trained = [site for site in sites if site.is_differentiated]
    trained_models = {id(site.model) for site in trained}
    most_calls = max((site.calls for site in trained), default=0)
    rows = max((site.rows for site in trained), default=0)

    def phase_of(site: ModelSite) -> Phase:
        if site.is_differentiated or not trained:
            return "forward"
        if site.rows <= _FEW_ROWS * rows and not (has_loader or site.takes_a_slice):
            return "rollout"
        is_regular = len(site.steps) > steps / 2 and site.calls <= _HELPERS_PER_CALL * most_calls
        is_scored = site.is_eval and id(site.model) in trained_models
        return "forward" if is_regular and not is_scored else "evaluation"

    return {site: phase_of(site) for site in sites}


class Timeline:
    """Builds a profile's samples.

    Args:
        names: Of the modules, by their `id`.
    """

    def __init__(
        self,
        moments: Sequence[Moment],
        sites: Sequence[ModelSite],
        names: dict[int, str],
        trace: Trace,
        steps: int,
        on_gpu: bool,
    ) -> None:
        self._resolve = functools.cache(stacks.resolve)
        self._shown_by = functools.cache(_phase_of_stack)
        self._moments = [each for each in moments if not _is_the_profilers(self._stack(each))]
        self._names = names
        self._trace = trace
        self._on_gpu = on_gpu
        has_loader = trace.calls[LOADER_MODULE, "__next__"] > 0 or any(
            module.endswith(LOADER_MODULE)
            for moment in self._moments
            for *_, module in moment.stack
        )
        self._purposes = classify(sites, steps, has_loader)
        self._sites = {site: self._describe(site) for site in sites}
        self._timed = [each for each in self._moments if not each.is_draining]
        self._total_s = sum(each.seconds for each in self._timed)
        self._busy_s = sum(each.seconds for each in self._timed if self._is_busy(each))

    @property
    def device_share(self) -> float:
        return self._busy_s / self._total_s if self._total_s else 0.0

    def _stack(self, moment: Moment) -> Stack:
        return self._resolve(moment.stack)

    def _is_busy(self, moment: Moment) -> bool:
        """Return whether the GPU was working.

        A wait that holds the interpreter's lock is over before the sampler can ask. So a line that
        does nothing but wait counts as busy too.
        """
        if moment.is_device_busy or not self._on_gpu:
            return moment.is_device_busy
        sample = Sample("rest", 0.0, self._stack(moment))
        called = self._trace.builtins_at(sample)
        return bool(called and called <= set(READS)) or sample.is_inside(
            "autotune.profiler", "drain"
        )

    def _describe(self, site: ModelSite) -> CallSite:
        return CallSite(
            stack=self._resolve(site.stack),
            rows=site.rows,
            calls=site.calls,
            builds_graph=site.builds_graph,
            is_differentiated=site.is_differentiated,
        )

    def _phase(self, moment: Moment) -> tuple[Phase, ModelSite | None]:
        """Return a moment's phase, with the site of the model's call to which it belongs."""
        shown = self._shown_by(self._stack(moment))
        call = moment.call
        if call is None:
            return shown or "rest", None
        purpose = self._purposes[call.site]
        if moment.is_inside_call and shown not in ("data", "backward"):
            return purpose, call.site
        following = call.following
        goes_on = following and following.step == call.step
        if following and goes_on and purpose == self._purposes[following.site] != "forward":
            return purpose, call.site
        is_loss = moment.backward_passes < call.backward_passes
        if is_loss and shown in (None, "update"):
            return "forward", None
        return shown or ("forward" if moment.modules else "rest"), None

    def _sample(self, moment: Moment, seconds: float, waited_s: float) -> Sample:
        phase, site = self._phase(moment)
        modules = tuple(self._names[key] for key in moment.modules)
        stack = self._stack(moment)
        is_copy = self._on_gpu and self._trace.is_calling(Sample(phase, 0, stack), *_COPIES)
        if is_copy and phase == "rest":
            phase = "transfer"
        elif phase == "transfer" and not self._on_gpu:  # on a CPU, there is nothing to copy
            phase = "data"
        call_site = self._sites[site] if site else None
        return Sample(phase, seconds, stack, waited_s, modules, call_site)

    def _is_in_the_steps(self, moment: Moment) -> bool:
        """Return whether the drained steps show such work. They seldom hold any evaluation."""
        return self._phase(moment)[0] not in ("evaluation", "rollout")

    def _each_sample(self) -> Iterable[Sample]:
        busy = [
            each for each in self._moments if self._is_busy(each) and self._is_in_the_steps(each)
        ]
        launching = [each for each in busy if each.is_draining]
        launched_s = sum(each.seconds for each in launching)
        waited_s = sum(each.seconds for each in busy) - launched_s
        for moment in launching:
            yield self._sample(moment, waited_s * moment.seconds / launched_s, 0.0)
        for moment in self._timed:
            if launching and self._is_busy(moment) and self._is_in_the_steps(moment):
                yield self._sample(moment, 0.0, moment.seconds)
            else:
                yield self._sample(moment, moment.seconds, 0.0)

    def samples(self) -> Samples:
        """Return one sample for each distinct stack and phase."""
        groups: dict[object, list[Sample]] = defaultdict(list)
        for sample in self._each_sample():
            groups[sample.phase, id(sample.stack), sample.modules, id(sample.site)].append(sample)
        items = tuple(map(_merged, groups.values()))
        return Samples(items, sum(sample.seconds for sample in items))


def _merged(alike: list[Sample]) -> Sample:
    first = alike[0]
    seconds = sum(sample.seconds for sample in alike)
    waited_s = sum(sample.waited_s for sample in alike)
    return Sample(first.phase, seconds, first.stack, waited_s, first.modules, first.site)
