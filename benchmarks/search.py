"""How good the search itself is, on scripted machines whose optimum is known.

    python benchmarks/search.py [--runs 200] [--noise 0.04] [--budget 60]

Each run draws a job whose data cannot be cached, with the batch size pinned and no compiling, so
that every setting can be listed. Random search and untouched TPE get the same space, the same
readings and the whole budget, and keep their best reading. For false wins, every setting has the
same true speed.
"""

import argparse
import itertools
import random
import statistics
from typing import Any

import optuna
from scripted import Scripted, random_job

from autotune import Settings
from autotune.records import DataFacts
from autotune.study import inspection
from autotune.study.space import Space
from autotune.trial import probes

PINS = {"batch_size": 32, "compile": "none"}


def machine(run: int, noise: float, **more: Any) -> Scripted:
    job = random_job(random.Random(run))
    data = DataFacts(sample_s=job.sample_s, no_cache="it is random")
    return Scripted(job, noise=noise, seed=run, data=data, **more)


def space_of(scripted: Scripted, budget: float) -> Space:
    bench = scripted.bench(search=PINS, budget=budget)
    return Space(bench, inspection.inspect(bench, scripted.machine, *inspection.describe(bench))[0])


def optimum(scripted: Scripted, space: Space) -> float:
    choices = {name: values for name, values in space.choices.items() if len(values) > 1}
    every = (dict(zip(choices, values)) for values in itertools.product(*choices.values()))
    return max(scripted.true_speed(space.baseline.model_copy(update=changes)) for changes in every)


def with_sampler(
    scripted: Scripted, sampler: optuna.samplers.BaseSampler, budget: float
) -> Settings:
    space = space_of(scripted, budget)
    choices = {name: values for name, values in space.choices.items() if len(values) > 1}
    study = optuna.create_study(sampler=sampler, direction="maximize")
    while scripted.now < budget:
        trial = study.ask()
        changes = {
            name: trial.suggest_categorical(name, values) for name, values in choices.items()
        }
        probe = probes.Time(space.baseline.replace(**changes), max(budget / 180, 0.2))
        study.tell(trial, scripted.run(probe, 600).samples_per_s)
    return space.baseline.replace(**study.best_params)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--noise", type=float, default=0.04)
    parser.add_argument("--budget", type=float, default=60)
    options = parser.parse_args()
    noise, budget = options.noise, options.budget
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    shares: dict[str, list[float]] = {"autotune": [], "random search": [], "TPE": []}
    errors, seconds, false_wins = [], [], 0
    for run in range(options.runs):
        scripted = machine(run, noise)
        best = optimum(scripted, space_of(machine(run, noise), budget))
        outcome = scripted.search(search=PINS, budget=budget)
        found = {
            "autotune": outcome.tuned.settings,
            "random search": with_sampler(
                machine(run, noise), optuna.samplers.RandomSampler(run), budget
            ),
            "TPE": with_sampler(machine(run, noise), optuna.samplers.TPESampler(seed=run), budget),
        }
        for name, settings in found.items():
            shares[name].append(scripted.true_speed(settings) / best)
        true = scripted.true_speed(found["autotune"]) / scripted.true_speed(outcome.facts.baseline)
        errors.append(abs(outcome.tuned.measured.speedup / true - 1))
        seconds.append(outcome.search_s)
        alike = machine(run, noise, speed=lambda settings: 5000.0).search(
            search=PINS, budget=budget
        )
        false_wins += alike.tuned.settings != alike.facts.baseline
    print("| Search | Within 5 % of the optimum | Mean share of it | Worst |\n|---|---|---|---|")
    for name, values in shares.items():
        near = statistics.fmean(value >= 0.95 for value in values)
        print(f"| {name} | {near:.0%} | {statistics.fmean(values):.1%} | {min(values):.0%} |")
    print(f"\nFalse wins: {false_wins} of {options.runs}.")
    close = statistics.fmean(error <= 0.1 for error in errors)
    print(f"Reported speed-up within 10 % of the true one: {close:.0%}.")
    print(f"Search time: mean {statistics.fmean(seconds):.0f} s, longest {max(seconds):.0f} s.")


if __name__ == "__main__":
    main()
