"""The values in arrays and tables, for a fingerprint: all of them, or a sample of bounded size."""

import marshal
import os
from collections.abc import Collection
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch

WHOLE_BYTES = 2**20  # labels and index lists fit, and take about a millisecond
_SAMPLED_VALUES, _SAMPLED_ROWS, _SAMPLED_OBJECTS = 4096, 256, 256


def stamp(path: Any) -> tuple[int, ...]:
    """Changes when a file does. The change time cannot be set back, as the other can."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return ()
    return found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino


def _step(count: int, most: int) -> int:
    """Odd, so that it does not keep to one column."""
    return 1 if count <= most else (count // most) | 1


def of_array(array: np.ndarray, exact: bool) -> Any:
    if array.dtype.hasobject or array.dtype.kind == "T":
        return array.flat[:: 1 if exact else _step(array.size, _SAMPLED_VALUES)].tolist()
    if exact or array.nbytes <= WHOLE_BYTES:
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    return array.flat[:: _step(array.size, _SAMPLED_VALUES)].tobytes()


def of_tensor(tensor: torch.Tensor, exact: bool) -> Any:
    """An edit through `.numpy()` or `.data` leaves a tensor's version as it is."""
    if exact:
        dense = tensor.detach().to_dense().cpu().contiguous().as_subclass(torch.Tensor)
        return dense.reshape(-1).view(torch.uint8).numpy().data
    with suppress(TypeError, RuntimeError, ValueError):  # sparse, lazy, bf16, or on a GPU
        return of_array(tensor.detach().numpy(), False)
    return None


def of_table(table: Any, exact: bool) -> Any:
    """For pandas and Polars, whose objects keep caches that reading fills."""
    step = 1 if exact else _step(len(table), _SAMPLED_ROWS)
    rows = getattr(table, "iloc", table)
    if not hasattr(table, "columns"):
        labels = table.index[::step].to_numpy() if rows is not table else None
        return str(table.dtype), len(table), labels, rows[::step].to_numpy()
    if rows is table:
        return table.columns, [of_table(column, exact) for column in table.get_columns()]
    # A narrow column, such as the labels, is the likeliest to be edited, and is cheap to read.
    step = 1 if exact else _step(table.size, WHOLE_BYTES // 8)
    columns = [column.to_numpy() for _, column in rows[::step].items()]
    return list(table.columns), table.shape, table.index[::step].to_numpy(), columns


def _is_plain(item: Any) -> bool:
    if isinstance(item, list | tuple | dict):
        parts = item.values() if isinstance(item, dict) else item
        return type(item) in (list, tuple, dict) and all(map(_is_plain, islice(parts, 8)))
    return type(item) in (str, int, float, bool, bytes, type(None))


def _sample(items: Collection[Any], most: int) -> list[Any]:
    if isinstance(items, list | tuple):
        return list(items[:: _step(len(items), most)])
    return list(islice(items, most))


def of_items(items: Collection[Any], exact: bool) -> bytes | list[Any]:
    """Many plain values as bytes, at the speed of C. Anything else as items still to be read."""
    if not exact and _is_plain(first := next(iter(items))):
        with suppress(ValueError):
            most = WHOLE_BYTES // len(marshal.dumps(first, 2)) + 1
            return marshal.dumps(_sample(items, most), 2)  # version 2 ignores what is shared
    return list(items) if exact else _sample(items, _SAMPLED_OBJECTS)
