"""Names the bottleneck, and says why, as plain functions of the facts."""

import math
from collections.abc import Iterator
from itertools import chain, repeat

from autotune.diagnosis import loader
from autotune.diagnosis.case import MOST_GAIN, Case, spell_time
from autotune.records import Bottleneck, DataFacts, Diagnosis, Facts, Split
from autotune.settings import Settings

_SMALL_OPERATION_S = 60e-6  # Python and the dispatcher take no longer than this for one
_SMALL_KERNEL_S = 4e-6
_MOSTLY = 0.45  # of a step
_NEGLIGIBLE = 0.02  # the loader's time over the step's
_LEAST_STEP_S = 100e-6  # what any step takes, however few its kernels
_FIXED_S, _TRAINER_S, _RANKS_S = 1e-3, 2e-3, 5e-3  # the fixed costs of a step, a trainer, and DDP
_UPDATE_OPERATIONS = 7  # plain Adam's, for each tensor


def is_overhead(facts: Facts, split: Split) -> bool:
    """Whether most of the step is a cost per operation, which a larger batch does not add to."""
    step, fixed_s, eager = facts.step, split.fixed_s, facts.split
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
    return _MOSTLY * split.step_s < (fixed_s or 0) < max(limit_s, _FIXED_S)


def loader_is_negligible(facts: Facts) -> bool:
    """Even beside a tuned step. One that is mostly overhead can become many times quicker."""
    split, hidden = facts.split, max(1, facts.baseline.num_workers)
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


def _is_crowded(case: Case) -> bool:
    threads = case.settings.num_threads or case.facts.setup.threads
    return case.facts.is_busy and threads > 1 and case.settings.device == "cpu"


def _step(case: Case) -> Iterator[str]:
    step = case.facts.step
    if step.anomaly_detection:
        yield (
            "Anomaly detection is on, which saves a traceback for every operation and checks every "
            "gradient. Remove `set_detect_anomaly(True)` once the debugging is done."
        )
    if step.hot_lines and case.bottleneck != "data":
        lines = "; ".join(f"{share:.0%} in {line}" for line, share in step.hot_lines)
        yield f"The forward pass's time goes to these lines: {lines}."


def _evidence(case: Case) -> Iterator[str]:
    split, operations = case.split, case.facts.step.operations
    copy = f", the copy to the device {spell_time(split.copy_s)}" if split.copy_s else ""
    yield (
        f"A batch of {split.batch_size} takes {spell_time(split.total_s)}. Alone, the loader takes "
        f"{spell_time(split.loader_s)}{copy}, and the step {spell_time(split.step_s)}."
    )
    fixed = "" if split.fixed_s is None else f"{split.fixed_s / split.step_s:.0%}"
    if case.bottleneck == "overhead":
        cost = "launching kernels" if case.settings.on_cuda else "Python and PyTorch's overhead"
        done = case.settings.cuda_graph or case.settings.compile == "traced"
        replay = "`cuda_graph: true`" if case.settings.on_cuda else "`compile: traced`"
        remedy = f"Use a fused optimizer and {replay}, or a larger batch."
        if done or not case.facts.supports.traces:
            remedy = "What is left shrinks only with a larger batch."
        count = f" for {operations} small operations" if operations else ""
        growth = f": {fixed} of the step does not grow with the batch" if fixed else ""
        yield f"The model is so small that the cost is {cost}{count}{growth}. {remedy}"
        if "cpu" in case.tried:
            winner = "beats" if case.tried["cpu"] > 1 else "does not beat"
            yield f"The CPU {winner} the GPU here: it runs at {case.tried['cpu']:.2f}x the speed."
    elif case.bottleneck == "compute":
        growth = f", and {fixed} of it stays when the batch shrinks" if fixed else ""
        unused = {"lower precision": case.settings.autocast, "compiling": case.settings.compile}
        ways = [way for way, value in unused.items() if value == "none"]
        remedy = f"{', '.join([*ways, 'a smaller model'])} or faster hardware may speed it up."
        remedy = remedy.capitalize()
        if case.facts.step.anomaly_detection or _is_crowded(case):
            remedy = "Much of that is not arithmetic, as follows."
        elif (split.fixed_s or 0) > _MOSTLY * split.step_s:
            alone = case.facts.setup.world_size == 1
            exchange = "" if alone else " and averaging gradients between ranks"
            remedy = (
                f"That part is work for each weight, such as the update{exchange}. "
                "A larger batch spreads it over more samples."
            )
        yield (
            f"The job is bound by compute: the step is {min(1, split.step_s / split.total_s):.0%} "
            f"of the time{growth}. {remedy}"
        )
    elif case.bottleneck == "transfer":
        size = case.facts.data.sample_bytes * split.batch_size / 2**20
        yield (
            f"Copying {size:.3g} MiB a batch to the device is the slowest part. Pin memory, use "
            "`cache: device`, or send bytes and convert them to floats on the device."
        )


def _waits(case: Case) -> Iterator[str]:
    effect = (
        "waits for the GPU"
        if case.settings.on_cuda
        else "reads a tensor's value, which would wait for a GPU"
    )
    harmless = not case.settings.on_cuda and not case.facts.supports.traces
    step, usual = case.facts.step, repeat("Return the tensor, and read it outside the step")
    for line, remedy in () if harmless else zip(step.waits[:3], chain(step.wait_remedies, usual)):
        yield f"{line} {effect}, and keeps the step from being replayed. {remedy}."


def _cpu(case: Case) -> Iterator[str]:
    settings, setup, machine = case.settings, case.facts.setup, case.facts.machine
    threads = (settings.num_threads or setup.threads) * machine.processes
    if threads > machine.cores:
        yield (
            f"PyTorch runs {threads} threads on {machine.cores} usable cores, so they wait for one "
            f"another. Set `num_threads` to {case.facts.cores} or fewer."
            + case.result("threads", "That ran {:.2f}x as fast.")
        )
    elif _is_crowded(case):
        yield (
            f"Other programs keep {case.facts.other_load:.0%} of the cores busy, and each of "
            "PyTorch's threads waits for the slowest. Set `num_threads` to 1."
            + case.result("threads", "That ran {:.2f}x as fast.")
        )
    if settings.device == "cpu" and settings.autocast not in ("none", *setup.cpu_precisions):
        yield (
            f"This CPU has no {settings.autocast} instructions, and emulates autocast. Turn it off."
            + case.result("autocast", "Without it the job ran {:.2f}x as fast.")
        )


def diagnose(
    facts: Facts, settings: Settings, split: Split, tried: dict[str, float] | None = None
) -> Diagnosis:
    step: Bottleneck = "overhead" if is_overhead(facts, split) else "compute"
    parts: dict[Bottleneck, float] = {
        "data": split.loader_s,
        "transfer": split.copy_s,
        step: split.step_s,
    }
    bottleneck = max(parts, key=lambda name: parts[name])
    rest = {**parts, bottleneck: 0.0}
    if bottleneck == "overhead" and split.fixed_s is not None:
        rest["overhead"] = split.step_s - split.fixed_s
    overlap = settings.active_workers
    rest_s = max(rest.values()) if overlap else sum(rest.values())
    # The arithmetic cannot cost nothing. All that could go is what lies round it.
    rest_s = split.step_s if bottleneck == "compute" else max(rest_s, split.total_s / MOST_GAIN)
    case = Case(facts, settings, split, bottleneck, tried or {})
    findings = [
        text for find in (_evidence, _step, loader.findings, _waits, _cpu) for text in find(case)
    ]
    return Diagnosis(bottleneck, findings, max(1.0, split.total_s / rest_s), split)
