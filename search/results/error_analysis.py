"""A model's answer for each test image, as `predictions.parquet` and the parts of `Evidence`."""

import base64
import io
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from PIL import Image
from sklearn.manifold import TSNE

from protoprop.data import Split
from protoprop.data.labels import written_cells
from protoprop.data.vocabulary import AttributeColumn
from protoprop.evaluation.answers import GradedAnswers
from protoprop.model.predictor import Predictor
from protoprop.settings import World
from protoprop.support.files import encodable
from search.state.evidence import Example, LabelErrors, Pair, PairCount, PatchPoint, SeenUnseenCurve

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
class ColumnPredictions:
    """In one group of attributes, for the test images that have a value there.

    place: the group's, among all. rows: those images, in `pixels` and in the split.
    truth, predicted: (images, 2) the group's attribute and the object. Of several right attributes,
        the truth is the one that was given, or else the first.
    """

    group: AttributeColumn
    place: int
    rows: NDArray[np.int64]
    pixels: NDArray[np.uint8]
    truth: NDArray[np.int64]
    predicted: NDArray[np.int64]
    seen: NDArray[np.bool_]

    @property
    def correct(self) -> NDArray[np.bool_]:
        return (self.predicted == self.truth).all(axis=1)


def by_group(marked: GradedAnswers, pixels: NDArray[np.uint8]) -> Iterator[ColumnPredictions]:
    for place, (group, pairs, known, _, _) in enumerate(marked.columns):
        rows, words = np.flatnonzero(known), group.vocabulary
        predicted = marked.answers.labels[rows][:, [place, -1]] - [group.attributes.start, 0]
        true = pairs[rows, (words.pairs[pairs[rows], 0] == predicted[:, :1]).argmax(axis=1)]
        if len(rows):
            yield ColumnPredictions(
                group, place, rows, pixels, words.pairs[true], predicted, words.seen[true]
            )


def to_parquet(
    marked: GradedAnswers, split: Split, separator: str | None, trial: int, world: World
) -> bytes:
    words, guessed = marked.vocabulary, marked.answers.labels
    names = [group.name for group in words.columns]
    cells = written_cells(words, split.labels, separator)
    columns = {
        "image": list(map(encodable, split.files)),
        **cells,
        "seen": marked.seen,
        **{
            f"predicted_{n}": [words.attributes[i] for i in guessed[:, g]]
            for g, n in enumerate(names)
        },
        "predicted_object": [words.objects[index] for index in guessed[:, -1]],
        "probability": marked.answers.probability,
        "correct": marked.right,
        **{f"label_{name}": values for name, values in split.extras.items()},
    }
    metadata = {"format": str(FORMAT), "trial": str(trial), "world": world}
    pq.write_table(pa.table(columns, metadata=metadata), file := pa.BufferOutputStream())
    return file.getvalue().to_pybytes()


def thinned(seen: NDArray[np.floating], unseen: NDArray[np.floating]) -> SeenUnseenCurve:
    """Points evenly spaced along the curve, with both its ends."""
    length = np.abs(seen - seen[0]) + np.abs(unseen - unseen[0])
    inner = np.searchsorted(length, np.linspace(0, length[-1], _CURVE_POINTS - 1)[:-1])
    kept = np.unique([*inner, len(seen) - 1])
    return SeenUnseenCurve(_rounded(seen[kept]), _rounded(unseen[kept]))


def outcomes(predictions: ColumnPredictions) -> list[PairCount]:
    truths, answers = map(_pair, predictions.truth), map(_pair, predictions.predicted)
    tally = Counter(zip(truths, answers, predictions.seen.tolist(), strict=True))
    return [PairCount(*key, images) for key, images in sorted(tally.items())]


def groups(predictions: ColumnPredictions, split: Split) -> list[LabelErrors]:
    found, correct = [], predictions.correct
    for column, every in split.extras.items():
        images = Counter(values := [every[row] for row in predictions.rows])
        errors = Counter(value for value, right in zip(values, correct, strict=True) if not right)
        if 1 < len(images) <= _MOST_LABEL_VALUES:
            found += [
                LabelErrors(column, value, images[value], errors[value]) for value in sorted(images)
            ]
    return found


def patch_points(model: Predictor, predictions: ColumnPredictions, side: int) -> list[PatchPoint]:
    """A t-SNE of the attribute (side 0) or object (1) head's pooled patches, as in Figure 5."""
    truth = predictions.truth
    commonest = np.argsort(-np.bincount(truth[:, side]), kind="stable")[:_EMBEDDED_CLASSES]
    rows = _sample(np.isin(truth[:, side], commonest), _EMBEDDED_IMAGES)
    if len(rows) < _FEWEST_EMBEDDED:
        return []
    batches = []
    for start in range(0, len(rows), _BATCH):
        pixels = predictions.pixels[predictions.rows[rows[start : start + _BATCH]]]
        if (explained := model.explain(pixels)) is None:
            return []
        heads = np.split(explained.attribute_patches, len(model.vocabulary.columns), axis=1)
        batches.append((heads[predictions.place], explained.object_patches)[side])
    # A random start, because PCA's needs two dimensions and patches that differ.
    tsne = TSNE(perplexity=min(30, (len(rows) - 1) / 3), init="random", random_state=0)
    places = _rounded(tsne.fit_transform(np.concatenate(batches)))
    return [PatchPoint(x, y, _pair(truth[row])) for (x, y), row in zip(places, rows, strict=True)]


def examples(model: Predictor, predictions: ColumnPredictions) -> list[Example]:
    """A few each of unseen and seen pairs' images that were answered rightly, and of errors."""
    truth, seen, correct = predictions.truth, predictions.seen, predictions.correct
    kinds = correct & ~seen, correct & seen, ~correct
    rows = np.concatenate([_sample(kind, _EXAMPLES_OF_A_KIND) for kind in kinds])
    if (explained := model.explain(pixels := predictions.pixels[predictions.rows[rows]])) is None:
        return []
    maps = explained.attribute_maps[:, predictions.group.attributes]
    return [
        Example(
            jpeg=thumbnail(pixels[index]),
            truth=_pair(truth[row]),
            predicted=_pair(predictions.predicted[row]),
            seen=bool(seen[row]),
            attribute_map=_rounded(maps[index, truth[row, 0]]),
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
