"""The profile for a run's advice waits for the allowance, and is charged what it cost."""

import sys
from types import SimpleNamespace

import pytest
import scripts
import torch

from autotune.live import advice
from autotune.profiler import profiler

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="no profile is taken")
STEP_S = 0.01


class Profiler:
    """Traces one step at no cost, and samples a hundred."""

    traced_s = 0.0
    traced_steps = 1
    is_tracing = True

    def __init__(self, seconds, longest_s):
        self.steps = 0

    def start(self, device):
        pass

    def end_step(self):
        self.traced_s = STEP_S
        self.is_tracing = False
        self.steps += 1
        self.is_done = self.steps > 100

    def stop(self):
        return SimpleNamespace(samples=SimpleNamespace(total_s=2.0))


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr(profiler, "Profiler", Profiler)
    monkeypatch.setattr(advice.calls, "has_compiled", lambda: False)
    charged = []
    with scripts.attached() as hooks:
        hooks.clock.steps = 500
        hooks.clock.step_s = 500 * STEP_S
        made = advice.Advice(hooks, SimpleNamespace(charge=charged.append), torch.device("cpu"))
        yield made, hooks.clock, charged


def test_it_waits_until_the_slowest_sampling_is_affordable(run):
    made, _, _ = run
    made.start_if_due(0.4)
    assert not made.is_watching
    made.start_if_due(0.7)
    assert made.is_watching


@pytest.mark.parametrize("slowdown, cost_s", [(1.0, 0.06), (1.25, 0.4), (5.0, 0.5)])
def test_it_is_charged_what_the_sampled_steps_lost(run, slowdown, cost_s):
    made, clock, charged = run
    made.start_if_due(1.0)
    while made.is_watching:
        clock.steps += 1
        clock.step_s += slowdown * STEP_S
        made.end_step()
    assert charged == [pytest.approx(cost_s)]
