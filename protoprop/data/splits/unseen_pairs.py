"""Which pairs to keep from training, so that every attribute and object can still be learned."""

import hashlib
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Generic, TypeVar

from protoprop.data.labels import Pair
from protoprop.data.splits.duplicates import connected_components
from protoprop.support.errors import FieldError

_P = TypeVar("_P", bound=Hashable)
# Of an attribute's or an object's images. The second is for a group that would hide too little.
KEPT, KEPT_IN_NEED = 0.3, 0.1


def unseen_percent(split: str) -> int:
    """40 for "4:6"."""
    match = re.fullmatch(r"\s*([1-9]\d{0,2})\s*:\s*([1-9]\d{0,2})\s*", split)
    if not match:
        raise FieldError("split", f"split cannot be {split!r}. Give unseen:seen, such as 4:6.")
    unseen, seen = map(int, match.groups())
    return round(100 * unseen / (unseen + seen))


class TrainingCoverage(Generic[_P]):
    """The images that are left to train on, where one image has several pairs.

    Hiding a pair then costs other pairs their images too: "casual sandals" are nearly all sandals,
    of every colour. So each attribute and object must keep some share of its images.
    """

    def __init__(
        self,
        images: Sequence[Sequence[_P]],
        ends: Callable[[_P], Iterable[Hashable]],
        always: bool = False,
    ) -> None:
        """images: each one's pairs. ends: a pair's attribute and object.

        always: keep that share even where each image has one pair.
        """
        self._rows: dict[_P, set[int]] = defaultdict(set)
        self._ends: list[set[Hashable]] = []
        for row, pairs in enumerate(
            images if always or any(len(own) > 1 for own in images) else ()
        ):
            self._ends.append({end for pair in pairs for end in ends(pair)})
            for pair in pairs:
                self._rows[pair].add(row)
        self._left = Counter(end for own in self._ends for end in own)
        self._whole = self._left.copy()
        self._gone: set[int] = set()

    def spares(self, pair: _P, kept: float, most: float = 1.0) -> bool:
        """Gives up the pair's images if it can. most: the share of all images that may be gone."""
        rows = self._rows[pair] - self._gone
        if len(self._gone) + len(rows) > most * len(self._ends):
            return False
        lost = Counter(end for row in rows for end in self._ends[row])
        if any(self._left[end] - n < kept * self._whole[end] for end, n in lost.items()):
            return False
        self._left.subtract(lost)
        self._gone |= rows
        return True


class ConnectedCoverage(TrainingCoverage[Pair]):
    """A stock that also keeps training's pairs linked, and bounds the images that are hidden.

    Args:
        images: Each image's pairs.
        most: The share of all images that the hidden pairs may take.
    """

    def __init__(self, images: Sequence[Sequence[Pair]], most: float) -> None:
        super().__init__(images, primitives_of, always=True)
        self._most = most
        self._neighbours: dict[Pair, set[Pair]] = defaultdict(set)
        for attribute, obj in map(primitives_of, set().union(*images)):
            self._neighbours[attribute].add(obj)
            self._neighbours[obj].add(attribute)

    def spares(self, pair: Pair, kept: float, most: float = 1.0) -> bool:
        """Give up the pair, if training can do without it, and return whether it could."""
        attribute, obj = primitives_of(pair)
        # A table that can hide nothing else may lose more, but never the link.
        most = min(most, self._most if kept == KEPT else (1 + self._most) / 2)
        if not self._has_detour(attribute, obj) or not super().spares(pair, kept, most):
            return False
        self._neighbours[attribute].remove(obj)
        self._neighbours[obj].remove(attribute)
        return True

    def _has_detour(self, attribute: Pair, obj: Pair) -> bool:
        """Return whether other seen pairs of the attribute's column lead to the object."""
        reached, waiting = {attribute, obj}, deque([attribute])
        while waiting:
            node = waiting.popleft()
            if node != attribute and obj in self._neighbours[node]:
                return True
            for neighbour in self._neighbours[node] - reached:
                if neighbour[0] == "object" or neighbour[2:] == attribute[2:]:
                    reached.add(neighbour)
                    waiting.append(neighbour)
        return False


def count_components(pairs: Iterable[Pair], primitives: Collection[Pair]) -> int:
    """Return into how many unlinked parts the attributes and objects fall, given these pairs."""
    places = {primitive: place for place, primitive in enumerate(primitives)}
    links = ((places[attribute], places[obj]) for attribute, obj in map(primitives_of, pairs))
    return len(set(connected_components(len(places), links)))


