"""The first stages: find out what the job is, time it as written, and split its time."""

from dataclasses import replace
from datetime import datetime

from autotune.records import (
    DataFacts,
    Facts,
    Failure,
    Machine,
    Setup,
    Split,
    Timing,
    Trial,
    WorkerFacts,
)
from autotune.settings import Settings
from autotune.study.bench import Bench
from autotune.trial import probes


def now() -> datetime:
    return datetime.now().astimezone()


def failed(settings: Settings, failure: Failure) -> Trial:
    return Trial(settings, failure.kind, now(), failure.reason)


def find_setup(bench: Bench) -> Setup:
    bench.stage("Building the dataset and the model")
    return bench.require(probes.Describe(Settings()))


def describe(bench: Bench) -> tuple[Setup, Settings]:
    """The job, and its baseline: what the config says, else what the user's objects say."""
    setup, given = find_setup(bench), bench.config.baseline
    stated = {name: getattr(given, name) for name in given.model_fields_set}
    default = (setup.accelerator or "cpu").partition(":")[0]
    baseline = Settings(**{"device": default, **setup.implied, **stated})
    if baseline.device.partition(":")[0] not in ("cpu", default):
        raise bench.config_error(
            f"baseline.device: this machine has no {baseline.device} device. "
            "Remove it, or search on the machine that will train."
        )
    if setup.assumed:
        bench.note(f"Assumed, as the config does not say: {', '.join(setup.assumed)}.", True)
    return setup, baseline


def _time_baseline(bench: Bench, setup: Setup, baseline: Settings) -> list[Trial]:
    """The last trial is the baseline: the user's, or the nearest that fits in memory."""
    trials, settings = [], baseline
    while True:
        timing = bench.runner.run(probes.Time(settings, bench.window_s), bench.patience_s)
        if isinstance(timing, Timing):
            break
        size = settings.batch_size
        rigid = setup.own_batches or setup.own_update
        if timing.kind != "out_of_memory" or size == 1 or rigid:
            raise bench.fatal(timing)
        trials.append(failed(settings, timing))
        parts = next(parts for parts in range(2, size + 1) if size % parts == 0)
        settings = settings.replace(
            batch_size=size // parts, accumulate=settings.accumulate * parts
        )
    if trials:
        bench.note(
            f"Your batch of {baseline.batch_size} runs out of memory. The baseline is batches of "
            f"{settings.batch_size}, accumulated {settings.accumulate} times to the same samples "
            "per update. BatchNorm, and a loss that compares samples, see the smaller batch.",
            True,
        )
    return [*trials, Trial(settings, "ok", now(), timing=timing)]


def worker_timeout_s(bench: Bench, setup: Setup, data: DataFacts) -> float:
    return 4 + 8 * data.sample_s + (0 if setup.forks else 20 + 3 * bench.runner.start_s)


def _inspect_workers(bench: Bench, facts: Facts, trials: list[Trial]) -> DataFacts:
    data, setup, split = facts.data, facts.setup, facts.split
    asked = any(bench.config.search.get("num_workers", ()))
    if data.no_workers or setup.cannot_spawn:
        return replace(data, no_workers=data.no_workers or setup.cannot_spawn)
    if not asked and not workers_could_pay(data, split):
        return data
    settings, seconds = facts.baseline.replace(num_workers=2), 1.5 * setup.stream
    probe = probes.InspectWorkers(settings, seconds, data.may_draw)
    found = bench.runner.run(probe, worker_timeout_s(bench, setup, data) + 3 * seconds)
    if isinstance(found, Failure):
        trials.append(failed(settings, found))
        problem = f"they fail on this dataset: {found.reason.rstrip('.')}"
        if not setup.forks and "pickle" in found.reason.lower():
            problem += ". Define its classes and functions at the top level of a file"
        found = WorkerFacts(problem)
    return replace(
        data, no_workers=found.problem, most_workers=found.most, worker_cores=found.cores
    )


def workers_could_pay(data: DataFacts, split: Split) -> bool:
    """Not where a cache would replace them at no cost, nor where the loader takes no time."""
    return (bool(data.no_cache) or not data.in_tensors) and split.loader_s > 0.02 * split.step_s


def inspect(
    bench: Bench, machine: Machine, setup: Setup, baseline: Settings
) -> tuple[Facts, list[Trial]]:
    for warning in bench.runner.other_work(setup.gpu_uuid):
        bench.note(warning, True)
    bench.stage("Timing the job as it is written")
    data = bench.require(probes.InspectData(baseline, bench.window_s))
    trials = _time_baseline(bench, setup, baseline)
    baseline, timing = trials[-1].settings, trials[-1].timing
    assert timing
    step = bench.require(probes.InspectStep(baseline))
    if not step.accepts_one:  # then the job as written may fail on its own last batch
        bench.require(probes.Rehearse(baseline))
    bench.stage("Timing the loader and the step apart")
    split = bench.require(probes.SplitTime(baseline, bench.window_s * 0.7, timing.samples_per_s))
    if 4 * split.total_s < 0.05 * bench.budget_s:
        # A new process is slow for its first seconds, while its memory is paged in.
        again = bench.require(probes.Time(baseline, bench.window_s))
        split = replace(split, total_s=split.total_s * timing.samples_per_s / again.samples_per_s)
        timing = replace(timing, samples_per_s=again.samples_per_s)
        trials[-1] = replace(trials[-1], timing=timing)
    facts = Facts(machine, setup, data, step, baseline, timing, split, bench.config.loop)
    return replace(facts, data=_inspect_workers(bench, facts, trials)), trials
