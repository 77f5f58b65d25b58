"""CompCos (Mancini et al., 2021), as for the closed world: cosines in a shared space."""

from torch.nn.functional import normalize

from protoprop.methods.base import Classifier
from protoprop.methods.baselines.base import Baseline, PairLinear, mlp
from protoprop.settings import World
from protoprop.settings.methods import CompCosOptions


class CompCos(Baseline):
    settings: CompCosOptions

    def build(self) -> None:
        super().build()
        settings = self.settings
        widths = settings.backbone_dim, settings.baseline_hidden_dim, settings.baseline_dim
        self.image = mlp(*widths, dropout=settings.baseline_dropout)
        self.compose = PairLinear(self.vectors.shape[1], settings.baseline_dim)

    def classifier(self, world: World = "closed") -> Classifier:
        composed = normalize(self.compose(self.vectors, self.pairs(world)))
        scaled = composed / self.settings.compcos_temperature
        return lambda embeddings: normalize(embeddings) @ scaled.T
