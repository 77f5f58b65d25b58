"""A data set as labels and file names. Nothing here opens an image."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, compress
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

SplitName = Literal["train", "val", "test"]


ATTRIBUTE = "attribute"  # the name of the group where there is only one


class Group(NamedTuple):
    """A group of attributes, such as colour, and its place among all attributes and all pairs."""

    name: str
    attributes: slice
    pairs: slice
    vocabulary: "Vocabulary"


class Cells(NamedTuple):
    """What images are labelled with in one group.

    pairs: (images, most) the right ones, as indices into the group's own; its first fills a row up.
    known: (images,) false where the cell is blank, and `pairs` means nothing.
    seen, unseen: whether all of its pairs are so. An image with one of each is on neither side.
    """

    group: Group
    pairs: NDArray[np.int64]
    known: NDArray[np.bool_]
    seen: NDArray[np.bool_]
    unseen: NDArray[np.bool_]

    @property
    def sided(self) -> NDArray[np.bool_]:
        return self.seen | self.unseen

    @property
    def two_sided(self) -> bool:
        """Whether there is a harmonic mean."""
        return bool(self.seen.any() and self.unseen.any())


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """Attributes and objects (each sorted by name), and the pairs that any split lists.

    pairs: (pairs, 2) attribute and object indices, sorted.
    seen: (pairs,) whether a pair is a training pair.
    sizes: with several groups, how many attributes each has. They follow each other in
        `attributes`, and so in `pairs`.
    spoken: a label's words in a prompt, where the user gave them.
    """

    attributes: tuple[str, ...]
    objects: tuple[str, ...]
    pairs: NDArray[np.int64]
    seen: NDArray[np.bool_]
    sizes: dict[str, int] = field(default_factory=dict)
    spoken: dict[str, str] = field(default_factory=dict)

    @cached_property
    def groups(self) -> tuple[Group, ...]:
        sizes, groups = self.sizes or {ATTRIBUTE: len(self.attributes)}, []
        for (name, size), stop in zip(sizes.items(), accumulate(sizes.values()), strict=True):
            own = slice(stop - size, stop)
            span = slice(*self.pairs[:, 0].searchsorted([own.start, stop]).tolist())
            pairs = self.pairs[span] - np.array([own.start, 0])
            alone = Vocabulary(self.attributes[own], self.objects, pairs, self.seen[span])
            groups.append(Group(name, own, span, alone))
        return tuple(groups)

    def cells(self, labels: NDArray[np.int64]) -> Iterator[Cells]:
        """labels: as a `Split` has them."""
        for group, own in zip(self.groups, labels.swapaxes(0, 1), strict=True):
            known = own[:, 0] >= 0
            pairs = (np.where(own < 0, own[:, :1], own) - group.pairs.start).clip(min=0)
            seen = group.vocabulary.seen[pairs]
            yield Cells(group, pairs, known, known & seen.all(axis=1), known & ~seen.any(axis=1))

    def objects_of(self, labels: NDArray[np.int64]) -> NDArray[np.int64]:
        first = labels[:, 0, 0]
        return np.where(first < 0, ~first, self.pairs[first.clip(min=0), 1])

    def open_labels(self, labels: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.where(labels < 0, labels, self.open_indices()[labels.clip(min=0)])

    def has_unseen(self, labels: NDArray[np.int64]) -> NDArray[np.bool_]:
        """For each image, whether any of its pairs is unseen."""
        return ((labels >= 0) & ~self.seen[labels.clip(min=0)]).any(axis=(1, 2))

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
        return replace(self, pairs=np.ascontiguousarray(grid), seen=seen)


@dataclass(frozen=True, eq=False)
class Split:
    """The rows of one split.

    files: paths under `root` with forward slashes, or absolute ones.
    labels: (images, groups, most values in a cell) indices into the vocabulary's pairs. A place
        with no value holds ~object, which is negative.
    candidate: (pairs,) the closed world of this split: training pairs plus its own.
    extras: further label columns (size, material), a value for each image.
    groups: for each image its value in the `group` column, or ""; empty if there are none.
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
