"""The phase for `--try`: configurations that the user asked for, trained to the end."""

from dataclasses import replace
from itertools import takewhile

from search.state.ranking import selection_score, selection_seeds
from search.state.records import Decision, Role, Trial
from search.strategy.actions import Action, Add, Decide, Resume
from search.strategy.phases.base import Phase


class RequestedPhase(Phase):
    """Trains each requested configuration whole, whatever is left of the budget.

    One that comes after the winner was chosen challenges it: it takes the winner's place only if it
    is ahead over as many fresh seeds as the winner had in the final selection.
    """

    def next_actions(self) -> list[Action]:
        """Return the start of a requested trial, or the next step of a challenge."""
        for params in self.run.requested:
            trial = self.run.trial_of(params)
            if trial is None:
                trial = Trial(0, params, self.space.seed, role=Role.REQUESTED)
                return [Add(self.pricing.priced(trial))]
            if trial.state in ("paused", "pruned"):
                return [Resume(trial, None)]
        decision = self.run.decision
        if decision and decision.requests < len(self.run.requested):
            return self._challenge(decision)
        return []

    def _challenge(self, decision: Decision) -> list[Action]:
        run = self.run
        challenger, winner = (
            run.trial_of(run.requested[decision.requests]),
            run.trials[decision.winner],
        )
        assert challenger is not None
        if challenger.active or any(seed.active for seed in selection_seeds(run, challenger)):
            return []
        settled = replace(decision, requests=decision.requests + 1)
        if challenger is winner or not any(challenger is trial for trial in self.candidates()):
            return [Decide(settled)]

        # A deadline may have cut the winner's last seeds short, and those do not count.
        whole = takewhile(lambda seed: seed.state != "pruned", selection_seeds(run, winner))
        seeds = len(list(whole))
        # A probe has learned from a sample of the images, so any whole training replaces it.
        to_beat = -1 if winner.role == Role.PROBE else selection_score(run, winner, seeds)
        if selection_score(run, challenger, seeds) <= to_beat:
            return [Decide(settled)]
        if len(selection_seeds(run, challenger)) < seeds:
            return [Add(self.repeat_of(challenger, Role.SELECTION))]
        overturned = replace(
            settled,
            winner=challenger.number,
            seeds=decision.seeds + (decision.unopposed and decision.seeds > 0),
            priors_seeds=len(run.repeats(0, Role.EVALUATION)),
            unopposed=False,
            by_request=True,
        )
        return [Decide(overturned)]
