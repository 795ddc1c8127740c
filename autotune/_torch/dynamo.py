"""Dynamo's private names: the options that make it guard all that a step reads, and its guards.

Importing this module imports Dynamo, which takes a second or two.
"""

import functools
import os
import random
import re
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch._dynamo

from autotune._torch.group import Group

# Dynamo's defaults give up these guards for speed. Without any one of them, nothing is recorded.
SAFETY_OPTIONS = {
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "assume_dunder_attributes_remain_unchanged": False,
    "use_numpy_random_stream": True,  # or NumPy's draws would become torch's
}
_RECORDING_SAFETY_OPTIONS = {"specialize_float": True, "suppress_errors": False}
RECORDING_OPTIONS = {
    **_RECORDING_SAFETY_OPTIONS,
    "allow_rnn": True,
    "record_runtime_overhead": False,
}
_process_options: dict[str, Any] = {}


def failure_type() -> type[Exception]:
    """Return the class of every error of Dynamo's and of its backends'."""
    return torch._dynamo.exc.TorchDynamoException


def is_turned_off() -> bool:
    return os.environ.get("TORCHDYNAMO_DISABLE") == "1" or bool(torch._dynamo.config.disable)


def as_in_a_fresh_script(ragged: bool) -> None:
    """Keep trials at many batch sizes from making our torch.compile generalise, or give up."""
    _process_options.update(automatic_dynamic_shapes=ragged, recompile_limit=64)


def _break_graph(why: str) -> None:
    torch._dynamo.exc.unimplemented(gb_type=why, context="", explanation=why, hints=[])


def _refuse_generator(*_: Any, **__: Any) -> None:
    """Dynamo would keep one generator's state, or one shuffle's order, for ever."""
    _break_graph("it uses Python's random generator")


@contextmanager
def strict(is_users: Callable[[str], bool], **more: Any) -> Iterator[None]:
    """Run Dynamo without the shortcuts that would change the model. `is_users` judges a file."""
    config = torch._dynamo.config
    generators: Any = torch._dynamo.variables.misc.RandomVariable
    wrappers: Any = torch._dynamo.variables.functions.WrapperUserFunctionVariable
    make_generator = generators.__init__
    call_wrapper = wrappers.call_function

    def call_unless_memoised(wrapper: Any, *arguments: Any, **named: Any) -> Any:
        """Dynamo would ignore the memo, and compute anew what eager Python looks up."""
        code = getattr(getattr(wrapper.wrapper_obj, "__wrapped__", None), "__code__", None)
        if hasattr(wrapper.wrapper_obj, "cache_info") and code and is_users(code.co_filename):
            _break_graph("it calls a memoised function")
        return call_wrapper(wrapper, *arguments, **named)

    others = {k: v for k, v in (_process_options | more).items() if hasattr(config, k)}
    generators.__init__ = _refuse_generator
    wrappers.call_function = call_unless_memoised
    try:
        with config.patch(SAFETY_OPTIONS | others):
            yield
    finally:
        generators.__init__ = make_generator
        wrappers.call_function = call_wrapper


@contextmanager
def noting_functions() -> Iterator[list[type]]:
    """List each `torch.autograd.Function` that Dynamo traces within."""
    variable: Any = torch._dynamo.variables.misc.AutogradFunctionVariable
    call_apply = variable.call_apply
    applied: list[type] = []

    def note(function: Any, *arguments: Any, **named: Any) -> Any:
        applied.append(function.fn_cls)
        return call_apply(function, *arguments, **named)

    variable.call_apply = note
    try:
        yield applied
    finally:
        variable.call_apply = call_apply


def compile(function: Any, **options: Any) -> Any:
    """Call torch.compile, whose first call in a process would turn off distributions' checks."""
    validates = torch.distributions.Distribution._validate_args
    compiled = torch.compile(function, **options)
    if validates and not torch.distributions.Distribution._validate_args:
        torch.distributions.Distribution.set_default_validate_args(True)
        torch._dynamo.eval_frame.TorchPatcher.patch.cache_clear()  # so that the user's still does
    return compiled


