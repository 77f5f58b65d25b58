"""What MLflow should show for a search and for each trial, as plain data.

Everything here follows from the journal alone, timestamps too. MLflow stores an identical point
only once, so writing an entry again changes nothing.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from protoprop.support.files import encodable
from protoprop.support.hashing import checksum
from search.effects import Effects
from search.privacy import redact
from search.report import settings
from search.report.final_model import composition
from search.report.headline import METRICS_LEGEND, headline
from search.report.notices import demo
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

_CURVES = ("hm", "auc", "hm_seen", "hm_unseen")
_DELIVERED = ("accuracy", "seen_accuracy", "unseen_accuracy", "hm", "auc", "ece")
_LONGEST_NAME, _LONGEST_TEXT = 200, 4000
_STATUS = {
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
    key: str
    value: float
    timestamp: int
    step: int


@dataclass(frozen=True)
class RunRecord:
    """An MLflow run. Its params can never change, so whatever can is a tag. Times are in ms."""

    name: str
    status: str
    started: int | None
    ended: int | None
    params: dict[str, str]
    tags: dict[str, str]
    points: list[MetricPoint]


def trial_entry(run: Run, trial: Trial, known: int, live: bool) -> RunRecord:
    """known: how many of its evaluations MLflow has. live: whether the launch is still going."""
    finalist = trial.is_finalist
    name = f"trial {trial.source} ({trial.variation})" if finalist else f"trial {trial.number}"
    tags = {
        TRIAL_TAG: trial.number,
        "kind": "finalist" if finalist else run.kind,
        "role": trial.role.value,
        LABEL_TAG: label(run),
        "state": trial.state,
        "source_trial": trial.source,
        "fold": trial.fold,
        "origin": trial.origin,
        "node": trial.node,
        "device": trial.device,
        ERROR_TAG: trial.error,
        ATTEMPT_TAG: attempt(trial),
        EVALUATIONS_TAG: len(trial.evaluations),
    }
    return RunRecord(
        name=f"{name} of {label(run)}",
        status=_STATUS[trial.state] if live or trial.finished else "KILLED",
        started=_milliseconds(trial.started),
        ended=_milliseconds(trial.ended),
        params=_texts({**trial.params, "seed": trial.seed}),
        tags=_texts(tags),
        points=list(_trial_points(run, trial, known)),
    )


def search_entry(run: Run, status: str, effects: Effects | None = None) -> RunRecord:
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
        LABEL_TAG: label(run),
        "folder": run.folder.absolute(),
        "run_cap": space.run_cap,
        SEARCH_TAG: run.id,
        HISTORY_TAG: " ".join(marks[-1] for marks in history(run) if marks),
    }
    if run.launches:
        tags |= {"command": run.launches[-1].command, "hardware": run.launches[-1].hardware}
    values = {}
    result = SearchResult(run)
    if status != "RUNNING" and run.kind == "search" and (best := result.winner):
        chosen = {"trial": best.trial.number, **best.params}
        tags |= {WINNER_PREFIX + name: value for name, value in chosen.items()}
        values = _headline("best_val", best.val, run.metric) | _test_values(result)
        for effect in effects.settings if effects else ():
            values[f"importance/{_legal(effect.name)}"] = effect.importance
    times = [launch.seen for launch in run.launches] + [use.time for use in run.tests]
    return RunRecord(
        name=label(run),
        status=status,
        started=_milliseconds(run.launches[0].started if run.launches else None),
        ended=_milliseconds(run.launches[-1].seen if run.launches else None),
        params=_texts(params),
        tags=_texts(tags),
        points=list(_points(values, max(times, default=0), step=len(run.trials))),
    )


def label(run: Run) -> str:
    """Return a name that tells this search from the others in its experiment."""
    name = run.space.name if run.experiment else run.folder.resolve().name
    return f"{encodable(name)} #{run.id[:4]}"


def rung_metric(run: Run, rung: float) -> str:
    """Return the name of the metric that holds a trial's best score up to that epoch."""
    return f"{run.space.metric.name}_at_epoch_{rung:g}"


