"""Measures how accurate a model's answers are, and whether their probabilities can be trusted.

An answer is what a prediction gives for one image: an object, and an attribute from each column.
Unlike those of `metrics`, these metrics are at the model's own bias.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from protoprop.data.vocabulary import ColumnLabels, Vocabulary

_CONFIDENCE_BINS = 15
_CONFIDENCE_THRESHOLDS = (*(step / 20 for step in range(20)), 0.99)


class TopAnswers(NamedTuple):
    """The best answer for each image of a split.

    Args:
        labels: Each column's attribute and then the object, as indices of shape
            (images, columns + 1).
        probability: The probability of the whole answer, of shape (images,).
        marginals: The probability of each of `labels` by itself, in the same shape.
        in_distribution: An (images,) mask that is false for the out-of-distribution images.
    """

    labels: NDArray[np.int64]
    probability: NDArray[np.float32]
    marginals: NDArray[np.float32]
    in_distribution: NDArray[np.bool_]


@dataclass(frozen=True)
class AnswerMetrics:
    """How often a model's best answers are correct, as fractions.

    An accuracy over no images is None.

    Args:
        accuracy: The accuracy of whole answers.
        attribute_accuracy: The accuracy of their attributes.
        object_accuracy: The accuracy of their objects.
        seen_accuracy: The accuracy of whole answers, on images of seen pairs.
        unseen_accuracy: The accuracy of whole answers, on images of unseen pairs.
        ece: The expected calibration error of the answers' probabilities. For one column, it is
            that of the attribute's own probability.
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
        """Return the metrics that are not None, with each column's as in "colour/accuracy"."""
        overall = {
            name: value for name, value in vars(self).items() if isinstance(value, int | float)
        }
        by_column = {name: metrics.as_dict() for name, metrics in self.by_column.items()}
        return overall | flatten_column_metrics(by_column)


class GradedAnswers:
    """A model's answers for a split, each compared with the image's true labels.

    Args:
        vocabulary: The pairs that `labels` indexes.
        labels: The true labels, as `Split.labels` holds them.
        answers: The model's best answer for each image.

    Attributes:
        columns: The true labels of each attribute column.
        attributes: An (images, columns) mask of the correct attributes. Any of a cell's values is
            correct, and so is any answer for a blank cell.
        objects: An (images,) mask of the correct objects.
        right: An (images,) mask of the answers that are correct in the object and every column.
        seen: An (images,) mask of the images that have no unseen pair.
        unseen: An (images,) mask of the images whose pairs are all unseen in at least one column.
    """

    def __init__(
        self, vocabulary: Vocabulary, labels: NDArray[np.int64], answers: TopAnswers
    ) -> None:
        self.vocabulary = vocabulary
        self.labels = labels
        self.answers = answers
        self.columns = list(vocabulary.labels_by_column(labels))
        true_attributes = vocabulary.pairs[labels.clip(min=0), 0]
        matches = (true_attributes == answers.labels[:, :-1, None]) & (labels >= 0)
        is_blank = labels[..., 0] < 0
        self.attributes = matches.any(axis=2) | is_blank
        self.objects = vocabulary.objects_of(labels) == answers.labels[:, -1]
        self.right = self.attributes.all(axis=1) & self.objects
        self.seen = ~vocabulary.has_unseen(labels)
        self.unseen = np.any([column.unseen for column in self.columns], axis=0)

    @property
    def correct_and_confidence(self) -> tuple[NDArray[np.bool_], NDArray[np.float32]]:
        """Each answer's correctness and probability, for the images with only one right answer."""
        is_unambiguous = ((self.labels >= 0).sum(axis=2) == 1).all(axis=1)
        # If there is no such image, all the images are used.
        included = is_unambiguous if is_unambiguous.any() else ~is_unambiguous
        return self.right[included], self.answers.probability[included]

    def pair_correct(self, column: int) -> NDArray[np.bool_]:
        """Tell for which images both the object and one column's attribute are correct.

        Args:
            column: The attribute column's index.

        Returns:
            A mask of shape (images,). Where the cell is blank, only the object counts.
        """
        return self.attributes[:, column] & self.objects

    def metrics(self) -> AnswerMetrics:
        """Return the accuracies and the calibration error, overall and for each column."""
        ece = calibration_error(*self.correct_and_confidence)
        all_attributes_correct = self.attributes.all(axis=1)
        overall = _answer_metrics(all_attributes_correct, self.objects, self.seen, self.unseen, ece)
        if not self.vocabulary.column_sizes:
            return overall
        by_column = {
            labels.column.name: self._column_metrics(index, labels)
            for index, labels in enumerate(self.columns)
            if labels.known.any()
        }
        return replace(overall, by_column=by_column)

    def new_combination_metrics(self, trained: NDArray[np.int64]) -> dict[str, float]:
        """Measure the accuracy on images whose labels no training image has all together.

        Only images with a value in every attribute column count.

        Args:
            trained: The training images' labels, as `Split.labels` holds them.

        Returns:
            The number of such images as "new_combination_images" and, if there are any, the
            accuracy of whole answers on them as "new_combination_accuracy".
        """
        trained_combinations = set().union(*_combinations(trained))
        is_new = [
            len(combinations) > 0 and trained_combinations.isdisjoint(combinations)
            for combinations in _combinations(self.labels)
        ]
        result: dict[str, float] = {}
        if any(is_new):
            result["new_combination_accuracy"] = float(self.right[is_new].mean())
        result["new_combination_images"] = sum(is_new)
        return result

    def _column_metrics(self, index: int, labels: ColumnLabels) -> AnswerMetrics:
        known = labels.known
        correct = self.attributes[known, index]
        metrics = _answer_metrics(
            attribute_correct=correct,
            object_correct=self.objects[known],
            seen=labels.seen[known],
            unseen=labels.unseen[known],
            ece=calibration_error(correct, self.answers.marginals[known, index]),
        )
        return replace(metrics, images=len(correct))


