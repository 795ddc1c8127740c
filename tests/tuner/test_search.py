"""The search's decisions, on a scripted machine with no clock."""

import math
import random
import re
from dataclasses import replace

import optuna
import pytest
from scripted import ROWS, Job, Scripted, random_job

from autotune import ConfigError, Settings, WorkloadError, stats
from autotune.measure import requests
from autotune.records import DataFacts, Failure, Setup, StepFacts, Timing, Usage, Verdict
from autotune.settings import TUNED_SEPARATELY
from autotune.tuner import search as searching
from autotune.tuner import verify
from autotune.tuner.search import Search

SAME = {"batch_size": 32, "compile": "none"}
GAINS = {("fused_optimizer", True): 1.5, ("autocast", "bf16"): 0.5, ("compile", "traced"): 2}
RANDOM = DataFacts(sample_s=1e-3, sample_bytes=512, largest_bytes=512, no_cache="it is random")
GPU = Setup(accelerator="cuda", gpu_capability=(9, 0), gpu_room_bytes=2**36)


def when(kind, answer, **values):
    def fault(probe):
        fits = all(
            test(getattr(probe.settings, name))
            if callable(test)
            else getattr(probe.settings, name) == test
            for name, test in values.items()
        )
        return answer if isinstance(probe, kind) and fits else None

    return fault


def notes(outcome):
    return "\n".join(outcome.tuned.notes)


def test_it_keeps_what_pays_and_puts_back_the_rest():
    machine = Scripted(Job(gains=GAINS))
    outcome = machine.search(search={"batch_size": 32})
    changes = outcome.tuned.settings.changes_from(outcome.facts.baseline)
    assert changes == {
        "num_workers": 2,  # to fill the cache
        "persistent_workers": True,
        "cache": "memory",
        "fused_optimizer": True,
        "num_threads": 1,
        "compile": "traced",
    }
    true = machine.true_speed(outcome.tuned.settings) / machine.true_speed(outcome.facts.baseline)
    assert outcome.tuned.measured.speedup == pytest.approx(true, rel=1e-3)
    assert outcome.worth["compile"] == pytest.approx(2, rel=0.02)
    assert outcome.tuned.measured.confirmed
    assert dict(outcome.tuned.checks) == {
        "data": "passed",
        "numerics": "passed",
        "learning": "not_needed",
    }


@pytest.mark.parametrize("seed", range(8))
def test_it_keeps_to_the_budget_and_repeats_no_trial(seed):
    machine = Scripted(random_job(random.Random(seed)), noise=0.05, seed=seed, data=RANDOM)
    outcome = machine.search(budget=40, epochs=2)
    assert outcome.search_s <= 1.15 * 40
    settings = [trial.settings for trial in outcome.trials]
    assert len(set(settings)) == len(settings) and settings[0] == outcome.facts.baseline
    low, high = outcome.tuned.measured.speedup_interval
    assert low <= outcome.tuned.measured.speedup <= high


def test_a_harmful_guess_for_the_step_does_not_hide_what_more_workers_gain():
    gains = {("autocast", "bf16"): 0.5}
    job = Job(sample_s=7e-4, fixed_s=1e-3, compute_s=2e-4, gains=gains, parallel=0.9)
    machine = Scripted(job, data=DataFacts(sample_s=job.sample_s, no_cache="it is random"))
    settings = machine.search(search={**SAME, "compile": "none"}, budget=60).tuned.settings
    assert settings.values_of(("num_workers", "autocast")) == (7, "none")


def test_noise_does_not_put_back_what_pays(monkeypatch):
    def speed(s):
        gains = (1.35 if s.autocast == "bf16" else 1) * (1.25 if s.channels_last else 1)
        gains *= (1.1 if s.fused_optimizer else 1) * (1.15 if s.compile == "traced" else 1)
        return 50 * gains * (0.7 if s.num_threads == 1 else 1) * (0.85 if s.num_workers else 1)

    kept, revert = [], searching.ablate_settings

    def observed(trials, before, *rest):
        after = revert(trials, before, *rest)
        kept.append(speed(after) / speed(before))
        return after

    monkeypatch.setattr(searching, "ablate_settings", observed)
    for seed in range(60):
        job = Job(cores=2, compute_s=1e-3)
        machine = Scripted(job, speed, noise=0.2, seed=seed, data=RANDOM, compile_s=30)
        machine.search(search={"batch_size": 32}, budget=120)
    assert min(kept) > 0.95


