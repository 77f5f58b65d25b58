"""How far a score would move on other pairs. The unit of chance is the pair, not the image.

A score is, to first order, a mean over the seen pairs' images plus one over the unseen pairs'.
The jackknife over pairs gives each mean's variance. Groups of attributes hide their pairs
independently, so their variances add. It needs no torch.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class PairTotal(NamedTuple):
    """total: what the pair's images add to the score, each as if it were its side's only one."""

    seen: bool
    images: int
    total: float
    column: int = 0


class VarianceEstimate(NamedTuple):
    """The variance of an estimate, and the degrees of freedom with which that is known."""

    variance: float
    dof: float


def pair_totals(
    values: NDArray[np.float64], pairs: NDArray[np.int64], seen: NDArray[np.bool_]
) -> list[PairTotal]:
    """Each argument has an entry for each image."""
    _, first, places, images = np.unique(pairs, True, True, True)
    columns = seen[first], images, np.bincount(places, values)
    return [PairTotal(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]


def hm_totals(
    right: NDArray[np.bool_], pairs: NDArray[np.int64], seen: NDArray[np.bool_]
) -> list[PairTotal]:
    """An image counts with the harmonic mean's slope along its side's accuracy."""
    of_seen, of_unseen = right[seen].mean(), right[~seen].mean()
    slopes = 2 * (np.where(seen, of_unseen, of_seen) / (of_seen + of_unseen or 1)) ** 2
    return pair_totals(right * slopes, pairs, seen)


def totals_of_column_mean(columns: Sequence[Sequence[PairTotal]]) -> list[PairTotal]:
    """Those of the mean of several groups' scores."""
    return [
        pair._replace(total=pair.total / len(columns), column=group)
        for group, pairs in enumerate(columns)
        for pair in pairs
    ]


def pair_variance(pairs: Sequence[PairTotal]) -> VarianceEstimate | None:
    """A side with one pair shows no spread. Its group is taken to be like the others, if any."""
    totals = [PairTotal(*pair) for pair in pairs]  # a journal holds them as lists
    groups = [
        [np.array([p[1:3] for p in totals if (p.column, p.seen) == (g, s)]) for s in (True, False)]
        for g in {pair.column for pair in totals}
    ]
    if not (sides := [side for both in groups if min(map(len, both)) > 1 for side in both]):
        return None
    parts = []
    for images, sums in (side.T for side in sides):
        without = (sums.sum() - sums) / (images.sum() - images)
        # A few large pairs are worth fewer than their number.
        effective = images.sum() ** 2 / (images**2).sum()
        variance = (len(images) - 1) * without.var() * 2 * len(groups) / len(sides)
        parts.append(VarianceEstimate(variance, max(effective - 1, 1)))
    return sum_variances(parts)


def sum_variances(parts: Iterable[VarianceEstimate]) -> VarianceEstimate:
    """Of independent causes, by Welch and Satterthwaite."""
    variances, dofs = np.array(list(parts)).T
    spread = (variances**2 / dofs).sum()
    dof = variances.sum() ** 2 / spread if spread else dofs.sum()
    return VarianceEstimate(float(variances.sum()), float(dof))


def mean_totals(
    models: Sequence[Sequence[PairTotal]], minus: Sequence[Sequence[PairTotal]] = ()
) -> list[PairTotal]:
    """Of several models on the same images or, with `minus`, of their lead over others."""
    totals = np.mean([[pair[2] for pair in model] for model in models], axis=0)
    if minus:
        totals -= [pair.total for pair in mean_totals(minus)]
    return [
        PairTotal(*p)._replace(total=t) for p, t in zip(models[0], totals.tolist(), strict=True)
    ]
