"""The default split, which is fit to learn from and to judge by, or else is refused.

It has these properties:

1. Training has every attribute and object, and its pairs link them all as the table's do. Without
   that, an attribute that is only ever seen with one object could not be told from it.
2. The unseen pairs take no more than `most_hidden` of the images, and leave each attribute and
   object a good part of its own (`unseen_pairs.KEPT`).
3. Validation and test each have seen and unseen pairs, and show much the same attributes and
   objects.
4. Where groups span several pairs, few rows are left unused, unless a share of unseen pairs is set.

Chance comes from hashes of labels, groups and the images' content. So a split stays as it is when
files are moved or renamed, or a header changes its case, and stays nearly so when rows are added.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from protoprop.data.labels import SPLITS, UNSEEN_PAIRS, LabelRow, Pair, pairs_in
from protoprop.data.splits.assignment import UnseenPairs, assign_splits, missing_kinds
from protoprop.data.splits.unseen_pairs import (
    ConnectedCoverage,
    choose_unseen_by_column,
    count_components,
    halve_pairs,
    hash_uniform,
    primitives_of,
)
from protoprop.settings.data import DEFAULT_UNSEEN, DataConfig

# With no share set, fewer pairs are hidden until this share of the rows at most is unused.
_MOST_UNUSED = 0.15
_LOWER_SHARES = 0.3, 0.2, 0.15, 0.1
_FEWEST_UNSEEN = 4  # pairs, below which validation and test would each rest on one
# Of each held-out side's images, so many must have labels that the other side shows too.
_LEAST_OVERLAP = 2 / 3
_SEEDS_TRIED, _SEED_STEP = 6, 1_000_003


def most_hidden(share: float) -> float:
    """Return the most of the images that may belong to a `share` of the pairs."""
    return min(1.5 * share, (1 + share) / 2)


def canonical(rows: Sequence[LabelRow]) -> list[LabelRow]:
    """Return the rows with the names of their attribute columns spelt in one way."""

    def spelt(pair: Pair) -> Pair:
        return *pair[:2], *(column.casefold() for column in pair[2:])

    return [row._replace(pairs=tuple(map(spelt, row.pairs))) for row in rows]


def fair_split(
    rows: Sequence[LabelRow], config: DataConfig, copies: Mapping[str, str]
) -> tuple[list[LabelRow], float, str]:
    """Give every row a side.

    Args:
        rows: A table's, as `canonical` gives them.
        config: The split's keys.
        copies: By file, a name that its copies share.

    Returns:
        The rows with their sides, the share of unseen pairs that was aimed at, and why the split
        is not fit for use, which is empty if it is.
    """
    share = config.unseen or DEFAULT_UNSEEN
    for attempt in range(_SEEDS_TRIED):
        seed = config.split_seed + attempt * _SEED_STEP
        placed = _place(rows, share, seed, config, copies)
        if not (flaw := _flaw(placed)):
            break
    for lower in _LOWER_SHARES if config.unseen is None and not flaw else ():
        if _unused(placed) <= _MOST_UNUSED * len(rows):
            break
        thriftier = _place(rows, lower, seed, config, copies)
        unseen = pairs_in(thriftier, "val") | pairs_in(thriftier, "test")
        enough = len(unseen - pairs_in(thriftier, "train")) >= _FEWEST_UNSEEN
        if enough and not _flaw(thriftier) and _unused(thriftier) < _unused(placed):
            placed, share = thriftier, lower
    return placed, share, flaw


def _place(
    rows: Sequence[LabelRow], share: float, seed: int, config: DataConfig, copies: Mapping[str, str]
) -> list[LabelRow]:
    images = [row.pairs for row in rows]
    guard = ConnectedCoverage(images, most_hidden(share))
    hidden = UnseenPairs()
    for unseen in choose_unseen_by_column(images, share, seed, stable=True, stock=guard):
        if config.unseen_pairs == "different" and len(unseen) > 1:
            hidden.add(*_balanced_halves(unseen, seed))
        else:
            hidden.add(unseen, unseen)
    return assign_splits(
        rows, hidden, copies, seed, "fair", exclusive=config.unseen_pairs == "different"
    )


def _balanced_halves(unseen: list[Pair], seed: int) -> tuple[list[Pair], list[Pair]]:
    """Return validation's unseen pairs and the test's.

    Each pair's draw decides, but pairs change sides while that gives more attributes and objects an
    unseen pair on both.
    """
    in_test = dict.fromkeys(unseen, False) | dict.fromkeys(halve_pairs(unseen, seed)[1], True)
    pairs_with: dict[Pair, list[Pair]] = defaultdict(list)
    for pair in unseen:
        for primitive in primitives_of(pair):
            pairs_with[primitive].append(pair)

    def one_sided(pair: Pair) -> int:
        siblings = (pairs_with[primitive] for primitive in primitives_of(pair))
        return sum(len(own) > 1 and len({in_test[p] for p in own}) == 1 for own in siblings)

    # Those whose draw was nearest to the other side move first.
    order = sorted(unseen, key=lambda pair: abs(hash_uniform(seed, "side", *pair) - 0.5))
    moved = True
    while moved:
        moved = False
        for pair in order:
            before = one_sided(pair)
            in_test[pair] = not in_test[pair]
            if one_sided(pair) < before:
                moved = True
            else:
                in_test[pair] = not in_test[pair]
    return [p for p in unseen if not in_test[p]], [p for p in unseen if in_test[p]]


def _unused(rows: Iterable[LabelRow]) -> int:
    return sum(row.split == UNSEEN_PAIRS for row in rows)


def _flaw(rows: Sequence[LabelRow]) -> str:
    """Return the first property that the split lacks, in words, or "" if it has them all."""
    if missing := missing_kinds(rows, SPLITS[1:]):
        return missing[0]
    everything = {primitive for pair in pairs_in(rows) for primitive in primitives_of(pair)}
    if count_components(pairs_in(rows, "train"), everything) > count_components(
        pairs_in(rows), everything
    ):
        return "training would lack a label, or could not tell an attribute from its object"
    shown: dict[str, Counter[Pair]] = {
        side: Counter(pair for row in rows if row.split == side for pair in row.pairs)
        for side in SPLITS[1:]
    }
    for side, other in ("val", "test"), ("test", "val"):
        known = {primitive for pair in shown[other] for primitive in primitives_of(pair)}
        shared = sum(n for pair, n in shown[side].items() if known.issuperset(primitives_of(pair)))
        if shared < _LEAST_OVERLAP * shown[side].total():
            return "validation and test would show different attributes or objects"
    return ""
