"""The few lines with which a script's run ends."""

from dataclasses import dataclass
from typing import Any

from autotune.records import Bottleneck
from autotune.report.safe import printable
from autotune.report.units import duration, times
from autotune.settings import describe
from autotune.tuned import Measured

_LOADER_ARGUMENTS = ("num_workers", "prefetch_factor", "persistent_workers", "pin_memory")
_OUTSIDE = 0.5  # of the run: what lies outside the steps then deserves a look


@dataclass(frozen=True)
class Run:
    whole_s: float
    step_s: float
    own_s: float  # ours: the search, checks and recordings
    samples: float


def edits(changes: dict[str, Any], loader_line: str, optimizer_line: str) -> list[str]:
    """Those of the changes that take a few words of plain PyTorch."""
    found = []
    filling = changes.get("cache") in ("memory", "device")  # then the workers only fill our cache
    if not filling and (given := [f"{k}={changes[k]}" for k in _LOADER_ARGUMENTS if k in changes]):
        found.append(f"`{', '.join(given)}` in the DataLoader at {loader_line.partition(' (`')[0]}")
    if changes.get("fused_optimizer"):
        found.append(f"`fused=True` in the optimizer at {optimizer_line.partition(' (`')[0]}")
    if threads := changes.get("num_threads"):
        found.append(f"`torch.set_num_threads({threads})` at the top")
    if changes.get("tf32"):
        found.append("`torch.backends.cuda.matmul.allow_tf32 = True` at the top")
    return found


def advice(bottleneck: Bottleneck, on_gpu: bool, batch_size: int) -> str:
    """What would gain more, but needs an edit."""
    if bottleneck == "overhead":
        device = ", and so might the CPU in place of the GPU" if on_gpu else ""
        return (
            f"The model is small, so a batch larger than {batch_size} would be faster{device}. "
            "A config can try that, and check that it learns as well: see `autotune init`."
        )
    if bottleneck == "data":
        return "The steps still wait for data. `autotune diagnose` names the slowest lines."
    return ""


def pinned(changes: dict[str, Any]) -> str:
    return f"Ran with {describe(changes)}, as you pinned." if changes else ""


def speed(changes: dict[str, Any], measured: Measured, run: Run, as_measured: bool) -> list[str]:
    """`as_measured` is false if some of the tuned settings had to be dropped."""
    if not changes:
        return ["Nothing is changed: no setting that was tried made the steps faster."]
    lines = [f"Changed {describe(changes)}."]
    if not (as_measured and measured.baseline_samples_per_s):
        return lines
    # By the baseline's pace, unless this run's steps show that the machine is now faster.
    plain_s = min(run.samples / measured.baseline_samples_per_s, run.step_s * measured.speedup)
    whole = (run.whole_s - run.own_s - run.step_s + plain_s) / run.whole_s
    share = run.step_s / run.whole_s
    look = " `autotune diagnose` shows where the rest goes." if share < _OUTSIDE else ""
    return [
        *lines,
        f"The training steps run at {times(measured.speedup)} their speed as written. They took "
        f"{share:.0%} of this run's {duration(run.whole_s)}, which makes the whole run about "
        f"{whole:.1f}x.{look}",
    ]


def block(lines: list[str]) -> str:
    return "".join(f"autotune: {printable(line)}\n" for line in dict.fromkeys(lines) if line)
