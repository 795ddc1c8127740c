"""Dynamo's private names: the options that make it guard all that a step reads, and its guards.

Importing this module imports Dynamo, which takes a second or two.
"""

import functools
import itertools
import os
import random
import re
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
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
# For a call with graph breaks. NumPy code stays NumPy's, and we split graphs for DDP ourselves.
CALL_OPTIONS = {
    **_RECORDING_SAFETY_OPTIONS,
    "trace_numpy": False,
    "optimize_ddp": False,
    "record_runtime_overhead": False,
}
_process_options: dict[str, Any] = {}
_copies = itertools.count()


def failure_type() -> type[Exception]:
    """Return the class of every error of Dynamo's and of its backends'."""
    return torch._dynamo.exc.TorchDynamoException


def is_turned_off() -> bool:
    """Return whether the environment or Dynamo's own configuration disables it."""
    return os.environ.get("TORCHDYNAMO_DISABLE") == "1" or bool(torch._dynamo.config.disable)


def configure_for_trials(ragged: bool) -> None:
    """Keep trials at many batch sizes from making our torch.compile generalise, or give up.

    Sizes may still become dynamic if the batches are `ragged`.
    """
    _process_options.update(automatic_dynamic_shapes=ragged, recompile_limit=64)


def _break_graph(why: str) -> None:
    torch._dynamo.exc.unimplemented(gb_type=why, context="", explanation=why, hints=[])


def _refuse_generator(*_: Any, **__: Any) -> None:
    """Break the graph at a `random.Random`, whose state or shuffle Dynamo would keep for ever."""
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
        """Break the graph at a user's memoised function, whose cache Dynamo would ignore."""
        code = getattr(getattr(wrapper.wrapper_obj, "__wrapped__", None), "__code__", None)
        if hasattr(wrapper.wrapper_obj, "cache_info") and code and is_users(code.co_filename):
            _break_graph("it calls a memoised function")
        return call_wrapper(wrapper, *arguments, **named)

    others = {k: v for k, v in (more | _process_options).items() if hasattr(config, k)}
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


@contextmanager
def _kept_validation() -> Iterator[None]:
    """Keep the distributions' checks, which Dynamo's first use in a process would turn off."""
    validates = torch.distributions.Distribution._validate_args
    yield
    if validates and not torch.distributions.Distribution._validate_args:
        torch.distributions.Distribution.set_default_validate_args(True)
        torch._dynamo.eval_frame.TorchPatcher.patch.cache_clear()  # so that the user's still does


def compile(function: Callable[..., Any], **options: Any) -> Any:
    """Call torch.compile, and keep the distributions' checks of their arguments."""
    with _kept_validation():
        return torch.compile(function, **options)


# Given the code of a frame, and a function that has Dynamo read it. It returns what that function
# does, or None to have the frame run as written.
Reader = Callable[[types.CodeType, Callable[[], Any]], Any]


class _Callback:
    """What Python calls for each frame that has no compiled code yet."""

    def __init__(self, dynamo_callback: Any, read: Reader) -> None:
        self._torchdynamo_orig_backend = dynamo_callback
        self._read = read

    def __call__(self, frame: Any, *rest: Any) -> Any:
        convert = functools.partial(self._torchdynamo_orig_backend, frame, *rest)
        return self._read(frame.f_code, convert) or torch._dynamo.types.ConvertFrameReturn()


def with_graph_breaks(backend: Callable[..., Any], read: Reader) -> Callable[[Any], Any]:
    """Return a decorator like torch.compile, under which `read` surrounds all of Dynamo's work.

    Options and filters that `read` sets then never reach the user's own code, and cost no time
    once the code has been read.
    """
    with _kept_validation():
        decorator: Any = torch._dynamo.optimize(backend)
    decorator.callback = _Callback(decorator.callback, read)
    return decorator


def is_checkpoint(target: object) -> bool:
    """Return whether a node's target is activation checkpointing."""
    return getattr(target, "__name__", "") == "tag_activation_checkpoint"


def reads_data(target: object) -> bool:
    """Return whether a node is a tensor's `.data`, in a form that Dynamo cannot read again."""
    return getattr(target, "__name__", "") == "_get_data_attr"


def has_checkpoint_context(body: torch.fx.GraphModule) -> bool:
    """Return whether the checkpoint with this body was given a `context_fn`."""
    return "_checkpoint_context_fn" in body.meta


def mode_change(node: torch.fx.Node) -> bool | None:
    """Return the gradient mode that a node sets, if it sets one."""
    return bool(node.args[0]) if node.target is torch._C._set_grad_enabled else None


def autocast_change(node: torch.fx.Node) -> int:
    """Return 1 for a node that enters an autocast block, -1 for one that leaves it, or else 0."""
    modes = torch.amp.autocast_mode
    return int(node.target is modes._enter_autocast) - int(node.target is modes._exit_autocast)


def fix_size(tensor: torch.Tensor, dim: int) -> None:
    """Have `dynamic=True` leave this one size static."""
    torch._dynamo.mark_static(tensor, dim)


