"""The seeded compositional split.

Chance comes from hashes of names, so a split depends neither on the order of the rows nor on
any library's random generator. Results are recorded on these splits: keep them as they are.

The `stable` method lets each pair's and each unit's own draw decide, and overrules it only where a
share would be far off. Low draws train and high ones test, so what drifts as a table grows
drifts through validation. `balanced` meets every share exactly, so one more row may move many.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from protoprop.data.labels import SPLITS, UNSEEN_PAIRS, Labels, Pair, Row, pairs_in
from protoprop.data.splits.hiding import draw, hide_in_groups, share_of_each, slack
from protoprop.data.splits.leaks import HOW_TO_LOOSEN, group_key, ties
from protoprop.settings import DataConfig
from protoprop.support.errors import InputError
from protoprop.support.wording import counted, some

TRAIN_SHARE = 0.7
SHARED_PAIRS = (
    "There are too few pairs or groups to give the test unseen pairs of its own, so it shares "
    "validation's. A search is tuned on those, which may flatter its test."
)
_VAL_SHARE = 0.15  # of a given training set's pairs, and of each remaining pair's images
_PAIR_SHARES = 0.6, 0.8  # the least and the most of one pair's images that `stable` trains on

_Barred = Mapping[str, set[Pair]]  # by side, the pairs that it may not hold
_NOWHERE: Pair = ()  # for an image with unseen pairs of both validation and the test


class _Unit(NamedTuple):
    """Rows that must stay on one side. pairs: their `_leading` ones. draw: from 0 to 1."""

    members: list[int]
    pairs: Counter[Pair]
    draw: float


def split_labels(labels: Labels, config: DataConfig, copies: Mapping[str, str]) -> Labels:
    """Gives every row a split. copies: by file, a name that its copies share."""
    # With very few pairs or groups, only a later one of these gives each side what it needs.
    ways = product((config.unseen_pairs, "same"), (config.split_method, "balanced"))
    for unseen_pairs, method in dict.fromkeys(ways):
        way = replace(config, unseen_pairs=unseen_pairs, split_method=method)
        placed, notes = _placed(labels.rows, way, copies)
        if not _lacking(placed, SPLITS[1:]):
            break
    _require_seen_and_unseen(labels.name, placed, SPLITS[1:])
    if unseen_pairs != config.unseen_pairs:
        notes.append(SHARED_PAIRS)
    return replace(labels, rows=placed, warnings=[*labels.warnings, *notes])


def _placed(
    rows: list[Row], config: DataConfig, copies: Mapping[str, str]
) -> tuple[list[Row], list[str]]:
    """The rows with their sides, and warnings."""
    seed, stable = config.split_seed, config.split_method == "stable"
    groups = hide_in_groups([row.pairs for row in rows], config.unseen, seed, stable=stable)
    barred: _Barred = {side: {_NOWHERE} for side in SPLITS}
    notes, share, pairs = [], share_of_each(config.unseen, len(groups)), pairs_in(rows)
    for unseen in filter(None, groups):
        name, where = unseen[0][2:], "".join(f"In {group}: " for group in unseen[0][2:])
        barred["train"].update(unseen)
        if config.unseen_pairs == "different" and name and len(unseen) == 1:
            notes.append(where + SHARED_PAIRS)
        elif config.unseen_pairs == "different":
            halves = _halve_pairs(unseen, seed) if stable else (unseen[::2], unseen[1::2])
            barred["test"].update(halves[0])
            barred["val"].update(halves[1])
        total = sum(pair[2:] == name for pair in pairs)
        wanted = round(share * total)
        if len(unseen) < wanted - (slack(wanted, total) if stable else 0):
            notes.append(
                f"{where}Only {len(unseen)} of {total} pairs are unseen, not {share:.0%}, "
                "so that every attribute and object stays in training."
            )
    leading = _leading(rows, barred, copies)
    units = _units(rows, leading, copies, seed, stable=stable)
    train, held_out = _hold_out(units, barred["train"], TRAIN_SHARE, 2, stable=stable)
    sides = {"train": train, **(_halve_by_draw if stable else _halve)(held_out, barred)}
    placed = list(rows)
    for side, own in sides.items():
        for index in (index for unit in own for index in unit.members):
            usable = leading[index] not in barred[side]
            placed[index] = rows[index]._replace(split=side if usable else UNSEEN_PAIRS)
    if config.unseen_pairs == "different" and any(row.pairs[1:] for row in rows):
        # A pair is unseen too if all its images have a hidden one. Then it is the test's alone.
        taken = pairs_in(placed, "test") - pairs_in(placed, "train") - barred["train"]
        for index, row in enumerate(placed):
            if row.split == "val" and not taken.isdisjoint(row.pairs):
                placed[index] = row._replace(split=UNSEEN_PAIRS)
    return placed, notes


def lacks_validation(labels: Labels) -> bool:
    return {row.split for row in labels.rows} & set(SPLITS) == {"train", "test"}


def take_validation(labels: Labels, seed: int, copies: Mapping[str, str]) -> Labels:
    """Divides the training rows between training and validation. The test rows stay as they are."""
    indices = [index for index, row in enumerate(labels.rows) if row.split == "train"]
    rows, placed = [labels.rows[index] for index in indices], list(labels.rows)
    unseen = set().union(*hide_in_groups([row.pairs for row in rows], _VAL_SHARE, seed))
    leading = _leading(rows, {"train": unseen, "val": set(), "test": set()}, copies)
    _, held_out = _hold_out(_units(rows, leading, copies, seed), unseen, 1 - _VAL_SHARE, 1)
    val = {member for unit in held_out for member in unit.members}
    for member, index in enumerate(indices):
        side = "val" if member in val else UNSEEN_PAIRS if leading[member] in unseen else "train"
        placed[index] = rows[member]._replace(split=side)
    _require_seen_and_unseen(labels.name, placed, ("val",))
    named = some(" ".join(pair[:2]) for pair in sorted(unseen))
    note = (
        f"There is no validation split, so {counted(len(val), 'training image')} became one. The "
        "test images are as given. Validation needs unseen pairs, so these are not trained on, "
        f"and count as unseen in the test too: {named}."
    )
    return replace(labels, rows=placed, warnings=[*labels.warnings, note])


def _leading(rows: Sequence[Row], barred: _Barred, copies: Mapping[str, str]) -> list[Pair]:
    """For each row, the pair that it is dealt by: its most barred, and of those the rarest.

    An image that any row gives an unseen pair has one in every row.
    """
    sizes = Counter(pair for row in rows for pair in row.pairs)

    def own(row: Row) -> Pair:
        if all(barred[side].intersection(row.pairs) for side in SPLITS[1:]):
            return _NOWHERE
        bars = ((-sum(p in side for side in barred.values()), sizes[p], p) for p in row.pairs)
        return min(bars)[2] if row.pairs else row.pair

    pairs = [row.pairs[0] if len(row.pairs) == 1 else own(row) for row in rows]
    images = list(zip((copies.get(row.file, row.file) for row in rows), pairs, strict=True))
    shown = {image: pair for image, pair in images if pair in barred["train"]}
    return [pair if pair in barred["train"] else shown.get(image, pair) for image, pair in images]


def _about_half(drawn: int, total: int) -> int:
    least = total // 2 - slack(total // 2, total)
    return min(max(drawn, least), total - least)


def _halve_pairs(unseen: list[Pair], seed: int) -> tuple[list[Pair], list[Pair]]:
    """Validation's and the test's."""
    draws = {pair: draw(seed, "side", *pair) for pair in unseen}
    order = sorted(unseen, key=draws.__getitem__)
    cut = _about_half(sum(own < 0.5 for own in draws.values()), len(order))
    return order[:cut], order[cut:]


def _units(
    rows: Sequence[Row],
    leading: Sequence[Pair],
    copies: Mapping[str, str],
    seed: int,
    *,
    stable: bool = False,
) -> list[_Unit]:
    """Rows joined by a group or a photograph, in seeded order.

    stable: a unit draws by its group if it has one, as that stays when it gains a row.
    """
    images = [copies.get(row.file, row.file) for row in rows]
    # Without `copies`, this is the split of formats 1 and 2.
    groups = [group_key(row.group) if copies or stable else row.group for row in rows]
    members = defaultdict(list)
    for index, tie in enumerate(ties(images, groups)):
        members[tie].append(index)
    units = []
    for unit in members.values():
        named = [groups[index] for index in unit if stable and groups[index]]
        name = ("group", min(named)) if named else (min(rows[index].file for index in unit),)
        units.append(_Unit(unit, Counter(leading[index] for index in unit), draw(seed, *name)))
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


def _halve_by_draw(units: list[_Unit], barred: _Barred) -> dict[str, list[_Unit]]:
    """Deals each unit to the side that can use more of it, else to the side that it draws."""

    def leaning(unit: _Unit) -> tuple[int, float]:
        """Above (0, 0), to the test. Of seen pairs alone, training has taken the low draws."""
        middle = 0.5 if _count(unit, barred["train"]) else (1 + TRAIN_SHARE) / 2
        return _count(unit, barred["val"]) - _count(unit, barred["test"]), unit.draw - middle

    order = sorted(units, key=leaning)
    sides = ["test" if leaning(unit) > (0, 0) else "val" for unit in order]
    with_seen = [i for i, unit in enumerate(order) if unit.pairs.keys() - barred["train"]]
    cut = _about_half(sum(sides[index] == "val" for index in with_seen), len(with_seen))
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


def _lacking(rows: Sequence[Row], sides: Sequence[str]) -> list[str]:
    seen = pairs_in(rows, "train")
    present = {(row.split, pair in seen) for row in rows for pair in row.pairs}
    return [
        f"{side} would have no image of {kind} pairs"
        for side in sides
        for kind in ("unseen", "seen")
        if (side, kind == "seen") not in present
    ]


def _require_seen_and_unseen(name: str, rows: Sequence[Row], sides: Sequence[str]) -> None:
    if lacking := _lacking(rows, sides):
        raise InputError(
            f"{name}: cannot be split: {lacking[0]}. "
            "A split needs attributes and objects that occur in several pairs, and "
            "3 or more distinct images or groups a pair. Add images, try another seed, or "
            f"give a split column. {HOW_TO_LOOSEN}"
        )
