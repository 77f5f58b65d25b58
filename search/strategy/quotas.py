"""How a budget is divided: between the search and its final, and among the search's rungs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from search.space import Space

# From this budget on, this share of it goes to the final. Below it, more trials are worth more.
_RACE_FROM, FINAL_SHARE = 20, 0.25
# Budget for each seed that measures the winner, and for each further seed of the priors.
_PER_SEED, _PER_PRIORS_SEED, _MOST_SEEDS = 10, 30, 5
# Sixteen leaders, halved four times. Each round leaves the workers of a cluster waiting.
_LARGEST_RACE = 30
# More seeds than this in one round tell little that is new.
_MOST_SEEDS_A_ROUND = 4
# Folds tell more than seeds do, so a race on them starts sooner and takes more.
_FOLDS_FROM, _FOLDS_SHARE, _LARGEST_FOLD_RACE = 12, 0.45, 40
# Trainings in the race for each rival of the priors; and the most folds, with rivals and without.
_PER_RIVAL, _MOST_FOLDS, _MOST_FOLDS_ALONE = 4, 10, 3
_BISECTIONS = 16
# What `auto` means without a budget.
_TOP, _SEEDS = 3, 5


@dataclass(frozen=True)
class Final:
    """Trainings for the race, then on fresh seeds to measure its winner and the priors."""

    race: int
    winner: int
    priors: int

    @property
    def total(self) -> int:
        return self.race + self.winner + self.priors


def plan_final(space: Space, budget: float) -> Final:
    """What `finalists` asks for is granted as far as it fits in half of the budget, or with
    folds in two thirds."""
    final, folds, top = _plan_seeds(space, budget), space.validation.folds, space.finalists.top
    if not (folds and final.winner):
        return final
    rivals = top if top != "auto" else _TOP if budget == math.inf else None
    if folds != "auto":
        wanted = folds * (1 + (rivals or 1))
    else:
        wanted = _PER_RIVAL * rivals + 2 if rivals else 0
    if budget < math.inf:
        share = int(budget * _FOLDS_SHARE) if budget >= _FOLDS_FROM and not rivals else 0
        room = int(budget * 2 / 3) - final.winner - final.priors
        wanted = min(max(wanted, min(share, _LARGEST_FOLD_RACE)), room)
    return replace(final, race=wanted if wanted > 1 else 0)


def entrants(space: Space, size: int) -> int:
    """The leaders in a race of that many trainings. On folds, the priors come on top."""
    top = space.finalists.top
    if folds := space.validation.folds:
        most = min(size, _LARGEST_FOLD_RACE) // _PER_RIVAL if top == "auto" else top
        if folds != "auto" and top == "auto":  # the last two's folds come first
            most = min(most, 1 + (size - 2 * folds) // _PER_RIVAL)
        return max(1, min(most, size // 2 - 1))
    if top == "auto":  # a large race keeps about half of its trainings for later rounds
        top = size if size < 5 else (min(size, _LARGEST_RACE) + 2) // 2
    return min(top, size) or 1


def rounds(space: Space, rivals: int, pinned: int, size: int) -> Iterator[tuple[int, int]]:
    """For each round: the trainings that each entrant has had by its end, and how many rivals stay.

    pinned: 1 if the priors stay to the end, beside the rivals.
    """
    folds, count = space.validation.folds, 0
    most = folds if folds != "auto" else _MOST_FOLDS if rivals else _MOST_FOLDS_ALONE
    # On folds the last one standing gets a round too, which measures it and calibrates best/.
    stages = math.ceil(math.log2(max(rivals, 1))) + bool(folds)
    for left in range(stages, 0, -1):
        if not 0 < rivals + pinned <= size:
            return
        more = max(1, size // (left * (rivals + pinned)))
        more = min(more, most - count if folds else _MOST_SEEDS_A_ROUND)
        count, size = count + more, size - more * (rivals + pinned)
        yield count, (rivals := math.ceil(rivals / 2))


def race_size(space: Space, rivals: int, size: int) -> int:
    """How many of `size` trainings a race of the priors and so many rivals uses."""
    used = before = 0
    for count, kept in rounds(space, rivals, 1, size):
        used, before, rivals = used + (count - before) * (rivals + 1), count, kept
    return used


def _plan_seeds(space: Space, budget: float) -> Final:
    top, seeds = space.finalists.top, space.finalists.seeds
    if top == 0:
        return Final(0, 0, 0)
    if budget == math.inf:
        top, seeds = _TOP if top == "auto" else top, _SEEDS if seeds == "auto" else seeds
        return Final(top if top > 1 else 0, seeds, seeds - 1)
    room = int(budget / 2)
    if seeds == "auto":
        winner = min(int(budget / _PER_SEED + 0.5), _MOST_SEEDS)
        priors = max(0, min(int(budget / _PER_PRIORS_SEED), winner - 1))
    else:
        winner = min(seeds, room)
        priors = max(0, min(winner - 1, room - winner))
    race = int(budget * FINAL_SHARE) - winner - priors if budget >= _RACE_FROM else 0
    race = min(race, _LARGEST_RACE) if top == "auto" else min(top, room - winner - priors)
    return Final(race if race > 1 else 0, winner, priors)


def plan_quotas(
    money: float, prices: Sequence[float], shares: Sequence[float], have: Sequence[int], most: int
) -> list[int]:
    """How many trials reach each level, in about the proportions of `shares`.

    money: what is left. prices: of taking a trial to a level from the one below.
    have: how many have been granted each level. most: how many trials there can be.
    """
    if money == math.inf:  # so the number of trials sets the scale
        return [max(round(most * s), min(most, 1), n) for s, n in zip(shares, have, strict=True)]
    # Nothing but the priors can win unless one trial goes all the way.
    levels_held = list(zip(prices, have, strict=True))
    least = int(money >= sum(p for p, count in levels_held if not count))
    if len(prices) > 1 and money + sum(p * count for p, count in levels_held) < 1.2 * sum(prices):
        least = 0  # it would be one blind pick

    def counts(scale: float, levels: int) -> list[int]:
        wanted = (min(most, max(round(scale * share), least)) for share in shares[:levels])
        return [max(pair) for pair in zip(wanted, have, strict=False)]

    def price(quotas: list[int]) -> float:
        return sum((q - count) * p for q, count, p in zip(quotas, have, prices, strict=False))

    # From the top down, so that what a dear level cannot use goes to the cheaper ones below.
    quotas: list[int] = []
    for levels in range(len(prices), 0, -1):
        low, high = 0.0, math.log((most + 1) / shares[levels - 1] + 1)
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            fits = price(counts(math.expm1(middle), levels)) <= money + 1e-9
            low, high = (middle, high) if fits else (low, middle)
        least = counts(math.expm1(low), levels)[-1]
        money -= (least - have[levels - 1]) * prices[levels - 1]
        quotas.insert(0, least)
    return quotas
