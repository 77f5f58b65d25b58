"""A linear classifier for attributes and one for objects; a pair scores their product."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from protoprop.methods.base import Classifier, Features, Losses, Model, Targets
from protoprop.settings import World
from protoprop.settings.methods import IndependentOptions


class Independent(Model):
    settings: IndependentOptions
    capturable = handles_groups = True

    def build(self) -> None:
        self.attributes = nn.Linear(self.settings.backbone_dim, len(self.vocabulary.attributes))
        self.objects = nn.Linear(self.settings.backbone_dim, len(self.vocabulary.objects))
        self._sizes = [len(group.vocabulary.attributes) for group in self.vocabulary.columns]

    def classifier(self, world: World = "closed") -> Classifier:
        def classify(embeddings: Tensor) -> Tensor:
            heads = *self.attributes(embeddings).split(self._sizes, dim=1), self.objects(embeddings)
            return self.pairs(world).add(torch.cat([h.log_softmax(dim=1) for h in heads], dim=1))

        return classify

    def losses(self, features: Features, targets: Targets) -> Losses:
        embeddings, smoothing = self.embed(features), self.settings.label_smoothing
        attributes = self.attributes(embeddings).split(self._sizes, dim=1)
        objects = cross_entropy(
            self.objects(embeddings), targets.objects, label_smoothing=smoothing
        )
        return {
            "attribute": (0.5, self.attribute_loss(attributes, targets)),
            "object": (0.5, objects),
        }
