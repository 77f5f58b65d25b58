"""The settings of spaces/utzappos-authors.yaml against what the authors' own code computes.

tests/fixtures/authors-oracle.npz holds the outputs of FrankRuis/protoprop at 0b60866, in training
mode, on random feature maps, labels, pair lists and parameters. `default` is their single run, and
`primitive_edges` their script for error bars.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from protoprop.backbones.base import Backbone, Features
from protoprop.data import Vocabulary
from protoprop.methods.protoprop.model import ProtoProp
from search.space import load_space

ORACLE = np.load(Path(__file__).parents[2] / "fixtures" / "authors-oracle.npz")
HEADS = "attribute", "object"
TERMS = "composition", "attribute", "object", "clst", "sep", "hsic"


class Case:
    """Our model, with the oracle's parameters, after a forward pass on the oracle's batch."""

    def __init__(self, graph, variant, settings):
        self.graph, self.variant = graph, variant
        self.feature_map = self.given("input/feature_map").requires_grad_()
        self.model = self._build(settings)
        with torch.no_grad():
            for name, parameter in self.parameters().items():
                parameter.copy_(self.given(f"parameter/{name}"))
        self.features = Features([self.feature_map], self.feature_map.mean(dim=(2, 3)))
        self.losses = self.model.objective(self.features, self.given("input/pair_labels"))

    def _build(self, settings):
        channels, pairs = self.feature_map.shape[1], self.given("input/pairs").numpy()
        settings = replace(
            settings,
            backbone_dim=channels,
            prototype_dim=self.given("parameter/object_prototypes").shape[1],
            graph_hidden_dim=len(self.given("parameter/graph_layer1_bias")),
            graph_primitive_edges=self.variant == "primitive_edges",
        )
        backbone = Backbone(settings, [])
        backbone.map_shapes, backbone.block_widths = [(channels, 1, 1)], [channels]
        names = [tuple(f"{index:02}" for index in range(last + 1)) for last in pairs.max(axis=0)]
        vocabulary = Vocabulary(*names, pairs, self.given("input/pair_is_seen").numpy())
        return ProtoProp(backbone, settings, vocabulary).train()

    def given(self, key):
        return torch.from_numpy(ORACLE[f"{self.graph}/{key}"])

    def parameters(self):
        """Ours, under the oracle's names."""
        named = {}
        for head in HEADS:
            (layer,) = getattr(self.model, f"{head}_layers")
            linear, _, batch_norm = layer.project
            named[f"{head}_projection_weight"] = linear.weight
            named[f"{head}_projection_bias"] = linear.bias
            named[f"{head}_batchnorm_scale"] = batch_norm.weight
            named[f"{head}_batchnorm_shift"] = batch_norm.bias
            named[f"{head}_prototypes"] = layer.prototypes
        for number, layer in enumerate(self.model.graph.layers, start=1):
            named[f"graph_layer{number}_weight"] = layer.lin.weight
            named[f"graph_layer{number}_bias"] = layer.bias
        return named

    def gradient(self, loss, tensor):
        return torch.autograd.grad(self.losses[loss], tensor, retain_graph=True)[0]

    def check(self, key, ours):
        """Within 1e-4 of the largest magnitude. Some biases' gradients are only rounding."""
        theirs = self.given(f"{self.variant}/{key}").float()
        tolerance = max(1e-4 * theirs.abs().max().item(), 1e-6)
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=tolerance, msg=lambda message: f"{key}: {message}"
        )


@pytest.fixture(scope="module")
def shipped_settings(tmp_path_factory):
    space = load_space("utzappos-authors", data=str(tmp_path_factory.mktemp("data")))
    return space.settings(space.default_params())


@pytest.fixture(params=["aoclevr", "utzappos"])
def graph(request):
    return request.param


@pytest.fixture(params=["default", "primitive_edges"])
def case(request, graph, shipped_settings):
    return Case(graph, request.param, shipped_settings)


def test_the_scores_and_pooled_patches_are_the_authors(case):
    case.check("pair_scores", case.model.classifier()(case.model.embed(case.features)))
    for head, (match,) in zip(HEADS, case.model.match(case.features.maps), strict=True):
        case.check(f"{head}_scores", match.pooled_scores)
        case.check(f"{head}_pooled_patch", match.pool(case.given(f"input/{head}_labels")))


def test_every_loss_term_is_the_authors(case):
    assert case.losses.keys() == {"loss", *(f"loss_{term}" for term in TERMS)}
    for term in TERMS:
        case.check(f"loss_{term}", case.losses[f"loss_{term}"])
    case.check("loss_total", case.losses["loss"])


def test_the_totals_gradient_is_the_authors_for_the_input_and_every_parameter(case):
    parameters = case.parameters()
    assert set(parameters.values()) == set(case.model.parameters())
    for name, tensor in {"feature_map": case.feature_map, **parameters}.items():
        case.check(f"grad_total_wrt_{name}", case.gradient("loss", tensor))


@pytest.mark.parametrize("term", TERMS)
def test_each_terms_gradient_is_the_authors(graph, shipped_settings, term):
    case = Case(graph, "default", shipped_settings)
    case.check(f"grad_{term}_wrt_feature_map", case.gradient(f"loss_{term}", case.feature_map))
