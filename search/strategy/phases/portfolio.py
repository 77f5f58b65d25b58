"""The second phase: the configurations that the space lists, as far as the budget goes."""

from collections.abc import Iterator

from search.space import Params
from search.space.portfolio import BASE, configuration
from search.state.ranking import NO_SCORE, leaderboard, score
from search.state.records import Role, Trial
from search.strategy.actions import Action, Add
from search.strategy.phases.base import Phase

# The share of the budget that is left to the sampler, however long the portfolio is.
_SAMPLERS_SHARE = 0.05
# An entry is dear from this share of the budget on.
_DEAR_SHARE = 0.1
# A probe's training images. Data with less than a few times as many is not worth probing.
_PROBE_SAMPLE, _LEAST_SAVING = 1024, 4
# An entry that builds on the best trial waits until this share of the portfolio's trials has ended.
_ENDED_SHARE = 2 / 3


class PortfolioPhase(Phase):
    """Trains each entry whole, in order, and passes over those that the budget cannot afford.

    If it cannot afford all the dear entries, each is first probed on a sample of the images, and
    the best are trained first.
    """

    def next_actions(self) -> list[Action]:
        """Return the start of an entry, or of a probe."""
        if not self.space.portfolio or self.run.out_of_hours or self.budget.is_over:
            return []
        if sum(not trial.origin for trial in self.run.search_trials) >= self.space.run_cap:
            return []
        total = self.budget.total()
        reserve = 0 if self.budget.is_unlimited else self.final_price() + _SAMPLERS_SHARE * total
        waiting = list(self._affordable(reserve))
        costs = [self.budget.cost(trial) for trial in waiting]
        dear: dict[object, tuple[Trial, float]] = {}
        for trial, cost in zip(waiting, costs, strict=True):
            if cost <= _DEAR_SHARE * total or self.run.images[0] < _LEAST_SAVING * _PROBE_SAMPLE:
                return [Add(trial)]
            features = self.pricing.estimate(trial.params).feature_set
            dear.setdefault(features or trial.entry, (trial, cost))
        if len(dear) > 1 and sum(cost for _, cost in dear.values()) > self.budget.left() - reserve:
            return self._by_probes([trial for trial, _ in dear.values()])
        return [Add(trial) for trial in waiting[:1]]

    def _affordable(self, reserve: float) -> Iterator[Trial]:
        """Yield a trial for each entry that has had none, and that the budget could afford."""
        trials = self.run.search_trials
        tried = [trial.params for trial in trials]
        done = {trial.entry for trial in trials}
        for number, entry in enumerate(self.space.portfolio):
            if number in done:
                continue
            for base in self._bases() if BASE in entry else [None]:
                params = configuration(self.space, entry, base)
                if params in tried or not self.pricing.could_be_delivered(params):
                    continue
                trial = Trial(0, params, self.space.seed, role=Role.PORTFOLIO, entry=number)
                if self.budget.affords(self.pricing.priced(trial), reserve):
                    yield trial
                    break

    def _bases(self) -> list[Params]:
        """Return the configurations on frozen backbones so far, the best first."""
        listed = [trial for trial in self.run.trials if trial.role == Role.PORTFOLIO]
        if sum(trial.finished for trial in listed) < _ENDED_SHARE * len(listed):
            return []
        leaders = (trial.params for trial in leaderboard(self.run) if trial.competes)
        by_features: dict[object, Params] = {}
        for params in leaders:
            by_features.setdefault(self.pricing.estimate(params).feature_set, params)
        return [params for features, params in by_features.items() if features]

    def _by_probes(self, dear: list[Trial]) -> list[Action]:
        probes = {t.entry: t for t in self.run.trials if t.sample == _PROBE_SAMPLE}
        for trial in dear:
            if trial.entry not in probes:
                probe = Trial(0, trial.params, trial.seed, role=Role.PROBE, entry=trial.entry)
                probe.sample = _PROBE_SAMPLE
                return [Add(self.pricing.priced(probe))]
        if any(probe.active for probe in probes.values()):
            return []

        def merit(trial: Trial) -> tuple[float, float]:
            probe = probes[trial.entry]
            return score(probe, "auc_exact") if probe.state == "complete" else NO_SCORE

        return [Add(max(dear, key=merit))]
