"""Autotune against the job as written, the usual advice, hand tuning and other tuners.

    python benchmarks/table.py [JOB ...] [--gpu] [--free [JOB ...]] [--out FOLDER]

For each job it runs one `autotune search`, asks the peers for their picks, and takes the fastest of
a few expert switch sets in a short pre-round. Every contender then warms up in a process of its
own, and they are timed in turn, for 15 rounds of 0.5 s. Autotune's are timed by `train.py`
from the tuned file, and all others by `yardstick.py` in plain PyTorch. A cell is the median ratio
to the job as written, round by round, with its range. The limit is the slower of the loader alone
and the step alone, each with the best of the hand-tuned and tuned settings.

The folder gets a JSON file for each job, `table.md` and `table.png`. The table covers every job in
the folder, so a subset can be run again. Needs the `examples` and `peers` extras, and torchvision.
"""

import argparse
import json
import os
import platform
import time
from collections.abc import Callable
from contextlib import ExitStack
from datetime import datetime
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import contest
import peers
import torch
import yardstick
from contest import Contender, Failed, ratios, say, spread
from yardstick import Job, Run

Figures = dict[str, Any]
# Each job's length, for a search that is free to change the batch size.
EPOCHS = {
    "tabular_mlp": 10,
    "deep_regression": 40,
    "parquet_landmarks": 10,
    "resnet_jpeg": 3,
    "simulated_frames": 3,
    "small_gpt": 3,
    "volume_segmentation": 5,
    "recommender": 10,
    "sequence_gru": 5,
    "photo_crops": 5,
    "scan_patches": 20,
}
JOBS = list(EPOCHS)[:7]
EMULATED = ("photo_crops", "scan_patches")  # their step sleeps in place of an accelerator
RANDOM_DATA = ("resnet_jpeg", "simulated_frames", "volume_segmentation", *EMULATED)
WRITTEN, ADVICE, HAND = "As written", "Usual advice", "Hand-tuned"
SAME, FREE, LIMIT = "autotune, same batch", "autotune, free batch", "Limit"
PEERS = ("loadtune", "pytorch-autotune", "reduce-overhead")
COLUMNS = (ADVICE, HAND, *PEERS, SAME, FREE, LIMIT)
WORKERS = [
    "num_workers",
    "prefetch_factor",
    "persistent_workers",
    "worker_threads",
    "reset_affinity",
]
CORES = len(os.sched_getaffinity(0))


def expert_sets(name: str, gpu: bool) -> list[str]:
    """What an expert would try, at the job's own batch size."""
    workers = f"workers={max(CORES - 1, 1)}"
    if name in EMULATED:
        return [f"workers={count} threads=1" for count in (0, CORES, 2 * CORES)]
    if gpu:
        data = f"{workers} pin=1" if name in RANDOM_DATA else "resident=1"
        base = f"{data} fused=1 graph=1"
        if name not in (*RANDOM_DATA, "small_gpt"):
            return [base, f"{base} tf32=1", f"{base} compile=default"]
        fast = f"{base} bf16=1 tf32=1 cudnn_benchmark=1"
        last = f"{fast} channels_last=1" if name in RANDOM_DATA else fast
        return list(dict.fromkeys([fast, last, f"{last} compile=default"]))
    native_bf16 = any(flag in _cpu_info() for flag in ("avx512_bf16", "amx_bf16"))
    bf16 = " bf16=1" if native_bf16 else ""
    if name in RANDOM_DATA:
        last = "fused=1 channels_last=1"
        sets = ["fused=1", last, last + bf16, f"{last}{bf16} {workers} threads=1"]
        if name != "resnet_jpeg":  # compiling it takes two cores minutes
            sets.append(f"{last}{bf16} compile=default")
    elif name == "small_gpt":
        base = "resident=1 fused=1"
        sets = [base, base + bf16, f"{base}{bf16} compile=default"]
    else:
        sets = ["resident=1 fused=1 threads=1", "resident=1 fused=1"]
    return list(dict.fromkeys(sets))


def _cpu_info() -> str:
    return Path("/proc/cpuinfo").read_text()


def hardware(gpu: bool) -> str:
    names = [line.partition(": ")[2] for line in _cpu_info().splitlines() if "model name" in line]
    card = f"{contest.isolated(torch.cuda.get_device_name)}, " if gpu else ""
    cpu = names[0] if names else platform.machine()
    return f"{card}{CORES} cores of {cpu}, torch {torch.__version__}"


def summarise(found: Figures) -> Figures:
    """What a search claims, and when a trial at the job's batch size first came within 5 %."""
    same = found.get("same_batch") or found
    trials = [
        trial
        for trial in found["trials"]
        if trial["status"] == "ok" and trial["settings"].get("batch_scale", 1) == 1
    ]
    goal = 0.95 * same["measured"]["samples_per_s"]
    # Under a cache, the workers only fill it, and are chosen after the winner's trial.
    idle = WORKERS if same["settings"]["cache"] in ("memory", "device") else ()

    def is_winner(settings: Figures) -> bool:
        return all(
            settings[name] == same["settings"][name] for name in same["settings"].keys() - idle
        )

    # If the machine was faster during confirmation, the winner's own trial stands in.
    times = [
        datetime.fromisoformat(trial["finished_at"]).timestamp() - found["began"]
        for trial in trials
        if (trial["samples_per_s"] or 0) >= goal or is_winner(trial["settings"])
    ]
    return {
        "wall_s": found["wall_s"],
        "found_s": min(times, default=None),
        "reported": same["measured"]["speedup"],
        "settings": same["settings"],
        "free_settings": found["settings"],
    }


