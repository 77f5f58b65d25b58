"""What a search does next. docs/search-method.md describes each phase.

Every choice is a function of the run as its journal has it, and changes nothing itself.
"""

import json
from collections.abc import Sequence
from dataclasses import replace

from search.space import Params
from search.state.ranking import leaderboard, missing_trainings
from search.state.records import Decision, Role, Run
from search.strategy.actions import Action, Decide
from search.strategy.budget import budget_of
from search.strategy.phases.base import Phase
from search.strategy.phases.default import DefaultPhase
from search.strategy.phases.final import EvaluationPhase, SelectionPhase
from search.strategy.phases.portfolio import PortfolioPhase
from search.strategy.phases.requested import RequestedPhase
from search.strategy.phases.sampling import SamplingPhase
from search.strategy.pricing import Pricing


class Scheduler:
    """Asks each phase in turn, until one has something to do.

    Args:
        run: The search. The caller applies each action to it before it asks again.
        among: The only configurations that may be tried, where the space has others.
    """

    def __init__(self, run: Run, among: Sequence[Params] = ()) -> None:
        self._run, pricing = run, Pricing(run)
        self.budget = budget = budget_of(run, pricing)
        self._sampling = SamplingPhase(run, budget, pricing, among)
        requested = RequestedPhase(run, budget, pricing)
        self._until_decided: list[Phase] = [
            DefaultPhase(run, budget, pricing),
            requested,
            PortfolioPhase(run, budget, pricing),
            self._sampling,
            SelectionPhase(run, budget, pricing, self._sampling.room),
        ]
        self._once_decided: list[Phase] = [requested, EvaluationPhase(run, budget, pricing)]

    def first_actions(self) -> list[Action]:
        """Return what a launch begins with: reopening a decided search whose limits were raised."""
        decision = self._run.decision
        return [Decide(None)] if decision and self._is_extended(decision) else []

    def next_actions(self) -> list[Action]:
        """Return what to do now: nothing if the search has ended, or must wait for a trial."""
        if self._run.kind != "search":
            return []  # a sweep's trials are all in its journal from the start
        decision = self._run.decision
        is_current = decision and decision.terms == self._run.terms
        if decision and self.budget.is_over and (is_current or missing_trainings(self._run)):
            reduced = self._as_begun(decision)
            if reduced != decision:
                return [Decide(reduced)]
        for phase in self._once_decided if decision else self._until_decided:
            if actions := phase.next_actions():
                return actions
        return []

    def _is_extended(self, decision: Decision) -> bool:
        was, now = json.loads(decision.terms or "{}"), json.loads(self._run.terms)
        if not self.budget.is_unlimited:
            return was != now and self.budget.allows_more
        # Another `run_cap` counts only if it leaves room for a trial.
        changed = was | {"run_cap": now["run_cap"]} != now
        return changed or (self._sampling.room() > 0 and not self._run.out_of_hours)

    def _as_begun(self, decision: Decision) -> Decision:
        """Return the decision without the trainings that there was no time to begin."""
        run = self._run
        seeds = run.repeats(decision.winner, Role.EVALUATION)
        usable = [seed for seed in seeds if seed.state != "pruned"]
        if not any(trial.model for trial in (run.trials[decision.winner], *usable)):
            # Its weights were not kept, and there is no time to train it again.
            leader = next(trial for trial in leaderboard(run) if trial.model)
            return self._as_begun(replace(decision, winner=leader.number))
        return replace(
            decision,
            seeds=len(seeds),
            priors_seeds=len(run.repeats(0, Role.EVALUATION)),
            folds=len(run.repeats(decision.winner, Role.FOLD)),
        )
