"""On made-up scores, whose true probabilities are known."""

import numpy as np
import pytest
import torch

from benchmarks.coverage import coverage
from protoprop.data import Vocabulary
from protoprop.evaluation.answers import calibration_error
from protoprop.evaluation.calibration import calibrate, popularity
from protoprop.evaluation.held_out import (
    HeldOutScores,
    scores_from_bytes,
    scores_to_bytes,
    shortlist,
    weighted_sum_of_scores,
)
from protoprop.evaluation.metrics import evaluate

SEEN = torch.arange(120) % 2 == 0


def draw(seed, images=3000, prior=None, seen=SEEN):
    """Labels, and the log likelihood of each pair."""
    generator = torch.Generator().manual_seed(seed)
    labels = (torch.ones(len(seen)) if prior is None else prior).multinomial(
        images, True, generator=generator
    )
    evidence = torch.randn(images, len(seen), generator=generator)
    evidence[torch.arange(images), labels] += 3
    return labels, 3 * evidence


def held(scores, labels, seen=SEEN):
    return HeldOutScores(*shortlist(scores, labels[:, None], seen), seen.clone())


@pytest.mark.parametrize(("scale", "handicap"), [(4, 6), (0.01, -0.02)])
def test_calibration_undoes_a_models_scale_and_its_lean_to_seen_pairs(scale, handicap):
    def scores(seed, prior=None):
        labels, logs = draw(seed, prior=prior)
        return scale * logs - handicap * ~SEEN, labels

    fitted = calibrate(held(*scores(0)))
    assert fitted.temperature == pytest.approx(scale, rel=0.12)
    for share in 0.5, 0.1:
        truth = handicap + scale * np.log(share / (1 - share))
        assert fitted.bias_at(share) == pytest.approx(truth, abs=0.35 * scale)
    new, labels = scores(9, torch.where(SEEN, 0.9, 0.1))
    best = ((new + fitted.bias_at(0.1) * ~SEEN) / fitted.temperature).softmax(dim=1).max(dim=1)
    assert calibration_error((best.indices == labels).numpy(), best.values.numpy()) < 0.03


def leaning(seed, handicap, scale=1.0):
    labels, logs = draw(seed, 1000)
    return held(scale * (logs - handicap * ~SEEN), labels)


def test_folds_that_score_on_another_scale_leave_the_calibration_alone():
    own = leaning(0, 6)
    alone, helped = calibrate(own), calibrate(own, [leaning(seed, 6, 20) for seed in (1, 2, 3)])
    assert helped.bias == pytest.approx(alone.bias, abs=0.1)
    assert helped.temperature == pytest.approx(alone.temperature, rel=0.05)


def test_folds_move_the_bias_where_it_varies_but_only_as_far_as_validation_allows():
    own = leaning(0, 6)
    alone = calibrate(own).bias
    near = calibrate(
        own, [leaning(seed, lean) for seed, lean in enumerate((4.5, 6.5, 8.5), 1)]
    ).bias
    far = calibrate(own, [leaning(seed, lean) for seed, lean in enumerate((12, 18, 24), 1)]).bias
    assert alone + 0.1 < near < far < alone + 3
    at_best, at_far = own.margins().curve_at([alone, far]).harmonic_means()
    assert at_far > at_best - 0.04


def test_unseen_pairs_of_popular_attributes_get_more_weight_where_they_are_commoner():
    pairs = np.indices((10, 12)).reshape(2, -1).T
    world = Vocabulary(
        tuple("abcdefghij"), tuple("abcdefghijkl"), pairs, pairs[:, 1] <= pairs[:, 0]
    )
    seen = torch.tensor(world.seen)
    labels, logs = draw(0, prior=popularity(world)[:, 0].exp(), seen=seen)
    fitted = calibrate(held(logs, labels, seen), world=world)
    assert (fitted.attribute_weight, fitted.object_weight) == pytest.approx((1, 0), abs=0.3)


def test_shortlists_average_and_store_as_the_whole_scores_would():
    labels, first = draw(0, 500)
    second = first + torch.randn(first.shape, generator=torch.Generator().manual_seed(1))
    stored = scores_from_bytes(
        scores_to_bytes({world: [held(second, labels)] for world in ("closed", "open")})
    )
    mean = weighted_sum_of_scores([(0.3, held(first, labels)), (0.7, stored["open"][0])])
    whole = evaluate(0.3 * first + 0.7 * second, labels, SEEN)
    assert mean.margins().exact_curve().area() == pytest.approx(whole.auc_exact, abs=1e-4)


def test_scores_with_nothing_in_them_still_give_a_finite_calibration():
    labels, logs = draw(0, 50)
    for scores in torch.zeros_like(logs), -logs, 1e3 * torch.eye(120)[labels]:
        fitted = calibrate(held(scores, labels))
        terms = [value for value in vars(fitted).values() if value is not None]
        assert np.isfinite(terms).all() and fitted.temperature > 0


def test_the_pairs_totals_add_up_to_the_score():
    labels, logs = draw(0, 500)
    metrics = evaluate(logs, labels, SEEN)

    def sides(metric):
        table = np.array(metrics.by_pair(metric))
        return [
            part[:, 2].sum() / part[:, 1].sum()
            for part in (table[table[:, 0] == k] for k in (0, 1))
        ]

    assert sum(sides("hm")) == pytest.approx(metrics.hm)
    assert sides("auc") == pytest.approx([metrics.auc_exact] * 2, abs=1e-6)


def test_intervals_cover_the_truth_as_those_over_seeds_alone_do_not():
    found = coverage(seen=14, unseen=8, draws=100)
    assert min(found[key] for key in ("hm", "auc", "hm_gain", "auc_gain")) >= 0.88
    assert found["hm_seeds_only"] < 0.6
