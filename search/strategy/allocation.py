"""The division of a budget: between the search and its finalists, and among the search's rungs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from search.space import Space

# Below this budget there is no final selection, since more trials are worth more.
_MIN_BUDGET_FOR_SELECTION = 20
# From that budget on, this share of it goes to the final selection and the evaluation seeds.
FINALIST_SHARE = 0.25
# So much budget buys one evaluation seed of the winner, and one of the default configuration.
_BUDGET_PER_WINNER_SEED = 10
_BUDGET_PER_DEFAULT_SEED = 30
_MAX_WINNER_SEEDS = 5
# This is 16 candidates, halved four times. Each round leaves the workers of a cluster waiting.
_MAX_SELECTION_TRAININGS = 30
# More seeds than this in one round tell little that is new.
_MAX_SEEDS_PER_ROUND = 4
# So much budget buys one of the pair folds that calibrate the final model.
_BUDGET_PER_FOLD = 6
_MIN_BUDGET_FOR_FOLDS = 12
_MAX_FOLDS = 3
_BISECTION_STEPS = 16
# Without a budget, these are what `auto` means for `finalists.top` and `finalists.seeds`.
_CANDIDATES_WITHOUT_BUDGET = 3
_SEEDS_WITHOUT_BUDGET = 5


@dataclass(frozen=True)
class FinalistPlan:
    """The numbers of trainings that follow the search.

    Args:
        selection_seeds: The trainings of the final selection, over all its candidates and rounds.
        winner_seeds: The evaluation seeds of the winner.
        default_seeds: The evaluation seeds of the default configuration, besides trial 0.
        folds: The pair folds on which the winner is trained.
    """

    selection_seeds: int
    winner_seeds: int
    default_seeds: int
    folds: int = 0

    @property
    def total(self) -> int:
        """The number of all these trainings."""
        return self.selection_seeds + self.winner_seeds + self.default_seeds + self.folds

    @property
    def of_leaders(self) -> int:
        """The number of these trainings that cost what a leading trial's does."""
        return self.total - self.default_seeds

    def reduced_to(self, trainings: int) -> "FinalistPlan":
        """Return this plan with fewer trainings of the leaders, in about the same proportions.

        Args:
            trainings: The most that `of_leaders` may be.

        Returns:
            The reduced plan, in which the winner's evaluation seeds are the last to go.
        """
        if trainings >= self.of_leaders:
            return self
        selection = trainings * self.selection_seeds // self.of_leaders
        folds = trainings * self.folds // self.of_leaders
        seeds = min(trainings - selection - folds, self.winner_seeds)
        return FinalistPlan(selection if selection > 1 else 0, seeds, self.default_seeds, folds)


def plan_finalists(space: Space, budget: float) -> FinalistPlan:
    """Decide how many trainings are set aside to select the winner and to evaluate it.

    Args:
        space: Gives the keys `finalists` and `validation.folds`.
        budget: The whole budget in full trainings, or infinity if there is none.

    Returns:
        What those keys ask for, as far as the seeds fit in half of the budget, and the seeds and
        folds together in two thirds.
    """
    final_plan = _plan_seeds(space, budget)
    if not final_plan.winner_seeds:
        return final_plan
    folds = space.validation.folds
    if folds == "auto":
        has_folds = budget >= _MIN_BUDGET_FOR_FOLDS
        folds = int(min(budget / _BUDGET_PER_FOLD, _MAX_FOLDS)) if has_folds else 0
    affordable_folds = budget * 2 / 3 - final_plan.total
    return replace(final_plan, folds=int(max(min(folds, affordable_folds), 0)))


def candidate_count(space: Space, trainings: int) -> int:
    """Return how many of the leading trials enter the final selection.

    Args:
        space: Gives the key `finalists.top`.
        trainings: The number of trainings that the final selection has.

    Returns:
        The number of candidates. It is at least 1, and otherwise no more than `trainings`.
    """
    top = space.finalists.top
    if top == "auto":
        # A large selection keeps about half of its trainings for the later rounds.
        top = trainings if trainings < 5 else (min(trainings, _MAX_SELECTION_TRAININGS) + 2) // 2
    return min(top, trainings) or 1


