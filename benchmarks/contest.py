"""What the benchmarks share: contenders in processes of their own, and the search command.

The calling process must run no torch operation: contenders are forked from it, which saves each
the seconds that importing torch takes.
"""

import json
import multiprocessing
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch._dynamo  # noqa: F401  (the first optimizer would import it in every contender)
from yardstick import Job, Run

CONFIGS = Path(__file__).resolve().parent.parent / "configs"


class Failed(Exception):
    """A contender or a search gave no result."""


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _signal_workers(number: int) -> None:
    for worker in multiprocessing.active_children():
        os.kill(worker.pid, number)


def _serve(pipe: Connection, parents_end: Connection, build: Callable[[], Any]) -> None:
    parents_end.close()
    os.setpgid(0, 0)
    os.dup2(2, 1)  # stdout is for the table
    warnings.filterwarnings("ignore", "This DataLoader will create")
    try:
        built = build()
        reply = None if isinstance(built, Run) else built
        while True:
            # Stopped workers neither prefetch a head start nor take a core from the next contender.
            _signal_workers(signal.SIGSTOP)
            pipe.send(reply)
            seconds = pipe.recv()
            _signal_workers(signal.SIGCONT)
            reply = built.measure(seconds)
    except EOFError:
        os.killpg(0, signal.SIGKILL)
    except Exception as error:
        traceback.print_exc()
        pipe.send(Failed(f"{type(error).__name__}: {error}"[:200]))


class Contender:
    """A process that calls `build`. Given a Run, it idles until it is asked for a measurement."""

    def __init__(self, build: Callable[[], Any], timeout_s: float = 600) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._pipe, build))
        self._process.start()
        theirs.close()
        self._timeout_s, self._built = timeout_s, []

    def _receive(self) -> Any:
        try:
            if self._pipe.poll(self._timeout_s):
                reply = self._pipe.recv()
            else:
                reply = Failed(f"no answer in {self._timeout_s:.0f} s")
        except (EOFError, OSError):
            reply = Failed("its process died")
        if isinstance(reply, Failed):
            self.close()
            raise reply
        return reply

    def built(self) -> Any:
        """Wait for `build`, and return its result unless that is a Run."""
        if not self._built:
            self._built.append(self._receive())
        return self._built[0]

    def measure(self, seconds: float) -> float:
        self.built()
        with suppress(OSError):  # a dead process is reported when its answer is read
            self._pipe.send(seconds)
        return self._receive()

    def close(self) -> None:
        if not self._pipe.closed:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.join()
            self._pipe.close()

    def __enter__(self) -> "Contender":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def isolated(function: Callable[[], Any], timeout_s: float = 600) -> Any:
    """The function's result, from a fresh process."""
    with Contender(function, timeout_s) as process:
        return process.built()


def interleave(
    contenders: Mapping[str, Contender], rounds: int, seconds: float
) -> dict[str, list[float]]:
    """Each one's samples per second in every round. One that fails is named and left out."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(-1, rounds):
        for name in list(rates)[:: 1 if turn % 2 else -1]:  # back and forth, to cancel drift
            try:
                if turn < 0:  # nobody is timed while another warms up
                    contenders[name].built()
                else:
                    rates[name].append(contenders[name].measure(seconds))
            except Failed as error:
                say(f"  {name} failed: {error}")
                del rates[name]
    return rates


def ratios(rates: Sequence[float], others: Sequence[float]) -> list[float]:
    return [rate / other for rate, other in zip(rates, others)]


def spread(values: Sequence[float], unit: str = "x") -> str:
    return f"{median(values):.2f}{unit} ({min(values):.2f} to {max(values):.2f})"


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + "\n"


def _tree_bytes(process: psutil.Process) -> int:
    """Pages shared with workers count once."""
    total = 0
    with suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                total += member.memory_full_info().pss
    return total


def search(
    job: Job, tuned: Path, budget: str, watch_memory: bool = False, **keys: Any
) -> dict[str, Any]:
    """Run `autotune search` on a copy of the config with these keys changed.

    Returns its JSON, plus `began` (Unix time), `wall_s` and, if watched, `peak_bytes`.
    """
    tuned.parent.mkdir(parents=True, exist_ok=True)
    config, answer, log = (tuned.with_suffix(end) for end in (".config.yaml", ".out", ".log"))
    config.write_text(json.dumps({**job.config, **keys}, indent=2))  # JSON is YAML too
    command = [sys.executable, "-m", "autotune", "search", str(config), "-o", str(tuned)]
    began, peak = time.time(), 0
    with answer.open("w") as out, log.open("w") as err:
        process = psutil.Popen([*command, "--json", "--budget", budget], stdout=out, stderr=err)
        while watch_memory and process.poll() is None:
            peak = max(peak, _tree_bytes(process))
            time.sleep(0.25)
        if status := process.wait():
            raise Failed(f"the search ended with status {int(status)}: see {log}")
    extra = {"began": began, "wall_s": time.time() - began, "peak_bytes": peak}
    return json.loads(answer.read_text()) | extra