def peer_picks(job: Job, gpu: bool, steps: int) -> dict[str, str]:
    askers = {"loadtune": partial(peers.loadtune, job, steps)}
    picks = {}
    if gpu:
        askers["pytorch-autotune"] = partial(peers.pytorch_autotune, job)
        picks["reduce-overhead"] = "compile=reduce-overhead"
    for name, ask in askers.items():
        if not find_spec(name.replace("-", "_")):
            say(f"  {name} is not installed, and is skipped")
            continue
        try:
            picks[name] = contest.isolated(ask)
        except Failed as error:
            say(f"  {name} failed: {error}")
    return picks


def _tuned_run(job: Job, tuned: Path, same_batch: bool, part: str = "both") -> Run:
    import train  # here, so that no other contender's process holds the product

    return train.from_file(job, tuned, same_batch, part)


def benchmark(name: str, options: argparse.Namespace, stack: ExitStack) -> Figures:
    job = Job(contest.CONFIGS / ("gpu" if options.gpu else "") / f"{name}.yaml")
    contest.isolated(lambda: len(job.make_dataset()))  # its files are written once, untimed
    tuned = free = options.out / f"{name}.tuned.yaml"
    search = summarise(contest.search(job, tuned, options.budget))
    if options.free is not None and name in (options.free or EPOCHS):
        free = options.out / f"{name}.free.yaml"
        found = contest.search(job, free, options.budget, epochs=EPOCHS[name])
        search |= {"free_settings": found["settings"], "free_wall_s": found["wall_s"]}
    say(f"  searched in {search['wall_s']:.0f} s")

    def enter(build: Callable[[], Run]) -> Contender:
        return stack.enter_context(Contender(build))

    def plain(words: str, part: str = "both") -> Contender:
        switches = yardstick.parse(f"device={'cuda' if options.gpu else 'cpu'} {words}")
        return enter(partial(yardstick.start, job, switches, part))

    def fastest(entrants: dict[str, Contender]) -> tuple[str, Contender]:
        rates = contest.interleave(entrants, 2, options.seconds / 3)
        if not rates:
            raise Failed(f"none of these ran: {', '.join(entrants)}")
        best = max(rates, key=lambda key: max(rates[key]))
        for key in entrants.keys() - {best}:
            entrants[key].close()
        return best, entrants[best]

    # loadtune's default is 100 steps a trial. Slow steps get fewer, to keep the run short.
    written = plain("")
    steps = int(3 * options.seconds * written.measure(options.seconds / 3) / job.batch_size)
    switches = peer_picks(job, options.gpu, 100 if options.gpu else min(max(steps, 10), 100))
    switches[ADVICE] = "workers=4 pin=1 bf16=1 tf32=1 cudnn_benchmark=1"
    switches[HAND], hand = fastest(
        {words: plain(words) for words in expert_sets(name, options.gpu)}
    )

    if name in RANDOM_DATA:
        loaders = ["threads=1", f"workers={CORES} threads=1 pin=1"]
    else:
        loaders = ["resident=1"]
    loaders_alone = {words: plain(words, "loader") for words in loaders}
    loaders_alone[SAME] = enter(partial(_tuned_run, job, tuned, True, "loader"))
    every_core = " threads=0" if "workers" in switches[HAND] else ""
    steps_alone = {
        HAND: plain(f"{switches[HAND]} workers=0{every_core}", "step"),
        SAME: enter(partial(_tuned_run, job, tuned, True, "step")),
    }
    contenders = {WRITTEN: written, HAND: hand, SAME: enter(partial(_tuned_run, job, tuned, True))}
    contenders |= {key: plain(words) for key, words in switches.items() if words and key != HAND}
    if search["free_settings"] != search["settings"]:
        contenders[FREE] = enter(partial(_tuned_run, job, free, False))
    # The pre-rounds below must not be timed while these are still warming up.
    for group in (contenders, steps_alone):
        for key in group.keys() - contest.interleave(group, 0, 0).keys():
            del group[key]
    contenders["loader alone"] = fastest(loaders_alone)[1]
    contenders["step alone"] = fastest(steps_alone)[1]

    rates = contest.interleave(contenders, options.rounds, options.seconds)
    if missing := {WRITTEN, HAND, SAME} - rates.keys():
        raise Failed(f"no figure for {', '.join(missing)}")
    rates |= {key: rates[WRITTEN] for key, words in switches.items() if not words}
    if search["free_settings"] == search["settings"]:
        rates[FREE] = rates[SAME]
    if {"loader alone", "step alone"} <= rates.keys():
        rates[LIMIT] = list(map(min, rates["loader alone"], rates["step alone"]))
    return {"hardware": hardware(options.gpu), "search": search, "picks": switches, "rates": rates}


