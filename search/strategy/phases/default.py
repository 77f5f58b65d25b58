"""The phase that trains the default configuration, and ensures a model however short time is."""

import math

from typing_extensions import override

from search.space.portfolio import BASE, entry_configuration
from search.state.cost import was_cut_short
from search.state.ranking import leaderboard
from search.state.records import Role, Trial
from search.strategy.actions import Action, Add, Continue
from search.strategy.budget import TimeBudget
from search.strategy.phases.base import Phase

# Time is ample for work if its estimate fits this many times over, and otherwise it is tight.
_SAFETY_FACTOR = 3
# The first probe has this many training images, and each further one so many times more.
_FIRST_SAMPLE_SIZE = 256
_SAMPLE_GROWTH = 4


class DefaultPhase(Phase):
    """Trains the default configuration as trial 0, and resumes trials that a deadline cut short.

    Where time is tight, something quicker goes first, which gives a model to fall back on and shows
    this machine's speed. That is the portfolio's quickest entry if there is ample time for it, and
    otherwise a probe on a small sample of the images. If no training on all the images fits in the
    time, the sample grows.
    """

    @override
    def next_actions(self) -> list[Action]:
        run, budget = self.run, self.budget
        if not run.trials:
            return self._start_default_trial()
        cut_short = [
            trial
            for trial in run.trials
            if trial.state == "pruned" and was_cut_short(trial, self.space)
        ]
        if not cut_short or budget.is_past_deadline:
            return []
        if not budget.is_known and self._has_active_trial():
            return []
        for trial in cut_short:
            # Part of a search trial is worth having, but a finalist is of use only if it is whole.
            useful_epoch = math.inf
            if trial.is_search_trial:
                useful_epoch = trial.epochs + self._first_validation_epoch(trial)
            is_resumable = trial.role not in (Role.PROBE, Role.REQUESTED)
            if is_resumable and budget.can_reach(trial, useful_epoch):
                return [Continue(trial, trial.until)]
        return self._train_fallback_model()

    def _start_default_trial(self) -> list[Action]:
        """Return the start of trial 0 or, if time is tight, of a quicker one that goes first."""
        trial = self.pricing.assign_price(Trial(0, self.space.default_params(), self.space.seed))
        first_validation = self._first_validation_epoch(trial)
        is_worth_sampling = self.run.images[0] >= 2 * _FIRST_SAMPLE_SIZE
        if not is_worth_sampling or self._has_ample_time(trial, first_validation):
            return [Add(trial)]
        # It takes the number 0, and waits as a trial that was cut short until there is time for it.
        trial.state = "pruned"
        quicker = self._quickest_entry() or self._new_probe(_FIRST_SAMPLE_SIZE, first_validation)
        return [Add(trial), Add(quicker)]

    def _quickest_entry(self) -> Trial | None:
        """Return a priced trial of the portfolio's quickest entry, if there is ample time for it.

        A small backbone that has seen all the images is much better than a large one on a sample.
        """
        space = self.space
        if space.run_cap < 2:
            return None
        entries = [
            self.new_entry_trial(index, entry_configuration(space, entry))
            for index, entry in enumerate(space.portfolio)
            if BASE not in entry
        ]
        quickest = min(
            (trial for trial in entries if self.pricing.may_meet_limits(trial.params)),
            key=self._estimate_seconds,
            default=None,
        )
        return quickest if quickest and self._has_ample_time(quickest) else None

    def _train_fallback_model(self) -> list[Action]:
        """Return a larger probe, if one fits, while no search trial has a score or is active.

        If not even a probe has given a model, trial 0 is trained however long it takes.
        """
        run = self.run
        default_trial = run.trials[0]
        if self._has_active_trial() or any(trial.evaluations for trial in run.search_trials):
            return []
        if not any(trial.model for trial in leaderboard(run)):
            return (
                [Continue(default_trial, None)] if was_cut_short(default_trial, self.space) else []
            )
        sample_size = _SAMPLE_GROWTH * max(trial.sample or 0 for trial in run.trials)
        probe = self._new_probe(sample_size, until=None)
        fits = self.budget.can_reach(probe, self._first_validation_epoch(probe))
        train_images = run.images[0]
        return [Add(probe)] if fits and 0 < sample_size < train_images else []

    def _has_ample_time(self, trial: Trial, epoch: float = math.inf) -> bool:
        """Return whether a new trial would reach an epoch in time even on a slow machine."""
        if not isinstance(self.budget, TimeBudget):
            return True
        seconds = self._estimate_seconds(trial, epoch)
        return _SAFETY_FACTOR * seconds <= self.budget.seconds_to_train()

    def _estimate_seconds(self, trial: Trial, epoch: float = math.inf) -> float:
        """Return a new trial's time up to an epoch or its end, with that of its features."""
        estimate = self.pricing.estimate(trial.params)
        epochs = min(epoch, self.space.epochs(trial.params))
        return estimate.feature_seconds + estimate.epoch_seconds * epochs

    def _has_active_trial(self) -> bool:
        return any(trial.active for trial in self.run.trials)

    def _first_validation_epoch(self, trial: Trial) -> float:
        settings = self.space.settings(trial.params)
        return min(settings.eval_every or 1, settings.epochs)

    def _new_probe(self, sample_size: int, until: float | None) -> Trial:
        """Return a priced trial of the default configuration on a sample of the images."""
        probe = Trial(
            0,
            self.space.default_params(),
            self.space.seed,
            role=Role.PROBE,
            sample=sample_size,
            until=until,
        )
        return self.pricing.assign_price(probe)
