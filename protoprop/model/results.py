"""These are the types that the methods of a `Predictor` return."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from protoprop.data.vocabulary import Vocabulary
from protoprop.support.errors import InputError


class _Pair(NamedTuple):
    attribute: str
    object: str
    probability: float
    seen: bool


class Prediction(_Pair):
    """A prediction is one attribute-object pair for one image, with its probability.

    It unpacks as a tuple of its four arguments, which is what stored MLflow models expect.

    Args:
        attribute: The attribute's name.
        object: The object's name.
        probability: The calibrated probability of the pair.
        seen: Whether the pair had training images.

    Attributes:
        attribute_probability: The summed probability of all the pairs with this attribute.
        object_probability: The summed probability of all the pairs with this object.
    """

    attribute_probability: float
    object_probability: float

    def _asdict(self) -> dict[str, Any]:
        return super()._asdict() | vars(self)

    def row(self) -> dict[str, Any]:
        """Return all six values as a table's row, in the order that `columns` gives."""
        return self._asdict()


class MultiAttributePrediction(NamedTuple):
    """This is one object with an attribute from each attribute column, for one image.

    A model with several attribute columns returns it in place of a `Prediction`.

    Args:
        attributes: Each column's attribute, by the column's name.
        object: The object's name.
        probability: The calibrated probability of all these labels together.
        seen: Whether every one of the attributes was trained on with this object.
        attribute_probabilities: Each attribute's marginal probability, by its column's name.
        object_probability: The object's marginal probability.
    """

    attributes: dict[str, str]
    object: str
    probability: float
    seen: bool
    attribute_probabilities: dict[str, float]
    object_probability: float

    def row(self) -> dict[str, Any]:
        """Return the prediction as a table's row, in the order that `columns` gives."""
        marginals = self.attribute_probabilities | {"object": self.object_probability}
        return {
            **self.attributes,
            "object": self.object,
            "probability": self.probability,
            "seen": self.seen,
            **{f"{name}_probability": value for name, value in marginals.items()},
        }


def columns(vocabulary: Vocabulary) -> dict[str, type]:
    """Return the columns of a table that has a row for each prediction.

    Args:
        vocabulary: The model's vocabulary, which names its attribute columns.

    Returns:
        Each column's name and Python type, in the order of a prediction's `row`.
    """
    names = [*(column.name for column in vocabulary.columns), "object"]
    labels = dict.fromkeys(names, str)
    marginals = {f"{name}_probability": float for name in labels}
    return {**labels, "probability": float, "seen": bool, **marginals}


class Answer(NamedTuple):
    """An answer is what `Predictor.answers` yields for one image.

    Args:
        predictions: The image's predictions, best first. It is empty if the model abstained or the
            image could not be read.
        abstained: Whether the image was below `min_confidence`, or out of distribution.
        error: Why the image could not be read, or None.
    """

    predictions: list[Any]
    abstained: bool = False
    error: InputError | None = None


class Retrieval(NamedTuple):
    """This is one image that `Predictor.retrieve` found.

    Args:
        image: Its position among the images that were searched.
        probability: The probability that it has all the labels that were asked for.
    """

    image: int
    probability: float


@dataclass(frozen=True)
class Explanation:
    """An explanation shows how some images' patches match a model's prototypes.

    With several attribute columns, the attribute arrays hold one column after the other, along
    their second axis.

    Args:
        attribute_maps: The (images, attributes, height, width) patch-prototype similarities.
        object_maps: The (images, objects, height, width) patch-prototype similarities.
        attribute_patches: The (images, dim) softmax-pooled patch of each image's best attribute.
        object_patches: The (images, dim) softmax-pooled patch of each image's best object.
    """

    attribute_maps: NDArray[np.float32]
    object_maps: NDArray[np.float32]
    attribute_patches: NDArray[np.float32]
    object_patches: NDArray[np.float32]
