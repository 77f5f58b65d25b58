"""The file `test/evidence.json`, which holds all that the report shows of the test images.

With it, the report never opens a test image. The fields of the dataclasses here are the file's
keys, and a named tuple is stored as a list in the order of its fields.
"""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from protoprop.data.vocabulary import ATTRIBUTE
from protoprop.support.files import atomic_write
from search.state import journal

FORMAT = 1
FILE = "test/evidence.json"
PREDICTIONS_FILE = "test/predictions.parquet"

# A pair is an index into `Evidence.attributes` and one into `Evidence.objects`.
Pair = tuple[int, int]
# A grid has a value for each patch of an image, row by row.
Grid = list[list[float]]


class PairCount(NamedTuple):
    """One cell of the confusion matrix of pairs.

    Args:
        truth: The true pair.
        predicted: The predicted pair, which may be the same.
        seen: Whether the true pair is a seen one.
        images: The number of such test images.
    """

    truth: Pair
    predicted: Pair
    seen: bool
    images: int


class LabelErrors(NamedTuple):
    """The errors among the test images that share a value in an extra label column.

    Args:
        column: The name of the extra column.
        value: The value that the images share.
        images: The number of those images.
        errors: How many of them were predicted wrongly.
    """

    column: str
    value: str
    images: int
    errors: int


class PatchPoint(NamedTuple):
    """One image's pooled patch, embedded in two dimensions by t-SNE.

    Args:
        x: The first coordinate.
        y: The second coordinate.
        truth: The image's true pair.
    """

    x: float
    y: float
    truth: Pair


@dataclass(frozen=True)
class SeenUnseenCurve:
    """The accuracies on seen and on unseen pairs, as the bias rises.

    Args:
        seen: The accuracy on seen pairs at each point, as a fraction.
        unseen: The accuracy on unseen pairs at the same points.
    """

    seen: list[float]
    unseen: list[float]


@dataclass(frozen=True)
class Example:
    """A test image, with its patches' similarity to its true prototypes.

    Args:
        jpeg: A thumbnail of the image, as a JPEG in base64.
        truth: The true pair.
        predicted: The predicted pair.
        seen: Whether the true pair is a seen one.
        attribute_map: Each patch's similarity to the true attribute's prototype.
        object_map: Each patch's similarity to the true object's prototype.
    """

    jpeg: str
    truth: Pair
    predicted: Pair
    seen: bool
    attribute_map: Grid
    object_map: Grid


@dataclass(frozen=True)
class Evidence:
    """The details of one test, for one attribute column.

    The curves come from single models, and all else from the final model, `best/`. The points and
    the examples are empty if that has no prototype layers.

    Args:
        time: The `TestUse.time` of the test that it belongs to.
        attributes: The names of the column's attributes.
        objects: The names of the objects.
        winner_curves: A curve for each of the winner's seeds.
        baseline_curves: A curve for each seed of the default configuration, unless that has won.
        outcomes: The cells of the confusion matrix that are not empty.
        groups: The errors by each value of each extra label column.
        attribute_points: The embedded patches of the attribute head.
        object_points: The embedded patches of the object head.
        examples: A few images, some predicted rightly and some wrongly.
        column: The name of the attribute column.
        others: The evidence for each further attribute column.
    """

    time: float
    attributes: list[str]
    objects: list[str]
    winner_curves: list[SeenUnseenCurve]
    baseline_curves: list[SeenUnseenCurve]
    outcomes: list[PairCount]
    groups: list[LabelErrors]
    attribute_points: list[PatchPoint]
    object_points: list[PatchPoint]
    examples: list[Example]
    column: str = ATTRIBUTE
    others: list["Evidence"] = field(default_factory=list)

    @property
    def suffix(self) -> str:
        """The end of its tables' and sections' names: "-colour", or "" for a plain `attribute`."""
        return "" if self.column == ATTRIBUTE else "-" + re.sub(r"\W+", "-", self.column)

    def to_json(self) -> bytes:
        """Return the content of `test/evidence.json`."""
        return json.dumps({"format": FORMAT} | asdict(self)).encode()

    def name(self, pair: Pair) -> str:
        """Return the name of a pair.

        Args:
            pair: The indices of its attribute and its object.

        Returns:
            The two names with a space between them, such as "purple sphere".
        """
        return f"{self.attributes[pair[0]]} {self.objects[pair[1]]}"


class UnusableEvidenceError(Exception):
    """The stored evidence cannot be shown, for the reason that the message gives."""


def restore_test_files(folder: Path) -> None:
    """Write the last test's files from the journal to `test/`, where they are missing or differ.

    Args:
        folder: The run's folder.
    """
    contents = journal.read_files(folder)
    for name in contents.keys() & {FILE, PREDICTIONS_FILE}:
        path = folder / name
        if not path.is_file() or path.read_bytes() != contents[name]:
            with atomic_write(path) as scratch:
                scratch.write_bytes(contents[name])


def read_evidence(folder: Path, time: float) -> Evidence:
    """Read the evidence of the last test from the journal or, if that has no copy, from `test/`.

    Args:
        folder: The run's folder.
        time: The `TestUse.time` of the test that the evidence must belong to.

    Returns:
        The evidence for the first attribute column, which holds that for any others.

    Raises:
        UnusableEvidenceError: It is missing, damaged, in a later format, or of another test.
    """
    content = journal.read_files(folder).get(FILE)
    try:
        record: dict[str, Any] = json.loads(content or (folder / FILE).read_bytes())
        if record["format"] > FORMAT:
            raise UnusableEvidenceError(f"{FILE} was written by a later release")
        evidence = TypeAdapter(Evidence).validate_python(record)
    except FileNotFoundError:
        raise UnusableEvidenceError(f"{FILE} is missing") from None
    except (ValueError, KeyError, TypeError):
        raise UnusableEvidenceError(f"{FILE} is damaged") from None
    if evidence.time != time:
        raise UnusableEvidenceError(f"{FILE} belongs to another test")
    return evidence
