"""The fused RNN cells, which PyTorch calls for CUDA tensors and has no CPU kernels for.

The equations are those in the docstrings of `nn.GRUCell` and `nn.LSTMCell`. The last result of
each cell is the real kernel's workspace, which autograd does not need here.
"""

import torch

_library = torch.library.Library("aten", "IMPL")


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    input_reset, input_update, input_new = _biased(input_gates, input_bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    reset = torch.sigmoid(input_reset + hidden_reset)
    update = torch.sigmoid(input_update + hidden_update)
    new = torch.tanh(input_new + reset * hidden_new)
    return (1 - update) * new + update * hidden, hidden.new_empty(0)


def lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    admit, forget, new, output = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return output.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def register() -> None:
    for key in ("CUDA", "AutogradCUDA"):
        _library.impl("_thnn_fused_gru_cell", gru_cell, key)
        _library.impl("_thnn_fused_lstm_cell", lstm_cell, key)
