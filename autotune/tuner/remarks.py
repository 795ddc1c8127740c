"""The notes with which a search ends: what disturbed it, what it lacked, and who lost."""

from autotune.records import Trial
from autotune.settings import Settings
from autotune.tuner.history import key
from autotune.tuner.stages.confirm import Confirmation
from autotune.tuner.trials import Trials

_CONFIRMING_ROUNDS = 32  # in a suggested budget, of which the confirmation gets an eighth or so
_MUCH_UNTRIED = 0.1  # of the budget
_MANY_REPEATS = 3  # fewer are a passing burst
_VISIBLY_FASTER = 1.05


def on_time(trials: Trials, result: Confirmation, tuned: Settings, kept: Settings) -> None:
    """Note what other load or a short budget did to the search, and suggest a budget.

    Args:
        tuned: The best of the trials, at the user's batch size.
        kept: The settings that the confirmation kept at that size.
    """
    context = trials.context
    budget = trials.context.budget
    costs = trials.costs
    untried_s = costs.measure_s(*(each for each in trials.untried if each not in trials.history))
    if result.disturbed_rounds and not result.confirmed:
        context.note(
            "Other work slowed the machine down during the search, so the result could not be "
            "confirmed. Search again, or run `autotune verify`, when it is quiet."
        )
    elif result.disturbed_rounds or trials.timer.repeats >= _MANY_REPEATS:
        context.note(
            "Other work slowed the machine down during the search. The timings that it disturbed "
            "were repeated, or left out of the confirmation."
        )
    if not (result.confirmed or result.disturbed_rounds):
        round_s = costs.measure_s(trials.space.baseline, tuned)
        context.wanted_s.append(budget.elapsed_s + _CONFIRMING_ROUNDS * round_s)
        context.note("The budget was too small to confirm the result.")
    elif result.confirmed and result.leads_in_doubt(tuned, kept):
        context.wanted_s.append(budget.total_s)
        context.note("The timings varied too much to confirm a gain. A quieter machine would help.")
    if untried_s > _MUCH_UNTRIED * budget.total_s:
        context.wanted_s.append(2 * untried_s)
        context.note("Some settings were not tried, for lack of time.")
    if context.wanted_s:
        context.note(budget.advice(context.wanted_s))


def _why_it_lost(trials: Trials, fastest: Trial, best: Settings) -> str:
    settings = fastest.settings
    history = trials.history
    if not history.works(settings):
        return fastest.reason.rstrip(".")
    if settings.batch_scale != best.batch_scale:
        return "another batch size must be 10 % faster, and then pass the learning check"
    if not trials.space.holds_pins(settings):
        return "it does not hold the pins"
    if history.rate(settings) > history.rate(best) and trials.score(settings) < trials.score(best):
        return "the job is too short to repay its set-up"
    return "it was not clearly faster in turns with the others, and a single timing is noisy"


def on_the_fastest(trials: Trials, best: Settings, rate: float) -> None:
    """Note why the fastest trial was not chosen, since whoever reads the trials will ask."""
    fastest = max(trials.history.trials, key=lambda trial: trial.samples_per_s or 0)
    speed = fastest.samples_per_s or 0
    own = trials.history[best].trial.samples_per_s or 0
    if key(fastest.settings) != key(best) and speed > _VISIBLY_FASTER * max(rate, own):
        label = trials.space.label(fastest.settings, best)
        trials.context.note(
            f"The fastest trial ({label}) was not chosen: {_why_it_lost(trials, fastest, best)}."
        )
