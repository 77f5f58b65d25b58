"""Compositional graph embeddings (CGE; Naeem et al. 2021): word vectors through a ReLU GCN."""

from torch import Tensor
from typing_extensions import override

from protoprop.methods.base import Classifier, Model
from protoprop.methods.baselines.base import Baseline, mlp
from protoprop.methods.protoprop.graph import CompositionGraph, layer_widths
from protoprop.settings import World
from protoprop.settings.methods import CgeOptions, FullCgeOptions


def _cge_graph(
    model: "Cge | FullCge", input_dim: int, output_dim: int, dropout: float, bias: bool
) -> CompositionGraph:
    return CompositionGraph(
        model.vocabulary,
        layer_widths(model.settings, input_dim, output_dim),
        relu=True,
        primitive_edges=True,
        mean_start=True,
        bias=bias,
        dropout=dropout,
    )


class Cge(Model):
    """The method `cge`, which scores a pair by the image's dot product with the pair's graph node.

    The graph's input is fixed word vectors, so it needs the setting `word_vectors`. Unlike
    ProtoProp, it has no local prototypes.
    """

    settings: CgeOptions
    capturable = True
    _softmax_pairs = "seen"
    words: Tensor

    @override
    def build(self) -> None:
        settings = self.settings
        self.graph = _cge_graph(
            self,
            input_dim=self.words.shape[1],
            output_dim=settings.backbone_dim,
            dropout=settings.graph_dropout,
            bias=settings.graph_bias,
        )

    @override
    def classifier(self, world: World = "closed") -> Classifier:
        classify = self.graph.classifier(self.words, world)
        temperature = self.settings.temperature
        return lambda embeddings: classify(embeddings) / temperature


class FullCge(Baseline):
    """The method `cge_full`: CGE with the image MLP and the dropout that `Cge` leaves out."""

    settings: FullCgeOptions
    tunes_words = False

    @override
    def build(self) -> None:
        super().build()
        settings = self.settings
        dim = settings.baseline_dim
        hidden_dim = settings.baseline_hidden_dim
        dropout = settings.baseline_dropout
        self.image = mlp(settings.backbone_dim, hidden_dim, hidden_dim, dim, dropout=dropout)
        self.graph = _cge_graph(
            self, input_dim=self.vectors.shape[1], output_dim=dim, dropout=dropout, bias=False
        )

    @override
    def classifier(self, world: World = "closed") -> Classifier:
        return self.graph.classifier(self.vectors, world)
