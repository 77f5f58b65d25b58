"""Attributes as operators (Nagarajan and Grauman, 2018): a pair is M_a · o."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, triplet_margin_loss

from protoprop.methods.base import Classifier, Features, Losses, Targets
from protoprop.methods.baselines.base import Baseline, distances, random_other_label, triplet
from protoprop.settings import World
from protoprop.settings.methods import AttOpOptions

# Adam's steps do not depend on scale, so this gives the operators a tenth of the learning rate.
_OPERATOR_RATE = 0.1


class AttributeOperators(Baseline):
    settings: AttOpOptions

    def build(self) -> None:
        super().build()
        dim, width = self.settings.baseline_dim, self.vectors.shape[1]
        self.narrow = nn.Identity() if width == dim else nn.Linear(width, dim, bias=False)
        self.image = nn.Linear(self.settings.backbone_dim, dim)
        self.changes = nn.Parameter(torch.zeros(self.counts[0], dim, dim))
        self.auxiliary = nn.Linear(dim, sum(self.counts))

    def operators(self) -> Tensor:
        """(attributes, dim, dim), acting on row vectors. Each starts as the identity."""
        identity = torch.eye(self.changes.shape[1], device=self.changes.device)
        return identity.add(self.changes, alpha=_OPERATOR_RATE)

    def classifier(self, world: World = "closed") -> Classifier:
        pairs, grid = self.pairs(world), self._objects() @ self.operators()
        composed = _at(grid, pairs.attributes, pairs.objects)
        return lambda embeddings: -distances(embeddings, composed)

    def losses(self, features: Features, targets: Targets) -> Losses:
        settings, pairs, (_, attributes, objects) = self.settings, self.pairs(), targets
        images, operators, margin = self.embed(features), self.operators(), settings.triplet_margin
        grid = self._objects() @ operators
        far = distances(images, _at(grid, pairs.attributes, pairs.objects))
        own = _at(grid, attributes, objects)
        logits = self.auxiliary(own).split(self.counts, dim=1)
        auxiliary = cross_entropy(logits[0], attributes) + cross_entropy(logits[1], objects)

        # One partner for each attribute, so that its images share their matrix products.
        partner = random_other_label(
            torch.arange(self.counts[0], device=own.device), self.counts[0]
        )
        partners = operators.index_select(0, partner)
        swapped = swap(images, attributes, operators, partners)
        inverse = triplet_margin_loss(swapped, _at(grid, partner[attributes], objects), own, margin)
        gaps = (grid @ partners - grid.index_select(0, partner) @ operators).norm(dim=2)
        return {
            "triplet": triplet(far, targets.pairs, self.seen, margin),
            "auxiliary": (settings.attop_auxiliary, auxiliary),
            "inverse": (settings.attop_inverse, inverse),
            "commutative": (settings.attop_commutative, _at(gaps, attributes, objects).mean()),
        }

    def _objects(self) -> Tensor:
        return self.narrow(self.vectors[self.counts[0] :])


def swap(images: Tensor, attributes: Tensor, operators: Tensor, partners: Tensor) -> Tensor:
    """M_a' M_a⁻¹ f(x): each image with its attribute undone, and that one's partner applied."""
    order = attributes.argsort(stable=True)
    groups = images[order].split(attributes.bincount(minlength=len(operators)).tolist())
    swapped = [
        torch.linalg.solve_ex(operator, group, left=False).result @ partner
        for group, operator, partner in zip(groups, operators, partners, strict=True)
        if len(group)
    ]
    return torch.cat(swapped)[order.argsort()]


def _at(grid: Tensor, attributes: Tensor, objects: Tensor) -> Tensor:
    """Of (attributes, objects, ...). Plain indexing would add gradients in no fixed order."""
    return grid.flatten(0, 1).index_select(0, attributes * grid.shape[1] + objects)