def selection_rounds(candidates: int, trainings: int) -> Iterator[tuple[int, int]]:
    """Plan the rounds of successive halving in the final selection.

    The rounds end when one candidate is left, or when not every survivor can be trained once more.

    Args:
        candidates: The number of candidates in the first round.
        trainings: The number of trainings to share among all the rounds.

    Yields:
        For each round, how many selection seeds each of its candidates has by its end, and how many
        candidates survive it.
    """
    seed_count = 0
    round_count = math.ceil(math.log2(max(candidates, 1)))
    for rounds_left in range(round_count, 0, -1):
        if candidates > trainings:
            return
        new_seeds = min(max(1, trainings // (rounds_left * candidates)), _MAX_SEEDS_PER_ROUND)
        seed_count += new_seeds
        trainings -= new_seeds * candidates
        candidates = math.ceil(candidates / 2)
        yield seed_count, candidates


def _plan_seeds(space: Space, budget: float) -> FinalistPlan:
    """Return the plan for the final selection and the evaluation seeds, without any folds."""
    top, seeds = space.finalists.top, space.finalists.seeds
    if top == 0:
        return FinalistPlan(0, 0, 0)
    if budget == math.inf:
        top = _CANDIDATES_WITHOUT_BUDGET if top == "auto" else top
        seeds = _SEEDS_WITHOUT_BUDGET if seeds == "auto" else seeds
        return FinalistPlan(top if top > 1 else 0, seeds, seeds - 1)

    half_budget = int(budget / 2)
    if seeds == "auto":
        winner_seeds = min(int(budget / _BUDGET_PER_WINNER_SEED + 0.5), _MAX_WINNER_SEEDS)
        default_seeds = max(0, min(int(budget / _BUDGET_PER_DEFAULT_SEED), winner_seeds - 1))
    else:
        winner_seeds = min(seeds, half_budget)
        default_seeds = max(0, min(winner_seeds - 1, half_budget - winner_seeds))
    evaluation_seeds = winner_seeds + default_seeds

    if top != "auto":
        selection = min(top, half_budget - evaluation_seeds)
    elif budget >= _MIN_BUDGET_FOR_SELECTION:
        selection = min(int(budget * FINALIST_SHARE) - evaluation_seeds, _MAX_SELECTION_TRAININGS)
    else:
        selection = 0
    # A selection with a single training would have nothing to compare.
    return FinalistPlan(selection if selection > 1 else 0, winner_seeds, default_seeds)


def plan_rung_sizes(
    remaining: float,
    rung_costs: Sequence[float],
    shares: Sequence[float],
    granted: Sequence[int],
    max_trials: int,
) -> list[int]:
    """Decide how many trials reach each rung, so that they use up the remaining budget.

    Each sequence has an item for each rung, the lowest first. The end of training is the last rung.

    Args:
        remaining: The remaining budget in full trainings, or infinity if there is no budget.
        rung_costs: The cost of taking one trial to each rung from the one below.
        shares: The proportions that the rungs' sizes should roughly have.
        granted: How many trials have been started towards each rung already.
        max_trials: The most trials that there can be, including those.

    Returns:
        The size of each rung, which includes the granted trials and is never below their number.
    """
    if remaining == math.inf:
        # Without a budget, the number of trials sets the scale.
        return [
            max(round(max_trials * share), min(max_trials, 1), count)
            for share, count in zip(shares, granted, strict=True)
        ]

    # Only the default configuration can win unless one trial goes all the way, so every rung gets
    # one if that is affordable. It does not if that trial would be the only one, picked blindly.
    costs_and_counts = list(zip(rung_costs, granted, strict=True))
    cost_of_empty_rungs = sum(cost for cost, count in costs_and_counts if not count)
    whole_budget = remaining + sum(cost * count for cost, count in costs_and_counts)
    is_blind_pick = len(rung_costs) > 1 and whole_budget < 1.2 * sum(rung_costs)
    min_size = 1 if remaining >= cost_of_empty_rungs and not is_blind_pick else 0

    def sizes_at(scale: float, rung_count: int) -> list[int]:
        """Return the sizes of the lowest `rung_count` rungs, as their shares times `scale`."""
        wanted = (
            min(max_trials, max(round(scale * share), min_size)) for share in shares[:rung_count]
        )
        return [max(size, count) for size, count in zip(wanted, granted, strict=False)]

    def cost_of(sizes: list[int]) -> float:
        rungs = zip(sizes, granted, rung_costs, strict=False)
        return sum((size - count) * cost for size, count, cost in rungs)

    # The sizes are fixed from the top down, so that what an expensive rung cannot use goes to the
    # cheaper ones below. For each, a bisection finds the largest affordable log(1 + scale).
    rung_sizes: list[int] = []
    for rung in reversed(range(len(rung_costs))):
        low, high = 0.0, math.log((max_trials + 1) / shares[rung] + 1)
        for _ in range(_BISECTION_STEPS):
            middle = (low + high) / 2
            if cost_of(sizes_at(math.expm1(middle), rung + 1)) <= remaining + 1e-9:
                low = middle
            else:
                high = middle
        rung_size = sizes_at(math.expm1(low), rung + 1)[-1]
        remaining -= (rung_size - granted[rung]) * rung_costs[rung]
        rung_sizes.insert(0, rung_size)
        min_size = rung_size  # No rung may be smaller than the one above it.
    return rung_sizes
