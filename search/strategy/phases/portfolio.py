"""The phase that trains the configurations that the space lists, as far as the budget goes."""

from collections.abc import Iterator

from typing_extensions import override

from search.space import Params
from search.space.portfolio import BASE, entry_configuration
from search.state.ranking import NO_SCORE, score
from search.state.records import Role, Score, Trial
from search.strategy.actions import Action, Add
from search.strategy.phases.base import Phase

# This share of the budget is left to the sampler, however long the portfolio is.
_SAMPLER_SHARE = 0.05
# An entry is expensive if it costs more than this share of the budget.
_EXPENSIVE_SHARE = 0.1
# A probe has this many training images. Data with less than so many times more is not probed.
_PROBE_SAMPLE_SIZE = 1024
_MIN_PROBE_SAVING = 4
# An entry that builds on the best trial waits until this share of the portfolio's trials has ended.
_MIN_FINISHED_SHARE = 2 / 3


class PortfolioPhase(Phase):
    """Trains each entry of the portfolio to its end, in order, unless the budget cannot afford it.

    On data that is large enough to sample, the expensive entries wait for the others. If the budget
    cannot afford them all, each is first probed on a sample of the images, and the best are trained
    first.
    """

    @override
    def next_actions(self) -> list[Action]:
        run, budget = self.run, self.budget
        if not self.space.portfolio or run.stop_reason or budget.is_past_deadline:
            return []
        if sum(not trial.origin for trial in run.search_trials) >= self.space.run_cap:
            return []
        total = budget.total()
        reserve = 0 if budget.is_unlimited else self.finalist_reserve() + _SAMPLER_SHARE * total
        waiting = list(self._affordable_entries(reserve))
        costs = [budget.cost_to_goal(trial) for trial in waiting]
        # Of the expensive entries that share a backbone's features, the first stands for all.
        expensive: dict[object, tuple[Trial, float]] = {}
        for trial, cost in zip(waiting, costs, strict=True):
            is_cheap = cost <= _EXPENSIVE_SHARE * total
            if is_cheap or run.images[0] < _MIN_PROBE_SAVING * _PROBE_SAMPLE_SIZE:
                return [Add(trial)]
            feature_set = self.pricing.estimate(trial.params).feature_set
            expensive.setdefault(feature_set or trial.entry, (trial, cost))
        expensive_cost = sum(cost for _, cost in expensive.values())
        if len(expensive) > 1 and expensive_cost > budget.remaining() - reserve:
            return self._choose_by_probes([trial for trial, _ in expensive.values()])
        return [Add(waiting[0])] if waiting else []

    def _affordable_entries(self, reserve: float) -> Iterator[Trial]:
        """Yield a priced trial for each untried entry that leaves `reserve` of the budget.

        An entry that builds on the best trial waits for the entries before it, which may be better.
        """
        trials = self.run.search_trials
        tried_params = [trial.params for trial in trials]
        tried_entries = {trial.entry for trial in trials}
        is_earlier_entry_waiting = False
        for index, entry in enumerate(self.space.portfolio):
            if index in tried_entries or (BASE in entry and is_earlier_entry_waiting):
                continue
            for base in self._base_configurations() if BASE in entry else [None]:
                params = entry_configuration(self.space, entry, base)
                if params in tried_params or not self.pricing.may_meet_limits(params):
                    continue
                trial = self.new_entry_trial(index, params)
                if self.budget.affords(trial, reserve):
                    is_earlier_entry_waiting = True
                    yield trial
                    break

    def _base_configurations(self) -> list[Params]:
        """Return what `base: best` may build on, once most of the portfolio has ended."""
        trials = [trial for trial in self.run.trials if trial.role == Role.PORTFOLIO]
        if sum(trial.finished for trial in trials) < _MIN_FINISHED_SHARE * len(trials):
            return []
        return self.leading_backbones()

    def _choose_by_probes(self, expensive: list[Trial]) -> list[Action]:
        """Return the next probe or, once all have ended, the entry whose probe has the best AUC."""
        probes = {
            trial.entry: trial for trial in self.run.trials if trial.sample == _PROBE_SAMPLE_SIZE
        }
        for trial in expensive:
            if trial.entry not in probes:
                probe = Trial(
                    0,
                    trial.params,
                    trial.seed,
                    role=Role.PROBE,
                    entry=trial.entry,
                    sample=_PROBE_SAMPLE_SIZE,
                )
                return [Add(self.pricing.assign_price(probe))]
        if any(probe.active for probe in probes.values()):
            return []

        def probe_score(trial: Trial) -> Score:
            probe = probes[trial.entry]
            return score(probe, "auc_exact") if probe.state == "complete" else NO_SCORE

        return [Add(max(expensive, key=probe_score))]
