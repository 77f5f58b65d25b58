"""Each equation against a direct computation of the paper's formula."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn.functional import cosine_similarity, cross_entropy, one_hot
from torch.testing import assert_close

from protoprop.backbones.base import Features
from protoprop.data import Vocabulary
from protoprop.methods.embedding import Dropout
from protoprop.methods.protoprop.graph import CompositionGraph
from protoprop.methods.protoprop.losses import (
    cluster_cost,
    hsic_with_labels,
    label_kernel,
    score_cluster_cost,
    score_separation_cost,
    separation_cost,
)
from protoprop.methods.protoprop.prototypes import PrototypeLayer


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def paper_kernel(points, kernel="gaussian"):
    if kernel == "linear":
        return points @ points.T
    sigma = torch.pdist(points.detach()).median()
    return torch.exp(-(points[:, None] - points[None]).square().sum(-1) / sigma**2)


def paper_hsic(k, other):
    m = len(k)
    h = torch.eye(m, dtype=k.dtype) - 1 / m
    return torch.trace(k @ h @ other @ h) / m**2


def paper_dependence(pooled, labels, *options):
    k = paper_kernel(pooled.double(), *options)
    other = paper_kernel(one_hot(labels).double(), *options)
    return (paper_hsic(k, other) / (paper_hsic(k, k) * paper_hsic(other, other)).sqrt()).float()


@pytest.mark.parametrize("kernel", ["gaussian", "linear"])
def test_hsic_and_its_gradient_match_the_appendix(kernel):
    pooled, labels = torch.randn(24, 64, requires_grad=True), torch.arange(24) % 5
    ours = hsic_with_labels(pooled, label_kernel(labels), kernel, "median")
    direct = paper_dependence(pooled, labels, kernel)
    assert_close(ours, direct)
    assert_close(torch.autograd.grad(ours, pooled), torch.autograd.grad(direct, pooled))


@pytest.mark.parametrize("labels", [[0] * 8, [0] * 7 + [1]], ids=["one class", "median 0"])
@pytest.mark.parametrize("spread", [0, 1])
def test_hsic_stays_finite_on_degenerate_batches(labels, spread):
    pooled = (1 + spread * torch.randn(8, 4)).requires_grad_()
    value = hsic_with_labels(pooled, label_kernel(torch.tensor(labels)), "gaussian", "median")
    value.backward()
    assert 0 <= value <= 1
    assert pooled.grad.isfinite().all()


def test_cluster_and_separation_costs_match_equation_2():
    (match,) = PrototypeLayer(6, 5, [4], "dot")(torch.randn(7, 6, 3, 2))
    labels = torch.arange(7) % 4

    def nearest(image, classes):
        pairs = itertools.product(match.patches[image], match.prototypes[classes])
        return min((z - p).square().sum() for z, p in pairs)

    clst = sum(nearest(i, [y]) for i, y in enumerate(labels.tolist())) / 7
    sep = -sum(nearest(i, [j for j in range(4) if j != y]) for i, y in enumerate(labels)) / 7
    assert_close(cluster_cost(match.distances(), labels), clst)
    assert_close(separation_cost(match.distances(), labels), sep)


@pytest.mark.parametrize("kind", ["dot", "cosine", "l2"])
def test_pooling_one_class_equals_pooling_all_of_them(kind):
    similarity = {
        "dot": lambda z, p: (z * p).sum(-1),
        "cosine": lambda z, p: cosine_similarity(z, p, dim=-1),
        "l2": lambda z, p: -(z - p).square().sum(-1),
    }[kind]
    (match,) = PrototypeLayer(6, 5, [4], kind)(torch.randn(7, 6, 3, 2))
    scores = similarity(match.patches[:, :, None], match.prototypes)
    pooled = (scores.softmax(1)[..., None] * match.patches[:, :, None]).sum(1)
    labels = torch.arange(7) % 4
    assert_close(match.max_scores(), scores.amax(1))
    assert_close(match.pool(labels), pooled[torch.arange(7), labels])
    assert_close(match.pooled_scores, similarity(pooled, match.prototypes))


def test_the_loss_is_composition_plus_the_mean_of_the_heads(make_trainer):
    trainer = make_trainer(
        lambda_hsic=3,
        lambda_clst=0.2,
        lambda_sep=0.05,
        lambda_composition=0.7,
        temperature=2,
    )
    model, labels = trainer.model, torch.arange(24)
    maps = [torch.randn(24, 128, 2, 2)]
    a, o = torch.tensor(trainer.dataset.vocabulary.pairs).T
    (by_attribute,), (by_object,) = model.match(maps)

    def head(match, own, other):
        return (
            cross_entropy(match.dots.amax(1), own)
            + 0.2 * cluster_cost(match.distances(), own)
            + 3 * paper_dependence(match.pool(own), other)
        )

    heads = head(by_attribute, a, o) + head(by_object, o, a)
    heads += 0.05 * separation_cost(by_object.distances(), o)
    prototypes = model.graph.propagate(torch.cat([by_attribute.prototypes, by_object.prototypes]))
    features = Features(maps, maps[0].mean(dim=(2, 3)))
    expected = 0.7 * cross_entropy(model.embed(features) @ prototypes.T / 2, labels) + heads / 2
    assert_close(model.objective(features, labels)["loss"], expected)


def test_the_heads_scores_join_the_pair_score_at_inference_and_not_in_training(make_trainer):
    joined, plain = (make_trainer(head_weight=weight) for weight in (0.5, 0))
    assert joined.train_to(0.4) == plain.train_to(0.4)
    maps = [torch.randn(6, 128, 2, 2)]
    features, model = Features(maps, maps[0].mean(dim=(2, 3))), plain.model.eval()
    (by_attribute,), (by_object,) = model.match(maps)
    a, o = torch.tensor(plain.dataset.vocabulary.open_world().pairs).T
    heads = (
        by_attribute.max_scores().log_softmax(1)[:, a] + by_object.max_scores().log_softmax(1)[:, o]
    )
    ours, base = (m.classifier("open")(m.embed(features)) for m in (joined.model.eval(), model))
    assert_close(ours, base + 0.5 * heads)


def test_label_smoothing_spreads_over_the_seen_pairs_alone_under_their_softmax(make_trainer):
    trainer = make_trainer(softmax_pairs="seen", label_smoothing=0.2)
    seen = torch.tensor(trainer.dataset.vocabulary.seen).nonzero()[:, 0]
    scores, places = torch.randn(9, 24), torch.arange(9)
    loss = trainer.model.pair_loss(scores, trainer.model.targets(seen[places]))
    assert_close(loss, cross_entropy(scores[:, seen], places, label_smoothing=0.2))


# Attribute "d" is never trained, and four pairs of the grid are not listed.
VOCABULARY = Vocabulary(
    ("a", "b", "c", "d"),
    ("x", "y", "z"),
    np.array([[0, 0], [0, 1], [0, 2], [1, 0], [1, 1], [2, 1], [2, 2], [3, 0]]),
    np.array([True, True, False, True, False, False, True, False]),
)


def paper_gcn(graph, features, world):
    known = VOCABULARY.pairs.tolist()
    pairs = (VOCABULARY.open_world() if world == "open" else VOCABULARY).pairs.tolist()
    adjacency = torch.eye(7 + len(pairs))
    for node, (a, o) in enumerate(pairs, 7):
        if a != 3:
            adjacency[node, [a, 4 + o]] = 1
            if [a, o] in known:
                adjacency[[a, 4 + o], node] = 1
                adjacency[a, 4 + o] = adjacency[4 + o, a] = float(graph.primitive_edges)
    scale = torch.diag(adjacency.sum(1) ** -0.5)
    starts = [(features[a] + features[4 + o]) / 2 * graph.mean_start for a, o in pairs]
    x = torch.cat([features, torch.stack(starts)])
    for depth, layer in enumerate(graph.layers):
        x = scale @ adjacency @ scale @ (x.relu() if graph.relu and depth else x)
        x = x @ layer.lin.weight.T + (0 if layer.bias is None else layer.bias)
    return x[7:]


@pytest.mark.parametrize("world", ["closed", "open"])
@pytest.mark.parametrize(
    ("layers", "options"),
    [
        (1, ""),
        (2, ""),
        (3, "primitive_edges"),
        (2, "relu"),
        (1, "bias"),
        (3, "relu primitive_edges mean_start bias"),
    ],
)
def test_the_graph_matches_equation_4_collapsed_or_not(layers, options, world):
    chosen = dict.fromkeys(options.split(), True)
    graph = CompositionGraph(VOCABULARY, [5, *[9] * (layers - 1), 6], **chosen)
    for name, parameter in graph.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    features, images = torch.randn(7, 5, requires_grad=True), torch.randn(4, 6)
    direct = paper_gcn(graph, features, world)
    assert_close(graph.propagate(features, world), direct)
    expected = images @ direct.T
    scores = graph.classifier(features, world)(images)
    assert_close(scores, expected)
    wrt = [features, *graph.parameters()]
    assert_close(*(torch.autograd.grad(s.square().sum(), wrt) for s in (scores, expected)))
    assert_close(graph.eval().classifier(features, world)(images), expected)


@pytest.mark.parametrize("p", [0, 0.1, 0.5, 0.9])
def test_dropout_drops_each_element_independently_and_keeps_the_mean(p):
    torch.manual_seed(0)
    layer, ones = Dropout(p), torch.ones(401, 251)
    out = layer(ones)
    assert out[out > 0].unique().tolist() == pytest.approx([1 / (1 - p)], rel=1e-3)
    # Four neighbours share a draw.
    dropped = (out == 0).flatten()[:100_000].view(-1, 4).float()
    expected = torch.full((4, 4), p * p).fill_diagonal_(p).float()
    assert_close(dropped.T @ dropped / len(dropped), expected, atol=0.01, rtol=0)
    assert layer.eval()(ones).equal(ones)


@pytest.mark.parametrize("shift", [-100, 0, 100])
@pytest.mark.parametrize("seed", range(5))
def test_the_costs_on_scores_are_never_negative(seed, shift):
    scores = shift + 10 * torch.randn(16, 5, generator=torch.Generator().manual_seed(seed))
    labels = torch.arange(16) % 5
    assert score_cluster_cost(scores, labels) >= 0
    assert score_separation_cost(scores, labels) >= 0
