"""Does the tuned job learn as well as the job as written?

    python benchmarks/learning.py [JOB ...] [--seeds 5] [--budget 2m] [--out FOLDER]

It searches with the job's length, so that the batch size may change. It then trains to the end for
each seed, as written in plain PyTorch and as tuned, each in a fresh process. Times include set-up
and compilation. The loss is taken on rows of the same distribution that neither the search nor
training saw. The tuned mean may exceed the baseline's by 5 % plus two standard errors of the
difference, and the exit status is 1 if it exceeds that.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path
from statistics import mean, median, stdev

import contest
import torch
from torch.utils.data import DataLoader, TensorDataset
from yardstick import Job

EPOCHS = {"tabular_mlp": 10, "deep_regression": 40}
ROWS = {"tabular_mlp": 100_000, "deep_regression": 8_000}
HELD_OUT_ROWS = 20_000


def make_rows(name: str, held_out: bool = False) -> TensorDataset:
    """Both parts are cut from one dataset, because its size decides the function to learn."""
    rows = ROWS[name]
    whole = Job(contest.CONFIGS / f"{name}.yaml").make_dataset(rows=rows + HELD_OUT_ROWS)
    return TensorDataset(*whole[rows:] if held_out else whole[:rows])


def train(name: str, seed: int, tuned: Path | None) -> tuple[float, float]:
    """The held-out loss, and the seconds that training took."""
    job, dataset = Job(contest.CONFIGS / f"{name}.yaml"), make_rows(name)
    torch.manual_seed(seed)
    model = job.make_model()
    began = time.perf_counter()
    if tuned:
        import autotune

        settings = autotune.load(tuned)
        optimizer = job.make_optimizer(model.parameters(), settings.lr)
        loader = autotune.make_loader(dataset, settings, shuffle=True)
        train_step = autotune.make_step(model, optimizer, settings, step=job.step)
        for _ in range(EPOCHS[name]):
            for batch in loader:
                train_step(batch)
            train_step.flush()
    else:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        optimizer = job.make_optimizer(model.to(device).parameters(), job.lr)
        loader = DataLoader(dataset, job.batch_size, shuffle=True)
        for _ in range(EPOCHS[name]):
            for batch in loader:
                optimizer.zero_grad()
                job.step(model, [tensor.to(device) for tensor in batch]).backward()
                optimizer.step()
    model.cpu().eval()  # waits for the device
    seconds = time.perf_counter() - began
    with torch.no_grad():
        return job.step(model, make_rows(name, held_out=True).tensors).item(), seconds


def compare(name: str, seeds: int, budget: str, out: Path) -> list[str]:
    job, tuned = Job(contest.CONFIGS / f"{name}.yaml"), out / f"{name}.tuned.yaml"
    dataset = {"factory": f"{Path(__file__).resolve()}:make_rows", "args": {"name": name}}
    found = contest.search(job, tuned, budget, dataset=dataset, epochs=EPOCHS[name])
    runs: dict[str, list[tuple[float, float]]] = {"written": [], "tuned": []}
    for seed in range(seeds):
        contest.say(f"{name}, seed {seed}")
        for way, file in (("written", None), ("tuned", tuned)):
            runs[way].append(contest.isolated(partial(train, name, seed, file)))
    (out / f"{name}.json").write_text(json.dumps({"settings": found["settings"], **runs}, indent=1))
    (before, before_s), (after, after_s) = zip(*runs["written"]), zip(*runs["tuned"])
    errors = [stdev(losses) / seeds**0.5 for losses in (before, after)]
    bound = 1.05 * mean(before) + 2 * (errors[0] ** 2 + errors[1] ** 2) ** 0.5
    return [
        f"`{name}`, {EPOCHS[name]} epochs",
        f"{job.batch_size} to {found['settings']['batch_size'] * found['settings']['accumulate']}",
        f"{mean(before):.4f} ± {errors[0]:.4f}",
        f"{mean(after):.4f} ± {errors[1]:.4f}",
        f"{bound:.4f}",
        f"{median(before_s):.1f} s",
        f"{median(after_s):.1f} s",
        "yes" if mean(after) <= bound else "no",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"of {', '.join(EPOCHS)}")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--budget", default="2m")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks/learning"))
    options = parser.parse_args()
    if set(options.jobs) - EPOCHS.keys() or options.seeds < 2:
        parser.error(f"choose jobs from {', '.join(EPOCHS)}, and two seeds or more")
    names = options.jobs or EPOCHS
    rows = [compare(name, options.seeds, options.budget, options.out) for name in names]
    header = ["Job", "Batch", "Loss as written", "Loss tuned", "Bound"]
    print(contest.markdown([*header, "Time as written", "Time tuned", "Holds"], rows), end="")
    raise SystemExit(0 if all(row[-1] == "yes" for row in rows) else 1)


if __name__ == "__main__":
    main()
