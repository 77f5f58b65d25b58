"""Labels by name, as every reader returns them, and their conversion to a `Dataset` of indices."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from protoprop.data.dataset import Dataset, Split, SplitName
from protoprop.data.vocabulary import ATTRIBUTE, Vocabulary
from protoprop.settings.data import DuplicateRule
from protoprop.support.errors import InputError
from protoprop.support.files import escape_surrogates

# A pair by name is (attribute, object), or with several attribute columns (attribute, object,
# column).
Pair = tuple[str, ...]
SPLITS: tuple[SplitName, ...] = ("train", "val", "test")
UNUSED = "unused"  # The data itself puts such a row in no split.

# These are the reasons for which we leave a row out of every split.
COPIES = "copies"
GROUPS = "groups"
UNSEEN_PAIRS = "unseen_pairs"
MISSING = "missing"
LEFT_OUT = (COPIES, GROUPS, UNSEEN_PAIRS, MISSING)

# A row's `split` is one of these. Stored runs hold indices into this tuple, so only append to it.
ASSIGNMENTS = (*SPLITS, UNUSED, *LEFT_OUT)


class LabelRow(NamedTuple):
    """One image and its labels by name.

    Args:
        file: The image's path, relative to `Labels.root` or absolute.
        object: The object's name.
        pairs: A pair for each value in each of the row's attribute cells.
        split: One of `ASSIGNMENTS`, which is a split or a reason for being in none. It is "" until
            the row is assigned.
        group_id: The row's value in the `group` column, or "".
        extras: Its values in the columns that `Labels.extra_names` names.
    """

    file: str
    object: str
    pairs: tuple[Pair, ...]
    split: str = ""
    group_id: str = ""
    extras: tuple[str, ...] = ()

    @classmethod
    def from_pair(cls, file: str, pair: Pair, split: str = "", **fields: Any) -> "LabelRow":
        """Make the row of an image that has exactly one pair.

        Args:
            file: The image's path.
            pair: Its attribute and object.
            split: Its split, or "" if it has none yet.
            **fields: The row's `group_id` and `extras`, if it has any.

        Returns:
            The row.
        """
        return cls(file, pair[1], (pair,), split, **fields)

    @property
    def pair(self) -> Pair:
        """The row's first attribute, or "" if it has none, and its object."""
        attribute = self.pairs[0][0] if self.pairs else ""
        return attribute, self.object


