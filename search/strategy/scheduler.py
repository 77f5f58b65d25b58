"""The scheduler, which says what a search does next.

The docstring of `search.strategy` lists the phases, and explains how to add a rule that stops a
search. docs/search-method.md describes the method.
"""

import json
from collections.abc import Sequence
from dataclasses import replace

from search.space import Params
from search.state.ranking import leaderboard, missing_trainings
from search.state.records import Decision, Role, Run
from search.strategy.actions import Action, Decide
from search.strategy.budget import create_budget
from search.strategy.phases.base import Phase
from search.strategy.phases.default import DefaultPhase
from search.strategy.phases.final import EvaluationPhase, SelectionPhase
from search.strategy.phases.portfolio import PortfolioPhase
from search.strategy.phases.requested import RequestedPhase
from search.strategy.phases.sampling import SamplingPhase
from search.strategy.pricing import Pricing


class Scheduler:
    """Chooses a search's next actions, by asking each phase in turn until one has something to do.

    Each launch makes a new scheduler, and uses it like this:

    1. It applies `first_actions` once.
    2. Whenever a worker is free and no trial is queued, it applies `next_actions`, journals them,
       and trains the trial that has become pending.
    3. It records each trial's evaluations and its new state in the run, and asks again.
    4. It ends when `next_actions` is empty and no trial is active, or at the budget's deadline.

    The scheduler never changes the run itself, and each choice is a function of the run's records.
    So after a crash, a new scheduler on the journal's run goes on where the old one stopped. With
    one worker, no limit in wall time and a built-in sampler, it makes the very same choices.
    Queueing the trials that the crash left pending or running is the caller's job.

    Args:
        run: The search. The caller applies each action to it before it asks again.
        configurations: The only configurations that the surrogate sampler may propose, as when a
            benchmark replays a table. If empty, it may propose any in the space.

    Attributes:
        budget: What the search may still spend.
    """

    def __init__(self, run: Run, configurations: Sequence[Params] = ()) -> None:
        pricing = Pricing(run)
        budget = create_budget(run, pricing)
        self._run = run
        self.budget = budget
        self._sampling = SamplingPhase(run, budget, pricing, configurations)
        requested = RequestedPhase(run, budget, pricing)
        self._phases_before_decision: list[Phase] = [
            DefaultPhase(run, budget, pricing),
            requested,
            PortfolioPhase(run, budget, pricing),
            self._sampling,
            SelectionPhase(run, budget, pricing, self._sampling.new_trials_allowed),
        ]
        self._phases_after_decision: list[Phase] = [
            requested,
            EvaluationPhase(run, budget, pricing),
        ]

    def first_actions(self) -> list[Action]:
        """Return the actions with which a launch begins.

        If the winner was chosen and the user has raised a limit since, the decision is withdrawn,
        so that the search goes on. Otherwise there is nothing to do.
        """
        decision = self._run.decision
        return [Decide(None)] if decision and self._is_extended(decision) else []

    def next_actions(self) -> list[Action]:
        """Return the actions for a free worker, to be applied in order.

        They start at most one trial. If they start none, the caller should ask again. An empty list
        means that the search must wait for an active trial or, if there is none, that it has ended.
        """
        run = self._run
        if run.kind != "search":
            return []  # A sweep's trials are all in its journal from the start.
        decision = run.decision
        if decision and self.budget.is_past_deadline:
            is_current = decision.terms == run.terms
            if is_current or missing_trainings(run):
                reduced = self._reduce_to_started_trainings(decision)
                if reduced != decision:
                    return [Decide(reduced)]
        phases = self._phases_after_decision if decision else self._phases_before_decision
        for phase in phases:
            actions = phase.next_actions()
            if actions:
                return actions
        return []

    def _is_extended(self, decision: Decision) -> bool:
        """Return whether the run's present limits let a decided search go on."""
        old_limits = json.loads(decision.terms or "{}")
        new_limits = json.loads(self._run.terms)
        if not self.budget.is_unlimited:
            return old_limits != new_limits and self.budget.allows_extension
        # Another `run_cap` counts only if it leaves room for a trial.
        has_other_change = old_limits | {"run_cap": new_limits["run_cap"]} != new_limits
        if has_other_change:
            return True
        return self._sampling.new_trials_allowed() > 0 and not self._run.stop_reason

    def _reduce_to_started_trainings(self, decision: Decision) -> Decision:
        """Return the decision without the trainings that there was no time to begin."""
        run = self._run
        seeds = run.repeats(decision.winner, Role.EVALUATION)
        usable_seeds = [seed for seed in seeds if seed.state != "pruned"]
        if not any(trial.model for trial in (run.trials[decision.winner], *usable_seeds)):
            # The winner's weights were not kept, and there is no time to train it again.
            leader = next(trial for trial in leaderboard(run) if trial.model)
            return self._reduce_to_started_trainings(replace(decision, winner=leader.number))
        return replace(
            decision,
            seeds=len(seeds),
            priors_seeds=len(run.repeats(0, Role.EVALUATION)),
            folds=len(run.repeats(decision.winner, Role.FOLD)),
        )
