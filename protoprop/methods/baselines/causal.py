"""The causal view (Atzmon et al. 2020): which attribute and object would have caused the image?"""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot
from typing_extensions import override

from protoprop.methods.base import Classifier, Features, Losses, Targets
from protoprop.methods.baselines.base import (
    Baseline,
    PairLinear,
    mlp,
    squared_distances,
    triplet_loss,
)
from protoprop.settings import World
from protoprop.settings.methods import CausalOptions


class Causal(Baseline):
    """The method `causal`, which infers an attribute's and an object's core features from an image.

    A pair's score is minus the sum of three squared distances: of the two inferred core features
    from the pair's prototypes, and of the image from the one that those prototypes generate.

    Attributes:
        vectors: The prototypes h_a and h_o of the core features, (primitives, dim).
        infer_attribute: The MLP from an image's embedding to its attribute's core features.
        infer_object: The same for the object.
        join: The first layer of the generator g(h_a, h_o).
        generate: The generator's second layer.
        read_core: The classifier that reads a label from its prototype.
        read_image: The classifier that reads both labels from a generated embedding.
    """

    settings: CausalOptions

    @override
    def build(self) -> None:
        super().build()
        dim = self.settings.baseline_dim
        hidden_dim = self.settings.baseline_hidden_dim
        self.image = nn.Linear(self.settings.backbone_dim, dim)
        self.infer_attribute = mlp(dim, hidden_dim, dim)
        self.infer_object = mlp(dim, hidden_dim, dim)
        self.join = PairLinear(dim, hidden_dim)
        self.generate = nn.Linear(hidden_dim, dim)
        self.read_core = nn.Linear(dim, sum(self.label_counts))
        self.read_image = nn.Linear(dim, sum(self.label_counts))

    @override
    def embed(self, features: Features) -> Tensor:
        """Return the image, and its attribute's and its object's core features, (batch, 3, dim)."""
        images = super().embed(features)
        return torch.stack([images, self.infer_attribute(images), self.infer_object(images)], dim=1)

    @override
    def classifier(self, world: World = "closed") -> Classifier:
        pairs = self.pairs(world)
        generated = self._generate_images(world)

        def classify(embeddings: Tensor) -> Tensor:
            to_pairs, to_attributes, to_objects = self._distances(embeddings, generated)
            return -to_pairs - pairs.add(torch.cat([to_attributes, to_objects], dim=1))

        return classify

    @override
    def losses(self, features: Features, targets: Targets) -> Losses:
        """Return a triplet loss on each distance, and the invertibility and independence terms."""
        settings = self.settings
        margin = settings.triplet_margin
        embeddings = self.embed(features)
        generated = self._generate_images("closed")
        to_pairs, to_attributes, to_objects = self._distances(embeddings, generated)
        every_attribute = torch.ones_like(to_attributes[0], dtype=torch.bool)
        attribute_loss = triplet_loss(to_attributes, targets.attributes, every_attribute, margin)
        every_object = torch.ones_like(to_objects[0], dtype=torch.bool)
        object_loss = triplet_loss(to_objects, targets.objects, every_object, margin)

        # A prototype, and an image that is generated from it, must still tell its label. Below,
        # head 0 is the attribute and head 1 the object.
        primitives = self.pairs().ends[:, targets.pairs]
        from_prototypes = (
            self.read_core(self.vectors).index_select(0, primitives.flatten()).chunk(2)
        )
        from_generated = self.read_image(generated).index_select(0, targets.pairs)
        invertibility_terms = []
        for head, labels in enumerate((targets.attributes, targets.objects)):
            for logits in from_prototypes[head], from_generated:
                head_logits = logits.split(self.label_counts, dim=1)[head]
                invertibility_terms.append(cross_entropy(head_logits, labels))

        # Given its own label, a core must be independent of the other label and of the other core.
        _, attribute_cores, object_cores = embeddings.unbind(1)
        attribute_one_hot = one_hot(targets.attributes, self.label_counts[0]).float()
        object_one_hot = one_hot(targets.objects, self.label_counts[1]).float()
        with_labels = torch.maximum(
            conditional_hsic(attribute_cores, object_one_hot, given=attribute_one_hot),
            conditional_hsic(object_cores, attribute_one_hot, given=object_one_hot),
        )
        between_cores = torch.maximum(
            conditional_hsic(attribute_cores, object_cores, given=attribute_one_hot),
            conditional_hsic(attribute_cores, object_cores, given=object_one_hot),
        )

        pair_loss = triplet_loss(to_pairs, targets.pairs, self.seen, margin)
        invertibility = torch.stack(invertibility_terms).sum()
        return {
            "attribute": attribute_loss,
            "object": object_loss,
            "triplet": (settings.causal_triplet, pair_loss),
            "invertibility": (settings.causal_invertibility, invertibility),
            "hsic": (settings.causal_independence, with_labels + between_cores),
        }

    def _generate_images(self, world: World) -> Tensor:
        """Return g(h_a, h_o), the image embedding that each pair would cause, (pairs, dim)."""
        return self.generate(self.join(self.vectors, self.pairs(world)).relu())

    def _distances(self, embeddings: Tensor, generated: Tensor) -> list[Tensor]:
        """Return the squared distances to the generated images and to the two sets of prototypes.

        Their shapes are (batch, pairs), (batch, attributes) and (batch, objects).
        """
        centres = generated, *self.vectors.split(self.label_counts)
        return list(map(squared_distances, embeddings.unbind(1), centres))


def conditional_hsic(u: Tensor, v: Tensor, given: Tensor) -> Tensor:
    """Compute HSIC(U, V) within each class, with linear kernels and without normalisation.

    Args:
        u: Samples of U, of shape (batch, any width).
        v: Samples of V, of shape (batch, any width).
        given: The one-hot classes to condition on, of shape (batch, classes).

    Returns:
        The mean over the classes that have at least two images in the batch, as a scalar.
    """
    class_sizes = given.sum(dim=0)

    def centre_within_classes(points: Tensor) -> Tensor:
        class_means = (given / class_sizes.clamp_min(1)).T @ points
        return points - given @ class_means

    u = centre_within_classes(u)
    v = centre_within_classes(v)
    weights = (given / (class_sizes - 1).clamp_min(1).square()) @ given.T
    return ((u @ u.T) * (v @ v.T) * weights).sum() / (class_sizes > 1).sum().clamp_min(1)
