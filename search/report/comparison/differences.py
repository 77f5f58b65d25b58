"""Which differences exceed the noise, with Bonferroni's correction for how many are looked at."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from protoprop.evaluation.variance import VarianceEstimate, mean_totals, pair_variance
from search.report.comparison.entries import Comparison, EntryScores
from search.state.significance import t_test

ALL_SPLITS = "all"


class Difference(NamedTuple):
    """One mean minus another. low, high, p_value: corrected; None with no spread to go by."""

    difference: float
    paired: bool
    exceeds_noise: bool = False
    low: float | None = None
    high: float | None = None
    p_value: float | None = None


def difference(
    ours: Mapping[Any, float],
    theirs: Mapping[Any, float],
    family: int,
    pairs: VarianceEstimate | None = None,
) -> Difference:
    """A paired t-test where both have the same units, seeds or splits; else Welch's."""
    paired = ours.keys() == theirs.keys()
    second = [theirs[unit] for unit in (ours if paired else theirs)]
    test = t_test(list(ours.values()), second, paired, family, pairs)
    if test.margin is None:
        return Difference(test.difference, paired)
    # Scores are fractions, so no difference lies beyond ±1.
    low, high = max(test.difference - test.margin, -1), min(test.difference + test.margin, 1)
    return Difference(test.difference, paired, bool(test.exceeds_noise), low, high, test.p_value)


def _on_one_split(ours: EntryScores, theirs: EntryScores, key: str, family: int) -> Difference:
    """With the noise between pairs, if both tests recorded it."""
    known = key in ours.by_pair and key in theirs.by_pair and ours.comparable(theirs)
    pairs = (
        pair_variance(mean_totals([ours.by_pair[key]], [theirs.by_pair[key]])) if known else None
    )
    return difference(ours.by_seed(key), theirs.by_seed(key), family, pairs)


def family_size(comparison: Comparison) -> int:
    """Each other model on each split and, given several splits, over them all."""
    splits = len(comparison.splits)
    return max(1, (len(comparison.models) - 1) * (splits + (splits > 1)))


def differences(comparison: Comparison, key: str) -> dict[tuple[str, str | None], Difference]:
    """(model, split) -> the reference minus that model. Over all splits, the split is the unit."""
    family, against = family_size(comparison), comparison.against
    settled = {split: comparison.settled(split) for split in comparison.splits}
    # Splits that are the very same data are one unit.
    units = {e.run.fingerprint: e.split for e in comparison.entries if e.run}.values()
    found: dict[tuple[str, str | None], Difference] = {}
    for model in (model for model in comparison.models if model != against):
        both = {
            split: (s[against], s[model])
            for split, s in settled.items()
            if model in s and against in s and s[model].comparable(s[against])
        }
        for split, (ours, theirs) in both.items():
            found[model, split] = _on_one_split(ours, theirs, key, family)
        if len(both) == len(settled) > 1:
            first, second = ({u: both[u][side].mean[key] for u in units} for side in (0, 1))
            found[model, ALL_SPLITS] = difference(first, second, family)
    return found


def clear_leader(comparison: Comparison, split: str | None, key: str) -> str | None:
    """The model that is above every other one by more than the noise, if there is one."""
    scores, family = comparison.settled(split), family_size(comparison)
    if len(scores) < 2:
        return None
    best = scores.pop(leader := max(scores, key=lambda model: scores[model].mean[key]))
    gaps = (_on_one_split(best, other, key, family) for other in scores.values())
    clear = all(map(best.comparable, scores.values())) and all(gap.exceeds_noise for gap in gaps)
    return leader if clear else None
