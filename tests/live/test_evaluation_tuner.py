"""The settings for evaluation are chosen by its calls' times, here on a scripted clock."""

import random

import pytest
import scripts
import torch
from torch import nn

from autotune.hooks import module
from autotune.hooks.evaluation import EvalSettings
from autotune.live.evaluation import EvaluationTuner

pytestmark = pytest.mark.usefixtures("recording_torch")


class Job:
    """Its epochs train for `training_s`, and then evaluate a large batch and a small one in turn.

    `factors` has what each setting multiplies a call's time by.
    """

    def __init__(self, hooks, monkeypatch, factors, training_s=1.0, call_s=0.05, layer=nn.Conv2d):
        self.hooks = hooks
        self.factors = factors
        self.training_s = training_s
        self.call_s = call_s
        self.between_s = 0.0
        self.factor = 1.0  # of the latest call
        self.now_s = 0.0
        self.plain_s = 0.0
        self.tried = set()
        self.noise = random.Random(0)
        self.net = layer(1, 1, 1)
        self.net.forward = self.forward
        monkeypatch.setattr(module, "perf_counter", lambda: self.now_s)
        monkeypatch.setattr(module.Models, "_with_kernels", lambda *given: self.forward(*given[5]))
        self.tuner = EvaluationTuner(hooks, list(factors))

    def forward(self, x):
        evaluation = self.hooks.evaluation
        way = evaluation.trial.choose() if evaluation.trial else evaluation.way
        took_s = self.call_s * len(x) * self.noise.uniform(0.95, 1.05)
        self.plain_s += took_s
        self.factor = 1.0
        for name in filter(way._asdict().get, EvalSettings._fields):
            self.factor *= self.factors[name]
            self.tried.add(name)
        self.now_s += took_s * self.factor

    def run(self, epochs, may_spend_s=5.0):
        for _ in range(epochs):
            with torch.no_grad():
                for size in (3, 1) * 5:
                    self.net(torch.ones(size))
                    self.now_s += self.between_s * self.factor
                    self.plain_s += self.between_s
            self.hooks.evaluation.end_phase()
            self.now_s += self.training_s
            self.plain_s += self.training_s
            for _ in range(2):
                self.tuner.tick(may_spend_s, self.now_s)
                self.hooks.apply(self.tuner.changes)
        return self.tuner


@pytest.fixture
def make(monkeypatch):
    with scripts.attached() as hooks:
        yield lambda factors, **options: Job(hooks, monkeypatch, factors, **options)


def test_a_faster_setting_is_kept_and_a_slower_one_is_not(make, two_threads):
    job = make({"eval_channels_last": 0.5, "eval_threads": 1.6})
    tuner = job.run(12)
    assert tuner.changes == {"eval_channels_last": True} and job.tried == set(job.factors)
    assert tuner.speedup == pytest.approx(2, rel=0.1)
    assert tuner.is_done and not tuner.untried and not job.hooks.evaluation.is_watched
    assert tuner.saved_s == pytest.approx(job.plain_s - job.now_s, rel=0.15)


def test_a_loss_is_counted_as_one(make):
    job = make({"eval_channels_last": 2.0})
    assert job.run(5).saved_s == pytest.approx(job.plain_s - job.now_s, rel=0.15)
    assert job.tuner.saved_s < 0


@pytest.mark.parametrize("training_s, is_kept", [(1.0, True), (8.0, False)])
def test_a_setting_must_make_the_whole_run_faster(make, training_s, is_kept):
    job = make({"eval_channels_last": 0.8}, training_s=training_s)
    assert bool(job.run(12).changes) == is_kept and job.tried and job.tuner.is_done


def test_nothing_is_tried_where_evaluation_is_a_small_share(make):
    job = make({"eval_channels_last": 0.1, "eval_compile": 0.1}, training_s=50)
    assert not job.run(2, may_spend_s=100).is_done
    assert job.run(6, may_spend_s=100).is_done and not job.tried and not job.tuner.untried


def test_compiling_waits_until_it_is_affordable(make):
    job = make({"eval_channels_last": 0.5, "eval_compile": 0.5})
    tuner = job.run(8)
    assert tuner.untried == ["eval_compile"] and "eval_compile" not in job.tried
    assert not tuner.is_done and tuner.cheapest_s > 5
    assert job.run(5, tuner.cheapest_s).changes == dict.fromkeys(job.factors, True)


def test_a_tiny_policy_gets_one_thread_and_no_compiler(make, two_threads):
    factors = {"eval_channels_last": 0.5, "eval_compile": 0.5, "eval_threads": 0.6}
    job = make(factors, training_s=0.0, call_s=0.0001, layer=nn.Linear)
    job.hooks.evaluation.end_phase = lambda: None  # one long rollout
    assert job.run(250, may_spend_s=100).changes == {"eval_threads": 1}
    assert job.tried == {"eval_threads"} and job.tuner.is_done


def test_what_is_saved_between_the_calls_is_counted_once(make, two_threads):
    job = make({"eval_threads": 0.8}, training_s=0.0, call_s=0.0001, layer=nn.Linear)
    job.hooks.evaluation.end_phase = lambda: None
    job.between_s = 0.001  # an environment's step, which saves as much as a whole call takes
    tuner = job.run(400, may_spend_s=100)
    assert tuner.changes == {"eval_threads": 1}
    assert tuner.saved_s == pytest.approx(job.plain_s - job.now_s, rel=0.15)


def test_the_threads_are_not_switched_for_a_short_call_in_each_step(make, two_threads):
    job = make({"eval_threads": 0.5}, training_s=0.001, call_s=0.0001)
    assert job.run(150).is_done and not job.tried


def test_a_setting_that_fails_its_check_is_given_up(make):
    job = make({"eval_channels_last": 0.5})
    job.run(2)
    job.hooks.evaluation.drop("eval_channels_last", "it differs")
    assert not job.run(3).changes and job.tuner.is_done
