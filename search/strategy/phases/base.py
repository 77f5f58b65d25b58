"""The base class of the phases, with the estimates of cost that several of them need."""

import heapq
import math

from search.space import Params
from search.state.cost import START_COST, committed_cost, full_epochs
from search.state.ranking import leaderboard, next_seed
from search.state.records import Role, Run, Trial
from search.strategy.actions import Action
from search.strategy.allocation import FINALIST_SHARE, FinalistPlan, candidate_count
from search.strategy.budget import Budget, TimeBudget
from search.strategy.pricing import Pricing

# At most so many frozen backbones count as leading. A cheap but poor one is not worth building on.
_MAX_LEADING_BACKBONES = 3


class Phase:
    """One part of a search. A subclass implements `next_actions`.

    All costs are in full trainings of the default configuration.

    Args:
        run: The search, which a phase only reads.
        budget: What the search may spend.
        pricing: What its configurations cost.
    """

    def __init__(self, run: Run, budget: Budget, pricing: Pricing) -> None:
        self.run = run
        self.space = run.space
        self.budget = budget
        self.pricing = pricing

    def next_actions(self) -> list[Action]:
        """Return what to do with a free worker, or an empty list to leave it to the next phase.

        The actions are applied in order before any phase is asked again. They start at most one
        trial, and that action comes last. The answer must follow from the run's records, since a
        resumed search has new phases.
        """
        raise NotImplementedError

    def new_entry_trial(self, index: int, params: Params) -> Trial:
        """Create a trial that trains an entry of the portfolio.

        Args:
            index: The entry's place in the portfolio.
            params: Its whole configuration.

        Returns:
            The trial with its price set. It is not yet added to the run.
        """
        trial = Trial(0, params, self.space.seed, role=Role.PORTFOLIO, entry=index)
        return self.pricing.assign_price(trial)

    def new_finalist(self, source: Trial, role: Role) -> Trial:
        """Create a trial that trains a search trial's configuration again, on a fresh seed.

        Args:
            source: The search trial.
            role: The new trial's role. With `Role.FOLD`, it gets the first fold that is unused.

        Returns:
            The trial with its price set. It is not yet added to the run.
        """
        seed = next_seed(self.run, source.number)
        trial = Trial(0, source.params, seed=seed, source=source.number, role=role)
        if role == Role.FOLD:
            used_folds = {repeat.fold for repeat in self.run.repeats(source.number, role)}
            trial.fold = min(set(range(len(used_folds) + 1)) - used_folds)
        return self.pricing.assign_price(trial)

    def eligible_leaders(self) -> list[Trial]:
        """Return the leaderboard without the trials that `limits` rules out, unless that is all."""
        leaders = leaderboard(self.run)
        if not (self.space.limits.latency_ms or self.space.limits.size_mb):
            return leaders
        eligible = [trial for trial in leaders if self.pricing.may_meet_limits(trial.params)]
        return eligible or leaders

    def leading_backbones(self) -> list[Params]:
        """Return the best configuration on each leading frozen backbone, best first.

        The better half of those that have a score are leading, up to three.
        """
        by_feature_set: dict[object, Params] = {}
        for trial in leaderboard(self.run):
            feature_set = self.pricing.estimate_trial(trial).feature_set
            if trial.is_search_trial and feature_set:
                by_feature_set.setdefault(feature_set, trial.params)
        count = min(math.ceil(len(by_feature_set) / 2), _MAX_LEADING_BACKBONES)
        return list(by_feature_set.values())[:count]

    def finalist_plan(self) -> FinalistPlan:
        """Return the budget's plan for the finalists, with fewer trainings if the leader is dear.

        The budget plans for trainings of the default configuration. As many fine-tunings would
        leave nothing for the search, so they get the finalists' share of the budget and no more.
        """
        budget = self.budget
        final_plan = budget.finalist_plan()
        if (
            budget.is_unlimited
            or self.space.finalists.seeds != "auto"
            or not self._is_leader_dear()
        ):
            return final_plan
        allowance = max(FINALIST_SHARE * budget.total(), final_plan.total)
        rounds = int(allowance / (budget.worker_count * self.seed_cost()))
        return final_plan.reduced_to(rounds * budget.worker_count)

    def _is_leader_dear(self) -> bool:
        """Return whether an epoch of the leader costs more than one of the default does."""
        has_dear_trial = any(trial.rate > 1 for trial in self.run.trials)
        return has_dear_trial and any(trial.rate > 1 for trial in self.eligible_leaders()[:1])

    def seed_cost(self) -> float:
        """Return the cost of one fresh seed of the most expensive likely winner."""
        run, space = self.run, self.space
        if any(trial.rate != 1 for trial in run.trials):
            likely_winners = self.eligible_leaders()[:1]
        else:
            complete = [
                trial
                for trial in run.trials
                if trial.state == "complete" and trial.role != Role.REQUESTED
            ]
            likely_winners = heapq.nlargest(1, complete, lambda trial: space.epochs(trial.params))
            lengths = {space.epochs(trial.params) for trial in run.trials}
            if lengths != {full_epochs(space)} or isinstance(self.budget, TimeBudget):
                likely_winners += leaderboard(run)[:1]
        return max(map(self.budget.full_training_cost, likely_winners), default=1 + START_COST)

    def evaluation_cost(self, final_plan: FinalistPlan) -> float:
        """Estimate what the evaluation seeds and the folds will cost after the winner is chosen.

        Args:
            final_plan: How many of each are planned.

        Returns:
            The cost of all of the winner's trainings, since an extended search may find a new
            winner, and of those seeds that the default configuration still lacks.
        """
        default_seeds = max(final_plan.default_seeds - len(self.run.repeats(0, Role.EVALUATION)), 0)
        winner_trainings = final_plan.winner_seeds + final_plan.folds
        if self._is_leader_dear():
            # The last of these long trainings take their time even if they leave workers idle.
            workers = self.budget.worker_count
            winner_trainings = workers * math.ceil(winner_trainings / workers)
        return winner_trainings * self.seed_cost() + default_seeds * (1 + START_COST)

    def finalist_reserve(self) -> float:
        """Return the budget that must be left for the final selection and the evaluation."""
        final_plan = self.finalist_plan()
        candidates = []
        if self.run.finalist_trials:
            candidates = self.eligible_leaders()[
                : candidate_count(self.space, final_plan.selection_seeds)
            ]
        planned_cost = final_plan.selection_seeds * self.seed_cost()
        selection_cost = max(planned_cost - self.spent_on_selection(candidates), 0)
        return selection_cost + self.evaluation_cost(final_plan)

    def spent_on_selection(self, candidates: list[Trial]) -> float:
        """Return what some candidates' seeds in the final selection have cost.

        Args:
            candidates: The candidates' search trials.

        Returns:
            The cost of their seeds so far, with those under way counted in full.
        """
        numbers = {trial.number for trial in candidates}
        seeds = [
            trial
            for trial in self.run.trials
            if trial.role == Role.SELECTION and trial.source in numbers
        ]
        return committed_cost(seeds, self.space)
