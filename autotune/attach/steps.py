"""The step seam: replays an outlined region, and hands its gradients over at `backward`."""

import sys
from collections.abc import Callable, Hashable
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from autotune import _torch
from autotune.attach.clock import Clock
from autotune.attach.patches import Patches
from autotune.attach.regions import Region
from autotune.runtime import guest, process, tree
from autotune.settings import RECORDED, Settings

if TYPE_CHECKING:  # they import the compiler, which a script may never need
    from autotune.runtime.capture.background import Compiler, When
    from autotune.runtime.capture.gradients import Pending
    from autotune.runtime.capture.replay import Replay

OWN_PRECISION = "the script chooses its own precision"
_AS_WRITTEN = Settings().only(RECORDED)
_MONITORING = getattr(sys, "monitoring", None)  # from Python 3.12


def _casts() -> bool:
    return any(map(torch.is_autocast_enabled, ("cpu", "cuda", "mps")))


def _is_debugged() -> bool:
    """Return whether a breakpoint may be waiting in the script's own lines."""
    return bool(sys.gettrace() or (_MONITORING and _MONITORING.get_tool(_MONITORING.DEBUGGER_ID)))


class Steps:
    def __init__(self, clock: Clock, drop: Callable[[str, str], None]) -> None:
        self._drop = drop
        self._clock, self._settings, self.patches = clock, Settings(), Patches()
        self._key: Hashable = None  # of the settings, unless the step runs as written
        self._kept: dict[Hashable, dict[Region, Replay]] = {}
        self._replays: dict[Region, Replay] = {}
        self._pending: Pending | None = None
        self._inside = self._has_replayed = False
        self.compiler: Compiler | None = None
        self.when_to_compile: Callable[[], When] = lambda: "now"
        self.script_casts = False
        Region.handler = self._offered
        self._switch()
        self._patch_backward(self.patches)

    @property
    def found(self) -> bool:
        return any(region.site.chosen for region in Region.every)

    @property
    def is_on(self) -> bool:
        return self._key is not None

    @property
    def recordings(self) -> int:
        return sum(replay.recordings for replay in self._replays.values())

    @property
    def replays(self) -> "list[Replay]":
        """Of the present settings."""
        return list(self._replays.values())

    def configure(self, settings: Settings) -> None:
        key = settings.replace(tf32=settings.tf32 or None).only(RECORDED)
        self._settings, self._key = settings, None if key == _AS_WRITTEN else key
        self._replays = self._kept.setdefault((key, torch.get_num_threads()), {})
        self._switch()

    def forget_others(self) -> None:
        """Drop the recordings of all other settings, and give their memory back."""
        for key, replays in list(self._kept.items()):
            if replays is not self._replays:
                for replay in self._kept.pop(key).values():
                    replay.release()

    def settle(self) -> None:
        """`backward` is PyTorch's own again, unless it hands gradients over or marks the steps."""
        self.forget_others()
        if not self.is_on and self._clock.optimizers:
            self.patches.undo()

    def close(self) -> None:
        Region.handler = None
        for region in Region.every:
            region.on = False
        if self.compiler:
            self.compiler.stop()

    def _switch(self) -> None:
        for region in Region.every:
            chosen = region.site.chosen
            region.on = chosen is None or (chosen is region and self._key is not None)

    def _find_start(self, region: Region, values: tuple[Any, ...]) -> None:
        """The model's call is the first whose result has a gradient."""
        regions = region.site.regions
        fed = [t for t in tree.tensors([values[place] for place in region.fed]) if t.grad_fn]
        if fed or region is regions[-1]:
            region.site.chosen = regions[regions.index(region) - 1] if fed else region
            self.script_casts |= _casts()
            self._switch()

    def _new_replay(self) -> "Replay":
        from autotune.runtime.capture.background import Compiler
        from autotune.runtime.capture.replay import Replay
        from autotune.runtime.capture.variant import Variant

        settings, self.compiler = self._settings, self.compiler or Compiler()
        self.compiler.when = lambda: self.when_to_compile()
        autocast = "none" if _casts() else settings.autocast
        variant = Variant(autocast, settings.channels_last, bool(settings.tf32))
        return Replay(settings.compile, settings.cuda_graph, True, variant, self.compiler)

    def _offered(self, region: Region, values: tuple[Any, ...]) -> list[Any] | None:
        if is_compiling() or _is_debugged() or not torch.is_grad_enabled():
            return None
        if self._inside or not self._clock.is_trainer():
            return None
        with guest.guard:
            return self._replayed(region, values)
        return None

    def _replayed(self, region: Region, values: tuple[Any, ...]) -> list[Any] | None:
        if region.site.chosen is None:
            self._find_start(region, values)
            return None
        if self._settings.tf32 and process.precision_is_chosen():
            self._drop("tf32", OWN_PRECISION)
            return None
        began = perf_counter()
        replay = self._replays.get(region) or self._replays.setdefault(region, self._new_replay())
        self._inside = True
        try:
            replayed = replay(region.function, values)
        finally:
            self._inside = False
        if replayed is None or replay.replays <= replay.recordings:
            self._clock.own_s += perf_counter() - began
        if replayed is None:
            region.on = not replay.stopped
            return None
        self._pending, self._has_replayed = replayed[2], True
        return [replayed[1]]

    def _patch_backward(self, patches: Patches) -> None:
        clock, of_tensor, of_any = self._clock, Tensor.backward, torch.autograd.backward

        def timed(plain: Any, loss: Any, arguments: Any, named: Any) -> None:
            if self._inside or not (patches.active and clock.is_trainer()):
                return plain(loss, *arguments, **named)
            guest.reraise_swallowed()
            if clock.on_backward and isinstance(loss, Tensor):
                clock.on_backward(loss)
            pending, self._pending, self._inside = self._pending, None, True
            try:
                if pending:
                    pending.take_hooks()
                simple = pending and not (arguments or named) and pending.is_loss(loss)
                if pending and simple and not _torch.is_observed(loss):
                    pending.hand_over()
                else:
                    began = perf_counter()
                    plain(loss, *arguments, **named)
                    clock.backward_s = perf_counter() - began
            finally:
                self._inside = False
            caller = sys._getframe(2)
            return clock.differentiated((caller.f_code, caller.f_lasti))

        def backward(loss: Tensor, *arguments: Any, **named: Any) -> None:
            if is_compiling():
                return of_tensor(loss, *arguments, **named)
            return timed(of_tensor, loss, arguments, named)

        def autograd_backward(tensors: Any, *arguments: Any, **named: Any) -> None:
            if is_compiling():
                return of_any(tensors, *arguments, **named)
            return timed(of_any, tensors, arguments, named)

        def grad(outputs: Any, inputs: Any, *arguments: Any, **named: Any) -> Any:
            if is_compiling() or not self._has_replayed:
                return of_some(outputs, inputs, *arguments, **named)
            from autotune.runtime.capture import gradients

            return gradients.grad(of_some, outputs, inputs, *arguments, **named)

        of_some = torch.autograd.grad
        patches.replace(torch.autograd, "grad", grad)
        patches.replace(Tensor, "backward", backward)
        patches.replace(torch.autograd, "backward", autograd_backward)
