"""Applies the rules to one profile, and words the headline, the table and the findings from it."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import get_args

from autotune.diagnosis import libraries, places
from autotune.diagnosis.case import MOST_GAIN, NOTABLE, Case, Match
from autotune.diagnosis.estimates import is_overhead
from autotune.diagnosis.rules import CASE_RULES, PROFILE_RULES
from autotune.profiles import STEP, Phase, Profile, Samples
from autotune.records import Bottleneck, Diagnosis, Facts, Finding, Split
from autotune.runtime import source
from autotune.settings import Settings

_RARE_PHASES = ("transfer", "rollout")  # which the table leaves out where there are none
_WORTH_WORDING = 1.05
_BUSY_GPU = 0.6  # of a step, for which a GPU works if its arithmetic is the limit
_UNKNOWN_SAVING = 0.25  # of a finding's share: what it is ranked by where no saving is known
_NOTHING_WRONG = "Nothing is wrong: no known cause takes a notable part of the time."


def _phases_of(bottleneck: Bottleneck) -> tuple[Phase, ...]:
    if bottleneck == "overhead" or bottleneck == "compute":
        return STEP
    return (bottleneck,)


def _bottleneck(profile: Profile, facts: Facts, split: Split) -> Bottleneck:
    """Return the largest part of the timeline, with the step's phases taken together."""
    is_small = is_overhead(facts, split)
    if profile.device_share is not None:
        is_small = profile.device_share < _BUSY_GPU * profile.samples.in_phase(*STEP).share
    step: Bottleneck = "overhead" if is_small else "compute"
    kinds: list[Bottleneck] = ["data", "transfer", step, "evaluation", "rollout", "rest"]
    return max(kinds, key=lambda kind: profile.samples.in_phase(*_phases_of(kind)).share)


def _worth(match: Match) -> tuple[bool, float]:
    share = match.samples.share if match.samples else 0.0
    return match.is_urgent, _UNKNOWN_SAVING * share if match.saved is None else match.saved


def _ranked(matches: Iterable[Match], total_s: float) -> list[Match]:
    """Leave out the general matches whose time an earlier one explains, and rank the others."""
    explained = Samples((), total_s)
    kept = []
    for match in matches:
        samples = match.samples or Samples((), total_s)
        if match.is_general and (samples - explained).seconds < samples.seconds / 2:
            continue
        explained |= samples
        kept.append(match)
    return sorted(kept, key=_worth, reverse=True)


def _gain(match: Match) -> float | None:
    return None if match.saved is None else 1 / max(1 - match.saved, 1 / MOST_GAIN)


def _finding(match: Match) -> Finding:
    """Word a match: the share of the time and its line, the cause, the edit and the gain."""
    samples = match.samples
    gain = _gain(match)
    sentences = [match.text]
    if samples is not None and match.activity:
        place = places.describe(samples, match.line)
        opening = f"{samples.share:.0%} of the time goes to {match.activity}"
        sentences.insert(0, f"{opening}, {match.relation}{place}." if place else f"{opening}.")
        sentences.append(libraries.argument_for(match.cause, samples))
    elif match.line:
        sentences.insert(0, f"At {source.place(*match.line)}:")
    if gain and gain >= _WORTH_WORDING:
        most = f"{MOST_GAIN:.0f}x or more" if gain >= MOST_GAIN else f"about {gain:.1f}x"
        sentences.append(f"That could gain {most}.")
    if match.is_automatic:
        sentences.append("`autotune run` tries this by itself.")
    text = " ".join(filter(None, sentences))
    return Finding(match.cause, text, samples.share if samples else None, gain, match.is_automatic)


def split_of(profile: Profile, batch_size: int, overhead_s: Callable[[float], float]) -> Split:
    """Return a script's times for one step. `overhead_s` estimates that part of its work."""

    def seconds(*phases: Phase) -> float:
        return profile.samples.in_phase(*phases).share * profile.step_s

    step_s = seconds(*STEP)
    return Split(
        loader_s=seconds("data"),
        copy_s=seconds("transfer"),
        step_s=step_s,
        total_s=profile.step_s,
        batch_size=batch_size,
        fixed_s=overhead_s(step_s),
        is_fixed_estimated=True,
    )


def diagnose(
    facts: Facts,
    settings: Settings,
    split: Split,
    tried: dict[str, float] | None = None,
    profile: Profile | None = None,
) -> Diagnosis:
    """Return the bottleneck of a job under some settings, and the findings.

    Args:
        tried: The speed of some other settings over these, from `experiments`.
        profile: Of the job's loop. Without one, the timeline is made from `split`.
    """
    timeline = profile or Profile.of(split)
    samples = timeline.samples
    bottleneck = _bottleneck(timeline, facts, split)
    case = Case(timeline, facts, settings, split, bottleneck, tried or {})
    found = [match for rule in PROFILE_RULES for match in rule(timeline)]
    found += [match for rule in CASE_RULES for match in rule(case)]
    matches = _ranked(found, samples.total_s)
    details = list(map(_finding, matches))
    modules = places.slowest_modules(samples)
    is_sound = profile is not None and not any(match.is_fault for match in matches)
    if is_sound:
        details.insert(0, Finding("nothing_wrong", _NOTHING_WRONG))
    is_librarys_loop = any(sample.is_in_library for sample in samples.in_phase("backward"))
    if modules and (is_sound or is_librarys_loop or bottleneck == "compute"):
        shares = "; ".join(f"`{name}` {share:.0%}" for name, share in modules.items())
        details.append(Finding("modules", f"The slowest modules, by their own calls: {shares}."))
    phases = _phases_of(bottleneck)
    gains = [
        _gain(match) or 1.0
        for match in matches
        if match.samples and match.samples.in_phase(*phases).share >= match.samples.share / 2
    ]
    diagnosis = Diagnosis(
        bottleneck, [each.text for each in details], max(gains, default=1.0), split, details=details
    )
    if profile is None:
        return diagnosis
    shares_of = {phase: samples.in_phase(phase).share for phase in get_args(Phase)}
    return replace(
        diagnosis,
        split=replace(split, total_s=profile.step_s),
        timeline={k: share for k, share in shares_of.items() if share or k not in _RARE_PHASES},
        modules=modules,
        memory=profile.memory,
    )


def largest_edit(profile: Profile) -> Finding | None:
    """Return the largest finding that only an edit can act on, if one is worth a line."""
    found = (match for rule in PROFILE_RULES for match in rule(profile))
    for match in _ranked(found, profile.samples.total_s):
        is_large = match.is_urgent or (match.saved or 0) >= 2 * NOTABLE
        if is_large and not match.is_automatic:
            return _finding(match)
    return None
