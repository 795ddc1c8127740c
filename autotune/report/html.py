"""One self-contained page about a search."""

import re
from html import escape

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from autotune import units
from autotune.records import Usage
from autotune.report import plots, text
from autotune.settings import describe
from autotune.tuner.outcome import Outcome


def page(outcome: Outcome, tuned_path: str) -> str:
    """Return the report as HTML, which has no scripts and needs no network."""
    environment = Environment(
        loader=PackageLoader("autotune.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # Speed counts every process, and power only one process's GPU.
    processes = outcome.facts.setup.world_size
    before = outcome.facts.timing.usage
    after = outcome.usage or Usage()
    use_before = _resource_use(before, outcome.facts.timing.samples_per_s / processes)
    use_after = _resource_use(after, outcome.tuned.measured.samples_per_s / processes)
    return environment.get_template("page.jinja").render(
        outcome=outcome,
        tuned_path=tuned_path,
        text=text,
        plots=plots,
        describe=describe,
        coded=_coded,
        cores=plots.cores(before, after),
        use={
            name: (was, use_after[name])
            for name, was in use_before.items()
            if was or use_after[name]
        },
    )


def notebook(outcome: Outcome, tuned_path: str) -> str:
    """Return the report in a frame, which keeps its styles and the notebook's apart."""
    return (
        f'<iframe title="autotune report" sandbox srcdoc="{escape(page(outcome, tuned_path))}" '
        'style="width: 100%; height: 720px; border: 0"></iframe>'
    )


def _coded(sentence: str) -> Markup:
    """Escape a sentence, and mark what stands between backticks as code."""
    safe = escape(text.printable(sentence))
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", safe))


def _printable(value: object) -> object:
    return text.printable(value) if type(value) is str else value


def _resource_use(usage: Usage, samples_per_s: float) -> dict[str, str]:
    """Return the table of resources used, with "" for a figure that was not measured."""

    def show(value: float | None, unit: str, scale: float = 1) -> str:
        return "" if value is None else f"{units.number(value / scale)} {unit}"

    def memory(count: int | None) -> str:
        return "" if count is None else units.size(count)

    cores = usage.core_percent
    watts = usage.gpu_watts
    joules = watts / samples_per_s if watts is not None and samples_per_s else None
    return {
        "Cores busy": show(sum(cores) if cores else None, f"of {len(cores)}", 100),
        "Peak memory": memory(usage.memory_bytes or None),
        "GPU busy": show(usage.gpu_percent, "%"),
        "GPU memory": memory(usage.gpu_memory_bytes),
        "GPU power": show(watts, "W"),
        "GPU energy per sample": show(joules, "mJ", 1e-3),
    }
