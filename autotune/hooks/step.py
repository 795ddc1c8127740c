"""The step hook: replays an outlined region, and hands its gradients over at `backward`."""

import sys
from collections.abc import Callable, Hashable
from time import perf_counter
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from autotune import _torch
from autotune.hooks.clock import Clock
from autotune.hooks.eligibility import Model, is_casting, is_debugged
from autotune.hooks.module import Models
from autotune.hooks.outline.regions import Region, Site
from autotune.patches import Patches
from autotune.runtime import guest, process, source, tree
from autotune.runtime.forward.plan import OWN_PRECISION
from autotune.settings import RECORDED, Settings

if TYPE_CHECKING:  # they import the compiler, which a script may never need
    from autotune.runtime.replay.background import Compiler, When
    from autotune.runtime.replay.gradients import Pending
    from autotune.runtime.replay.replay import Replay


def _has_gradient(arguments: tuple[Any, ...], named: dict[str, Any]) -> bool:
    """Return whether `backward` is given a gradient to start from."""
    given = (*arguments[:1], named.get("gradient"), named.get("grad_tensors"))
    return any(each is not None for each in given)


class Steps:
    """Handles the outlined regions, and patches `backward` and `torch.autograd.grad`."""

    def __init__(self, clock: Clock, models: Models, drop: Callable[[str, str], None]) -> None:
        self._clock = clock
        self._models = models
        self._drop = drop
        self._settings = Settings()
        self.patches = Patches()
        self._key: Hashable = None  # of the settings, unless the step runs as written
        self._kept: dict[Hashable, dict[Region, Replay]] = {}
        self._replays: dict[Region, Replay] = {}
        self._models_of: dict[Region, list[Model]] = {}
        # A site that starts from results with gradients, and the count of models' calls there.
        self._doubted: tuple[Site, int] | None = None
        self._without_model: set[Site] = set()
        self._pending: Pending | None = None
        self._is_inside = False
        self._has_replayed = False
        self.compiler: Compiler | None = None
        self.when_to_compile: Callable[[], When] = lambda: "now"
        self.backward_line: tuple[str, int] | None = None  # of the first call, outside torch
        self.not_outlined: str | None = None  # the file that called `enable()`
        Region.handler = self._offered
        self._switch_regions()
        self._patch_backward(self.patches)

    @property
    def found(self) -> bool:
        """Whether some lines lead from a model to its loss."""
        return bool({each.site for each in Region.every if each.site.chosen} - self._without_model)

    @property
    def is_on(self) -> bool:
        return self._key is not None

    @property
    def recordings(self) -> int:
        return sum(replay.recordings for replay in self._replays.values())

    @property
    def replays(self) -> "list[Replay]":
        """The replays of the present settings."""
        return list(self._replays.values())

    def configure(self, settings: Settings) -> None:
        """Replay with these settings. The recordings of others are kept until `forget_others`."""
        key = settings.replace(tf32=settings.tf32 or None).values_of(RECORDED)
        self._settings = settings
        self._key = key if settings.is_replayed else None
        self._replays = self._kept.setdefault((key, torch.get_num_threads()), {})
        self._switch_regions()

    def forget_others(self) -> None:
        """Drop the recordings of all other settings, and give their memory back."""
        for key, replays in list(self._kept.items()):
            if replays is not self._replays:
                for replay in self._kept.pop(key).values():
                    replay.release()

    def finalize(self) -> None:
        """Drop unused recordings, and undo the patches unless something needs them.

        A setting may need `backward`, and with no optimizer it marks the steps.
        """
        self.forget_others()
        if not (self.is_on or self._models.is_on) and self._clock.optimizers:
            self.patches.undo()

    def close(self) -> None:
        """Let every region run as written, and stop the background compiler."""
        Region.handler = None
        for region in Region.every:
            region.on = False
        if self.compiler:
            self.compiler.stop()

    def _switch_regions(self) -> None:
        """Turn on the regions that are replayed, and all at a site where none is chosen yet."""
        for region in Region.every:
            chosen = region.site.chosen
            is_replayed = chosen is region and self.is_on and region.site not in self._without_model
            region.on = chosen is None or is_replayed

    def _find_start(self, region: Region, values: tuple[Any, ...]) -> None:
        """Choose the region that starts with the model's call, once the values show which.

        The model's call is the first whose result has a gradient.
        """
        regions = region.site.regions
        if region is regions[0] and any(tensor.grad_fn for tensor in tree.tensors(values)):
            self._doubted = region.site, self._models.calls
        fed = [t for t in tree.tensors([values[place] for place in region.fed]) if t.grad_fn]
        if fed or region is regions[-1]:
            region.site.chosen = regions[regions.index(region) - 1] if fed else region
            self._models.script_casts |= is_casting()
            self._switch_regions()

    def _note_backward(self, caller: FrameType) -> None:
        """Note the line, and leave alone the lines before it if the model ran ahead of them."""
        self.backward_line = self.backward_line or source.outside_torch(caller)
        if self._doubted:
            site, calls = self._doubted
            self._doubted = None
            if self._models.calls == calls:
                self._without_model.add(site)
                self._switch_regions()

    def _new_replay(self) -> "Replay":
        from autotune.runtime.replay.background import Compiler
        from autotune.runtime.replay.replay import Replay
        from autotune.runtime.replay.variant import Variant

        settings = self._settings
        self.compiler = self.compiler or Compiler()
        self.compiler.when = lambda: self.when_to_compile()
        autocast = "none" if is_casting() else settings.autocast
        variant = Variant(autocast, channels_last=settings.channels_last, tf32=bool(settings.tf32))
        return Replay(
            settings.compile,
            settings.cuda_graph,
            attaches=True,
            variant=variant,
            compiler=self.compiler,
        )

    def _offered(self, region: Region, values: tuple[Any, ...]) -> list[Any] | None:
        """Handle a region that is about to run, unless this call must run as written."""
        if is_compiling() or is_debugged() or not torch.is_grad_enabled():
            return None
        if self._is_inside or not self._clock.is_trainer():
            return None
        with guest.guard:
            return self._replayed(region, values)
        return None

    def _replayed(self, region: Region, values: tuple[Any, ...]) -> list[Any] | None:
        """Return a list that holds a replay's results, or None if the script's lines must run."""
        self._models.evaluation.end_phase()
        if region.site.chosen is None:
            self._find_start(region, values)
            return None
        if self._settings.tf32 and process.precision_is_chosen():
            self._drop("tf32", OWN_PRECISION)
            return None
        began = perf_counter()
        replay = self._replays.get(region) or self._replays.setdefault(region, self._new_replay())
        self._is_inside = True
        try:
            replayed = replay(region.function, values)
        finally:
            self._is_inside = False
        if replayed is None or replay.replays <= replay.recordings:
            self._clock.own_s += perf_counter() - began
        if replayed is None:
            region.on = not replay.stopped
            if replay.mismatch:
                self._drop(*replay.mismatch)
            elif not replay.stopped:
                called: list[Model] = []
                self._models.in_region = called
                self._models_of[region] = called
                self._models.replay_waits = replay.waits
            return None
        self._models.count_replay(self._models_of.get(region, []))
        _, results, pending = replayed
        self._pending = pending
        self._has_replayed = True
        return [results]

    def _patch_backward(self, patches: Patches) -> None:
        """Patch the backward passes, to time them and to hand over a replay's gradients."""
        clock = self._clock
        plain_backward = Tensor.backward
        plain_autograd_backward = torch.autograd.backward
        plain_grad = torch.autograd.grad

        def timed(
            plain: Callable[..., None], loss: Any, arguments: tuple[Any, ...], named: dict[str, Any]
        ) -> None:
            if self._is_inside or not (patches.active and clock.is_trainer()):
                return plain(loss, *arguments, **named)
            guest.reraise_swallowed()
            if clock.on_backward and isinstance(loss, Tensor):
                clock.on_backward(loss)
            pending = self._pending
            self._pending = None
            self._is_inside = True
            try:
                if pending:
                    pending.take_hooks()
                is_plain_call = pending and not (arguments or named) and pending.is_loss(loss)
                if pending and is_plain_call and not _torch.is_observed(loss):
                    pending.accumulate_grads()
                else:
                    began = perf_counter()
                    plain(loss, *arguments, **named)
                    clock.backward_s = perf_counter() - began
            finally:
                self._is_inside = False
            caller = sys._getframe(2)
            if self._doubted or not self.backward_line:
                self._note_backward(caller)
            self._models.after_backward(None if _has_gradient(arguments, named) else loss)
            return clock.on_backward_end((caller.f_code, caller.f_lasti))

        def backward(loss: Tensor, *arguments: Any, **named: Any) -> None:
            if is_compiling():
                return plain_backward(loss, *arguments, **named)
            return timed(plain_backward, loss, arguments, named)

        def autograd_backward(tensors: Any, *arguments: Any, **named: Any) -> None:
            if is_compiling():
                return plain_autograd_backward(tensors, *arguments, **named)
            return timed(plain_autograd_backward, tensors, arguments, named)

        def grad(outputs: Any, inputs: Any, *arguments: Any, **named: Any) -> Any:
            if is_compiling() or not self._has_replayed:
                return plain_grad(outputs, inputs, *arguments, **named)
            from autotune.runtime.replay import gradients

            return gradients.grad(plain_grad, outputs, inputs, *arguments, **named)

        patches.replace(torch.autograd, "grad", grad)
        patches.replace(Tensor, "backward", backward)
        patches.replace(torch.autograd, "backward", autograd_backward)
