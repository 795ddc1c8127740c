"""The command line: the only place that exits."""

import time

BEGAN = time.monotonic()  # the budget counts the imports too


def main() -> None:
    from autotune.cli.commands import app

    app(prog_name="autotune")
