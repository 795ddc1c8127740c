"""Has Dynamo turn a step into one graph, and guard every value that the step reads.

The project's private Dynamo APIs are all here.
"""

import random
import re
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import config, eval_frame, exc
from torch._dynamo.exc import TorchDynamoException as TorchDynamoException
from torch._dynamo.variables.functions import WrapperUserFunctionVariable
from torch._dynamo.variables.misc import RandomVariable
from torch.fx import GraphModule, Node

from autotune.errors import ignoring_warnings
from autotune.runtime import source
from autotune.runtime.capture import refusals
from autotune.runtime.capture.refusals import Unrecordable

# Given the graph, which of its outputs is the loss, and its inputs: what is to run in its place.
Backend = Callable[[GraphModule, int, list[Tensor]], Callable[..., Sequence[Tensor]]]
# These hold only during our own calls. Dynamo's defaults give up these guards for speed.
OPTIONS: dict[str, Any] = {
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "assume_dunder_attributes_remain_unchanged": False,
    "use_numpy_random_stream": True,  # or NumPy's draws would become torch's
}
_find_entries = getattr(eval_frame, "_debug_get_cache_entry_list", None)
_RECORDING_OPTIONS = {
    "allow_rnn": True,
    "record_runtime_overhead": False,
    "specialize_float": True,
    "suppress_errors": False,
}


def _break_graph(why: str) -> None:
    exc.unimplemented(gb_type=why, context="", explanation=why, hints=[])


def _refuse_generator(*_: Any, **__: Any) -> None:
    """Dynamo would keep one generator's state, or one shuffle's order, for ever."""
    _break_graph("it uses Python's random generator")


def _call_unless_memoised(wrapper: Any, *arguments: Any, **named: Any) -> Any:
    """Dynamo would ignore the memo, and compute anew what eager Python looks up."""
    code = getattr(getattr(wrapper.wrapper_obj, "__wrapped__", None), "__code__", None)
    if hasattr(wrapper.wrapper_obj, "cache_info") and code and source.is_users(code.co_filename):
        _break_graph("it calls a memoised function")
    return _call_wrapper(wrapper, *arguments, **named)


_call_wrapper = WrapperUserFunctionVariable.call_function
_make_generator = RandomVariable.__init__


@contextmanager
def strict(**more: Any) -> Iterator[None]:
    """Dynamo, without the shortcuts that would change the model."""
    variables: Any = RandomVariable, WrapperUserFunctionVariable
    variables[0].__init__, variables[1].call_function = _refuse_generator, _call_unless_memoised
    try:
        with config.patch({k: v for k, v in (OPTIONS | more).items() if hasattr(config, k)}):
            yield
    finally:
        variables[0].__init__, variables[1].call_function = _make_generator, _call_wrapper


def compile(function: Any, **options: Any) -> Any:
    """A process's first torch.compile turns off the checks of all distributions. Ours does not."""
    validates = torch.distributions.Distribution._validate_args
    compiled = torch.compile(function, **options)
    if validates and not torch.distributions.Distribution._validate_args:
        torch.distributions.Distribution.set_default_validate_args(True)
        eval_frame.TorchPatcher.patch.cache_clear()  # so that the user's own still does
    return compiled


def as_in_a_fresh_script(ragged: bool) -> None:
    """Trials at many batch sizes must not make our torch.compile generalise, or give up."""
    OPTIONS.update(automatic_dynamic_shapes=ragged, recompile_limit=64)


def own_copy(function: Any) -> Any:
    """Dynamo keeps what it compiles on a function's code and in its globals."""
    return types.FunctionType(function.__code__.replace(), dict(function.__globals__))


@torch.compiler.allow_in_graph
def _mark(loss: Tensor) -> Tensor:
    return loss.detach()


def _entry(function: Any, arguments: Any) -> Any:
    if not torch.compiler.is_compiling():
        return None  # a guard failed
    loss, rest = function(*arguments)
    _mark(loss)
    return loss, rest


class _Captured(Exception):
    """Ends the first call before the graph runs, and so before any of the step's side effects."""


def _loss_position(module: GraphModule) -> int:
    (marker,) = module.graph.find_nodes(op="call_function", target=_mark)
    loss = marker.args[0]
    module.graph.erase_node(marker)
    module.recompile()
    outputs: Any = module.graph.output_node().args[0]
    if loss not in outputs or not (isinstance(loss, Node) and refusals.value(loss).requires_grad):
        raise Unrecordable("the loss is not computed from anything that needs a gradient")
    return int(outputs.index(loss))


@contextmanager
def _leaving_no_mark() -> Iterator[None]:
    """Dynamo's code draws from `random` before it calls the graph, and feeds it the numbers."""
    state = random.getstate()
    try:
        with ignoring_warnings(), strict(**_RECORDING_OPTIONS):
            yield
    finally:
        random.setstate(state)


class Guarded:
    """`function(*arguments)`, which returns the loss and anything else, as one guarded graph.

    Making one runs nothing. It raises `Unrecordable` for what is not known to be safe.
    """

    def __init__(self, function: Any, arguments: tuple[Any, ...], backend: Backend) -> None:
        entry = own_copy(_entry)
        found: list[Any] = []

        def compile_graph(module: GraphModule, inputs: list[Tensor]) -> Any:
            try:
                refusals.check(module, inputs)
                found.append(backend(module, _loss_position(module), inputs))
            except Unrecordable as refusal:
                found.append(refusal)
            return lambda *inputs: self._run(*inputs)

        def stop(*_: Any) -> None:
            raise _Captured

        self._run: Any = stop
        with _leaving_no_mark():
            self._compiled = compile(entry, backend=compile_graph, fullgraph=True, dynamic=False)
            try:
                self._compiled(function, arguments)
            except _Captured:
                pass
            except Exception as error:
                raise refusals.from_dynamo(error) from None
        if not found:
            raise Unrecordable("Dynamo is turned off. Unset TORCHDYNAMO_DISABLE")
        if isinstance(found[0], Unrecordable):
            raise found[0]
        self.run = self._run = found[0]
        self._guards: Any = None
        if _find_entries and (entries := _find_entries(entry)):
            # torch.compile's wrappers would add half to the smallest models' step.
            code, self._guards, scope = entries[0].code, entries[0].guard_manager, entry.__globals__
            scope |= {name: self.run for name in code.co_names if name.startswith("__compiled_fn")}
            self._code, self._check = types.FunctionType(code, scope), self._guards.root.check

    def __call__(self, function: Any, arguments: tuple[Any, ...]) -> Any:
        """None, with nothing run, if a value that the step reads has changed."""
        if self._guards is None:
            with torch.compiler.set_stance("eager_on_recompile"):
                return self._compiled(function, arguments)
        # Dynamo drops the entry when an object that it knows by its address is freed.
        alive = self._guards.cache_entry is not None
        if alive and self._check({"function": function, "arguments": arguments}):
            return self._code(function, arguments)
        return None

    def change(self, function: Any, arguments: tuple[Any, ...]) -> str:
        """In words, what differs from when it was recorded."""
        if self._guards is None or self._guards.cache_entry is None:
            return refusals.A_VALUE
        failed = self._guards.check_verbose({"function": function, "arguments": arguments})
        where = re.search(r"# (\S.*):(\d+) in \S+", "\n".join(failed.verbose_code_parts))
        return refusals.changing(failed, where)
