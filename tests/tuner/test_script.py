"""When a search that runs on a script's own steps changes its kernels."""

import math
from dataclasses import replace
from itertools import pairwise

import pytest
from scripted import Job, ScriptedScript

from autotune.errors import Cause
from autotune.measure import requests
from autotune.records import Failure, Setup, Shares, StepFacts, Timing, Usage, Verdict
from autotune.tuner.space import RefusedPin

TRACED, DEFAULT = ("compile", "traced"), ("compile", "default")
GRAPH, BF16 = ("cuda_graph", True), ("autocast", "bf16")
TF32, LAYOUT = ("tf32", True), ("channels_last", True)
EVERY = {TRACED, DEFAULT, GRAPH, BF16, TF32, LAYOUT}
GAINS = {TRACED: 2.0, ("fused_optimizer", True): 1.3}
GPU = Setup(accelerator="cuda", gpu_capability=(9, 0), gpu_room_bytes=2**36)
RESNET = StepFacts(operations=600, convolutions=True)


def run(machine, length_s=math.inf, **pins):
    machine.length_s = length_s
    return machine.tune(**pins).tuned, machine.published


def small_step():
    return Job(compute_s=1e-6, gains=GAINS, cores=2)


def first_timed_at_s(machine, value):
    """Return how far the run was when it began the first trial of this value."""
    pairs = pairwise(machine.log)
    return next(before.run_s for (_, before), (probe, _) in pairs if value in set(probe.settings))


def test_a_small_step_is_compiled_early_on_one_thread():
    machine = ScriptedScript(small_step(), step=StepFacts(operations=40))
    tuned, _ = run(machine, 60)
    assert (tuned.settings.compile, tuned.settings.num_threads) == ("traced", 1)
    assert first_timed_at_s(machine, TRACED) < 40


def test_a_model_that_is_next_to_nothing_of_the_step_is_not_compiled():
    machine = ScriptedScript(small_step(), shares=Shares(wait=0.3, model=0.04, update=0.2))
    tuned, _ = run(machine, 1000)
    assert tuned.settings.fused_optimizer and not tried(machine) and not tuned.untried


def large_step(gains=(), setup=GPU, step=RESNET, **given):
    """Compiling takes longer than the whole budget."""
    job = Job(compute_s=1e-3, gains=dict(gains), cores=2)
    return ScriptedScript(job, setup=setup, step=step, compile_s=200, **given)


def timed(machine):
    return [
        probe.settings for probe in machine.asked if isinstance(probe, requests.MeasureThroughput)
    ]


def tried(machine):
    return {item for settings in timed(machine) for item in settings} & EVERY


def failing(cause, *values):
    """Refuse the trials that have all of these values."""

    def fault(probe):
        if isinstance(probe, requests.MeasureThroughput) and set(values) <= set(probe.settings):
            return Failure("rejected", "it was refused", cause=cause)

    return fault


@pytest.mark.parametrize("setup", [GPU, Setup()])
def test_default_is_tried_with_no_pin_and_max_autotune_is_not(setup):
    machine = large_step({DEFAULT: 1.5, ("compile", "max-autotune"): 3}, setup)
    tuned, _ = run(machine)
    assert tuned.settings.compile == "default" and tuned.measured.confirmed
    assert tuned.measured.speedup > 1.45
    assert "max-autotune" not in {settings.compile for settings in timed(machine)}


def test_max_autotune_is_timed_where_it_is_listed():
    machine = large_step({("compile", "max-autotune"): 3})
    assert run(machine, compile=["none", "max-autotune"])[0].settings.compile == "max-autotune"


@pytest.mark.parametrize(
    ("gains", "winner"),
    [
        ({TRACED: 1.3, DEFAULT: 1.6}, ("default", False)),
        ({TRACED: 1.6, DEFAULT: 1.3}, ("traced", False)),
        ({GRAPH: 1.3, DEFAULT: 1.6}, ("default", False)),
        ({GRAPH: 1.6, DEFAULT: 1.3}, ("none", True)),
    ],
)
def test_on_a_large_gpu_step_default_is_timed_against_the_replay(gains, winner):
    machine = large_step(gains)
    assert run(machine)[0].settings.values_of(("compile", "cuda_graph")) == winner
    assert tried(machine) == EVERY


@pytest.mark.parametrize("traced", [2.0, 0.8])
@pytest.mark.parametrize("kind", ["small on a GPU", "small on a CPU", "large on a CPU"])
def test_default_is_skipped_only_where_a_winning_trace_leaves_it_nothing(kind, traced):
    job = Job(compute_s=1e-6 if "small" in kind else 1e-3, gains={TRACED: traced}, cores=2)
    machine = ScriptedScript(job, setup=GPU if "GPU" in kind else Setup())
    run(machine)
    assert (DEFAULT in tried(machine)) == (traced < 1)


@pytest.mark.parametrize(
    "given",
    [
        {"step": replace(RESNET, no_recording="its loop is in a library")},
        {"setup": replace(GPU, world_size=2)},
    ],
)
def test_a_step_that_cannot_be_replayed_gets_the_rest_and_no_note(given):
    machine = large_step({DEFAULT: 1.3, BF16: 1.3, LAYOUT: 1.3}, **given)
    tuned, _ = run(machine)
    assert tried(machine) == EVERY - {TRACED, GRAPH}
    assert {DEFAULT, BF16, LAYOUT} <= set(tuned.settings) and not tuned.notes


