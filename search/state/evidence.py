"""`test/evidence.json`: all that the report draws from test images, so that it never opens one."""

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

Pair = tuple[int, int]
Grid = list[list[float]]


class PairCount(NamedTuple):
    """How many images of one pair were given another, or the same. Pairs index the names."""

    truth: Pair
    predicted: Pair
    seen: bool
    images: int


class LabelErrors(NamedTuple):
    """The images that share a value in an extra label column."""

    column: str
    value: str
    images: int
    errors: int


class PatchPoint(NamedTuple):
    """One image's pooled patch, placed by t-SNE."""

    x: float
    y: float
    truth: Pair


@dataclass(frozen=True)
class SeenUnseenCurve:
    """Accuracies as the bias rises."""

    seen: list[float]
    unseen: list[float]


@dataclass(frozen=True)
class Example:
    """A test image as a base64 JPEG, and its patches' similarity to its true prototypes."""

    jpeg: str
    truth: Pair
    predicted: Pair
    seen: bool
    attribute_map: Grid
    object_map: Grid


@dataclass(frozen=True)
class Evidence:
    """The curves are one a seed. The rest is of the exported model: the winner's best seed.

    time: that of the use of the test set which this belongs to.
    The points and examples are empty for a model with no prototype layers.
    column: the group of attributes that it is about. others: the same for the further groups.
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
        """Of its tables' and sections' names."""
        return "" if self.column == ATTRIBUTE else "-" + re.sub(r"\W+", "-", self.column)

    def to_json(self) -> bytes:
        return json.dumps({"format": FORMAT} | asdict(self)).encode()

    def name(self, pair: Pair) -> str:
        return f"{self.attributes[pair[0]]} {self.objects[pair[1]]}"


class UnusableEvidenceError(Exception):
    """Why the stored evidence cannot be shown."""


def restore_test_files(folder: Path) -> None:
    """Makes `test/` what the journal holds, wherever it is missing or differs."""
    stored = journal.read_files(folder)
    for name in stored.keys() & {FILE, PREDICTIONS_FILE}:
        if not (folder / name).is_file() or (folder / name).read_bytes() != stored[name]:
            with atomic_write(folder / name) as scratch:
                scratch.write_bytes(stored[name])


def read_evidence(folder: Path, time: float) -> Evidence:
    """The evidence of the test that was made at `time`."""
    stored = journal.read_files(folder).get(FILE)
    try:
        record: dict[str, Any] = json.loads(stored or (folder / FILE).read_bytes())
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
