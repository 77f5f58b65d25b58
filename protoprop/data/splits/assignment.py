"""Deals a table's rows to training, validation and test, once the unseen pairs are chosen.

Rows that share a group or a photograph are one unit, and go to one side. Low draws train and high
ones test, so what drifts as a table grows drifts through validation.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from protoprop.data.labels import SPLITS, UNSEEN_PAIRS, LabelRow, Pair, pairs_in
from protoprop.data.splits.leaks import group_key, linked_components
from protoprop.data.splits.unseen_pairs import about_half, hash_uniform
from protoprop.settings.data import SplitMethod

TRAIN_SHARE = 0.7
_PAIR_SHARES = 0.6, 0.8  # the least and the most of one pair's images that train, unless `balanced`

_Barred = Mapping[str, set[Pair]]  # by side, the pairs that it may not hold
_NOWHERE: Pair = ()  # for an image with unseen pairs of both validation and the test


class _Unit(NamedTuple):
    """Rows that must stay on one side. pairs: their `_leading` ones. draw: from 0 to 1."""

    members: list[int]
    pairs: Counter[Pair]
    draw: float


class UnseenPairs:
    """The unseen pairs: `barred` has, for each side, those that it may not hold."""

    def __init__(self) -> None:
        self.barred: dict[str, set[Pair]] = {side: {_NOWHERE} for side in SPLITS}

    def add(self, for_validation: Iterable[Pair], for_test: Iterable[Pair]) -> None:
        """Hide pairs from training. One that is given for both sides is shared by them."""
        val, test = set(for_validation), set(for_test)
        self.barred["train"] |= val | test
        self.barred["val"] |= test - val
        self.barred["test"] |= val - test


def assign_splits(
    rows: Sequence[LabelRow],
    hidden: UnseenPairs,
    copies: Mapping[str, str],
    seed: int,
    method: SplitMethod,
    exclusive: bool = True,
) -> list[LabelRow]:
    """Return the rows with their sides.

    Args:
        rows: A table's.
        hidden: Its unseen pairs.
        copies: By file, a name that its copies share.
        seed: The split's.
        method: `data.split_method`.
        exclusive: Whether the test is to have unseen pairs of its own.

    Returns:
        The same rows in order. One whose unit went to a side that may not hold it is left out.
    """
    barred, stable = hidden.barred, method != "balanced"
    leading = _leading(rows, barred, copies)
    units = _units(rows, leading, copies, seed, method)
    train, held_out = _hold_out(units, barred["train"], TRAIN_SHARE, 2, stable=stable)
    if method == "fair":
        _spare_two_units_a_pair(train, held_out, barred["train"])
    halves = _halve_by_draw(held_out, barred, method) if stable else _halve(held_out, barred)
    placed = list(rows)
    for side, own in {"train": train, **halves}.items():
        for index in (index for unit in own for index in unit.members):
            usable = leading[index] not in barred[side]
            placed[index] = rows[index]._replace(split=side if usable else UNSEEN_PAIRS)
    if exclusive and any(row.pairs[1:] for row in rows):
        # A pair is unseen too if all its images have a hidden one. Then it is the test's alone.
        taken = pairs_in(placed, "test") - pairs_in(placed, "train") - barred["train"]
        for index, row in enumerate(placed):
            if row.split == "val" and not taken.isdisjoint(row.pairs):
                placed[index] = row._replace(split=UNSEEN_PAIRS)
    return placed


def assign_validation(
    rows: Sequence[LabelRow],
    unseen: set[Pair],
    share: float,
    copies: Mapping[str, str],
    seed: int,
    method: SplitMethod,
) -> list[str]:
    """Return a side for each training row: validation gets `unseen`, and a `share` of the rest."""
    leading = _leading(rows, {"train": unseen, "val": set(), "test": set()}, copies)
    units = _units(rows, leading, copies, seed, "fair" if method == "fair" else "balanced")
    _, held_out = _hold_out(units, unseen, 1 - share, 1)
    val = {member for unit in held_out for member in unit.members}
    return [
        "val" if index in val else UNSEEN_PAIRS if pair in unseen else "train"
        for index, pair in enumerate(leading)
    ]


def _leading(rows: Sequence[LabelRow], barred: _Barred, copies: Mapping[str, str]) -> list[Pair]:
    """For each row, the pair that it is dealt by: its most barred, and of those the rarest.

    An image that any row gives an unseen pair has one in every row.
    """
    sizes = Counter(pair for row in rows for pair in row.pairs)

    def own(row: LabelRow) -> Pair:
        if all(barred[side].intersection(row.pairs) for side in SPLITS[1:]):
            return _NOWHERE
        bars = ((-sum(p in side for side in barred.values()), sizes[p], p) for p in row.pairs)
        return min(bars)[2] if row.pairs else row.pair

    pairs = [row.pairs[0] if len(row.pairs) == 1 else own(row) for row in rows]
    images = list(zip((copies.get(row.file, row.file) for row in rows), pairs, strict=True))
    shown = {image: pair for image, pair in images if pair in barred["train"]}
    return [pair if pair in barred["train"] else shown.get(image, pair) for image, pair in images]


def _units(
    rows: Sequence[LabelRow],
    leading: Sequence[Pair],
    copies: Mapping[str, str],
    seed: int,
    method: SplitMethod,
) -> list[_Unit]:
    """Rows joined by a group or a photograph, in seeded order.

    Unless the method is `balanced`, a unit draws by its group if it has one, as that stays when it
    gains a row. Otherwise it draws by its content or, in the older methods, by its file's name.
    """
    stable = method != "balanced"
    images = [copies.get(row.file, row.file) for row in rows]
    # Without `copies`, this is the split of formats 1 and 2.
    groups = [group_key(row.group_id) if copies or stable else row.group_id for row in rows]
    members = defaultdict(list)
    for index, tie in enumerate(linked_components(images, groups)):
        members[tie].append(index)
    names = images if method == "fair" else [row.file for row in rows]
    units = []
    for unit in members.values():
        named = [groups[index] for index in unit if stable and groups[index]]
        name = ("group", min(named)) if named else (min(names[index] for index in unit),)
        units.append(
            _Unit(unit, Counter(leading[index] for index in unit), hash_uniform(seed, *name))
        )
    return sorted(units, key=lambda unit: unit.draw)


def _hold_out(
    units: list[_Unit], unseen: set[Pair], share: float, sides: int, *, stable: bool = False
) -> tuple[list[_Unit], list[_Unit]]:
    """Training units and the rest. Training takes those with the fewest unseen images to waste.

    stable: `share` is of all seen pairs' images together, and a single pair's may stray from it.
    """
    totals = Counter(pair for unit in units for pair in unit.pairs.elements())
    # A small pair still leaves an image for each of the other sides.
    least, most = (
        {pair: max(1, min(round(part * n), n - sides)) for pair, n in totals.items()}
        for part in (_PAIR_SHARES if stable else (share, share))
    )
    ahead = share * sum(n for pair, n in totals.items() if pair not in unseen)
    taken: Counter[Pair] = Counter()
    train: list[_Unit] = []
    held_out: list[_Unit] = []
    for unit in sorted(units, key=lambda unit: _count(unit, unseen) / len(unit.members)):
        seen = {pair: n for pair, n in unit.pairs.items() if pair not in unseen}
        quota = most if ahead > sum(seen.values()) / 2 else least
        ahead -= sum(seen.values())
        room = sum(n * (quota[pair] - taken[pair] - n / 2) for pair, n in seen.items())
        if room > 0 or any(taken[pair] == 0 for pair in seen):
            taken.update(seen)
            train.append(unit)
        else:
            held_out.append(unit)
    _give_back(train, held_out, taken, sides)
    return train, held_out


def _give_back(train: list[_Unit], held_out: list[_Unit], taken: Counter[Pair], sides: int) -> None:
    """With a few large groups, training's share can leave too few for validation and test."""
    lacking = sides - sum(any(pair in taken for pair in unit.pairs) for unit in held_out)
    for index in reversed(range(len(train))):
        seen = {pair: n for pair, n in train[index].pairs.items() if pair in taken}
        if lacking > 0 and all(taken[pair] > n for pair, n in seen.items()):
            taken.subtract(seen)
            held_out.append(train.pop(index))
            lacking -= 1


