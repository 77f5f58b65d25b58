"""Estimates how much a metric would vary if the split held other pairs.

The sampling unit is the pair, and not the image. To first order, a metric is a mean over the seen
pairs' images plus a mean over the unseen pairs' images. The jackknife over pairs gives each mean's
variance. Attribute columns hold out their pairs independently, so their variances add.

This module needs no torch.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class PairTotal(NamedTuple):
    """One pair's contribution to a metric.

    Journals store these as lists, so the order of the fields must not change.

    Args:
        seen: Whether it is a seen pair.
        images: Its number of images.
        total: The sum of its images' contributions. It is not yet divided by the number of all
            seen images, or of all unseen images.
        column: The index of its attribute column.
    """

    seen: bool
    images: int
    total: float
    column: int = 0


class VarianceEstimate(NamedTuple):
    """An estimated variance, as a t-test or a t-interval needs it.

    Args:
        variance: The variance of the metric.
        dof: The degrees of freedom with which it is known, which need not be a whole number.
    """

    variance: float
    dof: float


def pair_totals(
    values: NDArray[np.float64], pairs: NDArray[np.int64], seen: NDArray[np.bool_]
) -> list[PairTotal]:
    """Sum the images' contributions to a metric by pair.

    Args:
        values: Each image's contribution, of shape (images,).
        pairs: Each image's true pair.
        seen: Whether each image's true pair is seen.

    Returns:
        An entry for each pair that has images, in the order of the pairs' indices.
    """
    _, first_images, pair_of_image, image_counts = np.unique(
        pairs, return_index=True, return_inverse=True, return_counts=True
    )
    totals = np.bincount(pair_of_image, weights=values)
    rows = zip(seen[first_images].tolist(), image_counts.tolist(), totals.tolist(), strict=True)
    return [PairTotal(*row) for row in rows]


def hm_totals(
    correct: NDArray[np.bool_], pairs: NDArray[np.int64], seen: NDArray[np.bool_]
) -> list[PairTotal]:
    """Compute each pair's contribution to the harmonic mean of seen and unseen accuracy.

    A correct image of a seen pair contributes the harmonic mean's derivative by the seen accuracy,
    and one of an unseen pair its derivative by the unseen accuracy.

    Args:
        correct: Whether each image is classified correctly, of shape (images,).
        pairs: Each image's true pair.
        seen: Whether each image's true pair is seen.

    Returns:
        An entry for each pair that has images.
    """
    seen_accuracy = correct[seen].mean()
    unseen_accuracy = correct[~seen].mean()
    other_accuracy = np.where(seen, unseen_accuracy, seen_accuracy)
    slopes = 2 * (other_accuracy / (seen_accuracy + unseen_accuracy or 1)) ** 2
    return pair_totals(correct * slopes, pairs, seen)


def totals_of_column_mean(columns: Sequence[Sequence[PairTotal]]) -> list[PairTotal]:
    """Compute each pair's contribution to the mean of several attribute columns' metrics.

    Args:
        columns: For each column, its pairs' contributions to its own metric.

    Returns:
        All the pairs, each with its column's index, and its total divided by the number of columns.
    """
    return [
        pair._replace(total=pair.total / len(columns), column=index)
        for index, pairs in enumerate(columns)
        for pair in pairs
    ]


def pair_variance(pairs: Sequence[PairTotal]) -> VarianceEstimate | None:
    """Estimate a metric's variance over the choice of pairs, by the jackknife.

    An attribute column with only one seen pair, or only one unseen pair, shows no spread. It is
    taken to vary as much as the other columns do on average.

    Args:
        pairs: Each pair's contribution to the metric. Lists from a journal will do too.

    Returns:
        The estimate, or None if no column has at least two seen and two unseen pairs.
    """
    totals = [PairTotal(*pair) for pair in pairs]
    columns = {pair.column for pair in totals}
    # A stratum is the seen pairs of one column, or its unseen pairs.
    strata = []
    for column in columns:
        seen_pairs = [pair for pair in totals if pair.column == column and pair.seen]
        unseen_pairs = [pair for pair in totals if pair.column == column and not pair.seen]
        if len(seen_pairs) > 1 and len(unseen_pairs) > 1:
            strata += [seen_pairs, unseen_pairs]
    if not strata:
        return None

    estimates = []
    for stratum in strata:
        images, sums = np.array([(pair.images, pair.total) for pair in stratum]).T
        leave_one_out_means = (sums.sum() - sums) / (images.sum() - images)
        jackknife_variance = (len(images) - 1) * leave_one_out_means.var()
        # This scaling makes up for the columns that were left out.
        variance = jackknife_variance * 2 * len(columns) / len(strata)
        # Pairs of uneven size are worth fewer than their number.
        effective_pair_count = images.sum() ** 2 / (images**2).sum()
        estimates.append(VarianceEstimate(variance, dof=max(effective_pair_count - 1, 1)))
    return sum_variances(estimates)


def sum_variances(parts: Iterable[VarianceEstimate]) -> VarianceEstimate:
    """Add the variances of independent sources of noise.

    Args:
        parts: One estimate or more.

    Returns:
        The sum, with the degrees of freedom of the Welch-Satterthwaite equation.
    """
    variances, dofs = np.array(list(parts)).T
    denominator = (variances**2 / dofs).sum()
    dof = variances.sum() ** 2 / denominator if denominator else dofs.sum()
    return VarianceEstimate(float(variances.sum()), float(dof))


def mean_totals(
    models: Sequence[Sequence[PairTotal]], minus: Sequence[Sequence[PairTotal]] = ()
) -> list[PairTotal]:
    """Compute each pair's contribution to the mean metric of several models, or to a difference.

    Args:
        models: Each model's contributions by pair. All were scored on the same images. Lists from a
            journal will do too.
        minus: The same for other models, whose mean is subtracted pair by pair.

    Returns:
        An entry for each pair.
    """
    totals = np.mean([[PairTotal(*pair).total for pair in model] for model in models], axis=0)
    if minus:
        totals -= [pair.total for pair in mean_totals(minus)]
    return [
        PairTotal(*pair)._replace(total=total)
        for pair, total in zip(models[0], totals.tolist(), strict=True)
    ]
