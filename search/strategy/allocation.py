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
# Budget for each fold that calibrates the final model, from the least budget that has any.
_PER_FOLD, _FOLDS_FROM, _MOST_FOLDS = 6, 12, 3
_BISECTIONS = 16
# What `auto` means without a budget.
_TOP, _SEEDS = 3, 5


@dataclass(frozen=True)
class FinalistPlan:
    """Trainings for the race, then on fresh seeds of its winner and the priors, and on folds."""

    race: int
    winner: int
    priors: int
    folds: int = 0

    @property
    def total(self) -> int:
        return self.race + self.winner + self.priors + self.folds


def plan_finalists(space: Space, budget: float) -> FinalistPlan:
    """Return what `finalists` asks for, within half of the budget, or with folds two thirds."""
    final, folds = _plan_seeds(space, budget), space.validation.folds
    if not final.winner:
        return final
    if folds == "auto":
        folds = int(min(budget / _PER_FOLD, _MOST_FOLDS)) if budget >= _FOLDS_FROM else 0
    return replace(final, folds=int(max(min(folds, budget * 2 / 3 - final.total), 0)))


def candidate_count(space: Space, size: int) -> int:
    """Return how many leaders enter a race of that many trainings."""
    top = space.finalists.top
    if top == "auto":  # a large race keeps about half of its trainings for later rounds
        top = size if size < 5 else (min(size, _LARGEST_RACE) + 2) // 2
    return min(top, size) or 1


def rounds(entered: int, size: int) -> Iterator[tuple[int, int]]:
    """Yield for each round how many trainings an entrant has by its end, and how many stay."""
    count = 0
    for left in range(math.ceil(math.log2(max(entered, 1))), 0, -1):
        if entered > size:
            return
        more = min(max(1, size // (left * entered)), _MOST_SEEDS_A_ROUND)
        count, size = count + more, size - more * entered
        entered = math.ceil(entered / 2)
        yield count, entered


def _plan_seeds(space: Space, budget: float) -> FinalistPlan:
    top, seeds = space.finalists.top, space.finalists.seeds
    if top == 0:
        return FinalistPlan(0, 0, 0)
    if budget == math.inf:
        top, seeds = _TOP if top == "auto" else top, _SEEDS if seeds == "auto" else seeds
        return FinalistPlan(top if top > 1 else 0, seeds, seeds - 1)
    room = int(budget / 2)
    if seeds == "auto":
        winner = min(int(budget / _PER_SEED + 0.5), _MOST_SEEDS)
        priors = max(0, min(int(budget / _PER_PRIORS_SEED), winner - 1))
    else:
        winner = min(seeds, room)
        priors = max(0, min(winner - 1, room - winner))
    race = int(budget * FINAL_SHARE) - winner - priors if budget >= _RACE_FROM else 0
    race = min(race, _LARGEST_RACE) if top == "auto" else min(top, room - winner - priors)
    return FinalistPlan(race if race > 1 else 0, winner, priors)


def plan_rung_sizes(
    remaining: float,
    prices: Sequence[float],
    shares: Sequence[float],
    have: Sequence[int],
    most: int,
) -> list[int]:
    """How many trials reach each level, in about the proportions of `shares`.

    remaining: what is left. prices: of taking a trial to a level from the one below.
    have: how many have been granted each level. most: how many trials there can be.
    """
    if remaining == math.inf:  # so the number of trials sets the scale
        return [max(round(most * s), min(most, 1), n) for s, n in zip(shares, have, strict=True)]
    # Nothing but the priors can win unless one trial goes all the way.
    levels_held = list(zip(prices, have, strict=True))
    least = int(remaining >= sum(p for p, count in levels_held if not count))
    if len(prices) > 1 and remaining + sum(p * count for p, count in levels_held) < 1.2 * sum(
        prices
    ):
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
            fits = price(counts(math.expm1(middle), levels)) <= remaining + 1e-9
            low, high = (middle, high) if fits else (low, middle)
        least = counts(math.expm1(low), levels)[-1]
        remaining -= (least - have[levels - 1]) * prices[levels - 1]
        quotas.insert(0, least)
    return quotas
