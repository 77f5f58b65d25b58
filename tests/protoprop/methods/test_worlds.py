"""What a method may know of the pairs that validation and test list."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from protoprop import InputError, Settings
from protoprop.backbones.base import Features
from protoprop.data import Vocabulary
from protoprop.methods import pairs
from protoprop.methods.registry import build_model
from protoprop.settings import METHODS
from search.space import load_space
from search.workflows.checks import check_new_space
from tests.protoprop.conftest import TINY
from tests.protoprop.methods.test_baselines import NARROW
from tests.protoprop.methods.test_methods import EXAMPLE, plugged

VARIANTS = [
    {"model": name} for name in METHODS if not Settings(model=name, word_vectors="").frozen_backbone
] + [
    {"graph_layers": 3, "graph_primitive_edges": True, "label_smoothing": 0.1},
    {"graph_activation": "relu", "graph_dropout": 0.3, "graph_bias": True, "head_weight": 0.5},
]


def three_lists(names, seed):
    """The same training pairs with two random lists of unseen ones, and with all."""
    rng, grid = np.random.default_rng(seed), names.open_world().pairs
    seen = rng.random(len(grid)) < 0.4
    lists = seen | (rng.random((3, len(grid))) < [[0.5], [0.5], [1]])
    return [Vocabulary(names.attributes, names.objects, grid[own], seen[own]) for own in lists]


def scores_after_training(settings, vocabulary):
    torch.manual_seed(0)
    model, maps = build_model(settings, vocabulary, 32), torch.randn(16, 128, 2, 2)
    features = Features([maps], maps.mean(dim=(2, 3)))
    labels = torch.tensor(np.resize(np.flatnonzero(vocabulary.seen), 16))
    descent = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(2):
        descent.zero_grad()
        model.objective(features, labels)["loss"].backward()
        descent.step()
    embeddings = model.eval().embed(features)
    closed, opened = (model.listed_classifier(world)(embeddings) for world in ("closed", "open"))
    assert_close(opened[:, vocabulary.open_indices()], closed, rtol=1e-4, atol=1e-4)
    return opened


def assert_blind(settings, vocabularies):
    first, *others = (scores_after_training(settings, words) for words in vocabularies)
    assert all(first.equal(other) for other in others)


@pytest.mark.parametrize(("seed", "variant"), list(enumerate(VARIANTS)), ids=str)
@pytest.mark.parametrize("known", ["all", "seen"])
def test_no_score_depends_on_the_unseen_pairs_listed(variant, seed, known, shapes, word_file):
    settings = Settings(**TINY | NARROW | variant, word_vectors=word_file, known_pairs=known)
    assert_blind(settings, three_lists(shapes.vocabulary, seed))


def test_by_default_a_users_method_cannot_depend_on_them_either(shapes):
    settings = plugged(EXAMPLE.parent, "own_method.py:MyMethod")
    assert_blind(settings, three_lists(shapes.vocabulary, 0))


def test_the_papers_way_depends_on_the_list_and_is_ours_where_that_holds_every_pair(shapes):
    lists, papers = three_lists(shapes.vocabulary, 0), Settings(**TINY, known_pairs="listed")
    partial, _, whole = (scores_after_training(papers, words) for words in lists)
    assert not torch.allclose(partial, whole, rtol=1e-2)
    assert scores_after_training(Settings(**TINY), lists[0]).equal(whole)


def test_a_vast_vocabulary_trains_on_its_seen_pairs_alone(shapes, monkeypatch):
    monkeypatch.setattr(pairs, "LARGEST_GRID", 23)
    words, *_ = three_lists(shapes.vocabulary, 0)
    every, seen = (Settings(**TINY, known_pairs=known) for known in ("all", "seen"))
    assert scores_after_training(every, words).equal(scores_after_training(seen, words))


def test_a_benchmarks_space_goes_to_the_open_world_only_without_its_list(tmp_path):
    with pytest.raises(InputError, match=r"known_pairs: listed .* no open world"):
        check_new_space(load_space("utzappos", ["world=open"], data=str(tmp_path)))
    space = load_space("utzappos", ["world=open", "known_pairs=all"], data=str(tmp_path))
    check_new_space(space)
    assert space.prior("known_pairs") == "all"
