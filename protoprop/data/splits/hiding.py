"""Which pairs to keep from training, so that every attribute and object can still be learned."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, TypeVar

from protoprop.data.labels import Pair

_P = TypeVar("_P", bound=Hashable)
# Of an attribute's or an object's images. The second is for a group that would hide too little.
KEPT, KEPT_IN_NEED = 0.3, 0.1


class Stock(Generic[_P]):
    """The images that are left to train on, where one image has several pairs.

    Hiding a pair then costs other pairs their images too: "casual sandals" are nearly all sandals,
    of every colour. So each attribute and object must keep some share of its images.
    """

    def __init__(
        self, images: Sequence[Sequence[_P]], ends: Callable[[_P], Iterable[Hashable]]
    ) -> None:
        """images: each one's pairs. ends: a pair's attribute and object."""
        self._rows: dict[_P, set[int]] = defaultdict(set)
        self._ends: list[set[Hashable]] = []
        for row, pairs in enumerate(images if any(len(own) > 1 for own in images) else ()):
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


def share_of_each(share: float, groups: int) -> float:
    """The share in each of independent groups at which `share` of the images is hit in any."""
    return share if groups == 1 else 1 - (1 - share) ** (1 / groups)


def hide_in_groups(
    images: Sequence[Sequence[Pair]], share: float, seed: int, *, stable: bool = False
) -> list[list[Pair]]:
    """Each group's unseen pairs. images: each one's pairs."""
    groups: dict[Pair, set[Pair]] = defaultdict(set)
    for pair in set().union(*images):
        groups[pair[2:]].add(pair)
    stock, share = Stock(images, _ends), share_of_each(share, len(groups))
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
    stock: Stock[Pair] | None = None,
    least: int = 1,
) -> list[Pair]:
    """About `share` of the pairs, spread evenly, leaving every attribute and object a seen pair.

    stable: those whose draw is under `share`, as far as that is about as many and as even.
    stock: has the last word on each.
    """
    order = sorted(pairs, key=lambda pair: _rank(seed, *pair))
    wanted = max(least, round(share * len(order)))
    left = Counter(primitive for pair in order for primitive in _ends(pair))
    fair = {primitive: max(1, round((1 - share) * count)) for primitive, count in left.items()}
    rounds = [(order, fair, wanted), (order, dict.fromkeys(fair, 1), wanted)]
    if stable:
        drawn = [pair for pair in order if draw(seed, *pair) < share]
        loose = {primitive: max(1, count // 2) for primitive, count in fair.items()}
        more = slack(wanted, len(order))
        rounds = [(drawn, loose, wanted + more), *((order, f, n - more) for _, f, n in rounds)]
    unseen: dict[Pair, None] = {}
    last = order, dict.fromkeys(fair, 1), least
    for (candidates, floor, most), kept in [*((r, KEPT) for r in rounds), (last, KEPT_IN_NEED)]:
        for pair in candidates:
            spare = all(left[primitive] > floor[primitive] for primitive in _ends(pair))
            spare = spare and pair not in unseen and len(unseen) < most
            if spare and (not stock or stock.spares(pair, kept)):
                unseen[pair] = None
                left.subtract(_ends(pair))
    return list(unseen)


def _ends(pair: Pair) -> tuple[Pair, Pair]:
    """The attribute "orange" differs from the object "orange", and from another group's."""
    return ("attribute", pair[0], *pair[2:]), ("object", pair[1])


def _rank(seed: int, *names: str) -> bytes:
    text = "\0".join((str(seed), *names))
    return hashlib.sha256(text.encode(errors="surrogateescape")).digest()


def draw(seed: int, *names: str) -> float:
    """A chance from 0 to 1 that depends on nothing else."""
    return int.from_bytes(_rank(seed, *names)[:6]) / 2**48


def slack(wanted: int, total: int) -> int:
    """How far the draws may miss `wanted` of `total` before they are overruled."""
    return min(wanted, total - wanted) // 4
