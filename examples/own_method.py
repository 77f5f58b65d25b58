"""A method of your own: pairs are composed from learned attribute and object vectors.

python search/run.py --space examples/own_method.yaml --test
"""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from protoprop import Model, option
from protoprop.methods.base import Classifier, Features, Losses, Targets, World


class MyMethod(Model):
    """Score a pair by the cosine of the image's embedding and the pair's composed vector."""

    class Options:
        """Settings of its own, which a space file can search like any other."""

        compose: Literal["sum", "product"] = "sum"
        sharpness: float = option(10.0, above=0)
        lambda_overlap: float = option(0.1, low=0)

    def build(self) -> None:
        """Make a learned vector for each attribute and each object."""
        dim = self.settings.backbone_dim
        self.attributes = nn.Parameter(torch.randn(len(self.vocabulary.attributes), dim))
        self.objects = nn.Parameter(torch.randn(len(self.vocabulary.objects), dim))

    def embed(self, features: Features) -> Tensor:
        """Embed features.pooled, which is (batch, width). The patches are in features.maps."""
        return normalize(self.project(features.pooled), dim=1)

    def classifier(self, world: World = "closed") -> Classifier:
        """Return a function from embeddings to the scores of the world's pairs."""
        pairs = self.pairs(world)
        attributes, objects = self.attributes[pairs.attributes], self.objects[pairs.objects]
        composed = attributes + objects if self.settings.compose == "sum" else attributes * objects
        return lambda embeddings: self.settings.sharpness * embeddings @ normalize(composed).T

    def losses(self, features: Features, targets: Targets) -> Losses:
        """Return each loss as a scalar, or a weight and a scalar. All are charted by name."""
        scores = self.classifier()(self.embed(features))
        overlap = (normalize(self.attributes) @ normalize(self.objects).T).square().mean()
        return {
            "composition": self.pair_loss(scores, targets),
            "overlap": (self.settings.lambda_overlap, overlap),
        }
