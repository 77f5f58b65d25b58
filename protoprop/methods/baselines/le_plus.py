"""LabelEmbed+ (Nagarajan and Grauman 2018), which embeds images and pairs in one space."""

from torch import nn
from typing_extensions import override

from protoprop.methods.base import Classifier, Features, Losses, Targets
from protoprop.methods.baselines.base import Baseline, PairLinear, euclidean_distances, triplet_loss
from protoprop.settings import World
from protoprop.settings.methods import LePlusOptions


class LabelEmbedPlus(Baseline):
    """The method `le_plus`, which scores a pair by minus its distance from the image.

    An image is embedded by a linear layer, and a pair by a two-layer MLP on its two vectors.
    """

    settings: LePlusOptions

    @override
    def build(self) -> None:
        super().build()
        dim = self.settings.baseline_dim
        hidden_dim = self.settings.baseline_hidden_dim
        self.image = nn.Linear(self.settings.backbone_dim, dim)
        self.join = PairLinear(self.vectors.shape[1], hidden_dim)
        self.compose = nn.Linear(hidden_dim, dim)

    @override
    def classifier(self, world: World = "closed") -> Classifier:
        composed = self.compose(self.join(self.vectors, self.pairs(world)).relu())
        return lambda embeddings: -euclidean_distances(embeddings, composed)

    @override
    def losses(self, features: Features, targets: Targets) -> Losses:
        """Return the triplet loss, with the other seen pairs as negatives."""
        pair_distances = -self.classifier()(self.embed(features))
        margin = self.settings.triplet_margin
        return {"triplet": triplet_loss(pair_distances, targets.pairs, self.seen, margin)}
