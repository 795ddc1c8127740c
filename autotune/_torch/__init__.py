"""Private torch APIs. Callers use the names of this module, which stay as torch changes."""

import functools
import os
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils.data import DataLoader

_OPTIMIZERS = import_module("torch.optim.optimizer")
_TORCH = os.path.dirname(torch.__file__)
_hooks, _later_hooks = attrgetter("_backward_hooks"), attrgetter("_post_accumulate_grad_hooks")

MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
PREPARES_STEP = "_patch_step_function"  # which every optimizer calls as it is made or loaded
foreach_div_, foreach_mul = torch._foreach_div_, torch._foreach_mul
without_autocast = torch._C._DisableAutocast


def have_gradient_hooks(leaves: list[torch.Tensor]) -> bool:
    return any(map(_hooks, leaves)) or any(map(_later_hooks, leaves))


def accumulator_hooks(leaves: list[torch.Tensor]) -> tuple[list[Any], list[Any]]:
    """Each leaf's AccumulateGrad node, and the live tables of the hooks on those nodes."""
    with torch.enable_grad():
        nodes = [torch.autograd.graph.get_gradient_edge(leaf).node for leaf in leaves]
    tables = []
    for node in nodes:
        for register in (node.register_prehook, node.register_hook):
            with register(print) as handle:
                tables.append(handle.hooks_dict_ref())
    return nodes, tables


def tf32() -> bool:
    """For matrix products. Reading `allow_tf32` raises once `fp32_precision` has been set."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def version(tensor: torch.Tensor) -> int:
    """Counts a tensor's in-place changes."""
    return 0 if tensor.is_inference() else tensor._version


def fused_kernel(name: str) -> Callable[..., None] | None:
    return getattr(torch, f"_fused_{name}_", None)


def onednn_linear() -> Callable[..., torch.Tensor] | None:
    operator = getattr(torch.ops.mkldnn, "_linear_pointwise", None)
    return operator.default if operator and torch.backends.mkldnn.enabled else None


def is_observed(tensor: torch.Tensor) -> bool:
    """Whether anything waits for the gradient of a tensor that is no leaf."""
    return bool(tensor._backward_hooks) or tensor.retains_grad


def take_hooks(tensor: torch.Tensor) -> list[Any]:
    table = tensor._backward_hooks if tensor._backward_hooks is not None else {}
    hooks = list(table.values())
    table.clear()
    return hooks


def run_hooks(tensor: torch.Tensor, hooks: list[Any], gradient: torch.Tensor) -> torch.Tensor:
    """As autograd would, had the gradient passed through this tensor."""
    for hook in hooks:
        gradient = gradient if (changed := hook(gradient)) is None else changed
    if tensor.retains_grad:
        tensor.grad = gradient.clone()
    return gradient


def has_step_hooks(optimizer: Optimizer) -> bool:
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _OPTIMIZERS._global_optimizer_pre_hooks
        or _OPTIMIZERS._global_optimizer_post_hooks
    )


def step_is_observed(optimizer: Optimizer) -> bool:
    """Whether anything but a scheduler would notice if `optimizer.step` were not called."""
    return (
        has_step_hooks(optimizer)
        or not is_torchs(optimizer.__dict__.get("step"))
        or not _is_torchs_method(type(optimizer).step)
    )


def optimizer_like(optimizer: Optimizer, groups: list[Any], state: dict[Any, Any]) -> Optimizer:
    twin = object.__new__(type(optimizer))
    held = {"defaults": dict(optimizer.defaults), "state": defaultdict(dict, state)}
    twin.__setstate__({**held, "param_groups": groups})
    return twin


def is_torchs(function: Any) -> bool:
    """Whether a function, and each one that it wraps, is PyTorch's own."""
    while function is not None:
        if not hasattr(function, "__code__") or not function.__code__.co_filename.startswith(
            _TORCH
        ):
            return False
        function = getattr(function, "__wrapped__", None)
    return True


_is_torchs_method = functools.cache(is_torchs)


def before_each_group(optimizer: Any, prepare: Callable[[dict[str, Any]], None]) -> None:
    """Call `prepare` inside `step`, after every hook and the closure, and before the kernel."""
    owner, collect = weakref.ref(optimizer), type(optimizer)._init_group

    def init_group(group: dict[str, Any], *lists: Any) -> Any:
        prepare(group)
        return collect(owner(), group, *lists)

    optimizer._init_group = init_group


def mark_stepped(optimizer: Any) -> None:
    """A scheduler warns unless it finds this."""
    optimizer._opt_called = True


def let_skip_overflows(optimizer: Any, fused: bool) -> None:
    """The scaler then leaves an overflow to the fused kernel, and does not wait for the GPU."""
    optimizer._step_supports_amp_scaling = fused


def cpu_precisions() -> tuple[str, ...]:
    """The autocast types that this CPU has instructions for."""
    native = {
        "bf16": ("_is_avx512_bf16_supported", "_is_amx_tile_supported"),
        "fp16": ("_is_amx_fp16_supported",),
    }
    return tuple(
        name
        for name, queries in native.items()
        if any(getattr(torch.cpu, query, bool)() for query in queries)
    )


def inner_schedulers(scheduler: Any) -> list[Any]:
    """The parts of a SequentialLR or a ChainedScheduler."""
    return list(getattr(scheduler, "_schedulers", ()))


# As `torch.no_grad`, in a fifth of the time.
without_autograd = getattr(torch._C, "_AutoDispatchBelowAutograd", torch.no_grad)


# As PyTorch has it, whatever `autotune run` has put in its place since.
iterate = DataLoader.__iter__


def iterates_plainly(loader: DataLoader[Any]) -> bool:
    """Whether a subclass leaves the order and the reading to DataLoader."""
    names = ("_get_iterator", "_index_sampler", "_auto_collation")
    return all(getattr(type(loader), name) is getattr(DataLoader, name) for name in names)


def report_deaths_only_when_read(iterator: Any) -> None:
    """PyTorch would raise a worker's death from a signal handler, in whatever line is running."""
    if getattr(iterator, "_worker_pids_set", False):
        torch.utils.data._utils.signal_handling._remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False


def result_shapes(node: Any) -> list[tuple[int, ...]]:
    """Of the operation that an autograd node differentiates."""
    try:
        return [tuple(each.shape) for each in node._input_metadata]
    except (AttributeError, RuntimeError):  # such as a nested tensor's
        return []


def set_workers_dataset(dataset: Any) -> None:
    object.__setattr__(torch.utils.data.get_worker_info(), "dataset", dataset)


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def worker_exit_codes(error: BaseException) -> list[int]:
    """Of the workers whose death a DataLoader's error reports."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    ours = (frame for frame in frames if frame.f_code.co_name == "_try_get_data")
    return [w.exitcode for frame in ours for w in frame.f_locals.get("failed_workers", ())]
