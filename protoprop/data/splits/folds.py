"""Pair folds: further validations, on unseen pairs that are taken from the training images.

A run records only each trial's fold number, so what a number means must not change.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from protoprop.data.dataset import Dataset, Split
from protoprop.data.splits.leaks import duplicate_ids_in_splits, group_key, linked_components
from protoprop.data.splits.unseen_pairs import KEPT, KEPT_IN_NEED, TrainingCoverage
from protoprop.data.vocabulary import Vocabulary
from protoprop.settings.data import CopyRule
from protoprop.support.hashing import short_hash

_PARTS = 5  # so many folds in a row hide each pair once, where it can be spared
_MOST_COST = 0.4  # with several groups, the share of the images that their hidden pairs may take
_SLICE = 0.12  # of the images of the pairs that stay seen


@lru_cache(maxsize=8)
def pair_fold(dataset: Dataset, number: int) -> Dataset:
    """Its validation is some training pairs whole, and a slice of the others' images.

    Every attribute and object stays in training, and copies and groups stay on one side.
    """
    train, words = dataset.train, dataset.vocabulary
    images, hidden = train.pair_sets(), set(_hidden_pairs(dataset, number))
    barred = np.array([not hidden.isdisjoint(pairs) for pairs in images])
    held = _held_out(images, _units(train, dataset.vocabulary, dataset.copies), barred, number)
    kept = ~held & ~barred
    # A pair is unseen too if all its images have a hidden one.
    lost = np.setdiff1d(train.labels, train.labels[kept])
    seen = words.seen & ~np.isin(np.arange(len(words.seen)), lost)
    return replace(
        dataset,
        vocabulary=replace(words, seen=seen),
        train=train.select("train", kept, seen),
        val=train.select("val", held, words.seen),
    )


def has_folds(dataset: Dataset) -> bool:
    """Whether training can spare a pair, and images of the others."""
    fold = pair_fold(dataset, 0)
    return any(cells.has_seen_and_unseen for cells in fold.vocabulary.cells(fold.val.labels))


def without_validation(dataset: Dataset) -> Dataset:
    """Its validation images join those for training, and their pairs count as seen."""
    train, val, words = dataset.train, dataset.val, dataset.vocabulary
    groups = [group for s in (train, val) for group in s.group_ids or [""] * len(s)]
    labels = np.concatenate([train.labels, val.labels])
    seen = np.isin(np.arange(len(words.seen)), labels)
    both = Split(
        "train", train.root, train.files + val.files, labels, seen, group_ids=tuple(groups)
    )
    none = both.select("val", np.zeros(len(both), dtype=bool))
    return replace(dataset, vocabulary=replace(words, seen=seen), train=both, val=none)


def image_folds(dataset: Dataset, count: int) -> list[Dataset]:
    """Folds that hide no pair, and whose validations together are the training images."""
    train, parts = dataset.train, np.empty(len(dataset.train), dtype=np.int64)
    units = sorted(
        _units(train, dataset.vocabulary, dataset.copies), key=lambda u: train.labels[u[0]].tolist()
    )
    for place, unit in enumerate(units):
        parts[unit] = place % count
    return [
        replace(dataset, train=train.select("train", ~held), val=train.select("val", held))
        for held in (parts == part for part in range(min(count, len(units))))
    ]


@lru_cache(maxsize=2)
def _units(split: Split, vocabulary: Vocabulary, rule: CopyRule) -> list[list[int]]:
    groups = list(map(group_key, split.group_ids))
    members = defaultdict(list)
    for row, tie in enumerate(
        linked_components(duplicate_ids_in_splits([split], vocabulary, rule), groups)
    ):
        members[tie].append(row)
    return list(members.values())


def _hidden_pairs(dataset: Dataset, number: int) -> list[int]:
    words, images = dataset.vocabulary, dataset.train.pair_sets()
    # enumerate() tells the attribute 3 from the object 3.
    ends = [list(enumerate(pair)) for pair in words.pairs.tolist()]
    stock, sizes = (
        TrainingCoverage(images, ends.__getitem__),
        Counter(p for own in images for p in own),
    )
    hidden: list[int] = []
    for done, group in enumerate(sorted(words.columns, key=lambda g: len(g.vocabulary.pairs)), 1):
        own = {p: n for p, n in sizes.items() if group.pairs.start <= p < group.pairs.stop}
        left = Counter(end for p in own for end in ends[p])
        before, turns = len(hidden), _turns(own, number)
        usual = KEPT, _MOST_COST * done / len(words.columns), max(1, len(own) // _PARTS)
        for kept, most, enough in usual, (KEPT_IN_NEED, 1, 1):
            for pair, turn in turns:
                wanted = (turn == 0 and kept == KEPT) or len(hidden) - before < enough
                spare = wanted and all(left[end] > 1 for end in ends[pair])
                if spare and stock.spares(pair, kept, most):
                    hidden.append(pair)
                    left.subtract(ends[pair])
    return hidden


def _turns(sizes: dict[int, int], number: int) -> list[tuple[int, int]]:
    """Each pair with how many folds it has to wait, the soonest first.

    Pairs are dealt to the parts by size, so that no fold gets all the large ones.
    """
    cycle, part = divmod(number, _PARTS)
    ranked = sorted(sizes, key=lambda pair: (-sizes[pair], pair))
    turns = {
        pair: (place - part) % _PARTS
        for start in range(0, len(ranked), _PARTS)
        for place, pair in enumerate(
            sorted(ranked[start : start + _PARTS], key=lambda p: short_hash(cycle, p))
        )
    }
    return sorted(turns.items(), key=lambda item: (item[1], short_hash(number, item[0])))


def _held_out(
    images: list[tuple[int, ...]], units: list[list[int]], barred: NDArray[np.bool_], number: int
) -> NDArray[np.bool_]:
    """Units that are mostly of hidden pairs go first, as training would waste those images."""
    usable = [[row for row in unit if not barred[row]] for unit in units]
    seen = [Counter(pair for row in rows for pair in images[row]) for rows in usable]
    left = Counter(pair for rows in usable for row in rows for pair in images[row])
    room, held = _SLICE * sum(map(len, usable)), np.zeros(len(images), dtype=bool)

    def turn(index: int) -> tuple[float, str]:
        return len(usable[index]) / len(units[index]), short_hash(number, index)

    for index in sorted(range(len(units)), key=turn):
        pairs = seen[index]
        if not usable[index] or (room > 0 and all(left[pair] > n for pair, n in pairs.items())):
            held[units[index]] = True
            left.subtract(pairs)
            room -= len(usable[index])
    return held


@lru_cache(maxsize=4)
def image_sample(dataset: Dataset, size: int) -> Dataset:
    """Return the data with about `size` training images, and half as many for validation.

    Every pair keeps an image, and a larger sample holds a smaller one. A sample has caches of its
    own, so it costs nothing for the images that it leaves out.
    """
    train, val = _evenly(dataset.train, size), _evenly(dataset.val, size // 2)
    return replace(dataset, train=train, val=val)


def _evenly(split: Split, size: int) -> Split:
    """Return the first images of each pair in turn, in an order that looks random."""
    met: Counter[tuple[int, ...]] = Counter()
    pairs, turns = split.pair_sets(), np.empty(len(split))
    for row in np.random.default_rng(0).permutation(len(split)):
        turns[row] = met[pairs[row]]
        met[pairs[row]] += 1
    keep = np.zeros(len(split), dtype=bool)
    keep[np.argsort(turns, kind="stable")[: max(size, len(met))]] = True
    return replace(split.select(split.name, keep), within=None)
