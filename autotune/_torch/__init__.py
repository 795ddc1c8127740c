"""Every private torch name that autotune uses, in groups that each have a self-test.

This module offers the names that load with torch itself. Dynamo's and Inductor's take seconds to
import, and are in modules of their own. `runtime/support.py` runs the self-tests.
"""

from torch.utils._python_dispatch import TorchDispatchMode  # where PyTorch's docs give it

from autotune._torch.autograd import (
    accumulator_hooks,
    assert_on_device,
    has_call_hooks,
    have_gradient_hooks,
    is_every_step_watched,
    is_higher_order,
    is_observed,
    result_shapes,
    run_hooks,
    take_hooks,
    version,
    without_autocast,
    without_autograd,
)
from autotune._torch.backends import cpu_precisions, default_store, onednn_linear, tf32
from autotune._torch.loaders import (
    MODULE_MEMBERS,
    iterate,
    iterates_plainly,
    report_deaths_only_when_read,
    set_workers_dataset,
    worker_exit_codes,
)
from autotune._torch.optimizers import (
    PREPARES_STEP,
    before_each_group,
    foreach_div_,
    foreach_mul,
    found_inf,
    fused_kernel,
    has_step_hooks,
    inner_schedulers,
    is_left_to_unscale,
    is_torchs,
    mark_stepped,
    optimizer_like,
    plain_step,
    step_is_observed,
)

__all__ = [
    "MODULE_MEMBERS",
    "PREPARES_STEP",
    "TorchDispatchMode",
    "accumulator_hooks",
    "assert_on_device",
    "before_each_group",
    "cpu_precisions",
    "default_store",
    "foreach_div_",
    "foreach_mul",
    "found_inf",
    "fused_kernel",
    "has_call_hooks",
    "has_step_hooks",
    "have_gradient_hooks",
    "inner_schedulers",
    "is_every_step_watched",
    "is_higher_order",
    "is_left_to_unscale",
    "is_observed",
    "is_torchs",
    "iterate",
    "iterates_plainly",
    "mark_stepped",
    "onednn_linear",
    "optimizer_like",
    "plain_step",
    "report_deaths_only_when_read",
    "result_shapes",
    "run_hooks",
    "set_workers_dataset",
    "step_is_observed",
    "take_hooks",
    "tf32",
    "version",
    "without_autocast",
    "without_autograd",
    "worker_exit_codes",
]
