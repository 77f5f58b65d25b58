"""Ensemble selection (Caruana et al. 2004), which chooses the models to average and their weights.

Candidates are added one at a time, with replacement, to the mean of their logits. The criterion is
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
from protoprop.evaluation.held_out import HeldOutScores

_ROUNDS = 20
# A new member must gain this much log-likelihood per image, since it makes the model slower.
_MIN_GAIN = 1e-3
# An ensemble's validation AUC may lie this far below that of the winner, which was chosen on it.
_AUC_TOLERANCE = 0.01
# The search's winner is the first candidate.
_WINNER = 0


class MemberWeight(NamedTuple):
    """How much a chosen candidate counts in the ensemble.

    Args:
        share: Its share of the votes. The members' shares add up to 1.
        scale: The inverse temperature that turns its scores into logits.
    """

    share: float
    scale: float


def select_ensemble(
    candidates: Sequence[Sequence[HeldOutScores]], fits: Callable[[list[int]], bool]
) -> dict[int, MemberWeight]:
    """Choose the members of an ensemble and their weights, greedily on validation.

    If the result's AUC is more than 0.01 below that of the search's winner, the winner gets more
    votes until it is not, or else is chosen alone.

    Args:
        candidates: Each candidate's validation scores, for each attribute column. The search's
            winner comes first.
        fits: A function that says whether the candidates with these indices may be in the final
            model together, as within its limits on size and latency.

    Returns:
        Each member's weight, by its index in `candidates`. It is empty if no candidate fits even
        alone. If only one does, its share and its scale are 1.
    """
    eligible = [index for index in range(len(candidates)) if fits([index])]
    if len(eligible) < 2:
        return dict.fromkeys(eligible, MemberWeight(share=1.0, scale=1.0))
    pool = _CandidatePool(candidates, eligible)

    votes: Counter[int] = Counter()
    for _ in range(_ROUNDS):
        allowed = [index for index in eligible if index in votes or fits([*votes, index])]
        merits = {}
        for index in allowed:
            merits[index] = pool.log_likelihood(votes + Counter([index]))
            if index not in votes:
                merits[index] -= _MIN_GAIN
        votes[max(merits, key=merits.__getitem__)] += 1

    if _WINNER in eligible:
        lowest_auc = pool.auc(Counter([_WINNER])) - _AUC_TOLERANCE
        while pool.auc(votes) < lowest_auc:
            if votes[_WINNER] < 10 * _ROUNDS and fits([*(votes.keys() | {_WINNER})]):
                votes = votes + Counter({_WINNER: 2})
            else:
                votes = Counter([_WINNER])
    return {
        index: MemberWeight(share=count / votes.total(), scale=pool.scales[index])
        for index, count in votes.items()
    }


class _CandidatePool:
    """The eligible candidates' logits, all on the shortlists of the first of them.

    Only the attribute columns that have both seen and unseen images are used.
    """

    def __init__(
        self, candidates: Sequence[Sequence[HeldOutScores]], eligible: Sequence[int]
    ) -> None:
        first = candidates[eligible[0]]
        columns = [column for column, scores in enumerate(first) if scores.has_seen_and_unseen]
        self._shortlists = [first[column] for column in columns]
        self._image_weights = [balanced_weights(shortlist) for shortlist in self._shortlists]
        self.scales: dict[int, float] = {}
        self._logits: dict[int, list[Tensor]] = {}
        for index in eligible:
            column_scores = [candidates[index][column] for column in columns]
            fits = fit_logits(column_scores)
            # A member has one weight in the ensemble, so its columns must share one scale.
            scale = statistics.geometric_mean(fit.scale for fit in fits)
            self.scales[index] = scale
            self._logits[index] = [
                scale
                * (scores.scores_of(shortlist.pairs) + fit.bias / fit.scale * shortlist.unseen)
                for scores, shortlist, fit in zip(
                    column_scores, self._shortlists, fits, strict=True
                )
            ]

    def log_likelihood(self, votes: Counter[int]) -> float:
        """Return the labels' mean log-likelihood, with seen and unseen images counting half."""
        return statistics.fmean(
            (weights @ logits.log_softmax(dim=1)[:, 0]).item()
            for logits, weights in zip(self._mean_logits(votes), self._image_weights, strict=True)
        )

    def auc(self, votes: Counter[int]) -> float:
        """Return the ensemble's exact AUC, as a mean over the columns."""
        columns = zip(self._mean_logits(votes), self._shortlists, strict=True)
        return mean_auc([replace(shortlist, scores=logits) for logits, shortlist in columns])

    def _mean_logits(self, votes: Counter[int]) -> list[Tensor]:
        """Return for each column the mean of the candidates' logits, weighted by their votes."""
        shares = torch.tensor([count / votes.total() for count in votes.values()])
        columns = zip(*(self._logits[index] for index in votes), strict=True)
        return [torch.tensordot(shares, torch.stack(column), dims=1) for column in columns]


def mean_auc(columns: Sequence[HeldOutScores]) -> float:
    """Compute the exact top-1 AUC of held-out scores, as a mean over the attribute columns.

    Args:
        columns: The scores of each column. One that lacks seen or unseen images is left out, and
            at least one must remain.

    Returns:
        The mean AUC.
    """
    return statistics.fmean(
        column.margins().exact_curve().area() for column in columns if column.has_seen_and_unseen
    )
