"""Does `autotune diagnose` name the right bottleneck, run after run?

    python benchmarks/diagnosis.py [--runs 5]

The two jobs with costly loaders get a tiny step, so that the loader is the slow side on a CPU, as
it would be on a GPU.
"""

import argparse
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import nn

import autotune

CONFIGS = Path(__file__).resolve().parent.parent / "configs"


def tiny_step(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    return model(batch[0].flatten(1)[:, :8]).square().mean()


def loader_bound(name: str, **args: Any) -> dict[str, Any]:
    dataset = {"factory": f"../examples/{name}.py:make_dataset", "args": args}
    return {"model": lambda: nn.Linear(8, 1), "step": tiny_step, "dataset": dataset}


# The config's changed keys, the right bottleneck, and words that a finding must have.
CASES = {
    "simulated_frames": (loader_bound("simulated_frames", one_core=True), "data", "share one core"),
    "parquet_landmarks": ({}, "data", "read from a file"),
    "volume_segmentation": (loader_bound("volume_segmentation", count=32), "data", ".py:"),
    "tabular_mlp": ({}, "overhead", "so small"),
    "small_gpt": ({}, "compute", "bound by compute"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    runs, wrong = parser.parse_args().runs, 0
    print("| Job | Bottleneck | Right | Time |\n| --- | --- | --- | --- |")
    for name, (keys, bottleneck, words) in CASES.items():
        right, seconds = 0, []
        for _ in range(runs):
            began = time.perf_counter()
            found = autotune.diagnose(CONFIGS / f"{name}.yaml", progress=False, **keys)
            seconds.append(time.perf_counter() - began)
            right += found.bottleneck == bottleneck and words in " ".join(found.findings)
        wrong += runs - right
        print(
            f"| `{name}` | {bottleneck} | {right} of {runs} | {median(seconds):.0f} s |", flush=True
        )
    raise SystemExit(bool(wrong))
