"""What the published baselines share. docs/baselines.md says where each departs from its paper."""

import itertools
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from protoprop.methods.base import Features, Model
from protoprop.methods.pairs import PairIndex, register_constants
from protoprop.settings.methods import BaselineOptions


class Baseline(Model):
    """vectors: (attributes + objects, width), the word vectors or else learned from a random start.

    image: from the shared image embedding to the method's own space.
    tunes_words: whether word vectors are trained further. seen: (pairs,) the training pairs.
    """

    settings: BaselineOptions
    tunes_words: ClassVar[bool] = True
    _softmax_pairs = "seen"
    image: nn.Module
    seen: Tensor

    def build(self) -> None:
        self.counts = [len(self.vocabulary.attributes), len(self.vocabulary.objects)]
        register_constants(self, seen=self.vocabulary.seen)
        if self.words is None:
            dim = self.settings.baseline_dim
            self.vectors = nn.Parameter(torch.randn(sum(self.counts), dim) / dim**0.5)
        else:
            self.vectors = nn.Parameter(self.words.clone(), requires_grad=self.tunes_words)

    def embed(self, features: Features) -> Tensor:
        return self.image(super().embed(features))


class PairLinear(nn.Module):
    """W[a; o] + b for each pair, at the cost of one product for each attribute and object."""

    def __init__(self, width: int, dim: int) -> None:
        super().__init__()
        self.attribute, self.object = nn.Linear(width, dim), nn.Linear(width, dim, bias=False)

    def forward(self, vectors: Tensor, pairs: PairIndex) -> Tensor:
        attributes = self.attribute(vectors).index_select(0, pairs.ends[0])
        return attributes + self.object(vectors).index_select(0, pairs.ends[1])


def mlp(*widths: int, dropout: float | None = None) -> nn.Sequential:
    """Linear layers with ReLU between. dropout: if given, hidden layers have it and layer norm."""
    layers: list[nn.Module] = [nn.Linear(widths[0], widths[1])]
    for width, following in itertools.pairwise(widths[1:]):
        if dropout is None:
            layers.append(nn.ReLU())
        else:
            layers += [nn.LayerNorm(width), nn.ReLU(), nn.Dropout(dropout)]
        layers.append(nn.Linear(width, following))
    return nn.Sequential(*layers)


def squared_distances(rows: Tensor, columns: Tensor) -> Tensor:
    norms = rows.square().sum(dim=1, keepdim=True) + columns.square().sum(dim=1)
    return norms - 2 * rows @ columns.T


def distances(rows: Tensor, columns: Tensor) -> Tensor:
    return squared_distances(rows, columns).clamp_min(1e-8).sqrt()


def triplet(far: Tensor, labels: Tensor, negatives: Tensor, margin: float) -> Tensor:
    """max(0, d(own) - d(other) + margin), as its mean over the classes that could be drawn.

    far: (batch, classes) distances. negatives: (classes,) true for those classes.
    """
    hinges = (far.gather(1, labels[:, None]) - far + margin).relu()
    others = negatives & (one_hot(labels, far.shape[1]) == 0)
    return (hinges * others).sum() / others.sum().clamp_min(1)


def random_other_label(labels: Tensor, count: int) -> Tensor:
    """For each label, one of the other `count` - 1 at random."""
    return (labels + torch.randint_like(labels, 1, max(count, 2))) % count
