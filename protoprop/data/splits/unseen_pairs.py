"""Choosing the pairs to hide from training, so that every attribute and object can be learned.

A primitive is an attribute or an object.
"""

import hashlib
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

from protoprop.data.labels import Pair
from protoprop.data.splits.duplicates import connected_components
from protoprop.support.errors import FieldError

_PairT = TypeVar("_PairT", bound=Hashable)
# Training keeps at least this fraction of each attribute's and each object's images. The second is
# for an attribute column that would otherwise hide too few pairs.
MIN_KEPT = 0.3
MIN_KEPT_AS_LAST_RESORT = 0.1


def unseen_percent(split: str) -> int:
    """Convert a ratio of unseen to seen pairs to the percentage of pairs that are unseen.

    Args:
        split: The value of `data.split`, such as "4:6".

    Returns:
        The rounded percentage, such as 40.

    Raises:
        FieldError: It is not two whole numbers from 1 to 999 with a colon between them.
    """
    match = re.fullmatch(r"\s*([1-9]\d{0,2})\s*:\s*([1-9]\d{0,2})\s*", split)
    if not match:
        raise FieldError("split", f"split cannot be {split!r}. Give unseen:seen, such as 4:6.")
    unseen, seen = map(int, match.groups())
    return round(100 * unseen / (unseen + seen))


class TrainingCoverage(Generic[_PairT]):
    """A count of the training images that each attribute and object keeps as pairs are hidden.

    Where an image has several pairs, hiding one pair costs other pairs their images too: "casual
    sandals" are nearly all sandals, of every colour. So each attribute and object must keep some
    share of its images.

    Args:
        images: Each image's pairs, by name or by index.
        primitives: A function that returns a pair's attribute and object.
        always: Whether to enforce the limits even if no image has several pairs. Otherwise any pair
            of such data can be hidden.
    """

    def __init__(
        self,
        images: Sequence[Sequence[_PairT]],
        primitives: Callable[[_PairT], Iterable[Hashable]],
        always: bool = False,
    ) -> None:
        self._rows_with: dict[_PairT, set[int]] = defaultdict(set)
        self._row_primitives: list[set[Hashable]] = []
        self._totals: Counter[Hashable] = Counter()
        if always or any(len(pairs) > 1 for pairs in images):
            for row, pairs in enumerate(images):
                row_primitives = {primitive for pair in pairs for primitive in primitives(pair)}
                self._row_primitives.append(row_primitives)
                self._totals.update(row_primitives)
                for pair in pairs:
                    self._rows_with[pair].add(row)
        self._remaining = self._totals.copy()
        self._hidden_rows: set[int] = set()

    def try_hide(self, pair: _PairT, min_kept: float, max_hidden: float = 1.0) -> bool:
        """Count a pair's images as lost to training, if training can do without them.

        Args:
            pair: The pair to hide.
            min_kept: The fraction of its images that each attribute and object must keep.
            max_hidden: The largest fraction of all images that may be hidden, with earlier pairs'.

        Returns:
            Whether the pair was hidden. If not, nothing has changed.
        """
        rows = self._rows_with[pair] - self._hidden_rows
        if len(self._hidden_rows) + len(rows) > max_hidden * len(self._row_primitives):
            return False
        lost = Counter(primitive for row in rows for primitive in self._row_primitives[row])
        for primitive, count in lost.items():
            if self._remaining[primitive] - count < min_kept * self._totals[primitive]:
                return False
        self._remaining.subtract(lost)
        self._hidden_rows |= rows
        return True