def test_a_tiny_job_stops_early():
    assert Scripted(Job(gains=GAINS, cores=2)).search(search=SAME, budget=600).search_s < 60


def test_a_gain_is_rarely_claimed_where_every_setting_is_the_same():
    machines = [Scripted(speed=lambda _: 5000.0, noise=0.06, seed=seed) for seed in range(40)]
    outcomes = [machine.search(search=SAME, budget=30) for machine in machines]
    wins = [outcome for outcome in outcomes if outcome.tuned.settings != outcome.facts.baseline]
    assert len(wins) <= 2
    assert all(o.tuned.measured.speedup == 1 for o in outcomes if o not in wins)


def slow_and_noisy(seed, noise):
    """Each step takes a second, and compiling takes almost half of the budget."""
    return Scripted(
        Job(cores=2, compute_s=1 / 30),
        speed=lambda settings: 45.0 if settings.autocast == "bf16" else 30.0,
        step=StepFacts(operations=200),
        data=RANDOM,
        compile_s=53,
        noise=noise,
        seed=seed,
    ).search(search={"batch_size": 32}, budget=120)


def test_a_large_lead_gets_the_rounds_that_its_noise_needs():
    outcomes = [slow_and_noisy(seed, 0.12) for seed in range(30)]
    assert sum(outcome.tuned.settings.autocast == "bf16" for outcome in outcomes) >= 29
    assert max(outcome.search_s for outcome in outcomes) <= 1.15 * 120


def test_a_lead_that_stays_in_doubt_is_given_up_with_a_remedy():
    outcomes = [slow_and_noisy(seed, 0.35) for seed in range(10)]
    lost = [outcome for outcome in outcomes if "varied too much" in notes(outcome)]
    assert lost
    for outcome in lost:
        assert outcome.tuned.settings == outcome.facts.baseline
        assert re.search("budget of [4-9]m", notes(outcome))


def test_the_study_holds_every_trial_and_failures_are_pruned():
    fault = when(requests.MeasureThroughput, Failure("crash", "segfault"), autocast="bf16")
    machine = Scripted(Job(gains=GAINS, compute_s=1e-3), fault=fault)
    search = Search(machine.context(search=SAME))
    outcome = search.run()
    study = search.study.detached()
    assert len(study.trials) == len(outcome.trials)
    states = {t.params["autocast"]: t.state for t in study.trials}
    assert states["bf16"] == optuna.trial.TrialState.PRUNED
    assert sum(trial.status == "crash" for trial in outcome.trials) <= 2
    assert outcome.tuned.settings.fused_optimizer
    assert "`autocast: bf16` is ruled out: segfault" in notes(outcome)


def test_a_setting_a_hundred_times_slower_is_cut_short():
    outcome = Scripted(Job(gains={("autocast", "bf16"): 0.01})).search(search=SAME)
    assert {t.status for t in outcome.trials if t.settings.autocast == "bf16"} == {"pruned"}


def test_settings_that_cannot_apply_are_left_out():
    outcome = Scripted(step=StepFacts(operations=40)).search()
    for name in ("device", "cuda_graph", "pin_memory", "tf32", "cudnn_benchmark", "channels_last"):
        assert {getattr(trial.settings, name) for trial in outcome.trials} == {
            getattr(Settings(), name)
        }


def test_on_a_gpu_every_setting_is_tried():
    gains = {("cuda_graph", True): 3, ("device", "cpu"): 0.5, ("tf32", True): 1.2}
    step = StepFacts(operations=40, convolutions=True, no_foreach="")
    outcome = Scripted(Job(gains=gains, sample_s=2e-4), setup=GPU, step=step).search(budget=600)
    for name in Settings.model_fields.keys() - {
        *TUNED_SEPARATELY,  # which only a running script shows the need for
        "accumulate",
        "keep_freed_memory",
        "keep_on_host",
        "reset_affinity",
    }:
        if name not in ("prefetch_factor", "worker_threads", "pin_memory"):
            assert len({getattr(trial.settings, name) for trial in outcome.trials}) > 1, name
    assert outcome.tuned.settings.cuda_graph and outcome.tuned.settings.device == "cuda"
    assert not any(t.settings.cuda_graph for t in outcome.trials if t.settings.device == "cpu")


