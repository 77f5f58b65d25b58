"""The prototype propagation graph (section 3.3 and eq. 4 of the paper).

The nodes are the attributes, then the objects (together, the primitives), then the pairs. A pair of
the closed world exchanges messages with its two primitives. A pair that the open world adds only
receives them, so that it changes no other node. A pair whose attribute or object never occurs in
training has no edges.
"""

import itertools
import warnings

import torch
from torch import Tensor, nn

from protoprop.data.vocabulary import Vocabulary
from protoprop.methods.base import Classifier
from protoprop.methods.pairs import Scope, pair_index_by_scope, register_constants
from protoprop.settings.methods import GraphSizeOptions

with warnings.catch_warnings():
    # PyTorch Geometric's own use of TorchScript causes this warning.
    warnings.filterwarnings("ignore", ".*torch.jit.script")
    from torch_geometric.nn import GCNConv
    from torch_geometric.nn.conv.gcn_conv import gcn_norm

# A pair's node has edges from its attribute, from its object and from itself.
_PAIR_DEGREE = 3
# The open world is propagated in blocks of about this many numbers (pairs × width), to save memory.
_OPEN_WORLD_BLOCK = 1 << 22


def layer_widths(settings: GraphSizeOptions, input_dim: int, output_dim: int) -> list[int]:
    """List the widths that `CompositionGraph` takes.

    Args:
        settings: The settings that give `graph_layers` and `graph_hidden_dim`.
        input_dim: The width of the primitives' features.
        output_dim: The width of a pair's prototype.

    Returns:
        The input's width, followed by each layer's output width.
    """
    hidden_dims = [settings.graph_hidden_dim] * (settings.graph_layers - 1)
    return [input_dim, *hidden_dims, output_dim]


