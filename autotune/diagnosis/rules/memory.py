"""Rules for memory that grows as the loop goes on."""

from collections.abc import Iterator

from autotune import units
from autotune.diagnosis.case import NOTABLE, Case, Match
from autotune.profiles import Holder, Profile
from autotune.runtime import source

_MUCH_BYTES = 32 * 2**20  # of growth while the loop was watched
_MUCH_FOR_A_SAMPLE = 1024  # a quarter of a page


def _name(holder: Holder) -> str:
    return f"`{holder.name}`" + (f", at {source.place(*holder.line)}," if holder.line else "")


def _growth(profile: Profile) -> tuple[str, float]:
    """Return where memory grows most, and by how many bytes a step."""
    memory = profile.memory
    if memory is None:
        return "the host", 0.0
    if memory.device_growth_bytes * profile.steps > _MUCH_BYTES:
        return "the GPU", memory.device_growth_bytes
    return "the host", memory.host_growth_bytes


def kept_graphs(profile: Profile) -> Iterator[Match]:
    """Find a running total, or a list, of tensors that still have their autograd graphs."""
    where, step_bytes = _growth(profile)
    is_much = step_bytes * profile.steps > _MUCH_BYTES
    growth = f" Memory on {where} grows by {units.size(step_bytes)} a step." if is_much else ""
    for holder in profile.holders:
        if holder.keeps_graph:
            yield Match(
                "kept_graph",
                f"{_name(holder)} keeps the autograd graph of every step in memory.{growth} "
                "Add `.item()` or `.detach()` to the tensor that it is given.",
                is_urgent=is_much,
            )


def growing_variables(profile: Profile) -> Iterator[Match]:
    """Find a variable that collects tensors or arrays, and the time that `cat` spends on it."""
    for holder in profile.holders:
        if holder.keeps_graph or not holder.grown_bytes:
            continue
        size = units.size(holder.grown_bytes)
        joining = profile.samples.where(
            lambda sample, line=holder.line: (  # type: ignore[misc]
                sample.innermost_line == line
                and profile.trace.is_calling(sample, "torch.cat", "torch.concat", "torch.vstack")
            )
        )
        if joining.share >= NOTABLE:
            yield Match(
                "growing_cat",
                f"`{holder.name}` has grown by {size}, and every step copies all of it. Append to "
                "a list, and join that once at the end.",
                joining,
                "`torch.cat`",
                joining.share,
            )
        elif holder.grown_bytes > _MUCH_BYTES:
            where = "the GPU" if holder.is_on_device else "the host"
            yield Match(
                "growing_variable",
                f"{_name(holder)} holds more and more memory on {where}: {size} more in "
                f"{profile.steps:,} steps. Unless you need it all, keep only a summary or the "
                "latest items.",
                is_urgent=True,
            )


def unexplained_growth(profile: Profile) -> Iterator[Match]:
    """Report growth that none of the user's variables accounts for."""
    where, step_bytes = _growth(profile)
    if step_bytes * profile.steps > 2 * _MUCH_BYTES and not profile.holders:
        yield Match(
            "growing_memory",
            f"Memory on {where} grew by {units.size(step_bytes)} a step while the loop was "
            "watched, and none of your variables holds that. A library's buffer or cache may be "
            "filling: see whether it levels off.",
            is_fault=False,
        )


def growing_workers(case: Case) -> Iterator[Match]:
    """Find workers that copy the dataset's Python objects as they read them."""
    growth_bytes = case.facts.data.worker_growth_bytes
    if case.settings.active_workers and growth_bytes > _MUCH_FOR_A_SAMPLE:
        yield Match(
            "growing_workers",
            f"Each worker's memory grows by {units.size(growth_bytes)} a sample, since it "
            "copies every page of Python objects that it reads. Keep the records in NumPy or "
            "Arrow arrays.",
        )
