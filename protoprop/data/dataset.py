"""The types that hold a data set as labels and file names. Nothing here opens an image."""

from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from protoprop.data.vocabulary import Vocabulary
from protoprop.settings.data import DuplicateRule

SplitName = Literal["train", "val", "test"]


@dataclass(frozen=True, eq=False)
class Split:
    """The images of one split (training, validation or test) and their labels.

    Args:
        name: Which split this is.
        root: The folder that `files` are relative to.
        files: Each image's path, either below `root` with forward slashes, or absolute.
        labels: Indices into the vocabulary's pairs, of shape (images, attribute columns, most
            values in a cell). A slot with no value holds `~object_index`, which is negative. With
            one attribute for each image, the shape is (images, 1, 1).
        candidate: A mask of shape (pairs,) for this split's closed world, which consists of the
            training pairs and the split's own.
        extras: Further label columns, such as size or material, each with a value for each image.
        group_ids: Each image's value in the table's `group` column, or "" if it has none. The tuple
            is empty if no image has one.
        selected_from: If this split was made by `select`, the full split and the row numbers in
            it. A selection shares the full split's caches of images and features.
    """

    name: SplitName
    root: Path
    files: tuple[str, ...]
    labels: NDArray[np.int64]
    candidate: NDArray[np.bool_]
    extras: dict[str, tuple[str, ...]] = field(default_factory=dict)
    group_ids: tuple[str, ...] = ()
    selected_from: "tuple[Split, NDArray[np.int64]] | None" = None

    def __len__(self) -> int:
        return len(self.files)

    def path(self, index: int) -> Path:
        """Return the path of one image.

        Args:
            index: The image's row number in this split.

        Returns:
            Its file name joined to `root`.
        """
        return self.root / self.files[index]

    def pair_sets(self) -> list[tuple[int, ...]]:
        """Return the indices of each image's pairs, over all attribute columns, without padding."""
        rows = self.labels.reshape(len(self), np.prod(self.labels.shape[1:])).tolist()
        return [tuple(pair for pair in row if pair >= 0) for row in rows]

    def select(
        self, name: SplitName, keep: NDArray[np.bool_], candidate: NDArray[np.bool_] | None = None
    ) -> "Split":
        """Return a split of some of this one's images, which shares this one's caches.

        Args:
            name: The name of the new split.
            keep: A mask of shape (images,) that is true for the images to select.
            candidate: The new split's closed world, or None to keep this one's.

        Returns:
            The selected images in their present order.
        """
        full_split, rows = self.selected_from or (self, np.arange(len(self)))
        return Split(
            name=name,
            root=self.root,
            files=tuple(compress(self.files, keep)),
            labels=self.labels[keep],
            candidate=self.candidate if candidate is None else candidate,
            extras={title: tuple(compress(values, keep)) for title, values in self.extras.items()},
            group_ids=tuple(compress(self.group_ids, keep)),
            selected_from=(full_split, rows[keep]),
        )


@dataclass(frozen=True, eq=False)
class Dataset:
    """A training, a validation and a test split whose labels index one vocabulary.

    Args:
        name: What messages and reports call the data set.
        vocabulary: Its attributes, objects and pairs.
        train: The training split.
        val: The validation split.
        test: The test split.
        native_size: The image size in pixels, if the layout fixes it. Images are never cached at a
            larger size.
        warnings: What was odd about the data, but did not prevent reading or splitting it.
        unused: The files of the rows that are in no split.
        left_out: How many of those rows were left out by us and not by the user, for each reason.
        row_assignments: For each row of the source, its split or the reason why it is in none, as
            an index into `labels.ASSIGNMENTS`.
        copies: The rule that decides which images count as duplicates of each other.
        white: The value that stands for white in images of more than 8 bits. See `View`.
        skips_missing: Whether a row whose image file is missing is left out. Otherwise it is an
            error.
        benchmark: Whether the layout is a benchmark's, whose list of pairs is part of the task.
        columns: For a table, the headers of its columns under the keys "attribute" and "object".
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
    row_assignments: bytes = b""
    copies: DuplicateRule = "similar"
    white: float | None = None
    skips_missing: bool = False
    benchmark: bool = False
    columns: dict[str, str] = field(default_factory=dict)

    @property
    def splits(self) -> tuple[Split, Split, Split]:
        """The training, validation and test splits, in that order."""
        return self.train, self.val, self.test