def test_a_small_model_moves_to_the_cpu_where_that_is_faster():
    outcome = Scripted(Job(gains={("device", "cpu"): 2}), setup=GPU).search(search=SAME)
    assert outcome.tuned.settings.values_of(("device", "cuda_graph", "tf32")) == (
        "cpu",
        False,
        None,
    )


def test_the_workers_under_a_cache_are_the_best_without_it():
    settings = Scripted(Job(sample_s=1e-3)).search(search=SAME).tuned.settings
    assert settings.cache == "memory" and settings.num_workers >= 4


@pytest.mark.parametrize(("forks", "tried"), [(True, {False, True}), (False, {True})])
def test_added_workers_that_start_by_spawn_are_always_kept(forks, tried):
    machine = Scripted(Job(sample_s=1e-3), setup=Setup(forks=forks), data=RANDOM)
    trials = machine.search(search=SAME).trials
    assert {t.settings.persistent_workers for t in trials if t.settings.num_workers} == tried


@pytest.mark.parametrize("forks", [True, False])
def test_the_first_guess_spawns_no_workers_to_fill_a_cache(forks):
    guess = Scripted(Job(sample_s=1e-3), setup=Setup(forks=forks)).search(search=SAME).trials[1]
    assert guess.settings.cache == "memory"
    assert bool(guess.settings.num_workers) == forks


def test_a_slow_cache_is_timed_on_part_of_the_dataset():
    machine = Scripted(Job(sample_s=5e-3))
    machine.search(search=SAME)
    rows = {
        p.rows
        for p in machine.asked
        if isinstance(p, requests.MeasureThroughput) and p.settings.cache != "none"
    }
    assert rows and all(0 < count < ROWS / 50 for count in rows)


@pytest.mark.parametrize(("epochs", "mode"), [(1, "none"), (100, "traced")])
def test_with_the_jobs_length_compiling_must_pay_for_itself(epochs, mode):
    outcome = Scripted(Job(gains=GAINS)).search(search={"batch_size": 32}, epochs=epochs)
    measured = outcome.tuned.measured
    assert outcome.tuned.settings.compile == mode
    assert measured.job_speedup == pytest.approx(measured.baseline_job_s / measured.job_s, rel=1e-3)


def test_a_compile_that_does_not_fit_is_named_with_the_budget_it_needs():
    outcome = Scripted(Job(gains=GAINS), compile_s=200).search(search={"batch_size": 32})
    assert outcome.search_s <= 69 and outcome.tuned.measured.confirmed
    assert "`compile: traced` was not timed" in notes(outcome) and "A budget of" in notes(outcome)


def test_too_small_a_budget_still_times_the_baseline_and_the_guess():
    outcome = Scripted(Job(gains=GAINS, fixed_s=2), start_s=300).search(budget=10)
    assert [trial.status for trial in outcome.trials][:1] == ["ok"] and len(outcome.trials) == 2
    assert not outcome.tuned.measured.confirmed
    assert "too small" in notes(outcome)


def test_a_pin_holds_when_the_rest_falls_back():
    outcome = Scripted(speed=lambda s: 900.0 if s.num_workers else 1000.0).search(
        search={**SAME, "num_workers": 3}
    )
    assert outcome.tuned.settings.changes_from(outcome.facts.baseline) == {"num_workers": 3}
    assert outcome.tuned.measured.speedup == pytest.approx(0.9)


def test_a_list_limits_a_setting():
    outcome = Scripted(Job(sample_s=1e-3), data=RANDOM).search(
        search={**SAME, "num_workers": [1, 3]}
    )
    assert {trial.settings.num_workers for trial in outcome.trials[1:]} == {1, 3}
    assert outcome.tuned.settings.num_workers == 3


