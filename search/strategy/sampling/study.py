"""The run's trials as an Optuna study, which is built anew for each proposal."""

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

# Every metric is a fraction, so none is lower than this.
_WORST_SCORE = 0.0
_STATES = {
    "pending": TrialState.RUNNING,
    "running": TrialState.RUNNING,
    "complete": TrialState.COMPLETE,
    "failed": TrialState.FAIL,
}


@contextmanager
def quiet_optuna() -> Iterator[None]:
    """Keep Optuna's log messages, and all warnings, off the terminal within the block."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)


class _ShallowCopiedTrial(FrozenTrial):
    """A trial whose deep copy is shallow.

    Optuna's storage copies each trial deeply, which would take a second for 2,000 of them.
    """

    def __deepcopy__(self, memo: Any) -> "_ShallowCopiedTrial":
        duplicate = object.__new__(_ShallowCopiedTrial)
        vars(duplicate).update(vars(self))
        return duplicate


class StudyBuilder:
    """Builds the Optuna study that a sampler sees, and caches the trials that have not changed.

    A trial's value is its best score so far, or 0 if it has learned nothing. Its intermediate value
    k is its best score up to rung k. One that is paused, was pruned or has diverged is `PRUNED`,
    the last with no score. For the sampler `gp`, every trial with a score is `COMPLETE`.

    Args:
        axes: The searched parameters as Optuna's distributions.
        rungs: The epochs of the run's rungs.
    """

    def __init__(self, axes: Axes, rungs: Sequence[float]) -> None:
        self._axes = axes
        self._rungs = rungs
        self._default_params = axes.space.default_params()
        # For each position, this has what the trial was like when it was converted, and the result.
        self._converted: dict[int, tuple[Any, FrozenTrial]] = {}
        self._told: set[tuple[int, TrialState]] = set()

    def build(self, trials: Sequence[Trial], sampler: BaseSampler, tell: bool) -> optuna.Study:
        """Create a study in memory, with these trials and the notes that the sampler left in them.

        Args:
            trials: The search trials. Each one's position here is its number in the study.
            sampler: The study's sampler.
            tell: Whether to call the sampler's `after_trial` for each trial that has ended since
                the last call, or has ended in another state.

        Returns:
            A study that maximises, on which `ask` gives the next trial.
        """
        storage = InMemoryStorage()
        study = optuna.create_study(storage=storage, sampler=sampler, direction="maximize")
        # Only the scheduler ends a search, and not a sampler.
        study.stop = lambda: None  # type: ignore[method-assign]
        study_id = storage.get_study_id_from_name(study.study_name)
        for position, trial in enumerate(trials):
            for name, value in trial.notes.get("study", {}).items():
                storage.set_study_system_attr(study_id, name, value)
            frozen = self._to_optuna_trial(position, trial)
            state = frozen.state
            if tell and state.is_finished() and (position, state) not in self._told:
                self._told.add((position, state))
                # Optuna calls `after_trial` only when a running trial is told its result.
                running = copy.deepcopy(frozen)
                running.state = TrialState.RUNNING
                storage.create_new_trial(study_id, running)
                study.tell(position, frozen.value if state == TrialState.COMPLETE else None, state)
            else:
                storage.create_new_trial(study_id, frozen)
        return study

    def _to_optuna_trial(self, position: int, trial: Trial) -> FrozenTrial:
        snapshot = trial.params, trial.state, len(trial.evaluations), trial.evaluations[-1:]
        cached = self._converted.get(position)
        if cached is not None and cached[0] == snapshot:
            return cached[1]
        params = self._axes.encode(trial.params)
        # This marks the default configuration as Optuna marks a trial that was enqueued.
        enqueued = {"fixed_params": params} if trial.params == self._default_params else {}
        state, value = self._state_and_value(trial)
        frozen = _ShallowCopiedTrial(
            number=position,
            state=state,
            value=value,
            datetime_start=datetime.fromtimestamp(trial.started or 0),
            datetime_complete=datetime.fromtimestamp(trial.ended or 0) if trial.finished else None,
            params=params,
            distributions={name: self._axes.distributions[name] for name in params},
            user_attrs={},
            system_attrs=trial.notes.get("trial", {}) | enqueued,
            intermediate_values=dict(enumerate(self._rung_scores(trial))),
            trial_id=position,
        )
        self._converted[position] = snapshot, frozen
        return frozen

    def _rung_scores(self, trial: Trial) -> tuple[float, ...]:
        if trial.state in ("diverged", "failed"):
            return ()
        return scores_by_rung(trial, self._axes.space.metric.key, self._rungs)

    def _state_and_value(self, trial: Trial) -> tuple[TrialState, float | None]:
        space = self._axes.space
        scores = self._rung_scores(trial)
        if space.sampler == "gp" and (scores or trial.state == "diverged"):
            # It reads complete trials alone, so it gets the first rung's scores, which all share.
            return TrialState.COMPLETE, scores[0] if scores else _WORST_SCORE
        state = _STATES.get(trial.state, TrialState.PRUNED)
        if not scores or state == TrialState.RUNNING:
            return state, None
        if has_collapsed(trial, space.metric.key):
            return state, _WORST_SCORE
        return state, best_score_until(trial, space.metric.key)