class ConnectedCoverage(TrainingCoverage[Pair]):
    """A `TrainingCoverage` that also keeps attributes and objects connected by training's pairs.

    Its limits apply even if each image has only one pair.

    Args:
        images: Each image's pairs, by name.
        max_hidden: The largest fraction of all images that the hidden pairs may take.
    """

    def __init__(self, images: Sequence[Sequence[Pair]], max_hidden: float) -> None:
        super().__init__(images, primitives_of, always=True)
        self._max_hidden = max_hidden
        self._neighbours: dict[Pair, set[Pair]] = defaultdict(set)
        for attribute, obj in map(primitives_of, set().union(*images)):
            self._neighbours[attribute].add(obj)
            self._neighbours[obj].add(attribute)

    def try_hide(self, pair: Pair, min_kept: float, max_hidden: float = 1.0) -> bool:
        """Hide a pair if training can do without its images, and other pairs connect its two parts.

        Args:
            pair: The pair to hide.
            min_kept: The fraction of its images that each attribute and object must keep. Any value
                but `MIN_KEPT` is a last resort, which moves the constructor's limit halfway to 1.
            max_hidden: A further limit on the fraction of all images that may be hidden.

        Returns:
            Whether the pair was hidden. If not, nothing has changed.
        """
        attribute, obj = primitives_of(pair)
        # A table that can hide nothing else may lose more images, but never the connection.
        limit = self._max_hidden if min_kept == MIN_KEPT else (1 + self._max_hidden) / 2
        if not self._has_indirect_path(attribute, obj):
            return False
        if not super().try_hide(pair, min_kept, min(max_hidden, limit)):
            return False
        self._neighbours[attribute].remove(obj)
        self._neighbours[obj].remove(attribute)
        return True

    def _has_indirect_path(self, attribute: Pair, obj: Pair) -> bool:
        """Return whether other seen pairs of the attribute's column lead to the object."""
        reached = {attribute, obj}
        queue = deque([attribute])
        while queue:
            node = queue.popleft()
            if node != attribute and obj in self._neighbours[node]:
                return True
            for neighbour in self._neighbours[node] - reached:
                if neighbour[0] == "object" or neighbour[2:] == attribute[2:]:
                    reached.add(neighbour)
                    queue.append(neighbour)
        return False


def count_components(pairs: Iterable[Pair], primitives: Collection[Pair]) -> int:
    """Count the connected components of the graph in which pairs link attributes to objects.

    Args:
        pairs: The graph's edges.
        primitives: Its nodes, as `primitives_of` names them. One that is in no pair is a component
            by itself.

    Returns:
        The number of components.
    """
    indices = {primitive: index for index, primitive in enumerate(primitives)}
    links = ((indices[attribute], indices[obj]) for attribute, obj in map(primitives_of, pairs))
    return len(set(connected_components(len(indices), links)))


def halve_pairs(unseen: list[Pair], seed: int) -> tuple[list[Pair], list[Pair]]:
    """Divide unseen pairs between validation and the test, by a seeded random draw for each pair.

    Args:
        unseen: The pairs.
        seed: The split's seed.

    Returns:
        Validation's pairs and the test's, which are about half each.
    """
    draws = {pair: hash_uniform(seed, "side", *pair) for pair in unseen}
    order = sorted(unseen, key=draws.__getitem__)
    val_count = about_half(sum(draw < 0.5 for draw in draws.values()), len(order))
    return order[:val_count], order[val_count:]


def about_half(drawn: int, total: int) -> int:
    """Clip a count to the range in which it is about half of a total.

    Args:
        drawn: How many items the random draws put in the first half.
        total: The number of items.

    Returns:
        `drawn`, or the nearest count to it that is within `count_tolerance` of half.
    """
    lowest = total // 2 - count_tolerance(total // 2, total)
    return min(max(drawn, lowest), total - lowest)


def share_per_column(share: float, column_count: int) -> float:
    """Return the share of unseen pairs for each attribute column that gives `share` overall.

    Args:
        share: The fraction of the images that should have an unseen pair in at least one column.
        column_count: The number of attribute columns, which are taken to be independent.

    Returns:
        The fraction for each column, which is `share` itself if there is only one.
    """
    return share if column_count == 1 else 1 - (1 - share) ** (1 / column_count)


def choose_unseen_by_column(
    images: Sequence[Sequence[Pair]],
    share: float,
    seed: int,
    *,
    stable: bool = False,
    coverage: TrainingCoverage[Pair] | None = None,
) -> list[list[Pair]]:
    """Choose the pairs to hide from training in each attribute column.

    Args:
        images: Each image's pairs, in all columns.
        share: The overall fraction to hide, which `share_per_column` divides among the columns.
        seed: The split's seed.
        stable: Whether the choice should change little when pairs are added. See `choose_unseen`.
        coverage: Can veto each pair, and records those that are hidden. If None, a plain
            `TrainingCoverage` is used.

    Returns:
        The unseen pairs of each column, starting with the column that has the fewest pairs.
    """
    pairs_by_column: dict[tuple[str, ...], set[Pair]] = defaultdict(set)
    for pair in set().union(*images):
        pairs_by_column[pair[2:]].add(pair)
    if coverage is None:
        coverage = TrainingCoverage(images, primitives_of)
    column_share = share_per_column(share, len(pairs_by_column))
    # The smallest column goes first, as it has the fewest pairs to choose from.
    smallest_first = sorted(pairs_by_column.items(), key=lambda item: (len(item[1]), item[0]))
    # Each of several columns gets two unseen pairs, one for validation and one for the test.
    min_count = min(len(pairs_by_column), 2)
    return [
        choose_unseen(
            pairs, column_share, seed, stable=stable, coverage=coverage, min_count=min_count
        )
        for _, pairs in smallest_first
    ]


