"""From the backbone's pooled vector to the embedding that pairs are scored against."""

import torch
from torch import Tensor, nn

from protoprop.settings import Settings
from protoprop.support.linear import Linear

_LEVELS = 1 << 16


class Dropout(nn.Dropout):
    """On a CPU torch draws 64 bits for each element, which takes an eighth of a step on cached
    features. Here four elements share a draw, so `p` is rounded down to 16 bits."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p and input.device.type == "cpu"):
            return super().forward(input)
        count, dropped = input.numel(), int(self.p * _LEVELS)
        draws = torch.empty(-(-count // 4), dtype=torch.int64).random_(-(1 << 63), None)
        # Compared as floats and in place: torch's loops over booleans are not vectorised.
        kept = draws.view(torch.int16)[:count].float().ge_(dropped - _LEVELS // 2)
        return input * kept.view(input.shape).to(input.dtype).mul_(_LEVELS / (_LEVELS - dropped))


def image_embedding(width: int, settings: Settings) -> nn.Module:
    dim = settings.backbone_dim
    if settings.image_mlp:
        return nn.Sequential(
            nn.BatchNorm1d(width, affine=False),  # a token, a mean and a maximum differ in scale
            Dropout(settings.feature_dropout),
            Linear(width, dim),
            nn.LayerNorm(dim),
            nn.GELU(),
            Dropout(settings.mlp_dropout),
        )
    if dim == width:
        return nn.Identity()
    return nn.Sequential(Linear(width, dim), nn.ReLU(), nn.BatchNorm1d(dim))
