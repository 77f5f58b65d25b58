"""Cross-validation folds and subsamples of a data set.

A pair fold is a further validation split, whose unseen pairs are taken from the training images. A
run records only each trial's fold number, so what a number means must not change.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from protoprop.data.dataset import Dataset, Split
from protoprop.data.splits.leaks import (
    duplicate_ids_in_splits,
    group_ids_of,
    group_key,
    linked_components,
)
from protoprop.data.splits.unseen_pairs import MIN_KEPT, MIN_KEPT_AS_LAST_RESORT, TrainingCoverage
from protoprop.data.vocabulary import Vocabulary
from protoprop.settings.data import DuplicateRule
from protoprop.support.hashing import short_hash

# This many consecutive folds hide each pair once, if training can spare it.
_FOLDS_PER_CYCLE = 5
# With several attribute columns, the hidden pairs may take this fraction of the images.
_MAX_HIDDEN_SHARE = 0.4
# A fold validates on this fraction of the images of the pairs that stay seen.
_SEEN_VALIDATION_SHARE = 0.12


@lru_cache(maxsize=8)
def pair_fold(dataset: Dataset, number: int) -> Dataset:
    """Return one fold for cross-validation on pairs, made from the training images alone.

    The fold's validation split has about a fifth of the training pairs whole, as its unseen pairs,
    and 12% of the other pairs' images. Every attribute and object stays in training, and duplicates
    and groups stay in one split.

    Args:
        dataset: The data set.
        number: Which fold to make, from 0 and with no upper limit. A number always gives the same
            fold of the same data.

    Returns:
        The data set with the fold's training and validation splits, and with the hidden pairs
        marked as unseen in its vocabulary. Its test split is unchanged.
    """
    train, vocabulary = dataset.train, dataset.vocabulary
    images = train.pair_sets()
    hidden = set(_hidden_pairs(dataset, number))
    has_hidden_pair = np.array([not hidden.isdisjoint(pairs) for pairs in images])
    units = _units(train, vocabulary, dataset.copies)
    in_val = _validation_mask(images, units, has_hidden_pair, number)
    in_train = ~in_val & ~has_hidden_pair
    # A pair is unseen too if all its images have a hidden one.
    untrained = np.setdiff1d(train.labels, train.labels[in_train])
    seen = vocabulary.seen & ~np.isin(np.arange(len(vocabulary.seen)), untrained)
    return replace(
        dataset,
        vocabulary=replace(vocabulary, seen=seen),
        train=train.select("train", in_train, candidate=seen),
        val=train.select("val", in_val, candidate=vocabulary.seen),
    )


def supports_pair_folds(dataset: Dataset) -> bool:
    """Return whether the data set is large enough for cross-validation on pair folds.

    Args:
        dataset: The data set.

    Returns:
        Whether fold 0 validates on both seen and unseen images, in at least one attribute column.
    """
    fold = pair_fold(dataset, 0)
    return any(
        labels.has_seen_and_unseen for labels in fold.vocabulary.labels_by_column(fold.val.labels)
    )


def merge_validation_into_training(dataset: Dataset) -> Dataset:
    """Move a data set's validation images into its training split.

    Args:
        dataset: The data set.

    Returns:
        A copy with an empty validation split, in which exactly the pairs with a training or
        validation image are seen. Its training split has no `extras`.
    """
    train, val, vocabulary = dataset.train, dataset.val, dataset.vocabulary
    labels = np.concatenate([train.labels, val.labels])
    seen = np.isin(np.arange(len(vocabulary.seen)), labels)
    merged = Split(
        name="train",
        root=train.root,
        files=train.files + val.files,
        labels=labels,
        candidate=seen,
        group_ids=(*group_ids_of(train), *group_ids_of(val)),
    )
    empty = merged.select("val", np.zeros(len(merged), dtype=bool))
    return replace(dataset, vocabulary=replace(vocabulary, seen=seen), train=merged, val=empty)


def image_folds(dataset: Dataset, count: int) -> list[Dataset]:
    """Return the folds of a stratified k-fold cross-validation on the training images.

    No pair is hidden on purpose, and duplicates and groups stay together.

    Args:
        dataset: The data set.
        count: The number of folds. There are fewer if it has fewer independent images or groups.

    Returns:
        A data set for each fold. Each training image is in the validation split of exactly one.
    """
    train = dataset.train
    units = _units(train, dataset.vocabulary, dataset.copies)
    units_by_label = sorted(units, key=lambda unit: train.labels[unit[0]].tolist())
    fold_of_row = np.empty(len(train), dtype=np.int64)
    for position, unit in enumerate(units_by_label):
        fold_of_row[unit] = position % count
    folds = []
    for number in range(min(count, len(units))):
        in_val = fold_of_row == number
        folds.append(
            replace(dataset, train=train.select("train", ~in_val), val=train.select("val", in_val))
        )
    return folds


@lru_cache(maxsize=2)
def _units(split: Split, vocabulary: Vocabulary, rule: DuplicateRule) -> list[list[int]]:
    """Return the sets of rows that must stay together, as they share a group or are duplicates."""
    groups = list(map(group_key, split.group_ids))
    images = duplicate_ids_in_splits([split], vocabulary, rule)
    rows_by_component = defaultdict(list)
    for row, component in enumerate(linked_components(images, groups)):
        rows_by_component[component].append(row)
    return list(rows_by_component.values())


def _hidden_pairs(dataset: Dataset, number: int) -> list[int]:
    """Return the indices of the training pairs that a fold hides, in all attribute columns."""
    vocabulary = dataset.vocabulary
    images = dataset.train.pair_sets()
    # enumerate() tells the attribute 3 from the object 3.
    primitives = [list(enumerate(pair)) for pair in vocabulary.pairs.tolist()]
    coverage = TrainingCoverage(images, primitives.__getitem__)
    image_counts = Counter(pair for pairs in images for pair in pairs)
    smallest_first = sorted(vocabulary.columns, key=lambda column: len(column.vocabulary.pairs))
    hidden: list[int] = []
    for columns_done, column in enumerate(smallest_first, start=1):
        column_counts = {
            pair: count
            for pair, count in image_counts.items()
            if column.pairs.start <= pair < column.pairs.stop
        }
        seen_pairs_with = Counter(
            primitive for pair in column_counts for primitive in primitives[pair]
        )
        hidden_before = len(hidden)
        queue = _hiding_queue(column_counts, number)
        usual_pass = (
            MIN_KEPT,
            _MAX_HIDDEN_SHARE * columns_done / len(vocabulary.columns),
            max(1, len(column_counts) // _FOLDS_PER_CYCLE),
        )
        # If the usual limits let the column hide nothing, looser ones let it hide one pair.
        last_resort_pass = (MIN_KEPT_AS_LAST_RESORT, 1, 1)
        for min_kept, max_hidden, target_count in (usual_pass, last_resort_pass):
            for pair, folds_to_wait in queue:
                is_due = folds_to_wait == 0 and min_kept == MIN_KEPT
                is_needed = len(hidden) - hidden_before < target_count
                if (
                    (is_due or is_needed)
                    and all(seen_pairs_with[primitive] > 1 for primitive in primitives[pair])
                    and coverage.try_hide(pair, min_kept, max_hidden)
                ):
                    hidden.append(pair)
                    seen_pairs_with.subtract(primitives[pair])
    return hidden


def _hiding_queue(image_counts: dict[int, int], number: int) -> list[tuple[int, int]]:
    """Return each pair with the number of folds until its turn to be hidden, the soonest first.

    Pairs are dealt to a cycle's folds by size, so that no fold gets all the large ones.
    """
    cycle, fold_in_cycle = divmod(number, _FOLDS_PER_CYCLE)
    largest_first = sorted(image_counts, key=lambda pair: (-image_counts[pair], pair))
    folds_to_wait = {}
    for start in range(0, len(largest_first), _FOLDS_PER_CYCLE):
        similar_in_size = largest_first[start : start + _FOLDS_PER_CYCLE]
        shuffled = sorted(similar_in_size, key=lambda pair: short_hash(cycle, pair))
        for position, pair in enumerate(shuffled):
            folds_to_wait[pair] = (position - fold_in_cycle) % _FOLDS_PER_CYCLE
    return sorted(folds_to_wait.items(), key=lambda item: (item[1], short_hash(number, item[0])))


def _validation_mask(
    images: list[tuple[int, ...]],
    units: list[list[int]],
    has_hidden_pair: NDArray[np.bool_],
    number: int,
) -> NDArray[np.bool_]:
    """Return which of the training images a fold validates on.

    Units that are mostly of hidden pairs go first, as training would waste those images.
    """
    trainable = [[row for row in unit if not has_hidden_pair[row]] for unit in units]
    unit_pairs = [Counter(pair for row in rows for pair in images[row]) for rows in trainable]
    in_training = Counter(pair for counts in unit_pairs for pair in counts.elements())
    still_wanted = _SEEN_VALIDATION_SHARE * sum(map(len, trainable))
    in_val = np.zeros(len(images), dtype=bool)

    def priority(index: int) -> tuple[float, str]:
        return len(trainable[index]) / len(units[index]), short_hash(number, index)

    for index in sorted(range(len(units)), key=priority):
        pairs = unit_pairs[index]
        can_be_spared = all(in_training[pair] > count for pair, count in pairs.items())
        if not trainable[index] or (still_wanted > 0 and can_be_spared):
            in_val[units[index]] = True
            in_training.subtract(pairs)
            still_wanted -= len(trainable[index])
    return in_val


@lru_cache(maxsize=4)
def subsample_images(dataset: Dataset, size: int) -> Dataset:
    """Return the data set with a fixed sample of its training and validation images.

    The sample is spread evenly over the pairs. Every pair keeps an image, and a larger sample
    contains a smaller one. A sample has caches of its own, so it costs nothing for the images that
    it leaves out.

    Args:
        dataset: The data set.
        size: About how many training images to keep. Validation keeps half as many.

    Returns:
        A copy with smaller training and validation splits, and the same test split.
    """
    train = _sample_evenly(dataset.train, size)
    val = _sample_evenly(dataset.val, size // 2)
    return replace(dataset, train=train, val=val)


def _sample_evenly(split: Split, size: int) -> Split:
    """Select one image of each pair, then a second of each and so on, in a fixed random order."""
    pairs = split.pair_sets()
    image_counts: Counter[tuple[int, ...]] = Counter()
    rank_in_pair = np.empty(len(split))
    for row in np.random.default_rng(0).permutation(len(split)):
        rank_in_pair[row] = image_counts[pairs[row]]
        image_counts[pairs[row]] += 1
    keep = np.zeros(len(split), dtype=bool)
    keep[np.argsort(rank_in_pair, kind="stable")[: max(size, len(image_counts))]] = True
    return replace(split.select(split.name, keep), selected_from=None)
