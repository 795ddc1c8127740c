"""Follows one real eager step, to find what a recording would freeze or could not do."""

import random
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from autotune.runtime import private, source, tree
from autotune.runtime.capture.guard import Guard
from autotune.runtime.data.fingerprint import generator_state

_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__, Tensor.__format__}
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_MOST_LINES = 2000


class _Calls(TorchFunctionMode):
    """On a CPU, reading values back never reaches the dispatcher."""

    def __init__(self, note: Callable[[], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # A graph would keep the value that a CPU tensor has now, or could not copy it at all.
        mixed = {tensor.is_cuda for tensor in tree.tensors((args, kwargs, result))} == {True, False}
        if func in _READS or mixed:
            self._note()
        return result


class _Operations(private.TorchDispatchMode):
    def __init__(self, note: Callable[[], None]) -> None:
        super().__init__()
        self._note, self.count = note, 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not op.is_view
        depends = bool(_DATA_DEPENDENT.intersection(op.tags))
        if op is torch.ops.aten.index.Tensor:
            depends = any(i.dtype in (torch.bool, torch.uint8) for i in tree.tensors(args[1]))
        if depends:
            self._note()
        return op(*args, **(kwargs or {}))


@contextmanager
def _noting_waits(note_wait: Callable[[], None], on_cuda: bool) -> Iterator[None]:
    if not on_cuda:
        yield
        return
    mode, show = torch.cuda.get_sync_debug_mode(), warnings.showwarning

    def note(message: Any, *details: Any) -> None:
        if "called a synchronizing" in str(message):
            note_wait()
        elif "Synchronization debug mode" not in str(message):
            show(message, *details)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", ".*(synchronizing|Synchronization debug)")
        warnings.showwarning = note  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)


class Scout:
    """After `run`, `problem` is empty if the step can be recorded."""

    def __init__(self, roots: dict[str, Any], on_cuda: bool) -> None:
        self._roots, self._on_cuda = roots, on_cuda
        self.waits: list[str] = []
        self.written: list[Tensor] = []  # long-lived tensors that the step changes in place
        self.problem = ""
        self.operations = 0

    def run(self, step: Callable[[], Any]) -> Any:
        guard = Guard(self._roots)
        owned = [g for g in guard.reach.generators if not isinstance(g, torch.Generator)]
        generators = [random, np.random, *owned]
        states = list(map(generator_state, generators))
        versions = list(map(private.version, guard.reach.tensors))
        lines = 0

        def look(where: str) -> None:
            if list(map(generator_state, generators)) != states:
                self.problem = (
                    f"{where} draws a random number outside torch, and a recording would keep one "
                    "draw for ever. Draw it with torch"
                )
            elif not guard.holds() and (later := Guard(self._roots)).key() != guard.key():
                self.problem = (
                    f"{where} changes {guard.difference(later)}, and a recording runs no Python. "
                    "Keep it in a buffer that is changed in place, or change it outside the step"
                )

        def after(file: str, line: int) -> None:
            nonlocal lines
            lines += 1
            if lines < _MOST_LINES and not self.problem:
                look(source.place(file, line))

        def wait() -> None:
            self.waits.append(source.running_line(frame))

        frame, operations = sys._getframe(), _Operations(wait)
        watching = _noting_waits(wait, self._on_cuda)
        with watching, _Calls(wait), operations, source.each_line(after):
            result = step()
        if not self.problem:
            look("the step")
        if self.waits:
            cause = "waits for the GPU" if self._on_cuda else "depends on a tensor's values"
            self.problem = (
                f"{self.waits[0]} {cause}. Keep the value in a tensor on the device, "
                "or return it and read it outside the step"
            )
        self.operations = operations.count
        tensors = zip(guard.reach.tensors, versions)
        self.written = [tensor for tensor, was in tensors if private.version(tensor) != was]
        return result