class _Pass(NamedTuple):
    """One pass of `choose_unseen` over the pairs.

    Args:
        pairs: The pairs to try, in order.
        min_seen_pairs: How many seen pairs each attribute and object must keep.
        max_unseen: The number of unseen pairs at which to stop, counting earlier passes'.
        min_kept: The fraction of its images that each attribute and object must keep.
    """

    pairs: list[Pair]
    min_seen_pairs: dict[Pair, int]
    max_unseen: int
    min_kept: float = MIN_KEPT


def choose_unseen(
    pairs: Iterable[Pair],
    share: float,
    seed: int,
    stable: bool = False,
    coverage: TrainingCoverage[Pair] | None = None,
    min_count: int = 1,
) -> list[Pair]:
    """Choose pairs of one attribute column to hide, spread evenly over attributes and objects.

    Every attribute and object keeps a seen pair, so fewer may be chosen than were asked for.

    Args:
        pairs: All of the column's pairs, in any order.
        share: The fraction of them to hide.
        seed: The split's seed.
        stable: Whether to choose the pairs whose own random draw is under `share`, as far as those
            are about as many and as evenly spread. The choice then changes little when pairs are
            added, but the count is only approximate.
        coverage: If given, it can veto each pair, and records those that are hidden.
        min_count: The fewest pairs to aim for, with looser limits if necessary.

    Returns:
        The unseen pairs, in the order in which they were chosen.
    """
    shuffled = sorted(pairs, key=lambda pair: _seeded_hash(seed, *pair))
    wanted = max(min_count, round(share * len(shuffled)))
    seen_pairs_with = Counter(primitive for pair in shuffled for primitive in primitives_of(pair))
    even_share = {
        primitive: max(1, round((1 - share) * count))
        for primitive, count in seen_pairs_with.items()
    }
    at_least_one = dict.fromkeys(even_share, 1)
    passes = []
    tolerance = 0
    if stable:
        tolerance = count_tolerance(wanted, len(shuffled))
        drawn = [pair for pair in shuffled if hash_uniform(seed, *pair) < share]
        half_share = {primitive: max(1, count // 2) for primitive, count in even_share.items()}
        passes.append(_Pass(drawn, half_share, wanted + tolerance))
    passes += [
        _Pass(shuffled, even_share, wanted - tolerance),
        _Pass(shuffled, at_least_one, wanted - tolerance),
        _Pass(shuffled, at_least_one, min_count, MIN_KEPT_AS_LAST_RESORT),
    ]
    unseen: dict[Pair, None] = {}  # This serves as an ordered set.
    for pairs_to_try, min_seen_pairs, max_unseen, min_kept in passes:
        for pair in pairs_to_try:
            if pair in unseen or len(unseen) >= max_unseen:
                continue
            can_be_spared = all(
                seen_pairs_with[primitive] > min_seen_pairs[primitive]
                for primitive in primitives_of(pair)
            )
            if can_be_spared and (coverage is None or coverage.try_hide(pair, min_kept)):
                unseen[pair] = None
                seen_pairs_with.subtract(primitives_of(pair))
    return list(unseen)


def primitives_of(pair: Pair) -> tuple[Pair, Pair]:
    """Return a pair's attribute and object, as keys that cannot be confused with each other.

    The attribute "orange" differs from the object "orange", and from another column's "orange".

    Args:
        pair: A pair by name.

    Returns:
        ("attribute", name), followed by the column if the pair has one, and ("object", name).
    """
    return ("attribute", pair[0], *pair[2:]), ("object", pair[1])


def _seeded_hash(seed: int, *names: str) -> bytes:
    text = "\0".join((str(seed), *names))
    return hashlib.sha256(text.encode(errors="surrogateescape")).digest()


def hash_uniform(seed: int, *names: str) -> float:
    """Return a pseudo-random number that depends only on the arguments, on any machine.

    Args:
        seed: The split's seed.
        *names: What the number is drawn for, such as a pair's attribute and object.

    Returns:
        A uniformly distributed number that is at least 0 and less than 1.
    """
    return int.from_bytes(_seeded_hash(seed, *names)[:6]) / 2**48


def count_tolerance(wanted: int, total: int) -> int:
    """Return by how many items a random selection may miss its target before it is corrected.

    Args:
        wanted: The number of items that should be selected.
        total: The number of items that there are.

    Returns:
        A quarter of the smaller of the selected and the unselected part, rounded down.
    """
    return min(wanted, total - wanted) // 4
