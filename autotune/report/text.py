"""What the terminal and the page both say, as plain functions of an Outcome."""

import math
from typing import NamedTuple

from autotune.diagnosis.case import MOST_GAIN
from autotune.records import Diagnosis, Memory, Split
from autotune.report.safe import printable as printable
from autotune.settings import spell
from autotune.tuner.outcome import Outcome
from autotune.units import duration, number, size, times

_SLOW_PART = {
    "data": "reading and preparing samples",
    "transfer": "copying batches to the device",
    "overhead": "the fixed cost of each step",
    "compute": "the model's arithmetic",
    "evaluation": "running the model without training it",
    "rollout": "acting in environments",
    "rest": "work outside the training step",
}
_LEAST_SETUP_SHOWN_S = 0.1
_LEAST_GAIN_SHOWN = 1.05
_WHOLE_LOOP = 0.95  # the steps' share from which their figures stand for the loop's
WORTH_MEANS = "Worth: roughly, the tuned speed over the speed with that one setting put back."
PARTS_OVERLAP = "Each part is timed alone. With workers they overlap, so they need not add up."


class Change(NamedTuple):
    """A row of the table of changed settings."""

    name: str
    before: str
    after: str
    worth: float | None  # the tuned speed over the speed with this one put back


def changes(outcome: Outcome) -> list[Change]:
    """Return the settings that differ from the baseline, those worth most first."""
    baseline = outcome.facts.baseline
    rows = [
        Change(name, spell(getattr(baseline, name)), spell(value), outcome.worth.get(name))
        for name, value in outcome.tuned.settings.changes_from(baseline).items()
    ]
    return sorted(rows, key=lambda row: -(row.worth or 0))


def headline(outcome: Outcome) -> str:
    """Give the speed-up and its interval in one line, or say that there is none."""
    measured = outcome.tuned.measured
    if not changes(outcome):
        tried = any(trial.settings != outcome.facts.baseline for trial in outcome.trials)
        return "Nothing clearly beat the baseline" if tried else "Only the baseline was timed"
    low, high = measured.speedup_interval
    interval = f" ({times(low)} to {times(high)})" if low < high else ""
    unconfirmed = "" if measured.confirmed else ", unconfirmed"
    return f"{times(measured.speedup)} the baseline's speed{interval}{unconfirmed}"


def summary(outcome: Outcome) -> list[str]:
    """Return the sentences under the headline: the speeds, and how far to trust them."""
    measured = outcome.tuned.measured
    same_batch = outcome.tuned.same_batch
    before = number(measured.baseline_samples_per_s)
    after = number(measured.samples_per_s)
    if not changes(outcome):
        short = "" if measured.confirmed else " The search ended before it could confirm that."
        return [f"Keep your settings: they run at {before} samples/s.{short}"]
    # A script finds the compiler's cache filled, which the search may not have.
    has_setup = measured.setup_s >= _LEAST_SETUP_SHOWN_S
    setup = f", after up to {duration(measured.setup_s)} of set-up" if has_setup else ""
    lines = [f"From {before} to {after} samples/s{setup}."]
    if outcome.step_share < _WHOLE_LOOP:
        whole = 1 + outcome.step_share * (measured.speedup - 1)
        lines.append(
            f"These figures are of the training steps, {outcome.step_share:.0%} of the loop, so "
            f"they make the loop about {times(whole)} as fast. `autotune diagnose` shows the rest."
        )
    if not measured.confirmed:
        lines.append(
            "It was not timed again beside the baseline, so the figure may flatter it. "
            "Run `autotune verify`, or search with a larger budget."
        )
    elif measured.speedup_interval[0] <= 1:
        lines.append("Nothing clearly beat the baseline's steady speed.")
    if measured.extrapolated:
        lines.append("The speed is extrapolated: it was timed on part of the dataset.")
    if same_batch:
        lines.append(
            f"At your own batch size (same_batch=True): {times(same_batch.measured.speedup)}, "
            f"{number(same_batch.measured.samples_per_s)} samples/s."
        )
    return lines + job_time(outcome)


def timed_part(outcome: Outcome) -> str:
    """Name what the search has timed."""
    return "the training steps" if outcome.step_share < _WHOLE_LOOP else "the job"


def job_time(outcome: Outcome) -> list[str]:
    """Give the whole job's time before and after, and when the search pays for itself."""
    before = outcome.tuned.measured.baseline_job_s
    after = outcome.tuned.measured.job_s
    if before is None or after is None:
        return []
    if after >= before:
        payback = "does not pay for itself on a job this short"
    elif (runs := math.ceil(outcome.search_s / (before - after))) > 1:
        payback = f"pays for itself after {runs:,} runs"
    else:
        payback = "pays for itself in the first run"
    return [
        f"The job's training goes from {duration(before)} to {duration(after)}, set-up included. "
        "That leaves out start-up, validation, logging and checkpoints.",
        f"The search took {duration(outcome.search_s)}, and {payback}.",
    ]


def checks(outcome: Outcome) -> dict[str, str]:
    """Return how each check ended, in words, by the check's name."""
    return {name: state.replace("_", " ") for name, state in outcome.tuned.checks}


def bottleneck(diagnosis: Diagnosis) -> str:
    """Name the bottleneck, with what fixing it could gain if that is worth saying."""
    gain = diagnosis.most_gain
    is_informative = _LEAST_GAIN_SHOWN <= gain < 0.99 * MOST_GAIN  # the cap is no estimate
    bound = f" Fixing it could gain about {times(gain)}." if is_informative else ""
    return f"{diagnosis.bottleneck} ({_SLOW_PART[diagnosis.bottleneck]}).{bound}"


def memory(found: Memory) -> str:
    """Give the peaks, each with its growth if that is steady."""
    places = (
        ("the host", found.host_peak_bytes, found.host_growth_bytes),
        ("the GPU", found.device_peak_bytes, found.device_growth_bytes),
    )
    words = [
        f"{size(peak)} on {place}" + (f", growing by {size(growth)} a step" if growth else "")
        for place, peak, growth in places
        if peak is not None
    ]
    return f"Peak memory: {'; '.join(words)}."


def parts(split: Split) -> dict[str, float]:
    """Return the seconds for one batch in each part of the job, by the part's label."""
    return {
        "loader": split.loader_s,
        "copy": split.copy_s,
        "step": split.step_s,
        "whole job": split.total_s,
    }


def paste_lines(outcome: Outcome, tuned_path: str) -> str:
    """Return the code to paste into a training script."""
    from autotune.report import snippet  # imports Jinja, which a script's run does not need

    return snippet.paste_lines(outcome, tuned_path)
