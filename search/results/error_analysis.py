"""Analyse a model's answers on the test images, for `predictions.parquet` and the report."""

import base64
import io
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from PIL import Image
from sklearn.manifold import TSNE

from protoprop.data import Split
from protoprop.data.labels import labels_as_table
from protoprop.data.vocabulary import AttributeColumn
from protoprop.evaluation.answers import GradedAnswers
from protoprop.model.predictor import Predictor
from protoprop.settings import World
from protoprop.support.files import escape_surrogates
from search.state.evidence import Example, LabelErrors, Pair, PairCount, PatchPoint, SeenUnseenCurve

FORMAT = 1
_CURVE_POINTS = 200
# A column with more values than this is an identifier or a measurement, not a label.
_MAX_LABEL_VALUES = 20
# Ten colours can be told apart in a plot.
_MAX_TSNE_CLASSES = 10
_MAX_TSNE_IMAGES = 500
_MIN_TSNE_IMAGES = 4
_EXAMPLES_PER_KIND = 3
_THUMBNAIL_SIZE = 160
# An explanation holds a map for each image and prototype, which is large at C-GQA's 1,087.
_EXPLAIN_BATCH_SIZE = 32


@dataclass(frozen=True, eq=False)
class ColumnPredictions:
    """These are the answers in one attribute column, for the test images that have a value there.

    Args:
        column: The attribute column.
        column_index: Its position among all attribute columns.
        rows: The (images,) positions of those images, in `pixels` and in the split.
        pixels: All of the split's images, as (all images, size, size, 3).
        truth: The (images, 2) indices of the true attribute, within the column, and of the object.
            Of several correct attributes, it has the one that was predicted, or else the first.
        predicted: The predicted indices, in the same form.
        seen: (images,) whether the true pair had training images.
    """

    column: AttributeColumn
    column_index: int
    rows: NDArray[np.int64]
    pixels: NDArray[np.uint8]
    truth: NDArray[np.int64]
    predicted: NDArray[np.int64]
    seen: NDArray[np.bool_]

    @property
    def correct(self) -> NDArray[np.bool_]:
        """Whether both the attribute and the object are right, for each image."""
        return (self.predicted == self.truth).all(axis=1)


def predictions_by_column(
    graded: GradedAnswers, pixels: NDArray[np.uint8]
) -> Iterator[ColumnPredictions]:
    """Separate a model's answers by attribute column.

    Args:
        graded: The answers for a split's images, beside the truth.
        pixels: The same images, as (images, size, size, 3).

    Yields:
        The predictions of each column in which any image has a value.
    """
    for column_index, column_labels in enumerate(graded.columns):
        column = column_labels.column
        vocabulary = column.vocabulary
        rows = np.flatnonzero(column_labels.known)
        if not len(rows):
            continue
        answered = graded.answers.labels[rows][:, [column_index, -1]]
        predicted = answered - [column.attributes.start, 0]
        # If no correct attribute was predicted, `argmax` picks the first.
        was_predicted = vocabulary.pairs[column_labels.pairs[rows], 0] == predicted[:, :1]
        true_pairs = column_labels.pairs[rows, was_predicted.argmax(axis=1)]
        yield ColumnPredictions(
            column=column,
            column_index=column_index,
            rows=rows,
            pixels=pixels,
            truth=vocabulary.pairs[true_pairs],
            predicted=predicted,
            seen=vocabulary.seen[true_pairs],
        )


def to_parquet(
    graded: GradedAnswers, split: Split, separator: str | None, trial: int, world: World
) -> bytes:
    """Return a Parquet table of each test image's labels and the model's answer.

    Args:
        graded: The answers for the split's images, beside the truth.
        split: The test split, whose file names and extra label columns are written too.
        separator: What joins the attributes of a cell that has several.
        trial: The trial number to record in the table's metadata.
        world: The world that was predicted in, also for the metadata.

    Returns:
        The content of `predictions.parquet`.
    """
    vocabulary = graded.vocabulary
    predicted = graded.answers.labels
    predicted_attributes = {
        f"predicted_{column.name}": [vocabulary.attributes[label] for label in predicted[:, index]]
        for index, column in enumerate(vocabulary.columns)
    }
    table_columns = {
        "image": [escape_surrogates(file) for file in split.files],
        **labels_as_table(vocabulary, split.labels, separator),
        "seen": graded.seen,
        **predicted_attributes,
        "predicted_object": [vocabulary.objects[label] for label in predicted[:, -1]],
        "probability": graded.answers.probability,
        "correct": graded.right,
        **{f"label_{name}": values for name, values in split.extras.items()},
    }
    metadata = {"format": str(FORMAT), "trial": str(trial), "world": world}
    stream = pa.BufferOutputStream()
    pq.write_table(pa.table(table_columns, metadata=metadata), stream)
    return stream.getvalue().to_pybytes()


def downsample_curve(seen: NDArray[np.floating], unseen: NDArray[np.floating]) -> SeenUnseenCurve:
    """Reduce a curve of seen against unseen accuracy to at most 200 points.

    Args:
        seen: The seen accuracy at each bias, in the order of the biases.
        unseen: The unseen accuracy at the same biases.

    Returns:
        Points that are evenly spaced along the curve, with both its ends, to four decimals.
    """
    length = np.abs(seen - seen[0]) + np.abs(unseen - unseen[0])
    evenly_spaced = np.searchsorted(length, np.linspace(0, length[-1], _CURVE_POINTS - 1)[:-1])
    indices = np.unique([*evenly_spaced, len(seen) - 1])
    return SeenUnseenCurve(_rounded(seen[indices]), _rounded(unseen[indices]))


