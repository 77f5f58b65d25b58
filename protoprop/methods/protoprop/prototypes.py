"""Local prototypes with softmax pooling (section 3.1 and figure 2 of the paper)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, normalize

from protoprop.support.linear import Linear


@dataclass(frozen=True)
class PrototypeMatch:
    """The comparison of a batch's patches with one head's prototypes, at one scale.

    Args:
        patches: The projected patches x_ij, of shape (batch, patches, dim).
        prototypes: The prototypes p_k, of shape (classes, dim).
        dots: Their dot products, of shape (batch, patches, classes).
        similarity: The similarity function: "dot", "cosine", or "l2" for minus the squared
            distance.
    """

    patches: Tensor
    prototypes: Tensor
    dots: Tensor
    similarity: str

    @cached_property
    def similarities(self) -> Tensor:
        """The similarity ⟨x_ij, p_k⟩ of each patch and prototype, (batch, patches, classes)."""
        if self.similarity == "cosine":
            return normalize(self.patches, dim=-1) @ normalize(self.prototypes, dim=-1).T
        return self.dots if self.similarity == "dot" else -self.distances()

    def max_scores(self) -> Tensor:
        """Return the paper's score s: each class's best patch similarity, (batch, classes)."""
        return self.similarities.max(dim=1).values

    @cached_property
    def pooled_scores(self) -> Tensor:
        """The authors' code's score: each class's similarity to its z_k, (batch, classes)."""
        weights = self.similarities.softmax(dim=1)
        if self.similarity == "dot":  # A dot product is linear, so the patches need not be pooled.
            return (weights * self.dots).sum(dim=1)
        pooled = weights.transpose(1, 2) @ self.patches
        if self.similarity == "cosine":
            return cosine_similarity(pooled, self.prototypes, dim=-1)
        return -(pooled - self.prototypes).square().sum(dim=-1)

    @property
    def signed_scores(self) -> Tensor:
        """The pooled scores for the authors' Clst and Sep, in a form that can be above 0."""
        if self.similarity != "l2":
            return self.pooled_scores
        # Those costs floor the scores at 0, and an "l2" similarity is never above 0. So the pooled
        # patch's dot product stands in.
        return (self.similarities.softmax(dim=1) * self.dots).sum(dim=1)

    def pool(self, classes: Tensor) -> Tensor:
        """Compute z_k of figure 2: the patches' mean, weighted by the softmax of their similarity.

        Args:
            classes: For each image, the class k whose prototype gives the weights. Shape (batch,).

        Returns:
            The pooled patches, of shape (batch, dim).
        """
        index = classes[:, None, None].expand(-1, self.patches.shape[1], 1)
        weights = self.similarities.gather(2, index).softmax(dim=1)
        return (weights * self.patches).sum(dim=1)

    def distances(self) -> Tensor:
        """Return ‖z - p‖² of eq. 2 for each patch and prototype, (batch, patches, classes)."""
        patch_squares = self.patches.square()
        prototype_squares = self.prototypes.square()
        return (
            patch_squares.sum(dim=-1, keepdim=True) - 2 * self.dots + prototype_squares.sum(dim=-1)
        )


class PrototypeLayer(nn.Module):
    """One learned prototype for each class, which is compared with every patch of a feature map.

    The layer may serve several heads. Each head has its own projection of the patches, and all the
    projections are computed in one matrix product.

    Args:
        channels: The number of channels in the feature map.
        dim: The width of a prototype, and of a projected patch.
        classes_per_head: Each head's number of classes.
        similarity: The similarity function: "dot", "cosine" or "l2".
        initial_std: The standard deviation of the prototypes' normal initialisation. With None
            they start uniform in [0, 1), as in the authors' code.
    """

    def __init__(
        self,
        channels: int,
        dim: int,
        classes_per_head: Sequence[int],
        similarity: str,
        initial_std: float | None = None,
    ) -> None:
        super().__init__()
        self.classes_per_head = list(classes_per_head)
        class_count = sum(classes_per_head)
        width = dim * len(classes_per_head)
        # This is a 1×1 convolution, applied to the patches as the rows of a matrix.
        self.project = nn.Sequential(Linear(channels, width), nn.ReLU(), nn.BatchNorm1d(width))
        if initial_std:
            self.prototypes = nn.Parameter(initial_std * torch.randn(class_count, dim))
        else:
            self.prototypes = nn.Parameter(torch.rand(class_count, dim))
        self.similarity = similarity

    def forward(self, feature_map: Tensor) -> list[PrototypeMatch]:
        """Project the patches of a feature map, and compare them with the prototypes.

        Args:
            feature_map: Shape (batch, channels, height, width).

        Returns:
            A match for each head, with height × width patches.
        """
        rows = feature_map.permute(0, 2, 3, 1).flatten(0, 2)
        projected = self.project(rows).unflatten(0, (feature_map.shape[0], -1))
        patches_by_head = projected.chunk(len(self.classes_per_head), dim=2)
        prototypes_by_head = self.prototypes.split(self.classes_per_head)
        return [
            PrototypeMatch(patches, prototypes, patches @ prototypes.T, self.similarity)
            for patches, prototypes in zip(patches_by_head, prototypes_by_head, strict=True)
        ]
