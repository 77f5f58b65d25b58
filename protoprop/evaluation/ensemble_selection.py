"""Ensemble selection (Caruana et al. 2004): which models to average, and with what weights.

Candidates are added one at a time, with replacement, to the mean of their logits. The measure is
the likelihood of the validation labels, which is far less noisy than an AUC on a few unseen pairs.
"""

import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from protoprop.evaluation.calibration import balanced_weights, fit_logits
from protoprop.evaluation.held_out import HeldOut

_ROUNDS = 20
# A new member must gain this much log-likelihood an image, since it makes the model slower.
_LEAST_GAIN = 1e-3
# How far an ensemble's validation AUC may lie below the winner's, which is chosen by it.
_TOLERANCE = 0.01


class Choice(NamedTuple):
    """A candidate's part in the ensemble.

    Args:
        share: Its share of the vote.
        scale: What makes its scores logits.
    """

    share: float
    scale: float


def select_ensemble(
    candidates: Sequence[Sequence[HeldOut]], fits: Callable[[list[int]], bool]
) -> dict[int, Choice]:
    """Choose the members of an ensemble.

    Args:
        candidates: Each one's validation scores, for each attribute column. The winner is first.
        fits: Says whether these candidates may be delivered together.

    Returns:
        Each member's part, by its place among the candidates; nothing if not even one fits.
    """
    eligible = [place for place in range(len(candidates)) if fits([place])]
    if len(eligible) < 2:
        return dict.fromkeys(eligible, Choice(1.0, 1.0))
    pool = _Pool(candidates, eligible)
    votes: Counter[int] = Counter()
    for _ in range(_ROUNDS):
        allowed = [place for place in eligible if place in votes or fits([*votes, place])]
        likelihoods = {place: pool.likelihood(votes + Counter([place])) for place in allowed}
        votes[max(allowed, key=lambda p: likelihoods[p] - _LEAST_GAIN * (p not in votes))] += 1
    if eligible[0] == 0:
        least = pool.auc(Counter([0])) - _TOLERANCE
        while pool.auc(votes) < least:  # never worse than the winner alone
            can_grow = votes[0] < 10 * _ROUNDS and fits([*(votes.keys() | {0})])
            votes = votes + Counter([0, 0]) if can_grow else Counter([0])
    return {place: Choice(n / votes.total(), pool.scales[place]) for place, n in votes.items()}


class _Pool:
    """The candidates' logits, all on the pairs that the first one ranks highest for each image."""

    def __init__(self, candidates: Sequence[Sequence[HeldOut]], eligible: Sequence[int]) -> None:
        first = candidates[eligible[0]]
        columns = [column for column, held in enumerate(first) if held.has_seen_and_unseen]
        self._frames = [first[column] for column in columns]
        self._counts = [balanced_weights(held) for held in self._frames]
        self.scales: dict[int, float] = {}
        self._logits: dict[int, list[Tensor]] = {}
        for place in eligible:
            own = [candidates[place][column] for column in columns]
            fits = fit_logits(own)
            self.scales[place] = scale = statistics.geometric_mean(fit.scale for fit in fits)
            self._logits[place] = [
                scale * (held.scores_of(frame.pairs) + fit.bias / fit.scale * frame.unseen)
                for held, frame, fit in zip(own, self._frames, fits, strict=True)
            ]

    def likelihood(self, votes: Counter[int]) -> float:
        """Return the labels' log-likelihood, in which seen and unseen pairs count half each."""
        parts = zip(self._mean(votes), self._counts, strict=True)
        return statistics.fmean((w @ own.log_softmax(dim=1)[:, 0]).item() for own, w in parts)

    def auc(self, votes: Counter[int]) -> float:
        """Return the mean of the columns' AUCs."""
        parts = zip(self._mean(votes), self._frames, strict=True)
        return mean_auc([replace(frame, scores=own) for own, frame in parts])

    def _mean(self, votes: Counter[int]) -> list[Tensor]:
        shares = torch.tensor([count / votes.total() for count in votes.values()])
        columns = zip(*(self._logits[place] for place in votes), strict=True)
        return [torch.tensordot(shares, torch.stack(column), dims=1) for column in columns]


def mean_auc(columns: Sequence[HeldOut]) -> float:
    """Return the mean exact AUC of the attribute columns that have one."""
    return statistics.fmean(
        h.margins().exact_curve().area() for h in columns if h.has_seen_and_unseen
    )
