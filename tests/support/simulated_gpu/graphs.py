"""`torch.cuda.CUDAGraph` and `torch.cuda.graph`. device/graphs.cpp records and replays."""

import itertools
import warnings
import weakref
from contextlib import contextmanager

import torch

from simulated_gpu.library import native

_numbers = itertools.count(1)  # of graphs and of pools


class CUDAGraph:
    """It raises and warns as aten/src/ATen/cuda/CUDAGraph.cpp does."""

    def __init__(self):
        self._number = next(_numbers)
        self._pool = None
        self._release = None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if self._pool:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        self._pool = pool or next(_numbers)
        native.begin_capture(self._number, self._pool)
        self._release = weakref.finalize(self, native.reset_graph, self._number)

    def capture_end(self):
        if not native.end_capture():
            warnings.warn(
                "The CUDA Graph is empty. This usually means that the graph was attempted to be "
                "captured on wrong device or stream.",
                stacklevel=2,
            )

    def pool(self):
        self._require_capture("pool()")
        return self._pool

    def replay(self):
        self._require_capture("replay")
        torch.ops.simulated_gpu.replay(self._number)

    def reset(self):
        if self._pool:
            self._release()
        self._pool = None

    def _require_capture(self, method):
        if not self._pool:
            raise RuntimeError(
                f"Called CUDAGraph::{method} without a preceding successful capture."
            )


@contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    """Rule: it first waits for the device, and empties the cache. (torch/cuda/graphs.py)"""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    with torch.cuda.stream(stream):
        cuda_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            cuda_graph.capture_end()


TORCH_CUDA = {
    "CUDAGraph": CUDAGraph,
    "graph": graph,
    "graph_pool_handle": lambda: next(_numbers),
    "is_current_stream_capturing": lambda: bool(native.is_capturing_here()),
}
