"""Where the exported model errs on the test images, in counts."""

from collections import Counter
from typing import NamedTuple

from search.report.tables import MISSING, Table, percent
from search.state.evidence import Evidence, Pair

# The most classes that an axis can name legibly.
MOST_CLASSES = 24


class PairScore(NamedTuple):
    pair: Pair
    seen: bool
    images: int
    right: int

    @property
    def accuracy(self) -> float:
        return self.right / self.images


class Confusion(NamedTuple):
    """counts[i][j]: the images of `names[i]` that were given `names[j]`.

    cut: whether classes were left out. A last column then sums the predictions of those.
    """

    names: list[str]
    counts: list[list[int]]
    cut: bool


def pair_scores(evidence: Evidence) -> list[PairScore]:
    """The pairs that have test images, those with the most errors first."""
    images: Counter[tuple[Pair, bool]] = Counter()
    right: Counter[Pair] = Counter()
    for outcome in evidence.outcomes:
        images[outcome.truth, outcome.seen] += outcome.images
        right[outcome.truth] += outcome.images * (outcome.predicted == outcome.truth)
    scores = [PairScore(pair, seen, total, right[pair]) for (pair, seen), total in images.items()]
    return sorted(scores, key=lambda score: (score.right - score.images, score.pair))


def confusion(evidence: Evidence, side: int) -> Confusion:
    """Of attributes (side 0) or objects (1); of a long list, the classes with the most errors."""
    names = (evidence.attributes, evidence.objects)[side]
    cells: Counter[tuple[int, int]] = Counter()
    totals: Counter[int] = Counter()
    for outcome in evidence.outcomes:
        cells[outcome.truth[side], outcome.predicted[side]] += outcome.images
        totals[outcome.truth[side]] += outcome.images
    worst = sorted(range(len(names)), key=lambda k: (cells[k, k] - totals[k], -totals[k]))
    shown = sorted(worst[:MOST_CLASSES])
    counts = [[cells[truth, predicted] for predicted in shown] for truth in shown]
    cut = len(shown) < len(names)
    if cut:
        counts = [[*row, totals[k] - sum(row)] for k, row in zip(shown, counts, strict=True)]
    return Confusion([names[k] for k in shown], counts, cut)


def error_summary(evidence: Evidence) -> str:
    """The errors by which half of the pair was wrong, as in the paper's appendix A.4.2."""
    kinds: Counter[tuple[bool, bool]] = Counter()
    for (attribute, obj), predicted, _, images in evidence.outcomes:
        kinds[attribute == predicted[0], obj == predicted[1]] += images
    errors = kinds.total() - kinds[True, True]
    if not errors:
        return f"It gets all {kinds.total():,} test images right."
    return (
        f"It gets {errors:,} of {kinds.total():,} test images wrong: {kinds[False, True]:,} in the "
        f"attribute alone, {kinds[True, False]:,} in the object alone and "
        f"{kinds[False, False]:,} in both."
    )


def mistake_tables(evidence: Evidence) -> dict[str, Table]:
    scores, rising = pair_scores(evidence), sorted(evidence.outcomes, key=lambda o: o.images)
    usual = {o.truth: evidence.name(o.predicted) for o in rising if o.predicted != o.truth}
    images = sum(score.images for score in scores)
    errors = images - sum(score.right for score in scores)
    pairs = Table.of(
        {
            "Pair": evidence.name(score.pair),
            "Seen": "yes" if score.seen else "no",
            "Images": score.images,
            "Accuracy": percent(score.accuracy),
            "Most taken for": usual.get(score.pair, MISSING),
        }
        for score in scores
    )
    groups = Table.of(
        {
            "Label": group.column,
            "Value": group.value,
            "Images": group.images,
            "Accuracy": percent(1 - group.errors / group.images),
            "% of images": percent(group.images / images),
            "% of errors": percent(group.errors / errors) if errors else MISSING,
        }
        for group in evidence.groups
    )
    return {f"pairs{evidence.suffix}": pairs, f"errors-by-label{evidence.suffix}": groups}
