"""What a search costs a script's run, and how it goes on in later runs, by a scripted clock."""

import random
import subprocess
import sys
from dataclasses import replace

import pytest
from scripted import Job, ScriptedScript, random_job

from autotune.measure import requests
from autotune.records import Balance, DataFacts, StepFacts
from autotune.settings import ROUNDING

FUSED = ("fused_optimizer", True)
TRACED = ("compile", "traced")
ONE_TIMING_S = 0.5  # by which a trial that is far worse than expected may overdraw


def timed(machine):
    return {
        probe.settings for probe in machine.asked if isinstance(probe, requests.MeasureThroughput)
    }


def convnet(length_s, **given):
    job = Job(sample_s=1e-7, compute_s=1e-3, gains={FUSED: 1.1, TRACED: 1.5}, cores=2, parallel=0.9)
    step = StepFacts(operations=100, convolutions=True)
    return ScriptedScript(job, step=step, compile_s=10, length_s=length_s, **given)


def test_the_allowance_is_three_percent_of_the_run_and_a_quarter_of_the_savings():
    balance = Balance(run_s=100, cost_s=4, saved_s=20)
    assert balance.spare_s == pytest.approx(3 + 5 - 4)
    assert balance.speedup == pytest.approx(1.16)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("length_s", [10, 600])
def test_the_allowance_is_kept_throughout_a_run(seed, length_s):
    job = random_job(random.Random(seed))
    machine = ScriptedScript(job, noise=0.02, seed=seed, length_s=length_s)
    machine.tune()
    assert min(balance.spare_s for _, balance in machine.log) > -ONE_TIMING_S
    assert len(timed(machine)) > 1


def test_a_job_on_which_everything_loses_pays_no_more_than_its_allowance():
    def speed(settings):
        return 1000 * (0.5 if settings.changes_from(type(settings)()) else 1)

    machine = ScriptedScript(speed=speed, length_s=200)
    tuned = machine.tune().tuned
    assert 0.965 < machine.balance().speedup < 0.98
    assert tuned.measured.speedup == 1 and tuned.untried


def test_a_long_run_after_a_short_one_goes_on_to_compiling():
    short = convnet(40)
    first = short.tune()
    assert first.tuned.settings.fused_optimizer and "compile: traced" in first.tuned.untried
    assert {each.compile for each in timed(short)} == {"none"}

    long = convnet(2000)
    second = long.tune(short.left(first)).tuned
    assert (second.settings.compile, second.settings.fused_optimizer) == ("traced", True)
    assert second.measured.speedup == pytest.approx(1.65, rel=0.03) and not second.untried
    assert min(balance.spare_s for _, balance in long.log) > -ONE_TIMING_S


def test_a_later_run_repeats_no_move_and_keeps_the_earlier_figure_and_trials():
    first_run = convnet(120)
    first = first_run.tune()
    second_run = convnet(20)
    second = second_run.tune(first_run.left(first))
    assert timed(second_run) == {first.facts.baseline, first.tuned.settings}
    assert second.tuned.measured == first.tuned.measured
    assert {t.settings for t in second.trials} == {t.settings for t in first.trials}


@pytest.mark.parametrize(
    ("gain", "step_share", "is_kept"), [(1.05, 1.0, True), (1.025, 1.0, False), (1.05, 0.4, False)]
)
def test_the_rounding_changes_only_for_three_percent_of_the_whole_run(gain, step_share, is_kept):
    def speed(settings):
        return 1000 * (gain if settings.fused_optimizer else 1) * (2 - (settings.cache == "none"))

    settings = (
        ScriptedScript(speed=speed, step_share=step_share, length_s=100).tune().tuned.settings
    )
    assert (settings.fused_optimizer, settings.cache) == (is_kept, "memory")


def test_an_exact_run_times_nothing_that_rounds_and_lists_it_as_untried():
    machine = ScriptedScript(Job(sample_s=1e-4, gains={FUSED: 2, TRACED: 2}), length_s=1000)
    outcome = machine.tune(is_exact=True)
    plain = outcome.facts.baseline.values_of(ROUNDING)
    assert {each.values_of(ROUNDING) for each in timed(machine)} == {plain}
    assert outcome.tuned.settings.cache == "memory"
    assert {"fused_optimizer", "compile: traced", "combinations"} <= set(outcome.tuned.untried)


@pytest.mark.parametrize("draws", [True, False])
def test_an_exact_run_adds_workers_only_where_samples_draw_nothing(draws):
    data = DataFacts(no_cache="it is too large", random=draws)
    machine = ScriptedScript(Job(sample_s=1e-3), data=data, length_s=300)
    assert bool(machine.tune(is_exact=True).tuned.settings.num_workers) != draws


def test_combinations_do_not_time_a_winning_cache_off_again():
    machine = ScriptedScript(Job(sample_s=1e-4, gains={FUSED: 1.3}), length_s=1000)
    tuned = machine.tune().tuned
    assert tuned.settings.cache == "memory" and "combinations" not in tuned.untried
    assert not [each for each in timed(machine) if each.fused_optimizer and each.cache == "none"]


def crowded(until_s):
    """Other programs make several threads 17 times slower, for a while."""
    machine = ScriptedScript(load=lambda run_s: 0.5 * (run_s < until_s), length_s=400)

    def speed(settings):
        threads_suffer = machine.run_s < until_s and settings.num_threads != 1
        return 2000 * (1.2 if settings.fused_optimizer else 1) / (17 if threads_suffer else 1)

    machine.speed = speed
    return machine


def test_a_gain_that_came_of_other_load_is_timed_again_when_that_has_gone():
    machine = crowded(until_s=100)
    measured = machine.tune().tuned.measured
    assert max(each.tuned.measured.speedup for each in machine.published) > 17
    assert measured.is_sound and measured.speedup == pytest.approx(1.2, rel=0.02)


def test_a_gain_under_lasting_load_is_not_promised_to_other_runs():
    assert not crowded(until_s=1000).tune().tuned.measured.is_sound


def test_a_run_that_ends_before_the_confirmation_keeps_its_best_and_says_so():
    whole = convnet(60)
    whole.tune()
    won_at_s = next(b.run_s for p, b in whole.log if isinstance(p, requests.CheckNumerics))
    tuned = replace(convnet(won_at_s)).tune().tuned
    assert tuned.settings.fused_optimizer and not tuned.measured.confirmed
    assert "confirmation" in tuned.untried


def test_the_search_of_a_script_imports_no_optuna_before_the_sampler_is_asked():
    code = "import sys, autotune.tuner.running; sys.exit('optuna' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
