"""`diagnose` and `verify`: the search's stages, without the search."""

from autotune.errors import ConfigError
from autotune.records import Diagnosis, Facts, Machine, Timing
from autotune.settings import Settings
from autotune.study import diagnosis, inspection, knobs
from autotune.study.bench import Bench
from autotune.study.checks import Checks
from autotune.study.confirm import Confirmation
from autotune.study.journal import Journal
from autotune.study.outcome import Verification
from autotune.study.space import Space
from autotune.study.trials import Trials, key
from autotune.trial import probes
from autotune.tuned import Tuned, machine_changes

_SHORTFALL = 0.85  # of the promised speed-up


def _experiments(facts: Facts) -> dict[str, Settings]:
    """The changes that would prove a suspected cause."""
    baseline, cores, found = facts.baseline, knobs.cores(facts), {}
    if (baseline.num_threads or facts.setup.threads) > cores:
        found["threads"] = baseline.replace(num_threads=cores)
    if baseline.device == "cpu" and baseline.autocast not in ("none", *facts.setup.cpu_precisions):
        found["autocast"] = baseline.replace(autocast="none")
    if baseline.device != "cpu" and diagnosis.is_overhead(facts, facts.split):
        plain = {"cuda_graph": False, "pin_memory": False, "autocast": "none", "num_threads": 1}
        found["cpu"] = baseline.replace(device="cpu", **plain)
    if (
        facts.data.worker_cores
        and not facts.data.no_workers
        and facts.split.loader_s > facts.split.step_s / 3
    ):
        count = max(2, knobs.workers_needed(facts))
        threads = max(1, cores - count) if baseline.device == "cpu" else baseline.num_threads
        found["workers"] = baseline.replace(
            num_workers=count, persistent_workers=True, num_threads=threads
        )
        if facts.data.worker_cores == 1 < cores and facts.machine.sets_affinity:
            found["one core"] = found.pop("workers")
            found["reset_affinity"] = found["one core"].replace(reset_affinity=True)
    return found


def diagnose(bench: Bench, machine: Machine) -> Diagnosis:
    bench.window_s = 0.8
    facts, _ = inspection.inspect(bench, machine, *inspection.describe(bench))
    bench.stage("Testing the likely causes")
    tried = {}
    for name, settings in _experiments(facts).items():
        timeout_s = (
            inspection.worker_timeout_s(bench, facts.setup, facts.data) + 20 * facts.split.total_s
        )
        alone = name in ("one core", "reset_affinity")
        timing = bench.runner.run(
            probes.Time(settings, bench.window_s, loader_alone=alone), timeout_s
        )
        if isinstance(timing, Timing):
            tried[name] = timing.samples_per_s / facts.timing.samples_per_s
    if (freed := tried.pop("reset_affinity", None)) and "one core" in tried:
        tried["reset_affinity"] = freed / tried["one core"]
    return diagnosis.diagnose(facts, facts.baseline, facts.split, tried)


def verify(bench: Bench, machine: Machine, tuned: Tuned) -> Verification:
    settings, promised = tuned.settings, tuned.measured
    setup, baseline = inspection.describe(bench)
    changes = settings.changes_from(baseline)
    pins = {knob.name: (changes[knob.name],) for knob in knobs.KNOBS if knob.name in changes}
    bench.config = bench.config.model_copy(update={"search": pins})
    facts, first = inspection.inspect(bench, machine, setup, baseline)
    notes = [f"The machine differs: {change}." for change in machine_changes(tuned)]
    other = [name for name, now in setup.identity.items() if tuned.workload.get(name, now) != now]
    problems = []
    if other:
        text = f"The job differs from the one that was tuned, in its {' and '.join(other)}."
        problems += [f"{text} Its batch size was not checked for this one."] * (
            settings.batch_scale != 1
        )
        notes += [text] * (settings.batch_scale == 1)
    try:
        space = Space(bench, facts)
    except ConfigError as error:
        cause = str(error).partition("search.")[2].removesuffix(" Remove the pin, or the cause.")
        return Verification([*problems, cause], promised, None, notes)
    trials = Trials(bench, space, Journal.begin(None, bench.config, facts))
    for trial in first:
        trials.record(trial)
    if key(settings) not in trials.known:
        bench.stage("Timing and checking the tuned settings")
        trials.record(Checks(trials).checked(trials.first(settings, 0, bench.patience_s)))
    measured = None
    if trials.works(settings):
        bench.stage("Timing them beside the baseline")
        bench.budget_s = bench.elapsed_s + 12 * (
            trials.cost_s(settings) + trials.cost_s(facts.baseline)
        )
        confirmation = Confirmation(trials, [settings], bench.budget_s)
    if not trials.works(settings):
        problems.append(f"The tuned settings fail: {trials.known[key(settings)].trial.reason}.")
    else:
        measured = confirmation.measured(settings)
        bound = min(measured.speedup_interval[1], measured.speedup / _SHORTFALL)
        if bound < _SHORTFALL * promised.speedup:
            problems.append(
                f"The speed-up is {measured.speedup:.2f}x, not {promised.speedup:.2f}x."
            )
    return Verification(problems, promised, measured, notes)