@dataclass
class Labels:
    """A data set as a reader returns it, with names in place of indices, and perhaps no split yet.

    Args:
        name: What messages and reports call the data set.
        root: The folder that the rows' files are relative to.
        rows: A row for each image.
        extra_names: The headers of the further label columns, such as size or material.
        listed: The pairs that each split declares, whether or not they have images.
        native_size: The image size in pixels, if the layout fixes it.
        warnings: What was odd about the data, but did not prevent reading or splitting it.
        config_keys: The keys of `DataConfig` that chose these rows and their split. Setting any
            other key about splits draws a warning that it has no effect.
        benchmark: Whether the layout is a benchmark's, whose split should stay as published.
        copies: The rule that decides which images count as duplicates of each other.
        split_error: If the data seems to state a split that cannot be read, the error message that
            says why no new split may be made in its place. Otherwise it is "".
        typo_errors: Error messages about labels that seem to come from typing mistakes.
        tables: The table files that the rows were read from.
        attribute_columns: The names of the attribute columns.
        columns: For a table, the headers of its columns under the keys "attribute" and "object".
    """

    name: str
    root: Path
    rows: list[LabelRow]
    extra_names: tuple[str, ...] = ()
    listed: dict[SplitName, set[Pair]] = field(default_factory=dict)
    native_size: int | None = None
    warnings: list[str] = field(default_factory=list)
    config_keys: tuple[str, ...] = ()
    benchmark: bool = False
    copies: DuplicateRule = "similar"
    split_error: str = ""
    typo_errors: list[str] = field(default_factory=list)
    tables: tuple[Path, ...] = ()
    attribute_columns: tuple[str, ...] = (ATTRIBUTE,)
    columns: dict[str, str] = field(default_factory=dict)

    @property
    def has_split(self) -> bool:
        """Whether any row has been assigned to a split, or marked as being in none."""
        return any(row.split for row in self.rows)

    def column_of(self, pair: Pair) -> int:
        """Return which attribute column a pair belongs to.

        Args:
            pair: A pair by name.

        Returns:
            An index into `attribute_columns`.
        """
        return self.attribute_columns.index(pair[2]) if len(pair) > 2 else 0

    def cells(self, row: LabelRow) -> list[list[Pair]]:
        """Separate a row's pairs by attribute column.

        Args:
            row: One of `rows`.

        Returns:
            A list of pairs for each attribute column, which is empty where the cell is blank.
        """
        return [
            [pair for pair in row.pairs if self.column_of(pair) == column]
            for column in range(len(self.attribute_columns))
        ]

    def to_dataset(self) -> Dataset:
        """Build the vocabulary and convert the labels to indices into it, without opening images.

        Every row must already be assigned to a split, or have a reason for being in none.

        Returns:
            The data set. Its `white`, `skips_missing` and label phrases are left at their defaults.

        Raises:
            InputError: One of several attribute columns has no value in any row.
        """
        rows = {name: [row for row in self.rows if row.split == name] for name in SPLITS}
        pairs = {name: pairs_in(rows[name]) | self.listed.get(name, set()) for name in SPLITS}
        vocabulary, pair_indices = self._build_vocabulary(
            pairs=set().union(*pairs.values()),
            objects_with_images={row.object for name in SPLITS for row in rows[name]},
            seen=pairs["train"],
        )
        object_indices = {name: index for index, name in enumerate(vocabulary.objects)}
        max_values = max(
            (len(cell) for row in self.rows if len(row.pairs) > 1 for cell in self.cells(row)),
            default=1,
        )

        def cell_indices(row: LabelRow) -> list[list[int]]:
            return [[pair_indices[pair] for pair in cell] for cell in self.cells(row)]

        def build_split(name: SplitName) -> Split:
            members = rows[name]
            closed_world = pairs["train"] | pairs[name]
            group_ids = tuple(row.group_id for row in members)
            return Split(
                name=name,
                root=self.root,
                files=tuple(row.file for row in members),
                labels=label_array(
                    cells=[cell_indices(row) for row in members],
                    objects=[object_indices[row.object] for row in members],
                    column_count=len(self.attribute_columns),
                    max_values=max_values,
                ),
                candidate=np.array([pair in closed_world for pair in pair_indices], dtype=bool),
                extras={
                    header: tuple(row.extras[index] for row in members)
                    for index, header in enumerate(self.extra_names)
                },
                group_ids=group_ids if any(group_ids) else (),
            )

        return Dataset(
            name=escape_surrogates(self.name),
            vocabulary=vocabulary,
            train=build_split("train"),
            val=build_split("val"),
            test=build_split("test"),
            native_size=self.native_size,
            warnings=tuple(map(escape_surrogates, self.warnings)),
            unused=tuple(row.file for row in self.rows if row.split not in SPLITS),
            left_out=dict(Counter(row.split for row in self.rows if row.split in LEFT_OUT)),
            row_assignments=bytes(ASSIGNMENTS.index(row.split) for row in self.rows),
            copies=self.copies,
            benchmark=self.benchmark,
            columns=self.columns,
        )

    def _build_vocabulary(
        self, pairs: set[Pair], objects_with_images: set[str], seen: set[Pair]
    ) -> tuple[Vocabulary, dict[Pair, int]]:
        """Return the vocabulary of these pairs, and each pair's index in it, in that order."""
        objects = sorted(objects_with_images | {pair[1] for pair in pairs})
        # Two columns may have an attribute of the same name, so each is a (column, name) tuple.
        attributes = sorted({(self.column_of(pair), pair[0]) for pair in pairs})
        column_sizes = {}
        if len(self.attribute_columns) > 1:
            blank_columns = set(self.attribute_columns) - {pair[-1] for pair in pairs}
            if blank_columns:
                raise InputError(
                    f"{self.name}: the column {min(blank_columns)!r} has no value in any row. "
                    "Fill it in, or leave it out of the attribute's columns."
                )
            # An object that is always blank in a column may have any of that column's values.
            labelled = {pair[1:] for pair in pairs}
            for column, attribute in attributes:
                name = self.attribute_columns[column]
                pairs |= {(attribute, obj, name) for obj in objects if (obj, name) not in labelled}
            for index, name in enumerate(self.attribute_columns):
                column_sizes[name] = sum(column == index for column, _ in attributes)
        sorted_pairs = sorted(pairs, key=lambda pair: (self.column_of(pair), pair))
        indices = [
            (attributes.index((self.column_of(pair), pair[0])), objects.index(pair[1]))
            for pair in sorted_pairs
        ]
        vocabulary = Vocabulary(
            attributes=tuple(attribute for _, attribute in attributes),
            objects=tuple(objects),
            pairs=np.array(indices, np.int64).reshape(-1, 2),
            seen=np.array([pair in seen for pair in sorted_pairs], dtype=bool),
            column_sizes=column_sizes,
        )
        return vocabulary, {pair: index for index, pair in enumerate(sorted_pairs)}