@pytest.mark.parametrize(
    ("keys", "machine", "words"),
    [
        ({"search": {"cuda_graph": True}}, {}, "search.cuda_graph.*no CUDA GPU"),
        ({"search": {"device": "cuda"}}, {}, "search.device.*no GPU"),
        ({"baseline": {"device": "cuda"}}, {}, "baseline.device"),
        ({"search": {"cache": "memory"}}, {"data": RANDOM}, "search.cache.*random"),
        ({"search": {"compile": "traced"}, "loop": "own"}, {}, "search.compile.*loop: own"),
        (
            {"search": {"num_threads": 2, "autocast": "bf16"}},
            {"fault": when(requests.CheckNumerics, Verdict("the loss drifts"), autocast="bf16")},
            "^search.autocast: bf16 cannot be used: the loss drifts",
        ),
        (
            {"search": {"batch_size": 64}, "epochs": 1, "budget": 300},
            {"loss": lambda settings, _: settings.batch_size**2},
            "search.batch_size.*loss is [34]..x higher",
        ),
    ],
)
def test_a_pin_that_cannot_hold_is_an_error_that_names_it(keys, machine, words):
    with pytest.raises(ConfigError, match=words):
        Scripted(**machine).search(**keys)


def test_a_faster_setting_that_fails_its_check_is_rejected():
    fault = when(requests.CheckNumerics, Verdict("the gradient overflows"), autocast="bf16")
    outcome = Scripted(Job(gains={("autocast", "bf16"): 3}), fault=fault).search(search=SAME)
    assert outcome.tuned.settings.autocast == "none"
    assert "rejected" in {trial.status for trial in outcome.trials}
    assert "the gradient overflows" in notes(outcome)


def test_unsafe_workers_are_explained_with_what_a_fix_would_gain():
    data = replace(RANDOM, no_workers="it keeps state. Keep it outside")
    outcome = Scripted(Job(sample_s=1e-3), data=data).search(search=SAME)
    assert not any(t.settings.num_workers or t.settings.cache != "none" for t in outcome.trials)
    assert "Keep it outside. That could make the job up to 8.4x faster" in notes(outcome)


def test_a_failing_baseline_stops_the_search_at_once():
    machine = Scripted(
        fault=when(requests.MeasureThroughput, Failure("error", "KeyError: 'x'", "Traceback..."))
    )
    with pytest.raises(WorkloadError, match=r"(?s)Traceback.*KeyError"):
        machine.search()
    assert sum(isinstance(probe, requests.MeasureThroughput) for probe in machine.asked) == 1


def test_a_baseline_out_of_memory_accumulates_up_to_the_users_batch():
    fault = when(
        requests.MeasureThroughput, Failure("out_of_memory", "no room"), batch_size=lambda n: n > 13
    )
    outcome = Scripted(fault=fault).search(baseline={"batch_size": 36})
    assert outcome.tuned.settings.values_of(("batch_size", "accumulate", "batch_scale")) == (
        9,
        4,
        1,
    )
    assert "Your batch of 36 runs out of memory" in notes(outcome)


@pytest.mark.parametrize("problem", ["", "the samples interact"])
def test_accumulation_is_traded_only_if_the_gradient_matches(problem):
    machine = Scripted(fault=when(requests.CheckUpdate, Verdict(problem)), loss=lambda *_: 1.0)
    settings = machine.search(baseline={"batch_size": 8, "accumulate": 4}).tuned.settings
    assert (settings.batch_size, settings.accumulate) == ((8, 4) if problem else (32, 1))


@pytest.mark.parametrize("usage", [Usage(gpu_reserved_bytes=2**36 - 1), Usage(memory_bytes=2**36)])
def test_a_batch_that_leaves_no_headroom_is_refused(usage):
    fault = when(requests.MeasureThroughput, Timing(1e9, usage=usage), batch_size=lambda n: n > 64)
    outcome = Scripted(setup=GPU, fault=fault).search(learning_check=False)
    assert outcome.tuned.settings.batch_size == 64 and "no headroom" in notes(outcome)


def test_a_cache_or_workers_that_would_not_fit_are_never_started():
    data = DataFacts(sample_bytes=2**24, largest_bytes=2**24)
    machine = Scripted(Job(sample_s=1e-3), data=data)
    machine.machine = replace(machine.machine, shared_bytes=2**33)
    outcome = machine.search(search=SAME)
    assert {trial.settings.cache for trial in outcome.trials} == {"none"}
    assert 0 < max(trial.settings.num_workers for trial in outcome.trials) <= 4
    assert "The cache is off: it would take 1,562 GiB" in notes(outcome)


