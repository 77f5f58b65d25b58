"""What a model's methods return."""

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
    """One pair for one image. It unpacks as the first four fields, as stored MLflow models expect.

    attribute_probability, object_probability: each summed over all the pairs that have it.
    """

    attribute_probability: float
    object_probability: float

    def _asdict(self) -> dict[str, Any]:
        return super()._asdict() | vars(self)

    def row(self) -> dict[str, Any]:
        return self._asdict()


class MultiAttributePrediction(NamedTuple):
    """In place of a `Prediction`, with several groups: an object, and an attribute from each.

    seen: whether each attribute was trained on with this object.
    """

    attributes: dict[str, str]
    object: str
    probability: float
    seen: bool
    attribute_probabilities: dict[str, float]
    object_probability: float

    def row(self) -> dict[str, Any]:
        """In the order of `columns`."""
        rest = {"object": self.object, "probability": self.probability, "seen": self.seen}
        each = self.attribute_probabilities | {"object": self.object_probability}
        return self.attributes | rest | {f"{name}_probability": p for name, p in each.items()}


def columns(vocabulary: Vocabulary) -> dict[str, type]:
    """Of a table with a row for each prediction."""
    labels = dict.fromkeys((*(group.name for group in vocabulary.columns), "object"), str)
    own = {f"{name}_probability": float for name in labels}
    return {**labels, "probability": float, "seen": bool, **own}


class Answer(NamedTuple):
    """One image's predictions, best first. It has none if the model abstained or failed."""

    predictions: list[Any]
    abstained: bool = False
    error: InputError | None = None


class Retrieval(NamedTuple):
    """image: a position in the images that were searched."""

    image: int
    probability: float


@dataclass(frozen=True)
class Explanation:
    """maps: (images, classes, height, width) patch-prototype similarities.

    patches: (images, dim) the softmax-pooled patch of each image's top-scoring class.
    The attributes' have one group after the other, along `classes` and along `dim`.
    """

    attribute_maps: NDArray[np.float32]
    object_maps: NDArray[np.float32]
    attribute_patches: NDArray[np.float32]
    object_patches: NDArray[np.float32]
