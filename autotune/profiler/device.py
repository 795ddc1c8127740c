"""Tells when a GPU is working, and for a few steps makes each part wait for its own work."""

import threading
from typing import Any

import torch
from torch.compiler import is_compiling

from autotune.patches import Patches


class Device:
    """The training device. On a CPU, its methods do nothing.

    A GPU works after the call that asked has returned. So the line that happens to wait, such as
    `loss.item()`, says nothing of whose work it was. While `is_draining`, every module, backward
    pass and update waits for its own, and the stacks of that time show how the work is shared.
    """

    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._stream: torch.cuda.Stream | None = None
        self._lock = threading.Lock()
        self.device = torch.device("cpu")
        self.is_draining = False

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    def attach(self, device: torch.device) -> None:
        """Begin to watch a device, from the thread that trains on it."""
        self.device = device
        if not self.is_gpu:
            return
        self._stream = torch.cuda.current_stream(device)
        plain_backward = torch.autograd.backward
        plain_capture: Any = getattr(torch.cuda.CUDAGraph, "capture_begin", None)

        def backward(*arguments: Any, **named: Any) -> None:
            if is_compiling():
                return plain_backward(*arguments, **named)
            plain_backward(*arguments, **named)
            return self.drain()

        def capture_begin(*arguments: Any, **named: Any) -> None:
            with self._lock:  # a query, from any thread, would break the script's capture
                self._stream = None
            plain_capture(*arguments, **named)

        self._patches.replace(torch.autograd, "backward", backward)
        if plain_capture:
            self._patches.replace(torch.cuda.CUDAGraph, "capture_begin", capture_begin)

    def is_busy(self) -> bool:
        """Return whether work is queued. Any thread may ask."""
        with self._lock:
            return self._stream is not None and not self._stream.query()

    def drain(self) -> None:
        """Wait for the queued work, if `is_draining`."""
        if self.is_draining and self._stream is not None:
            torch.cuda.synchronize(self.device)

    def finish_update(self) -> None:
        """Drain after an optimizer's step. `timeline` knows the update by this method's name."""
        self.drain()
