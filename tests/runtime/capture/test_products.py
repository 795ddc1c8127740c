import pytest
import torch

from autotune.runtime.capture import kernels, products


@pytest.mark.parametrize("sizes", [(32, 64, 1), (8, 8, 8), (256, 100, 100)])
def test_each_form_of_a_product_gives_its_value(sizes, monkeypatch):
    monkeypatch.setattr(products, "_onednn_is_faster", lambda: True)
    rows, inner, columns = sizes
    inputs = [torch.randn(columns), torch.randn(inner, rows), torch.randn(columns, inner)]

    def function(bias, left, right):
        left, right = left.t(), right.t()
        return left @ right, torch.addmm(bias, left, right), torch.addmm(bias, left, right, beta=2)

    graph = kernels.trace(function, inputs)
    assert ("_linear_pointwise" in graph.code) == (rows == 256)
    torch.testing.assert_close(graph(*inputs), function(*inputs), atol=1e-4, rtol=1e-4)
