"""Local prototypes with softmax pooling (section 3.1, figure 2)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, normalize

from protoprop.support.linear import Linear


@dataclass(frozen=True)
class Match:
    """A batch's patches against one layer's prototypes.

    patches: (batch, patches, dim). prototypes: (classes, dim).
    dots: (batch, patches, classes).
    """

    patches: Tensor
    prototypes: Tensor
    dots: Tensor
    kind: str

    @cached_property
    def similarities(self) -> Tensor:
        if self.kind == "cosine":
            return normalize(self.patches, dim=-1) @ normalize(self.prototypes, dim=-1).T
        return self.dots if self.kind == "dot" else -self.distances()

    def max_scores(self) -> Tensor:
        """The paper's compatibility score: each class's best patch."""
        return self.similarities.max(dim=1).values

    @cached_property
    def pooled_scores(self) -> Tensor:
        """The authors' code's score: each class's similarity to its own softmax-pooled patch."""
        weights = self.similarities.softmax(dim=1)
        if self.kind == "dot":  # linear, so the patches need not be pooled
            return (weights * self.dots).sum(dim=1)
        pooled = weights.transpose(1, 2) @ self.patches
        if self.kind == "cosine":
            return cosine_similarity(pooled, self.prototypes, dim=-1)
        return -(pooled - self.prototypes).square().sum(dim=-1)

    @property
    def signed_scores(self) -> Tensor:
        """The pooled scores, on which the authors' Clst and Sep are floored at 0.

        An `l2` similarity is never above 0, so there the pooled patch's dot product stands in.
        """
        if self.kind != "l2":
            return self.pooled_scores
        return (self.similarities.softmax(dim=1) * self.dots).sum(dim=1)

    def pool(self, classes: Tensor) -> Tensor:
        """z_k of figure 2 for one class an image: (batch, dim)."""
        column = classes[:, None, None].expand(-1, self.patches.shape[1], 1)
        return (self.similarities.gather(2, column).softmax(dim=1) * self.patches).sum(dim=1)

    def distances(self) -> Tensor:
        """‖z - p‖², from the dot products at hand."""
        patches, prototypes = self.patches.square(), self.prototypes.square()
        return patches.sum(dim=-1, keepdim=True) - 2 * self.dots + prototypes.sum(dim=-1)


class PrototypeLayer(nn.Module):
    """One prototype a class, compared with every patch of a feature map.

    It may serve several heads. Each has its own projection, and all are computed in one product.
    """

    def __init__(
        self,
        channels: int,
        dim: int,
        heads: Sequence[int],
        similarity: str,
        spread: float | None = None,
    ) -> None:
        """heads: each one's number of classes.

        spread: the prototypes' standard deviation at the start; None for uniform in [0, 1).
        """
        super().__init__()
        self.heads, classes, width = list(heads), sum(heads), dim * len(heads)
        # A 1×1 convolution, applied to the patches as rows.
        self.project = nn.Sequential(Linear(channels, width), nn.ReLU(), nn.BatchNorm1d(width))
        start = spread * torch.randn(classes, dim) if spread else torch.rand(classes, dim)
        self.prototypes = nn.Parameter(start)
        self.similarity = similarity

    def forward(self, feature_map: Tensor) -> list[Match]:
        rows = feature_map.permute(0, 2, 3, 1).flatten(0, 2)
        patches = self.project(rows).unflatten(0, (feature_map.shape[0], -1))
        parts = zip(
            patches.chunk(len(self.heads), 2), self.prototypes.split(self.heads), strict=True
        )
        return [Match(own, kinds, own @ kinds.T, self.similarity) for own, kinds in parts]
