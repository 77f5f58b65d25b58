"""The prototype propagation graph (section 3.3).

Nodes are the attributes, then the objects (together, the primitives), then the pairs. A pair of
the closed world exchanges messages with its primitives. One that the open world adds only receives
them, so that it changes no other node.
"""

import itertools
import warnings

import torch
from torch import Tensor, nn

from protoprop.data.vocabulary import Vocabulary
from protoprop.methods.base import Classifier
from protoprop.methods.pairs import Scope, register_constants, worlds
from protoprop.settings.methods import GraphSizeOptions

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", ".*torch.jit.script")  # PyG's own use of it
    from torch_geometric.nn import GCNConv
    from torch_geometric.nn.conv.gcn_conv import gcn_norm

_PAIR_DEGREE = 3  # an attribute, an object and a self-loop
_OPEN_BLOCK = 1 << 22  # features of open-world pairs that are propagated at a time


def layer_widths(settings: GraphSizeOptions, first: int, last: int) -> list[int]:
    return [first, *[settings.graph_hidden_dim] * (settings.graph_layers - 1), last]


class CompositionGraph(nn.Module):
    """A GCN that turns the primitives' features into a prototype for each pair.

    widths: the features' width, then each layer's.
    primitive_edges: also join each pair's attribute to its object.
    mean_start: pair nodes start as the mean of their primitives, as in CGE, rather than at zero.
    dropout: between layers.
    """

    ends: Tensor
    edges: Tensor
    weights: Tensor
    trained: Tensor
    reach: Tensor

    def __init__(
        self,
        vocabulary: Vocabulary,
        widths: list[int],
        relu: bool = False,
        primitive_edges: bool = False,
        mean_start: bool = False,
        bias: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            GCNConv(a, b, bias=bias, normalize=False) for a, b in itertools.pairwise(widths)
        )
        self.relu, self.primitive_edges, self.mean_start = relu, primitive_edges, mean_start
        self.dropout, self.worlds = nn.Dropout(dropout), worlds(vocabulary)
        self.primitives = len(vocabulary.attributes) + len(vocabulary.objects)
        self.widest, self.dim = max(widths), widths[-1]
        ends, edges, weights = self._graph(added=torch.arange(0))
        register_constants(
            self, ends=ends, edges=edges, weights=weights, trained=vocabulary.seen.nonzero()[0]
        )
        self.collapses = not (relu or mean_start or bias or dropout)
        if self.collapses:
            register_constants(self, reach=self._reach())

    def classifier(self, features: Tensor, world: Scope = "closed") -> Classifier:
        """Scores embeddings against the pairs' prototypes, which are computed once, here."""
        if not self.collapses:
            prototypes = self.propagate(features, world)
            return lambda embeddings: embeddings @ prototypes.T

        index = self.worlds[world]
        thetas = [layer.get_parameter("lin.weight") for layer in self.layers]
        factors: list[Tensor] = [*reversed(thetas), features.T, self.reach.T]
        if not self.training:
            product = torch.linalg.multi_dot(factors)
            return lambda x: index.add(x @ product) * index.linked
        # In training the cheapest order depends on the batch, which multi_dot knows.
        return lambda x: index.add(torch.linalg.multi_dot([x, *factors])) * index.linked

    def propagate(self, features: Tensor, world: Scope = "closed") -> Tensor:
        """The pairs' prototypes by message passing: (pairs, dim)."""
        if world != "open":
            prototypes = self._convolve(features, self.ends, self.edges, self.weights)
            return prototypes.index_select(0, self.trained) if world == "seen" else prototypes
        pairs = torch.arange(len(self.worlds.open.linked), device=features.device)
        closed = self.ends.shape[1]
        prototypes = features.new_empty(len(pairs), self.dim)
        for block in pairs.split(max(closed, _OPEN_BLOCK // self.widest)):
            prototypes[block] = self._convolve(features, *self._graph(block))[closed:]
        return prototypes

    def _convolve(self, features: Tensor, ends: Tensor, edges: Tensor, weights: Tensor) -> Tensor:
        """Eq. 4, once a layer."""
        if self.mean_start:
            pairs = (features.index_select(0, ends[0]) + features.index_select(0, ends[1])) / 2
        else:
            pairs = features.new_zeros(ends.shape[1], features.shape[1])
        nodes = torch.cat([features, pairs])
        for depth, layer in enumerate(self.layers):
            if depth:
                nodes = self.dropout(nodes.relu() if self.relu else nodes)
            nodes = layer(nodes, edges, weights)
        return nodes[self.primitives :]

    def _graph(self, added: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The closed world's pairs, then `added` of the open: their ends, and D̂^-½ Â D̂^-½."""
        closed, opened = self.worlds.closed, self.worlds.open
        ends = torch.cat([closed.ends, opened.ends[:, added]], dim=1)
        linked = torch.cat([closed.linked, opened.linked[added]]).nonzero()[:, 0]
        inward = torch.stack([ends[:, linked].flatten(), (linked + self.primitives).repeat(2)])
        parts = [inward, inward[:, inward[1] < self.primitives + len(closed.linked)].flip(0)]
        if self.primitive_edges:
            parts += [closed.ends[:, closed.linked], closed.ends[:, closed.linked].flip(0)]
        edges, weights = gcn_norm(torch.cat(parts, 1), num_nodes=self.primitives + ends.shape[1])
        return ends, edges, weights

    def _reach(self) -> Tensor:
        """The linear GCN's propagation, collapsed to (primitives, primitives).

        A pair node hears only its attribute, its object and itself. So after any number of linear
        layers its features are a term for its attribute plus a term for its object: rows of
        reach · X · Θ₁ ⋯ Θₗ. That holds for pairs that only receive, too.
        """
        count, nodes = self.primitives, self.primitives + self.ends.shape[1]
        with torch.sparse.check_sparse_tensor_invariants():
            adjacency = torch.sparse_coo_tensor(self.edges, self.weights, (nodes, nodes))
        degrees = self.edges[1].bincount()[:count, None]
        mix, reach = torch.eye(nodes, count), torch.zeros(count, count)
        for depth in range(len(self.layers)):
            mix = adjacency @ mix if depth else mix
            reach = reach / _PAIR_DEGREE + mix[:count] / (_PAIR_DEGREE * degrees).sqrt()
        return reach