def halve_pairs(unseen: list[Pair], seed: int) -> tuple[list[Pair], list[Pair]]:
    """Return validation's unseen pairs and the test's, about half each."""
    draws = {pair: hash_uniform(seed, "side", *pair) for pair in unseen}
    order = sorted(unseen, key=draws.__getitem__)
    cut = about_half(sum(own < 0.5 for own in draws.values()), len(order))
    return order[:cut], order[cut:]


def about_half(drawn: int, total: int) -> int:
    """Return `drawn`, or the nearest count to it that is about half of `total`."""
    least = total // 2 - count_tolerance(total // 2, total)
    return min(max(drawn, least), total - least)


def share_per_column(share: float, column_count: int) -> float:
    """The share in each of independent groups at which `share` of the images is hit in any."""
    return share if column_count == 1 else 1 - (1 - share) ** (1 / column_count)


def choose_unseen_by_column(
    images: Sequence[Sequence[Pair]],
    share: float,
    seed: int,
    *,
    stable: bool = False,
    stock: TrainingCoverage[Pair] | None = None,
) -> list[list[Pair]]:
    """Each group's unseen pairs. images: each one's pairs. stock: has the last word on each."""
    groups: dict[Pair, set[Pair]] = defaultdict(set)
    for pair in set().union(*images):
        groups[pair[2:]].add(pair)
    stock, share = (
        stock or TrainingCoverage(images, primitives_of),
        share_per_column(share, len(groups)),
    )
    # The smallest group has the fewest to choose from. Each gets two, for validation and test.
    return [
        choose_unseen(own, share, seed, stable, stock, least=min(len(groups), 2))
        for _, own in sorted(groups.items(), key=lambda item: (len(item[1]), item[0]))
    ]


def choose_unseen(
    pairs: Iterable[Pair],
    share: float,
    seed: int,
    stable: bool = False,
    stock: TrainingCoverage[Pair] | None = None,
    least: int = 1,
) -> list[Pair]:
    """About `share` of the pairs, spread evenly, leaving every attribute and object a seen pair.

    stable: those whose draw is under `share`, as far as that is about as many and as even.
    stock: has the last word on each.
    """
    order = sorted(pairs, key=lambda pair: _rank(seed, *pair))
    wanted = max(least, round(share * len(order)))
    left = Counter(primitive for pair in order for primitive in primitives_of(pair))
    fair = {primitive: max(1, round((1 - share) * count)) for primitive, count in left.items()}
    rounds = [(order, fair, wanted), (order, dict.fromkeys(fair, 1), wanted)]
    if stable:
        drawn = [pair for pair in order if hash_uniform(seed, *pair) < share]
        loose = {primitive: max(1, count // 2) for primitive, count in fair.items()}
        more = count_tolerance(wanted, len(order))
        rounds = [(drawn, loose, wanted + more), *((order, f, n - more) for _, f, n in rounds)]
    unseen: dict[Pair, None] = {}
    last = order, dict.fromkeys(fair, 1), least
    for (candidates, floor, most), kept in [*((r, KEPT) for r in rounds), (last, KEPT_IN_NEED)]:
        for pair in candidates:
            spare = all(left[primitive] > floor[primitive] for primitive in primitives_of(pair))
            spare = spare and pair not in unseen and len(unseen) < most
            if spare and (not stock or stock.spares(pair, kept)):
                unseen[pair] = None
                left.subtract(primitives_of(pair))
    return list(unseen)


def primitives_of(pair: Pair) -> tuple[Pair, Pair]:
    """The attribute "orange" differs from the object "orange", and from another group's."""
    return ("attribute", pair[0], *pair[2:]), ("object", pair[1])


def _rank(seed: int, *names: str) -> bytes:
    text = "\0".join((str(seed), *names))
    return hashlib.sha256(text.encode(errors="surrogateescape")).digest()


def hash_uniform(seed: int, *names: str) -> float:
    """A chance from 0 to 1 that depends on nothing else."""
    return int.from_bytes(_rank(seed, *names)[:6]) / 2**48


def count_tolerance(wanted: int, total: int) -> int:
    """How far the draws may miss `wanted` of `total` before they are overruled."""
    return min(wanted, total - wanted) // 4
