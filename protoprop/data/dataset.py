"""A data set as labels and file names. Nothing here opens an image."""

from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from protoprop.data.vocabulary import Vocabulary
from protoprop.settings.data import CopyRule

SplitName = Literal["train", "val", "test"]


@dataclass(frozen=True, eq=False)
class Split:
    """The rows of one split.

    files: paths under `root` with forward slashes, or absolute ones.
    labels: (images, groups, most values in a cell) indices into the vocabulary's pairs. A place
        with no value holds ~object, which is negative.
    candidate: (pairs,) the closed world of this split: training pairs plus its own.
    extras: further label columns (size, material), a value for each image.
    group_ids: for each image its value in the `group` column, or ""; empty if there are none.
    within: the split that it was selected from, whose caches it shares, and its rows there.
    """

    name: SplitName
    root: Path
    files: tuple[str, ...]
    labels: NDArray[np.int64]
    candidate: NDArray[np.bool_]
    extras: dict[str, tuple[str, ...]] = field(default_factory=dict)
    group_ids: tuple[str, ...] = ()
    within: "tuple[Split, NDArray[np.int64]] | None" = None

    def __len__(self) -> int:
        return len(self.files)

    def path(self, index: int) -> Path:
        return self.root / self.files[index]

    def pair_sets(self) -> list[tuple[int, ...]]:
        """Each image's pairs, of all groups."""
        rows = self.labels.reshape(len(self), np.prod(self.labels.shape[1:])).tolist()
        return [tuple(pair for pair in row if pair >= 0) for row in rows]

    def select(
        self, name: SplitName, keep: NDArray[np.bool_], candidate: NDArray[np.bool_] | None = None
    ) -> "Split":
        whole, rows = self.within or (self, np.arange(len(self)))
        return Split(
            name,
            self.root,
            tuple(compress(self.files, keep)),
            self.labels[keep],
            self.candidate if candidate is None else candidate,
            {column: tuple(compress(values, keep)) for column, values in self.extras.items()},
            tuple(compress(self.group_ids, keep)),
            (whole, rows[keep]),
        )


@dataclass(frozen=True, eq=False)
class Dataset:
    """Three splits over one vocabulary.

    native_size: the images' side where a layout fixes it. They are cached no larger than that.
    warnings: what the reader found odd but could read.
    unused: the files of rows that are in no split.
    left_out: how many of those rows we left out, by reason.
    places: for each row of the source, its index in `labels.PLACES`.
    copies: which images count as copies of each other.
    white: the value that stands for white in images of more than 8 bits; see `View`.
    skips_missing: whether a row whose image is gone is left out, and no error.
    benchmark: whether its layout is a benchmark's, whose list of pairs is part of the task.
    columns: the headers of a table's attribute and object, by those two roles.
    """

    name: str
    vocabulary: Vocabulary
    train: Split
    val: Split
    test: Split
    native_size: int | None = None
    warnings: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()
    left_out: dict[str, int] = field(default_factory=dict)
    places: bytes = b""
    copies: CopyRule = "similar"
    white: float | None = None
    skips_missing: bool = False
    benchmark: bool = False
    columns: dict[str, str] = field(default_factory=dict)

    @property
    def splits(self) -> tuple[Split, Split, Split]:
        return self.train, self.val, self.test