def own_copy(function: Any) -> Any:
    """Copy a function, since Dynamo keeps what it compiles on its code and in its globals."""
    return types.FunctionType(function.__code__.replace(), dict(function.__globals__))


def _entry_finder() -> Any:
    return getattr(torch._dynamo.eval_frame, "_debug_get_cache_entry_list", None)


class Entry:
    """A compiled function's rewritten code and its guards, without torch.compile's wrappers."""

    def __init__(self, entry: Any, function: Any, run: Callable[..., Any]) -> None:
        scope = function.__globals__
        scope |= {name: run for name in entry.code.co_names if name.startswith("__compiled_fn")}
        self.call = types.FunctionType(entry.code, scope)
        self._entries = functools.partial(_entry_finder(), function.__code__)
        self._guards = entry.guard_manager
        self._check = self._guards.root.check

    @classmethod
    def of(cls, function: Any, run: Callable[..., Any]) -> "Entry | None":
        """Return a function's newest entry, with `run` for its graph, if Dynamo shows it."""
        find = _entry_finder()
        entries = find(function) if find else ()
        return cls(entries[0], function, run) if entries else None

    def _is_kept(self) -> bool:
        """Dynamo drops an entry's guards when an object in them is freed, and at a reset."""
        entries = self._entries()
        return bool(entries) and entries[0].guard_manager is self._guards

    def holds(self, arguments: dict[str, Any]) -> bool:
        """Return whether all is as it was."""
        return self._is_kept() and self._check(arguments)

    def changed_at(self, arguments: dict[str, Any]) -> list[tuple[str, int]]:
        """Return the lines that read the value that has changed, innermost first."""
        if not self._is_kept():
            return []
        failed = self._guards.check_verbose(arguments)
        if stack := getattr(failed, "user_stack", None):
            return [(frame.filename, frame.lineno) for frame in reversed(stack)]
        where = re.search(r"# (\S.*):(\d+) in \S+", "\n".join(failed.verbose_code_parts))
        return [(where[1], int(where[2]))] if where else []


def _calls_a_layer(layer: Any, x: torch.Tensor) -> Any:
    return layer(x) + 1


def _draws(x: torch.Tensor) -> Any:
    return x + random.Random(0).random()


@functools.cache
def _memoised() -> int:
    return 1


def _remembers(x: torch.Tensor) -> Any:
    return x + _memoised()


def _compiled_once(function: Any, *arguments: Any) -> Any:
    copy = own_copy(function)
    with strict(lambda file: file == __file__, **RECORDING_OPTIONS):
        compile(copy, backend=lambda graph, _: graph.forward, fullgraph=True)(*arguments)
    return copy


def _notices_a_new_hook() -> bool:
    named: dict[str, Any] = {"layer": torch.nn.Tanh(), "x": torch.zeros(1, device="cpu")}
    entry = Entry.of(_compiled_once(_calls_a_layer, *named.values()), lambda x: (x + 7,))
    if entry is None:
        return True  # torch.compile's own wrappers then check the guards
    if not (entry.holds(named) and entry.call(**named).item() == 7):
        return False
    with named["layer"].register_forward_hook(print):
        return not entry.holds(named)


def _refuses(function: Any, why: str) -> bool:
    try:
        _compiled_once(function, torch.zeros(1, device="cpu"))
    except failure_type() as error:
        return why in str(error)
    return False


def _self_test() -> bool:
    state = random.getstate()
    try:
        return (
            _notices_a_new_hook()
            and _refuses(_draws, "random generator")
            and _refuses(_remembers, "memoised")
        )
    finally:
        random.setstate(state)


GROUP = Group(
    "dynamo",
    (
        *(f"torch._dynamo:config.{name}" for name in SAFETY_OPTIONS | _RECORDING_SAFETY_OPTIONS),
        "torch._dynamo.exc:TorchDynamoException",
        "torch._dynamo.exc:unimplemented",
        "torch._dynamo.eval_frame:TorchPatcher.patch",
        "torch._dynamo.variables.misc:RandomVariable",
        "torch._dynamo.variables.misc:AutogradFunctionVariable.call_apply",
        "torch._dynamo.variables.functions:WrapperUserFunctionVariable",
        "torch.distributions:Distribution._validate_args",
    ),
    _self_test,
)
