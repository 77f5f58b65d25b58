"""Whole answers against brute force over every combination; metrics with several right values."""

from itertools import product

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from protoprop import InputError, evaluate
from protoprop.data import Split, Vocabulary
from protoprop.evaluation.joint import JointDistribution
from protoprop.evaluation.loop import metrics_from_blocks


def draw(seed):
    """A world in which each object has a pair in each group, and logits for it."""
    rng = np.random.default_rng(seed)
    objects, sizes = rng.integers(1, 5), rng.integers(1, 5, rng.integers(1, 5)).tolist()
    grids = [rng.random((size, objects)) < (0.6 if seed % 2 else 1) for size in sizes]
    for grid in grids:
        grid[rng.integers(len(grid), size=objects), range(objects)] = True
    pairs = np.argwhere(np.concatenate(grids))
    named = {f"g{g}": size for g, size in enumerate(sizes)} if len(sizes) > 1 else {}
    names = tuple(map(str, range(sum(sizes)))), tuple(map(str, range(objects)))
    words = Vocabulary(*names, pairs, rng.random(len(pairs)) < 0.5, named)
    return words, torch.tensor(3 * rng.standard_normal((5, len(pairs))), dtype=torch.float32)


def brute_force(words, logits):
    """Every answer's pairs, (answers, groups), and its probability for each image."""
    each = (range(group.pairs.start, group.pairs.stop) for group in words.columns)
    answers = torch.tensor([c for c in product(*each) if len(set(words.pairs[list(c), 1])) == 1])
    return answers, logits[:, answers].sum(dim=2).softmax(dim=1)


@pytest.mark.parametrize("seed", range(40))
def test_the_best_answers_and_the_marginals_equal_brute_force(seed):
    words, logits = draw(seed)
    joint, (answers, chances) = JointDistribution(words), brute_force(words, logits)
    for top in 1, 3, 1000:
        pairs, probabilities = joint.best(logits, top)
        expected = chances.topk(min(top, len(answers)))
        assert_close(probabilities, expected.values)
        assert torch.equal(pairs[:, :3], answers[expected.indices[:, :3]])
    values, objects = joint.ends[answers, 0], joint.ends[answers[:, 0], 1]
    has = (values[..., None] == torch.arange(len(words.attributes))).any(dim=1)
    is_of = objects[:, None] == torch.arange(len(words.objects))
    assert_close(joint.marginals(logits), (chances @ has.float(), chances @ is_of.float()))
    wanted = dict(list(enumerate(values[0].tolist()))[::2])
    for obj in None, objects[0].item():
        fits = has[:, list(wanted.values())].all(dim=1) & (True if obj is None else objects == obj)
        assert_close(joint.log_probability(logits, wanted, obj).exp(), chances @ fits.float())


def test_groups_that_agree_on_the_object_do_not_make_it_surer():
    pairs = np.indices((6, 4)).reshape(2, -1).T
    words = Vocabulary(
        tuple("abcdef"), tuple("wxyz"), pairs, pairs[:, 0] >= 0, dict.fromkeys("pqr", 2)
    )
    one = torch.randn(5, 8, generator=torch.Generator().manual_seed(0))
    joint = JointDistribution(words)
    _, objects = joint.marginals(joint.count_objects_once(one.repeat(1, 3)))
    assert_close(objects, one.softmax(dim=1).view(5, 2, 4).sum(dim=1))


def test_a_group_in_which_an_object_was_always_blank_has_no_say_in_it():
    pairs = np.indices((4, 3)).reshape(2, -1).T
    seen = (pairs[:, 0] < 2) | (pairs[:, 1] > 0)
    joint = JointDistribution(
        Vocabulary(tuple("abcd"), tuple("xyz"), pairs, seen, {"p": 2, "q": 2})
    )
    logits = torch.randn(5, 12, generator=torch.Generator().manual_seed(0))
    plain, lowered = (joint.count_objects_once(logits - n * torch.tensor(~seen)) for n in (0, 50))
    assert_close(joint.marginals(lowered), joint.marginals(plain))


def test_a_group_is_measured_on_its_own_cells_and_any_of_their_values_is_right():
    rng, pairs = np.random.default_rng(0), np.indices((6, 2)).reshape(2, -1).T
    words = Vocabulary(tuple("abcdef"), ("x", "y"), pairs, pairs[:, 0] % 3 > 0, {"p": 3, "q": 3})
    scores, labels = rng.standard_normal((300, 12)), np.full((300, 2, 2), ~0)
    labels[:, :, 0] = 2 * rng.integers(3, size=(300, 2)) + [0, 6]
    labels[:50, 0], labels[50:70, 0], labels[200:, 1] = (2, 4), (0, 2), ~0
    split = Split("val", None, ("",) * 300, labels, np.ones(12, dtype=bool))
    found = metrics_from_blocks(torch.tensor(scores).split(64), words, split, "closed", 1)

    best = labels[:, 0, 0].copy()
    best[:50] = np.where(scores[:50, 2] > scores[:50, 4], 2, 4)
    sided = np.r_[:50, 70:300]  # a seen and an unseen value together are on neither side
    with pytest.raises(InputError, match="by_column"):
        found.hm_at(0.0)
    assert found.by_column["p"] == evaluate(scores[sided, :6], best[sided], words.seen[:6])
    assert found.by_column["q"] == evaluate(
        scores[:200, 6:], labels[:200, 1, 0] - 6, words.seen[6:]
    )
    figures = found.as_dict()
    assert figures["hm"] == pytest.approx((figures["p/hm"] + figures["q/hm"]) / 2)
