"""Runs a call that needs no gradients in channels-last, operation by operation, without Dynamo.

A convolution's result stays in channels-last, as a `_LaidOut`, for as long as it only goes through
the operations listed here. Before anything else sees it, that very object becomes the plain tensor
that eager PyTorch would have made. It has no views until then, so nothing else has to change.

Extensions and TorchScript read a tensor without asking its class. A profile function and
`before_script` see them coming, and have the rest of the call run as written.
"""

import dis
import functools
import math
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import pairwise
from time import perf_counter
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from autotune._torch import calls, evaluation
from autotune.runtime import guest, source, tree
from autotune.runtime.numerics import Precision, first_excess, fresh_casts, relative_error
from autotune.runtime.replay.refusals import DIFFERS

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_CONVOLUTIONS = {
    name: getattr(functional, name)
    for name in ("conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d")
}
_CONVOLVING = frozenset(_CONVOLUTIONS.values())
_POINTWISE = (
    "relu relu_ relu6 leaky_relu leaky_relu_ elu selu gelu silu mish hardtanh hardswish "
    "hardsigmoid softplus sigmoid sigmoid_ tanh tanh_ add add_ sub sub_ mul mul_ div div_"
)
_SPATIAL = (
    "max_pool2d max_pool3d avg_pool2d avg_pool3d adaptive_avg_pool2d adaptive_avg_pool3d "
    "group_norm interpolate"
)
# Each treats the rows of a batch alike, draws no random numbers, and returns no view.
_CARRIED = {
    *_CONVOLVING,
    *(
        getattr(owner, name)
        for name in f"{_POINTWISE} {_SPATIAL}".split()
        for owner in (functional, torch, Tensor)
        if hasattr(owner, name)
    ),
    torch.cat,
}
_UNLESS_TRAINING = {functional.batch_norm, functional.dropout, functional.dropout2d}
_PROPERTIES = ("shape", "dtype", "device", "ndim", "is_cuda", "is_nested", "requires_grad")
_QUERIES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
}
_HARMLESS_MODULES = {"builtins", "math", "time", "_operator"}
_HARMLESS_OWNERS = list, tuple, dict, set, str, int, float
_NON_DISPATCHING_METHODS = {"as_subclass", "new", "set_"}
# A profile function does not see these being called, and they do not ask a tensor's class either.
_UNPROFILED = {"Tensor", "FloatTensor", "Variable", "type", "map"}
_PLAIN = Tensor, nn.Parameter
_SCALARS = {int, float, bool, str, type(None)}
_SEQUENCES = list, tuple
_UNFIT = "an argument with which no operation is laid out"
_INTERNAL = source.TORCH, source.PACKAGE
_CHECKED_ROWS = 16  # from so many, torch chooses the kernels that it would for any larger batch
_MOST_CHECKS = 2048  # of different operations and sizes. Further ones run as written
_ById = dict[int, Tensor]


def count_convolutions(module: nn.Module) -> int:
    """Return the number of 2D and 3D convolution layers in the module."""
    kinds = nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d
    return sum(isinstance(each, kinds) for each in module.modules())


def _has_standard_strides(tensor: Tensor) -> bool:
    """Return whether the strides are exactly those of a new contiguous tensor.

    Unlike `is_contiguous`, this counts the sizes of 1, by which torch also chooses a layout.
    """
    shape = tensor.shape
    return tensor.stride() == tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _is_harmless(function: Any) -> bool:
    """Return whether a built-in function asks a tensor's class before it reads the memory."""
    name = function.__name__
    owner = function.__self__
    if isinstance(owner, Tensor):
        return not (name.startswith("_") or name in _NON_DISPATCHING_METHODS)
    if function.__module__ == functional.linear.__module__:
        return True
    if vars(torch).get(name) is function:
        return not name.startswith("_")
    return function.__module__ in _HARMLESS_MODULES or isinstance(owner, _HARMLESS_OWNERS)


@functools.lru_cache(maxsize=4096)
def _called_names(code: CodeType) -> set[str]:
    """Return the names that a function may call, and does not just pass to `isinstance`."""
    return {
        one.argval
        for one, following in pairwise(dis.get_instructions(code))
        if one.opcode in dis.hasname and "CALL" not in following.opname
    }


def _may_call_unprofiled(frame: FrameType) -> bool:
    """Return whether the frame may read a tensor by a call that a profile function misses."""
    for name in _called_names(frame.f_code):
        value = frame.f_globals.get(name)
        is_tensor_class = isinstance(value, type) and issubclass(value, Tensor)
        if name in _UNPROFILED or is_tensor_class or type(value) is functools.partial:
            return True
    return False


class _LaidOut(Tensor):
    """A tensor in channels-last, where eager PyTorch would have had a contiguous one."""

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: object,
        arguments: Sequence[Any] = (),
        named: dict[str, Any] | None = None,
    ) -> Any:
        return _current.operate(function, arguments, named or {})


