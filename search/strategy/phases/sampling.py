"""The main phase, in which Optuna proposes configurations, and ASHA pauses and promotes them."""

import math
from collections.abc import Sequence
from functools import partial

from typing_extensions import override

from search.space import Params, Value
from search.space.grid import count_configurations
from search.space.portfolio import INHERITED
from search.state.cost import START_COST, full_epochs
from search.state.ranking import leaderboard
from search.state.records import Role, Run, Trial
from search.strategy.actions import Action, Add, Continue, Prune
from search.strategy.asha import PromotionAsha
from search.strategy.budget import Budget
from search.strategy.phases.base import Phase
from search.strategy.pricing import BACKBONE_COST_SETTINGS, Pricing
from search.strategy.sampling.proposer import Proposer

# A proposal's backbone may add this share of the remaining budget to the cost of a training.
_MAX_EXTRA_COST_SHARE = 0.25


class SamplingPhase(Phase):
    """Starts and promotes the sampler's trials, and prunes the paused ones that have no prospect.

    It spends what the portfolio has left, except for a reserve for the finalists. Once it returns
    no actions and no search trial is active, the search goes on to the final selection.

    Args:
        run: The search, which a phase only reads.
        budget: What the search may spend.
        pricing: What its configurations cost.
        configurations: The only configurations that may be tried. If empty, all of the space's may.
    """

    def __init__(
        self, run: Run, budget: Budget, pricing: Pricing, configurations: Sequence[Params] = ()
    ) -> None:
        super().__init__(run, budget, pricing)
        space = run.space
        self._proposer = Proposer(space, run.rungs, configurations)
        self._asha = PromotionAsha(run)
        self._space_size = len(configurations) or count_configurations(
            space, space.run_cap + len(run.trials)
        )
        self._costs_vary = any(
            parameter.name in BACKBONE_COST_SETTINGS for parameter in space.searched
        )

    def new_trials_allowed(self) -> int:
        """Return how many more trials the size of the space and `run_cap` allow."""
        trials = self.run.trials_in_space
        trained_here = sum(trial.origin is None for trial in trials)
        return max(0, min(self._space_size - len(trials), self.space.run_cap - trained_here))

    @override
    def next_actions(self) -> list[Action]:
        run, budget = self.run, self.budget
        # A rule that stops the search early belongs here; see the docstring of `search.strategy`.
        if run.stop_reason or budget.is_past_deadline:
            return []
        is_default_cut_short = run.trials[0].state == "pruned"
        if is_default_cut_short and not any(trial.evaluations for trial in run.search_trials):
            return []  # There is no time for even one training on all the images.
        if not budget.is_known:
            return self._propose_before_budget_is_known()

        remaining = budget.remaining() - self.finalist_reserve()
        step = self._asha.next_step(remaining, self.new_trials_allowed(), budget.rate_function())
        move = step.move
        promoted = move.trial if move else None
        prunings: list[Action] = [Prune(trial) for trial in step.to_prune if trial is not promoted]
        if move is None:
            return prunings
        if promoted:
            return [*prunings, Continue(promoted, move.until)]
        proposal = self._propose(move.until, remaining)
        if proposal or prunings:
            return prunings + proposal
        # No new trial can start, but the remaining budget may still promote one.
        move = self._asha.next_step(remaining, 0, budget.rate_function()).move
        return [Continue(move.trial, move.until)] if move and move.trial else []

    def _propose_before_budget_is_known(self) -> list[Action]:
        """Return a trial that risks little time: up to the first rung, or else one at a time."""
        run = self.run
        if not run.rungs and any(trial.active for trial in run.trials):
            return []
        if not self.new_trials_allowed():
            return []
        return self._propose(until=min(run.rungs, default=None), remaining=0)

    def _propose(self, until: float | None, remaining: float) -> list[Action]:
        """Return the start of the sampler's next trial, unless it has none or it costs too much."""
        make_affordable = partial(self._make_affordable, remaining) if self._costs_vary else dict
        trial = self._proposer.propose(self.run.trials_in_space, make_affordable)
        if trial is None:
            self._space_size = 0  # Every configuration has been tried.
            return []
        trial.until = until if self.space.takes_steps(trial.params) else None
        self.pricing.assign_price(trial)
        # ASHA plans for typical trials, so one that costs more may not fit the remaining budget.
        is_typical = trial.rate == 1 and not trial.features and trial.until == until
        if is_typical or not self.budget.is_known:
            return [Add(trial)]
        is_affordable = self.budget.cost_to_goal(trial) <= remaining + 1e-9
        return [Add(trial)] if is_affordable and self.budget.can_reach(trial, math.inf) else []

    def _make_affordable(self, remaining: float, params: Params) -> Params:
        """Return the proposal or, if its backbone costs too much, the same head on a cheaper one.

        That is the backbone of the best trial that will do, preferably of the same network. If none
        will, it is the default configuration's.
        """
        in_space = {trial.number for trial in self.run.trials_in_space}
        leaders = [trial.params for trial in leaderboard(self.run) if trial.number in in_space]
        leaders.sort(key=lambda leader: leader.get("backbone") != params.get("backbone"))
        head = {name: value for name, value in params.items() if name not in BACKBONE_COST_SETTINGS}
        backbones = dict.fromkeys(map(_backbone_settings, [params, *leaders]))
        # While the portfolio's probes run, the budget is kept for the entry that they will choose.
        is_probing = any(trial.role == Role.PROBE and trial.active for trial in self.run.trials)
        max_extra_cost = 0 if is_probing else _MAX_EXTRA_COST_SHARE * remaining
        for backbone in backbones:
            candidate = self.space.complete(head | dict(backbone))
            typical_cost = self.space.epochs(candidate) / full_epochs(self.space) + START_COST
            trial = self.pricing.assign_price(Trial(0, candidate))
            extra_cost = self.budget.cost_to_goal(trial) - typical_cost
            if (
                extra_cost <= max_extra_cost + 1e-9
                and self.pricing.may_meet_limits(candidate)
                and self._may_pay_off(trial)
            ):
                return candidate
        return self.space.complete(head)

    def _may_pay_off(self, trial: Trial) -> bool:
        """Return whether a trial that is dearer than the default has a chance to be of use.

        It must be able to end in time and, if it fine-tunes from a head that was trained on a
        frozen backbone, that backbone must be among the leading ones.
        """
        if self.budget.is_unlimited or trial.rate <= 1:
            return True
        if not self.budget.can_reach(trial, math.inf):
            return False
        settings = self.space.settings(trial.params)
        bases = self.leading_backbones()
        if settings.frozen_backbone or not settings.head_epochs or not bases:
            return True
        return any(
            all(base.get(name) == trial.params.get(name) for name in INHERITED) for base in bases
        )


def _backbone_settings(params: Params) -> tuple[tuple[str, Value], ...]:
    """Return the items of a configuration that decide what its backbone costs."""
    return tuple((name, value) for name, value in params.items() if name in BACKBONE_COST_SETTINGS)