def _spare_two_units_a_pair(train: list[_Unit], held_out: list[_Unit], unseen: set[Pair]) -> None:
    """Hold out units until a seen pair has one for each side, while training keeps a third."""
    units_with = Counter(pair for unit in held_out for pair in unit.pairs)
    trained = Counter(pair for unit in train for pair in unit.pairs.elements())
    total = trained + Counter(pair for unit in held_out for pair in unit.pairs.elements())
    for index in reversed(range(len(train))):
        seen = {pair: n for pair, n in train[index].pairs.items() if pair not in unseen}
        is_needed = 2 * sum(n for pair, n in seen.items() if units_with[pair] < 2) > sum(
            seen.values()
        )
        if is_needed and all(3 * (trained[pair] - n) >= total[pair] for pair, n in seen.items()):
            trained.subtract(seen)
            units_with.update(seen.keys())
            held_out.append(train.pop(index))


def _halve(units: list[_Unit], barred: _Barred) -> dict[str, list[_Unit]]:
    """Deals each unit to the side that can use more of it, else that has fewer of its pairs."""
    sides: dict[str, list[_Unit]] = {"val": [], "test": []}
    held: dict[str, Counter[Pair]] = {side: Counter() for side in sides}
    for unit in units:
        costs = {
            side: (
                _count(unit, barred[side]),
                sum(n * held[side][pair] for pair, n in unit.pairs.items()),
                len(sides[side]),
            )
            for side in sides
        }
        side = min(costs, key=costs.__getitem__)
        sides[side].append(unit)
        held[side].update(unit.pairs)
    return sides


