"""The journal's trials as an Optuna study. It is built anew for each suggestion."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any

import optuna
from optuna.samplers import BaseSampler
from optuna.storages import InMemoryStorage
from optuna.trial import FrozenTrial, TrialState

from search.state.records import Trial
from search.strategy.curves import best_score_until, has_collapsed, scores_by_rung
from search.strategy.sampling.axes import Axes

# Every metric is a fraction.
_WORST = 0.0
_STATES = {
    "pending": TrialState.RUNNING,
    "running": TrialState.RUNNING,
    "complete": TrialState.COMPLETE,
    "failed": TrialState.FAIL,
}


@contextmanager
def quiet_optuna() -> Iterator[None]:
    """Keep Optuna's notes and warnings off the terminal meanwhile."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)


class _Shared(FrozenTrial):
    """A storage copies each trial deeply, which would take a second for 2,000 of them."""

    def __deepcopy__(self, memo: Any) -> "_Shared":
        twin = object.__new__(_Shared)
        vars(twin).update(vars(self))
        return twin


class StudyBuilder:
    """A trial's value is its best score so far, and step k its best score up to rung k.

    One that is paused, was stopped or has diverged is PRUNED, the last with no score.
    """

    def __init__(self, axes: Axes, rungs: Sequence[float]) -> None:
        self._axes, self._rungs, self._priors = axes, rungs, axes.space.default_params()
        self._frozen: dict[int, tuple[Any, FrozenTrial]] = {}
        self._told: set[tuple[int, TrialState]] = set()

    def build(self, trials: Sequence[Trial], sampler: BaseSampler, tell: bool) -> optuna.Study:
        """tell: the sampler's `after_trial` is called for each that has ended since last time."""
        storage = InMemoryStorage()
        study = optuna.create_study(storage=storage, sampler=sampler, direction="maximize")
        study.stop = lambda: None  # type: ignore[method-assign]  # the scheduler ends a search
        study_id = storage.get_study_id_from_name(study.study_name)
        for position, trial in enumerate(trials):
            for name, value in trial.notes.get("study", {}).items():
                storage.set_study_system_attr(study_id, name, value)
            frozen = self._freeze(position, trial)
            if tell and frozen.state.is_finished() and (position, frozen.state) not in self._told:
                self._told.add((position, state := frozen.state))
                (running := copy.deepcopy(frozen)).state = TrialState.RUNNING
                storage.create_new_trial(study_id, running)
                study.tell(position, frozen.value if state == TrialState.COMPLETE else None, state)
            else:
                storage.create_new_trial(study_id, frozen)
        return study

    def _freeze(self, position: int, trial: Trial) -> FrozenTrial:
        facts = trial.params, trial.state, len(trial.evaluations), trial.evaluations[-1:]
        if self._frozen.get(position, (None,))[0] != facts:
            params, whole = self._axes.encode(trial.params), self._axes.distributions
            enqueued = {"fixed_params": params} if trial.params == self._priors else {}
            frozen = _Shared(
                position,
                *self._outcome(trial),
                datetime.fromtimestamp(trial.started or 0),
                datetime.fromtimestamp(trial.ended or 0) if trial.finished else None,
                params=params,
                distributions={name: whole[name] for name in params},
                user_attrs={},
                system_attrs=trial.notes.get("trial", {}) | enqueued,
                intermediate_values=dict(enumerate(self._scores(trial))),
                trial_id=position,
            )
            self._frozen[position] = facts, frozen
        return self._frozen[position][1]

    def _scores(self, trial: Trial) -> tuple[float, ...]:
        sound = trial.state not in ("diverged", "failed")
        return scores_by_rung(trial, self._axes.space.metric.key, self._rungs) if sound else ()

    def _outcome(self, trial: Trial) -> tuple[TrialState, float | None]:
        space, scores = self._axes.space, self._scores(trial)
        if space.sampler == "gp" and (scores or trial.state == "diverged"):
            # It reads complete trials alone, so it gets the first rung's scores, which all share.
            return TrialState.COMPLETE, scores[0] if scores else _WORST
        state = _STATES.get(trial.state, TrialState.PRUNED)
        if not scores or state == TrialState.RUNNING:
            return state, None
        collapsed = has_collapsed(trial, space.metric.key)
        return state, _WORST if collapsed else best_score_until(trial, space.metric.key)
