"""What every reader returns, and how that becomes a `Dataset`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from protoprop.data.dataset import Dataset, Split, SplitName
from protoprop.data.vocabulary import ATTRIBUTE, Vocabulary
from protoprop.settings.data import CopyRule
from protoprop.support.errors import InputError
from protoprop.support.files import encodable

# An attribute, an object and, if there are several, the attribute's group.
Pair = tuple[str, ...]
SPLITS: tuple[SplitName, ...] = ("train", "val", "test")
UNUSED = "unused"
LEFT_OUT = COPIES, GROUPS, UNSEEN_PAIRS, MISSING = "copies", "groups", "unseen_pairs", "missing"
PLACES = (*SPLITS, UNUSED, *LEFT_OUT)  # Stored runs hold indices into this, so only append.


class LabelRow(NamedTuple):
    """One image. `split` is one of PLACES, or empty where none is given yet.

    pairs: one for each value in each of its cells.
    """

    file: str
    object: str
    pairs: tuple[Pair, ...]
    split: str = ""
    group_id: str = ""
    extras: tuple[str, ...] = ()

    @classmethod
    def of(cls, file: str, pair: Pair, split: str = "", **rest: Any) -> "LabelRow":
        return cls(file, pair[1], (pair,), split, **rest)

    @property
    def pair(self) -> Pair:
        """Its first attribute, if it has any, and its object."""
        return self.pairs[0][0] if self.pairs else "", self.object


@dataclass
class Labels:
    """A data set by names. `listed` holds the pairs that a split declares, with images or not.

    options: the keys of `DataConfig` that chose these rows and their split.
    benchmark, copies, columns: as in `Dataset`. A benchmark's split should stay as published.
    doubt: why no new split may be made, if the data seems to state one that cannot be read.
    slips: errors for labels that a typing mistake seems to have made.
    tables: those that the rows were read from.
    attribute_columns: the attributes' columns.
    """

    name: str
    root: Path
    rows: list[LabelRow]
    extra_names: tuple[str, ...] = ()
    listed: dict[SplitName, set[Pair]] = field(default_factory=dict)
    native_size: int | None = None
    warnings: list[str] = field(default_factory=list)
    options: tuple[str, ...] = ()
    benchmark: bool = False
    copies: CopyRule = "similar"
    doubt: str = ""
    slips: list[str] = field(default_factory=list)
    tables: tuple[Path, ...] = ()
    attribute_columns: tuple[str, ...] = (ATTRIBUTE,)
    columns: dict[str, str] = field(default_factory=dict)

    @property
    def has_split(self) -> bool:
        return any(row.split for row in self.rows)

    def column_of(self, pair: Pair) -> int:
        return self.attribute_columns.index(pair[2]) if len(pair) > 2 else 0

    def cells(self, row: LabelRow) -> list[list[Pair]]:
        """The row's pairs in each group."""
        return [
            [p for p in row.pairs if self.column_of(p) == g]
            for g in range(len(self.attribute_columns))
        ]

    def to_dataset(self) -> Dataset:
        rows = {name: [row for row in self.rows if row.split == name] for name in SPLITS}
        own = {name: pairs_in(rows[name]) | self.listed.get(name, set()) for name in SPLITS}
        shown = {row.object for name in SPLITS for row in rows[name]}
        vocabulary, index = self._vocabulary(set().union(*own.values()), shown, own["train"])
        objects = {name: place for place, name in enumerate(vocabulary.objects)}

        def split(name: SplitName) -> Split:
            chosen, candidates = rows[name], own["train"] | own[name]
            cells = [[[index[p] for p in cell] for cell in self.cells(row)] for row in chosen]
            return Split(
                name,
                self.root,
                tuple(row.file for row in chosen),
                label_array(
                    cells,
                    [objects[row.object] for row in chosen],
                    len(self.attribute_columns),
                    most,
                ),
                np.array([pair in candidates for pair in index], dtype=bool),
                {
                    extra: tuple(row.extras[column] for row in chosen)
                    for column, extra in enumerate(self.extra_names)
                },
                tuple(row.group_id for row in chosen)
                if any(row.group_id for row in chosen)
                else (),
            )

        most = max((len(c) for r in self.rows if r.pairs[1:] for c in self.cells(r)), default=1)
        train, val, test = map(split, SPLITS)
        return Dataset(
            encodable(self.name),
            vocabulary,
            train,
            val,
            test,
            self.native_size,
            tuple(map(encodable, self.warnings)),
            tuple(row.file for row in self.rows if row.split not in SPLITS),
            dict(Counter(row.split for row in self.rows if row.split in LEFT_OUT)),
            bytes(PLACES.index(row.split) for row in self.rows),
            self.copies,
            benchmark=self.benchmark,
            columns=self.columns,
        )

    def _vocabulary(
        self, pairs: set[Pair], shown: set[str], seen: set[Pair]
    ) -> tuple[Vocabulary, dict[Pair, int]]:
        """And each pair's place in it. shown: the objects that have images."""
        objects = sorted(shown | {pair[1] for pair in pairs})
        values = sorted({(self.column_of(pair), pair[0]) for pair in pairs})
        several = self.attribute_columns if len(self.attribute_columns) > 1 else ()
        if blank := set(several) - {pair[-1] for pair in pairs}:
            raise InputError(
                f"{self.name}: the column {min(blank)!r} has no value in any row. "
                "Fill it in, or leave it out of the attribute's columns."
            )
        # An object that is always blank in a group may have any of its values.
        labelled = {pair[1:] for pair in pairs}
        for group, value in values if several else ():
            name = several[group]
            pairs |= {(value, obj, name) for obj in objects if (obj, name) not in labelled}
        order = sorted(pairs, key=lambda pair: (self.column_of(pair), pair))
        numbers = [(values.index((self.column_of(p), p[0])), objects.index(p[1])) for p in order]
        vocabulary = Vocabulary(
            tuple(value for _, value in values),
            tuple(objects),
            np.array(numbers, np.int64).reshape(-1, 2),
            np.array([pair in seen for pair in order], dtype=bool),
            {name: sum(group == g for group, _ in values) for g, name in enumerate(several)},
        )
        return vocabulary, {pair: place for place, pair in enumerate(order)}