def plateau(settings, samples):
    """Every batch size looks alike for two epochs. By the tenth, those above 128 are worse."""
    if samples <= 2 * ROWS:
        return 0.052
    return 0.02 * max(1, settings.batch_size / 128) ** 0.3


def test_over_the_whole_job_the_batch_grows_only_while_the_loss_holds():
    outcome = Scripted(Job(fixed_s=2e-4, compute_s=1e-7), loss=plateau).search(
        epochs=10, budget=600, search={"compile": "none"}
    )
    tuned = outcome.tuned
    assert tuned.settings.values_of(("batch_size", "batch_scale")) == (128, 4)
    assert tuned.settings.warmup_steps and tuned.checks.learning == "passed"
    assert tuned.same_batch.settings.values_of(("batch_size", "lr", "warmup_steps")) == (
        32,
        1e-3,
        0,
    )
    assert re.search(r"Batch 256 is [\d.]+x faster, but its loss is 2\d% higher", notes(outcome))
    assert "x higher" in notes(outcome) and "covered the whole job" in notes(outcome)


@pytest.mark.parametrize("keys", [{}, {"epochs": 10_000}])
def test_a_partial_check_goes_no_further_than_twice_the_batch(keys):
    outcome = Scripted().search(search={"compile": "none"}, **keys)
    assert outcome.tuned.settings.batch_size == 64
    assert "The learning check covered" in notes(outcome) and "at most double" in notes(outcome)


def test_a_partial_check_accepts_nothing_on_a_flat_curve():
    outcome = Scripted(loss=lambda *_: 0.052).search(search={"compile": "none"})
    assert outcome.tuned.settings.batch_size == 32 and "flat" in notes(outcome)


def test_an_inconclusive_comparison_counts_against_the_change():
    machine = Scripted(Job(fixed_s=2e-4), loss_noise=0.5, seed=1)
    outcome = machine.search(epochs=1, search={"compile": "none"})
    assert outcome.tuned.settings.batch_size == 32 and outcome.tuned.same_batch is None


@pytest.mark.parametrize(("rule", "power"), [("auto", 1), ("auto", 0.5), ("none", 0)])
def test_the_rule_that_learns_is_the_one_that_is_kept(rule, power):
    def loss(settings, samples):
        return -1.0 if math.isclose(settings.lr_scale, settings.batch_scale**power) else -0.5

    settings = (
        Scripted(Job(fixed_s=2e-4), loss=loss)
        .search(epochs=1, lr_scaling=rule, search={"compile": "none", "batch_size": [32, 128]})
        .tuned.settings
    )
    assert settings.batch_size == 128 and settings.lr == pytest.approx(1e-3 * 4**power)


def test_what_helps_only_uncompiled_is_not_carried_into_a_larger_compiled_batch():
    def speed(s):
        one_thread = s.num_threads == 1
        if s.compile == "traced":
            return s.batch_size * (8000 if one_thread else 6000)
        return s.batch_size * (1000 if one_thread == (s.batch_size == 32) else 850)

    settings = Scripted(Job(cores=2), speed=speed).search(budget=300).tuned.settings
    assert settings.values_of(("batch_size", "compile", "num_threads")) == (64, "traced", 1)


def test_another_batch_size_must_be_a_tenth_faster():
    outcome = Scripted(speed=lambda s: 1000.0 if s.batch_size == 32 else 1080.0).search(
        learning_check=False
    )
    assert outcome.tuned.settings.batch_size == 32


def test_without_the_learning_check_the_fastest_batch_wins_with_a_warning():
    outcome = Scripted(Job(compute_s=1e-8), loss=plateau).search(
        learning_check=False, search={"compile": "none"}
    )
    settings = outcome.tuned.settings
    assert settings.batch_size >= 4096 and settings.lr_scale == pytest.approx(
        settings.batch_scale**0.5
    )
    assert outcome.tuned.checks.learning == "skipped" and "learning check is off" in notes(outcome)


def test_under_ddp_recordings_are_off_and_it_says_so():
    outcome = Scripted(Job(gains=GAINS), setup=replace(GPU, world_size=2)).search()
    assert not any(t.settings.cuda_graph or t.settings.compile == "traced" for t in outcome.trials)
    assert "CUDA Graphs are off: recordings are not used under Distributed" in notes(outcome)


