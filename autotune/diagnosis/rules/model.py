"""Rules for the time of the forward pass, the backward pass and the update."""

from collections.abc import Iterator
from dataclasses import replace

from autotune import units
from autotune.diagnosis import places
from autotune.diagnosis.case import NOTABLE, Case, Match
from autotune.diagnosis.estimates import MOSTLY
from autotune.profiles import PASSES, STEP, InnerLoop, Profile, Samples

_NODE_S = 50e-6  # of Python and the dispatcher for one autograd node, in both passes
_MOSTLY_PADDING = 0.5  # of the width, that the sequences fill at most
_MOSTLY_UNUSED = 0.1  # of a table's rows, that a step uses at most
_SPARSE_COST = 10  # of a row in a sparse update, over one in a dense update
_REPEATED = 0.9
_SMALL_LINE_S = 300e-6  # a line that takes longer has real arithmetic, which no edit removes
_MANY_TURNS = 32
_SAVED_BY_BATCHING = 0.95  # of a loop's time. One operation on all the samples takes the rest
_SAVED_BY_FUSING = 0.4  # a recurrence still takes its steps in turn
_LARGER_BATCH = 4
_SOME_OVERHEAD = 0.12  # of a step, by a count of operations that leaves out all other Python


def _arithmetic_share(profile: Profile) -> float:
    """Return the part of the loop's time that grows with the size of the passes' tensors."""
    overhead = profile.trace.nodes * _NODE_S / profile.step_s
    passes = profile.samples.in_phase(*PASSES).share
    if profile.device_share is not None:  # the host launches kernels while the device works
        return max(0.0, min(passes, profile.device_share) - overhead)
    return max(0.0, passes - overhead)


def padding(profile: Profile) -> Iterator[Match]:
    """Find sequences that fill less than half of their batch."""
    found = profile.tensors.padding
    if found is None or found.mean > _MOSTLY_PADDING * found.width:
        return
    is_too_wide = found.longest < (1 + _MOSTLY_PADDING) / 2 * found.width
    edit = "Put sequences of like length in the same batch."
    if is_too_wide:
        edit = f"Pad each batch only to its longest sequence, which is about {found.longest:.0f}."
    needed = found.longest if is_too_wide else found.mean
    saved = _arithmetic_share(profile) * (1 - needed / found.width)
    passes = profile.samples.in_phase(*PASSES)
    if saved >= NOTABLE:
        yield Match(
            "padding",
            f"{1 - found.mean / found.width:.0%} of its input is padding: the sequences have "
            f"{found.mean:.0f} positions on average, in batches of {found.width:.0f}. {edit}",
            passes,
            "the model",
            saved,
            places.calling_line(passes),
            relation="which is called ",
        )


def dense_tables(profile: Profile) -> Iterator[Match]:
    """Find embedding tables whose every row is updated, although a step uses few."""
    tables = [
        each for each in profile.tensors.tables if each.used_rows < _MOSTLY_UNUSED * each.rows
    ]
    updating = profile.samples.in_phase("update")
    part = sum(
        each.share_of_weights * (1 - _SPARSE_COST * each.used_rows / each.rows) for each in tables
    )
    if part * updating.share >= NOTABLE:
        table = max(tables, key=lambda each: each.share_of_weights)
        yield Match(
            "dense_table",
            f"A step uses {table.used_rows:,.0f} of the {table.rows:,} rows of the embedding "
            f"`{table.name}`, yet all are updated. Give it `sparse=True`, and train it with "
            "`SparseAdam` or plain SGD. Unused rows then get no momentum and no weight decay.",
            updating,
            "the update",
            part * updating.share,
        )


def float64(profile: Profile) -> Iterator[Match]:
    """Find a model that trains in double precision, although the default type is single."""
    saved = _arithmetic_share(profile) / 2  # twice as many numbers fit in a register
    passes = profile.samples.in_phase(*PASSES)
    if profile.tensors.is_float64 and saved >= NOTABLE:
        on_gpu = " Most GPUs gain more than this estimate." if profile.device_share else ""
        yield Match(
            "float64",
            "Its weights are float64, which often comes from NumPy's default type. Unless you need "
            f"that precision, call `.float()` on the data and leave the model in float32.{on_gpu}",
            passes,
            "the model",
            saved,
            places.calling_line(passes),
            relation="which is called ",
        )


def _subject_of(loop: InnerLoop, profile: Profile) -> tuple[str, str, float] | None:
    """Return what a loop goes over, the edit, and the part of its time that the edit saves."""
    shape = profile.tensors.input_shape
    if shape and abs(loop.turns - shape[0]) <= 1:
        edit = "Do it for the whole batch at once, with broadcasting, masks or `gather`."
        return "the samples", edit, _SAVED_BY_BATCHING
    if any(abs(loop.turns - size) <= 2 for size in shape[1:]):
        edit = (
            "Move all that does not depend on the previous step out of it, and use `nn.LSTM`, "
            "`nn.GRU` or `cumsum` for the recurrence."
        )
        return "the time steps", edit, _SAVED_BY_FUSING
    if abs(loop.turns - profile.tensors.trained_tensors) <= 1:
        edit = (
            "Use a function that takes them all: `get_total_norm` or `clip_grad_norm_` of "
            "`torch.nn.utils`, or `get_ema_multi_avg_fn` of `torch.optim.swa_utils`."
        )
        return "the weights", edit, _SAVED_BY_FUSING
    if loop.turns >= _MANY_TURNS:
        return "small tensors", "Stack them, and do each operation once.", _SAVED_BY_FUSING
    return None


def _samples_in(loop: InnerLoop, profile: Profile) -> Samples:
    return profile.samples.where(
        lambda sample: any(frame.line in loop.lines for frame in sample.stack)
    )


