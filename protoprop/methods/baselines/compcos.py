"""CompCos (Mancini et al. 2021), in its closed-world form."""

from torch.nn.functional import normalize
from typing_extensions import override

from protoprop.methods.base import Classifier
from protoprop.methods.baselines.base import Baseline, PairLinear, mlp
from protoprop.settings import World
from protoprop.settings.methods import CompCosOptions


class CompCos(Baseline):
    """The method `compcos`, which compares images and pairs by their cosine in a shared space.

    An image is mapped there by an MLP, and a pair by a linear layer on its two vectors. It trains
    with the default loss, a cross-entropy over the seen pairs.
    """

    settings: CompCosOptions

    @override
    def build(self) -> None:
        super().build()
        settings = self.settings
        self.image = mlp(
            settings.backbone_dim,
            settings.baseline_hidden_dim,
            settings.baseline_dim,
            dropout=settings.baseline_dropout,
        )
        self.compose = PairLinear(self.vectors.shape[1], settings.baseline_dim)

    @override
    def classifier(self, world: World = "closed") -> Classifier:
        composed = normalize(self.compose(self.vectors, self.pairs(world)))
        scaled = composed / self.settings.compcos_temperature
        return lambda embeddings: normalize(embeddings) @ scaled.T