def _combinations(labels: NDArray[np.int64]) -> list[set[tuple[int, ...]]]:
    """Return for each image all the ways to take one of its pairs from every column."""
    combinations = []
    for cells in labels.tolist():
        pairs_by_column = [[pair for pair in cell if pair >= 0] for cell in cells]
        combinations.append(set(product(*pairs_by_column)))
    return combinations


def _answer_metrics(
    attribute_correct: NDArray[np.bool_],
    object_correct: NDArray[np.bool_],
    seen: NDArray[np.bool_],
    unseen: NDArray[np.bool_],
    ece: float,
) -> AnswerMetrics:
    both_correct = attribute_correct & object_correct
    return AnswerMetrics(
        accuracy=_accuracy(both_correct),
        attribute_accuracy=_accuracy(attribute_correct),
        object_accuracy=_accuracy(object_correct),
        seen_accuracy=_accuracy(both_correct[seen]),
        unseen_accuracy=_accuracy(both_correct[unseen]),
        ece=ece,
    )


def _accuracy(correct: NDArray[np.bool_]) -> float | None:
    return float(correct.mean()) if len(correct) else None


def flatten_column_metrics(columns: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """Join the attribute columns' metrics into one flat dict, as journals and tables hold them.

    Args:
        columns: Each column's metrics, by the column's name.

    Returns:
        The values under keys such as "colour/hm".
    """
    return {
        f"{column}/{name}": value
        for column, metrics in columns.items()
        for name, value in metrics.items()
    }


def nest_column_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Move the attribute columns' metrics from flat keys into nested dicts, as users get them.

    Args:
        metrics: Overall metrics such as "hm", and any columns' metrics such as "colour/hm".

    Returns:
        A new dict in which "colour/hm" has become `["groups"]["colour"]["hm"]`. The overall metrics
        keep their keys, and "groups" is there only if some column has metrics.
    """
    result: dict[str, Any] = {key: value for key, value in metrics.items() if "/" not in key}
    for key, value in metrics.items():
        column, slash, name = key.rpartition("/")
        if slash:
            result.setdefault("groups", {}).setdefault(column, {})[name] = value
    return result


def reliability_diagram(
    correct: NDArray[np.bool_], confidence: NDArray[Any]
) -> list[dict[str, float]]:
    """Compute the points of a reliability diagram, over 15 equal ranges of confidence.

    Args:
        correct: Whether each answer is correct, of shape (images,).
        confidence: Each answer's probability.

    Returns:
        For each range that has images, in rising order: their mean "confidence", their "accuracy",
        and their number as "images".
    """
    bin_indices = np.minimum(confidence * _CONFIDENCE_BINS, _CONFIDENCE_BINS - 1).astype(int)
    points: list[dict[str, float]] = []
    for bin_index in np.unique(bin_indices):
        in_bin = bin_indices == bin_index
        points.append(
            {
                "confidence": float(confidence[in_bin].mean()),
                "accuracy": float(correct[in_bin].mean()),
                "images": int(in_bin.sum()),
            }
        )
    return points


def calibration_error(correct: NDArray[np.bool_], confidence: NDArray[Any]) -> float:
    """Compute the expected calibration error (ECE) of Guo et al. (2017).

    Args:
        correct: Whether each answer is correct, of shape (images,). There must be at least one.
        confidence: Each answer's probability.

    Returns:
        The gap between confidence and accuracy in 15 equal ranges of confidence, as a mean that is
        weighted by their numbers of images.
    """
    weighted_gaps = (
        point["images"] * abs(point["confidence"] - point["accuracy"])
        for point in reliability_diagram(correct, confidence)
    )
    return sum(weighted_gaps) / len(correct)


def coverage_curve(
    correct: NDArray[np.bool_], confidence: NDArray[Any], in_distribution: NDArray[np.bool_]
) -> list[dict[str, float]]:
    """Compute how abstaining below a confidence threshold trades answers for accuracy.

    Args:
        correct: Whether each answer is correct, of shape (images,).
        confidence: Each answer's probability.
        in_distribution: A mask that is false for out-of-distribution images, which get no answer
            at any threshold.

    Returns:
        For each threshold of 0, 0.05, ..., 0.95 and 0.99 that leaves any answers: the threshold as
        "min_confidence", the fraction of all images that is "answered", and their "accuracy".
    """
    points = []
    for threshold in _CONFIDENCE_THRESHOLDS:
        answered = in_distribution & (confidence >= threshold)
        if answered.any():
            points.append(
                {
                    "min_confidence": threshold,
                    "answered": float(answered.mean()),
                    "accuracy": float(correct[answered].mean()),
                }
            )
    return points
