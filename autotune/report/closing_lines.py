"""The few lines with which a script's run ends."""

from typing import Any

from autotune.records import Balance, Bottleneck
from autotune.report.safe import printable
from autotune.settings import ROUNDING, describe
from autotune.tuned import Measured
from autotune.units import duration, times

_LOADER_ARGUMENTS = ("num_workers", "prefetch_factor", "persistent_workers", "pin_memory")
_NOTABLE_SHARE = 0.01  # of the run
_LOW_STEP_SHARE = 0.5  # below this, the time outside the steps deserves a look


def edits(changes: dict[str, Any], loader_line: str, optimizer_line: str) -> list[str]:
    """Return those of the changes that take a few words of plain PyTorch.

    The two lines are where the user's own code builds the loader and the optimizer, if it does.
    """
    found = []
    is_resident = changes.get("cache") in ("memory", "device")  # then workers only fill our cache
    given = [f"{name}={changes[name]}" for name in _LOADER_ARGUMENTS if name in changes]
    if given and loader_line and not is_resident:
        found.append(f"`{', '.join(given)}` in the DataLoader at {loader_line}")
    if changes.get("fused_optimizer") and optimizer_line:
        found.append(f"`fused=True` in the optimizer at {optimizer_line}")
    if threads := changes.get("num_threads"):
        found.append(f"`torch.set_num_threads({threads})` at the top")
    if changes.get("tf32"):
        found.append("`torch.backends.cuda.matmul.allow_tf32 = True` at the top")
    return found


def advice(bottleneck: Bottleneck, on_gpu: bool, batch_size: int | None) -> str:
    """Say what would gain more but needs an edit, or return "" if nothing is known."""
    if bottleneck == "overhead":
        device = ", and so might the CPU in place of the GPU" if on_gpu else ""
        batch = f"a batch larger than {batch_size}" if batch_size else "a larger batch"
        return (
            f"The model is small, so {batch} would be faster{device}. "
            "A config can try that, and check that it learns as well: see `autotune init`."
        )
    if bottleneck == "data":
        return "The steps still wait for data. `autotune diagnose` names the slowest lines."
    return ""


def never_trained(script: str, has_failed: bool) -> str:
    """Say that the script ended before its first training step."""
    if has_failed:
        return f"{script} failed before its first step."
    return (
        f"{script} never trained: it called neither `backward` nor an optimizer's `step`. "
        "Check its arguments, and that it trains in this process."
    )


def failed(script: str, changes: dict[str, Any]) -> str:
    """Say that the script failed, and which changes were in force."""
    if not changes:
        return f"{script} failed, with nothing changed by autotune."
    return f"{script} failed, with these in force: {describe(changes)}."


def in_force(changes: dict[str, Any]) -> list[str]:
    """Name the changes, and those of them that can give a seeded run another course."""
    if not changes:
        return ["In force: nothing."]
    lines = [f"In force: {describe(changes)}."]
    if names := [f"`{name}`" for name in changes if name in ROUNDING]:
        lines.append(
            f"Rounding differs under {', '.join(names)}, so a seeded run can take another course. "
            "`--exact` keeps the bits of plain python."
        )
    return lines


def whole_run(balance: Balance, steps: str) -> str:
    """Give the gain with our own cost in it. `steps` is a sentence on where the gain is from."""
    speedup = round(balance.speedup, 2)
    loss = ", a loss" if speedup < 1 else ""
    cost = f"{balance.cost_s:.1f} s of its {duration(balance.run_s)} went to autotune"
    sentences = [f"Whole run: about {speedup:.2f}x the speed of plain python{loss}. {cost}.", steps]
    if balance.uncollected_s > _NOTABLE_SHARE * balance.run_s:
        sentences.append(f"Less garbage collection saved about {balance.uncollected_s:.1f} s.")
    return " ".join(filter(None, sentences))


def steps(measured: Measured, share: float, is_earlier: bool) -> str:
    """Say how much faster the training steps are, and how that is known."""
    how = "as timed in an earlier run" if is_earlier else "as timed in this run"
    doubt = "" if measured.confirmed else ", and not yet confirmed"
    look = " `autotune diagnose` shows where the rest goes." if share < _LOW_STEP_SHARE else ""
    return (
        f"The training steps, {share:.0%} of the loop, run at {times(measured.speedup)} their "
        f"speed as written, {how}{doubt}.{look}"
    )


def no_gain_known(balance: Balance, cause: str) -> str:
    """Say why the whole run's gain is not known, and what autotune cost."""
    cost = f"{balance.cost_s:.1f} s of this run's {duration(balance.run_s)} went to autotune"
    return f"The whole run's gain is not known, since {cause}. {cost}."


def untried(names: list[str]) -> str:
    """Name what a later run will go on to try, or return "" if nothing is left."""
    if not names:
        return ""
    return (
        f"Not yet tried: {', '.join(names)}. A later run goes on once it has trained long enough "
        "to pay for that, and `autotune search` does so at once."
    )


def block(lines: list[str]) -> str:
    """Join the distinct, non-empty lines for printing, each after `autotune: `."""
    return "".join(f"autotune: {printable(line)}\n" for line in dict.fromkeys(lines) if line)
