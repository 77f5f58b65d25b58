"""What `additive` and `crm` share: a pair's score is linear in the standardised features."""

import math

import torch
from torch import Tensor, nn

from protoprop.methods.base import Classifier, Features, Model, TrainingSet
from protoprop.methods.constants import PairConstants
from protoprop.settings import World
from protoprop.settings.methods import LinearHeadOptions

# Added to each feature's standard deviation, as a share of its part's mean, so that a unit that
# hardly ever fires does not outweigh the rest.
_SPREAD_FLOOR = 0.05


class LinearHead(Model):
    """A pair scores its attribute's projection, plus its object's, plus a constant of its own.

    The features have parts: each kind of pooling of each block and, with `patch_features`, the
    first map. Each pooled block counts alike, whatever its width, and the map as one more block.
    """

    settings: LinearHeadOptions
    mean: Tensor
    scale: Tensor

    def build(self) -> None:
        """Make the buffers of the standardisation, and those of the constants."""
        self.project = nn.Identity()
        self._parts = self.backbone.pooled_parts
        blocks = len(self.backbone.block_widths[-(self.settings.pooled_last or 0) :])
        self._shares = [blocks / len(self._parts)] * len(self._parts)
        if self.settings.patch_features:
            self._parts = [*self._parts, math.prod(self.backbone.map_shapes[0])]
            self._shares.append(1.0)
        self.width = sum(self._parts)
        self.register_buffer("mean", torch.zeros(self.width))
        self.register_buffer("scale", torch.ones(self.width))
        self.constants = PairConstants(self.vocabulary)

    def standardised(self, features: Features) -> Tensor:
        """Return (batch, width) features, whose variances over the training images average 1."""
        return (self._joined(features) - self.mean) * self.scale

    def before_training(self, images: TrainingSet) -> None:
        """Find the features' means and scales."""
        count, total, squares = 0, self.mean.double() * 0, self.mean.double() * 0
        for features in images.features():
            rows = self._joined(features).double()
            count += len(rows)
            total += rows.sum(dim=0)
            squares += rows.square().sum(dim=0)
        self.mean.copy_(total / count)
        spreads = (squares / count - (total / count).square()).clamp_min(0).sqrt()
        scales = [
            math.sqrt(share / sum(self._shares) * self.width / len(spread))
            / (spread + _SPREAD_FLOOR * spread.mean() + 1e-6)
            for spread, share in zip(spreads.split(self._parts), self._shares, strict=True)
        ]
        self.scale.copy_(torch.cat(scales))

    def energies(self, world: World) -> Classifier:
        """Return what scores the world's pairs from embeddings, before their constants."""
        return self.pairs(world).add

    def classifier(self, world: World = "closed") -> Classifier:
        """Return what scores the world's pairs from embeddings."""
        energies, constants = self.energies(world), self.constants.of(self.pairs(world))
        return lambda embeddings: energies(embeddings) + constants

    def _joined(self, features: Features) -> Tensor:
        if not self.settings.patch_features:
            return features.pooled
        return torch.cat([features.pooled, features.maps[0].flatten(1)], dim=1)
