"""Streams, events and waits. Each device has one queue, which device/driver.cpp keeps."""

import time

import torch

from simulated_gpu import cards
from simulated_gpu.cards import index_of
from simulated_gpu.library import native

CYCLES_PER_S = 1e9


class Event:
    """Marks the time at which the work that is queued so far will be done."""

    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self._done_at_s = 0.0

    def record(self, stream=None):
        self._done_at_s = native.idle_at_s(index_of(stream.device if stream else None))

    def query(self):
        return self._done_at_s <= time.monotonic()

    def synchronize(self):
        time.sleep(max(0.0, self._done_at_s - time.monotonic()))

    def wait(self, stream=None):
        """The one queue is in order already."""

    def elapsed_time(self, end_event):
        return (end_event._done_at_s - self._done_at_s) * 1000


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        index = identity.get("device_index", index_of(device))
        return super().__new__(cls, device=torch.device("cuda", index))

    def wait_stream(self, stream):
        """The one queue is in order already."""

    def wait_event(self, event):
        """The one queue is in order already."""

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event


def set_stream(stream) -> None:
    """Rule: selecting a stream selects its device. (`StreamContext` in torch/cuda/__init__.py)"""
    if stream is not None:
        cards.exchange_device(stream.device.index)


def on_stream(stream):
    return torch.cuda.device(-1 if stream is None else stream.device)


def synchronize(device=None) -> None:
    cards.lazy_init()
    index = index_of(device)
    with torch.cuda.device(index):
        if native.is_capturing_here():
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    time.sleep(max(0.0, native.idle_at_s(index) - time.monotonic()))


def set_sync_debug_mode(debug_mode) -> None:
    native.set_waits_raise(debug_mode in ("error", 2))


def sleep(cycles: int) -> None:
    native.keep_busy(index_of(None), cycles / CYCLES_PER_S)


TORCH_CUDA = {
    "Event": Event,
    "Stream": Stream,
    "current_stream": lambda device=None: Stream(device),
    "default_stream": lambda device=None: Stream(device),
    "set_stream": set_stream,
    "stream": on_stream,
    "synchronize": synchronize,
    "get_sync_debug_mode": lambda: 2 if native.get_waits_raise() else 0,
    "set_sync_debug_mode": set_sync_debug_mode,
    "_sleep": sleep,
}
