"""Assigning a table's rows to training, validation and test, once the unseen pairs are chosen.

Rows that share a `group`, or whose images are duplicates, form one unit, and a unit goes to one
split. Each unit has a draw, which is a seeded random number from 0 to 1. Units with low draws go to
training and those with high draws to the test. So when a table grows, the units that change their
split tend to move to or from validation, and not between training and the test.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from protoprop.data.labels import SPLITS, UNSEEN_PAIRS, LabelRow, Pair, pairs_in
from protoprop.data.splits.leaks import group_key, linked_components
from protoprop.data.splits.unseen_pairs import about_half, hash_uniform
from protoprop.settings.data import SplitMethod

TRAIN_SHARE = 0.7
# Unless the method is `balanced`, the fraction of one pair's images in training is in this range.
_TRAIN_SHARE_RANGE = 0.6, 0.8

# This maps each split to the pairs that it may not hold.
_ForbiddenPairs = Mapping[str, set[Pair]]
# This stands for the pair of an image that has unseen pairs of both validation and the test.
_FORBIDDEN_EVERYWHERE: Pair = ()


class _Unit(NamedTuple):
    """Rows that must stay in one split.

    Args:
        members: The rows' indices.
        pairs: How many of the rows have each pair as their deciding one. See `_deciding_pairs`.
        draw: The unit's seeded random number, from 0 to 1.
    """

    members: list[int]
    pairs: Counter[Pair]
    draw: float


class UnseenPairs:
    """The pairs that are hidden from training, and whether each is for validation or the test.

    Attributes:
        forbidden: For each split, the pairs that it may not hold.
    """

    def __init__(self) -> None:
        self.forbidden: dict[str, set[Pair]] = {split: {_FORBIDDEN_EVERYWHERE} for split in SPLITS}

    def add(self, for_validation: Iterable[Pair], for_test: Iterable[Pair]) -> None:
        """Hide pairs from training. A pair that is in both arguments is shared by both splits.

        Args:
            for_validation: The pairs that are reserved for validation.
            for_test: The pairs that are reserved for the test.
        """
        val, test = set(for_validation), set(for_test)
        self.forbidden["train"] |= val | test
        self.forbidden["val"] |= test - val
        self.forbidden["test"] |= val - test


def assign_splits(
    rows: Sequence[LabelRow],
    unseen: UnseenPairs,
    duplicate_ids: Mapping[str, str],
    seed: int,
    method: SplitMethod,
    exclusive: bool = True,
) -> list[LabelRow]:
    """Assign each row to training, validation or the test, keeping groups and duplicates together.

    Args:
        rows: A table's rows.
        unseen: The pairs to hide from training.
        duplicate_ids: For each file, an id that it shares with its duplicates.
        seed: The split's seed.
        method: The value of `data.split_method`.
        exclusive: Whether the test's unseen pairs must be absent from validation.

    Returns:
        The rows in the same order, with their `split` set. If a row's unit went to a split that may
        not hold the row's pair, the row is left out, with `UNSEEN_PAIRS` as its split.
    """
    forbidden = unseen.forbidden
    stable = method != "balanced"
    deciding_pairs = _deciding_pairs(rows, forbidden, duplicate_ids)
    units = _build_units(rows, deciding_pairs, duplicate_ids, seed, method)
    train, held_out = _hold_out(
        units, forbidden["train"], train_share=TRAIN_SHARE, held_out_splits=2, stable=stable
    )
    if method == "fair":
        _hold_out_two_units_per_pair(train, held_out, forbidden["train"])
    if stable:
        halves = _halve_by_draw(held_out, forbidden, method)
    else:
        halves = _halve_evenly(held_out, forbidden)
    assigned = list(rows)
    for split, split_units in {"train": train, **halves}.items():
        for unit in split_units:
            for index in unit.members:
                is_allowed = deciding_pairs[index] not in forbidden[split]
                assigned[index] = rows[index]._replace(split=split if is_allowed else UNSEEN_PAIRS)
    if exclusive and any(len(row.pairs) > 1 for row in rows):
        # A pair is unseen too if all its images have a hidden one. Then it is the test's alone.
        test_only = pairs_in(assigned, "test") - pairs_in(assigned, "train") - forbidden["train"]
        for index, row in enumerate(assigned):
            if row.split == "val" and not test_only.isdisjoint(row.pairs):
                assigned[index] = row._replace(split=UNSEEN_PAIRS)
    return assigned


def assign_validation(
    rows: Sequence[LabelRow],
    unseen: set[Pair],
    share: float,
    duplicate_ids: Mapping[str, str],
    seed: int,
    method: SplitMethod,
) -> list[str]:
    """Divide training rows between training and validation, keeping groups and duplicates together.

    Args:
        rows: The training rows of a data set that has no validation split.
        unseen: The pairs to hide from training, whose rows go to validation.
        share: The fraction of each other pair's rows that goes to validation.
        duplicate_ids: For each file, an id that it shares with its duplicates.
        seed: The split's seed.
        method: The value of `data.split_method`.

    Returns:
        For each row, "train" or "val", or `UNSEEN_PAIRS` if it has an unseen pair but its unit
        stays in training.
    """
    forbidden = {"train": unseen, "val": set(), "test": set()}
    deciding_pairs = _deciding_pairs(rows, forbidden, duplicate_ids)
    unit_method: SplitMethod = "fair" if method == "fair" else "balanced"
    units = _build_units(rows, deciding_pairs, duplicate_ids, seed, unit_method)
    _, held_out = _hold_out(units, unseen, train_share=1 - share, held_out_splits=1)
    val_rows = {member for unit in held_out for member in unit.members}
    splits = []
    for index, pair in enumerate(deciding_pairs):
        if index in val_rows:
            splits.append("val")
        elif pair in unseen:
            splits.append(UNSEEN_PAIRS)
        else:
            splits.append("train")
    return splits


def _deciding_pairs(
    rows: Sequence[LabelRow], forbidden: _ForbiddenPairs, duplicate_ids: Mapping[str, str]
) -> list[Pair]:
    """Return for each row the one pair by which it is assigned to a split.

    Of a row's pairs, that is the one that most splits forbid, and among those the rarest. If any
    row gives an image an unseen pair, every row of that image or its duplicates gets an unseen one.
    """
    image_counts = Counter(pair for row in rows for pair in row.pairs)

    def priority(pair: Pair) -> tuple[int, int, Pair]:
        times_forbidden = sum(pair in pairs for pairs in forbidden.values())
        return -times_forbidden, image_counts[pair], pair

    def deciding_pair(row: LabelRow) -> Pair:
        if len(row.pairs) == 1:
            return row.pairs[0]
        if all(forbidden[split].intersection(row.pairs) for split in ("val", "test")):
            return _FORBIDDEN_EVERYWHERE
        return min(row.pairs, key=priority) if row.pairs else row.pair

    unseen = forbidden["train"]
    labelled_images = [(duplicate_ids.get(row.file, row.file), deciding_pair(row)) for row in rows]
    unseen_pair_of = {image: pair for image, pair in labelled_images if pair in unseen}
    return [
        pair if pair in unseen else unseen_pair_of.get(image, pair)
        for image, pair in labelled_images
    ]


def _build_units(
    rows: Sequence[LabelRow],
    deciding_pairs: Sequence[Pair],
    duplicate_ids: Mapping[str, str],
    seed: int,
    method: SplitMethod,
) -> list[_Unit]:
    """Return the units of rows that a group or a duplicate image connects, sorted by their draws.

    Unless the method is `balanced`, a unit's draw comes from its group if it has one, as that stays
    the same when the unit gains a row. Otherwise it comes from its images' content or, in the older
    methods, from their file names.
    """
    stable = method != "balanced"
    images = [duplicate_ids.get(row.file, row.file) for row in rows]
    # With no duplicate ids, `balanced` is the split of formats 1 and 2, which took groups as spelt.
    if duplicate_ids or stable:
        groups = [group_key(row.group_id) for row in rows]
    else:
        groups = [row.group_id for row in rows]
    members_by_component = defaultdict(list)
    for index, component in enumerate(linked_components(images, groups)):
        members_by_component[component].append(index)
    image_names = images if method == "fair" else [row.file for row in rows]
    units = []
    for members in members_by_component.values():
        group_names = [groups[index] for index in members if groups[index]]
        if stable and group_names:
            draw = hash_uniform(seed, "group", min(group_names))
        else:
            draw = hash_uniform(seed, min(image_names[index] for index in members))
        units.append(_Unit(members, Counter(deciding_pairs[index] for index in members), draw))
    return sorted(units, key=lambda unit: unit.draw)


def _hold_out(
    units: list[_Unit],
    unseen: set[Pair],
    *,
    train_share: float,
    held_out_splits: int,
    stable: bool = False,
) -> tuple[list[_Unit], list[_Unit]]:
    """Return the training units and the rest.

    Training prefers units with the fewest images of unseen pairs, as it would waste those. It takes
    `train_share` of each seen pair's images. If `stable`, that share is of all seen pairs' images
    together, and a single pair's may stray from it within `_TRAIN_SHARE_RANGE`.
    """
    totals = _count_pairs(units)

    def quotas(share: float) -> dict[Pair, int]:
        # A small pair still leaves an image for each of the other splits.
        return {
            pair: max(1, min(round(share * total), total - held_out_splits))
            for pair, total in totals.items()
        }

    low_share, high_share = _TRAIN_SHARE_RANGE if stable else (train_share, train_share)
    low_quotas, high_quotas = quotas(low_share), quotas(high_share)
    # Pairs may fill their high quota until training's share of the seen images has been visited.
    until_cutoff = train_share * sum(total for pair, total in totals.items() if pair not in unseen)
    trained: Counter[Pair] = Counter()
    train: list[_Unit] = []
    held_out: list[_Unit] = []
    for unit in sorted(units, key=lambda unit: _count_rows_with(unit, unseen) / len(unit.members)):
        seen = {pair: count for pair, count in unit.pairs.items() if pair not in unseen}
        quota = high_quotas if until_cutoff > sum(seen.values()) / 2 else low_quotas
        until_cutoff -= sum(seen.values())
        # This is positive if taking the unit brings its pairs closer to their quotas.
        benefit = sum(
            count * (quota[pair] - trained[pair] - count / 2) for pair, count in seen.items()
        )
        if benefit > 0 or any(trained[pair] == 0 for pair in seen):
            trained.update(seen)
            train.append(unit)
        else:
            held_out.append(unit)
    _hold_out_one_unit_per_split(train, held_out, trained, held_out_splits)
    return train, held_out


def _hold_out_one_unit_per_split(
    train: list[_Unit], held_out: list[_Unit], trained: Counter[Pair], held_out_splits: int
) -> None:
    """Move units from `train` to `held_out` until each held-out split can have one with seen pairs.

    With a few large groups, training's share can leave too few for validation and test.
    """
    available = sum(any(pair in trained for pair in unit.pairs) for unit in held_out)
    lacking = held_out_splits - available
    for index in reversed(range(len(train))):
        seen = {pair: count for pair, count in train[index].pairs.items() if pair in trained}
        if lacking > 0 and all(trained[pair] > count for pair, count in seen.items()):
            trained.subtract(seen)
            held_out.append(train.pop(index))
            lacking -= 1


def _hold_out_two_units_per_pair(
    train: list[_Unit], held_out: list[_Unit], unseen: set[Pair]
) -> None:
    """Move units from `train` to `held_out` until each seen pair has one for validation and test.

    Training keeps at least a third of each pair's images.
    """
    held_out_units = Counter(pair for unit in held_out for pair in unit.pairs)
    trained = _count_pairs(train)
    totals = trained + _count_pairs(held_out)
    for index in reversed(range(len(train))):
        seen = {pair: count for pair, count in train[index].pairs.items() if pair not in unseen}
        needed_rows = sum(count for pair, count in seen.items() if held_out_units[pair] < 2)
        is_mostly_needed = 2 * needed_rows > sum(seen.values())
        if is_mostly_needed and all(
            3 * (trained[pair] - count) >= totals[pair] for pair, count in seen.items()
        ):
            trained.subtract(seen)
            held_out_units.update(seen.keys())
            held_out.append(train.pop(index))


def _halve_evenly(units: list[_Unit], forbidden: _ForbiddenPairs) -> dict[str, list[_Unit]]:
    """Divide units between validation and test, as the method `balanced` does.

    Each goes to the split that can use more of it, or else to that which has fewer of its pairs.

    Returns:
        The units under "val" and "test".
    """
    halves: dict[str, list[_Unit]] = {"val": [], "test": []}
    pair_counts: dict[str, Counter[Pair]] = {split: Counter() for split in halves}
    for unit in units:
        costs = {}
        for split in halves:
            wasted_rows = _count_rows_with(unit, forbidden[split])
            overlap = sum(count * pair_counts[split][pair] for pair, count in unit.pairs.items())
            costs[split] = (wasted_rows, overlap, len(halves[split]))
        cheapest = min(costs, key=costs.__getitem__)
        halves[cheapest].append(unit)
        pair_counts[cheapest].update(unit.pairs)
    return halves


def _halve_by_draw(
    units: list[_Unit], forbidden: _ForbiddenPairs, method: SplitMethod
) -> dict[str, list[_Unit]]:
    """Divide units between validation and test, as the methods `fair` and `stable` do.

    Each goes to the split that can use more of it, or else to that which its draw selects. Where
    each group shows one object, the first rule would give all of an object's groups to one split.
    So `fair` assigns a unit with seen pairs by its draw, unless that would waste most of it.

    Returns:
        The units under "val" and "test".
    """
    unseen = forbidden["train"]
    # Of the units that have only seen pairs, training has taken those with low draws.
    seen_midpoint = (1 + TRAIN_SHARE) / 2

    def preference(unit: _Unit) -> tuple[int, float]:
        """Return the rows that the test would save, and the centred draw. Above (0, 0) is test."""
        midpoint = 0.5 if _count_rows_with(unit, unseen) else seen_midpoint
        saved = _count_rows_with(unit, forbidden["val"]) - _count_rows_with(unit, forbidden["test"])
        if method == "fair" and 0 < abs(saved) <= len(unit.members) / 2:
            return 0, unit.draw - seen_midpoint
        return saved, unit.draw - midpoint

    ordered = sorted(units, key=preference)
    splits = ["test" if preference(unit) > (0, 0) else "val" for unit in ordered]
    with_seen = [index for index, unit in enumerate(ordered) if unit.pairs.keys() - unseen]
    val_count = about_half(sum(splits[index] == "val" for index in with_seen), len(with_seen))
    for position, index in enumerate(with_seen):
        splits[index] = "val" if position < val_count else "test"

    pair_counts: dict[str, Counter[Pair]] = {"val": Counter(), "test": Counter()}
    for unit, split in zip(ordered, splits, strict=True):
        pair_counts[split].update(unit.pairs)
    # A split that lacks a pair gets the nearest unit that the other can spare at no loss.
    for receiver, donor, step in (("test", "val", -1), ("val", "test", 1)):
        for index, unit in list(enumerate(ordered))[::step]:
            if (
                splits[index] == donor
                and preference(unit)[0] == 0
                and any(not pair_counts[receiver][pair] for pair in unit.pairs)
                and all(pair_counts[donor][pair] > count for pair, count in unit.pairs.items())
            ):
                splits[index] = receiver
                pair_counts[receiver].update(unit.pairs)
                pair_counts[donor].subtract(unit.pairs)
    halves: dict[str, list[_Unit]] = {"val": [], "test": []}
    for unit, split in zip(ordered, splits, strict=True):
        halves[split].append(unit)
    return halves


def _count_pairs(units: Iterable[_Unit]) -> Counter[Pair]:
    """Count the units' rows by their deciding pair."""
    return Counter(pair for unit in units for pair in unit.pairs.elements())


def _count_rows_with(unit: _Unit, pairs: set[Pair]) -> int:
    """Count the unit's rows whose deciding pair is one of `pairs`."""
    return sum(count for pair, count in unit.pairs.items() if pair in pairs)


def describe_missing_kinds(rows: Sequence[LabelRow], splits: Sequence[str]) -> list[str]:
    """Say which splits lack images of seen pairs, or of unseen pairs.

    Args:
        rows: All rows, with their splits assigned.
        splits: The splits that need both kinds of image.

    Returns:
        A clause for an error message about each kind that a split lacks, or none if all is well.
    """
    seen = pairs_in(rows, "train")
    present = {(row.split, pair in seen) for row in rows for pair in row.pairs}
    return [
        f"{split} would have no image of {kind} pairs"
        for split in splits
        for kind in ("unseen", "seen")
        if (split, kind == "seen") not in present
    ]
