"""The base class of `additive` and `crm`, whose scores are linear in the standardised features."""

import math

import torch
from torch import Tensor, nn
from typing_extensions import override

from protoprop.methods.base import Classifier, Features, Model, TrainingSet
from protoprop.methods.constants import PairConstants
from protoprop.settings import World
from protoprop.settings.methods import LinearHeadOptions

# This share of the mean standard deviation in a feature's part is added to the feature's own, so
# that a unit that hardly ever fires does not outweigh the rest.
_STD_FLOOR = 0.05


class LinearHead(Model):
    """A model that scores a pair by its attribute's projection, its object's, and a constant.

    A subclass computes the projections in `embed`, and fills `constants` in `before_scoring`.

    The features are made of parts: each kind of pooling of each of the backbone's pooled blocks
    and, with `patch_features`, the first feature map. They are scaled so that each block counts
    alike, whatever its width, and the map counts as one more block.

    Attributes:
        width: The number of features, in all parts together.
        mean: Each feature's mean over the training images, (width,).
        scale: The factor that standardises each centred feature, (width,).
        constants: Each pair's constant.
    """

    settings: LinearHeadOptions
    mean: Tensor
    scale: Tensor

    @override
    def build(self) -> None:
        self.project = nn.Identity()
        self._part_widths = self.backbone.pooled_parts
        part_count = len(self._part_widths)
        block_count = len(self.backbone.block_widths[-(self.settings.pooled_last or 0) :])
        self._part_weights = [block_count / part_count] * part_count
        if self.settings.patch_features:
            self._part_widths = [*self._part_widths, math.prod(self.backbone.map_shapes[0])]
            self._part_weights.append(1.0)
        self.width = sum(self._part_widths)
        self.register_buffer("mean", torch.zeros(self.width))
        self.register_buffer("scale", torch.ones(self.width))
        self.constants = PairConstants(self.vocabulary)

    def standardised(self, features: Features) -> Tensor:
        """Centre and scale the features, with the statistics that `before_training` found.

        Args:
            features: The backbone's output for a batch of images.

        Returns:
            Features of shape (batch, width), whose variances on the training images average
            about 1.
        """
        return (self._concatenate_parts(features) - self.mean) * self.scale

    @override
    def before_training(self, images: TrainingSet) -> None:
        """Compute the features' means and scales, in one pass over the training images."""
        image_count = 0
        total = self.mean.double() * 0
        total_of_squares = self.mean.double() * 0
        for features in images.features():
            rows = self._concatenate_parts(features).double()
            image_count += len(rows)
            total += rows.sum(dim=0)
            total_of_squares += rows.square().sum(dim=0)
        mean = total / image_count
        self.mean.copy_(mean)
        stds = (total_of_squares / image_count - mean.square()).clamp_min(0).sqrt()

        scales = []
        for part_stds, weight in zip(
            stds.split(self._part_widths), self._part_weights, strict=True
        ):
            target_std = math.sqrt(weight / sum(self._part_weights) * self.width / len(part_stds))
            scales.append(target_std / (part_stds + _STD_FLOOR * part_stds.mean() + 1e-6))
        self.scale.copy_(torch.cat(scales))

    def energy_function(self, world: World) -> Classifier:
        """Make the function that adds each pair's two projections, without its constant.

        Args:
            world: The pairs to score.

        Returns:
            A function from the output of `embed` to energies of shape (batch, pairs).
        """
        return self.pairs(world).add

    @override
    def classifier(self, world: World = "closed") -> Classifier:
        pair_energies = self.energy_function(world)
        constants = self.constants.for_pairs(self.pairs(world))
        return lambda embeddings: pair_energies(embeddings) + constants

    def _concatenate_parts(self, features: Features) -> Tensor:
        if not self.settings.patch_features:
            return features.pooled
        return torch.cat([features.pooled, features.maps[0].flatten(1)], dim=1)
