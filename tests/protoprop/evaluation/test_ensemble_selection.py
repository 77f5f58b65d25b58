"""On made-up scores, of which it is known which are worth averaging."""

import pytest
import torch

from protoprop.evaluation.ensemble_selection import mean_auc, select_ensemble
from protoprop.evaluation.held_out import weighted_sum_of_scores
from tests.protoprop.evaluation.test_calibration import SEEN, held

LABELS = torch.randint(len(SEEN), (600,), generator=torch.Generator().manual_seed(0))


def candidate(seed, strength, scale=1.0):
    evidence = torch.randn(len(LABELS), len(SEEN), generator=torch.Generator().manual_seed(seed))
    evidence[torch.arange(len(LABELS)), LABELS] += strength
    return [held(scale * evidence, LABELS)]


def auc_of(candidates, chosen):
    parts = [(own.share * own.scale, candidates[place][0]) for place, own in chosen.items()]
    return mean_auc([weighted_sum_of_scores(parts)])


def test_unlike_models_are_averaged_whatever_their_scales_and_noise_is_left_out():
    candidates = [
        candidate(1, 2.5),
        candidate(2, 2.5, scale=500),
        candidate(3, 0),
        candidate(1, 2.5),
    ]
    chosen = select_ensemble(candidates, lambda _: True)
    assert set(chosen) == {0, 1}
    assert [own.share for own in chosen.values()] == pytest.approx([0.5, 0.5], abs=0.11)
    assert chosen[0].scale / chosen[1].scale == pytest.approx(500, rel=0.2)
    assert auc_of(candidates, chosen) > mean_auc(candidates[0]) + 0.2


def test_members_keep_the_limit_even_if_that_leaves_out_the_winner():
    candidates = [candidate(seed, strength) for seed, strength in enumerate((3, 2, 2, 2), 1)]
    costs = 5, 1, 1, 1
    chosen = select_ensemble(candidates, lambda places: sum(costs[p] for p in places) <= 2)
    assert len(chosen) == 2 and 0 not in chosen
    assert select_ensemble(candidates, lambda _: False) == {}


@pytest.mark.parametrize("seed", range(5))
def test_the_ensemble_is_never_worse_than_the_winner_on_validation(seed):
    strengths = (3 * torch.rand(4, generator=torch.Generator().manual_seed(seed))).tolist()
    candidates = [candidate(10 * seed + n, own) for n, own in enumerate(sorted(strengths)[::-1], 1)]
    chosen = select_ensemble(candidates, lambda places: len(places) <= 1 + seed % 3)
    assert sum(own.share for own in chosen.values()) == pytest.approx(1)
    assert auc_of(candidates, chosen) >= mean_auc(candidates[0]) - 0.02
