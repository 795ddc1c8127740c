"""Tells whether a worker could send a batch to the process that trains.

A worker pickles in a thread whose errors reach nobody, so the loop would wait for ever.
"""

import io
import pickle

from torch import Tensor

from autotune.runtime import tree
from autotune.runtime.data import reads


class _Pickler(pickle.Pickler):
    """Pickles all but the tensors, which a worker would move to shared memory."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_id(self, item: object) -> int | None:
        if not isinstance(item, Tensor):
            return None
        self.tensors.append(item)
        return len(self.tensors) - 1


class _Unpickler(pickle.Unpickler):
    """Rebuilds what `_Pickler` wrote, round the same tensors."""

    def __init__(self, file: io.BytesIO, tensors: list[Tensor]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_load(self, index: int) -> Tensor:
        return self._tensors[index]


def why_not_shared(values: object, name: str) -> str:
    """Return why a worker could not share the tensors in `values`. It calls them `name`."""
    if reads.need_gradient(values):
        return reads.NEEDS_GRADIENT
    if not all(tensor.is_cpu for tensor in tree.tensors(values)):
        return f"{name} are already on the GPU, which a worker cannot share"
    return ""


def why_not_sent(batch: object) -> str:
    """Return why this batch could not come from a worker, or an empty string."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        pickler.dump(batch)
        file.seek(0)
        _Unpickler(file, pickler.tensors).load()
    except Exception as error:  # the batch's own classes may raise anything
        return (
            f"a worker could not send its batches ({type(error).__name__}: {error!s:.150}). "
            "Make them of tensors, built-in containers, and classes at the top of a module"
        )
    return why_not_shared(pickler.tensors, "its batches")