@pytest.mark.parametrize(
    ("loop", "names"),
    [
        ("own", ("fused_optimizer", "channels_last", "compile", "warmup_steps")),
        ("lightning", ("cache", "compile")),
        ("transformers", ("cache",)),
    ],
)
def test_a_loop_is_searched_over_only_what_it_can_apply(loop, names):
    outcome = Scripted(Job(gains=GAINS)).search(loop=loop)
    assert {trial.settings.values_of(names) for trial in outcome.trials} == {
        Settings().values_of(names)
    }
    assert not any(trial.settings.compile == "traced" for trial in outcome.trials)


def interrupted_after(count):
    def fault(probe):
        seen.append(probe)
        if len(seen) > count:
            raise KeyboardInterrupt

    seen = []
    return fault


@pytest.mark.parametrize("count", [3, 6, 12, 25, 40])
def test_an_interrupted_search_gives_only_what_was_checked(count):
    machine = Scripted(Job(gains=GAINS), fault=interrupted_after(count))
    search = Search(machine.context())
    with pytest.raises(KeyboardInterrupt):
        search.run()
    outcome, checked = search.so_far(), machine.asked[:-1]
    assert (outcome is None) == (count < 7)
    if outcome:
        assert not outcome.tuned.measured.confirmed
        compared = [
            p.settings.fused_optimizer for p in checked if isinstance(p, requests.CheckNumerics)
        ]
        assert outcome.tuned.settings.fused_optimizer == any(compared)


def test_a_saved_search_resumes_past_half_a_line_and_a_stale_lock(tmp_path):
    path = tmp_path / "saved"
    first = Scripted(Job(gains=GAINS), fault=interrupted_after(14))
    search = Search(first.context())
    with pytest.raises(KeyboardInterrupt):
        search.run(path)
    path.write_bytes(path.read_bytes() + b'{"op_code":4,"wor')
    (tmp_path / "saved.lock").touch()
    outcome = Scripted(Job(gains=GAINS)).search(path, resume=True, budget=90)
    saved = search.trials.history.trials
    assert len(saved) > 2 and outcome.trials[: len(saved)] == saved
    assert len({trial.settings for trial in outcome.trials}) == len(outcome.trials)
    assert outcome.tuned.settings.compile == "traced" and outcome.tuned.measured.confirmed


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"keys": {"clip_norm": 1}}, "config"),
        ({"setup": Setup(sources="other")}, "code"),
        ({"setup": Setup(identity={"model": "other"})}, "model or dataset"),
        ({"env": "4"}, "machine"),
    ],
)
def test_a_saved_search_of_something_else_is_refused(tmp_path, monkeypatch, change, word):
    Scripted().search(tmp_path / "saved", budget=10)
    before = (tmp_path / "saved").read_bytes()
    monkeypatch.setenv("WORLD_SIZE", change.get("env", "1"))
    with pytest.raises(ConfigError, match=f"the {word} changed"):
        Scripted(setup=change.get("setup", Setup())).search(
            tmp_path / "saved", True, **change.get("keys", {})
        )
    assert (tmp_path / "saved").read_bytes() == before


@pytest.mark.parametrize(
    ("now", "words"),
    [
        ({}, None),
        ({"job": Job()}, "The speed-up is"),
        ({"data": RANDOM}, "cache: cannot be memory: it is random"),
        ({"fault": when(requests.CheckNumerics, Verdict("it drifts"))}, "it drifts"),
    ],
)
def test_verify_says_whether_the_promise_holds(now, words):
    tuned = Scripted(Job(gains=GAINS)).search().tuned
    machine = Scripted(**{"job": Job(gains=GAINS), "noise": 0.02, **now})
    verification = verify.verify(machine.context(), tuned)
    assert verification.holds == (words is None)
    assert (words or "") in " ".join(verification.problems)


def test_the_interval_of_a_ratio_covers_the_truth():
    rng = random.Random(0)

    def rates(level):
        return [level * rng.lognormvariate(0, 0.1) for _ in range(7)]

    estimates = [stats.ratio(rates(2), rates(1)) for _ in range(1000)]
    assert 930 <= sum(e.low <= 2 <= e.high for e in estimates) <= 975
    assert stats.ratio([2.0], [1.0]).low == 0


