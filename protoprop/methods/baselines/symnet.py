"""SymNet (Li et al. 2020), in which adding an attribute barely moves an image that has it."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear, logsigmoid
from typing_extensions import override

from protoprop.methods.base import Classifier, Features, Losses, Targets
from protoprop.methods.baselines.base import Baseline, mlp, random_other_label
from protoprop.settings import World
from protoprop.settings.methods import SymNetOptions


class Transformation(nn.Module):
    """A network that adds an attribute to an image (coupling), or removes one (decoupling).

    The attribute's vector first gates the image's embedding, and is then joined to it in an MLP.

    Args:
        vector_dim: The width of an attribute's vector.
        dim: The width of an image's embedding.
        hidden_dim: The width of the hidden layers.
    """

    def __init__(self, vector_dim: int, dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.attention = mlp(vector_dim, hidden_dim, dim)
        self.attribute = nn.Linear(vector_dim, hidden_dim)
        self.image = nn.Linear(dim, hidden_dim, bias=False)
        self.out = nn.Linear(hidden_dim, dim)

    def forward(self, images: Tensor, vectors: Tensor, attributes: Tensor) -> Tensor:
        """Transform each image by one attribute.

        Args:
            images: Embeddings of shape (batch, dim).
            vectors: All the attributes' vectors, of shape (attributes, vector_dim).
            attributes: For each image, the row of `vectors` to apply. Shape (batch,).

        Returns:
            The transformed embeddings, of shape (batch, dim).
        """
        gates = 1 + self.attention(vectors).sigmoid()
        gated = self.image(images * gates.index_select(0, attributes))
        return self.out((gated + self.attribute(vectors).index_select(0, attributes)).relu())

    def moving_distances(self, images: Tensor, vectors: Tensor) -> Tensor:
        """Measure how far each attribute's transformation moves each image.

        Args:
            images: Embeddings of shape (batch, dim).
            vectors: All the attributes' vectors, of shape (attributes, vector_dim).

        Returns:
            Euclidean distances of shape (batch, attributes).
        """
        gated = images[:, None] * (1 + self.attention(vectors).sigmoid())
        moved = self.out((linear(gated, self.image.weight) + self.attribute(vectors)).relu())
        return (moved - images[:, None]).norm(dim=2)


class SymNet(Baseline):
    """The method `symnet`, which scores a pair by log p(attribute) + log p(object).

    p(attribute) is the sigmoid of the relative moving distance: how much further the image moves
    when the attribute is removed than when it is added.

    Attributes:
        couple: The network that adds an attribute.
        decouple: The network that removes an attribute.
        attributes: An attribute classifier, which only a loss uses.
        objects: The object classifier.
    """

    settings: SymNetOptions
    tunes_words = False

    @override
    def build(self) -> None:
        super().build()
        dim = self.settings.baseline_dim
        hidden_dim = self.settings.baseline_hidden_dim
        attribute_count, object_count = self.label_counts
        self.image = nn.Linear(self.settings.backbone_dim, dim)
        self.couple = Transformation(self.vectors.shape[1], dim, hidden_dim)
        self.decouple = Transformation(self.vectors.shape[1], dim, hidden_dim)
        self.attributes = mlp(dim, hidden_dim, attribute_count)
        self.objects = mlp(dim, hidden_dim, object_count)

    @override
    def embed(self, features: Features) -> Tensor:
        """Return each attribute's relative moving distance, then each object's log-probability."""
        images = super().embed(features)
        vectors = self.vectors[: self.label_counts[0]]
        when_removed = self.decouple.moving_distances(images, vectors)
        when_added = self.couple.moving_distances(images, vectors)
        relative_distances = when_removed - when_added
        return torch.cat([relative_distances, self.objects(images).log_softmax(dim=1)], dim=1)

    @override
    def classifier(self, world: World = "closed") -> Classifier:
        def classify(embeddings: Tensor) -> Tensor:
            relative_distances, object_scores = embeddings.split(self.label_counts, dim=1)
            attribute_scores = logsigmoid(self.settings.symnet_sharpness * relative_distances)
            return self.pairs(world).add(torch.cat([attribute_scores, object_scores], dim=1))

        return classify

    @override
    def losses(self, features: Features, targets: Targets) -> Losses:
        """Return the symmetry, group-axiom, classification and triplet losses."""
        settings = self.settings
        vectors = self.vectors[: self.label_counts[0]]
        # In this notation the image f has the attribute i, and lacks the attribute j.
        f = super().embed(features)
        i = targets.attributes
        j = random_other_label(i, self.label_counts[0])

        def apply(network: Transformation, *cases: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
            """Transform several (images, attributes) cases in one pass."""
            images, attributes = map(torch.cat, zip(*cases, strict=True))
            return network(images, vectors, attributes).chunk(len(cases))

        # A name lists the transformations of f in the order in which they are applied.
        plus_i, plus_j = apply(self.couple, (f, i), (f, j))
        minus_i, minus_j = apply(self.decouple, (f, i), (f, j))
        plus_i_minus_i, plus_j_minus_j, plus_i_minus_j = apply(
            self.decouple, (plus_i, i), (plus_j, j), (plus_i, j)
        )
        minus_j_plus_j, minus_i_plus_i, minus_j_plus_i = apply(
            self.couple, (minus_j, j), (minus_i, i), (minus_j, i)
        )
        closure = _distance(plus_i_minus_i, minus_i) + _distance(minus_j_plus_j, plus_j)
        invertibility = _distance(plus_j_minus_j, f) + _distance(minus_i_plus_i, f)
        commutativity = _distance(plus_i_minus_j, minus_j_plus_i)

        should_stay = _distance(f, plus_i), _distance(f, minus_j)
        should_move = _distance(f, minus_i), _distance(f, plus_j)
        gaps = torch.stack(should_stay) - torch.stack(should_move)
        hinges = (gaps + settings.triplet_margin).relu()
        attribute_loss = cross_entropy(self.attributes(torch.cat([f, plus_j])), torch.cat([i, j]))
        object_loss = cross_entropy(
            self.objects(torch.cat([f, minus_i, plus_j])), targets.objects.repeat(3)
        )
        return {
            "symmetry": (settings.symnet_symmetry, (should_stay[0] + should_stay[1]).mean()),
            "axioms": (settings.symnet_axioms, (closure + invertibility + commutativity).mean()),
            "attribute": attribute_loss,
            "object": (settings.symnet_object, object_loss),
            "triplet": (settings.symnet_triplet, hinges.sum(dim=0).mean()),
        }


def _distance(first: Tensor, second: Tensor) -> Tensor:
    """Return the Euclidean distance between corresponding rows."""
    return (first - second).norm(dim=1)