class CompositionGraph(nn.Module):
    """A graph convolutional network (GCN) from the primitives' features to a prototype per pair.

    Each layer computes eq. 4, X' = D̂^-½ Â D̂^-½ X Θ, where X has the shape
    (primitives + pairs, width). The defaults give the paper's linear network.

    Args:
        vocabulary: The pairs of the closed world.
        widths: The width of the primitives' features, followed by each layer's output width.
        relu: Whether there is a ReLU between layers.
        primitive_edges: Whether each pair's attribute is also joined directly to its object.
        mean_start: Whether a pair's node starts as the mean of its primitives, as in CGE, and not
            at zero.
        bias: Whether each layer adds a bias.
        dropout: The dropout probability between layers.

    Attributes:
        ends: The attribute's and the object's node for each closed-world pair, (2, pairs).
        edges: Each edge's source and target node, self-loops included, (2, edges).
        weights: Each edge's entry in D̂^-½ Â D̂^-½, (edges,).
        trained: The seen pairs' indices in the closed world.
        is_linear: Whether the layers collapse into one linear map, so that `classifier` needs no
            message passing.
        reach: That map's mixing of the primitives, (primitives, primitives), if `is_linear`.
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
            GCNConv(input_dim, output_dim, bias=bias, normalize=False)
            for input_dim, output_dim in itertools.pairwise(widths)
        )
        self.relu = relu
        self.primitive_edges = primitive_edges
        self.mean_start = mean_start
        self.dropout = nn.Dropout(dropout)
        self.worlds = pair_index_by_scope(vocabulary)
        self.primitive_count = len(vocabulary.attributes) + len(vocabulary.objects)
        self.max_width = max(widths)
        self.output_dim = widths[-1]
        ends, edges, weights = self._build_graph(added_pairs=torch.arange(0))
        register_constants(
            self, ends=ends, edges=edges, weights=weights, trained=vocabulary.seen.nonzero()[0]
        )
        self.is_linear = not (relu or mean_start or bias or dropout)
        if self.is_linear:
            register_constants(self, reach=self._collapse_propagation())

    def classifier(self, features: Tensor, world: Scope = "closed") -> Classifier:
        """Make the function that takes the dot product of embeddings and the pairs' prototypes.

        Its result equals `embeddings @ propagate(features, world).T`. A linear network gets there
        without computing a prototype for each pair. Any other computes them once, in this call.

        Args:
            features: The primitives' features, of shape (primitives, widths[0]).
            world: The pairs to score.

        Returns:
            A function from embeddings (batch, widths[-1]) to scores (batch, pairs).
        """
        if not self.is_linear:
            prototypes = self.propagate(features, world)
            return lambda embeddings: embeddings @ prototypes.T

        pairs = self.worlds[world]
        thetas = [layer.get_parameter("lin.weight") for layer in self.layers]
        # The product of these has the shape (widths[-1], primitives).
        factors: list[Tensor] = [*reversed(thetas), features.T, self.reach.T]
        if not self.training:
            product = torch.linalg.multi_dot(factors)
            return lambda embeddings: pairs.add(embeddings @ product) * pairs.linked

        def classify_in_training(embeddings: Tensor) -> Tensor:
            # The cheapest order of the products depends on the batch size, which multi_dot knows.
            primitive_scores = torch.linalg.multi_dot([embeddings, *factors])
            return pairs.add(primitive_scores) * pairs.linked

        return classify_in_training

    def propagate(self, features: Tensor, world: Scope = "closed") -> Tensor:
        """Compute the pairs' prototypes by message passing (eq. 4).

        Args:
            features: The primitives' features, of shape (primitives, widths[0]).
            world: The pairs whose prototypes are wanted.

        Returns:
            The prototypes, of shape (pairs, widths[-1]).
        """
        if world != "open":
            prototypes = self._convolve(features, self.ends, self.edges, self.weights)
            return prototypes.index_select(0, self.trained) if world == "seen" else prototypes
        open_pairs = torch.arange(len(self.worlds.open.linked), device=features.device)
        closed_count = self.ends.shape[1]
        block_size = max(closed_count, _OPEN_WORLD_BLOCK // self.max_width)
        prototypes = features.new_empty(len(open_pairs), self.output_dim)
        for block in open_pairs.split(block_size):
            ends, edges, weights = self._build_graph(added_pairs=block)
            prototypes[block] = self._convolve(features, ends, edges, weights)[closed_count:]
        return prototypes

    def _convolve(self, features: Tensor, ends: Tensor, edges: Tensor, weights: Tensor) -> Tensor:
        """Apply eq. 4 once for each layer, and return the pairs' nodes, (pairs, widths[-1])."""
        if self.mean_start:
            pair_nodes = (features.index_select(0, ends[0]) + features.index_select(0, ends[1])) / 2
        else:
            pair_nodes = features.new_zeros(ends.shape[1], features.shape[1])
        nodes = torch.cat([features, pair_nodes])
        for depth, layer in enumerate(self.layers):
            if depth > 0:
                nodes = self.dropout(nodes.relu() if self.relu else nodes)
            nodes = layer(nodes, edges, weights)
        return nodes[self.primitive_count :]

    def _build_graph(self, added_pairs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return `ends`, `edges` and `weights` for the closed world plus some open-world pairs.

        The added pairs are given by their open-world indices. Their nodes come last, and only
        receive messages.
        """
        closed_world = self.worlds.closed
        open_world = self.worlds.open
        ends = torch.cat([closed_world.ends, open_world.ends[:, added_pairs]], dim=1)
        is_linked = torch.cat([closed_world.linked, open_world.linked[added_pairs]])
        linked_pairs = is_linked.nonzero()[:, 0]
        pair_nodes = linked_pairs + self.primitive_count
        into_pairs = torch.stack([ends[:, linked_pairs].flatten(), pair_nodes.repeat(2)])
        first_added_node = self.primitive_count + len(closed_world.linked)
        out_of_pairs = into_pairs[:, into_pairs[1] < first_added_node].flip(0)
        edge_lists = [into_pairs, out_of_pairs]
        if self.primitive_edges:
            attribute_to_object = closed_world.ends[:, closed_world.linked]
            edge_lists += [attribute_to_object, attribute_to_object.flip(0)]
        node_count = self.primitive_count + ends.shape[1]
        edges, weights = gcn_norm(torch.cat(edge_lists, dim=1), num_nodes=node_count)
        return ends, edges, weights

    def _collapse_propagation(self) -> Tensor:
        """Return `reach`, the linear GCN's propagation as a (primitives, primitives) matrix.

        A pair's node receives only from its attribute, its object and itself. So after any number
        of linear layers its features are a term for its attribute plus a term for its object. Those
        terms are rows of reach · X · Θ₁ ⋯ Θₗ. That holds for pairs that only receive, too.
        """
        count = self.primitive_count
        node_count = count + self.ends.shape[1]
        with torch.sparse.check_sparse_tensor_invariants():
            adjacency = torch.sparse_coo_tensor(self.edges, self.weights, (node_count, node_count))
        degrees = self.edges[1].bincount()[:count, None]
        # Row n says how much of each primitive's input node n holds, at the input of this layer.
        mixture = torch.eye(node_count, count)
        reach = torch.zeros(count, count)
        for depth in range(len(self.layers)):
            if depth > 0:
                mixture = adjacency @ mixture
            reach = reach / _PAIR_DEGREE + mixture[:count] / (_PAIR_DEGREE * degrees).sqrt()
        return reach