def _set_class(tensors: Iterable[Tensor], kind: type[Tensor]) -> None:
    for tensor in tensors:
        tensor.__class__ = kind


def _restore(tensor: Tensor) -> None:
    """Make a `_LaidOut` what eager PyTorch would have made, in place."""
    tensor.__class__ = Tensor
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = tensor.clone(memory_format=torch.contiguous_format)


def _flat_arguments(arguments: Sequence[Any]) -> list[Any]:
    """Return the arguments with each list's items in its place. A `tree` is too slow for this."""
    values: list[Any] = []
    for each in arguments:
        values += (len(each), *each) if isinstance(each, _SEQUENCES) else (each,)
    return values


def _kind(value: Any, is_laid_out: bool) -> object:
    """Return all of an argument that a check depends on, which the size of the batch is not."""
    if type(value) in _SCALARS:
        return type(value), value
    if type(value) not in _PLAIN or value.layout != torch.strided or value.is_nested:
        return _UNFIT
    if value.requires_grad and torch.is_grad_enabled():
        return _UNFIT
    shape = value.shape
    rows = min(shape[0], 2) if shape else 1
    return is_laid_out, rows, shape[1:], value.stride(), value.dtype, value.device


def _may_carry(
    function: Callable[..., Any], arguments: Sequence[Any], named: dict[str, Any]
) -> bool:
    """Return whether this use of an operation keeps the rows of the batch apart."""
    if function in _UNLESS_TRAINING:
        return named.get("training") is False
    if function is torch.cat:
        return (arguments[1] if len(arguments) > 1 else named.get("dim")) == 1
    return function in _CARRIED


def _in_channels_last(
    function: Callable[..., Any], arguments: Sequence[Any], named: dict[str, Any]
) -> Any:
    """Run the operation, with the weight in channels-last if it is a convolution."""
    if function in _CONVOLVING:
        given, weight, *rest = arguments
        arguments = given, weight.to(memory_format=_FORMATS[weight.dim()]), *rest
    return function(*arguments, **named)


def _difference(
    function: Callable[..., Any], arguments: Sequence[Any], named: dict[str, Any], batch: Tensor
) -> str:
    """Run an operation both ways on copies of its first rows, and say how the results differ."""

    def run(call: Any, layout: torch.memory_format) -> Tensor:
        def rows(tensor: Tensor) -> Tensor:
            is_weight = function in _CONVOLVING and tensor is not batch
            has_rows = not is_weight and tensor.dim() == batch.dim() and len(tensor) == len(batch)
            return (tensor[:_CHECKED_ROWS] if has_rows else tensor).clone(memory_format=layout)

        given, options = tree.mapped(rows, (arguments, named))
        result: Tensor = call(*given, **options)
        for each in tree.tensors((given, options)):
            if each is not result and calls.storage_of(each) == calls.storage_of(result):
                raise NotImplementedError("a view would not follow when its base is restored")
        return result

    with fresh_casts():
        theirs = run(function, torch.contiguous_format)
        ours = run(lambda *a, **k: _in_channels_last(function, a, k), torch.preserve_format)
    if ours.dtype != theirs.dtype or not _has_standard_strides(theirs):
        raise NotImplementedError("restoring it would not give what eager PyTorch makes")
    precision = Precision.FLOAT32 if theirs.is_cpu else Precision.TF32
    precision = Precision.HALF if theirs.element_size() < 4 else precision
    return first_excess({"result": relative_error([ours], [theirs])}, precision, dict)


