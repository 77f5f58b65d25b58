"""How good a model's answers are, and whether their probabilities can be trusted."""

from collections.abc import Mapping
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from protoprop.data.vocabulary import Cells, Vocabulary

_BINS = 15
_THRESHOLDS = (*(step / 20 for step in range(20)), 0.99)


class Guesses(NamedTuple):
    """The best answer for each image of a split.

    labels, marginals: (images, groups + 1) each group's attribute and then the object, as indices,
        and their own probabilities.
    """

    labels: NDArray[np.int64]
    probability: NDArray[np.float32]
    marginals: NDArray[np.float32]
    familiar: NDArray[np.bool_]


class Marked:
    """Guesses beside the truth. attributes: (images, groups), true also where a cell is blank."""

    def __init__(self, vocabulary: Vocabulary, labels: NDArray[np.int64], guesses: Guesses) -> None:
        self.vocabulary, self.labels, self.guesses = vocabulary, labels, guesses
        self.groups = list(vocabulary.cells(labels))
        named = vocabulary.pairs[labels.clip(min=0), 0] == guesses.labels[:, :-1, None]
        self.attributes = (named & (labels >= 0)).any(axis=2) | (labels[..., 0] < 0)
        self.objects = vocabulary.objects_of(labels) == guesses.labels[:, -1]
        self.right = self.attributes.all(axis=1) & self.objects
        self.seen = ~vocabulary.has_unseen(labels)
        self.unseen = np.any([cells.unseen for cells in self.groups], axis=0)

    @property
    def staked(self) -> tuple[NDArray[np.bool_], NDArray[np.float32]]:
        """Whether answers are right, and their probabilities, where just one answer is right."""
        exact = ((self.labels >= 0).sum(axis=2) == 1).all(axis=1)
        kept = exact if exact.any() else ~exact
        return self.right[kept], self.guesses.probability[kept]

    def pair_right(self, group: int) -> NDArray[np.bool_]:
        return self.attributes[:, group] & self.objects

    def figures(self) -> dict[str, float]:
        """With several groups, each one's figures follow as "group/accuracy"."""
        figures = _accuracies(self.attributes.all(axis=1), self.objects, self.seen, self.unseen)
        figures["ece"] = calibration_error(*self.staked)
        each = {c.group.name: self._of(g, c) for g, c in enumerate(self.groups) if c.known.any()}
        return figures | (flattened(each) if self.vocabulary.sizes else {})

    def on_new_combinations(self, trained: NDArray[np.int64]) -> dict[str, float]:
        """Of images with a value in each group, whose values no training image has together."""
        known = set().union(*_combinations(trained))
        new = [bool(own) and known.isdisjoint(own) for own in _combinations(self.labels)]
        accuracy = {"new_combination_accuracy": float(self.right[new].mean())} if any(new) else {}
        return accuracy | {"new_combination_images": sum(new)}

    def _of(self, group: int, cells: Cells) -> dict[str, float]:
        columns = self.attributes[:, group], self.objects, cells.seen, cells.unseen
        right, *rest = (column[cells.known] for column in columns)
        error = calibration_error(right, self.guesses.marginals[cells.known, group])
        return _accuracies(right, *rest) | {"ece": error, "images": len(right)}


def _combinations(labels: NDArray[np.int64]) -> list[set[tuple[int, ...]]]:
    return [set(product(*([p for p in cell if p >= 0] for cell in row))) for row in labels.tolist()]


def _accuracies(*columns: NDArray[np.bool_]) -> dict[str, float]:
    attribute, obj, seen, unseen = columns
    both = attribute & obj
    hits = {
        "accuracy": both,
        "attribute_accuracy": attribute,
        "object_accuracy": obj,
        "seen_accuracy": both[seen],
        "unseen_accuracy": both[unseen],
    }
    return {name: float(values.mean()) for name, values in hits.items() if len(values)}


def flattened(groups: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """Journals and tables hold a group's figures beside the others, as "colour/hm"."""
    return {f"{name}/{key}": value for name, own in groups.items() for key, value in own.items()}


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
    right: NDArray[np.bool_], confidence: NDArray[Any], familiar: NDArray[np.bool_]
) -> list[dict[str, float]]:
    """At each `min_confidence`: the share of the images that is answered, and its accuracy."""
    return [
        {"min_confidence": least, "answered": float(kept.mean())}
        | {"accuracy": float(right[kept].mean())}
        for least in _THRESHOLDS
        if (kept := familiar & (confidence >= least)).any()
    ]
