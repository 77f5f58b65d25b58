"""Forecasts of what a search will train, and of how long that will take.

They are only shown to the user: the scheduler does not follow them. This module imports no Optuna.
"""

import math
import operator
from dataclasses import dataclass, replace

from search.space.portfolio import entry_configuration
from search.state.cost import (
    START_COST,
    committed_cost,
    cost,
    full_training_cost,
    seconds_left,
    seconds_per_training,
    total_budget,
)
from search.state.ranking import missing_trainings
from search.state.records import Run, Trial
from search.strategy.allocation import FinalistPlan, plan_finalists
from search.strategy.asha import PromotionAsha
from search.strategy.pricing import Pricing


@dataclass(frozen=True)
class SearchPlan:
    """The expected division of a search's budget.

    Args:
        rung_sizes: How many of the sampler's trials reach each rung and, last, the end.
        search: What they cost with the default configuration and the portfolio, in full trainings.
        final: The trainings that follow the search.
        portfolio: The entries of the portfolio that fit the budget, as priced trials.
    """

    rung_sizes: list[int]
    search: float
    final: FinalistPlan
    portfolio: list[Trial]

    @property
    def total(self) -> float:
        """The cost of the whole plan in full trainings, with each finalist counted as one."""
        return self.search + self.final.total


def forecast_search(run: Run, configurations: int, budget: float | None = None) -> SearchPlan:
    """Forecast how a search divides its whole budget, as seen before its first trial.

    Args:
        run: The search. Any trials that it has are ignored.
        configurations: How many configurations the space has.
        budget: For a budget in wall time, the full trainings that it buys. With None, the run's own
            budget or its last estimate is used.

    Returns:
        The plan.
    """
    if not budget:
        budget = math.inf if run.space.budget is None else (total_budget(run) or 0)
    max_trials = min(configurations, run.space.run_cap)
    asha = PromotionAsha(run)
    final_plan = plan_finalists(run.space, budget)
    if max_trials == 1:
        # Nothing is chosen, so the first seed of the default configuration measures it too.
        final_plan = FinalistPlan(0, max(final_plan.winner_seeds - 1, 0), 0, final_plan.folds)
    remaining = budget - 1 - final_plan.total * (1 + START_COST)
    portfolio = _affordable_portfolio(run, remaining)[: max_trials - 1]
    portfolio_cost = sum(
        full_training_cost(trial, run.space) + trial.features for trial in portfolio
    )
    rung_sizes, _ = asha.rung_sizes(remaining - portfolio_cost, max_trials - 1 - len(portfolio))
    sampling_cost = sum(map(operator.mul, rung_sizes, asha.rung_costs))
    return SearchPlan(rung_sizes, 1 + portfolio_cost + sampling_cost, final_plan, portfolio)


def _affordable_portfolio(run: Run, remaining: float) -> list[Trial]:
    """Return a priced trial for each entry of the portfolio that fits the remaining budget.

    An entry that builds on the best trial is priced on the default configuration's backbone.
    """
    if not run.space.portfolio:
        return []
    planned_run = replace(run, trials=[Trial(0, run.space.default_params())])
    pricing = Pricing(planned_run)
    for entry in run.space.portfolio:
        trial = pricing.assign_price(Trial(0, entry_configuration(run.space, entry)))
        trial_cost = full_training_cost(trial, run.space) + trial.features
        is_new = all(trial.params != other.params for other in planned_run.trials)
        if is_new and trial_cost <= remaining and pricing.may_meet_limits(trial.params):
            planned_run.trials.append(trial)
            remaining -= trial_cost
    return planned_run.trials[1:]


def estimate_trainings_left(run: Run) -> float:
    """Estimate how much a search has yet to train.

    Args:
        run: The search.

    Returns:
        The cost in full trainings: the rest of its budget or plan or, once the winner is chosen,
        what the finalists still need.
    """
    committed = committed_cost(run.trials, run.space) + len(missing_trainings(run))
    planned: float = 0
    if not run.decision:
        planned = total_budget(run) or forecast_search(run, run.space.run_cap).total
    return max(committed, planned) - cost(run).spent


def estimate_seconds_left(run: Run) -> float | None:
    """Estimate the wall time until a search ends, at the concurrency of its last launch.

    Args:
        run: The search.

    Returns:
        The time in seconds, which for a budget in wall time is what is left of it. Otherwise it is
        None until a training has shown its speed.
    """
    budget_seconds = seconds_left(run)
    if budget_seconds is not None:
        return max(budget_seconds, 0)
    worker_seconds = seconds_per_training(run)
    if worker_seconds is None:
        return None
    wall_seconds = worker_seconds / (run.launches[-1].concurrency if run.launches else 1)
    until_max_hours = max((run.space.max_hours or math.inf) - run.hours, 0) * 3600
    # The finalists are still trained after `max_hours`.
    finalist_seconds = forecast_search(run, 2).final.total * wall_seconds
    return min(estimate_trainings_left(run) * wall_seconds, until_max_hours + finalist_seconds)
