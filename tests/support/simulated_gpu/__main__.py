"""Runs a command on the simulated GPU: `python tests/support/simulated_gpu pytest -m cuda`."""

import os
import sys
from pathlib import Path

from build import build_library


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit("Name a command to run on the simulated GPU, such as `pytest -m cuda`.")
    startup = Path(__file__).resolve().parent / "startup"
    os.environ["SIMULATED_GPU_LIBRARY"] = str(build_library())
    _prepend("PYTHONPATH", startup)
    _prepend("PATH", Path(sys.executable).parent)  # the library fits only this Python's torch
    os.execvp(sys.argv[1], sys.argv[1:])


def _prepend(variable: str, folder: Path) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


main()
