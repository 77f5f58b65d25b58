"""What a model's methods return."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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


class Answer(NamedTuple):
    """predictions: best first; none if the model abstained, or if the image cannot be read."""

    predictions: list[Prediction]
    abstained: bool = False
    error: InputError | None = None


class Retrieval(NamedTuple):
    """image: a position in the images that were searched."""

    image: int
    probability: float


class Guesses(NamedTuple):
    """For each image of a split: its best pair's attribute and object, as (images, 2) indices."""

    pairs: NDArray[np.int64]
    probability: NDArray[np.float32]
    familiar: NDArray[np.bool_]


@dataclass(frozen=True)
class Explanation:
    """maps: (images, classes, height, width) patch-prototype similarities.

    patches: (images, dim) the softmax-pooled patch of each image's top-scoring class.
    """

    attribute_maps: NDArray[np.float32]
    object_maps: NDArray[np.float32]
    attribute_patches: NDArray[np.float32]
    object_patches: NDArray[np.float32]
