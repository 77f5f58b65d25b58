"""The export of a finished or running search as an Optuna study, for Optuna's own tools."""

from datetime import datetime

import optuna
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState, create_trial

from search.state.records import Run, Trial
from search.strategy.sampling.axes import Axes
from search.strategy.sampling.study import quiet_optuna

_STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED}


@quiet_optuna()
def build_study(run: Run, storage: str | BaseStorage | None = None) -> optuna.Study:
    """Create an Optuna study that holds a run's finished search trials.

    A step is the index of a validation among all the epochs at which any trial validated, which the
    study's user attribute `epoch_of_step` lists. Each trial's number and state in the run are its
    user attributes `trial` and `state`. One that diverged, failed or has no score is `FAIL`.

    Args:
        run: The search, which need not have ended.
        storage: The Optuna storage to write to, or its URL. None keeps the study in memory.

    Returns:
        The new study, which is named after the search.
    """
    trials = [trial for trial in run.search_trials if trial.finished]
    epochs = sorted({evaluation.epoch for trial in trials for evaluation in trial.evaluations})
    steps = {epoch: step for step, epoch in enumerate(epochs)}
    study = optuna.create_study(storage=storage, study_name=run.space.name, direction="maximize")
    study.set_user_attr("metric", run.space.metric.name)
    study.set_user_attr("epoch_of_step", epochs)
    axes = Axes(run.space, dense=False)
    study.add_trials(_to_optuna_trial(run, axes, trial, steps) for trial in trials)
    return study


def _to_optuna_trial(run: Run, axes: Axes, trial: Trial, steps: dict[float, int]) -> FrozenTrial:
    best = trial.best(run.metric)
    state = _STATES.get(trial.state, TrialState.FAIL) if best else TrialState.FAIL
    params = axes.encode(trial.params)
    intermediate_values = {
        steps[evaluation.epoch]: evaluation.val[run.metric] for evaluation in trial.evaluations
    }
    frozen = create_trial(
        state=state,
        value=best.val[run.metric] if best and state != TrialState.FAIL else None,
        params=params,
        distributions={name: axes.distributions[name] for name in params},
        intermediate_values=intermediate_values,
        user_attrs={"trial": trial.number, "state": trial.state},
    )
    if trial.started and trial.ended:
        frozen.datetime_start = datetime.fromtimestamp(trial.started)
        frozen.datetime_complete = datetime.fromtimestamp(trial.ended)
    return frozen
