"""Compiling is dear: only the best settings are compiled, and only if the step holds them back."""

from autotune.settings import Settings
from autotune.study import diagnosis
from autotune.study.bench import budget_of
from autotune.study.climb import Climb
from autotune.study.trials import key

_COLD_COMPILER_S = 30


def _is_worth_trying(climb: Climb, mode: str) -> bool:
    facts, best = climb.space.facts, climb.best
    if "compile" in climb.space.limits:
        return True
    batch_s = best.batch_size * facts.setup.world_size / climb.trials.rate(best)
    if best.cache == "none" and batch_s > 2 * facts.split.step_s:
        return False  # it waits for data
    if mode == "max-autotune":
        return best.on_cuda and best.compile != "none"
    # torch.compile's guards and autograd cost a small model more than its kernels save.
    small = diagnosis.is_overhead(facts, facts.split) and not best.on_cuda
    return mode == "traced" or not small


def _lost_on_setup(climb: Climb, settings: Settings) -> bool:
    """A machine's first compilation is slow, but the script will find its results on disk."""
    trials, bench = climb.trials, climb.bench
    if not trials.works(settings) or not climb.space.job_samples:
        return False
    saved_s = climb.space.job_samples * (1 / trials.rate(climb.best) - 1 / trials.rate(settings))
    slow_start = trials.setup_s(settings) - trials.setup_s(climb.best) > 8
    return saved_s > 3 and slow_start and bench.left_s(0.85) > bench.runner.start_s + 6


def share_before_compiling(climb: Climb, share: float) -> float:
    """Where the other settings' turn must end, for a compilation to finish by `share`."""
    bench, modes = climb.bench, [m for m in climb.space.values("compile") if m != "none"]
    if not modes or not _is_worth_trying(climb, modes[0]):
        return climb.share
    needed_s = 1.4 * climb.trials.compile_s(climb.best.replace(compile=modes[0]))
    end = (bench.elapsed_s + bench.left_s(share) - bench.runner.start_s - needed_s) / bench.budget_s
    return min(climb.share, end) if end > 0.25 else climb.share


def try_compiling(climb: Climb, share: float) -> None:
    """The first mode may run until `share` of the budget, and the others only in spare time."""
    trials, bench, tried = climb.trials, climb.bench, False

    def untimed(mode: str, cause: str, more_s: float) -> None:
        budget = budget_of(bench.budget_s + 1.5 * more_s)
        bench.note(f"`compile: {mode}` was not timed: {cause}. A budget of {budget} should do.")

    for mode in climb.space.values("compile"):
        settings = climb.with_offered(compile=mode)
        if (
            mode in ("none", climb.best.compile)
            or not settings
            or not _is_worth_trying(climb, mode)
        ):
            continue
        # A compilation that overruns costs a new trial process too.
        left_s = bench.left_s(climb.share if tried else share) - bench.runner.start_s
        needed_s = trials.cost_s(settings) * (1.5 if tried else 0.6)
        if key(settings) not in trials.known and left_s < needed_s:
            untimed(mode, "there was no time left", 2 * needed_s + _COLD_COMPILER_S * (not tried))
            return
        bench.stage(f"Compiling the step ({mode})")
        won = climb.challenge(settings, timeout_s=max(left_s, 1.0))
        if not won and _lost_on_setup(climb, settings):
            trials.time_setup_afresh(settings)
            climb.forget(settings)
            climb.challenge(settings)
        trial, tried = trials.known[key(settings)].trial, True
        if trial.status == "timeout":
            untimed(mode, f"it had not finished after {left_s:.0f} s", 2 * left_s)
        if trial.status == "timeout" or "C++ compiler" in trial.reason:
            return
