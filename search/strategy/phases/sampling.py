"""The third phase: Optuna proposes configurations, and ASHA pauses and promotes them."""

from collections.abc import Sequence
from functools import partial

from search.space import Params
from search.space.grid import size
from search.state.cost import START_COST, full_epochs
from search.state.ranking import leaderboard
from search.state.records import Run, Trial
from search.strategy.actions import Action, Add, Prune, Resume
from search.strategy.asha import PromotionAsha
from search.strategy.budget import Budget
from search.strategy.phases.base import Phase
from search.strategy.pricing import COSTLY, Pricing
from search.strategy.sampling.proposer import Proposer

# A proposal's backbone may add this share of what the search has left to the price of a training.
_MOST_EXTRA_SHARE = 0.25


class SamplingPhase(Phase):
    """Spends what the portfolio and the final leave.

    Args:
        run, budget, pricing: As for every phase.
        among: The only configurations that may be tried, where the space has others.
    """

    def __init__(
        self, run: Run, budget: Budget, pricing: Pricing, among: Sequence[Params] = ()
    ) -> None:
        super().__init__(run, budget, pricing)
        self._proposer, self._asha = Proposer(run.space, run.rungs, among), PromotionAsha(run)
        self._size = len(among) or size(run.space, run.space.run_cap + len(run.trials))
        self._costs_vary = any(parameter.name in COSTLY for parameter in run.space.searched)

    def room(self) -> int:
        """Return how many new trials the space and `run_cap` allow."""
        trials = self.run.trials_in_space
        own = sum(trial.origin is None for trial in trials)
        return max(0, min(self._size - len(trials), self.space.run_cap - own))

    def next_actions(self) -> list[Action]:
        """Return a new trial or a promotion, after ending the paused trials with no prospect."""
        run, budget = self.run, self.budget
        if run.out_of_hours or budget.is_over:
            return []
        first = run.trials[0]
        if first.state == "pruned" and not any(t.evaluations for t in run.search_trials):
            return []  # there is no time for even one training on all the images
        if not budget.is_known:
            cheap = run.rungs or not any(trial.active for trial in run.trials)
            return self._propose(min(run.rungs, default=None), 0) if cheap and self.room() else []
        remaining = budget.left() - self.final_price()
        outlook = self._asha.look(remaining, self.room(), budget.rates())
        move = outlook.move
        ended: list[Action] = [Prune(t) for t in outlook.idle if not (move and move.trial is t)]
        if move is None:
            return ended
        if move.trial:
            return [*ended, Resume(move.trial, move.until)]
        proposal = self._propose(move.until, remaining)
        if proposal or ended:
            return ended + proposal
        move = self._asha.look(
            remaining, 0, budget.rates()
        ).move  # what is left may still promote a trial
        return [Resume(move.trial, move.until)] if move and move.trial else []

    def _propose(self, until: float | None, remaining: float) -> list[Action]:
        within_means = partial(self._within_means, remaining) if self._costs_vary else dict
        trial = self._proposer.propose(self.run.trials_in_space, within_means)
        if trial is not None:
            trial.until = until if self.space.takes_steps(trial.params) else None
            self.pricing.priced(trial)
            # The rungs plan by typical trials, so one that costs more may not fit what is left.
            is_usual = trial.rate == 1 and not trial.features and trial.until == until
            fits = (
                is_usual or not self.budget.is_known or self.budget.cost(trial) <= remaining + 1e-9
            )
            return [Add(trial)] if fits else []
        self._size = 0
        return []

    def _within_means(self, remaining: float, params: Params) -> Params:
        """Return the proposal or, if its backbone costs too much, the same head on a cheaper one.

        That is the backbone of the best trial that will do, preferably of the same network.
        """
        inside = {trial.number for trial in self.run.trials_in_space}
        leaders = [trial.params for trial in leaderboard(self.run) if trial.number in inside]
        leaders.sort(key=lambda own: own.get("backbone") != params.get("backbone"))
        head = {name: value for name, value in params.items() if name not in COSTLY}
        backbones = (
            tuple((name, value) for name, value in own.items() if name in COSTLY)
            for own in (params, *leaders)
        )
        for backbone in dict.fromkeys(backbones):
            candidate = self.space.complete(head | dict(backbone))
            usual = self.space.epochs(candidate) / full_epochs(self.space) + START_COST
            extra = self.budget.cost(self.pricing.priced(Trial(0, candidate))) - usual
            if extra <= _MOST_EXTRA_SHARE * remaining + 1e-9 and self.pricing.could_be_delivered(
                candidate
            ):
                return candidate
        return self.space.complete(head)
