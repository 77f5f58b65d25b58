"""What a search expects to train, and how long that should take. Loads no Optuna."""

import math
import operator
from dataclasses import dataclass

from search.state.cost import START, allowance, committed, cost, seconds_left, training_seconds
from search.state.ranking import missing_seeds
from search.state.records import Run
from search.strategy.promotion import Ladder
from search.strategy.quotas import Final, plan_final, race_size


@dataclass(frozen=True)
class Plan:
    """quotas: how many trials beside the priors reach each level.

    search: the full trainings that they and the priors cost.
    """

    quotas: list[int]
    search: float
    final: Final

    @property
    def total(self) -> float:
        return self.search + self.final.total


def first_plan(run: Run, configurations: int, budget: float | None = None) -> Plan:
    """configurations: how many the space has. budget: for one in wall time, what it buys."""
    budget = budget or (math.inf if run.space.budget is None else allowance(run) or 0)
    trials, ladder = min(configurations, run.space.run_cap), Ladder(run)
    final = plan_final(run.space, budget)
    if trials == 1:  # nothing is chosen, so the priors' own seed measures them too
        final = Final(race_size(run.space, 0, final.race), max(final.winner - 1, 0), 0)
    quotas, _ = ladder.quotas(budget - 1 - final.total * (1 + START), trials - 1)
    return Plan(quotas, 1 + sum(map(operator.mul, quotas, ladder.prices)), final)


def trainings_to_go(run: Run) -> float:
    known = committed(run.trials, run.space) + len(missing_seeds(run))
    planned = 0 if run.decision else allowance(run) or first_plan(run, run.space.run_cap).total
    return max(known, planned) - cost(run).spent


def seconds_to_go(run: Run) -> float | None:
    """None until a training has shown its speed."""
    if (left := seconds_left(run)) is not None:
        return max(left, 0)
    if (whole := training_seconds(run)) is None:
        return None
    each = whole / (run.launches[-1].concurrency if run.launches else 1)
    allowed = max((run.space.max_hours or math.inf) - run.hours, 0) * 3600
    return min(trainings_to_go(run) * each, allowed + first_plan(run, 2).final.total * each)
