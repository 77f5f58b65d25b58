"""The last two phases: choosing the winner among the leaders, and then measuring it."""

import math
from collections.abc import Callable

from search.state.cost import START_COST
from search.state.ranking import missing_trainings, selection_score, selection_seeds
from search.state.records import Decision, Role, Run, Trial
from search.strategy.actions import Action, Add, Decide, Prune
from search.strategy.allocation import FinalistPlan, candidate_count, rounds
from search.strategy.budget import Budget
from search.strategy.phases.base import Phase
from search.strategy.pricing import Pricing

# A method that is solved gives the same model on each seed. Two seeds are what an interval needs.
_SEEDS_OF_A_SOLVED_METHOD = 2


class SelectionPhase(Phase):
    """Chooses the winner, by successive halving of the leaders over fresh seeds.

    The seeds that measure a winner are never looked at here, so no choice inflates them.

    Args:
        run, budget, pricing: As for every phase.
        room: Gives the number of new search trials that are still allowed.
    """

    def __init__(self, run: Run, budget: Budget, pricing: Pricing, room: Callable[[], int]) -> None:
        super().__init__(run, budget, pricing)
        self._room = room

    def next_actions(self) -> list[Action]:
        """Return the race's next training or, if it needs no more, the decision."""
        run, final = self.run, self.budget.final()
        # The only configuration has won already, and its seeds need not wait for it.
        if self.budget.is_unlimited and len(run.search_trials) == 1 and not self._room():
            return [Decide(self._decision(run.trials[0], final))]
        if any(trial.active and not trial.is_finalist for trial in run.trials):
            return self._meanwhile(final)
        if paused := prune_paused(run):
            return paused
        left, missing = self._race(final)
        if missing:
            return [Add(self.repeat_of(missing[0], Role.SELECTION))]
        if any(trial.active and trial.role == Role.SELECTION for trial in run.trials):
            return self._meanwhile(final)
        return [Decide(self._decision(left[0], final))] if left else []

    def _race(self, final: FinalistPlan) -> tuple[list[Trial], list[Trial]]:
        """Return the survivors, best first, and those that need another training in this round."""
        run, remaining = self.run, self.budget.left() - self.evaluation_price(final)
        size = self._race_size(final, remaining)
        left = self.candidates()[: candidate_count(self.space, size)]
        for count, kept in rounds(len(left), size):
            own = [(trial, selection_seeds(run, trial)[:count]) for trial in left]
            missing = [trial for trial, have in own for _ in range(count - len(have))]
            if missing and sum(map(self.budget.price, missing)) > remaining + 1e-9:
                break
            if missing or any(training.active for _, have in own for training in have):
                return left, missing
            if any(training.state == "pruned" for _, have in own for training in have):
                break  # the time ran out in this round
            left = sorted(left, key=lambda t: selection_score(run, t, count), reverse=True)[:kept]
        return left, []

    def _race_size(self, final: FinalistPlan, remaining: float) -> int:
        """Return the race's number of trainings, which with a budget is what is left for it."""
        if not final.winner:
            return 0
        if self.budget.is_unlimited:
            return final.race
        each, leaders = self.seed_price(), self.candidates()
        for size in range(int((remaining + self.spent_on_race(leaders)) / each + 1e-9), 0, -1):
            # After an extension, the seeds of those who have left the field buy nothing.
            reused = self.spent_on_race(leaders[: candidate_count(self.space, size)])
            if size * each <= remaining + reused + 1e-9:
                return size
        return 0

    def _meanwhile(self, final: FinalistPlan) -> list[Action]:
        """Give a worker that would wait a seed of the default, which is needed whoever wins."""
        first = self.run.trials[0]
        if first.state != "complete" or len(self.run.repeats(0, Role.EVALUATION)) >= final.priors:
            return []
        seed = self.repeat_of(first, Role.EVALUATION)
        return [Add(seed)] if self.budget.affords(seed) else []

    def _decision(self, winner: Trial, final: FinalistPlan) -> Decision:
        """Buy the winner's seeds, its folds and the default's seeds. The rest goes to the first."""
        run, first = self.run, self.run.trials[0]
        left = 0 if winner.role == Role.PROBE or self.budget.is_over else self.budget.left() + 1e-9
        unopposed, each = len(run.search_trials) == 1 and winner is first, self.budget.price(winner)

        def buy(have: int, wanted: float, price_each: float) -> int:
            nonlocal left
            count = int(max(min(wanted - have, left / price_each), 0))
            left -= count * price_each
            return have + count

        most = math.inf if self.space.takes_steps(winner.params) else _SEEDS_OF_A_SOLVED_METHOD
        most = most if self.space.finalists.seeds == "auto" else math.inf
        seeds = len(run.repeats(winner.number, Role.EVALUATION))
        seeds = buy(seeds, min(final.winner, most) - unopposed, each)
        folds = buy(len(run.repeats(winner.number, Role.FOLD)), final.folds, each)
        priors = len(run.repeats(0, Role.EVALUATION))
        if winner.number and first.state not in ("failed", "pruned"):
            priors = buy(priors, final.priors, 1 + START_COST)
        if final.winner and self.space.finalists.seeds == "auto" and not self.budget.is_unlimited:
            seeds = buy(seeds, min(2 * final.winner + 1, most), each)
        return Decision(
            run.terms, winner.number, seeds, priors, unopposed, folds, requests=len(run.requested)
        )


class EvaluationPhase(Phase):
    """Trains the fresh seeds and the folds that the decision asks for."""

    def next_actions(self) -> list[Action]:
        """Return the next of them, after ending any trial that was retried and has paused."""
        missing = missing_trainings(self.run)[:1]
        return prune_paused(self.run) or [Add(self.repeat_of(*each)) for each in missing]


def prune_paused(run: Run) -> list[Action]:
    """Return the end of every paused trial."""
    return [Prune(trial) for trial in run.trials if trial.state == "paused"]