def inductor_compile(
    graph: torch.fx.GraphModule, examples: list[Any], options: dict[str, Any]
) -> Any:
    """Compile one of Dynamo's graphs so that its backward pass can run more than once."""
    from torch import _inductor
    from torch._functorch import config

    # The backward pass of eager PyTorch runs outside the forward pass's autocast.
    # And a checkpoint's dropout draws from the global generator, and not from one of its own.
    as_eager = config.patch(backward_pass_autocast="off", graphsafe_rng_functionalization=False)
    with repeatable_backward(), as_eager:
        return _inductor.compile(graph, examples, options)


def repeatable_backward() -> AbstractContextManager[None]:
    """Return the context in which code from `inductor_compile` accepts `retain_graph=True`."""
    from torch._functorch import config

    return config.patch(donated_buffer=False)


def independent_sizes() -> AbstractContextManager[None]:
    """Return a context in which two sizes that happen to be equal are not taken for one."""
    from torch.fx.experimental import _config

    return _config.patch(use_duck_shape=False)  # type: ignore[attr-defined]


def own_copy(function: Callable[..., Any]) -> Any:
    """Copy a function, since Dynamo keeps what it compiles on its code and in its globals.

    It keeps the sizes that it has seen under the function's name.
    """
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_copies)}")
    return types.FunctionType(code, dict(function.__globals__))


def _entry_finder() -> Any:
    """Return Dynamo's function that lists a function's cache entries, or None if it has none."""
    return getattr(torch._dynamo.eval_frame, "_debug_get_cache_entry_list", None)


class Entry:
    """A compiled function's rewritten code and its guards, without torch.compile's wrappers."""

    def __init__(self, entry: Any, function: Callable[..., Any], run: Callable[..., Any]) -> None:
        scope = function.__globals__
        scope |= {name: run for name in entry.code.co_names if name.startswith("__compiled_fn")}
        self.call = types.FunctionType(entry.code, scope)
        self._entries = functools.partial(_entry_finder(), function.__code__)
        self._guards = entry.guard_manager
        self._check = self._guards.root.check

    @classmethod
    def of(cls, function: Callable[..., Any], run: Callable[..., Any]) -> "Entry | None":
        """Return a function's newest entry, with `run` for its graph, if Dynamo shows it."""
        find = _entry_finder()
        entries = find(function) if find else ()
        return cls(entries[0], function, run) if entries else None

    def _is_kept(self) -> bool:
        """Return whether Dynamo still has this entry's guards.

        It drops them when an object in them is freed, and at a reset.
        """
        entries = self._entries()
        return bool(entries) and entries[0].guard_manager is self._guards

    def holds(self, arguments: dict[str, Any]) -> bool:
        """Return whether the guards pass for these arguments."""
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


def _compiled_once(function: Callable[..., Any], *arguments: Any) -> Any:
    copy = own_copy(function)
    with strict(lambda file: file == __file__, **RECORDING_OPTIONS):
        compile(copy, backend=lambda graph, _: graph.forward, fullgraph=True)(*arguments)
    return copy


def _notices_a_new_hook() -> bool:
    """Return whether an entry runs our graph, and its guards fail once a module gains a hook."""
    named: dict[str, Any] = {"layer": torch.nn.Tanh(), "x": torch.zeros(1, device="cpu")}
    entry = Entry.of(_compiled_once(_calls_a_layer, *named.values()), lambda x: (x + 7,))
    if entry is None:
        return True  # torch.compile's own wrappers then check the guards
    if not (entry.holds(named) and entry.call(**named).item() == 7):
        return False
    with named["layer"].register_forward_hook(print):
        return not entry.holds(named)


def _refuses(function: Callable[..., Any], why: str) -> bool:
    """Return whether Dynamo refuses to compile `function`, with `why` in its error."""
    try:
        _compiled_once(function, torch.zeros(1, device="cpu"))
    except failure_type() as error:
        return why in str(error)
    return False


def _lets_us_surround_its_reading() -> bool:
    """Return whether `with_graph_breaks` calls its reader, and only once for a frame."""
    read: list[types.CodeType] = []
    graphs: list[Any] = []

    def backend(graph: Any, _: Any) -> Any:
        graphs.append(graph)
        return graph.forward

    def surround(code: types.CodeType, convert: Callable[[], Any]) -> Any:
        read.append(code)
        return convert()

    copy = own_copy(_calls_a_layer)
    compiled = with_graph_breaks(backend, surround)(copy)
    for _ in range(2):
        compiled(torch.nn.Tanh(), torch.zeros(1, device="cpu"))
    return read.count(copy.__code__) == len(graphs) == 1


def _self_test() -> bool:
    state = random.getstate()
    try:
        return (
            _notices_a_new_hook()
            and _lets_us_surround_its_reading()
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
        "torch._dynamo.types:ConvertFrameReturn",
        "torch._dynamo:config.trace_numpy",
        "torch._functorch.config:donated_buffer",
        "torch._functorch.config:backward_pass_autocast",
        "torch._functorch.config:graphsafe_rng_functionalization",
        "torch.amp.autocast_mode:_enter_autocast",
        "torch.distributions:Distribution._validate_args",
    ),
    _self_test,
)
