"""For each setting, the values that are worth trying on this job and this machine."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from autotune.records import Facts
from autotune.study.inspection import workers_could_pay

_LARGEST_BATCH = 65_536
_OFF = (False, None)


@dataclass(frozen=True)
class RuledOut:
    """No value but those in `rest` may run, not even as a pin. Notes name it if `tell`."""

    reason: str
    rest: Sequence[Any] = ()
    tell: bool = False


Candidates = list[Any] | RuledOut


@dataclass(frozen=True)
class Knob:
    name: str
    side: Literal["loader", "step", "batch"]
    candidates: Callable[[Facts], Candidates]


def cores(facts: Facts) -> int:
    """For one training process and its workers."""
    return max(1, facts.machine.cores // facts.machine.processes)


def _has_cuda(facts: Facts) -> bool:
    return (facts.setup.accelerator or "").startswith("cuda")


def _on_cuda(values: Callable[[Facts], Candidates]) -> Callable[[Facts], Candidates]:
    return lambda f: values(f) if _has_cuda(f) else RuledOut("this machine has no CUDA GPU", _OFF)


def _doublings(first: int, most: float) -> list[int]:
    return [first * 2**n for n in range(20) if first * 2**n <= most]


def workers_needed(facts: Facts) -> int:
    """To keep up with a step that tuning makes twice as fast."""
    alone_s = facts.split.loader_s * max(1, facts.baseline.num_workers)
    return min(cores(facts), math.ceil(2 * alone_s / facts.split.step_s))


def _unlocked(facts: Facts, loader_s: float) -> str:
    gain = facts.split.total_s / max(facts.split.step_s + facts.split.copy_s, loader_s)
    return f". That could make the job up to {gain:.1f}x faster" if gain >= 1.1 else ""


def _workers(facts: Facts) -> Candidates:
    data = facts.data
    if data.no_workers:
        # A baseline with workers keeps them, since fewer would change the data too.
        rest = [] if facts.baseline.num_workers else list(range(data.most_workers + 1))
        gain = _unlocked(facts, facts.split.loader_s / cores(facts))
        return RuledOut(data.no_workers + gain, rest, tell=True)
    if not workers_could_pay(data, facts.split):
        return [0]
    needed, room = workers_needed(facts), cores(facts)
    # A loader that waits for a disk or a network can use more workers than cores.
    most = min(2 * room, 4 * math.ceil(facts.split.loader_s / facts.split.step_s) + needed)
    return sorted({0, needed, *_doublings(1, most), *(n for n in (room - 1, room) if n <= most)})


def cache_bytes(facts: Facts) -> int:
    return (facts.setup.rows or 0) * facts.data.sample_bytes


def _cache(facts: Facts) -> Candidates:
    needed, free = cache_bytes(facts), facts.machine.free_bytes / facts.machine.processes
    if facts.data.no_cache:
        return RuledOut(facts.data.no_cache, ["none"], tell=True)
    if not facts.data.in_tensors and needed > 0.6 * free:
        reason = f"it would take {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB are free"
        return RuledOut(reason, ["none"], tell=True)
    fits = facts.data.on_device or needed < 0.5 * facts.setup.gpu_room_bytes
    return ["none", "memory", *["device"] * (fits and not facts.data.ragged)]


def _device(facts: Facts) -> Candidates:
    accelerator, baseline = facts.setup.accelerator, facts.baseline.device
    if accelerator is None:
        return RuledOut("this machine has no GPU", ["cpu"])
    small = facts.split.step_s < 0.02 and not facts.data.on_device and facts.setup.world_size == 1
    return [accelerator if baseline == "cpu" else baseline, *["cpu"] * small]


def _threads(facts: Facts) -> Candidates:
    room = cores(facts)
    values = (
        {1, room, *_doublings(1, room)} if facts.baseline.device == "cpu" else {1, min(4, room)}
    )
    return sorted(values - {facts.baseline.num_threads or facts.setup.threads})


def _autocast(facts: Facts) -> Candidates:
    if _has_cuda(facts):
        values = (
            ["none", "bf16", "fp16"] if facts.setup.gpu_capability >= (8, 0) else ["none", "fp16"]
        )
    else:
        values = ["none", *(["fp16"] if facts.setup.accelerator else facts.setup.cpu_precisions)]
    if facts.loop == "own" or (facts.loop != "autotune" and not _has_cuda(facts)):
        reason = f"fp16 needs a gradient scaler, which `loop: {facts.loop}` does not have here"
        return RuledOut(reason, [value for value in values if value != "fp16"])
    return values


def _why_no_recording(facts: Facts) -> str:
    if facts.setup.world_size > 1:
        return "recordings are not used under DistributedDataParallel"
    return facts.step.no_recording


def _cuda_graph(facts: Facts) -> Candidates:
    problem = _why_no_recording(facts)
    return RuledOut(problem, [False], tell=True) if problem else [False, True]


def _compile(facts: Facts) -> Candidates:
    modes = ["none", "default", "max-autotune"]
    if facts.loop == "transformers":
        return RuledOut("the Transformers Trainer cannot replay a trace", modes)
    if problem := _why_no_recording(facts):
        return RuledOut(problem, modes, tell=True)
    return ["none", "traced", *modes[1:]]


def _fused(facts: Facts) -> Candidates:
    problem = facts.step.no_fusing
    return RuledOut(problem, [False], tell=True) if problem else [False, True]


def _allocator(facts: Facts) -> Candidates:
    if not facts.machine.glibc:
        return RuledOut("it needs glibc", [False])
    usage = facts.timing.usage
    # Its trials need a second process, with a second copy of the dataset.
    room = 3 * usage.memory_bytes < facts.machine.free_bytes / facts.machine.processes
    # A quicker step has no large tensors. What pages there is the shuffling of a long epoch.
    pages = usage.paging_share > 0.08 and facts.split.total_s > 5e-3
    return [False, *[True] * (room and pages)]


def _why_batch_is_fixed(facts: Facts) -> str:
    if facts.setup.own_batches:
        return "your own batch sampler or dataset makes the batches"
    if facts.setup.stream and not (facts.step.accepts_one or facts.setup.drops_last):
        return "a stream's last batch may hold one sample, which the model refuses. Set `drop_last`"
    return ""


def _accumulate(facts: Facts) -> Candidates:
    if facts.setup.own_update:
        return RuledOut("your own code makes the updates", [1])
    if problem := _why_batch_is_fixed(facts):
        return RuledOut(problem)
    return [
        n for n in range(1, facts.baseline.accumulate + 1) if facts.baseline.accumulate % n == 0
    ]


def _batch_size(facts: Facts) -> Candidates:
    if problem := _why_batch_is_fixed(facts):
        return RuledOut(problem, tell=True)
    # An epoch keeps at least four updates.
    per_process = (facts.setup.epoch_samples or math.inf) / facts.setup.world_size
    return _doublings(facts.baseline.batch_size, min(per_process / 4, _LARGEST_BATCH))


def _reset_affinity(facts: Facts) -> Candidates:
    if not facts.machine.sets_affinity:
        return RuledOut("this system has no call to set a process's cores", [False])
    return [False, *[True] * ((facts.data.worker_cores or math.inf) < facts.machine.cores)]


def _worker_threads(facts: Facts) -> Candidates:
    return [None, 1, *[2] * (cores(facts) >= 4)]


# In the order in which they are tried, on each side.
KNOBS = (
    Knob("cache", "loader", _cache),
    Knob("num_workers", "loader", _workers),
    Knob("reset_affinity", "loader", _reset_affinity),
    Knob("persistent_workers", "loader", lambda _: [False, True]),
    Knob("pin_memory", "loader", _on_cuda(lambda f: [False, *[True] * (not f.data.on_device)])),
    Knob("prefetch_factor", "loader", lambda _: [None, 4]),
    Knob("worker_threads", "loader", _worker_threads),
    Knob("cuda_graph", "step", _on_cuda(_cuda_graph)),
    Knob("device", "step", _device),
    Knob("autocast", "step", _autocast),
    Knob("channels_last", "step", lambda f: [False, *[True] * f.step.convolutions]),
    Knob("num_threads", "step", _threads),
    Knob("fused_optimizer", "step", _fused),
    Knob("tf32", "step", _on_cuda(lambda f: [True] * (f.setup.gpu_capability >= (8, 0)))),
    Knob("cudnn_benchmark", "step", _on_cuda(lambda f: [True] * f.step.convolutions)),
    Knob("accumulate", "step", _accumulate),
    Knob("keep_freed_memory", "step", _allocator),
    Knob("compile", "step", _compile),
    Knob("batch_size", "batch", _batch_size),
)
