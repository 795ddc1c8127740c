"""Does a search keep to its budget, and to its memory, on a dataset ten times larger?

    python benchmarks/scaling.py [--rows 100000] [--budget 60s] [--out FOLDER]

It searches `tabular_mlp` at both sizes. Memory is the peak proportional set size of the search's
whole process tree, read four times a second. It should grow only by the dataset and the cache.
Compilation is pinned off: a compiler's memory, there or not by luck, would hide the rest.
"""

import argparse
from pathlib import Path

import contest
from yardstick import Job


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--budget", default="60s")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks/scaling"))
    options = parser.parse_args()
    job = Job(contest.CONFIGS / "tabular_mlp.yaml")
    row_bytes = contest.isolated(lambda: sum(t.nbytes for t in job.make_dataset(rows=1)[0]))
    table, peaks = [], []
    for rows in (options.rows, 10 * options.rows):
        found = contest.search(
            job,
            options.out / f"{rows}.tuned.yaml",
            options.budget,
            watch_memory=True,
            dataset={**job.config["dataset"], "args": {"rows": rows}},
            search={"compile": "none"},
        )
        peaks.append(found["peak_bytes"])
        sizes = [f"{size / 2**20:,.0f} MiB" for size in (rows * row_bytes, peaks[-1])]
        table.append([f"{rows:,}", *sizes, found["settings"]["cache"], f"{found['wall_s']:.0f} s"])
    header = ["Rows", "Dataset", "Peak memory", "Cache", f"Search, given {options.budget}"]
    print(contest.markdown(header, table))
    growth = (peaks[1] - peaks[0]) / (9 * options.rows * row_bytes)
    print(f"Peak memory grew by {growth:.2f} times what the dataset grew by.")


if __name__ == "__main__":
    main()
