"""Attributes as operators (Nagarajan and Grauman 2018), in which a pair is embedded as M_a · o."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, triplet_margin_loss
from typing_extensions import override

from protoprop.methods.base import Classifier, Features, Losses, Targets
from protoprop.methods.baselines.base import (
    Baseline,
    euclidean_distances,
    random_other_label,
    triplet_loss,
)
from protoprop.settings import World
from protoprop.settings.methods import AttOpOptions

# Adam's steps do not depend on scale, so this gives the operators a tenth of the learning rate.
_OPERATOR_RATE = 0.1


class AttributeOperators(Baseline):
    """The method `attop`, in which an attribute is a matrix M_a that transforms an object's vector.

    A pair's score is minus the distance between M_a · o and a linear map of the image.

    Attributes:
        narrow: The map from the objects' vectors to `baseline_dim`.
        changes: Each operator's learned difference from the identity, (attributes, dim, dim).
        auxiliary: The classifier that reads the attribute and the object from a composed pair.
    """

    settings: AttOpOptions

    @override
    def build(self) -> None:
        super().build()
        dim = self.settings.baseline_dim
        vector_dim = self.vectors.shape[1]
        self.narrow = nn.Identity() if vector_dim == dim else nn.Linear(vector_dim, dim, bias=False)
        self.image = nn.Linear(self.settings.backbone_dim, dim)
        self.changes = nn.Parameter(torch.zeros(self.label_counts[0], dim, dim))
        self.auxiliary = nn.Linear(dim, sum(self.label_counts))

    def operators(self) -> Tensor:
        """Return the matrices M_a, of shape (attributes, dim, dim).

        They act on row vectors, and each starts as the identity.
        """
        identity = torch.eye(self.changes.shape[1], device=self.changes.device)
        return identity.add(self.changes, alpha=_OPERATOR_RATE)

    @override
    def classifier(self, world: World = "closed") -> Classifier:
        pairs = self.pairs(world)
        grid = self._object_vectors() @ self.operators()
        composed = _select_pairs(grid, pairs.attributes, pairs.objects)
        return lambda embeddings: -euclidean_distances(embeddings, composed)

    @override
    def losses(self, features: Features, targets: Targets) -> Losses:
        """Return the triplet loss, and the auxiliary, inverse and commutative regularisers."""
        settings = self.settings
        margin = settings.triplet_margin
        pairs = self.pairs()
        attributes, objects = targets.attributes, targets.objects
        images = self.embed(features)
        operators = self.operators()
        grid = self._object_vectors() @ operators  # (attributes, objects, dim)
        pair_distances = euclidean_distances(
            images, _select_pairs(grid, pairs.attributes, pairs.objects)
        )

        # A composed pair must still tell its attribute and its object.
        true_pairs = _select_pairs(grid, attributes, objects)
        attribute_logits, object_logits = self.auxiliary(true_pairs).split(self.label_counts, dim=1)
        auxiliary = cross_entropy(attribute_logits, attributes) + cross_entropy(
            object_logits, objects
        )

        # An image whose attribute is swapped for a partner must lie near the partner's pair. There
        # is one partner for each attribute, so that its images share their matrix products.
        attribute_count = self.label_counts[0]
        partners = random_other_label(
            torch.arange(attribute_count, device=true_pairs.device), attribute_count
        )
        partner_operators = operators.index_select(0, partners)
        swapped = swap_attributes(images, attributes, operators, partner_operators)
        partner_pairs = _select_pairs(grid, partners[attributes], objects)
        inverse = triplet_margin_loss(swapped, partner_pairs, true_pairs, margin)

        # The order in which an attribute and its partner are applied must not matter.
        partner_last = grid @ partner_operators
        partner_first = grid.index_select(0, partners) @ operators
        gaps = (partner_last - partner_first).norm(dim=2)
        return {
            "triplet": triplet_loss(pair_distances, targets.pairs, self.seen, margin),
            "auxiliary": (settings.attop_auxiliary, auxiliary),
            "inverse": (settings.attop_inverse, inverse),
            "commutative": (
                settings.attop_commutative,
                _select_pairs(gaps, attributes, objects).mean(),
            ),
        }

    def _object_vectors(self) -> Tensor:
        return self.narrow(self.vectors[self.label_counts[0] :])


def swap_attributes(
    images: Tensor, attributes: Tensor, operators: Tensor, partner_operators: Tensor
) -> Tensor:
    """Undo each image's attribute a and apply its partner a', which gives M_a' M_a⁻¹ f(x).

    Args:
        images: The image embeddings f(x), of shape (batch, dim).
        attributes: Each image's attribute, of shape (batch,).
        operators: Each attribute's matrix M_a, of shape (attributes, dim, dim).
        partner_operators: For each attribute, its partner's matrix M_a', in the same shape.

    Returns:
        The transformed embeddings, of shape (batch, dim).
    """
    order = attributes.argsort(stable=True)
    images_per_attribute = attributes.bincount(minlength=len(operators)).tolist()
    by_attribute = images[order].split(images_per_attribute)
    swapped = [
        torch.linalg.solve_ex(operator, embeddings, left=False).result @ partner_operator
        for embeddings, operator, partner_operator in zip(
            by_attribute, operators, partner_operators, strict=True
        )
        if len(embeddings)
    ]
    return torch.cat(swapped)[order.argsort()]


def _select_pairs(grid: Tensor, attributes: Tensor, objects: Tensor) -> Tensor:
    """Return `grid[attributes, objects]`, with gradients that are added in a fixed order."""
    return grid.flatten(0, 1).index_select(0, attributes * grid.shape[1] + objects)
