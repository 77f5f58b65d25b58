"""Each baseline under the shared suite, and against a property that its paper states."""

import pytest
import torch
from torch.nn.functional import one_hot, triplet_margin_loss

from protoprop import Settings
from protoprop.backbones.base import Features
from protoprop.methods.baselines import tmn
from protoprop.methods.baselines.attop import swap_attributes
from protoprop.methods.baselines.base import euclidean_distances, random_other_label, triplet_loss
from protoprop.methods.baselines.causal import conditional_hsic
from protoprop.methods.plugins.check import check_method
from protoprop.settings import METHODS
from protoprop.testing import MethodSuite

BASELINES = [name for name, method in METHODS.items() if "baseline_dim" in method.reads]
NARROW = {"baseline_dim": 16, "baseline_hidden_dim": 32, "tmn_modules": 4, "tmn_module_dim": 8}


class _Narrow(MethodSuite):
    settings = NARROW | {"graph_hidden_dim": 24}


for name in BASELINES:
    globals()[f"Test_{name}"] = type(f"Test_{name}", (_Narrow,), {"model": name})


@pytest.fixture
def make(make_trainer):
    return lambda model, **settings: make_trainer(model=model, **NARROW | settings).model


def planted(model, count=192, seed=0):
    """Features that are a vector for the attribute plus one for the object, with noise."""
    centres = torch.randn(sum(model.label_counts), 128, generator=torch.Generator().manual_seed(0))
    generator, seen = torch.Generator().manual_seed(seed), model.seen.nonzero()[:, 0]
    labels = seen[torch.randint(len(seen), (count,), generator=generator)]
    pooled = centres[model.pairs().ends[:, labels]].sum(dim=0)
    return Features([], pooled + torch.randn(count, 128, generator=generator) / 2), labels


def fitted(model, steps=60):
    """Returns new features of the kind that it was trained on, and their targets."""
    adam, batch = torch.optim.Adam(model.parameters(), 1e-2), planted(model)
    for _ in range(steps):
        adam.zero_grad()
        model.objective(*batch)["loss"].backward()
        adam.step()
    features, labels = planted(model.eval().requires_grad_(False), seed=1)
    return features, model.targets(labels)


@pytest.mark.parametrize("name", BASELINES)
def test_without_word_vectors_it_learns_its_own(name, make):
    model = make(name)
    check_method(model.settings, 32, model.listed_vocabulary)
    assert model.words is None
    model.objective(*planted(model))["loss"].backward()
    assert model.vectors.grad.abs().sum() > 0


def test_cge_still_needs_word_vectors():
    with pytest.raises(ValueError, match="needs word vectors"):
        Settings(model="cge")


def test_another_label_is_any_but_its_own():
    torch.manual_seed(0)
    assert set(random_other_label(torch.full((200,), 2), 5).tolist()) == {0, 1, 3, 4}
    assert random_other_label(torch.zeros(3, dtype=torch.long), 1).tolist() == [0, 0, 0]


def test_the_triplet_loss_is_the_mean_over_the_negatives_that_could_be_drawn():
    torch.manual_seed(0)
    images, pairs, labels = torch.randn(4, 3), torch.randn(5, 3), torch.tensor([0, 1, 3, 3])
    seen = torch.tensor([True, True, False, True, True])
    drawn = [
        triplet_margin_loss(image, pairs[own], pairs[other], margin=0.5)
        for image, own in zip(images, labels, strict=True)
        for other in {0, 1, 3, 4} - {int(own)}
    ]
    ours = triplet_loss(euclidean_distances(images, pairs), labels, seen, 0.5)
    assert ours.item() == pytest.approx(torch.stack(drawn).mean().item(), abs=1e-5)


def test_le_plus_puts_an_image_nearer_its_pair_than_any_other_by_the_margin(make):
    features, targets = fitted(model := make("le_plus"))
    scores = model.classifier()(model.embed(features)).masked_fill(~model.seen, -torch.inf)
    best = scores.topk(2)
    assert (best.indices[:, 0] == targets.pairs).float().mean() > 0.95
    assert (best.values[:, 0] - best.values[:, 1]).median() > model.settings.triplet_margin


def test_attop_swaps_one_attribute_for_another_whatever_the_object():
    torch.manual_seed(0)
    operators, objects = torch.eye(4) + torch.randn(3, 4, 4) / 5, torch.randn(6, 1, 4)
    attributes, partner = torch.tensor([2, 0, 2, 0, 0, 2]), torch.tensor([1, 2, 0])
    images, expected = ((objects @ operators[a])[:, 0] for a in (attributes, partner[attributes]))
    torch.testing.assert_close(
        swap_attributes(images, attributes, operators, operators[partner]), expected
    )