def confusion_counts(predictions: ColumnPredictions) -> list[PairCount]:
    """Count the images of each combination of a true and a predicted pair.

    Args:
        predictions: The answers in one attribute column.

    Returns:
        A count for each combination that occurs, correct ones included, sorted by the true pair.
    """
    true_pairs = map(_pair, predictions.truth)
    predicted_pairs = map(_pair, predictions.predicted)
    counts = Counter(zip(true_pairs, predicted_pairs, predictions.seen.tolist(), strict=True))
    return [PairCount(*key, images) for key, images in sorted(counts.items())]


def errors_by_extra_label(predictions: ColumnPredictions, split: Split) -> list[LabelErrors]:
    """Count the images and the errors for each value of the split's extra label columns.

    Args:
        predictions: The answers in one attribute column.
        split: The test split. Its extra columns are labels that the model does not learn.

    Returns:
        The counts for each value of each extra column that has from 2 to 20 distinct values.
    """
    correct = predictions.correct
    counts = []
    for name, all_values in split.extras.items():
        values = [all_values[row] for row in predictions.rows]
        images = Counter(values)
        errors = Counter(value for value, right in zip(values, correct, strict=True) if not right)
        if 1 < len(images) <= _MAX_LABEL_VALUES:
            for value in sorted(images):
                counts.append(LabelErrors(name, value, images[value], errors[value]))
    return counts


def patch_points(
    model: Predictor, predictions: ColumnPredictions, head: Literal["attribute", "object"]
) -> list[PatchPoint]:
    """Embed one head's pooled patches in two dimensions by t-SNE, as in the paper's Figure 5.

    Args:
        model: The model that gave the answers.
        predictions: The answers in one attribute column.
        head: Whose patches are embedded.

    Returns:
        A point for each of up to 500 images of the head's ten commonest labels. There are none if
        the model has no prototypes, or there are fewer than four such images.
    """
    truth = predictions.truth
    labels = truth[:, 0] if head == "attribute" else truth[:, 1]
    commonest = np.argsort(-np.bincount(labels), kind="stable")[:_MAX_TSNE_CLASSES]
    rows = _sample_rows(np.isin(labels, commonest), _MAX_TSNE_IMAGES)
    if len(rows) < _MIN_TSNE_IMAGES:
        return []
    batches = []
    for start in range(0, len(rows), _EXPLAIN_BATCH_SIZE):
        split_rows = predictions.rows[rows[start : start + _EXPLAIN_BATCH_SIZE]]
        explanation = model.explain(predictions.pixels[split_rows])
        if explanation is None:
            return []
        if head == "attribute":
            column_count = len(model.vocabulary.columns)
            by_column = np.split(explanation.attribute_patches, column_count, axis=1)
            batches.append(by_column[predictions.column_index])
        else:
            batches.append(explanation.object_patches)
    # The start is random, because PCA's needs two dimensions and patches that differ.
    tsne = TSNE(perplexity=min(30, (len(rows) - 1) / 3), init="random", random_state=0)
    points = _rounded(tsne.fit_transform(np.concatenate(batches)))
    return [PatchPoint(x, y, _pair(truth[row])) for (x, y), row in zip(points, rows, strict=True)]


def example_images(model: Predictor, predictions: ColumnPredictions) -> list[Example]:
    """Pick a few test images for the report, with their similarity maps to the true prototypes.

    Args:
        model: The model that gave the answers.
        predictions: The answers in one attribute column.

    Returns:
        Up to three each of correct answers on unseen pairs, correct answers on seen pairs, and
        errors. There are none if the model has no prototypes.
    """
    truth = predictions.truth
    seen = predictions.seen
    correct = predictions.correct
    kinds = correct & ~seen, correct & seen, ~correct
    rows = np.concatenate([_sample_rows(kind, _EXAMPLES_PER_KIND) for kind in kinds])
    pixels = predictions.pixels[predictions.rows[rows]]
    explanation = model.explain(pixels)
    if explanation is None:
        return []
    attribute_maps = explanation.attribute_maps[:, predictions.column.attributes]
    return [
        Example(
            jpeg=thumbnail(pixels[index]),
            truth=_pair(truth[row]),
            predicted=_pair(predictions.predicted[row]),
            seen=bool(seen[row]),
            attribute_map=_rounded(attribute_maps[index, truth[row, 0]]),
            object_map=_rounded(explanation.object_maps[index, truth[row, 1]]),
        )
        for index, row in enumerate(rows)
    ]


def _sample_rows(eligible: NDArray[np.bool_], max_count: int) -> NDArray[np.int64]:
    """Draw some of the eligible rows with a fixed seed, and return them in order."""
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(eligible))
    return np.sort(shuffled[:max_count])


def _pair(indices: NDArray[np.int64]) -> Pair:
    return int(indices[0]), int(indices[1])


def _rounded(values: NDArray[np.floating]) -> list:
    return values.astype(np.float64).round(4).tolist()


def thumbnail(pixels: NDArray[np.uint8]) -> str:
    """Encode an image as a small JPEG that a page can embed.

    Args:
        pixels: A (height, width, 3) image. It is shrunk to at most 160 pixels a side.

    Returns:
        The JPEG file in base64.
    """
    image = Image.fromarray(pixels)
    image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90)
    return base64.b64encode(file.getvalue()).decode()
