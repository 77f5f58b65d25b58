"""LabelEmbed+ (Nagarajan and Grauman, 2018): images and pairs are embedded in one space."""

from torch import nn

from protoprop.methods.base import Classifier, Features, Losses, Targets
from protoprop.methods.baselines.base import Baseline, PairLinear, distances, triplet
from protoprop.settings import World
from protoprop.settings.methods import LePlusOptions


class LabelEmbedPlus(Baseline):
    settings: LePlusOptions

    def build(self) -> None:
        super().build()
        dim, hidden = self.settings.baseline_dim, self.settings.baseline_hidden_dim
        self.image = nn.Linear(self.settings.backbone_dim, dim)
        self.join, self.compose = PairLinear(self.vectors.shape[1], hidden), nn.Linear(hidden, dim)

    def classifier(self, world: World = "closed") -> Classifier:
        composed = self.compose(self.join(self.vectors, self.pairs(world)).relu())
        return lambda embeddings: -distances(embeddings, composed)

    def losses(self, features: Features, targets: Targets) -> Losses:
        far = -self.classifier()(self.embed(features))
        return {"triplet": triplet(far, targets.pairs, self.seen, self.settings.triplet_margin)}
