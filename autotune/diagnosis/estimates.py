"""What the facts of a job suggest about its parts. The search and the findings share these."""

import math

from autotune.records import DataFacts, Facts, Split

_SMALL_OPERATION_S = 60e-6  # Python and the dispatcher take no longer than this for one
_USUAL_OPERATION_S = 8e-6
_MOST_OVERHEAD = 0.9  # of a step's work
_SMALL_KERNEL_S = 4e-6
MOSTLY = 0.45  # of a step
_NEGLIGIBLE = 0.02  # the loader's time over the step's
_LEAST_STEP_S = 100e-6  # what any step takes, however few its kernels
_FIXED_S = 1e-3  # the fixed cost of a step
_TRAINER_S = 2e-3  # of a trainer
_RANKS_S = 5e-3  # and of DistributedDataParallel
_UPDATE_OPERATIONS = 7  # plain Adam's, for each tensor


def overhead_s(operations: int, trained_tensors: int, device: str, work_s: float) -> float:
    """Estimate the time that Python and the dispatcher take in a step that works for `work_s`."""
    # On a GPU, an optimizer updates all of its tensors in a few launches by default.
    updating = trained_tensors * (1 if device == "cuda" else _UPDATE_OPERATIONS)
    return min((operations + updating) * _USUAL_OPERATION_S, _MOST_OVERHEAD * work_s)


def is_overhead(facts: Facts, split: Split) -> bool:
    """Whether most of the step is a cost per operation, which a larger batch does not add to."""
    step = facts.step
    fixed_s = split.fixed_s
    eager = facts.split
    if fixed_s is None and eager.fixed_s is not None:
        # A compiled step is timed at one size. What grows costs it no more than it cost eagerly.
        sample_s = (eager.step_s - eager.fixed_s) / eager.batch_size
        fixed_s = split.step_s - sample_s * split.batch_size
    if split.fixed_s is None and split.step_s < step.operations * _SMALL_KERNEL_S + _LEAST_STEP_S:
        return True
    operations = step.operations + _UPDATE_OPERATIONS * step.trained_tensors
    limit_s = operations * _SMALL_OPERATION_S + (_TRAINER_S if facts.supports.trainer else 0)
    if facts.setup.world_size > 1:
        limit_s += _RANKS_S
    return MOSTLY * split.step_s < (fixed_s or 0) < max(limit_s, _FIXED_S)


def loader_is_negligible(facts: Facts) -> bool:
    """Even beside a tuned step. One that is mostly overhead can become many times quicker."""
    split = facts.split
    hidden = max(1, facts.baseline.num_workers)
    waiting_s = split.loader_s * hidden + split.copy_s
    return waiting_s < _NEGLIGIBLE / 2 * split.step_s and not is_overhead(facts, split)


def workers_could_pay(data: DataFacts, split: Split) -> bool:
    """Not where a cache would replace them at no cost, nor where the loader takes no time."""
    return (
        bool(data.no_cache) or not data.in_tensors
    ) and split.loader_s > _NEGLIGIBLE * split.step_s


def workers_needed(facts: Facts) -> int:
    """To keep up with a step that tuning makes twice as fast."""
    alone_s = facts.split.loader_s * max(1, facts.baseline.num_workers)
    return min(facts.cores, math.ceil(2 * alone_s / facts.split.step_s))
