"""What the scores allow one to claim. Shared by the final test, the terminal and the report."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from protoprop.evaluation.variance import VarianceEstimate, sum_variances

CONFIDENCE = 0.95


@dataclass(frozen=True)
class TTestResult:
    """The difference of two means over seeds, by a two-sided t-test: Welch's, or a paired one.

    error: its standard error. margin: half the width of its confidence interval.
    All but `difference` are None unless both sides have two seeds or more, and these vary.
    over_pairs: whether the noise is that between pairs too.
    """

    difference: float
    error: float | None = None
    margin: float | None = None
    p_value: float | None = None
    exceeds_noise: bool | None = None
    over_pairs: bool = False

    def sentence(self) -> str:
        """Return whether the difference exceeds the noise, with its interval."""
        if self.margin is None or self.p_value is None:
            return "With no spread over seeds to go by, luck cannot be ruled out."
        low, high = (100 * (self.difference + sign * self.margin) for sign in (-1, 1))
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
    family: int = 1,
    pairs: VarianceEstimate | None = None,
) -> TTestResult:
    """`ours` minus `theirs`, each a score per seed.

    family: how many comparisons this is one of, for Bonferroni's correction.
    pairs: the difference's noise between pairs, which all seeds share.
    """
    difference = statistics.fmean(ours) - statistics.fmean(theirs)
    sides = [[a - b for a, b in zip(ours, theirs, strict=True)]] if paired else [ours, theirs]
    if min(map(len, sides)) < 2:
        return TTestResult(difference)
    noise = sum_variances([*map(_of_mean, sides), *filter(None, [pairs])])
    if (error := math.sqrt(noise.variance)) < 1e-9:  # equal gaps still differ by rounding
        return TTestResult(difference)

    # scipy.stats has the whole test, but takes four times as long to import.
    from scipy.special import stdtr

    margin = _margin(noise, family)
    p_value = min(2 * family * float(stdtr(noise.dof, -abs(difference) / error)), 1.0)
    return TTestResult(difference, error, margin, p_value, abs(difference) > margin, bool(pairs))


def _of_mean(scores: Sequence[float]) -> VarianceEstimate:
    return VarianceEstimate(statistics.variance(scores) / len(scores), len(scores) - 1)


def _margin(noise: VarianceEstimate, family: int = 1) -> float:
    from scipy.special import stdtrit

    return noise.variance**0.5 * float(stdtrit(noise.dof, 1 - (1 - CONFIDENCE) / 2 / family))


def score_interval(mean: float, noise: VarianceEstimate) -> tuple[float, float]:
    """Student's interval for a score."""
    return max(mean - _margin(noise), 0.0), min(mean + _margin(noise), 1.0)


def mean_interval(
    scores: Sequence[float], pairs: VarianceEstimate | None
) -> tuple[float, float] | None:
    """For the mean over training seeds and, given their noise, over other pairs too."""
    if len(scores) < 2:
        return None
    return score_interval(
        statistics.fmean(scores), sum_variances([_of_mean(scores), *filter(None, [pairs])])
    )
