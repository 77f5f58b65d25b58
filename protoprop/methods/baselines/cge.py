"""CGE's design (Naeem et al., 2021): word vectors through a ReLU graph, and no prototypes."""

from torch import Tensor

from protoprop.methods.base import Classifier, Model
from protoprop.methods.baselines.base import Baseline, mlp
from protoprop.methods.protoprop.graph import CompositionGraph, layer_widths
from protoprop.settings import World
from protoprop.settings.methods import CgeOptions, FullCgeOptions


def word_graph(
    model: "Cge | FullCge", first: int, last: int, dropout: float, bias: bool
) -> CompositionGraph:
    widths = layer_widths(model.settings, first, last)
    shape = {"relu": True, "primitive_edges": True, "mean_start": True}
    return CompositionGraph(model.vocabulary, widths, **shape, bias=bias, dropout=dropout)


class Cge(Model):
    settings: CgeOptions
    capturable = True
    _softmax_pairs = "seen"
    words: Tensor

    def build(self) -> None:
        settings = self.settings
        widths = self.words.shape[1], settings.backbone_dim
        self.graph = word_graph(self, *widths, settings.graph_dropout, settings.graph_bias)

    def classifier(self, world: World = "closed") -> Classifier:
        classify, temperature = self.graph.classifier(self.words, world), self.settings.temperature
        return lambda embeddings: classify(embeddings) / temperature


class FullCge(Baseline):
    """With the image MLP and the dropout that `Cge` leaves out."""

    settings: FullCgeOptions
    tunes_words = False

    def build(self) -> None:
        super().build()
        settings = self.settings
        dim, dropout = settings.baseline_dim, settings.baseline_dropout
        hidden = [settings.baseline_hidden_dim] * 2
        self.image = mlp(settings.backbone_dim, *hidden, dim, dropout=dropout)
        self.graph = word_graph(self, self.vectors.shape[1], dim, dropout, bias=False)

    def classifier(self, world: World = "closed") -> Classifier:
        return self.graph.classifier(self.vectors, world)