def _halve_by_draw(
    units: list[_Unit], barred: _Barred, method: SplitMethod
) -> dict[str, list[_Unit]]:
    """Deals each unit to the side that can use more of it, else to the side that it draws.

    Where each group shows one object, the first would give an object's groups all to one side. So
    `fair` deals a unit with seen pairs by its draw, unless that would waste most of it.
    """

    def leaning(unit: _Unit) -> tuple[int, float]:
        """Above (0, 0), to the test. Of seen pairs alone, training has taken the low draws."""
        middle = 0.5 if _count(unit, barred["train"]) else (1 + TRAIN_SHARE) / 2
        gain = _count(unit, barred["val"]) - _count(unit, barred["test"])
        if method == "fair" and 0 < abs(gain) <= len(unit.members) / 2:
            return 0, unit.draw - (1 + TRAIN_SHARE) / 2
        return gain, unit.draw - middle

    order = sorted(units, key=leaning)
    sides = ["test" if leaning(unit) > (0, 0) else "val" for unit in order]
    with_seen = [i for i, unit in enumerate(order) if unit.pairs.keys() - barred["train"]]
    cut = about_half(sum(sides[index] == "val" for index in with_seen), len(with_seen))
    for place, index in enumerate(with_seen):
        sides[index] = "val" if place < cut else "test"

    held: dict[str, Counter[Pair]] = {"val": Counter(), "test": Counter()}
    for unit, side in zip(order, sides, strict=True):
        held[side].update(unit.pairs)
    # A side that lacks a pair gets the nearest unit that the other can spare at no loss.
    for side, other, step in (("test", "val", -1), ("val", "test", 1)):
        for index, unit in list(enumerate(order))[::step]:
            if (
                sides[index] == other
                and not leaning(unit)[0]
                and any(not held[side][pair] for pair in unit.pairs)
                and all(held[other][pair] > n for pair, n in unit.pairs.items())
            ):
                sides[index] = side
                held[side].update(unit.pairs)
                held[other].subtract(unit.pairs)
    return {side: [u for u, s in zip(order, sides, strict=True) if s == side] for side in held}


def _count(unit: _Unit, pairs: set[Pair]) -> int:
    return sum(n for pair, n in unit.pairs.items() if pair in pairs)


def missing_kinds(rows: Sequence[LabelRow], splits: Sequence[str]) -> list[str]:
    """Return, in words, each of these sides' lack of seen or of unseen pairs."""
    seen = pairs_in(rows, "train")
    present = {(row.split, pair in seen) for row in rows for pair in row.pairs}
    return [
        f"{side} would have no image of {kind} pairs"
        for side in splits
        for kind in ("unseen", "seen")
        if (side, kind == "seen") not in present
    ]
