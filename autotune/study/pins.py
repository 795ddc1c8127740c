"""Applies the config's pins to the baseline, or names the one that cannot hold."""

from itertools import islice

from autotune.records import Trial
from autotune.settings import Settings, spell
from autotune.study.checks import Checks
from autotune.study.trials import Trials, key

_MOST_COMBINATIONS = 8


def _try(trials: Trials, checks: Checks, settings: Settings) -> Trial:
    if key(settings) in trials.known:
        return checks.checked(trials.known[key(settings)].trial)
    may_be_slow = settings.compile != "none" or settings.autocast != "none"
    trial = checks.checked(trials.first(settings, 0, trials.bench.patience_s * may_be_slow))
    trials.record(trial)
    return trial


def find_home(trials: Trials, checks: Checks) -> Settings:
    """What the search falls back to: the baseline, with the pins."""
    space, bench, trial = trials.space, trials.bench, None
    for settings in islice(space.homes(), _MOST_COMBINATIONS):
        if (trial := _try(trials, checks, settings)).status == "ok":
            return settings
    if trial is None:
        names = ", ".join(f"search.{name}" for name in space.limits)
        raise bench.config_error(f"{names}: cannot run together. Remove one of them.")
    changes = trial.settings.changes_from(space.baseline)
    pins = {name: value for name, value in changes.items() if name in space.limits}
    for name, value in pins.items() if len(pins) > 1 else ():
        alone = space.fit(space.baseline, **{name: value})
        if alone and (single := _try(trials, checks, alone)).status != "ok":
            trial, pins = single, {name: value}
            break
    named = " and ".join(f"search.{name}: {spell(value)}" for name, value in pins.items())
    raise bench.config_error(
        f"{named} cannot be used: {trial.reason.rstrip('.')}. Remove the pin, or the cause."
    )
