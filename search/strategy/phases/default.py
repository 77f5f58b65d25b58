"""The first phase: the default configuration, and a model whatever time there is."""

import math

from search.state.cost import was_cut_short
from search.state.ranking import leaderboard
from search.state.records import Role, Trial
from search.strategy.actions import Action, Add, Resume
from search.strategy.budget import TimeBudget
from search.strategy.phases.base import Phase

# Time is tight if the default configuration could not report this many times over.
_SAFETY = 3
# The training images of the first probe, and how many times more each further one has.
_FIRST_SAMPLE, _GROWTH = 256, 4


class DefaultPhase(Phase):
    """Trains the default configuration as trial 0, and goes on with trials that were cut short.

    Where time is tight, it first trains on a small sample of the images. That gives a model to fall
    back on, and shows this machine's speed. If not all the images fit, the sample grows instead.
    """

    def next_actions(self) -> list[Action]:
        """Return the start of trial 0, of a probe, or of a trial that was cut short."""
        run, budget = self.run, self.budget
        if not run.trials:
            first = self.pricing.priced(Trial(0, self.space.default_params(), self.space.seed))
            if not self._is_tight(first):
                return [Add(first)]
            first.state = "pruned"
            return [Add(first), Add(self._probe(_FIRST_SAMPLE, self._first_validation(first)))]
        stopped = [t for t in run.trials if t.state == "pruned" and was_cut_short(t, self.space)]
        if not stopped or budget.is_over or (not budget.is_known and self._is_busy()):
            return []
        for trial in stopped:
            # A part of a search trial is worth having, and of a finalist it is not.
            epoch = trial.epochs + self._first_validation(trial) if trial.competes else math.inf
            if trial.role not in (Role.PROBE, Role.REQUESTED) and budget.can_reach(trial, epoch):
                return [Resume(trial, trial.until)]
        return self._without_a_whole_trial()

    def _without_a_whole_trial(self) -> list[Action]:
        run, first = self.run, self.run.trials[0]
        if self._is_busy() or any(trial.evaluations for trial in run.search_trials):
            return []
        if not any(trial.model for trial in leaderboard(run)):
            return [Resume(first, None)] if was_cut_short(first, self.space) else []
        sample = _GROWTH * max(trial.sample or 0 for trial in run.trials)
        probe = self._probe(sample, None)
        fits = self.budget.can_reach(probe, self._first_validation(probe))
        return [Add(probe)] if fits and 0 < sample < run.images[0] else []

    def _is_tight(self, first: Trial) -> bool:
        if not isinstance(self.budget, TimeBudget) or self.run.images[0] < 2 * _FIRST_SAMPLE:
            return False
        estimate = self.pricing.estimate(first.params)
        seconds = estimate.feature_seconds + estimate.epoch_seconds * self._first_validation(first)
        return _SAFETY * seconds > self.budget.seconds_to_train()

    def _is_busy(self) -> bool:
        return any(trial.active for trial in self.run.trials)

    def _first_validation(self, trial: Trial) -> float:
        settings = self.space.settings(trial.params)
        return min(settings.eval_every or 1, settings.epochs)

    def _probe(self, sample: int, until: float | None) -> Trial:
        params, seed = self.space.default_params(), self.space.seed
        probe = Trial(0, params, seed, role=Role.PROBE, sample=sample, until=until)
        return self.pricing.priced(probe)
