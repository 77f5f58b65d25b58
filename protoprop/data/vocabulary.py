"""The attributes, in one group or several; the objects; and the pairs that they make."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

ATTRIBUTE = "attribute"  # the name of the group where there is only one


class AttributeColumn(NamedTuple):
    """An attribute column, such as colour, and its place among all attributes and all pairs."""

    name: str
    attributes: slice
    pairs: slice
    vocabulary: "Vocabulary"


class ColumnLabels(NamedTuple):
    """What images are labelled with in one group.

    pairs: (images, most) the right ones, as indices into the group's own; its first fills a row up.
    known: (images,) false where the cell is blank, and `pairs` means nothing.
    seen, unseen: whether all of its pairs are so. An image with one of each is on neither side.
    """

    column: AttributeColumn
    pairs: NDArray[np.int64]
    known: NDArray[np.bool_]
    seen: NDArray[np.bool_]
    unseen: NDArray[np.bool_]

    @property
    def seen_or_unseen(self) -> NDArray[np.bool_]:
        return self.seen | self.unseen

    @property
    def has_seen_and_unseen(self) -> bool:
        """Whether there is a harmonic mean."""
        return bool(self.seen.any() and self.unseen.any())


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """Attributes and objects (each sorted by name), and the pairs that any split lists.

    pairs: (pairs, 2) attribute and object indices, sorted.
    seen: (pairs,) whether a pair is a training pair.
    column_sizes: with several groups, how many attributes each has. They follow each other in
        `attributes`, and so in `pairs`.
    label_phrases: a label's words in a prompt, where the user gave them.
    """

    attributes: tuple[str, ...]
    objects: tuple[str, ...]
    pairs: NDArray[np.int64]
    seen: NDArray[np.bool_]
    column_sizes: dict[str, int] = field(default_factory=dict)
    label_phrases: dict[str, str] = field(default_factory=dict)

    @cached_property
    def columns(self) -> tuple[AttributeColumn, ...]:
        sizes, groups = self.column_sizes or {ATTRIBUTE: len(self.attributes)}, []
        for (name, size), stop in zip(sizes.items(), accumulate(sizes.values()), strict=True):
            own = slice(stop - size, stop)
            span = slice(*self.pairs[:, 0].searchsorted([own.start, stop]).tolist())
            pairs = self.pairs[span] - np.array([own.start, 0])
            alone = Vocabulary(self.attributes[own], self.objects, pairs, self.seen[span])
            groups.append(AttributeColumn(name, own, span, alone))
        return tuple(groups)

    @property
    def groups(self) -> tuple[AttributeColumn, ...]:
        """The same as `columns`, under the name that users' methods know it by."""
        return self.columns

    def cells(self, labels: NDArray[np.int64]) -> Iterator[ColumnLabels]:
        """labels: as a `Split` has them."""
        for group, own in zip(self.columns, labels.swapaxes(0, 1), strict=True):
            known = own[:, 0] >= 0
            pairs = (np.where(own < 0, own[:, :1], own) - group.pairs.start).clip(min=0)
            seen = group.vocabulary.seen[pairs]
            yield ColumnLabels(
                group, pairs, known, known & seen.all(axis=1), known & ~seen.any(axis=1)
            )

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
