"""A data set as labels and file names. Nothing here opens an image."""

from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

SplitName = Literal["train", "val", "test"]


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """Attributes and objects (each sorted by name), and the pairs that any split lists.

    pairs: (pairs, 2) attribute and object indices, sorted.
    seen: (pairs,) whether a pair is a training pair.
    """

    attributes: tuple[str, ...]
    objects: tuple[str, ...]
    pairs: NDArray[np.int64]
    seen: NDArray[np.bool_]

    def pair_name(self, index: int) -> tuple[str, str]:
        attribute, obj = self.pairs[index]
        return self.attributes[attribute], self.objects[obj]

    def open_indices(self) -> NDArray[np.int64]:
        """Where each pair stands in the open world."""
        return self.pairs[:, 0] * len(self.objects) + self.pairs[:, 1]

    def opened(self) -> "Vocabulary":
        """The open world: every attribute × object."""
        grid = np.indices((len(self.attributes), len(self.objects))).reshape(2, -1).T
        seen = np.zeros(len(grid), dtype=bool)
        seen[self.open_indices()] = self.seen
        return Vocabulary(self.attributes, self.objects, np.ascontiguousarray(grid), seen)


@dataclass(frozen=True, eq=False)
class Split:
    """The rows of one split.

    files: paths under `root` with forward slashes, or absolute ones.
    labels: (images,) indices into the vocabulary's pairs.
    candidate: (pairs,) the closed world of this split: training pairs plus its own.
    extras: further label columns (size, material), a value for each image.
    groups: for each image its group or ""; empty if there are none.
    within: the split that it was selected from, whose caches it shares, and its rows there.
    """

    name: SplitName
    root: Path
    files: tuple[str, ...]
    labels: NDArray[np.int64]
    candidate: NDArray[np.bool_]
    extras: dict[str, tuple[str, ...]] = field(default_factory=dict)
    groups: tuple[str, ...] = ()
    within: "tuple[Split, NDArray[np.int64]] | None" = None

    def __len__(self) -> int:
        return len(self.files)

    def path(self, index: int) -> Path:
        return self.root / self.files[index]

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
            tuple(compress(self.groups, keep)),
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
    compares: whether re-saved and resized images count as copies, beside identical files.
    white: the value that stands for white in images of more than 8 bits; see `View`.
    skips_missing: whether a row whose image is gone is left out, and no error.
    benchmark: whether its layout is a benchmark's, whose list of pairs is part of the task.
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
    compares: bool = True
    white: float | None = None
    skips_missing: bool = False
    benchmark: bool = False

    @property
    def splits(self) -> tuple[Split, Split, Split]:
        return self.train, self.val, self.test

    def fold(self, number: int) -> "Dataset":
        """A pair fold: a view of the training rows, which shares their caches."""
        from protoprop.data.splits.folds import pair_fold

        return pair_fold(self, number)
