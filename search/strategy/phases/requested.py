"""The phase for `--try`, which trains the configurations that the user asked for."""

from dataclasses import replace
from itertools import takewhile

from typing_extensions import override

from search.state.ranking import selection_score, selection_seeds
from search.state.records import Decision, Role, Trial
from search.strategy.actions import Action, Add, Continue, Decide
from search.strategy.phases.base import Phase


class RequestedPhase(Phase):
    """Trains each requested configuration to its end, whatever is left of the budget.

    One that is requested after the winner was chosen challenges it. It replaces the winner only if
    it is ahead over as many fresh seeds as the winner had in the final selection.
    """

    @override
    def next_actions(self) -> list[Action]:
        for params in self.run.requested:
            trial = self.run.trial_of(params)
            if trial is None:
                trial = Trial(0, params, self.space.seed, role=Role.REQUESTED)
                return [Add(self.pricing.assign_price(trial))]
            if trial.state in ("paused", "pruned"):
                return [Continue(trial, None)]
        decision = self.run.decision
        if decision and decision.requests < len(self.run.requested):
            return self._challenge_winner(decision)
        return []

    def _challenge_winner(self, decision: Decision) -> list[Action]:
        """Return another seed of the first open request, or the decision that settles it."""
        run = self.run
        challenger = run.trial_of(run.requested[decision.requests])
        winner = run.trials[decision.winner]
        assert challenger is not None
        if challenger.active or any(seed.active for seed in selection_seeds(run, challenger)):
            return []
        upheld = replace(decision, requests=decision.requests + 1)
        if challenger is winner:
            return [Decide(upheld)]
        if not any(challenger is trial for trial in self.eligible_leaders()):
            return [Decide(upheld)]

        # A deadline may have cut the winner's last seeds short, and those do not count.
        whole_seeds = takewhile(lambda seed: seed.state != "pruned", selection_seeds(run, winner))
        seed_count = len(list(whole_seeds))
        # A probe has learned from a sample of the images, so any whole training replaces it.
        to_beat = -1 if winner.role == Role.PROBE else selection_score(run, winner, seed_count)
        if selection_score(run, challenger, seed_count) <= to_beat:
            return [Decide(upheld)]
        if len(selection_seeds(run, challenger)) < seed_count:
            return [Add(self.new_finalist(challenger, Role.SELECTION))]

        evaluation_seeds = decision.seeds
        if decision.unopposed and decision.seeds > 0:
            # The old winner's first seed measured it too, and the challenger's cannot.
            evaluation_seeds += 1
        overturned = replace(
            upheld,
            winner=challenger.number,
            seeds=evaluation_seeds,
            priors_seeds=len(run.repeats(0, Role.EVALUATION)),
            unopposed=False,
            by_request=True,
        )
        return [Decide(overturned)]
