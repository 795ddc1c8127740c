"""Findings, as plain functions of the facts."""

import re
from dataclasses import replace

import pytest

from autotune import Settings
from autotune.diagnosis.findings import diagnose
from autotune.profiles import Frame, Line, Profile, Sample, Samples
from autotune.records import DataFacts, Facts, Machine, Setup, Split, StepFacts, Timing, Usage

FACTS = Facts(
    Machine(cores=4),
    Setup(threads=4),
    DataFacts(),
    StepFacts(30),
    Settings(),
    Timing(1),
    Split(0, 0, 1, 1),
)
DATA = Split(0.09, 0, 0.01, 0.1, 64, 0.001)
TINY = Split(0.0001, 0, 0.0004, 0.0005, 32, 0.00038)
HEAVY = Split(0.0002, 0, 0.1, 0.1, 16, 0.01)
RANDOM = DataFacts(no_cache="random", random=True, sample_s=0.0014)


@pytest.mark.parametrize(
    ("split", "facts", "settings", "bottleneck", "words"),
    [
        (DATA, {"data": replace(RANDOM, worker_cores=1)}, {}, "data", "share one core of the 4"),
        (
            DATA,
            {"data": DataFacts(file_bytes=204_800, sample_s=1e-3)},
            {},
            "data",
            "200 KiB.*cache: memory.*10(.0)?x",
        ),
        (
            DATA,
            {"data": replace(RANDOM, hot_lines=(("a.py:7", 0.8),))},
            {},
            "data",
            "augment.*80% in a.py:7",
        ),
        (TINY, {}, {}, "overhead", "Python.*95% of the step does not grow"),
        (TINY, {}, {"device": "cuda"}, "overhead", "launching kernels.*CPU beats the GPU"),
        (
            HEAVY,
            {"step": StepFacts(waits=("a.py:41",))},
            {"device": "cuda"},
            "compute",
            "a.py:41 waits for the GPU",
        ),
        (DATA, {"data": DataFacts(sample_s=1e-5, sampler_s=1e-3)}, {}, "data", "sampler takes 99%"),
        (DATA, {"data": replace(RANDOM, prefix_s=1.4e-4)}, {}, "data", "90% of.*cache: prefix"),
        (
            DATA,
            {"data": DataFacts(worker_growth_bytes=4096)},
            {"num_workers": 2},
            "data",
            "memory grows by 4 KiB",
        ),
        (HEAVY, {"step": StepFacts(anomaly_detection=True)}, {}, "compute", "Anomaly detection"),
        (
            HEAVY,
            {"timing": Timing(1, usage=Usage(other_load=0.6))},
            {},
            "compute",
            "`num_threads` to 1",
        ),
        (HEAVY, {}, {"num_threads": 16}, "compute", "16 threads on 4 usable cores"),
        (HEAVY, {}, {"autocast": "bf16"}, "compute", "emulates autocast"),
        (Split(0.01, 0.05, 0.02, 0.08), {}, {"device": "cuda"}, "transfer", "Pin memory"),
    ],
)
def test_each_cause_is_named(split, facts, settings, bottleneck, words):
    found = diagnose(replace(FACTS, **facts), Settings(**settings), split, {"cpu": 1.8})
    assert found.bottleneck == bottleneck
    assert re.search(words, " ".join(found.findings))


def test_a_job_bound_by_compute_gets_no_invented_findings():
    found = diagnose(replace(FACTS, data=replace(RANDOM, worker_cores=1)), Settings(), HEAVY)
    assert [each.cause for each in found.details] == ["compute"]
    assert found.most_gain == 1


def test_what_is_already_on_is_not_advised():
    assert "lower precision and compiling" in diagnose(FACTS, Settings(), HEAVY).findings[0]
    native = replace(FACTS, setup=Setup(cpu_precisions=("bf16",)))
    found = diagnose(native, Settings(autocast="bf16", compile="traced"), HEAVY)
    assert found.findings[0].endswith("The job is bound by compute.")


def test_a_large_optimizer_step_is_not_taken_for_overhead():
    found = diagnose(FACTS, Settings(), replace(HEAVY, fixed_s=0.07))
    assert found.bottleneck == "compute" and "A larger batch spreads it" in found.findings[0]


def test_an_estimate_of_the_overhead_is_not_worded_as_timed():
    found = diagnose(FACTS, Settings(), replace(TINY, is_fixed_estimated=True))
    assert found.bottleneck == "overhead" and "does not grow" not in found.findings[0]
    assert found.most_gain == 1


def test_a_step_that_is_a_small_part_is_not_called_the_limit():
    assert not re.search("bound by|so small", " ".join(diagnose(FACTS, Settings(), DATA).findings))


def test_inside_a_library_its_function_and_its_argument_are_named():
    stack = (
        Frame(Line("train.py", 9), "__main__", "<module>", "user"),
        Frame(Line("trainer.py", 1), "transformers.trainer", "Trainer.train", "library"),
        Frame(Line("trainer.py", 2), "transformers.trainer", "Trainer.evaluate", "library"),
    )
    samples = Sample("evaluation", 0.6, stack), Sample("forward", 0.4, stack[:2])
    found = diagnose(FACTS, Settings(), HEAVY, profile=Profile(Samples(samples, 1.0), 10))
    assert found.bottleneck == "evaluation" and found.most_gain == pytest.approx(1 / 0.55)
    assert re.match(r"60%.*train.py:9.*`Trainer.evaluate`.*`eval_steps`", found.findings[0])


def test_the_optimizers_operations_count_as_overhead():
    facts = replace(FACTS, step=StepFacts(operations=20, trained_tensors=6))
    slow_core = Split(0.0003, 0, 0.0013, 0.0017, 32, 0.0013)
    assert diagnose(facts, Settings(), slow_core).bottleneck == "overhead"


@pytest.mark.parametrize(
    ("eager", "step_s", "bottleneck"), [(TINY, 0.0003, "overhead"), (HEAVY, 0.06, "compute")]
)
def test_a_compiled_step_is_judged_by_how_the_eager_one_grew(eager, step_s, bottleneck):
    compiled = replace(eager, loader_s=0, step_s=step_s, total_s=step_s, fixed_s=None)
    found = diagnose(replace(FACTS, split=eager), Settings(compile="traced"), compiled)
    assert found.bottleneck == bottleneck
