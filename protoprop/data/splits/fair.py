"""The default split method, whose result is either fit to learn from and to judge by, or refused.

The split has these properties:

1. Training has every attribute and object, and its pairs connect them all as the table's do.
   Otherwise an attribute that is only ever seen with one object could not be told from it.
2. The unseen pairs take no more than `max_hidden_image_share` of the images, and leave each
   attribute and object a good part of its own (`unseen_pairs.MIN_KEPT`).
3. Validation and test each have seen and unseen pairs, and show much the same attributes and
   objects.
4. Where groups span several pairs, few rows are left unused, unless a share of unseen pairs is set.

Randomness comes from hashes of labels, groups and the images' content. So a split stays as it is
when files are moved or renamed, or a header changes its case, and nearly so when rows are added.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from protoprop.data.labels import UNSEEN_PAIRS, LabelRow, Pair, pairs_in
from protoprop.data.splits.assignment import UnseenPairs, assign_splits, describe_missing_kinds
from protoprop.data.splits.unseen_pairs import (
    ConnectedCoverage,
    choose_unseen_by_column,
    count_components,
    halve_pairs,
    hash_uniform,
    primitives_of,
)
from protoprop.settings.data import DEFAULT_UNSEEN, DataConfig

# If the user sets no share of unseen pairs, lower shares are tried until at most this fraction of
# the rows is unused.
_MAX_UNUSED_SHARE = 0.15
_LOWER_UNSEEN_SHARES = 0.3, 0.2, 0.15, 0.1
_MIN_UNSEEN_PAIRS = 4  # With fewer, validation and test would each rest on one.
# This fraction of validation's images must have labels that the test shows too, and vice versa.
_MIN_OVERLAP = 2 / 3
_SEEDS_TRIED = 6
_SEED_STEP = 1_000_003


def max_hidden_image_share(share: float) -> float:
    """Return the largest fraction of the images that the unseen pairs may take.

    Args:
        share: The fraction of the pairs that is to be unseen.

    Returns:
        1.5 times `share`, but no more than halfway from `share` to 1.
    """
    return min(1.5 * share, (1 + share) / 2)


def casefold_column_names(rows: Sequence[LabelRow]) -> list[LabelRow]:
    """Casefold the attribute column's name in each pair, so that a header's case affects no hash.

    Args:
        rows: A table's rows. With one attribute column, their pairs name none and do not change.

    Returns:
        New rows, in the same order.
    """

    def casefolded(pair: Pair) -> Pair:
        return *pair[:2], *(column.casefold() for column in pair[2:])

    return [row._replace(pairs=tuple(map(casefolded, row.pairs))) for row in rows]


def fair_split(
    rows: Sequence[LabelRow], config: DataConfig, duplicate_ids: Mapping[str, str]
) -> tuple[list[LabelRow], float, str]:
    """Assign every row to a split, trying a few seeds until the result is fit for use.

    If `config.unseen` is None and many rows would be unused, it also tries hiding fewer pairs.

    Args:
        rows: A table's rows, after `casefold_column_names`.
        config: Gives `unseen`, `unseen_pairs` and `split_seed`.
        duplicate_ids: For each file, an id that it shares with its duplicates.

    Returns:
        The rows with their `split` set, the share of unseen pairs that was aimed at, and the reason
        why the split is not fit for use, which is "" if it is.
    """
    share = config.unseen or DEFAULT_UNSEEN
    for attempt in range(_SEEDS_TRIED):
        seed = config.split_seed + attempt * _SEED_STEP
        assigned = _split_once(rows, share, seed, config, duplicate_ids)
        problem = _first_problem(assigned)
        if not problem:
            break
    if problem or config.unseen is not None:
        return assigned, share, problem
    for lower_share in _LOWER_UNSEEN_SHARES:
        if _count_unused(assigned) <= _MAX_UNUSED_SHARE * len(rows):
            break
        alternative = _split_once(rows, lower_share, seed, config, duplicate_ids)
        held_out_pairs = pairs_in(alternative, "val") | pairs_in(alternative, "test")
        if (
            len(held_out_pairs - pairs_in(alternative, "train")) >= _MIN_UNSEEN_PAIRS
            and not _first_problem(alternative)
            and _count_unused(alternative) < _count_unused(assigned)
        ):
            assigned = alternative
            share = lower_share
    return assigned, share, problem


def _split_once(
    rows: Sequence[LabelRow],
    share: float,
    seed: int,
    config: DataConfig,
    duplicate_ids: Mapping[str, str],
) -> list[LabelRow]:
    """Choose the unseen pairs and assign the rows, for one seed and one share of unseen pairs."""
    images = [row.pairs for row in rows]
    exclusive = config.unseen_pairs == "different"
    coverage = ConnectedCoverage(images, max_hidden_image_share(share))
    unseen = UnseenPairs()
    for pairs in choose_unseen_by_column(images, share, seed, stable=True, coverage=coverage):
        if exclusive and len(pairs) > 1:
            unseen.add(*_balanced_halves(pairs, seed))
        else:
            unseen.add(pairs, pairs)
    return assign_splits(rows, unseen, duplicate_ids, seed=seed, method="fair", exclusive=exclusive)


def _balanced_halves(unseen: list[Pair], seed: int) -> tuple[list[Pair], list[Pair]]:
    """Return validation's unseen pairs and the test's.

    Each pair's random draw decides at first. Then pairs change their split for as long as that
    gives more attributes and objects an unseen pair in both.
    """
    _, drawn_for_test = halve_pairs(unseen, seed)
    in_test = dict.fromkeys(unseen, False) | dict.fromkeys(drawn_for_test, True)
    pairs_with: dict[Pair, list[Pair]] = defaultdict(list)
    for pair in unseen:
        for primitive in primitives_of(pair):
            pairs_with[primitive].append(pair)

    def is_one_sided(primitive: Pair) -> bool:
        """Return whether an attribute or object has several unseen pairs, all in one split."""
        pairs = pairs_with[primitive]
        return len(pairs) > 1 and len({in_test[pair] for pair in pairs}) == 1

    def count_one_sided(pair: Pair) -> int:
        return sum(map(is_one_sided, primitives_of(pair)))

    # The pairs whose draws were nearest to the other split move first.
    order = sorted(unseen, key=lambda pair: abs(hash_uniform(seed, "side", *pair) - 0.5))
    moved = True
    while moved:
        moved = False
        for pair in order:
            before = count_one_sided(pair)
            in_test[pair] = not in_test[pair]
            if count_one_sided(pair) < before:
                moved = True
            else:
                in_test[pair] = not in_test[pair]
    val_pairs = [pair for pair in unseen if not in_test[pair]]
    test_pairs = [pair for pair in unseen if in_test[pair]]
    return val_pairs, test_pairs


def _count_unused(rows: Iterable[LabelRow]) -> int:
    return sum(row.split == UNSEEN_PAIRS for row in rows)


def _first_problem(rows: Sequence[LabelRow]) -> str:
    """Return the first property that the split lacks, in words, or "" if it has them all."""
    problems = describe_missing_kinds(rows, ("val", "test"))
    if problems:
        return problems[0]
    all_pairs = pairs_in(rows)
    primitives = {primitive for pair in all_pairs for primitive in primitives_of(pair)}
    training_components = count_components(pairs_in(rows, "train"), primitives)
    if training_components > count_components(all_pairs, primitives):
        return "training would lack a label, or could not tell an attribute from its object"
    pair_counts: dict[str, Counter[Pair]] = {
        split: Counter(pair for row in rows if row.split == split for pair in row.pairs)
        for split in ("val", "test")
    }
    for split, other in ("val", "test"), ("test", "val"):
        in_other = {primitive for pair in pair_counts[other] for primitive in primitives_of(pair)}
        overlap = sum(
            count
            for pair, count in pair_counts[split].items()
            if in_other.issuperset(primitives_of(pair))
        )
        if overlap < _MIN_OVERLAP * pair_counts[split].total():
            return "validation and test would show different attributes or objects"
    return ""
