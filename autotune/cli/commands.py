"""The commands. Each reads its files before any heavy import, so that errors come at once."""

import dataclasses
import enum
import json
import logging
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from importlib import metadata, resources
from pathlib import Path
from typing import Annotated

import typer

from autotune import config, documents, tuned
from autotune.cli import BEGAN, script
from autotune.errors import ConfigError, WorkloadError
from autotune.machine import cache_folder
from autotune.report.safe import printable
from autotune.units import size

app = typer.Typer(
    help="Find the fastest safe settings for a PyTorch training loop, by measuring them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
Config = Annotated[Path, typer.Argument(metavar="CONFIG", help="The job's YAML file.")]
Job = Annotated[
    Path,
    typer.Argument(
        metavar="CONFIG | SCRIPT.py [ARGS]...",
        help="The job's YAML file, or a training script, or `-m MODULE`.",
    ),
]
Pins = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Pin a script's setting.")
]
Exact = Annotated[
    bool, typer.Option("--exact", help="Change nothing that changes a script's rounding.")
]
Tuned = Annotated[Path, typer.Argument(metavar="TUNED", help="A file that `search` wrote.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="Where to write the tuned file.")]
Budget = Annotated[str | None, typer.Option(help="Wall clock for all stages: 90s, 5m, 1h.")]
Report = Annotated[Path | None, typer.Option(metavar="FILE.html", help="Also write a report.")]
Verbose = Annotated[
    bool, typer.Option("--verbose", "-v", help="Say why each candidate won or lost.")
]


class Trainer(str, enum.Enum):
    """The choices of `export --to`."""

    lightning = "lightning"
    transformers = "transformers"


class CacheAction(str, enum.Enum):
    """The choices of `autotune cache`."""

    list = "list"
    clear = "clear"


def _say(message: object) -> None:
    print(printable(str(message)), file=sys.stderr)


@contextmanager
def _exiting(own_process: bool = True) -> Iterator[None]:
    """Turn our errors and Ctrl-C into a message and an exit status.

    Args:
        own_process: Whether to take over signals and warnings too. A user's script keeps its own.
    """
    if own_process:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        warnings.showwarning = lambda message, *_, **__: _say(message)
    try:
        yield
    except (ConfigError, WorkloadError) as error:
        _say(error)
        raise typer.Exit(2 if isinstance(error, ConfigError) else 1) from None
    except KeyboardInterrupt as interruption:
        _say(str(interruption) or "Interrupted.")
        raise typer.Exit(130) from None


def _print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def _version(asked: bool) -> None:
    if asked:
        print("autotune", metadata.version("train-autotune"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def _check_outputs(source: Path, *outputs: Path | None) -> None:
    """Refuse outputs that cannot be written, or would overwrite the source or each other."""
    taken = {source.resolve()}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise ConfigError(
                f"{path}: would overwrite another file of this command. Choose another."
            )
        taken.add(path.resolve())
        documents.check_writable(path)


@app.command()
def run(
    path: Annotated[
        Path, typer.Argument(metavar="SCRIPT.py [ARGS]...", help="Or `-m MODULE`, as for python.")
    ],
    tuned_file: Annotated[
        Path | None, typer.Option("--tuned", metavar="FILE", help="In place of SCRIPT.tuned.yaml.")
    ] = None,
    budget: Annotated[
        str | None, typer.Option(help="Training time for trials: 90s, 5m. 0 only applies the file.")
    ] = None,
    pins: Pins = None,
    exact: Exact = False,
    report: Report = None,
    verbose: Verbose = False,
) -> None:
    """Run an unedited training script, and make it faster while it trains."""
    if verbose:
        logging.getLogger("autotune").setLevel(logging.INFO)
    with _exiting(own_process=False):
        script.prepare("run", tuned_file, budget, pins, report, exact=exact)


@app.command()
def search(
    path: Job,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="In place of tuned.yaml, or SCRIPT.tuned.yaml."),
    ] = None,
    budget: Budget = None,
    report: Report = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the saved search.")] = False,
    as_json: Json = False,
    verbose: Verbose = False,
    pins: Pins = None,
    exact: Exact = False,
) -> None:
    """Find the fastest safe settings, and write them to a tuned file."""
    if verbose:
        logging.getLogger("autotune").setLevel(logging.INFO)
    with _exiting(own_process=not script.given):
        if script.given:
            options = script.prepare(
                "search", output, budget, pins, report, as_json=as_json, exact=exact
            )
            _check_outputs(path, options.tuned, report)
            return
        if pins:
            raise ConfigError("--set is for a script. In a config, put pins under `search`.")
        if exact:
            raise ConfigError("--exact is for a script. In a config, put pins under `search`.")
        job = config.load(path, budget=budget)
        output = output or Path("tuned.yaml")
        _check_outputs(path, output, report)
        from autotune import api
        from autotune.report import terminal

        try:
            result = api.search(job, output=output, resume=resume, began=BEGAN)
        except api.Interrupted as interruption:
            if as_json and interruption.result:
                _print_json(interruption.result.as_dict())
            raise
        if not api.is_first_rank():
            return
        if as_json:
            _print_json(result.as_dict())
        else:
            terminal.show(result.outcome, str(output))
        if report:
            result.report(report)
        _say(f"\nWrote {output}" + (f" and {report}." if report else "."))


@app.command()
def diagnose(path: Job, as_json: Json = False) -> None:
    """Say where the time goes, and what to do about it. No search."""
    with _exiting(own_process=not script.given):
        if script.given:
            script.prepare("diagnose", as_json=as_json)
            return
        job = config.load(path)
        from autotune import api
        from autotune.report import terminal

        diagnosis = api.diagnose(job)
        if api.is_first_rank() and as_json:
            _print_json(dataclasses.asdict(diagnosis))
        elif api.is_first_rank():
            terminal.show_diagnosis(diagnosis)


@app.command()
def verify(path: Config, tuned_file: Tuned, as_json: Json = False) -> None:
    """Time and check a tuned file again. Exits 1 if it no longer holds on this machine."""
    with _exiting():
        job = config.load(path)
        tuned.read(tuned_file)
        from autotune import api
        from autotune.report import terminal

        verification = api.verify(job, tuned_file)
        if api.is_first_rank() and as_json:
            _print_json(verification.as_dict())
        elif api.is_first_rank():
            terminal.show_verification(verification, str(tuned_file))
    raise typer.Exit(0 if verification.holds else 1)


@app.command()
def export(
    tuned_file: Tuned,
    to: Annotated[Trainer, typer.Option(case_sensitive=False, help="The trainer to write for.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Instead of stdout.")
    ] = None,
    same_batch: Annotated[bool, typer.Option("--same-batch", help="Keep your batch size.")] = False,
) -> None:
    """Print a tuned file as YAML for LightningCLI or HfArgumentParser."""
    from autotune.integrations import arguments

    with _exiting():
        _check_outputs(tuned_file, output)
        text, notes = arguments.export(tuned_file, to.value, same_batch=same_batch)
        if output:
            documents.write(output, text)
        else:
            print(text, end="")
        for note in notes:
            _say(note)


@app.command()
def init(
    path: Annotated[Path, typer.Argument(metavar="SCRIPT.py", help="Read, and never run.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A new file.")] = Path(
        "config.yaml"
    ),
) -> None:
    """Write a commented config for a training script."""
    from autotune.cli.init import write

    with _exiting():
        if write(path, output):
            advice = f"Check it, then run: autotune search {output}"
        else:
            advice = (
                "The script has no functions that build its model and its dataset, so fill those "
                f"in. Or tune it as it is, with no config: autotune run {path}"
            )
        print(printable(f"Wrote {output}. {advice}"))


@app.command()
def cache(
    action: Annotated[CacheAction, typer.Argument(metavar="[list | clear]")] = CacheAction.list,
    clear: Annotated[bool, typer.Option("--clear", help="The same as `clear`.")] = False,
) -> None:
    """List what `cache: disk` keeps, or clear it."""
    with _exiting():
        files = cache_folder.files()
        clear = clear or action is CacheAction.clear
        for path, stat in reversed(files):
            if clear:
                path.unlink(missing_ok=True)
            else:
                used = datetime.fromtimestamp(stat.st_mtime)
                print(f"{size(stat.st_size):>10}  {used:%Y-%m-%d %H:%M}  {printable(path.stem)}")
        total = size(sum(stat.st_size for _, stat in files))
        place = printable(str(cache_folder.folder()))
        limit = size(cache_folder.limit_bytes())
        print(f"Removed {total} from {place}." if clear else f"{total} of {limit}, in {place}.")


@app.command()
def demo(
    output: Output = Path("demo-tuned.yaml"),
    budget: Budget = None,
    report: Report = None,
    verbose: Verbose = False,
) -> None:
    """Tune a bundled example, in about a minute."""
    search(
        Path(str(resources.files("autotune.demo") / "config.yaml")),
        output,
        budget,
        report,
        verbose=verbose,
    )
