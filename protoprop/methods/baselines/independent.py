"""The simplest baseline, with one linear classifier for attributes and another for objects."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from typing_extensions import override

from protoprop.methods.base import Classifier, Features, Losses, Model, Targets
from protoprop.settings import World
from protoprop.settings.methods import IndependentOptions


class Independent(Model):
    """The method `independent`, which scores a pair by log p(attribute) + log p(object).

    Each attribute column has a softmax of its own.
    """

    settings: IndependentOptions
    capturable = True
    handles_groups = True

    @override
    def build(self) -> None:
        self.attributes = nn.Linear(self.settings.backbone_dim, len(self.vocabulary.attributes))
        self.objects = nn.Linear(self.settings.backbone_dim, len(self.vocabulary.objects))
        self._attributes_per_column = [
            len(column.vocabulary.attributes) for column in self.vocabulary.columns
        ]

    @override
    def classifier(self, world: World = "closed") -> Classifier:
        def classify(embeddings: Tensor) -> Tensor:
            logits_by_head = [*self._attribute_logits(embeddings), self.objects(embeddings)]
            log_probabilities = [logits.log_softmax(dim=1) for logits in logits_by_head]
            return self.pairs(world).add(torch.cat(log_probabilities, dim=1))

        return classify

    @override
    def losses(self, features: Features, targets: Targets) -> Losses:
        """Return the cross-entropies of the two classifiers, with a weight of 1/2 each."""
        embeddings = self.embed(features)
        attribute_logits = self._attribute_logits(embeddings)
        object_loss = cross_entropy(
            self.objects(embeddings), targets.objects, label_smoothing=self.settings.label_smoothing
        )
        return {
            "attribute": (0.5, self.attribute_loss(attribute_logits, targets)),
            "object": (0.5, object_loss),
        }

    def _attribute_logits(self, embeddings: Tensor) -> tuple[Tensor, ...]:
        """Return the logits of each attribute column, (batch, the column's attributes)."""
        return self.attributes(embeddings).split(self._attributes_per_column, dim=1)