@pytest.mark.parametrize("length_s", [1e5, math.inf])
@pytest.mark.parametrize(
    ("cause", "refused", "untried"),
    [
        (Cause.UNRECORDABLE, GRAPH, {TRACED}),
        (Cause.NO_GRAPH, GRAPH, set()),
        (Cause.UNRECORDABLE, TRACED, set()),
        (Cause.NO_COMPILER, TRACED, {DEFAULT}),
        *((Cause.MISMATCH, value, set()) for value in sorted(EVERY, key=str)),
    ],
)
def test_a_failure_rules_out_only_what_it_speaks_against(cause, refused, untried, length_s):
    machine = large_step({LAYOUT: 1.3, ("fused_optimizer", True): 1.3})
    machine.fault = failing(cause, refused)
    tuned, _ = run(machine, length_s)
    assert tried(machine) == EVERY - untried
    assert sum(refused in set(settings) for settings in timed(machine)) == 1
    assert tuned.settings.channels_last == (refused != LAYOUT) and tuned.settings.fused_optimizer
    (note,) = tuned.notes
    assert f"`{refused[0]}: " in note and "is ruled out: it was refused" in note


def test_what_a_replay_refuses_is_tried_without_it():
    machine = large_step({GRAPH: 1.2, BF16: 2}, fault=failing(Cause.UNRECORDABLE, GRAPH, BF16))
    tuned, _ = run(machine)
    assert (
        tuned.settings.values_of(("autocast", "cuda_graph")) == ("bf16", False) and not tuned.notes
    )


def test_a_refused_trace_is_named_although_the_threads_changed_with_it():
    job = Job(compute_s=1e-6, gains={("num_threads", 1): 0.7, DEFAULT: 1.3}, cores=2)
    tuned, _ = run(ScriptedScript(job, fault=failing(Cause.MISMATCH, TRACED)))
    assert tuned.settings.compile == "default"
    assert tuned.notes == ["`compile: traced` is ruled out: it was refused."]


@pytest.mark.parametrize(("length_s", "expected"), [(1e5, set()), (math.inf, {BF16, LAYOUT})])
def test_only_an_endless_search_times_casts_and_layouts_on_a_small_step(length_s, expected):
    machine = ScriptedScript(small_step())
    run(machine, length_s)
    assert tried(machine) == {TRACED, *expected}


@pytest.mark.parametrize("helps_compiled", [True, False])
def test_the_layout_is_weighed_again_once_compiling_wins(helps_compiled):
    def speed(settings):
        compiled = settings.compile == "default"
        suits = settings.channels_last == (compiled == helps_compiled)
        return 1000 * (2 if compiled else 1) * (1.2 if suits else 1)

    settings = run(large_step(speed=speed))[0].settings
    assert settings.values_of(("compile", "channels_last")) == ("default", helps_compiled)


def test_default_waits_for_its_whole_compilation_although_cores_are_free():
    def tried_at_s(mode):
        machine = ScriptedScript(speed=lambda s: 1000, step=RESNET)
        run(machine, 1e4, compile=["none", mode], num_threads=1)
        return first_timed_at_s(machine, ("compile", mode))

    assert tried_at_s("default") > 45 / 0.03
    assert tried_at_s("traced") < 10 / 0.03


def test_the_result_so_far_lists_what_the_search_now_waits_for():
    machine = large_step()
    tuned, published = run(machine, 2e4)
    assert "compile: traced" in published[0].tuned.untried
    assert ["compile: default"] in [each.tuned.untried for each in published]
    assert not tuned.untried


def test_a_pin_that_fails_is_named_so_that_the_script_can_go_on_without_it():
    with pytest.raises(RefusedPin) as refused:
        run(large_step(fault=failing(Cause.MISMATCH, BF16)), autocast="bf16", num_threads=1)
    assert (refused.value.name, refused.value.reason) == ("autocast", "it was refused")


@pytest.mark.parametrize(
    ("gains", "verdict", "status"),
    [
        ({BF16: 2}, Verdict(), "passed"),
        ({BF16: 2}, Verdict(compared=False), "skipped"),
        ({BF16: 2}, Verdict("the loss drifts"), "not_needed"),
        ({}, Verdict(compared=False), "not_needed"),
    ],
)
def test_the_numerics_status_is_what_the_runner_answered(gains, verdict, status):
    machine = large_step(gains, fault=lambda p: isinstance(p, requests.CheckNumerics) and verdict)
    tuned, _ = run(machine)
    assert tuned.checks.numerics == status
    assert (tuned.settings.autocast == "bf16") == (status != "not_needed")


def test_freed_memory_is_not_compared_with_the_slow_first_steps():
    machine = ScriptedScript(speed=lambda settings: 1200 if settings.keep_freed_memory else 1000)
    gains = []

    def pages_slowly_at_first(probe):
        if best := machine.running.best:
            gains.append(machine.running.speedup(best))
        is_early = not any(each.settings.keep_freed_memory for each in machine.asked)
        if is_early and isinstance(probe, requests.MeasureThroughput):
            return Timing(250, usage=Usage(paging_share=0.9))

    machine.fault = pages_slowly_at_first
    tuned, _ = run(machine, 100)
    assert tuned.settings.keep_freed_memory
    assert max(gains) == pytest.approx(1.2, rel=0.02)