def speedups(figures: Figures, column: str, over: str = WRITTEN) -> list[float]:
    return ratios(figures["rates"].get(column, []), figures["rates"][over])


def over_best_peer(figures: Figures) -> float | None:
    ran = [peer for peer in PEERS if peer in figures["rates"]]
    return min((median(speedups(figures, SAME, peer)) for peer in ran), default=None)


def report(jobs: dict[str, Figures], columns: list[str]) -> str:
    header = ["Job", "As written, samples/s", *columns]
    header += ["Over hand-tuned", "Reported (delivered differs by)", "Search", "95 % found"]
    rows = []
    for name, figures in jobs.items():
        search, delivered = figures["search"], median(speedups(figures, SAME))
        cells = [speedups(figures, column) for column in columns]
        rows.append(
            [
                f"`{name}`" + (" (emulated accelerator)" if name in EMULATED else ""),
                f"{median(figures['rates'][WRITTEN]):,.0f}",
                *(spread(cell) if cell else "-" for cell in cells),
                f"{median(speedups(figures, SAME, HAND)):.2f}x",
                f"{search['reported']:.2f}x ({delivered / search['reported'] - 1:+.0%})",
                f"{search['wall_s']:.0f} s",
                "-" if search["found_s"] is None else f"{search['found_s']:.0f} s",
            ]
        )
    lines = [contest.markdown(header, rows)]
    seven = [figures for name, figures in jobs.items() if name in JOBS]
    leads = {
        "hand-tuned": [median(speedups(figures, SAME, HAND)) for figures in seven],
        "the best peer": list(filter(None, map(over_best_peer, seven))),
    }
    for rival, lead in leads.items():
        if lead:
            lines.append(
                f"- At the same batch size, over {rival}: {geometric_mean(lead):.2f}x in the "
                f"geometric mean of {len(lead)} jobs, and {min(lead):.2f}x at worst."
            )
    lines.append(f"- Hardware: {'; '.join(sorted({f['hardware'] for f in jobs.values()}))}.")
    return "\n".join(lines) + "\n"


def plot(jobs: dict[str, Figures], columns: list[str], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.5 + 0.14 * len(jobs) * len(columns)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(columns)
    for index, column in enumerate(columns):
        cells = {row: speedups(figures, column) for row, figures in enumerate(jobs.values())}
        cells = {row: cell for row, cell in cells.items() if cell}
        axes.barh(
            [row - 0.4 + (index + 0.5) * height for row in cells],
            [median(cell) - 1 for cell in cells.values()],
            height,
            left=1,
            xerr=list(zip(*((median(c) - min(c), max(c) - median(c)) for c in cells.values()))),
            error_kw={"linewidth": 0.6},
            color="lightgray" if column == LIMIT else f"C{COLUMNS.index(column)}",
            label=column,
        )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("Speed over the job as written (median and range)")
    axes.set_yticks(range(len(jobs)), list(jobs))
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", help=f"of {', '.join(EPOCHS)}; default: the first seven")
    parser.add_argument("--gpu", action="store_true", help="full sizes, on the GPU")
    parser.add_argument("--free", nargs="*", metavar="JOB", help="search again, given `epochs`")
    parser.add_argument("--budget", default="2m", help="for each search")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each measurement")
    parser.add_argument("--out", type=Path, help="default: build/benchmarks/cpu, or gpu")
    parser.add_argument("--report-only", action="store_true", help="use the saved figures")
    options = parser.parse_args()
    if unknown := {*options.jobs, *(options.free or [])} - EPOCHS.keys():
        parser.error(f"unknown job {min(unknown)}: choose from {', '.join(EPOCHS)}")
    options.out = options.out or Path("build/benchmarks", "gpu" if options.gpu else "cpu")
    if not options.gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    failed = False
    for name in [] if options.report_only else options.jobs or JOBS:
        say(name)
        began, saved = time.perf_counter(), options.out / f"{name}.json"
        try:
            with ExitStack() as stack:
                saved.write_text(json.dumps(benchmark(name, options, stack), indent=1))
            say(f"  done in {time.perf_counter() - began:.0f} s")
        except ModuleNotFoundError as error:
            say(f"  {error.name} is not installed, so this job is skipped")
        except Failed as error:
            say(f"  failed: {error}")
            saved.unlink(missing_ok=True)  # an earlier run's figures must not stand in
            failed = True

    files = {name: options.out / f"{name}.json" for name in EPOCHS}
    jobs = {name: json.loads(file.read_text()) for name, file in files.items() if file.exists()}
    if jobs:
        columns = [key for key in COLUMNS if any(key in job["rates"] for job in jobs.values())]
        text = report(jobs, columns)
        (options.out / "table.md").write_text(text)
        plot(jobs, columns, options.out / "table.png")
        print(text, end="")
    raise SystemExit(1 if failed or not jobs else 0)


if __name__ == "__main__":
    main()
