"""What a search expects to train, and how long that should take. Loads no Optuna."""

import math
import operator
from dataclasses import dataclass, replace

from search.space.portfolio import configuration
from search.state.cost import (
    START_COST,
    committed,
    cost,
    price,
    seconds_left,
    total_budget,
    training_seconds,
)
from search.state.ranking import missing_trainings
from search.state.records import Run, Trial
from search.strategy.allocation import FinalistPlan, plan_finalists
from search.strategy.asha import PromotionAsha
from search.strategy.pricing import Pricing


@dataclass(frozen=True)
class SearchPlan:
    """quotas: how many trials beside the priors reach each level.

    search: the full trainings that they, the priors and the portfolio cost.
    portfolio: the entries that fit, as priced trials.
    """

    quotas: list[int]
    search: float
    final: FinalistPlan
    portfolio: list[Trial]

    @property
    def total(self) -> float:
        return self.search + self.final.total


def first_plan(run: Run, configurations: int, budget: float | None = None) -> SearchPlan:
    """configurations: how many the space has. budget: for one in wall time, what it buys."""
    budget = budget or (math.inf if run.space.budget is None else total_budget(run) or 0)
    trials, asha = min(configurations, run.space.run_cap), PromotionAsha(run)
    final = plan_finalists(run.space, budget)
    if trials == 1:  # nothing is chosen, so the priors' own seed measures them too
        final = FinalistPlan(0, max(final.winner - 1, 0), 0, final.folds)
    remaining = budget - 1 - final.total * (1 + START_COST)
    portfolio = _affordable_portfolio(run, remaining)[: trials - 1]
    listed = sum(price(trial, run.space) + trial.features for trial in portfolio)
    quotas, _ = asha.quotas(remaining - listed, trials - 1 - len(portfolio))
    return SearchPlan(
        quotas, 1 + listed + sum(map(operator.mul, quotas, asha.prices)), final, portfolio
    )


def _affordable_portfolio(run: Run, remaining: float) -> list[Trial]:
    """An entry that builds on the best trial is priced on the default's backbone."""
    if not run.space.portfolio:
        return []
    planned = replace(run, trials=[Trial(0, run.space.default_params())])
    pricing = Pricing(planned)
    for entry in run.space.portfolio:
        trial = pricing.priced(Trial(0, configuration(run.space, entry)))
        whole = price(trial, run.space) + trial.features
        is_new = all(trial.params != other.params for other in planned.trials)
        if is_new and whole <= remaining and pricing.could_be_delivered(trial.params):
            planned.trials.append(trial)
            remaining -= whole
    return planned.trials[1:]


def trainings_to_go(run: Run) -> float:
    known = committed(run.trials, run.space) + len(missing_trainings(run))
    planned = 0 if run.decision else total_budget(run) or first_plan(run, run.space.run_cap).total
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
