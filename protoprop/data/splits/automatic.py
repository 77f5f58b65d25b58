"""The seeded compositional split, for data that brings none.

Randomness comes from hashes, so a split depends neither on the order of the rows nor on any
library's random generator. `fair.py` has the default method. Stored runs and models rest on the two
older ones, so keep those as they are: `stable` lets each pair's and each unit's own random draw
decide, and `balanced` meets every share exactly, so that one more row may move many.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

from protoprop.data.labels import SPLITS, LabelRow, Labels, pairs_in
from protoprop.data.splits.assignment import (
    UnseenPairs,
    assign_splits,
    assign_validation,
    describe_missing_kinds,
)
from protoprop.data.splits.fair import casefold_column_names, fair_split, max_hidden_image_share
from protoprop.data.splits.leaks import HOW_TO_RELAX_GROUPING
from protoprop.data.splits.unseen_pairs import (
    ConnectedCoverage,
    choose_unseen_by_column,
    count_tolerance,
    halve_pairs,
    share_per_column,
)
from protoprop.settings.data import DEFAULT_UNSEEN, DataConfig
from protoprop.support.errors import InputError
from protoprop.support.wording import counted, short_list

SHARED_PAIRS_WARNING = (
    "There are too few pairs or groups to give the test unseen pairs of its own, so it shares "
    "validation's. A search is tuned on those, so its test scores may be too optimistic."
)
# Validation takes this fraction of a given training set's pairs, and of each other pair's images.
_VAL_SHARE = 0.15


def split_labels(labels: Labels, config: DataConfig, duplicate_ids: Mapping[str, str]) -> Labels:
    """Choose unseen pairs, and assign every row to training, validation or the test.

    Args:
        labels: Data that has no split. It is not changed.
        config: Gives `unseen`, `unseen_pairs`, `split_seed` and `split_method`.
        duplicate_ids: For each file, an id that it shares with its duplicates.

    Returns:
        A copy with each row's `split` set, and with warnings where the request could not be met.
        Some rows may be left out, with `UNSEEN_PAIRS` as their split.

    Raises:
        InputError: The data cannot be divided so that each split has what it needs.
    """
    is_fair = config.split_method == "fair"
    rows = casefold_column_names(labels.rows) if is_fair else labels.rows
    share = config.unseen or DEFAULT_UNSEEN
    # With very few pairs or groups, only a fallback gives each split what it needs.
    methods = [config.split_method] if is_fair else [config.split_method, "balanced"]
    for unseen_pairs, method in dict.fromkeys(product((config.unseen_pairs, "same"), methods)):
        attempt = replace(config, unseen_pairs=unseen_pairs, split_method=method)
        if is_fair:
            assigned, share, problem = fair_split(rows, attempt, duplicate_ids)
        else:
            assigned = _split_by_older_method(rows, share, attempt, duplicate_ids)
            problems = describe_missing_kinds(assigned, ("val", "test"))
            problem = problems[0] if problems else ""
        if not problem:
            break
    if problem:
        raise _cannot_split_error(labels.name, problem)
    # The original rows still have their columns' names as the user spelt them.
    new_rows = [
        row._replace(split=assigned_row.split)
        for row, assigned_row in zip(labels.rows, assigned, strict=True)
    ]
    labels = replace(labels, rows=new_rows)
    return replace(labels, warnings=[*labels.warnings, *_split_warnings(labels, share, config)])


def _split_by_older_method(
    rows: Sequence[LabelRow], share: float, config: DataConfig, duplicate_ids: Mapping[str, str]
) -> list[LabelRow]:
    """Return the rows with the splits that the method `stable` or `balanced` gives them."""
    seed = config.split_seed
    stable = config.split_method == "stable"
    exclusive = config.unseen_pairs == "different"
    unseen = UnseenPairs()
    for pairs in choose_unseen_by_column([row.pairs for row in rows], share, seed, stable=stable):
        is_alone_in_one_of_several_columns = len(pairs) == 1 and len(pairs[0]) > 2
        if not exclusive or is_alone_in_one_of_several_columns:
            unseen.add(pairs, pairs)
        elif stable:
            unseen.add(*halve_pairs(pairs, seed))
        else:
            unseen.add(pairs[::2], pairs[1::2])
    return assign_splits(
        rows, unseen, duplicate_ids, seed=seed, method=config.split_method, exclusive=exclusive
    )


def _split_warnings(labels: Labels, share: float, config: DataConfig) -> Iterator[str]:
    """Yield, for each attribute column, how the split differs from what was asked for."""
    if share != (config.unseen or DEFAULT_UNSEEN):
        yield (
            f"About {share:.0%} of the pairs are unseen, not {DEFAULT_UNSEEN:.0%}: the groups span "
            "several pairs, so more would leave many rows unused. data.unseen sets the share."
        )
    seen, val, test = (pairs_in(labels.rows, split) for split in SPLITS)
    column_share = share_per_column(share, len(labels.attribute_columns))
    for index, column in enumerate(labels.attribute_columns):
        pairs = {pair for pair in pairs_in(labels.rows) if labels.column_of(pair) == index}
        unseen = pairs - seen
        prefix = f"In {column}: " if len(labels.attribute_columns) > 1 else ""
        if config.unseen_pairs == "different" and unseen & val & test:
            yield prefix + SHARED_PAIRS_WARNING
        wanted = round(column_share * len(pairs))
        tolerance = 0 if config.split_method == "balanced" else count_tolerance(wanted, len(pairs))
        if 0 < len(unseen) < wanted - tolerance:
            yield (
                f"{prefix}Only {len(unseen)} of {len(pairs)} pairs are unseen, not "
                f"{column_share:.0%}, so that every attribute and object can still be learned."
            )


def lacks_validation(labels: Labels) -> bool:
    """Return whether the data has training and test rows, but none for validation.

    Args:
        labels: The data.

    Returns:
        True if it needs `take_validation`, and False if it has no split or all three.
    """
    return {row.split for row in labels.rows} & set(SPLITS) == {"train", "test"}


def take_validation(labels: Labels, config: DataConfig, duplicate_ids: Mapping[str, str]) -> Labels:
    """Make a validation split from the training rows. The test rows stay as they are.

    Validation gets about 15% of the training pairs whole, which thereby become unseen, and 15% of
    the other pairs' images.

    Args:
        labels: Data with training and test rows only. It is not changed.
        config: Gives `split_seed` and `split_method`.
        duplicate_ids: For each file, an id that it shares with its duplicates.

    Returns:
        A copy with the new splits, and with a warning that names the pairs that became unseen.

    Raises:
        InputError: Validation would have no images of seen pairs, or none of unseen pairs.
    """
    train_indices = [index for index, row in enumerate(labels.rows) if row.split == "train"]
    rows = [labels.rows[index] for index in train_indices]
    seed, method = config.split_seed, config.split_method
    coverage = None
    if method == "fair":
        rows = casefold_column_names(rows)
        max_hidden = max_hidden_image_share(_VAL_SHARE)
        coverage = ConnectedCoverage([row.pairs for row in rows], max_hidden)
    unseen_by_column = choose_unseen_by_column(
        [row.pairs for row in rows], _VAL_SHARE, seed, coverage=coverage
    )
    unseen = set().union(*unseen_by_column)
    splits = assign_validation(rows, unseen, _VAL_SHARE, duplicate_ids, seed=seed, method=method)
    assigned = list(labels.rows)
    for index, split in zip(train_indices, splits, strict=True):
        assigned[index] = assigned[index]._replace(split=split)
    problems = describe_missing_kinds(assigned, ("val",))
    if problems:
        raise _cannot_split_error(labels.name, problems[0])
    unseen_names = short_list(" ".join(pair[:2]) for pair in sorted(unseen))
    warning = (
        f"There is no validation split, so {counted(splits.count('val'), 'training image')} became "
        "one. The test images are as given. Validation needs unseen pairs, so these are not "
        f"trained on, and count as unseen in the test too: {unseen_names}."
    )
    return replace(labels, rows=assigned, warnings=[*labels.warnings, warning])


def _cannot_split_error(name: str, problem: str) -> InputError:
    return InputError(
        f"{name}: cannot be split: {problem}. "
        "A split needs attributes and objects that occur in several pairs, and "
        "3 or more distinct images or groups a pair. Add images, try another seed, or "
        f"give a split column. {HOW_TO_RELAX_GROUPING}"
    )
