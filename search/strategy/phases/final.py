"""The last two phases: the final selection of the winner, and then its evaluation."""

import math
from collections.abc import Callable

from typing_extensions import override

from search.state.cost import START_COST
from search.state.ranking import missing_trainings, selection_score, selection_seeds
from search.state.records import Decision, Role, Run, Trial
from search.strategy.actions import Action, Add, Decide, Prune
from search.strategy.allocation import FinalistPlan, candidate_count, selection_rounds
from search.strategy.budget import Budget, TimeBudget
from search.strategy.phases.base import Phase
from search.strategy.pricing import Pricing

# A method that is solved in closed form gives the same model on each seed. An interval needs two.
_CLOSED_FORM_SEEDS = 2
# Where not all of the winner's trainings may fit, the folds go before any seeds beyond this many.
# Two seeds give an interval, and without folds the final model's bias may be far off.
_SEEDS_BEFORE_FOLDS = 2


class SelectionPhase(Phase):
    """Chooses the winner, by successive halving of the leaders over fresh seeds.

    It begins when the earlier phases have nothing to do and no search trial is active. It prunes
    the paused trials, trains the candidates round by round, and ends with a `Decide` action. The
    evaluation seeds are never looked at here, so no choice inflates their scores.

    Args:
        run: The search, which a phase only reads.
        budget: What the search may spend.
        pricing: What its configurations cost.
        new_trials_allowed: Returns the number of search trials that may still be started.
    """

    def __init__(
        self, run: Run, budget: Budget, pricing: Pricing, new_trials_allowed: Callable[[], int]
    ) -> None:
        super().__init__(run, budget, pricing)
        self._new_trials_allowed = new_trials_allowed

    @override
    def next_actions(self) -> list[Action]:
        run = self.run
        final_plan = self.finalist_plan()
        has_one_trial = len(run.search_trials) == 1
        if self.budget.is_unlimited and has_one_trial and not self._new_trials_allowed():
            # The only configuration has won already, and its seeds need not wait for it.
            return [Decide(self._make_decision(run.trials[0], final_plan))]
        if any(trial.active and not trial.is_finalist for trial in run.trials):
            return self._use_idle_worker(final_plan)
        prunings = prune_paused(run)
        if prunings:
            return prunings
        survivors, missing = self._successive_halving(final_plan)
        if missing:
            return [Add(self.new_finalist(missing[0], Role.SELECTION))]
        if any(trial.active and trial.role == Role.SELECTION for trial in run.trials):
            return self._use_idle_worker(final_plan)
        if not survivors:
            return []
        return [Decide(self._make_decision(survivors[0], final_plan))]

    def _successive_halving(self, final_plan: FinalistPlan) -> tuple[list[Trial], list[Trial]]:
        """Replay the rounds of the final selection, up to the first that is not finished.

        Returns:
            The surviving candidates, best first, and those that need another training in the
            current round. A candidate is listed there once for each training that it lacks.
        """
        run = self.run
        remaining = self.budget.remaining() - self.evaluation_cost(final_plan)
        trainings = self._selection_size(final_plan, remaining)
        survivors = self.eligible_leaders()[: candidate_count(self.space, trainings)]
        for seed_count, survivor_count in selection_rounds(len(survivors), trainings):
            seeds: list[Trial] = []
            missing: list[Trial] = []
            for candidate in survivors:
                candidate_seeds = selection_seeds(run, candidate)[:seed_count]
                seeds += candidate_seeds
                missing += [candidate for _ in range(seed_count - len(candidate_seeds))]
            if missing and sum(map(self.budget.full_training_cost, missing)) > remaining + 1e-9:
                break
            if missing or any(seed.active for seed in seeds):
                return survivors, missing
            if any(seed.state == "pruned" for seed in seeds):
                break  # The time ran out in this round.
            ranked = sorted(
                survivors, key=lambda trial: selection_score(run, trial, seed_count), reverse=True
            )
            survivors = ranked[:survivor_count]
        return survivors, []

    def _selection_size(self, final_plan: FinalistPlan, remaining: float) -> int:
        """Return how many trainings the selection has: with a budget, as many as it can afford."""
        if not final_plan.winner_seeds:
            return 0
        if self.budget.is_unlimited:
            return final_plan.selection_seeds
        seed_cost = self.seed_cost()
        leaders = self.eligible_leaders()
        max_trainings = int((remaining + self.spent_on_selection(leaders)) / seed_cost + 1e-9)
        for trainings in range(max_trainings, 0, -1):
            # After an extension, the seeds of trials that are no longer candidates are of no use.
            reused = self.spent_on_selection(leaders[: candidate_count(self.space, trainings)])
            if trainings * seed_cost <= remaining + reused + 1e-9:
                return trainings
        return 0

    def _use_idle_worker(self, final_plan: FinalistPlan) -> list[Action]:
        """Return an evaluation seed of the default configuration, which is needed whoever wins."""
        default_trial = self.run.trials[0]
        if default_trial.state != "complete":
            return []
        if len(self.run.repeats(0, Role.EVALUATION)) >= final_plan.default_seeds:
            return []
        seed = self.new_finalist(default_trial, Role.EVALUATION)
        return [Add(seed)] if self.budget.affords(seed) else []

    def _make_decision(self, winner: Trial, final_plan: FinalistPlan) -> Decision:
        """Return the decision for a winner, with the trainings that the remaining budget affords.

        The winner's first evaluation seeds come first, then its folds and its other seeds, and then
        the seeds of the default configuration. What is left over goes to more seeds of the winner.
        """
        run = self.run
        default_trial = run.trials[0]
        remaining: float = 0
        if winner.role != Role.PROBE and not self.budget.is_past_deadline:
            remaining = self.budget.remaining() + 1e-9
        unopposed = len(run.search_trials) == 1 and winner is default_trial
        winner_cost = self.budget.full_training_cost(winner)
        if winner.rate > 1:
            in_time = self.budget.trainings_in_time(self.new_finalist(winner, Role.EVALUATION))
            remaining = min(remaining, in_time * winner_cost + 1e-9)

        def top_up(existing: int, wanted: float, unit_cost: float) -> int:
            """Return a count raised towards `wanted`, and take its cost from `remaining`."""
            nonlocal remaining
            added = int(max(min(wanted - existing, remaining / unit_cost), 0))
            remaining -= added * unit_cost
            return existing + added

        has_auto_seeds = self.space.finalists.seeds == "auto"
        max_seeds = math.inf
        if has_auto_seeds and not self.space.takes_steps(winner.params):
            max_seeds = _CLOSED_FORM_SEEDS
        wanted_seeds = min(final_plan.winner_seeds, max_seeds)
        if unopposed:
            wanted_seeds -= 1  # No choice has looked at its first seed, so that one counts.

        seeds = len(run.repeats(winner.number, Role.EVALUATION))
        first_seeds = min(wanted_seeds, _SEEDS_BEFORE_FOLDS) if has_auto_seeds else wanted_seeds
        seeds = top_up(seeds, first_seeds, winner_cost)
        folds = len(run.repeats(winner.number, Role.FOLD))
        folds = top_up(folds, final_plan.folds, winner_cost)
        seeds = top_up(seeds, wanted_seeds, winner_cost)
        default_seeds = len(run.repeats(0, Role.EVALUATION))
        if winner.number != 0 and default_trial.state not in ("failed", "pruned"):
            default_seeds = top_up(default_seeds, final_plan.default_seeds, 1 + START_COST)
        if final_plan.winner_seeds and has_auto_seeds and not self.budget.is_unlimited:
            seeds = top_up(seeds, min(2 * final_plan.winner_seeds + 1, max_seeds), winner_cost)
        return Decision(
            terms=run.terms,
            winner=winner.number,
            seeds=seeds,
            priors_seeds=default_seeds,
            unopposed=unopposed,
            folds=folds,
            requests=len(run.requested),
        )


class EvaluationPhase(Phase):
    """Trains the evaluation seeds and the pair folds that the decision asks for."""

    @override
    def next_actions(self) -> list[Action]:
        # A failed trial that was retried after the decision may have paused at its rung.
        prunings = prune_paused(self.run)
        if prunings:
            return prunings
        missing = missing_trainings(self.run)
        if not missing:
            return []
        source, role = missing[0]
        may_be_cut = isinstance(self.budget, TimeBudget) and self.space.finalists.seeds == "auto"
        has_first_seeds = len(self.run.repeats(source.number, role)) >= _SEEDS_BEFORE_FOLDS
        if may_be_cut and has_first_seeds and (source, Role.FOLD) in missing:
            role = Role.FOLD
        return [Add(self.new_finalist(source, role))]


def prune_paused(run: Run) -> list[Action]:
    """Return the actions that end all paused trials.

    Args:
        run: The search, which is not changed.

    Returns:
        A `Prune` for each paused trial.
    """
    return [Prune(trial) for trial in run.trials if trial.state == "paused"]
