"""How good a model's answers are, and whether their probabilities can be trusted."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_BINS = 15
_THRESHOLDS = (*(step / 20 for step in range(20)), 0.99)


def accuracies(right: NDArray[np.bool_], seen: NDArray[np.bool_]) -> dict[str, float]:
    """right: (images, 2) whether the attribute and the object are."""
    both = right[:, 0] & right[:, 1]
    hits = {
        "accuracy": both,
        "attribute_accuracy": right[:, 0],
        "object_accuracy": right[:, 1],
        "seen_accuracy": both[seen],
        "unseen_accuracy": both[~seen],
    }
    return {name: float(values.mean()) for name, values in hits.items() if len(values)}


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