def test_a_baseline_that_raises_only_later_still_fails_the_search():
    def fault(probe):
        plain = isinstance(probe, requests.MeasureThroughput) and probe.settings == Settings()
        return Failure("error", "row 900 is corrupt") if plain and machine.now > 10 else None

    machine = Scripted(fault=fault)
    with pytest.raises(WorkloadError, match="row 900"):
        machine.search()


def test_every_trial_but_the_baseline_holds_the_pins():
    pins = {"cache": "memory", "compile": "traced", "num_threads": 2}
    outcome = Scripted(Job(sample_s=1e-3)).search(search=pins)
    assert {trial.settings.values_of(tuple(pins)) for trial in outcome.trials[1:]} == {
        (*pins.values(),)
    }


def test_more_workers_are_tried_although_one_gains_nothing():
    def speed(settings):
        return 200.0 * max(1, settings.num_workers)

    machine = Scripted(Job(sample_s=5e-3, cores=2), speed, data=RANDOM)
    outcome = machine.search(search=SAME, budget=20)
    assert [t.settings.num_workers for t in outcome.trials[:5]].count(2) > 0
    assert outcome.tuned.settings.num_workers == 4


def test_reverting_to_a_pinned_rounding_value_needs_no_gain():
    # fp16 leads by less than a change must gain, so the first of the pinned values comes back.
    machine = Scripted(Job(gains={("autocast", "fp16"): 1.005}), setup=GPU)
    context = machine.context(search={**SAME, "autocast": ["bf16", "fp16"]})
    trials = Search(context)._begin(None, resume=False)
    start = searching.apply_pins(trials)
    best = trials.run(start.replace(autocast="fp16")).settings
    assert start.autocast == "bf16" and trials.history.works(best)
    assert trials.adds_rounding(best, start)
    assert searching.ablate_settings(trials, best, start, until=60) == start


def test_giving_up_the_workers_gives_their_cores_back_to_the_trainer():
    def speed(settings):
        return {(0, 2): 140.0, (1, 1): 120.0}.get(
            (settings.num_workers, settings.num_threads or 2), 90.0
        ) * (1.5 if settings.fused_optimizer else 1)

    machine = Scripted(Job(sample_s=1e-3, compute_s=2e-3, cores=2), speed, data=RANDOM)
    trials = Search(machine.context(search=SAME))._begin(None, False)
    start = trials.run(trials.space.baseline.replace(num_workers=1, num_threads=1)).settings
    best = searching.eager.one_at_a_time(trials, start, 60, ["num_workers"])
    assert (best.num_workers, best.num_threads or 2) == (0, 2)


@pytest.mark.parametrize(
    ("operations", "mode", "seconds"),
    [(40, "traced", 8), (40, "default", 15), (600, "default", 45), (600, "none", 1.8)],
)
def test_a_first_step_is_estimated_as_it_was_measured(operations, mode, seconds):
    machine = Scripted(step=StepFacts(operations=operations))
    costs = Search(machine.context())._begin(None, False).costs
    assert costs.first_step_s(mode) == pytest.approx(seconds, rel=0.02)
    assert costs.compile_s(Settings(compile=mode)) == costs.first_step_s(mode) * (mode != "none")


def test_a_script_with_no_optimizer_must_also_afford_the_import_of_dynamo():
    machine = Scripted(step=StepFacts(operations=600, needs_dynamo_import=True))
    costs = Search(machine.context())._begin(None, False).costs
    assert costs.first_step_s("none") == pytest.approx(3.1)


def test_numerics_pass_only_once_they_were_compared():
    checker = Search(Scripted().context())._begin(None, False).checker
    settings = Settings(autocast="bf16")
    assert checker.numerics_status(settings) == "skipped"
    assert checker.problem(settings) is None and checker.numerics_status(settings) == "passed"


def test_a_traded_accumulation_that_was_not_compared_is_marked_as_skipped():
    machine = Scripted(fault=when(requests.CheckUpdate, Verdict(compared=False)))
    pins = {"compile": "none", "accumulate": 1, "batch_size": 32}
    tuned = machine.search(baseline={"batch_size": 8, "accumulate": 4}, search=pins).tuned
    assert tuned.settings.accumulate == 1 and tuned.checks.numerics == "skipped"