def description(run: Run, effects: Effects | None) -> str:
    """Return the parent run's description in Markdown: the headline results, and a guide."""
    result = SearchResult(run)
    top = headline(result)
    lines = [f"**{notice.title}** {notice.text}" for notice in demo(run)]
    lines += [f"**{r.label}: {r.value}.** {' '.join(r.notes)}" for r in top.results]
    if result.final_model:
        made_of = composition(run, result.final_model)
        lines.append(f"**Model to use:** this run's logged model, which is `best/`: {made_of}.")
    if top.results and run.space.searched:
        finding = as_markdown(settings.finding(run, effects))
        lines.append(f"**Settings:** {top.title}. {finding}")
    lines.append(f"Scores here are in percent, and metrics are fractions. {METRICS_LEGEND}")
    return "\n\n".join([*lines, GUIDE])


def attempt(trial: Trial) -> str | None:
    """Tells a trial from one that was trained again under its number, after losing its weights."""
    return str(trial.evaluations[0].time) if trial.evaluations else None


def history(run: Run) -> tuple[list[str], list[str]]:
    """A mark for each launch and each test. Copies of a run share those from before the copy."""
    return (
        [f"launch@{launch.started}" for launch in run.launches],
        [f"test@{use.time}" for use in run.tests],
    )


def _test_values(result: SearchResult) -> dict[str, float]:
    """The winner's test. A metric cannot be deleted, so an earlier winner's figures turn NaN."""
    if not result.run.tests:
        return {}
    last = result.run.tests[-1]
    values = _headline("test", last.test, result.run.metric)
    delivered: Mapping[str, Any] = last.details.get("delivered") or {}
    values |= {f"delivered_{key}": delivered[key] for key in _DELIVERED if key in delivered}
    for name, own in delivered.get("groups", {}).items():
        values |= {_legal(f"delivered_{name}/{key}"): own[key] for key in _DELIVERED if key in own}
    return values if result.test else dict.fromkeys(values, math.nan)


def _headline(prefix: str, figures: Mapping[str, float], metric: str) -> dict[str, float]:
    """The few figures that people quote. summary.json has all, and here they would bury these."""
    shown = (*_CURVES, "hm_at_val_bias", metric)
    return {f"{prefix}_{k}": v for k, v in figures.items() if k.removesuffix("_se") in shown}


def _trial_points(run: Run, trial: Trial, known: int) -> Iterator[MetricPoint]:
    best: Evaluation | None = None
    metric, seconds = run.metric, 0.0
    for index, evaluation in enumerate(trial.evaluations):
        seconds += evaluation.seconds
        if evaluation.beats(best, metric):
            best = evaluation
        if index < known:
            continue
        val = evaluation.val
        values = {"epoch": evaluation.epoch, "seconds": seconds}
        values |= {f"curve/val_{key}": val[key] for key in (*_CURVES, metric) if key in val}
        values = {f"curve/{_legal(k)}": loss for k, loss in evaluation.losses.items()} | values
        # MLflow's tables show a metric's last point, so these only move when the trial improves.
        if evaluation is best:
            values |= {_legal(f"val_{key}"): value for key, value in val.items()}
            values["best_epoch"] = evaluation.epoch
        if best and evaluation.epoch in run.rungs:
            values[rung_metric(run, evaluation.epoch)] = best.val[metric]
        values |= {f"system/{key}": value for key, value in evaluation.system.items()}
        yield from _points(values, evaluation.time, round(evaluation.epoch * STEPS_PER_EPOCH))


def _legal(name: str) -> str:
    """MLflow refuses a whole request for one odd name. The checksum keeps such names apart."""
    if len(name) <= _LONGEST_NAME and re.fullmatch(r"\w[\w.: -]*(/\w[\w.: -]*)*", name):
        return name
    plain = re.sub(r"\W+", "_", name)
    return f"{plain[:_LONGEST_NAME]}-{checksum(name)[:4]}"


def _points(values: Mapping[str, float], time: float, step: int) -> Iterator[MetricPoint]:
    # MLflow stores an infinity as 1.8e308, which flattens every chart that it is in.
    kept = {key: value for key, value in values.items() if not math.isinf(value)}
    return (MetricPoint(key, value, round(time * 1000), step) for key, value in kept.items())


def _texts(values: Mapping[str, object]) -> dict[str, str]:
    texts = {key: encodable(str(value)) for key, value in values.items() if value is not None}
    return {key: redact(text)[:_LONGEST_TEXT] for key, text in texts.items()}


def _milliseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1000)