def test_attop_charges_only_for_operators_that_do_not_commute(make):
    model = make("attop")
    batch, changes = planted(model), torch.randn_like(model.changes)
    model.changes.data = changes * torch.eye(16)
    assert model.objective(*batch)["loss_commutative"] < 1e-6
    model.changes.data = changes
    assert model.objective(*batch)["loss_commutative"] > 0.01


def test_tmn_knows_a_pair_only_by_gates_that_add_up_to_one(make):
    model = make("tmn", tmn_layers=3).eval().requires_grad_(False)
    embeddings, gates = model.embed(planted(model, 5)[0]), model.gates(model.tasks())
    assert (gates > 0).all()
    torch.testing.assert_close(gates.sum(dim=3), torch.ones(gates.shape[:3]))
    assert model.classifier()(embeddings).std(dim=1).min() > 1e-3
    model.gate.weight.zero_()
    assert model.classifier()(embeddings).std(dim=1).max() < 1e-6


def test_tmn_scores_as_its_modules_would_one_by_one(make, monkeypatch):
    monkeypatch.setattr(tmn, "_ACTIVATIONS_PER_BLOCK", 500)
    model = make("tmn", tmn_layers=3).eval().requires_grad_(False)
    embeddings, gates = model.embed(planted(model, 5)[0]), model.gates(model.tasks())[7]
    outputs = embeddings[2].view(4, 8)
    for layer, (weights, biases) in enumerate(zip(model.weights, model.biases, strict=True)):
        modules = [weights[j] @ (gates[layer, j] @ outputs) + biases[j, :, 0] for j in range(4)]
        outputs = torch.stack(modules).relu()
    expected = model.score(outputs.flatten())[0]
    torch.testing.assert_close(model.classifier()(embeddings)[2, 7], expected)


def test_symnet_moves_an_image_less_by_adding_an_attribute_that_it_has(make):
    features, targets = fitted(model := make("symnet"), steps=120)
    relative = model.embed(features)[:, : model.label_counts[0]]
    has = one_hot(targets.attributes, model.label_counts[0]).bool()
    assert (relative[has] > 0).float().mean() > 0.9
    assert (relative[~has] < 0).float().mean() > 0.9


def test_conditional_hsic_sees_only_the_dependence_that_the_condition_leaves():
    torch.manual_seed(0)
    classes = torch.cat([torch.randint(3, (600,)), torch.tensor([3])])
    given = one_hot(classes, 5).float()
    u, v = (3 * classes[:, None] + torch.randn(601, 2) for _ in range(2))
    assert conditional_hsic(u, v, given) < 0.1 < 10 < conditional_hsic(u, v, torch.ones(601, 1))
    by_class = [torch.cov(u[classes == c].T).square().sum() for c in range(3)]
    torch.testing.assert_close(conditional_hsic(u, u, given), torch.stack(by_class).mean())


def test_causal_frees_the_inferred_attribute_of_the_object(make):
    def dependence(weight):
        features, targets = fitted(model := make("causal", causal_independence=weight))
        attribute = model.embed(features)[:, 1]
        a, o = (one_hot(labels).float() for labels in targets[1:])
        return conditional_hsic(attribute / attribute.std(dim=0).norm(), o, a)

    assert dependence(30) < dependence(0) / 2


def test_compcos_scores_are_bounded_and_ignore_an_embeddings_length(make):
    model = make("compcos", compcos_temperature=0.1).eval().requires_grad_(False)
    classify = model.classifier()
    torch.testing.assert_close(classify(50 * (x := torch.randn(9, 16))), classify(x))
    own = classify(model.compose(model.vectors, model.pairs()))
    torch.testing.assert_close(own.diagonal(), own.amax(dim=1))
    torch.testing.assert_close(own.diagonal(), torch.full((len(own),), 10.0))


def test_cge_full_carries_an_unseen_pairs_neighbours_into_its_classifier(make):
    """Through the graph, a pair depends on attributes other than its own."""
    model = make("cge_full").eval()
    pair = int((~model.seen).nonzero()[0])
    model.classifier()(torch.randn(1, 16))[0, pair].backward()
    assert (model.vectors.grad.abs().sum(dim=1) > 0).all()
