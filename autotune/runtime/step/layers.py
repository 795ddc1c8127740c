"""What a model's layers mean for the settings."""

import torch
from torch import Tensor, nn

DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
RNN_IN_BF16 = "under bf16, cuDNN runs an RNN in fp16, with no gradient scaler"


def use_channels_last(model: nn.Module) -> None:
    """A convolution follows its weight's layout, so batches need no converting."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    for weight in convolution_weights(model):
        weight.data = weight.data.to(memory_format=formats[weight.dim()])


def convolution_weights(model: nn.Module) -> list[Tensor]:
    kinds = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)
    return [module.weight for module in model.modules() if isinstance(module, kinds)]


def has_rnn(model: nn.Module) -> bool:
    return any(isinstance(module, nn.RNNBase) for module in model.modules())


def has_modes(module: nn.Module) -> bool:
    """Whether it computes something else in training than in evaluation."""
    if isinstance(module, DROPOUTS):
        return module.p > 0
    if isinstance(module, nn.MultiheadAttention | nn.RNNBase):
        return module.dropout > 0
    return bool(getattr(module, "track_running_stats", False))
