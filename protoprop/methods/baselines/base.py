"""The parts that the published baselines share.

docs/baselines.md says where each baseline departs from its paper.
"""

import itertools
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot
from typing_extensions import override

from protoprop.methods.base import Features, Model
from protoprop.methods.pairs import PairIndex, register_constants
from protoprop.settings.methods import BaselineOptions


class Baseline(Model):
    """The base class of a method that has a vector for each attribute and each object.

    A subclass calls `super().build()` first, and then sets `image` unless it overrides `embed`.
    `pair_loss` takes its softmax over the seen pairs only.

    Attributes:
        vectors: A parameter of shape (attributes + objects, width). It starts from the word vectors
            if there are any, and otherwise at random, `baseline_dim` wide.
        tunes_words: Whether `vectors` is trained further when it starts from word vectors.
        image: The module from the shared image embedding to the method's own space.
        seen: A mask of the training pairs, of shape (closed-world pairs,).
        label_counts: The number of attributes and the number of objects, as `split` takes them.
    """

    settings: BaselineOptions
    tunes_words: ClassVar[bool] = True
    _softmax_pairs = "seen"
    image: nn.Module
    seen: Tensor

    @override
    def build(self) -> None:
        self.label_counts = [len(self.vocabulary.attributes), len(self.vocabulary.objects)]
        register_constants(self, seen=self.vocabulary.seen)
        if self.words is None:
            dim = self.settings.baseline_dim
            self.vectors = nn.Parameter(torch.randn(sum(self.label_counts), dim) / dim**0.5)
        else:
            self.vectors = nn.Parameter(self.words.clone(), requires_grad=self.tunes_words)

    @override
    def embed(self, features: Features) -> Tensor:
        """Return the shared image embedding, passed through `image`."""
        return self.image(super().embed(features))


class PairLinear(nn.Module):
    """A linear layer W[a; o] + b on each pair's concatenated attribute and object vectors.

    Its cost grows with the number of attributes and objects, and not with the number of pairs.

    Args:
        input_dim: The width of one attribute's or object's vector.
        output_dim: The width of the result.
    """

    def __init__(self, input_dim: int, output_dim: int) -> None:
        super().__init__()
        self.attribute = nn.Linear(input_dim, output_dim)
        self.object = nn.Linear(input_dim, output_dim, bias=False)

    def forward(self, vectors: Tensor, pairs: PairIndex) -> Tensor:
        """Apply the layer to each pair.

        Args:
            vectors: Shape (attributes + objects, input_dim).
            pairs: The pairs to compose.

        Returns:
            A tensor of shape (pairs, output_dim).
        """
        attributes = self.attribute(vectors).index_select(0, pairs.ends[0])
        return attributes + self.object(vectors).index_select(0, pairs.ends[1])


def mlp(*widths: int, dropout: float | None = None) -> nn.Sequential:
    """Build a multilayer perceptron, with a ReLU after each layer but the last.

    Args:
        *widths: The input's width, followed by each layer's output width.
        dropout: If it is not None, each hidden layer has layer norm before its ReLU, and dropout
            of this probability after it.

    Returns:
        The layers.
    """
    layers: list[nn.Module] = [nn.Linear(widths[0], widths[1])]
    for width, next_width in itertools.pairwise(widths[1:]):
        if dropout is None:
            layers.append(nn.ReLU())
        else:
            layers += [nn.LayerNorm(width), nn.ReLU(), nn.Dropout(dropout)]
        layers.append(nn.Linear(width, next_width))
    return nn.Sequential(*layers)


def squared_distances(rows: Tensor, columns: Tensor) -> Tensor:
    """Compute the squared Euclidean distance between every two points of two sets.

    Args:
        rows: Points of shape (m, dim).
        columns: Points of shape (n, dim).

    Returns:
        A matrix of shape (m, n). Rounding can make an entry slightly negative.
    """
    squared_norms = rows.square().sum(dim=1, keepdim=True) + columns.square().sum(dim=1)
    return squared_norms - 2 * rows @ columns.T


def euclidean_distances(rows: Tensor, columns: Tensor) -> Tensor:
    """Compute the Euclidean distance between every two points of two sets.

    Args:
        rows: Points of shape (m, dim).
        columns: Points of shape (n, dim).

    Returns:
        A matrix of shape (m, n). No entry is below 1e-4, which keeps the gradient finite.
    """
    return squared_distances(rows, columns).clamp_min(1e-8).sqrt()


def triplet_loss(
    class_distances: Tensor, labels: Tensor, negatives: Tensor, margin: float
) -> Tensor:
    """Compute the triplet loss, max(0, d(true class) - d(other class) + margin).

    Where the papers sample one negative class, this takes the mean over all that could be drawn.

    Args:
        class_distances: Each image's distance to each class, of shape (batch, classes).
        labels: Each image's true class, of shape (batch,).
        negatives: A (classes,) mask of the classes that may serve as negatives.
        margin: How much nearer the true class should be than any other.

    Returns:
        The mean over the images and their negatives, as a scalar.
    """
    true_distances = class_distances.gather(1, labels[:, None])
    hinges = (true_distances - class_distances + margin).relu()
    is_negative = negatives & (one_hot(labels, class_distances.shape[1]) == 0)
    return (hinges * is_negative).sum() / is_negative.sum().clamp_min(1)


def random_other_label(labels: Tensor, count: int) -> Tensor:
    """Draw for each label a different one, uniformly at random.

    Args:
        labels: Indices from 0 to `count` - 1.
        count: The number of classes. If it is 1, the labels stay as they are.

    Returns:
        Indices of the same shape as `labels`.
    """
    return (labels + torch.randint_like(labels, 1, max(count, 2))) % count
