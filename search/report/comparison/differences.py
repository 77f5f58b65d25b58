"""Significance tests between models, with Bonferroni's correction for multiple comparisons."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from protoprop.evaluation.variance import VarianceEstimate, mean_totals, pair_variance
from search.report.comparison.entries import Comparison, EntryScores
from search.state.significance import t_test

# This stands in for a split's name in a difference that is taken over all the splits.
ALL_SPLITS = "all"


class Difference(NamedTuple):
    """The difference between two models' mean scores, with its t-test.

    The interval and the p-value are corrected for multiple comparisons. They are None if the
    scores have no spread to estimate the noise from, as with one seed.

    Args:
        difference: The first mean minus the second, as a fraction.
        paired: Whether the test was paired, by seed or by split.
        exceeds_noise: Whether the interval excludes zero.
        low: The lower end of the 95% interval.
        high: Its upper end.
        p_value: The two-sided p-value.
    """

    difference: float
    paired: bool
    exceeds_noise: bool = False
    low: float | None = None
    high: float | None = None
    p_value: float | None = None


def difference(
    first: Mapping[Any, float],
    second: Mapping[Any, float],
    family: int,
    between_pairs: VarianceEstimate | None = None,
) -> Difference:
    """Test the difference between two models' mean scores.

    The t-test is paired if both have the same keys, and is otherwise Welch's.

    Args:
        first: One model's scores as fractions, by seed or by split.
        second: The other model's.
        family: How many comparisons this is one of, for Bonferroni's correction.
        between_pairs: The variance that the choice of test pairs adds to the difference, if known.

    Returns:
        The first mean minus the second, with its interval and p-value.
    """
    paired = first.keys() == second.keys()
    second_scores = [second[key] for key in first] if paired else list(second.values())
    test = t_test(list(first.values()), second_scores, paired, family, between_pairs)
    if test.margin is None:
        return Difference(test.difference, paired)
    # Scores are fractions, so no difference lies beyond ±1.
    return Difference(
        test.difference,
        paired,
        exceeds_noise=bool(test.exceeds_noise),
        low=max(test.difference - test.margin, -1),
        high=min(test.difference + test.margin, 1),
        p_value=test.p_value,
    )


def family_size(comparison: Comparison) -> int:
    """Count the tests that Bonferroni's correction allows for.

    Args:
        comparison: The comparison.

    Returns:
        One for each model besides the reference on each split and, with several splits, one more
        for each such model over all of them. It is at least 1.
    """
    tests_per_model = len(comparison.splits)
    if len(comparison.splits) > 1:
        tests_per_model += 1
    return max(1, (len(comparison.models) - 1) * tests_per_model)


def differences(comparison: Comparison, key: str) -> dict[tuple[str, str | None], Difference]:
    """Test the reference model against each other model.

    Args:
        comparison: The comparison, whose `against` is the reference.
        key: The metric, such as "hm".

    Returns:
        For each (model, split) on which both have final and comparable scores, the reference
        minus that model. A model that has this on every one of several splits also gets an entry
        under `ALL_SPLITS`, in which the two models' means are paired by split.
    """
    family = family_size(comparison)
    reference = comparison.against
    scores_by_split = {split: comparison.final_scores(split) for split in comparison.splits}
    # Splits that are the very same data count only once.
    distinct_splits = {
        entry.run.fingerprint: entry.split for entry in comparison.entries if entry.run
    }.values()

    gaps: dict[tuple[str, str | None], Difference] = {}
    for model in comparison.models:
        if model == reference:
            continue
        shared = {
            split: scores
            for split, scores in scores_by_split.items()
            if model in scores
            and reference in scores
            and scores[model].comparable(scores[reference])
        }
        for split, scores in shared.items():
            gaps[model, split] = _difference_on_split(scores[reference], scores[model], key, family)
        if len(scores_by_split) > 1 and len(shared) == len(scores_by_split):
            first = {split: shared[split][reference].mean[key] for split in distinct_splits}
            second = {split: shared[split][model].mean[key] for split in distinct_splits}
            gaps[model, ALL_SPLITS] = difference(first, second, family)
    return gaps


def clear_leader(comparison: Comparison, split: str | None, key: str) -> str | None:
    """Find the model that is significantly better than every other one on a split.

    Args:
        comparison: The comparison. Only models with final scores are considered.
        split: The split, or None for the data as it is.
        key: The metric, such as "hm".

    Returns:
        The model's name. None if there is no such model, if fewer than two have final scores, or
        if their scores are not comparable.
    """
    scores = comparison.final_scores(split)
    family = family_size(comparison)
    if len(scores) < 2:
        return None
    leader = max(scores, key=lambda model: scores[model].mean[key])
    leader_scores = scores.pop(leader)
    if not all(map(leader_scores.comparable, scores.values())):
        return None
    gaps = (_difference_on_split(leader_scores, other, key, family) for other in scores.values())
    return leader if all(gap.exceeds_noise for gap in gaps) else None


def _difference_on_split(
    first: EntryScores, second: EntryScores, key: str, family: int
) -> Difference:
    """Test a difference over seeds, and over pairs too if both tests recorded each pair's part."""
    between_pairs = None
    if key in first.by_pair and key in second.by_pair and first.comparable(second):
        between_pairs = pair_variance(mean_totals([first.by_pair[key]], [second.by_pair[key]]))
    return difference(first.by_seed(key), second.by_seed(key), family, between_pairs)