class Layout:
    """Runs calls in channels-last, and checks each kind of operation when it first comes.

    `on_refusal(reason)` is told if an operation gives other results in channels-last.
    """

    def __init__(self, on_refusal: Callable[[str], None]) -> None:
        self.served = 0  # convolutions
        self.checking_s = 0.0
        self._on_refusal = on_refusal
        self._verdicts: dict[Hashable, bool] = {}
        self._made: list[weakref.ref[Tensor]] = []
        self._thread: int | None = None  # whose call is being laid out
        self._entries = {name: self._entry(plain) for name, plain in _CONVOLUTIONS.items()}

    def call(
        self, function: Callable[..., Any], arguments: Sequence[Any], named: dict[str, Any]
    ) -> Any:
        """Return `function(*arguments, **named)`."""
        global _current
        is_patched = any(getattr(functional, k) is not plain for k, plain in _CONVOLUTIONS.items())
        if is_patched or sys.getprofile() or evaluation.is_overridden():
            return function(*arguments, **named)
        _current = self
        self._thread = threading.get_ident()
        try:
            vars(functional).update(self._entries)
            sys.setprofile(self._watch)
            return function(*arguments, **named)
        finally:
            self.stop()

    def stop(self) -> None:
        """Have the rest of the running call, if there is one, run as written."""
        if self._thread != threading.get_ident():
            return
        self._thread = None
        sys.setprofile(None)
        vars(functional).update(_CONVOLUTIONS)
        while self._made:
            tensor = self._made.pop()()
            if type(tensor) is _LaidOut:
                _restore(tensor)

    def before_script(self, plain: Callable[..., Any]) -> Callable[..., Any]:
        """Return a replacement for the `__call__` of TorchScript's functions."""

        def call(*arguments: Any, **named: Any) -> Any:
            self.stop()
            return plain(*arguments, **named)

        return call

    def _entry(self, plain: Callable[..., Any]) -> Any:
        """Return a replacement for a convolution function, which goes through `operate`."""
        return functools.wraps(plain)(lambda *given, **named: self.operate(plain, given, named))

    def _watch(self, frame: FrameType, event: str, function: Callable[..., Any]) -> None:
        """As the profile function, stop before any code that could read a `_LaidOut` directly."""
        if event == "c_call":
            if function.__name__ in evaluation.HARMLESS:
                return
            if not (frame.f_code.co_filename.startswith(source.PACKAGE) or _is_harmless(function)):
                self.stop()
        elif event == "call":
            is_plumbing = frame.f_code.co_filename.startswith(_INTERNAL)
            if not is_plumbing and _may_call_unprofiled(frame):
                self.stop()

    def operate(
        self, function: Callable[..., Any], arguments: Sequence[Any], named: dict[str, Any]
    ) -> Any:
        """Run one operation, in channels-last if that is known to give the same."""
        is_running = self._thread == threading.get_ident()
        if is_running:
            sys.setprofile(None)  # our own work is many small calls
        try:
            values = _flat_arguments((*arguments, *named.values()))
            laid_out: _ById = {id(each): each for each in values if type(each) is _LaidOut}
            _set_class(laid_out.values(), Tensor)
            if is_running and self._keeps_layout(function, arguments, named, values, laid_out):
                return self._carry(function, arguments, named, values, laid_out)
            for tensor in laid_out.values():
                _restore(tensor)
            if not laid_out and function not in _CONVOLVING:
                self.stop()  # it lies deeper in the arguments
        finally:
            if is_running and self._thread:
                sys.setprofile(self._watch)
        return function(*arguments, **named)

    def _keeps_layout(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        named: dict[str, Any],
        values: list[Any],
        laid_out: _ById,
    ) -> bool:
        """Return whether this operation may run in channels-last. A new kind is checked first."""
        if not (laid_out or function in _CONVOLVING):
            return False
        if function in _QUERIES:
            return True
        if "out" in named or not _may_carry(function, arguments, named):
            return False
        kinds = [_kind(each, id(each) in laid_out) for each in values]
        if _UNFIT in kinds:
            return False
        key = function, *map(torch.is_autocast_enabled, ("cpu", "cuda")), *named, *kinds
        verdict = self._verdicts.get(key)
        if verdict is None and len(self._verdicts) < _MOST_CHECKS:
            tensors = [each for each in values if isinstance(each, Tensor)]
            is_plain = all(id(each) in laid_out or _has_standard_strides(each) for each in tensors)
            batch = next(iter(laid_out.values()), tensors[0] if tensors else None)
            verdict = is_plain and self._check(function, arguments, named, batch)
            self._verdicts[key] = verdict
        return bool(verdict)

    def _check(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        named: dict[str, Any],
        batch: Tensor | None,
    ) -> bool:
        """Return whether the operation gives the same in both layouts, and report it if not."""
        if batch is None or batch.dim() not in _FORMATS or not batch.is_floating_point():
            return False
        began = perf_counter()
        try:
            problem = _difference(function, arguments, named, batch)
        except Exception as error:  # eager PyTorch then raises its own, if it has one
            guest.reraise_signal(error)
            return False
        finally:
            self.checking_s += perf_counter() - began
        if problem:
            with guest.guard:
                self._on_refusal(f"{DIFFERS}: in `{function.__name__}`, {problem}")
        return not problem

    def _carry(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        named: dict[str, Any],
        values: list[Any],
        laid_out: _ById,
    ) -> Any:
        """Run the operation in channels-last, and make a new result in that layout a `_LaidOut`."""
        try:
            result = _in_channels_last(function, arguments, named)
            is_new = type(result) is Tensor and not any(result is each for each in values)
            if is_new and not (result.is_contiguous() and _has_standard_strides(result)):
                self._made.append(weakref.ref(result))
                result.__class__ = _LaidOut
        finally:
            _set_class(laid_out.values(), _LaidOut)
        self.served += function in _CONVOLVING
        return result


_current = Layout(lambda reason: None)  # that made the `_LaidOut` tensors which are alive
