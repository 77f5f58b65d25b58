"""Detect out-of-distribution images, which are unlike those that a model was trained on.

A softmax must put its mass somewhere, so a landscape can be a watch at 96%. Training images' pooled
features lie near a few principal directions, and other images' do not.
"""

import math
from dataclasses import dataclass

import torch
from scipy.special import stdtrit
from torch import Tensor
from torch.nn.functional import normalize

from protoprop.backbones.weights import State

# The detector's tensors have this prefix in a model's file.
PREFIX = "familiarity:"
# It is fitted on at most this many training images, and as many held-out images.
SAMPLE_SIZE = 1024
_MAX_DIRECTIONS = 64
# This fraction of the images that are like the held-out ones should count as in distribution.
_IN_DISTRIBUTION_SHARE = 0.995


@dataclass(frozen=True)
class OodDetector:
    """This detects out-of-distribution images by the PCA reconstruction error of their features.

    Args:
        mean: The (width,) mean of the training images' L2-normalised pooled features.
        scale: The (width,) divisor that standardises those features.
        directions: The (width, directions) orthonormal principal directions.
        limit: The largest distance from the directions' span that is in distribution, a scalar.
    """

    mean: Tensor
    scale: Tensor
    directions: Tensor
    limit: Tensor

    @classmethod
    def fit(cls, trained: Tensor, held_out: Tensor) -> "OodDetector":
        """Fit a detector on pooled backbone features.

        Args:
            trained: The (images, width) features of training images, which give the directions.
            held_out: The (images, width) features of other images of the same kind, which give the
                limit. With fewer than three, every image counts as in distribution.

        Returns:
            The detector.
        """
        trained = normalize(trained)  # Otherwise a faint image would pass for an average one.
        mean = trained.mean(dim=0)
        deviation = trained.std(dim=0, correction=0)
        # The floor keeps a dead unit from outweighing the rest.
        scale = deviation + 0.1 * deviation.mean() + 1e-12
        standardised = (trained - mean) / scale
        # PCA goes through the images' Gram matrix, as there are fewer images than features.
        eigenvectors = torch.linalg.eigh(standardised @ standardised.T).eigenvectors
        count = min(_MAX_DIRECTIONS, max(1, min(standardised.shape) // 4))
        directions = torch.linalg.qr(standardised.T @ eigenvectors[:, -count:]).Q
        distances = cls(mean, scale, directions, torch.empty(0)).distances(held_out)
        return cls(mean, scale, directions, _distance_limit(distances))

    def distances(self, pooled: Tensor) -> Tensor:
        """Return how far each image's standardised features lie from the principal directions.

        Args:
            pooled: (images, width) pooled features, on the CPU.

        Returns:
            The (images,) Euclidean distances from the directions' span.
        """
        standardised = (normalize(pooled) - self.mean) / self.scale
        return (standardised - standardised @ self.directions @ self.directions.T).norm(dim=1)

    def in_distribution(self, pooled: Tensor) -> Tensor:
        """Return whether each image is like the training images.

        Args:
            pooled: (images, width) pooled features, on any device.

        Returns:
            An (images,) boolean tensor on the CPU.
        """
        return self.distances(pooled.cpu()) <= self.limit

    def state(self) -> State:
        """Return the detector's tensors, under the names that they have in a model's file."""
        return {PREFIX + name: tensor for name, tensor in vars(self).items()}


def _distance_limit(distances: Tensor) -> Tensor:
    """Return a distance that a new image like these seldom exceeds.

    A new image exceeds the largest of ten one time in eleven, so a quantile alone fails on few
    images. A prediction bound for log-normal distances covers that case.
    """
    count = len(distances)
    if count < 3:
        return torch.tensor(math.inf)
    logs = distances.clamp_min(1e-12).log()
    spread = logs.std() * math.sqrt(1 + 1 / count)
    t_quantile = float(stdtrit(count - 1, _IN_DISTRIBUTION_SHARE))
    bound = (logs.mean() + t_quantile * spread).exp()
    return torch.maximum(bound, distances.quantile(_IN_DISTRIBUTION_SHARE))
