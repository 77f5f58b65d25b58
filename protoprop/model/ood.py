"""Out-of-distribution detection: whether an image is like those that a model was trained on.

A softmax must put its mass somewhere, so a landscape can be a watch at 96%. Training images' pooled
features lie near a few directions, and other images' do not.
"""

import math
from dataclasses import dataclass

import torch
from scipy.special import stdtrit
from torch import Tensor
from torch.nn.functional import normalize

from protoprop.backbones.weights import State

PREFIX = "familiarity:"
SAMPLE = 1024  # images that it is fitted on
_DIRECTIONS = 64
_IN_DISTRIBUTION_SHARE = 0.995  # of images like the held-out ones


@dataclass(frozen=True)
class OodDetector:
    """directions: (width, directions). limit: on the distance from what they span."""

    mean: Tensor
    scale: Tensor
    directions: Tensor
    limit: Tensor

    @classmethod
    def fitted(cls, trained: Tensor, held_out: Tensor) -> "OodDetector":
        """Both are (images, width) pooled features."""
        trained = normalize(trained)  # or a faint image would pass for an average one
        mean, spread = trained.mean(dim=0), trained.std(dim=0, correction=0)
        scale = spread + 0.1 * spread.mean() + 1e-12  # a dead unit must not outweigh the rest
        standard = (trained - mean) / scale
        # From the images' products, as there are fewer of them than of features.
        mixtures = torch.linalg.eigh(standard @ standard.T).eigenvectors
        count = min(_DIRECTIONS, max(1, min(standard.shape) // 4))
        directions = torch.linalg.qr(standard.T @ mixtures[:, -count:]).Q
        distances = cls(mean, scale, directions, torch.empty(0)).distances(held_out)
        return cls(mean, scale, directions, _limit(distances))

    def distances(self, pooled: Tensor) -> Tensor:
        standard = (normalize(pooled) - self.mean) / self.scale
        return (standard - standard @ self.directions @ self.directions.T).norm(dim=1)

    def in_distribution(self, pooled: Tensor) -> Tensor:
        return self.distances(pooled.cpu()) <= self.limit

    def state(self) -> State:
        return {PREFIX + name: tensor for name, tensor in vars(self).items()}


def _limit(distances: Tensor) -> Tensor:
    """Return a distance that a new image like these seldom exceeds.

    A new image exceeds the largest of ten one time in eleven, so a quantile alone fails on few
    images. A prediction bound for log-normal distances covers that case.
    """
    count, logs = len(distances), distances.clamp_min(1e-12).log()
    if count < 3:
        return torch.tensor(math.inf)
    spread = logs.std() * math.sqrt(1 + 1 / count)
    bound = (logs.mean() + float(stdtrit(count - 1, _IN_DISTRIBUTION_SHARE)) * spread).exp()
    return torch.maximum(bound, distances.quantile(_IN_DISTRIBUTION_SHARE))
