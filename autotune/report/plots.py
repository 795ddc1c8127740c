"""The page's charts, as SVG that takes its colours from the page's theme."""

import io
import re
from collections.abc import Callable
from itertools import cycle

from markupsafe import Markup
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from autotune import units
from autotune.records import Usage
from autotune.report import text
from autotune.settings import Settings, spell
from autotune.tuner.outcome import Outcome

# Stand-ins, swapped for CSS variables so that one drawing serves light and dark.
_COLOURS = {
    name: f"#01020{index}"
    for index, name in enumerate(("soft", "line", "before", "after", "third", "fourth"))
}
_SOFT, _LINE, _BEFORE, _AFTER, *_OTHERS = _COLOURS.values()
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 9.5,
    "legend.frameon": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _SOFT),
    **dict.fromkeys(("axes.edgecolor", "grid.color"), _LINE),
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "axes.spines.left"), False),
    **dict.fromkeys(("xtick.major.size", "ytick.major.size"), 0),
}


def _chart(draw: Callable[[Axes], None], label: str) -> Markup:
    """Return what `draw` draws as an inline SVG element, with `label` for screen readers.

    Nothing that a user wrote is drawn, which is why the result needs no escaping.
    """
    out = io.StringIO()
    # The caller's own style neither reaches the chart nor is changed by it.
    with style.context(["default", _STYLE]):
        figure = Figure(figsize=(4.4, 2.8), layout="constrained")
        axes = figure.subplots()
        draw(axes)
        if axes.get_legend_handles_labels()[0]:
            columns = 2 if axes.containers else 1
            figure.legend(loc="outside upper left", ncols=columns, borderaxespad=0)
        figure.savefig(out, format="svg", transparent=True)
    svg = out.getvalue().partition("<svg")[2]
    svg = re.sub(r'<metadata>.*</metadata>|(?<=<g) id="\w+"', "", svg, flags=re.DOTALL)
    for name, colour in _COLOURS.items():
        svg = svg.replace(colour, f"var(--{name})")
    return Markup(f'<svg role="img" aria-label="{label}"{svg}')


def time_split(outcome: Outcome) -> Markup:
    """Chart the time per sample in each part of the job, before and after."""
    splits = [outcome.before.split, *([outcome.after.split] if outcome.after else [])]

    def draw(axes: Axes) -> None:
        for index, (split, name) in enumerate(zip(splits, ("before", "after"))):
            seconds = [s / split.batch_size for s in text.parts(split).values()]
            places = [row + 0.4 * index - 0.2 * (len(splits) - 1) for row in range(len(seconds))]
            bars = axes.barh(places, seconds, 0.36, color=_COLOURS[name], label=name)
            axes.bar_label(bars, [units.duration(s) for s in seconds], padding=3)
        axes.set_yticks(range(len(seconds)), list(text.parts(split)))
        axes.set(xticks=[], xlabel="time per sample", xmargin=0.2)
        axes.invert_yaxis()

    return _chart(draw, "Time per sample in each part of the job")


def best_speeds(outcome: Outcome, setting: str) -> dict[int, float]:
    """Return the best speed at each value of a setting, among trials that did not fail."""
    best: dict[int, float] = {}
    for trial in outcome.trials:
        if trial.status in ("ok", "pruned") and trial.samples_per_s:
            value = getattr(trial.settings, setting)
            best[value] = max(best.get(value, 0), trial.samples_per_s)
    return dict(sorted(best.items()))


def throughput(outcome: Outcome, setting: str, label: str) -> Markup | None:
    """Chart the best speed at each value of a setting, if more than one was timed."""
    best = best_speeds(outcome, setting)
    chosen = getattr(outcome.tuned.settings, setting)

    def draw(axes: Axes) -> None:
        colours = [_AFTER if value == chosen else _BEFORE for value in best]
        axes.bar([str(value) for value in best], list(best.values()), 0.6, color=colours)
        axes.set(xlabel=label, ylabel="samples/s")
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
        axes.tick_params("x", labelrotation=90 if len(best) > 8 else 0)
        axes.grid(axis="y")

    return _chart(draw, f"Throughput against {label}") if len(best) > 1 else None


def learning(outcome: Outcome) -> Markup | None:
    """Chart the held-out loss in each run of the learning check, if there were any."""
    baseline = outcome.facts.baseline
    tuned = outcome.tuned.settings

    def draw(axes: Axes) -> None:
        colours: dict[Settings, str] = {}
        spare = cycle(_OTHERS)
        for curve in curves:
            settings = curve.settings
            label = ""
            if settings not in colours:
                label = f"batch {settings.samples_per_update}, lr {spell(settings.lr)}"
                if settings == tuned != baseline:
                    colours[settings] = _AFTER
                    label = f"tuned: {label}"
                elif (
                    _batch_and_lr(settings) == _batch_and_lr(baseline)
                    and _BEFORE not in colours.values()
                ):
                    colours[settings] = _BEFORE
                    label = f"baseline: {label}"
                else:
                    colours[settings] = next(spare)
            axes.plot(*zip(*curve.points), ".-", color=colours[settings], label=label, lw=1.4, ms=3)
        axes.set(xlabel="samples seen", ylabel="held-out loss")
        # A run that diverged would flatten the others.
        if axes.dataLim.y0 > 0 and axes.dataLim.y1 > 100 * axes.dataLim.y0:
            axes.set_yscale("log")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(axis="y")

    curves = [curve for curve in outcome.curves if curve.points]
    return _chart(draw, "Held-out loss against samples seen") if curves else None


def _batch_and_lr(settings: Settings) -> tuple[int, float]:
    return settings.samples_per_update, settings.lr


def cores(before: Usage, after: Usage) -> Markup | None:
    """Chart how busy each core was before and after, if that was measured."""

    def draw(axes: Axes) -> None:
        for name, usage, shift in (("before", before, -0.2), ("after", after, 0.2)):
            if busy := usage.core_percent:
                places = [core + shift for core in range(len(busy))]
                axes.bar(places, busy, 0.36, color=_COLOURS[name], label=name)
        axes.set(xlabel="core", ylabel="busy, %", ylim=(0, 100))
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
        axes.grid(axis="y")

    return _chart(draw, "Use of each core") if before.core_percent or after.core_percent else None