def python_loops(profile: Profile) -> Iterator[Match]:
    """Find a loop in a step that does a little work for each sample, time step or weight."""
    timed = [(loop, _samples_in(loop, profile)) for loop in profile.trace.loops]
    for loop, inside in sorted(timed, key=lambda pair: -pair[1].seconds):
        samples = inside.in_phase("forward", "rest", "update")
        subject = _subject_of(loop, profile)
        if subject is None or samples.share < NOTABLE:
            continue
        in_forward = samples.in_phase("forward").share
        goes_over_batches = (inside - samples).share > NOTABLE * inside.share
        goes_over_layers = len({sample.modules for sample in samples}) > loop.turns / 2
        is_small = samples.seconds / profile.steps / loop.executions < _SMALL_LINE_S
        if goes_over_batches or goes_over_layers or not is_small:
            continue
        if not (loop.calls_torch or in_forward):
            continue
        share = samples.share
        if in_forward and profile.trace.nodes >= loop.turns:  # the backward pass retraces it
            forward = profile.samples.in_phase("forward").share
            share += profile.samples.in_phase("backward").share * in_forward / forward
        what, edit, part = subject
        yield Match(
            "python_loop",
            f"It takes {loop.turns:,} turns, each on too little to outweigh the cost of a call. "
            f"{edit}",
            samples,
            f"a Python loop over {what}",
            share * part,
            is_general=True,
        )


def frozen_modules(case: Case) -> Iterator[Match]:
    """Find modules that do not train, and get the same inputs in every epoch."""
    profile = case.profile
    samples_repeat = not case.facts.data.no_cache
    names = {
        each.name
        for each in profile.tensors.frozen
        if each.repeated > _REPEATED or (each.takes_the_batch and samples_repeat)
    }
    running = profile.samples.in_phase("forward").where(
        lambda sample: names.intersection(sample.modules)
    )
    if running.share < NOTABLE:
        return
    name = next(iter(places.ranked(running, lambda sample: names.intersection(sample.modules))))
    others = " and others" if len(names) > 1 else ""
    is_outermost = all(sample.modules[0] in names for sample in running)
    yield Match(
        "frozen_model",
        "Its weights do not change, and every epoch gives it the same inputs. Compute its outputs "
        "once, and train on those.",
        running,
        f"the frozen module `{name}`{others}",
        running.share,
        places.calling_line(running) if is_outermost else None,
        is_automatic="cache_frozen" in case.facts.supports.settings,
    )


def overhead(case: Case) -> Iterator[Match]:
    """Describe a step whose operations are too small to outweigh their calls."""
    if case.bottleneck != "overhead":
        return
    settings = case.settings
    split = case.split
    operations = case.facts.step.operations
    step = case.profile.samples.in_phase(*STEP)
    cost = "launching kernels" if settings.on_cuda else "Python and PyTorch's overhead"
    evidence = ""
    saved = None
    if split.fixed_s is not None and not split.is_fixed_estimated:
        part = split.fixed_s / split.step_s
        evidence = f": {part:.0%} of the step does not grow with the batch"
        saved = part * step.share * (1 - 1 / _LARGER_BATCH)
    elif operations:
        took = units.duration(split.step_s)
        evidence = f": about {operations:,} operations and the update take {took}"
    replay = "`cuda_graph: true`" if settings.on_cuda else "`compile: traced`"
    can_replay = case.facts.supports.traces and not settings.is_replayed
    edit = f"Use a fused optimizer and {replay}, which `autotune run` tries, or a batch"
    if not can_replay:
        edit = "What is left shrinks only with a batch"
    text = f"The model is so small that the cost is {cost}{evidence}. {edit} four times as large."
    if "cpu" in case.tried:
        winner = "beats" if case.tried["cpu"] > 1 else "does not beat"
        text += f" The CPU {winner} the GPU here: it runs at {case.tried['cpu']:.2f}x the speed."
    yield _about_the_step(Match("small_model", text, step, saved=saved))


def compute(case: Case) -> Iterator[Match]:
    """Describe a step whose time goes to arithmetic."""
    if case.bottleneck != "compute":
        return
    split = case.split
    step = case.profile.samples.in_phase(*STEP)
    text = "The job is bound by compute."
    if split.is_fixed_estimated and (split.fixed_s or 0) > _SOME_OVERHEAD * split.step_s:
        text = "Its operations are small, so the cost of calling them counts beside the arithmetic."
    if case.profile.device_share is not None:
        text += f" The GPU works {case.profile.device_share:.0%} of the time."
    unused = {"lower precision": case.settings.autocast, "compiling": case.settings.compile}
    if ways := [way for way, value in unused.items() if value == "none"]:
        text += f" `autotune run` tries {' and '.join(ways)} where they suit the machine."
    if (split.fixed_s or 0) > MOSTLY * split.step_s and not split.is_fixed_estimated:
        alone = case.facts.setup.world_size == 1
        exchange = "" if alone else " and averaging gradients between ranks"
        text += (
            f" {(split.fixed_s or 0) / split.step_s:.0%} of the step is work for each weight, such "
            f"as the update{exchange}. A larger batch spreads it over more samples."
        )
    yield _about_the_step(Match("compute", text, step, is_fault=False))


def _about_the_step(match: Match) -> Match:
    """Complete a match that describes the whole step, where no other rule explains it."""
    assert match.samples
    trained = match.samples.where(lambda sample: sample.site and sample.site.is_differentiated)
    line = places.calling_line(trained)
    relation = "which calls the model " if line else ""
    return replace(
        match, activity="the training step", line=line, relation=relation, is_general=True
    )
