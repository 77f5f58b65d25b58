"""How good a model's answers are, and whether their probabilities can be trusted."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from protoprop.data.vocabulary import ColumnLabels, Vocabulary

_BINS = 15
_THRESHOLDS = (*(step / 20 for step in range(20)), 0.99)


class TopAnswers(NamedTuple):
    """The best answer for each image of a split.

    labels, marginals: (images, groups + 1) each group's attribute and then the object, as indices,
        and their own probabilities.
    """

    labels: NDArray[np.int64]
    probability: NDArray[np.float32]
    marginals: NDArray[np.float32]
    in_distribution: NDArray[np.bool_]


@dataclass(frozen=True)
class AnswerMetrics:
    """How often a model's best answers are right. An accuracy over no images is None.

    Args:
        accuracy: Of whole answers.
        attribute_accuracy: Of their attributes.
        object_accuracy: Of their objects.
        seen_accuracy: Of whole answers, on images of seen pairs.
        unseen_accuracy: Of whole answers, on images of unseen pairs.
        ece: The expected calibration error of their probabilities.
        images: How many images have a value in this column, if these metrics are one column's.
        by_column: Each attribute column's metrics, if there are several columns.
    """

    accuracy: float | None
    attribute_accuracy: float | None
    object_accuracy: float | None
    seen_accuracy: float | None
    unseen_accuracy: float | None
    ece: float
    images: int | None = None
    by_column: Mapping[str, "AnswerMetrics"] = field(default_factory=dict)

    def as_dict(self) -> dict[str, float]:
        """Return the metrics that are defined, with each column's as in "colour/accuracy"."""
        overall = {
            name: value for name, value in vars(self).items() if isinstance(value, int | float)
        }
        return overall | flattened({name: own.as_dict() for name, own in self.by_column.items()})


class GradedAnswers:
    """Guesses beside the truth. attributes: (images, groups), true also where a cell is blank."""

    def __init__(
        self, vocabulary: Vocabulary, labels: NDArray[np.int64], answers: TopAnswers
    ) -> None:
        self.vocabulary, self.labels, self.answers = vocabulary, labels, answers
        self.columns = list(vocabulary.cells(labels))
        named = vocabulary.pairs[labels.clip(min=0), 0] == answers.labels[:, :-1, None]
        self.attributes = (named & (labels >= 0)).any(axis=2) | (labels[..., 0] < 0)
        self.objects = vocabulary.objects_of(labels) == answers.labels[:, -1]
        self.right = self.attributes.all(axis=1) & self.objects
        self.seen = ~vocabulary.has_unseen(labels)
        self.unseen = np.any([cells.unseen for cells in self.columns], axis=0)

    @property
    def correct_and_confidence(self) -> tuple[NDArray[np.bool_], NDArray[np.float32]]:
        """Whether answers are right, and their probabilities, where just one answer is right."""
        exact = ((self.labels >= 0).sum(axis=2) == 1).all(axis=1)
        kept = exact if exact.any() else ~exact
        return self.right[kept], self.answers.probability[kept]

    def pair_right(self, column: int) -> NDArray[np.bool_]:
        return self.attributes[:, column] & self.objects

    def metrics(self) -> AnswerMetrics:
        """Return the accuracies and the calibration error, overall and for each column."""
        ece = calibration_error(*self.correct_and_confidence)
        attributes = self.attributes.all(axis=1)
        overall = _answer_metrics(attributes, self.objects, self.seen, self.unseen, ece)
        if not self.vocabulary.column_sizes:
            return overall
        by_column = {
            cells.column.name: self._column_metrics(index, cells)
            for index, cells in enumerate(self.columns)
            if cells.known.any()
        }
        return replace(overall, by_column=by_column)

    def on_new_combinations(self, trained: NDArray[np.int64]) -> dict[str, float]:
        """Of images with a value in each group, whose values no training image has together."""
        known = set().union(*_combinations(trained))
        new = [bool(own) and known.isdisjoint(own) for own in _combinations(self.labels)]
        accuracy = {"new_combination_accuracy": float(self.right[new].mean())} if any(new) else {}
        return accuracy | {"new_combination_images": sum(new)}

    def _column_metrics(self, index: int, cells: ColumnLabels) -> AnswerMetrics:
        known = cells.known
        right = self.attributes[known, index]
        ece = calibration_error(right, self.answers.marginals[known, index])
        seen, unseen = cells.seen[known], cells.unseen[known]
        metrics = _answer_metrics(right, self.objects[known], seen, unseen, ece)
        return replace(metrics, images=len(right))


def _combinations(labels: NDArray[np.int64]) -> list[set[tuple[int, ...]]]:
    return [set(product(*([p for p in cell if p >= 0] for cell in row))) for row in labels.tolist()]


def _answer_metrics(
    attribute_right: NDArray[np.bool_],
    object_right: NDArray[np.bool_],
    seen: NDArray[np.bool_],
    unseen: NDArray[np.bool_],
    ece: float,
) -> AnswerMetrics:
    both_right = attribute_right & object_right
    return AnswerMetrics(
        accuracy=_accuracy(both_right),
        attribute_accuracy=_accuracy(attribute_right),
        object_accuracy=_accuracy(object_right),
        seen_accuracy=_accuracy(both_right[seen]),
        unseen_accuracy=_accuracy(both_right[unseen]),
        ece=ece,
    )


def _accuracy(right: NDArray[np.bool_]) -> float | None:
    return float(right.mean()) if len(right) else None


def flattened(columns: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """Journals and tables hold a group's figures beside the others, as "colour/hm"."""
    return {f"{name}/{key}": value for name, own in columns.items() for key, value in own.items()}


def nested(figures: Mapping[str, Any]) -> dict[str, Any]:
    """As users get them: "colour/hm" under `groups`, `colour`, `hm`."""
    whole: dict[str, Any] = {key: value for key, value in figures.items() if "/" not in key}
    for key, value in figures.items():
        name, slash, metric = key.rpartition("/")
        if slash:
            whole.setdefault("groups", {}).setdefault(name, {})[metric] = value
    return whole


def reliability(right: NDArray[np.bool_], confidence: NDArray[Any]) -> list[dict[str, float]]:
    """For each of equal ranges of confidence that has images: their mean, and their accuracy."""
    bins = np.minimum(confidence * _BINS, _BINS - 1).astype(int)
    return [
        {"confidence": float(confidence[own].mean()), "accuracy": float(right[own].mean())}
        | {"images": int(own.sum())}
        for own in (bins == each for each in np.unique(bins))
    ]


def calibration_error(right: NDArray[np.bool_], confidence: NDArray[Any]) -> float:
    """The expected calibration error of Guo et al. (2017)."""
    bins = reliability(right, confidence)
    return sum(b["images"] * abs(b["confidence"] - b["accuracy"]) for b in bins) / len(right)


def coverage(
    right: NDArray[np.bool_], confidence: NDArray[Any], in_distribution: NDArray[np.bool_]
) -> list[dict[str, float]]:
    """At each `min_confidence`: the share of the images that is answered, and its accuracy."""
    return [
        {"min_confidence": least, "answered": float(kept.mean())}
        | {"accuracy": float(right[kept].mean())}
        for least in _THRESHOLDS
        if (kept := in_distribution & (confidence >= least)).any()
    ]
