"""Confidence intervals and t-tests, which the final test, the terminal and the report share."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from protoprop.evaluation.variance import VarianceEstimate, sum_variances

CONFIDENCE = 0.95


@dataclass(frozen=True)
class TTestResult:
    """The result of a two-sided t-test on the difference of two means over seeds.

    The optional figures are None unless both samples have two seeds or more, and the scores vary.
    The fields are stored keys, under `verdict` in a test's record.

    Args:
        difference: The first mean minus the second, as a fraction.
        error: The standard error of the difference.
        margin: Half the width of its confidence interval.
        p_value: The p-value, after any correction for multiple comparisons.
        exceeds_noise: Whether the interval excludes zero.
        over_pairs: Whether the noise between pairs is included, besides that between seeds.
    """

    difference: float
    error: float | None = None
    margin: float | None = None
    p_value: float | None = None
    exceeds_noise: bool | None = None
    over_pairs: bool = False

    def sentence(self) -> str:
        """Return a sentence on whether the difference exceeds the noise, in percentage points."""
        if self.margin is None or self.p_value is None:
            return "With no spread over seeds to go by, luck cannot be ruled out."
        low = 100 * (self.difference - self.margin)
        high = 100 * (self.difference + self.margin)
        p_value = "p < 0.001" if self.p_value < 0.001 else f"p = {self.p_value:.2g}"
        sources = "pairs and seeds" if self.over_pairs else "seeds"
        return (
            f"That {'exceeds' if self.exceeds_noise else 'is within'} the noise between {sources} "
            f"({CONFIDENCE:.0%} interval {low:+.1f} to {high:+.1f}, {p_value})."
        )


def t_test(
    ours: Sequence[float],
    theirs: Sequence[float],
    paired: bool = False,
    comparisons: int = 1,
    pair_noise: VarianceEstimate | None = None,
) -> TTestResult:
    """Test whether two mean scores differ, by Welch's t-test or by a paired one.

    Args:
        ours: The first configuration's score on each seed.
        theirs: The second configuration's score on each seed.
        paired: Whether the scores at the same index belong together, as they share a seed or fold.
        comparisons: How many comparisons this is one of, for Bonferroni's correction.
        pair_noise: The variance of the difference between attribute-object pairs, which all
            seeds share. With None, only the noise between seeds counts.

    Returns:
        The test of `ours` minus `theirs`.
    """
    difference = statistics.fmean(ours) - statistics.fmean(theirs)
    samples = [ours, theirs]
    if paired:
        samples = [[first - second for first, second in zip(ours, theirs, strict=True)]]
    if min(map(len, samples)) < 2:
        return TTestResult(difference)
    variances = [_variance_of_mean(sample) for sample in samples]
    if pair_noise:
        variances.append(pair_noise)
    noise = sum_variances(variances)
    error = math.sqrt(noise.variance)
    if error < 1e-9:  # Equal differences still vary by rounding.
        return TTestResult(difference)

    # scipy.stats has the whole test, but takes four times as long to import.
    from scipy.special import stdtr

    margin = _margin_of_error(noise, comparisons)
    tail_probability = float(stdtr(noise.dof, -abs(difference) / error))
    return TTestResult(
        difference,
        error=error,
        margin=margin,
        p_value=min(2 * comparisons * tail_probability, 1.0),
        exceeds_noise=abs(difference) > margin,
        over_pairs=bool(pair_noise),
    )


def _variance_of_mean(scores: Sequence[float]) -> VarianceEstimate:
    return VarianceEstimate(statistics.variance(scores) / len(scores), len(scores) - 1)


def _margin_of_error(noise: VarianceEstimate, comparisons: int = 1) -> float:
    """Return half the width of Student's interval, with Bonferroni's correction."""
    from scipy.special import stdtrit

    quantile = 1 - (1 - CONFIDENCE) / 2 / comparisons
    return noise.variance**0.5 * float(stdtrit(noise.dof, quantile))


def score_interval(mean: float, noise: VarianceEstimate) -> tuple[float, float]:
    """Return Student's 95% confidence interval for a score.

    Args:
        mean: The estimate of the score, as a fraction.
        noise: The variance of that estimate.

    Returns:
        The lower and the upper end, clipped to the range from 0 to 1.
    """
    margin = _margin_of_error(noise)
    return max(mean - margin, 0.0), min(mean + margin, 1.0)


def mean_interval(
    scores: Sequence[float], pair_noise: VarianceEstimate | None
) -> tuple[float, float] | None:
    """Return the 95% confidence interval of a mean score over training seeds.

    Args:
        scores: The score on each seed, as a fraction.
        pair_noise: The variance of the score between attribute-object pairs. If it is given,
            the interval also allows for the choice of the pairs that were scored.

    Returns:
        The lower and the upper end, or None with fewer than two scores.
    """
    if len(scores) < 2:
        return None
    variances = [_variance_of_mean(scores)]
    if pair_noise:
        variances.append(pair_noise)
    return score_interval(statistics.fmean(scores), sum_variances(variances))
