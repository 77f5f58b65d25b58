"""A model's answer for each test image, as `predictions.parquet` and the parts of `Evidence`."""

import base64
import io
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from PIL import Image
from sklearn.manifold import TSNE

from protoprop.data import Dataset, cached_images
from protoprop.model.predictor import Predictor
from protoprop.settings import World
from protoprop.support.files import encodable
from search.state.evidence import Curve, Example, Group, Outcome, Pair, Point

FORMAT = 1
_CURVE_POINTS = 200
# A column with more values than this is an identifier or a measurement, not a label.
_MOST_LABEL_VALUES = 20
# Ten colours can be told apart.
_EMBEDDED_CLASSES = 10
_EMBEDDED_IMAGES = 500
_FEWEST_EMBEDDED = 4
_EXAMPLES_OF_A_KIND = 3
_THUMBNAIL = 160
# Explanations hold a map for each image and prototype: large at C-GQA's 1,087.
_BATCH = 32


@dataclass(frozen=True, eq=False)
class Predictions:
    """A row for each test image. truth, predicted: (images, 2) attribute and object indices."""

    dataset: Dataset
    world: World
    pixels: NDArray[np.uint8]
    predicted: NDArray[np.int64]
    probability: NDArray[np.floating]
    familiar: NDArray[np.bool_]

    @property
    def truth(self) -> NDArray[np.int64]:
        return self.dataset.vocabulary.pairs[self.dataset.test.labels]

    @property
    def seen(self) -> NDArray[np.bool_]:
        return self.dataset.vocabulary.seen[self.dataset.test.labels]

    @property
    def correct(self) -> NDArray[np.bool_]:
        return (self.predicted == self.truth).all(axis=1)


def predict_split(model: Predictor, dataset: Dataset) -> Predictions:
    pixels = cached_images(dataset.test, model.view).pixels
    return Predictions(dataset, model.world, pixels, *model.guess(dataset.test))


def to_parquet(predictions: Predictions, trial: int) -> bytes:
    vocabulary, split = predictions.dataset.vocabulary, predictions.dataset.test
    truth, predicted = predictions.truth, predictions.predicted
    columns = {
        "image": list(map(encodable, split.files)),
        "attribute": [vocabulary.attributes[index] for index in truth[:, 0]],
        "object": [vocabulary.objects[index] for index in truth[:, 1]],
        "seen": predictions.seen,
        "predicted_attribute": [vocabulary.attributes[index] for index in predicted[:, 0]],
        "predicted_object": [vocabulary.objects[index] for index in predicted[:, 1]],
        "probability": predictions.probability,
        "correct": predictions.correct,
        **{f"label_{name}": values for name, values in split.extras.items()},
    }
    metadata = {"format": str(FORMAT), "trial": str(trial), "world": predictions.world}
    pq.write_table(pa.table(columns, metadata=metadata), file := pa.BufferOutputStream())
    return file.getvalue().to_pybytes()


def thinned(seen: NDArray[np.floating], unseen: NDArray[np.floating]) -> Curve:
    """Points evenly spaced along the curve, with both its ends."""
    length = np.abs(seen - seen[0]) + np.abs(unseen - unseen[0])
    inner = np.searchsorted(length, np.linspace(0, length[-1], _CURVE_POINTS - 1)[:-1])
    kept = np.unique([*inner, len(seen) - 1])
    return Curve(_rounded(seen[kept]), _rounded(unseen[kept]))


def outcomes(predictions: Predictions) -> list[Outcome]:
    truths, answers = map(_pair, predictions.truth), map(_pair, predictions.predicted)
    tally = Counter(zip(truths, answers, predictions.seen.tolist(), strict=True))
    return [Outcome(*key, images) for key, images in sorted(tally.items())]


def groups(predictions: Predictions) -> list[Group]:
    found, correct = [], predictions.correct
    for column, values in predictions.dataset.test.extras.items():
        images = Counter(values)
        errors = Counter(value for value, right in zip(values, correct, strict=True) if not right)
        if 1 < len(images) <= _MOST_LABEL_VALUES:
            found += [
                Group(column, value, images[value], errors[value]) for value in sorted(images)
            ]
    return found


def patch_points(model: Predictor, predictions: Predictions, side: int) -> list[Point]:
    """A t-SNE of the attribute (side 0) or object (1) head's pooled patches, as in Figure 5."""
    truth = predictions.truth
    commonest = np.argsort(-np.bincount(truth[:, side]), kind="stable")[:_EMBEDDED_CLASSES]
    rows = _sample(np.isin(truth[:, side], commonest), _EMBEDDED_IMAGES)
    if len(rows) < _FEWEST_EMBEDDED:
        return []
    batches = []
    for start in range(0, len(rows), _BATCH):
        if (explained := model.explain(predictions.pixels[rows[start : start + _BATCH]])) is None:
            return []
        batches.append((explained.attribute_patches, explained.object_patches)[side])
    # A random start, because PCA's needs two dimensions and patches that differ.
    tsne = TSNE(perplexity=min(30, (len(rows) - 1) / 3), init="random", random_state=0)
    places = _rounded(tsne.fit_transform(np.concatenate(batches)))
    return [Point(x, y, _pair(truth[row])) for (x, y), row in zip(places, rows, strict=True)]


def examples(model: Predictor, predictions: Predictions) -> list[Example]:
    """A few each of unseen and seen pairs' images that were answered rightly, and of errors."""
    truth, seen, correct = predictions.truth, predictions.seen, predictions.correct
    kinds = correct & ~seen, correct & seen, ~correct
    rows = np.concatenate([_sample(kind, _EXAMPLES_OF_A_KIND) for kind in kinds])
    if (explained := model.explain(predictions.pixels[rows])) is None:
        return []
    return [
        Example(
            jpeg=thumbnail(predictions.pixels[row]),
            truth=_pair(truth[row]),
            predicted=_pair(predictions.predicted[row]),
            seen=bool(seen[row]),
            attribute_map=_rounded(explained.attribute_maps[index, truth[row, 0]]),
            object_map=_rounded(explained.object_maps[index, truth[row, 1]]),
        )
        for index, row in enumerate(rows)
    ]


def _sample(eligible: NDArray[np.bool_], most: int) -> NDArray[np.int64]:
    return np.sort(np.random.default_rng(0).permutation(np.flatnonzero(eligible))[:most])


def _pair(indices: NDArray[np.int64]) -> Pair:
    return int(indices[0]), int(indices[1])


def _rounded(values: NDArray[np.floating]) -> list:
    return values.astype(np.float64).round(4).tolist()


def thumbnail(pixels: NDArray[np.uint8]) -> str:
    image, file = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.save(file, "JPEG", quality=90)
    return base64.b64encode(file.getvalue()).decode()
