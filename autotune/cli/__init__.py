"""The command line: the only place that exits."""

import sys
import time

from autotune.imports import speed_up_large_imports, uncollected

BEGAN = time.monotonic()  # the budget counts the imports too


def main() -> None:
    speed_up_large_imports()
    with uncollected():
        from autotune.cli import script
        from autotune.cli.commands import app

    try:
        app(script.split(sys.argv[1:]), prog_name="autotune")
    except SystemExit as parsed:
        if parsed.code or not script.waiting:
            raise
    script.waiting.pop()()
