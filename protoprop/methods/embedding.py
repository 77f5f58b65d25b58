"""The layers from the backbone's pooled vector to the embedding that pairs are scored against."""

import torch
from torch import Tensor, nn
from typing_extensions import override

from protoprop.settings import Settings
from protoprop.support.linear import Linear

_INT16_VALUES = 1 << 16


class Dropout(nn.Dropout):
    """An `nn.Dropout` that is faster on a CPU, and the same on other devices.

    On a CPU torch draws 64 random bits for each element, which takes an eighth of a training step
    on cached features. Here four elements share a draw, so `p` is rounded down to 16 bits.
    """

    @override
    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p and input.device.type == "cpu"):
            return super().forward(input)
        count = input.numel()
        dropped_values = int(self.p * _INT16_VALUES)
        draws = torch.empty((count + 3) // 4, dtype=torch.int64).random_(-(1 << 63), None)
        # The comparison is in place and on floats, as torch's loops on booleans are not vectorised.
        mask = draws.view(torch.int16)[:count].float().ge_(dropped_values - _INT16_VALUES // 2)
        scale = _INT16_VALUES / (_INT16_VALUES - dropped_values)
        return input * mask.view(input.shape).to(input.dtype).mul_(scale)


def image_embedding(width: int, settings: Settings) -> nn.Module:
    """Build the module that a model has as `project`.

    Args:
        width: The width of the backbone's pooled vector.
        settings: The training's settings.

    Returns:
        A module from (batch, width) to (batch, backbone_dim). With `image_mlp` it is a normalised
        layer with GELU and dropout. Otherwise it is the identity if the two widths are equal, and
        a linear layer, ReLU and batch norm if they are not.
    """
    dim = settings.backbone_dim
    if settings.image_mlp:
        return nn.Sequential(
            nn.BatchNorm1d(width, affine=False),  # A token, a mean and a maximum differ in scale.
            Dropout(settings.feature_dropout),
            Linear(width, dim),
            nn.LayerNorm(dim),
            nn.GELU(),
            Dropout(settings.mlp_dropout),
        )
    if dim == width:
        return nn.Identity()
    return nn.Sequential(Linear(width, dim), nn.ReLU(), nn.BatchNorm1d(dim))