def pairs_in(rows: Sequence[LabelRow], split: str | None = None) -> set[Pair]:
    """Return the pairs that some rows are labelled with.

    Args:
        rows: The rows.
        split: The only split whose rows count, or None for all rows, including those left out.

    Returns:
        The distinct pairs, by name.
    """
    return {pair for row in rows if split in (None, row.split) for pair in row.pairs}


def label_key(pairs: Iterable[Pair]) -> str:
    """Return one string for all of an image's labels, to compare images' labels by.

    Args:
        pairs: The image's pairs, by name.

    Returns:
        A string that depends neither on the pairs' order nor on their columns' names.
    """
    return "\t".join(sorted(f"{attribute}\t{obj}" for attribute, obj, *_ in pairs))


def label_keys(vocabulary: Vocabulary, split: Split) -> list[str]:
    """Return the `label_key` of each of a split's images.

    Args:
        vocabulary: The vocabulary that the split's labels index.
        split: The split.

    Returns:
        The keys, in the order of the images.
    """
    names = named_pairs(vocabulary)
    return [label_key(names[pair] for pair in pairs) for pairs in split.pair_sets()]


def label_array(
    cells: Sequence[Sequence[list[int]]], objects: Sequence[int], column_count: int, max_values: int
) -> NDArray[np.int64]:
    """Pack images' pair indices into an array that is laid out as `Split.labels`.

    Args:
        cells: For each image and each attribute column, the indices of its pairs.
        objects: Each image's object index.
        column_count: The number of attribute columns.
        max_values: The length to which every cell is padded, with `~object_index`.

    Returns:
        An array of shape (images, column_count, max_values).
    """
    padded = []
    for image_cells, obj in zip(cells, objects, strict=True):
        padded.append([cell + [~obj] * (max_values - len(cell)) for cell in image_cells])
    return np.array(padded, dtype=np.int64).reshape(-1, column_count, max_values)


def named_pairs(vocabulary: Vocabulary) -> list[Pair]:
    """Return a vocabulary's pairs by name, as `Labels` has them.

    Args:
        vocabulary: The vocabulary.

    Returns:
        In the order of its pairs, (attribute, object) tuples, or with several attribute columns
        (attribute, object, column) tuples.
    """
    pairs: list[Pair] = []
    for column in vocabulary.columns:
        suffix = (column.name,) if vocabulary.column_sizes else ()
        for index in range(len(column.vocabulary.pairs)):
            pairs.append((*column.vocabulary.pair_name(index), *suffix))
    return pairs


def labels_as_table(
    vocabulary: Vocabulary, labels: NDArray[np.int64], separator: str | None
) -> dict[str, list[str]]:
    """Convert images' labels to the text that a labels table would have for them.

    Args:
        vocabulary: The vocabulary that the labels index.
        labels: The labels, laid out as in `Split.labels`.
        separator: What joins several values in one cell, or None if no cell has several.

    Returns:
        The table by column, with a cell for each image. The keys are the attribute columns' names
        and "object".
    """

    def cell_text(cell: list[int]) -> str:
        return (separator or "").join(vocabulary.pair_name(pair)[0] for pair in cell if pair >= 0)

    table = {
        column.name: [cell_text(cell) for cell in labels[:, index].tolist()]
        for index, column in enumerate(vocabulary.columns)
    }
    table["object"] = [vocabulary.objects[index] for index in vocabulary.objects_of(labels)]
    return table
