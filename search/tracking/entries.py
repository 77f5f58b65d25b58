"""What MLflow should show for a search and for each trial, as plain data.

Everything here follows from the journal alone, timestamps too. MLflow stores an identical point
only once, so writing an entry again changes nothing.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from protoprop.support.files import escape_surrogates
from protoprop.support.hashing import checksum
from search.effects import Effects
from search.privacy import redact
from search.report import settings
from search.report.final_model import describe_members
from search.report.headline import METRICS_LEGEND, headline
from search.report.notices import demo_notices
from search.report.tables import as_markdown
from search.state.records import Evaluation, Run, Trial
from search.state.result import SearchResult

STEPS_PER_EPOCH = 1000
SEARCH_TAG = "protoprop.search"
HISTORY_TAG = "protoprop.history"
TRIAL_TAG = "trial"
LABEL_TAG = "search"
ERROR_TAG = "error"
EVALUATIONS_TAG = "protoprop.evaluations"
ATTEMPT_TAG = "protoprop.attempt"
WINNER_PREFIX = "best."

_CURVE_METRICS = ("hm", "auc", "hm_seen", "hm_unseen")
_FINAL_MODEL_METRICS = ("accuracy", "seen_accuracy", "unseen_accuracy", "hm", "auc", "ece")
_MAX_NAME_LENGTH = 200
_MAX_TEXT_LENGTH = 4000
_MLFLOW_STATUS = {
    "pending": "SCHEDULED",
    "running": "RUNNING",
    "paused": "SCHEDULED",
    "complete": "FINISHED",
    "pruned": "FINISHED",
    "diverged": "FAILED",
    "failed": "FAILED",
}
GUIDE = (
    "One search; its child runs are the trials. Its `best_val_*` metrics are the winner's means "
    "over fresh seeds, `test_*` the same on the test, and `delivered_*` those of `best/`. A "
    "trial's `val_*` metrics are those of its best validation, `*_at_epoch_*` compare trials at "
    "equal training, and `curve/*` has every validation. A step is a thousandth of an epoch. The "
    "artifact `report.html` has the rest."
)


class MetricPoint(NamedTuple):
    """One value of a metric, with the fields of MLflow's `Metric` in their order.

    Args:
        key: The metric's name.
        value: Its value.
        timestamp: When it was recorded, in Unix milliseconds.
        step: For a trial, thousandths of an epoch. For a search, its number of trials.
    """

    key: str
    value: float
    timestamp: int
    step: int


@dataclass(frozen=True)
class RunEntry:
    """What one MLflow run should hold.

    Args:
        name: Its name in the UI.
        status: One of MLflow's statuses, such as "RUNNING".
        started: When it started, in Unix milliseconds, or None if it has not.
        ended: When it ended, in the same way.
        params: The values that can never change, as MLflow allows no change to a param.
        tags: The values that can change.
        points: The metric values to write.
    """

    name: str
    status: str
    started: int | None
    ended: int | None
    params: dict[str, str]
    tags: dict[str, str]
    points: list[MetricPoint]


def trial_entry(run: Run, trial: Trial, written_evaluations: int, live: bool) -> RunEntry:
    """Describe the child run of one trial.

    Args:
        run: The search.
        trial: One of its trials.
        written_evaluations: How many of the trial's evaluations MLflow already has.
        live: Whether the launch is still running. If not, an unfinished trial is shown as KILLED.

    Returns:
        The entry, with metric points only for the evaluations that MLflow lacks.
    """
    if trial.is_finalist:
        name = f"trial {trial.source} ({trial.seed_or_fold})"
    else:
        name = f"trial {trial.number}"
    tags = {
        TRIAL_TAG: trial.number,
        "kind": "finalist" if trial.is_finalist else run.kind,
        "role": trial.role.value,
        LABEL_TAG: search_label(run),
        "state": trial.state,
        "source_trial": trial.source,
        "fold": trial.fold,
        "origin": trial.origin,
        "node": trial.node,
        "device": trial.device,
        ERROR_TAG: trial.error,
        ATTEMPT_TAG: attempt_id(trial),
        EVALUATIONS_TAG: len(trial.evaluations),
    }
    return RunEntry(
        name=f"{name} of {search_label(run)}",
        status=_MLFLOW_STATUS[trial.state] if live or trial.finished else "KILLED",
        started=_milliseconds(trial.started),
        ended=_milliseconds(trial.ended),
        params=_as_strings({**trial.params, "seed": trial.seed}),
        tags=_as_strings(tags),
        points=list(_trial_points(run, trial, written_evaluations)),
    )


def search_entry(run: Run, status: str, effects: Effects | None = None) -> RunEntry:
    """Describe the parent run of a search.

    Args:
        run: The search.
        status: The MLflow status to give it.
        effects: The estimated effects of its settings, whose importances become metrics.

    Returns:
        The entry. It has the winner's settings and metrics unless the status is "RUNNING".
    """
    space = run.space
    params = {
        "dataset": run.dataset_name,
        "fingerprint": run.fingerprint,
        "method": space.sampler,
        "metric": space.metric.name,
        "early_terminate": space.early_terminate.type,
        "search_seed": space.seed,
    }
    tags: dict[str, object] = {
        "kind": "parent",
        LABEL_TAG: search_label(run),
        "folder": run.folder.absolute(),
        "run_cap": space.run_cap,
        SEARCH_TAG: run.id,
        HISTORY_TAG: " ".join(marks[-1] for marks in history_marks(run) if marks),
    }
    if run.launches:
        tags |= {"command": run.launches[-1].command, "hardware": run.launches[-1].hardware}
    metrics = {}
    result = SearchResult(run)
    has_results = status != "RUNNING" and run.kind == "search"
    winner = result.winner if has_results else None
    if winner:
        winner_tags = {"trial": winner.trial.number, **winner.params}
        tags |= {WINNER_PREFIX + name: value for name, value in winner_tags.items()}
        metrics = _headline_metrics("best_val", winner.val, run.metric) | _test_metrics(result)
        if effects:
            for effect in effects.settings:
                metrics[f"importance/{_valid_name(effect.name)}"] = effect.importance
    times = [launch.seen for launch in run.launches] + [use.time for use in run.tests]
    return RunEntry(
        name=search_label(run),
        status=status,
        started=_milliseconds(run.launches[0].started if run.launches else None),
        ended=_milliseconds(run.launches[-1].seen if run.launches else None),
        params=_as_strings(params),
        tags=_as_strings(tags),
        points=list(_points(metrics, max(times, default=0), step=len(run.trials))),
    )


def search_label(run: Run) -> str:
    """Return a name that tells a search from the others in its experiment.

    Args:
        run: The search.

    Returns:
        Its folder's name and the start of its id, such as "shoes #3fa2". If the run was given an
        experiment to share with others, its space's name stands in place of the folder's.
    """
    name = run.space.name if run.experiment else run.folder.resolve().name
    return f"{escape_surrogates(name)} #{run.id[:4]}"


def rung_metric(run: Run, rung: float) -> str:
    """Return the name of the metric that holds a trial's best score up to a rung.

    Args:
        run: The search.
        rung: The rung's epoch.

    Returns:
        A name such as "val_hm_at_epoch_5".
    """
    return f"{run.space.metric.name}_at_epoch_{rung:g}"


def description(run: Run, effects: Effects | None) -> str:
    """Compose the description that MLflow shows on the parent run's page.

    Args:
        run: The search.
        effects: The estimated effects of its settings, if there are any.

    Returns:
        Markdown with the headline results, and a guide to the metrics.
    """
    result = SearchResult(run)
    summary = headline(result)
    lines = [f"**{notice.title}** {notice.text}" for notice in demo_notices(run)]
    for figure in summary.results:
        lines.append(f"**{figure.label}: {figure.value}.** {' '.join(figure.notes)}")
    if result.final_model:
        made_of = describe_members(run, result.final_model)
        lines.append(f"**Model to use:** this run's logged model, which is `best/`: {made_of}.")
    if summary.results and run.space.searched:
        finding = as_markdown(settings.describe_effects(run, effects))
        lines.append(f"**Settings:** {summary.title}. {finding}")
    lines.append(f"Scores here are in percent, and metrics are fractions. {METRICS_LEGEND}")
    return "\n\n".join([*lines, GUIDE])


def attempt_id(trial: Trial) -> str | None:
    """Return an id that changes if a trial starts over, as it does after losing its weights.

    Args:
        trial: The trial.

    Returns:
        The time of its first evaluation as a string, or None if it has no evaluation yet.
    """
    return str(trial.evaluations[0].time) if trial.evaluations else None


def history_marks(run: Run) -> tuple[list[str], list[str]]:
    """Return a unique mark for each launch of a search, and for each of its tests.

    Copies of a run folder have the same id, but share only the marks from before the copy.

    Args:
        run: The search.

    Returns:
        The launches' marks and the tests' marks, each oldest first.
    """
    return (
        [f"launch@{launch.started}" for launch in run.launches],
        [f"test@{use.time}" for use in run.tests],
    )


def _test_metrics(result: SearchResult) -> dict[str, float]:
    """Return the metrics of the last test, for the winner and for the final model.

    MLflow cannot delete a metric, so they are all NaN if that test is no longer the current one.
    """
    if not result.run.tests:
        return {}
    last_test = result.run.tests[-1]
    metrics = _headline_metrics("test", last_test.test, result.run.metric)
    final_scores: Mapping[str, Any] = last_test.details.get("delivered") or {}
    for key in _FINAL_MODEL_METRICS:
        if key in final_scores:
            metrics[f"delivered_{key}"] = final_scores[key]
    for column, column_scores in final_scores.get("groups", {}).items():
        for key in _FINAL_MODEL_METRICS:
            if key in column_scores:
                metrics[_valid_name(f"delivered_{column}/{key}")] = column_scores[key]
    return metrics if result.test else dict.fromkeys(metrics, math.nan)


def _headline_metrics(prefix: str, figures: Mapping[str, float], metric: str) -> dict[str, float]:
    """Return the few figures that people quote. The rest, in summary.json, would bury them."""
    shown = (*_CURVE_METRICS, "hm_at_val_bias", metric)
    return {
        f"{prefix}_{name}": value
        for name, value in figures.items()
        if name.removesuffix("_se") in shown
    }


def _trial_points(run: Run, trial: Trial, written_evaluations: int) -> Iterator[MetricPoint]:
    """Yield the metric points of the trial's evaluations that MLflow does not have yet."""
    best: Evaluation | None = None
    metric = run.metric
    seconds = 0.0
    for index, evaluation in enumerate(trial.evaluations):
        seconds += evaluation.seconds
        if evaluation.beats(best, metric):
            best = evaluation
        if index < written_evaluations:
            continue
        val = evaluation.val
        values = {f"curve/{_valid_name(name)}": loss for name, loss in evaluation.losses.items()}
        values |= {"epoch": evaluation.epoch, "seconds": seconds}
        values |= {f"curve/val_{key}": val[key] for key in (*_CURVE_METRICS, metric) if key in val}
        # MLflow's tables show a metric's last point, so these only move when the trial improves.
        if evaluation is best:
            values |= {_valid_name(f"val_{key}"): value for key, value in val.items()}
            values["best_epoch"] = evaluation.epoch
        if best and evaluation.epoch in run.rungs:
            values[rung_metric(run, evaluation.epoch)] = best.val[metric]
        values |= {f"system/{key}": value for key, value in evaluation.system.items()}
        yield from _points(values, evaluation.time, round(evaluation.epoch * STEPS_PER_EPOCH))


def _valid_name(name: str) -> str:
    """Return the name in a form that MLflow accepts, as one odd name fails a whole request.

    A name that has to be changed gets a checksum, which keeps such names apart.
    """
    if len(name) <= _MAX_NAME_LENGTH and re.fullmatch(r"\w[\w.: -]*(/\w[\w.: -]*)*", name):
        return name
    plain = re.sub(r"\W+", "_", name)
    return f"{plain[:_MAX_NAME_LENGTH]}-{checksum(name)[:4]}"


def _points(values: Mapping[str, float], time: float, step: int) -> Iterator[MetricPoint]:
    """Yield a point for each value that is not infinite. `time` is in Unix seconds."""
    for key, value in values.items():
        # MLflow stores an infinity as 1.8e308, which flattens every chart that it is in.
        if not math.isinf(value):
            yield MetricPoint(key, value, round(time * 1000), step)


def _as_strings(values: Mapping[str, object]) -> dict[str, str]:
    """Return the values that are not None as text for MLflow, shortened and without credentials."""
    return {
        key: redact(escape_surrogates(str(value)))[:_MAX_TEXT_LENGTH]
        for key, value in values.items()
        if value is not None
    }


def _milliseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1000)
