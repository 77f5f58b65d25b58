"""The final model's errors on the test images, counted by pair, by class and by other labels."""

from collections import Counter
from typing import NamedTuple

from search.report.tables import MISSING, Table, percent
from search.state.evidence import Evidence, Pair

# A chart's axis can name at most this many classes legibly.
MOST_CLASSES = 24


class PairScore(NamedTuple):
    """The final model's result on the test images of one pair.

    Args:
        pair: The indices of its attribute and its object.
        seen: Whether it is a training pair.
        images: How many test images show it.
        right: How many of those were predicted correctly.
    """

    pair: Pair
    seen: bool
    images: int
    right: int

    @property
    def accuracy(self) -> float:
        """The fraction of its images that were predicted correctly."""
        return self.right / self.images


class Confusion(NamedTuple):
    """A confusion matrix of attributes or of objects.

    Args:
        names: The classes that it shows.
        counts: `counts[i][j]` is the number of images of `names[i]` predicted as `names[j]`.
        is_truncated: Whether some classes are left out. A further, last column then sums the
            predictions of those classes.
    """

    names: list[str]
    counts: list[list[int]]
    is_truncated: bool


def pair_scores(evidence: Evidence) -> list[PairScore]:
    """Count the test images and the correct predictions of each pair.

    Args:
        evidence: The test's evidence for one attribute column.

    Returns:
        A score for each pair that has test images, those with the most errors first.
    """
    images: Counter[tuple[Pair, bool]] = Counter()
    right: Counter[Pair] = Counter()
    for outcome in evidence.outcomes:
        images[outcome.truth, outcome.seen] += outcome.images
        if outcome.predicted == outcome.truth:
            right[outcome.truth] += outcome.images
    scores = [PairScore(pair, seen, total, right[pair]) for (pair, seen), total in images.items()]
    return sorted(scores, key=lambda score: (score.right - score.images, score.pair))


def confusion(evidence: Evidence, axis: int) -> Confusion:
    """Build the confusion matrix of the attributes or of the objects.

    Args:
        evidence: The test's evidence for one attribute column.
        axis: 0 for the attributes, and 1 for the objects.

    Returns:
        The matrix. Of more than `MOST_CLASSES` classes, it has those with the most errors.
    """
    names = evidence.objects if axis else evidence.attributes
    cells: Counter[tuple[int, int]] = Counter()
    totals: Counter[int] = Counter()
    for outcome in evidence.outcomes:
        cells[outcome.truth[axis], outcome.predicted[axis]] += outcome.images
        totals[outcome.truth[axis]] += outcome.images

    def most_errors_first(label: int) -> tuple[int, int]:
        errors = totals[label] - cells[label, label]
        return -errors, -totals[label]

    shown = sorted(sorted(range(len(names)), key=most_errors_first)[:MOST_CLASSES])
    counts = [[cells[truth, predicted] for predicted in shown] for truth in shown]
    is_truncated = len(shown) < len(names)
    if is_truncated:
        for truth, row in zip(shown, counts, strict=True):
            row.append(totals[truth] - sum(row))
    return Confusion([names[label] for label in shown], counts, is_truncated)


def error_summary(evidence: Evidence) -> str:
    """Count the errors by which half of the pair was wrong, as in the paper's appendix A.4.2.

    Args:
        evidence: The test's evidence for one attribute column.

    Returns:
        A sentence with the errors in the attribute alone, in the object alone, and in both.
    """
    # The key says whether the attribute was right, and whether the object was.
    counts: Counter[tuple[bool, bool]] = Counter()
    for (attribute, obj), predicted, _, images in evidence.outcomes:
        counts[attribute == predicted[0], obj == predicted[1]] += images
    errors = counts.total() - counts[True, True]
    if not errors:
        return f"It gets all {counts.total():,} test images right."
    return (
        f"It gets {errors:,} of {counts.total():,} test images wrong: {counts[False, True]:,} in "
        f"the attribute alone, {counts[True, False]:,} in the object alone and "
        f"{counts[False, False]:,} in both."
    )


def mistake_tables(evidence: Evidence) -> dict[str, Table]:
    """Tabulate the errors by pair, and by the values of the data's other label columns.

    Args:
        evidence: The test's evidence for one attribute column.

    Returns:
        The tables "pairs" and "errors-by-label". With several attribute columns, the column's
        name is appended to each of these names.
    """
    scores = pair_scores(evidence)
    # In rising order of frequency, a pair's commonest wrong prediction overwrites the others.
    commonest_mistake = {
        outcome.truth: evidence.name(outcome.predicted)
        for outcome in sorted(evidence.outcomes, key=lambda outcome: outcome.images)
        if outcome.predicted != outcome.truth
    }
    images = sum(score.images for score in scores)
    errors = images - sum(score.right for score in scores)
    by_pair = Table.of(
        {
            "Pair": evidence.name(score.pair),
            "Seen": "yes" if score.seen else "no",
            "Images": score.images,
            "Accuracy": percent(score.accuracy),
            "Most taken for": commonest_mistake.get(score.pair, MISSING),
        }
        for score in scores
    )
    by_label = Table.of(
        {
            "Label": label.column,
            "Value": label.value,
            "Images": label.images,
            "Accuracy": percent(1 - label.errors / label.images),
            "% of images": percent(label.images / images),
            "% of errors": percent(label.errors / errors) if errors else MISSING,
        }
        for label in evidence.groups
    )
    return {f"pairs{evidence.suffix}": by_pair, f"errors-by-label{evidence.suffix}": by_label}
