"""SymNet (Li et al., 2020): an image barely moves when an attribute that it has is added."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear, logsigmoid

from protoprop.methods.base import Classifier, Features, Losses, Targets
from protoprop.methods.baselines.base import Baseline, mlp, random_other_label
from protoprop.settings import World
from protoprop.settings.methods import SymNetOptions


class Transformation(nn.Module):
    """The coupling or the decoupling network: the attribute gates the image, then joins it."""

    def __init__(self, width: int, dim: int, hidden: int) -> None:
        super().__init__()
        self.attention, self.attribute = mlp(width, hidden, dim), nn.Linear(width, hidden)
        self.image, self.out = nn.Linear(dim, hidden, bias=False), nn.Linear(hidden, dim)

    def forward(self, images: Tensor, vectors: Tensor, attributes: Tensor) -> Tensor:
        """images: (batch, dim). attributes: a row of `vectors` for each."""
        gates = 1 + self.attention(vectors).sigmoid()
        gated = self.image(images * gates.index_select(0, attributes))
        return self.out((gated + self.attribute(vectors).index_select(0, attributes)).relu())

    def moves(self, images: Tensor, vectors: Tensor) -> Tensor:
        """How far each of `vectors` moves each image: (batch, attributes)."""
        gated = images[:, None] * (1 + self.attention(vectors).sigmoid())
        moved = self.out((linear(gated, self.image.weight) + self.attribute(vectors)).relu())
        return (moved - images[:, None]).norm(dim=2)


class SymNet(Baseline):
    settings: SymNetOptions
    tunes_words = False

    def build(self) -> None:
        super().build()
        dim, hidden = self.settings.baseline_dim, self.settings.baseline_hidden_dim
        self.image = nn.Linear(self.settings.backbone_dim, dim)
        self.couple = Transformation(self.vectors.shape[1], dim, hidden)
        self.decouple = Transformation(self.vectors.shape[1], dim, hidden)
        self.attributes, self.objects = (mlp(dim, hidden, count) for count in self.counts)

    def embed(self, features: Features) -> Tensor:
        """Each attribute's relative moving distance, then the objects' log-probabilities."""
        images, vectors = super().embed(features), self.vectors[: self.counts[0]]
        relative = self.decouple.moves(images, vectors) - self.couple.moves(images, vectors)
        return torch.cat([relative, self.objects(images).log_softmax(dim=1)], dim=1)

    def classifier(self, world: World = "closed") -> Classifier:
        def classify(embeddings: Tensor) -> Tensor:
            relative, objects = embeddings.split(self.counts, dim=1)
            attributes = logsigmoid(self.settings.symnet_sharpness * relative)
            return self.pairs(world).add(torch.cat([attributes, objects], dim=1))

        return classify

    def losses(self, features: Features, targets: Targets) -> Losses:
        """f has the attribute i and lacks j."""
        settings, vectors = self.settings, self.vectors[: self.counts[0]]
        f, i = super().embed(features), targets.attributes
        j = random_other_label(i, self.counts[0])

        def through(network: Transformation, *cases: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
            images, attributes = map(torch.cat, zip(*cases, strict=True))
            return network(images, vectors, attributes).chunk(len(cases))

        add_i, add_j = through(self.couple, (f, i), (f, j))
        cut_i, cut_j = through(self.decouple, (f, i), (f, j))
        add_cut = through(self.decouple, (add_i, i), (add_j, j), (add_i, j))
        cut_add = through(self.couple, (cut_j, j), (cut_i, i), (cut_j, i))
        closure = _apart(add_cut[0], cut_i) + _apart(cut_add[0], add_j)
        invertibility = _apart(add_cut[1], f) + _apart(cut_add[1], f)
        commutativity = _apart(add_cut[2], cut_add[2])

        still = _apart(f, add_i), _apart(f, cut_j)
        moved = _apart(f, cut_i), _apart(f, add_j)
        hinges = (torch.stack(still) - torch.stack(moved) + settings.triplet_margin).relu()
        attribute = cross_entropy(self.attributes(torch.cat([f, add_j])), torch.cat([i, j]))
        obj = cross_entropy(self.objects(torch.cat([f, cut_i, add_j])), targets.objects.repeat(3))
        return {
            "symmetry": (settings.symnet_symmetry, (still[0] + still[1]).mean()),
            "axioms": (settings.symnet_axioms, (closure + invertibility + commutativity).mean()),
            "attribute": attribute,
            "object": (settings.symnet_object, obj),
            "triplet": (settings.symnet_triplet, hinges.sum(dim=0).mean()),
        }


def _apart(first: Tensor, second: Tensor) -> Tensor:
    return (first - second).norm(dim=1)
