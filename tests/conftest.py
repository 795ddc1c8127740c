import os
import signal
from functools import partial

import jobs
import pytest
import torch
from graph_double import GraphDouble

from autotune import Settings
from autotune.runtime import process
from autotune.runtime.capture import cuda_graphs

# Threads that spin on a busy core would slow every process that a test starts.
os.environ["OMP_NUM_THREADS"] = "1"
# A shell's background job ignores Ctrl-C, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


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


@pytest.fixture
def double(monkeypatch):
    """Settings for a CUDA Graph that runs on the CPU."""
    monkeypatch.setattr(cuda_graphs, "CudaGraph", GraphDouble)
    monkeypatch.setattr(process, "usable", lambda settings: settings)
    return Settings(cuda_graph=True)


@pytest.fixture(
    params=[
        pytest.param("traced", marks=pytest.mark.slow),
        "double",
        *(
            pytest.param(f"cuda_{mode}", marks=pytest.mark.cuda)
            for mode in ("none", "traced", "default")
        ),
    ]
)
def recorder(request):
    if request.param == "double":
        return request.getfixturevalue("double")
    if request.param == "traced":
        return Settings(compile="traced")
    return Settings(device="cuda", cuda_graph=True, compile=request.param.removeprefix("cuda_"))
