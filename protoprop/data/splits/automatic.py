"""The seeded compositional split, for data that brings none.

Chance comes from hashes, so a split depends neither on the order of the rows nor on any library's
random generator. `fair.py` has the default method. Stored runs and models rest on the two older
ones, so keep those as they are: `stable` lets each pair's and each unit's own draw decide, and
`balanced` meets every share exactly, so that one more row may move many.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

from protoprop.data.labels import SPLITS, LabelRow, Labels, pairs_in
from protoprop.data.splits.assignment import (
    UnseenPairs,
    assign_splits,
    assign_validation,
    missing_kinds,
)
from protoprop.data.splits.fair import canonical, fair_split, most_hidden
from protoprop.data.splits.leaks import HOW_TO_LOOSEN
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

SHARED_PAIRS = (
    "There are too few pairs or groups to give the test unseen pairs of its own, so it shares "
    "validation's. A search is tuned on those, which may flatter its test."
)
_VAL_SHARE = 0.15  # of a given training set's pairs, and of each remaining pair's images


def split_labels(labels: Labels, config: DataConfig, copies: Mapping[str, str]) -> Labels:
    """Give every row a side.

    Args:
        labels: The data, with no split.
        config: The split's keys.
        copies: By file, a name that its copies share.

    Returns:
        The labels with their sides, and with warnings of any share that could not be met.

    Raises:
        InputError: The data cannot be split so that each side has what it needs.
    """
    fair = config.split_method == "fair"
    rows, share = canonical(labels.rows) if fair else labels.rows, config.unseen or DEFAULT_UNSEEN
    # With very few pairs or groups, only a later one of these gives each side what it needs.
    methods = [config.split_method] if fair else [config.split_method, "balanced"]
    for unseen_pairs, method in dict.fromkeys(product((config.unseen_pairs, "same"), methods)):
        way = replace(config, unseen_pairs=unseen_pairs, split_method=method)
        if fair:
            placed, share, flaw = fair_split(rows, way, copies)
        else:
            placed = _older_sides(rows, share, way, copies)
            flaw = next(iter(missing_kinds(placed, SPLITS[1:])), "")
        if not flaw:
            break
    if flaw:
        raise _refusal(labels.name, flaw)
    sides = zip(labels.rows, placed, strict=True)
    split = replace(labels, rows=[row._replace(split=dealt.split) for row, dealt in sides])
    return replace(split, warnings=[*labels.warnings, *_notes(split, share, config)])


def _older_sides(
    rows: Sequence[LabelRow], share: float, config: DataConfig, copies: Mapping[str, str]
) -> list[LabelRow]:
    seed, stable = config.split_seed, config.split_method == "stable"
    exclusive, hidden = config.unseen_pairs == "different", UnseenPairs()
    for unseen in choose_unseen_by_column([row.pairs for row in rows], share, seed, stable=stable):
        lone_in_its_column = len(unseen) == 1 and len(unseen[0]) > 2
        if not exclusive or lone_in_its_column:
            hidden.add(unseen, unseen)
        else:
            hidden.add(*(halve_pairs(unseen, seed) if stable else (unseen[::2], unseen[1::2])))
    return assign_splits(rows, hidden, copies, seed, config.split_method, exclusive)


def _notes(split: Labels, share: float, config: DataConfig) -> Iterator[str]:
    """Yield, for each attribute column, how the split differs from what was asked for."""
    if share != (config.unseen or DEFAULT_UNSEEN):
        yield (
            f"About {share:.0%} of the pairs are unseen, not {DEFAULT_UNSEEN:.0%}: the groups span "
            "several pairs, so more would leave many rows unused. data.unseen sets the share."
        )
    seen, val, test = (pairs_in(split.rows, side) for side in SPLITS)
    each = share_per_column(share, len(split.attribute_columns))
    for number, column in enumerate(split.attribute_columns):
        pairs = {pair for pair in pairs_in(split.rows) if split.column_of(pair) == number}
        unseen, where = pairs - seen, f"In {column}: " if split.attribute_columns[1:] else ""
        if config.unseen_pairs == "different" and unseen & val & test:
            yield where + SHARED_PAIRS
        wanted = round(each * len(pairs))
        allowance = 0 if config.split_method == "balanced" else count_tolerance(wanted, len(pairs))
        if 0 < len(unseen) < wanted - allowance:
            yield (
                f"{where}Only {len(unseen)} of {len(pairs)} pairs are unseen, not {each:.0%}, "
                "so that every attribute and object can still be learned."
            )


def lacks_validation(labels: Labels) -> bool:
    """Return whether the data has training and test rows, and none for validation."""
    return {row.split for row in labels.rows} & set(SPLITS) == {"train", "test"}


def take_validation(labels: Labels, config: DataConfig, copies: Mapping[str, str]) -> Labels:
    """Divide the training rows between training and validation. The test rows stay as they are."""
    indices = [index for index, row in enumerate(labels.rows) if row.split == "train"]
    rows, placed = [labels.rows[index] for index in indices], list(labels.rows)
    seed, method, guard = config.split_seed, config.split_method, None
    if method == "fair":
        rows = canonical(rows)
        guard = ConnectedCoverage([row.pairs for row in rows], most_hidden(_VAL_SHARE))
    hidden = choose_unseen_by_column([row.pairs for row in rows], _VAL_SHARE, seed, stock=guard)
    unseen = set().union(*hidden)
    sides = assign_validation(rows, unseen, _VAL_SHARE, copies, seed, method)
    for index, side in zip(indices, sides, strict=True):
        placed[index] = placed[index]._replace(split=side)
    if missing := missing_kinds(placed, ("val",)):
        raise _refusal(labels.name, missing[0])
    named = short_list(" ".join(pair[:2]) for pair in sorted(unseen))
    note = (
        f"There is no validation split, so {counted(sides.count('val'), 'training image')} became "
        "one. The test images are as given. Validation needs unseen pairs, so these are not "
        f"trained on, and count as unseen in the test too: {named}."
    )
    return replace(labels, rows=placed, warnings=[*labels.warnings, note])


def _refusal(name: str, flaw: str) -> InputError:
    return InputError(
        f"{name}: cannot be split: {flaw}. "
        "A split needs attributes and objects that occur in several pairs, and "
        "3 or more distinct images or groups a pair. Add images, try another seed, or "
        f"give a split column. {HOW_TO_LOOSEN}"
    )
