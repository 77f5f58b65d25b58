"""What every reader returns, and how that becomes a `Dataset`."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from protoprop.data.dataset import Dataset, Split, SplitName, Vocabulary
from protoprop.support.files import encodable

Pair = tuple[str, str]
SPLITS: tuple[SplitName, ...] = ("train", "val", "test")
UNUSED = "unused"
LEFT_OUT = COPIES, GROUPS, UNSEEN_PAIRS, MISSING = "copies", "groups", "unseen_pairs", "missing"
PLACES = (*SPLITS, UNUSED, *LEFT_OUT)  # Stored runs hold indices into this, so only append.


class Row(NamedTuple):
    """One image. `split` is one of PLACES, or empty where none is given yet."""

    file: str
    pair: Pair
    split: str = ""
    group: str = ""
    extras: tuple[str, ...] = ()


@dataclass
class Labels:
    """A data set by names. `listed` holds the pairs that a split declares, with images or not.

    options: the keys of `DataConfig` that chose these rows and their split.
    benchmark, compares: as in `Dataset`. A benchmark's split should stay as it is published.
    doubt: why no new split may be made, if the data seems to state one that cannot be read.
    slips: errors for labels that a typing mistake seems to have made.
    tables: those that the rows were read from.
    """

    name: str
    root: Path
    rows: list[Row]
    extra_names: tuple[str, ...] = ()
    listed: dict[SplitName, set[Pair]] = field(default_factory=dict)
    native_size: int | None = None
    warnings: list[str] = field(default_factory=list)
    options: tuple[str, ...] = ()
    benchmark: bool = False
    compares: bool = True
    doubt: str = ""
    slips: list[str] = field(default_factory=list)
    tables: tuple[Path, ...] = ()

    @property
    def has_split(self) -> bool:
        return any(row.split for row in self.rows)

    def to_dataset(self) -> Dataset:
        rows = {name: [row for row in self.rows if row.split == name] for name in SPLITS}
        own = {
            name: {row.pair for row in rows[name]} | self.listed.get(name, set()) for name in SPLITS
        }
        pairs = sorted(set().union(*own.values()))
        attributes, objects = (tuple(sorted({pair[end] for pair in pairs})) for end in (0, 1))
        numbers = np.array([(attributes.index(a), objects.index(o)) for a, o in pairs], np.int64)
        train, val, test = (
            self._split(name, rows[name], pairs, own["train"] | own[name]) for name in SPLITS
        )
        return Dataset(
            encodable(self.name),
            Vocabulary(attributes, objects, numbers.reshape(-1, 2), train.candidate),
            train,
            val,
            test,
            self.native_size,
            tuple(map(encodable, self.warnings)),
            tuple(row.file for row in self.rows if row.split not in SPLITS),
            dict(Counter(row.split for row in self.rows if row.split in LEFT_OUT)),
            bytes(PLACES.index(row.split) for row in self.rows),
            self.compares,
            benchmark=self.benchmark,
        )

    def _split(
        self, name: SplitName, rows: list[Row], pairs: list[Pair], candidates: set[Pair]
    ) -> Split:
        index = {pair: position for position, pair in enumerate(pairs)}
        return Split(
            name,
            self.root,
            tuple(row.file for row in rows),
            np.array([index[row.pair] for row in rows], dtype=np.int64),
            np.array([pair in candidates for pair in pairs], dtype=bool),
            {
                extra: tuple(row.extras[column] for row in rows)
                for column, extra in enumerate(self.extra_names)
            },
            tuple(row.group for row in rows) if any(row.group for row in rows) else (),
        )
