"""Compiles the device for the installed torch, once, into the user's cache folder."""

import hashlib
import importlib.metadata
import importlib.util
import subprocess
import sys
from pathlib import Path

import filelock
import platformdirs

SOURCES = Path(__file__).parent / "device"


def build_library() -> Path:
    """Return the shared library, which takes about a minute to build if it is not cached."""
    version = importlib.metadata.version("torch")
    torch = Path(importlib.util.find_spec("torch").origin).parent
    if (torch / "lib/libtorch_cuda.so").exists():
        sys.exit(
            f"The simulated GPU cannot start: torch {version} has CUDA kernels of its own. "
            "Use an environment with a CPU-only build of torch 2.13."
        )
    digest = hashlib.sha256(f"{torch} {version}".encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    folder = platformdirs.user_cache_path("autotune-simulated-gpu", ensure_exists=True)
    library = folder / f"{digest.hexdigest()[:16]}.so"
    with filelock.FileLock(library.with_suffix(".lock")):
        if not library.exists():
            _compile(torch, library)
    return library


def _compile(torch: Path, library: Path) -> None:
    """As one unit, since most of the time goes to reading torch's headers."""
    unit = "".join(f'#include "{source}"\n' for source in sorted(SOURCES.glob("*.cpp")))
    unfinished = library.with_suffix(".part")
    compiling = ["-std=c++20", "-O1", "-fPIC", "-isystem", torch / "include", "-x", "c++", "-"]
    linking = ["-shared", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"]
    command = ["g++", *compiling, *linking, "-o", unfinished]
    subprocess.run(command, input=unit, text=True, check=True)
    unfinished.replace(library)
