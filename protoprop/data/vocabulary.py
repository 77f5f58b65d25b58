"""A data set's attributes, in one column or several, its objects, and the pairs that they make."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

ATTRIBUTE = "attribute"  # This is the attribute column's name when there is only one.


class AttributeColumn(NamedTuple):
    """One kind of attribute, such as colour, and the part of a vocabulary that belongs to it.

    Args:
        name: The column's name.
        attributes: Where its attributes are in the full vocabulary's `attributes`.
        pairs: Where its pairs are in the full vocabulary's `pairs`.
        vocabulary: A vocabulary of this column alone, with indices from 0 and all the objects.
    """

    name: str
    attributes: slice
    pairs: slice
    vocabulary: "Vocabulary"


class ColumnLabels(NamedTuple):
    """The labels of some images in one attribute column.

    Args:
        column: The attribute column.
        pairs: Each image's correct pairs, as indices into the column's own pairs, of shape (images,
            most values in a cell). A row with fewer pairs is padded with its first one.
        known: A mask of shape (images,). It is false where the image's cell is blank, and there
            `pairs` means nothing.
        seen: A mask of the images whose pairs in this column are all seen.
        unseen: A mask of the images whose pairs in this column are all unseen. An image with a pair
            of each kind, or with a blank cell, is in neither mask.
    """

    column: AttributeColumn
    pairs: NDArray[np.int64]
    known: NDArray[np.bool_]
    seen: NDArray[np.bool_]
    unseen: NDArray[np.bool_]

    @property
    def seen_or_unseen(self) -> NDArray[np.bool_]:
        """A mask of the images that count towards either seen or unseen accuracy."""
        return self.seen | self.unseen

    @property
    def has_seen_and_unseen(self) -> bool:
        """Whether there are both seen and unseen images, as the harmonic mean requires."""
        return bool(self.seen.any() and self.unseen.any())


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The attributes and objects of a data set, and the pairs that any of its splits lists.

    Args:
        attributes: The attributes' names, sorted within each attribute column.
        objects: The objects' names, sorted.
        pairs: The attribute index and the object index of each pair, of shape (pairs, 2), sorted.
        seen: A mask of shape (pairs,) that is true for the training pairs.
        column_sizes: With several attribute columns, the number of attributes in each. The columns
            follow each other in `attributes`, and so in `pairs`. With one column it is empty.
        label_phrases: The text that stands for a label in a prompt, where the user gave one.

    Example:
        >>> vocabulary = Vocabulary(
        ...     attributes=("blue", "red"),
        ...     objects=("cube", "sphere"),
        ...     pairs=np.array([[0, 0], [0, 1], [1, 0]]),
        ...     seen=np.array([True, False, True]),
        ... )
        >>> vocabulary.pair_name(1)
        ('blue', 'sphere')
    """

    attributes: tuple[str, ...]
    objects: tuple[str, ...]
    pairs: NDArray[np.int64]
    seen: NDArray[np.bool_]
    column_sizes: dict[str, int] = field(default_factory=dict)
    label_phrases: dict[str, str] = field(default_factory=dict)

    @cached_property
    def columns(self) -> tuple[AttributeColumn, ...]:
        """The attribute columns in order, of which there is at least one."""
        sizes = self.column_sizes or {ATTRIBUTE: len(self.attributes)}
        columns = []
        for (name, size), stop in zip(sizes.items(), accumulate(sizes.values()), strict=True):
            start = stop - size
            attribute_span = slice(start, stop)
            pair_span = slice(*self.pairs[:, 0].searchsorted([start, stop]).tolist())
            column_vocabulary = Vocabulary(
                attributes=self.attributes[attribute_span],
                objects=self.objects,
                pairs=self.pairs[pair_span] - np.array([start, 0]),
                seen=self.seen[pair_span],
            )
            columns.append(AttributeColumn(name, attribute_span, pair_span, column_vocabulary))
        return tuple(columns)

    @property
    def groups(self) -> tuple[AttributeColumn, ...]:
        """The same as `columns`, under the name that users' methods know it by."""
        return self.columns

    def labels_by_column(self, labels: NDArray[np.int64]) -> Iterator[ColumnLabels]:
        """Separate images' labels by attribute column.

        Args:
            labels: Indices into this vocabulary's pairs, laid out as in `Split.labels`.

        Yields:
            For each attribute column, the images' pairs in it and whether those are seen.
        """
        for column, indices in zip(self.columns, labels.swapaxes(0, 1), strict=True):
            known = indices[:, 0] >= 0
            padded_with_first = np.where(indices < 0, indices[:, :1], indices)
            pairs = (padded_with_first - column.pairs.start).clip(min=0)
            is_seen = column.vocabulary.seen[pairs]
            yield ColumnLabels(
                column=column,
                pairs=pairs,
                known=known,
                seen=known & is_seen.all(axis=1),
                unseen=known & ~is_seen.any(axis=1),
            )

    def objects_of(self, labels: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return each image's object, which is known even if its attributes are blank.

        Args:
            labels: Indices into this vocabulary's pairs, laid out as in `Split.labels`.

        Returns:
            Indices into `objects`, of shape (images,).
        """
        first = labels[:, 0, 0]
        return np.where(first < 0, ~first, self.pairs[first.clip(min=0), 1])

    def open_labels(self, labels: NDArray[np.int64]) -> NDArray[np.int64]:
        """Convert labels to indices into the open world's pairs.

        Args:
            labels: Indices into this vocabulary's pairs, laid out as in `Split.labels`.

        Returns:
            An array of the same shape, in which the negative padding is unchanged.
        """
        return np.where(labels < 0, labels, self.open_indices()[labels.clip(min=0)])

    def has_unseen(self, labels: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Return for each image whether any of its pairs, in any attribute column, is unseen.

        Args:
            labels: Indices into this vocabulary's pairs, laid out as in `Split.labels`.

        Returns:
            A mask of shape (images,).
        """
        return ((labels >= 0) & ~self.seen[labels.clip(min=0)]).any(axis=(1, 2))

    def pair_name(self, index: int) -> tuple[str, str]:
        """Return the names that make up a pair.

        Args:
            index: An index into `pairs`.

        Returns:
            The attribute's name and the object's.
        """
        attribute, obj = self.pairs[index]
        return self.attributes[attribute], self.objects[obj]

    def open_indices(self) -> NDArray[np.int64]:
        """Return the index of each of this vocabulary's pairs among the open world's pairs."""
        return self.pairs[:, 0] * len(self.objects) + self.pairs[:, 1]

    def open_world(self) -> "Vocabulary":
        """Return the vocabulary whose pairs are every attribute × object. Added ones are unseen."""
        grid = np.indices((len(self.attributes), len(self.objects))).reshape(2, -1).T
        seen = np.zeros(len(grid), dtype=bool)
        seen[self.open_indices()] = self.seen
        return replace(self, pairs=np.ascontiguousarray(grid), seen=seen)
