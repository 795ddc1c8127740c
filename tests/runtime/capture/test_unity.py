import uuid

import pytest
import torch

from autotune.runtime.capture import kernels, stored, unity

pytestmark = pytest.mark.slow


@pytest.fixture
def built(monkeypatch):
    """Builds a trace of three kernels, and gives the libraries that its stored form loads."""

    def build():
        inputs, shift = [torch.randn(16, 16), torch.randn(16, 16)], uuid.uuid4().int / 2**128

        def function(x, weight):
            return (((x.tanh() @ weight).sigmoid() @ weight).softmax(1) + shift,)

        graph = kernels.trace(function, inputs)
        key = kernels.key_of(graph, inputs, "traced")
        torch.testing.assert_close(
            kernels.build(graph, inputs, "traced", key)(*inputs), function(*inputs)
        )
        libraries = []
        monkeypatch.setattr(stored, "kernel_in", lambda path, name: libraries.append(path))
        stored.load(key)
        return set(libraries)

    return build


def test_a_traces_kernels_share_one_library(built):
    assert len(built()) == 1


def test_inductor_builds_them_apart_if_that_fails(built, monkeypatch):
    monkeypatch.setattr(unity, "_source", lambda kernels: "#error")
    assert len(built()) == 3
