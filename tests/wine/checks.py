"""Uses each command as a Windows user would. `run`, beside this file, starts it under Wine."""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = """
import sys
import time

import torch
from torch.utils.data import DataLoader, Dataset


class Slow(Dataset):
    def __len__(self):
        return 256

    def __getitem__(self, row):
        time.sleep(0.004)
        noise = torch.rand(8) / 100 if sys.argv[2] == "augmented" else 0
        return torch.full((8,), row / 256) + noise, torch.tensor([row / 256])


if __name__ == "__main__":
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.Adam(model.parameters())
    loader = DataLoader(Slow(), batch_size=8, shuffle=True)
    for epoch in range(int(sys.argv[1])):
        for x, y in loader:
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(model(x), y)
            loss.backward()
            optimizer.step()
        torch.save(model.state_dict(), "best.pt")
    print(f"loss {loss.item():.5f}")
"""


def python(*words, folder):
    done = subprocess.run(
        [sys.executable, *words],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=900,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    assert "Traceback" not in done.stderr and "CRITICAL" not in done.stderr, done.stderr[-2000:]
    return done


def autotune(*words, folder):
    return python("-m", "autotune", *words, folder=folder)


def run_caches_and_learns_the_same(folder):
    """With the cache the job ends before its study, so the trials are what shows it."""
    plain = python("train.py", "60", "fixed", folder=folder)
    tuned = autotune("run", "-v", "train.py", "60", "fixed", folder=folder)
    assert re.search(r"cache: memory.*: won", tuned.stderr), tuned.stderr
    assert tuned.stdout == plain.stdout, (tuned.stdout, plain.stdout)
    return tuned.stderr


def search_adds_workers_and_keeps_the_checkpoint(folder):
    checkpoint = folder / "best.pt"
    checkpoint.write_bytes(b"last week")
    words = ("--json", "--budget=5m", "train.py", "10000", "augmented")
    done = autotune("search", *words, folder=folder)
    assert checkpoint.read_bytes() == b"last week"
    assert "best.pt" in done.stderr, done.stderr
    assert json.loads(done.stdout)["settings"]["num_workers"] > 0, done.stdout
    return done.stderr


def diagnose_names_the_slow_line(folder):
    checkpoint = folder / "best.pt"
    checkpoint.write_bytes(b"last week")
    done = autotune("diagnose", "train.py", "10000", "fixed", folder=folder)
    assert checkpoint.read_bytes() == b"last week"
    assert "time.sleep(0.004)" in done.stdout, done.stdout
    return done.stdout


def demo_finishes(folder):
    done = autotune("demo", folder=folder)
    assert "the baseline's speed" in done.stdout, done.stdout
    return done.stdout


CHECKS = [
    run_caches_and_learns_the_same,
    search_adds_workers_and_keeps_the_checkpoint,
    diagnose_names_the_slow_line,
    demo_finishes,
]


def main():
    assert sys.platform == "win32" and sys.prefix != sys.base_prefix, "use a Windows venv"
    failures = 0
    for check in CHECKS:
        if sys.argv[1:] and check.__name__ not in sys.argv:
            continue
        began = time.monotonic()
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
            Path(name, "train.py").write_text(SCRIPT)
            try:
                verdict = "passed"
                shown = check(Path(name))
            except AssertionError as error:
                verdict = "FAILED"
                shown = error
                failures += 1
        print(f"{check.__name__} {verdict} in {time.monotonic() - began:.0f} s", flush=True)
        print(shown, flush=True)
    sys.exit(failures)


if __name__ == "__main__":
    main()
