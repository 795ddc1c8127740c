"""When a search that runs on a script's own steps compiles, waits and resumes."""

import math

from scripted import Job, Scripted

from autotune.capabilities import SCRIPT
from autotune.probes import questions
from autotune.records import StepFacts
from autotune.tuner import script

GAINS = {("compile", "traced"): 2.0, ("fused_optimizer", True): 1.3}


def search(job, trained_s=20.0, share=0.8, path=None, eager_best=None):
    """A script's clock leaves the compiler out."""
    machine, published = Scripted(job, step=StepFacts(operations=40), compile_s=0), []
    context = machine.context()
    machine.supports = SCRIPT
    run = script.Job(lambda: trained_s, published.append, lambda settings: share, eager_best)
    outcome = script.ScriptSearch(context, run).run(path, resume=eager_best is not None)
    return machine, published, outcome.tuned.settings


def waits_s(machine):
    return [probe.trained_s for probe in machine.asked if isinstance(probe, questions.Wait)]


def small_step():
    return Job(compute_s=1e-6, gains=GAINS, cores=2)


def test_a_small_step_is_compiled_early_on_one_thread():
    machine, published, settings = search(small_step())
    assert (settings.compile, settings.num_threads) == ("traced", 1)
    assert max(waits_s(machine), default=0) < 5 and not published


def test_a_model_that_is_little_of_the_step_waits_with_the_result_so_far_written():
    machine, (published,), _ = search(small_step(), share=0.1)
    assert max(waits_s(machine)) > 100
    assert published.tuned.settings.fused_optimizer and published.tuned.settings.compile == "none"
    assert any("compile" in note for note in published.tuned.notes)


def test_a_resumed_search_goes_straight_to_the_recordings(tmp_path):
    path = tmp_path / "journal"
    _, (published,), _ = search(small_step(), share=0.1, path=path)
    found = published.tuned.settings.changes_from(published.facts.baseline)
    machine, _, settings = search(small_step(), math.inf, path=path, eager_best=found)
    timed = {probe.settings for probe in machine.asked if isinstance(probe, questions.Time)}
    eager = {each for each in timed if each.compile == "none"}
    assert eager <= {published.facts.baseline, published.tuned.settings}
    assert settings.compile == "traced"