def pairs_in(rows: Sequence[LabelRow], split: str | None = None) -> set[Pair]:
    return {pair for row in rows if split in (None, row.split) for pair in row.pairs}


def label_key(pairs: Iterable[Pair]) -> str:
    """Return one text for all of an image's labels, whatever its table calls their columns."""
    return "\t".join(sorted(f"{attribute}\t{obj}" for attribute, obj, *_ in pairs))


def label_keys(vocabulary: Vocabulary, split: Split) -> list[str]:
    """Return the `label_key` of each of the split's images."""
    names = named_pairs(vocabulary)
    return [label_key(names[pair] for pair in pairs) for pairs in split.pair_sets()]


def label_array(
    cells: Sequence[Sequence[list[int]]], objects: Sequence[int], column_count: int, most: int
) -> NDArray[np.int64]:
    """As `Split.labels`, from each image's pairs in each group, and its object."""
    rows = zip(cells, objects, strict=True)
    filled = [[cell + [~obj] * (most - len(cell)) for cell in row] for row, obj in rows]
    return np.array(filled, dtype=np.int64).reshape(-1, column_count, most)


def named_pairs(vocabulary: Vocabulary) -> list[Pair]:
    """Each of its pairs, as `Labels` would have it."""
    return [
        (*group.vocabulary.pair_name(index), *[group.name] * bool(vocabulary.column_sizes))
        for group in vocabulary.columns
        for index in range(len(group.vocabulary.pairs))
    ]


def written_cells(
    vocabulary: Vocabulary, labels: NDArray[np.int64], separator: str | None
) -> dict[str, list[str]]:
    """A split's labels as a table would have them: a column for each group, and the object's."""
    columns = {
        group.name: [
            (separator or "").join(vocabulary.pair_name(pair)[0] for pair in cell if pair >= 0)
            for cell in labels[:, place].tolist()
        ]
        for place, group in enumerate(vocabulary.columns)
    }
    return columns | {
        "object": [vocabulary.objects[index] for index in vocabulary.objects_of(labels)]
    }
