"""Finds a hand-written backward that reads more than its forward left for it.

A replay runs it early, so it would miss what a script sets between the loss and `backward`.
"""

import dis
import types
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch

from autotune.runtime import source

_FIXED_ON_CONTEXT = {"saved_tensors", "needs_input_grad"}


def _subclasses(kind: type) -> Iterator[type]:
    for each in kind.__subclasses__():
        yield each
        yield from _subclasses(each)


def _is_users(function: Any) -> bool:
    return isinstance(function, types.FunctionType) and source.is_users(
        function.__code__.co_filename
    )


def _is_library(value: Any) -> bool:
    if isinstance(value, types.ModuleType):
        return not source.is_users(getattr(value, "__file__", None) or source.TORCH)
    return isinstance(value, types.BuiltinFunctionType | types.FunctionType) and not _is_users(
        value
    )


def _reads_outside(backward: types.FunctionType) -> bool:
    code = backward.__code__
    named = source.names_in(code).globals & backward.__globals__.keys()
    if backward.__closure__ or not all(_is_library(backward.__globals__[name]) for name in named):
        return True
    # `ctx.scale` is what the forward saw, but `ctx.layer.scale` is read only now.
    steps = list(dis.get_instructions(code))
    for before, (step, after) in zip(steps, pairwise(steps[1:])):
        loaded = (
            before.argval[-1]
            if isinstance(before.argval, tuple) and before.argval
            else before.argval
        )
        is_context = "LOAD_FAST" in before.opname and (loaded,) == code.co_varnames[:1]
        if is_context and step.opname == "LOAD_ATTR" and step.argval not in _FIXED_ON_CONTEXT:
            is_key = after.opname == "LOAD_CONST" and isinstance(after.argval, str)
            if is_key or after.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_FAST"):
                return True
    return False


def reading_outside() -> str:
    """The name of such a function of the user's, if there is one."""
    for kind in _subclasses(torch.autograd.Function):
        backward: Any = getattr(kind, "backward", None)
        backward = getattr(backward, "__wrapped__", backward)
        if _is_users(backward) and _reads_outside(backward):
            return kind.__name__
    return ""
