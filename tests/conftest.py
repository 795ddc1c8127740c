import os
from functools import partial

import jobs
import pytest
import torch

from autotune.runtime import process

# Threads that spin on a busy core would slow every process that a test starts.
os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if "cuda" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="no CUDA GPU"))


@pytest.fixture(autouse=True)
def clean_process(monkeypatch):
    monkeypatch.setattr(process, "_told", set())
    torch.manual_seed(0)
    with process.restored():
        torch.set_num_threads(1)
        yield


@pytest.fixture
def workload(tmp_path, monkeypatch):
    return partial(jobs.workload, tmp_path, monkeypatch)
