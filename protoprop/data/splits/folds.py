"""Pair folds: further validations, on unseen pairs that are taken from the training images.

A run records only each trial's fold number, so what a number means must not change.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from protoprop.data.dataset import Dataset, Split
from protoprop.data.images.survey import short_hash
from protoprop.data.splits.leaks import group_key, photographs, ties

_PARTS = 5  # so many folds in a row hide each pair once, where it can be spared
_SLICE = 0.12  # of the images of the pairs that stay seen


@lru_cache(maxsize=8)
def pair_fold(dataset: Dataset, number: int) -> Dataset:
    """Its validation is some training pairs whole, and a slice of the others' images.

    Every attribute and object stays in training, and copies and groups stay on one side.
    """
    train, words = dataset.train, dataset.vocabulary
    hidden = np.isin(np.arange(len(words.seen)), _hidden_pairs(dataset, number))
    held = _held_out(train, _units(train, dataset.compares), hidden, number)
    return replace(
        dataset,
        vocabulary=replace(words, seen=words.seen & ~hidden),
        train=train.select("train", ~held & ~hidden[train.labels], words.seen & ~hidden),
        val=train.select("val", held, words.seen),
    )


def has_folds(dataset: Dataset) -> bool:
    """Whether training can spare a pair, and images of the others."""
    fold = pair_fold(dataset, 0)
    return len(set(fold.vocabulary.seen[fold.val.labels])) == 2


def without_validation(dataset: Dataset) -> Dataset:
    """Its validation images join those for training, and their pairs count as seen."""
    train, val, words = dataset.train, dataset.val, dataset.vocabulary
    groups = [group for s in (train, val) for group in s.groups or [""] * len(s)]
    labels = np.concatenate([train.labels, val.labels])
    seen = np.isin(np.arange(len(words.seen)), labels)
    both = Split("train", train.root, train.files + val.files, labels, seen, groups=tuple(groups))
    none = both.select("val", np.zeros(len(both), dtype=bool))
    return replace(dataset, vocabulary=replace(words, seen=seen), train=both, val=none)


def image_folds(dataset: Dataset, count: int) -> list[Dataset]:
    """Folds that hide no pair, and whose validations together are the training images."""
    train, parts = dataset.train, np.empty(len(dataset.train), dtype=np.int64)
    units = sorted(_units(train, dataset.compares), key=lambda unit: train.labels[unit[0]])
    for place, unit in enumerate(units):
        parts[unit] = place % count
    return [
        replace(dataset, train=train.select("train", ~held), val=train.select("val", held))
        for held in (parts == part for part in range(min(count, len(units))))
    ]


@lru_cache(maxsize=2)
def _units(split: Split, compares: bool) -> list[list[int]]:
    groups = list(map(group_key, split.groups))
    members = defaultdict(list)
    for row, tie in enumerate(ties(photographs([(split.root, split.files)], compares), groups)):
        members[tie].append(row)
    return list(members.values())


def _hidden_pairs(dataset: Dataset, number: int) -> list[int]:
    """Pairs are dealt to the parts by size, so that no fold gets all the large ones."""
    cycle, part = divmod(number, _PARTS)
    sizes = Counter(dataset.train.labels.tolist())
    ranked = sorted(sizes, key=lambda pair: (-sizes[pair], pair))
    turns = {
        pair: (place - part) % _PARTS
        for start in range(0, len(ranked), _PARTS)
        for place, pair in enumerate(
            sorted(ranked[start : start + _PARTS], key=lambda p: short_hash(cycle, p))
        )
    }
    # enumerate() tells the attribute 3 from the object 3.
    ends = {pair: list(enumerate(dataset.vocabulary.pairs[pair].tolist())) for pair in sizes}
    left = Counter(end for pair in sizes for end in ends[pair])
    hidden: list[int] = []
    for pair in sorted(sizes, key=lambda p: (turns[p], short_hash(number, p))):
        wanted = turns[pair] == 0 or len(hidden) < max(1, len(sizes) // _PARTS)
        if wanted and all(left[end] > 1 for end in ends[pair]):
            hidden.append(pair)
            left.subtract(ends[pair])
    return hidden


def _held_out(
    split: Split, units: list[list[int]], hidden: NDArray[np.bool_], number: int
) -> NDArray[np.bool_]:
    """Units that are mostly of hidden pairs go first, as training would waste those images."""
    labels, is_hidden = split.labels.tolist(), hidden.tolist()
    seen = [Counter(labels[row] for row in unit if not is_hidden[labels[row]]) for unit in units]
    left = Counter(label for label in labels if not is_hidden[label])
    room, held = _SLICE * left.total(), np.zeros(len(labels), dtype=bool)

    def turn(index: int) -> tuple[float, str]:
        return seen[index].total() / len(units[index]), short_hash(number, index)

    for index in sorted(range(len(units)), key=turn):
        pairs = seen[index]
        if not pairs or (room > 0 and all(left[pair] > n for pair, n in pairs.items())):
            held[units[index]] = True
            left.subtract(pairs)
            room -= pairs.total()
    return held
