"""What a run is said to have saved, and what it is charged."""

import time
from types import SimpleNamespace

import pytest
import scripts
import torch
from torch import nn

from autotune import imports
from autotune.live.account import Account
from autotune.live.shutdown import Shutdown
from autotune.runtime import support
from autotune.settings import Settings


def hooks_with_no_steps():
    clock = SimpleNamespace(steps=0, step_s=0.0, own_s=0.0, step_share=1.0)
    return SimpleNamespace(clock=clock, loaders=SimpleNamespace(training=None))


def saved_s(step_s):
    """Return the saving of 1,000 steps that were timed at 1 ms, where plain ones take 4 ms."""
    hooks = hooks_with_no_steps()
    account = Account(hooks, time.monotonic(), starting_s=1e6)
    account.plain_step_s = 0.004
    account.follow(Settings(fused_optimizer=True), 4.0)
    hooks.clock.steps = 1000
    hooks.clock.step_s = 1000 * step_s
    return account.balance().saved_s


def test_steps_that_have_slowed_down_save_no_more_than_when_they_were_timed():
    assert saved_s(0.001) == pytest.approx(3)
    assert saved_s(0.002) == pytest.approx(3)


def test_steps_on_a_machine_that_has_sped_up_save_less():
    assert saved_s(0.0005) == pytest.approx(1.5)


@pytest.mark.parametrize(("is_quick", "spared_s"), [(True, 1.3), (False, 0.0)])
def test_garbage_collection_is_spared_only_if_the_exit_is_short(monkeypatch, is_quick, spared_s):
    monkeypatch.setattr(imports, "spared_s", lambda: 0.5)
    account = Account(hooks_with_no_steps(), time.monotonic(), starting_s=0.2)
    account.shutdown = Shutdown(is_quick, collection_s=1.0)
    assert account.balance().saved_s == pytest.approx(spared_s)


@pytest.mark.skipif(bool(support.why_no_recording()), reason="this torch gets no autocast")
def test_the_import_of_dynamo_counts_as_our_own_time(monkeypatch):
    monkeypatch.setattr(support, "why_no_dynamo", lambda: time.sleep(0.2) or "it is broken")
    model = nn.Linear(4, 4)
    with scripts.attached() as hooks:
        hooks.apply({"autocast": "bf16"})
        for _ in range(8):
            model(torch.ones(2, 4)).sum().backward()
        assert hooks.dropped == {"autocast": "it is broken"}
        assert hooks.clock.own_s >= 0.2
