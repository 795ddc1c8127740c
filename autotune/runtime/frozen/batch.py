"""A call's arguments and its outputs, seen as rows."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autotune import _torch
from autotune._torch import calls
from autotune.runtime import tree
from autotune.runtime.frozen import digests
from autotune.runtime.frozen.state import is_plain

Call = Callable[[Any, Any], Any]  # given the positional and the named arguments
_VALUES = (str, bytes, int, float, type(None), enum.Enum, torch.dtype, torch.device)


class Uncachable(Exception):
    """Raised when a module's outputs cannot be kept. The message says why."""


def _check_rebuilds(spec: Any, verb: str) -> None:
    """Raise unless this structure is nothing but its tensors and constants."""
    if spec is None:
        return
    if isinstance(spec, tree.Fixed):
        kind = type(spec.value)
        is_whole = isinstance(spec.value, _VALUES)
    elif isinstance(shell := spec[0], tree.Shell):
        kind = shell.key[0]
        members = getattr(shell.value, "__dict__", {})
        others = members.keys() - {*shell.names, "data"}  # a UserDict's items are in `data`
        is_whole = all(members[name] is None for name in others)
    else:
        kind = shell
        is_whole = kind in (list, tuple) or hasattr(kind, "_fields") or hasattr(kind, "n_fields")
    if not is_whole:
        raise Uncachable(f"it {verb} a {kind.__name__}, which is more than tensors and constants")
    for child in spec[1:] if isinstance(spec, tuple) else ():
        _check_rebuilds(child, verb)


class Tensors:
    """A structure's distinct tensors, and what it takes to rebuild the structure."""

    def __init__(self, structure: object) -> None:
        leaves: list[Tensor] = []
        self.spec = tree.flatten(structure, leaves)
        self.all = list({id(each): each for each in leaves}.values())
        index_of = {id(each): index for index, each in enumerate(self.all)}
        self.places = tuple(index_of[id(each)] for each in leaves)

    def check(self, verb: str) -> None:
        """Raise `Uncachable` unless the structure is just plain tensors and constants.

        `verb` goes into the message: "is given" or "returns".
        """
        _check_rebuilds(self.spec, verb)
        if not all(is_plain(each) and not vars(each) for each in self.all):
            raise Uncachable(f"it {verb} a tensor that is sparse, nested or more than its values")

    def rebuilt(self, tensors: Sequence[Tensor]) -> Any:
        """Return the structure with these tensors in place of `all`."""
        return tree.unflatten(self.spec, (tensors[place] for place in self.places))


def modes() -> tuple[object, ...]:
    """Return the settings of this thread on which a call's results depend."""
    casts = [
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        for kind in ("cpu", "cuda", "mps")
    ]
    gradients = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return *casts, *gradients, torch.get_default_dtype(), _torch.tf32()


class Batch(Tensors):
    """A call's arguments. Each tensor as long as the first has rows, and the others are shared."""

    def __init__(self, arguments: Sequence[Any], named: dict[str, Any]) -> None:
        super().__init__((arguments, named))
        self.check("is given")
        self.size = next((len(each) for each in self.all if each.dim()), 0)
        if not self.size:
            raise Uncachable("it is given no batch")
        if torch.is_grad_enabled() and any(each.requires_grad for each in self.all):
            raise Uncachable("its input needs a gradient")
        self.with_rows = [each for each in self.all if self.has_rows(each)]
        self.device = self.with_rows[0].device
        self.elements = sum(each.numel() for each in self.with_rows)
        layouts = [
            (each.dtype, each.device, each.shape[1:], each.stride()[1:])
            if self.has_rows(each)
            else digests.of_tensors([each])
            for each in self.all
        ]
        # All but the rows' number and values.
        self.kind = self.spec, self.places, modes(), *layouts
        self.keys = list(map(b"".join, zip(*map(digests.of_rows, self.with_rows))))

    def has_rows(self, tensor: Tensor) -> bool:
        """Return whether the tensor has a row for each row of the batch."""
        return tensor.dim() > 0 and len(tensor) == self.size

    def of_rows(self, rows: list[int]) -> tuple[Any, Any]:
        """Return the arguments for some of the rows, with the same strides if possible."""

        def taken(tensor: Tensor) -> Tensor:
            values = torch.stack([tensor[row] for row in rows])
            if 0 in tensor.stride():
                return values
            return values.new_empty_strided(values.shape, tensor.stride()).copy_(values)

        arguments, named = self.rebuilt([taken(t) if self.has_rows(t) else t for t in self.all])
        return arguments, named


class Outputs:
    """The form of a call's outputs: their structure, their strides, and which share memory."""

    def __init__(self, outputs: Tensors, size: int) -> None:
        outputs.check("returns")
        if not outputs.all or any(not each.dim() or len(each) != size for each in outputs.all):
            raise Uncachable("it returns something other than one row for each row of its input")
        if any(0 in each.stride() or each.is_conj() or each.is_neg() for each in outputs.all):
            raise Uncachable("it returns an expanded or conjugated view")
        if any(each.requires_grad for each in outputs.all):
            raise Uncachable("its output needs a gradient")
        # The structure is kept with empty tensors, so that it holds no memory.
        self._structure = Tensors(outputs.rebuilt([each.new_empty(0) for each in outputs.all]))
        self._storages = {
            calls.storage_of(each): (each.untyped_storage().nbytes(), each.device)
            for each in outputs.all
        }
        self._views = [
            (calls.storage_of(t), t.dtype, (t.storage_offset(), t.shape, t.stride()))
            for t in outputs.all
        ]
        self.row_bytes = sum(each.nbytes for each in outputs.all) // size
        self._types_and_shapes = _types_and_shapes(outputs.all)

    def fits(self, tensors: list[Tensor]) -> bool:
        """Return whether the tensors have these outputs' types and shapes."""
        return _types_and_shapes(tensors) == self._types_and_shapes

    def made_of(self, values: Sequence[Tensor]) -> Any:
        """Return new outputs with these values. The script may change them as it likes."""
        storages = {
            key: torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()
            for key, (size, device) in self._storages.items()
        }
        made = [
            torch.empty(0, dtype=dtype, device=storages[key].device).set_(storages[key], *place)
            for key, dtype, place in self._views
        ]
        return self._structure.rebuilt([each.copy_(value) for each, value in zip(made, values)])


def _types_and_shapes(tensors: list[Tensor]) -> list[tuple[torch.dtype, torch.Size]]:
    return [(each.dtype, each.shape) for each in tensors]
