"""The causal view (Atzmon et al., 2020): which attribute and object would have caused the image?"""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot

from protoprop.methods.base import Classifier, Features, Losses, Targets
from protoprop.methods.baselines.base import Baseline, PairLinear, mlp, squared_distances, triplet
from protoprop.settings import World
from protoprop.settings.methods import CausalOptions


class Causal(Baseline):
    """`vectors` are the prototypes h_a and h_o of the core features."""

    settings: CausalOptions

    def build(self) -> None:
        super().build()
        dim, hidden = self.settings.baseline_dim, self.settings.baseline_hidden_dim
        self.image = nn.Linear(self.settings.backbone_dim, dim)
        self.infer_attribute, self.infer_object = mlp(dim, hidden, dim), mlp(dim, hidden, dim)
        self.join, self.generate = PairLinear(dim, hidden), nn.Linear(hidden, dim)
        self.read_core, self.read_image = (nn.Linear(dim, sum(self.counts)) for _ in range(2))

    def embed(self, features: Features) -> Tensor:
        """The image x, and the core features inferred from it: (batch, 3, dim)."""
        x = super().embed(features)
        return torch.stack([x, self.infer_attribute(x), self.infer_object(x)], dim=1)

    def classifier(self, world: World = "closed") -> Classifier:
        pairs, generated = self.pairs(world), self._generated(world)

        def classify(embeddings: Tensor) -> Tensor:
            image, *cores = self._distances(embeddings, generated)
            return -image - pairs.add(torch.cat(cores, dim=1))

        return classify

    def losses(self, features: Features, targets: Targets) -> Losses:
        settings, embeddings = self.settings, self.embed(features)
        generated, margin = self._generated("closed"), settings.triplet_margin
        image, *cores = self._distances(embeddings, generated)
        labels = targets.attributes, targets.objects
        data = [
            triplet(far, own, torch.ones_like(far[0], dtype=torch.bool), margin)
            for far, own in zip(cores, labels, strict=True)
        ]

        # A prototype, and an image generated from it, must still tell its label.
        ends = self.pairs().ends[:, targets.pairs]
        read = self.read_core(self.vectors).index_select(0, ends.flatten()).chunk(2)
        both = self.read_image(generated).index_select(0, targets.pairs)
        invertible = [
            cross_entropy(logits.split(self.counts, dim=1)[side], labels[side])
            for side in (0, 1)
            for logits in (read[side], both)
        ]

        _, attribute, obj = embeddings.unbind(1)
        a, o = (one_hot(own, n).float() for own, n in zip(labels, self.counts, strict=True))
        of_labels = conditional_hsic(attribute, o, a).maximum(conditional_hsic(obj, a, o))
        of_cores = conditional_hsic(attribute, obj, a).maximum(conditional_hsic(attribute, obj, o))
        return {
            "attribute": data[0],
            "object": data[1],
            "triplet": (settings.causal_triplet, triplet(image, targets.pairs, self.seen, margin)),
            "invertibility": (settings.causal_invertibility, torch.stack(invertible).sum()),
            "hsic": (settings.causal_independence, of_labels + of_cores),
        }

    def _generated(self, world: World) -> Tensor:
        """g(h_a, h_o): the image that each pair would cause."""
        return self.generate(self.join(self.vectors, self.pairs(world)).relu())

    def _distances(self, embeddings: Tensor, generated: Tensor) -> list[Tensor]:
        """Squared: to each pair's image, each attribute's prototype and each object's."""
        centres = generated, *self.vectors.split(self.counts)
        return list(map(squared_distances, embeddings.unbind(1), centres))


def conditional_hsic(u: Tensor, v: Tensor, given: Tensor) -> Tensor:
    """HSIC(U, V) with linear kernels within each class, as a mean over those of two images or more.

    given: (batch, classes), one-hot.
    """
    sizes = given.sum(dim=0)
    u, v = (points - given @ ((given / sizes.clamp_min(1)).T @ points) for points in (u, v))
    weights = (given / (sizes - 1).clamp_min(1).square()) @ given.T
    return ((u @ u.T) * (v @ v.T) * weights).sum() / (sizes > 1).sum().clamp_min(1)
