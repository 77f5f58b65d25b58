"""What every phase has."""

from search.state.cost import START_COST, committed, full_epochs
from search.state.ranking import leaderboard, next_seed
from search.state.records import Role, Run, Trial
from search.strategy.actions import Action
from search.strategy.allocation import FinalistPlan, candidate_count
from search.strategy.budget import Budget
from search.strategy.pricing import Pricing


class Phase:
    """One part of a search.

    Args:
        run: The search, which a phase only reads.
        budget: What it may spend.
        pricing: What its configurations cost.
    """

    def __init__(self, run: Run, budget: Budget, pricing: Pricing) -> None:
        self.run, self.space, self.budget, self.pricing = run, run.space, budget, pricing

    def next_actions(self) -> list[Action]:
        """Return what to do with a free worker; nothing leaves it to the next phase."""
        raise NotImplementedError

    def repeat_of(self, source: Trial, role: Role) -> Trial:
        """Return a further training of a search trial's configuration, on a fresh seed."""
        seed = next_seed(self.run, source.number)
        trial = Trial(0, source.params, seed, source.number, role=role)
        if role == Role.FOLD:
            taken = {each.fold for each in self.run.repeats(source.number, role)}
            trial.fold = min(set(range(len(taken) + 1)) - taken)
        return self.pricing.priced(trial)

    def candidates(self) -> list[Trial]:
        """Return the leaderboard, less those that the limits rule out, if any others are left."""
        leaders = leaderboard(self.run)
        if not (self.space.limits.latency_ms or self.space.limits.size_mb):
            return leaders
        return [t for t in leaders if self.pricing.could_be_delivered(t.params)] or leaders

    def seed_price(self) -> float:
        """Return the price of a fresh seed of the dearest likely winner."""
        run, space = self.run, self.space
        if any(trial.rate != 1 for trial in run.trials):
            likely = self.candidates()[:1]
        else:
            lengths = {space.epochs(trial.params) for trial in run.trials}
            likely = [t for t in run.trials if t.state == "complete" and t.role != Role.REQUESTED]
            likely += leaderboard(run)[:1] if lengths != {full_epochs(space)} else []
        longest = max(likely, key=lambda trial: space.epochs(trial.params), default=None)
        return self.budget.price(longest) if longest else 1 + START_COST

    def evaluation_price(self, final: FinalistPlan) -> float:
        """Return what the seeds and folds after the choice of the winner will cost.

        The winner may be a new one, but the default configuration keeps its seeds in an extension.
        """
        default_seeds = max(final.priors - len(self.run.repeats(0, Role.EVALUATION)), 0)
        return (final.winner + final.folds) * self.seed_price() + default_seeds * (1 + START_COST)

    def final_price(self) -> float:
        """Return what must be left for the trainings that follow the search."""
        final, leaders = self.budget.final(), []
        if self.run.finalist_trials:
            leaders = self.candidates()[: candidate_count(self.space, final.race)]
        race = max(final.race * self.seed_price() - self.spent_on_race(leaders), 0)
        return race + self.evaluation_price(final)

    def spent_on_race(self, leaders: list[Trial]) -> float:
        """Return what these trials' seeds in the final selection have cost."""
        numbers = {trial.number for trial in leaders}
        seeds = [t for t in self.run.trials if t.role == Role.SELECTION and t.source in numbers]
        return committed(seeds, self.space)
