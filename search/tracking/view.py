"""A saved view for MLflow's UI, whose own default hides the trials and all their figures."""

import json

from search.effects import Effects
from search.state.records import Run
from search.strategy.curves import common_rung
from search.tracking.entries import LABEL_TAG, rung_metric

_VIEW_KEY = "leaderboard"
# MLflow reads the view from this tag of the experiment.
TAG = f"mlflow.sharedViewState.{_VIEW_KEY}"
WINNER_TAG = "winner"
# Widths are in pixels. This is what a window of 1,600 leaves for the table.
_TABLE_WIDTH = 1270
_MIN_SETTING_WIDTH = 72
_NAME_COLUMN = "attributes.`Run Name`"
_STATUS_COLUMN = "runDateAndNestInfo"


def page(experiment_id: str) -> str:
    """Return the address of an experiment's saved view within MLflow's UI.

    Args:
        experiment_id: MLflow's id for the experiment.

    Returns:
        The part of the URL that follows the UI's own address, from the `#` on.
    """
    # Without the workflow type, the UI opens on LLM traces.
    query = f"workflowType=machine_learning&viewStateShareKey={_VIEW_KEY}"
    return f"#/experiments/{experiment_id}/runs?{query}"


def leaderboard_view(run: Run, effects: Effects | None = None, is_shared: bool = False) -> str:
    """Lay out a view of the search trials, best first, with learning curves and parallel axes.

    Args:
        run: The search whose settings get columns.
        effects: What its settings do. If not all have room, the most important are shown.
        is_shared: Whether the experiment has other searches, so that a column must say which search
            each trial belongs to.

    Returns:
        The view as JSON, which is the value of the experiment's `TAG`.
    """
    metric = run.space.metric.name
    by_importance = [effect.parameter.name for effect in effects.settings] if effects else []
    searched = [parameter.name for parameter in run.space.searched]
    setting_names = list(dict.fromkeys(by_importance + searched))
    widths = {_NAME_COLUMN: 110, _STATUS_COLUMN: 44, f"tags.`{WINNER_TAG}`": 66, "tags.`state`": 90}
    if is_shared:
        widths[f"tags.`{LABEL_TAG}`"] = 170
    widths |= {f"metrics.`{metric}`": 80, "metrics.`epoch`": 60}
    free_width = _TABLE_WIDTH - sum(widths.values())
    setting_names = setting_names[: free_width // _MIN_SETTING_WIDTH]
    for name, width in _column_widths(setting_names, free_width).items():
        widths[f"params.`{name}`"] = width
    # Parallel coordinates leave out a trial that lacks one of their parameters.
    axes = [name for name in setting_names if not run.space.parameters[name].when]
    rung = common_rung(run)
    at_equal_training = rung_metric(run, run.rungs[rung]) if rung < len(run.rungs) else metric
    charts: list[dict[str, object]] = [
        {
            "type": "LINE",
            "metricKey": f"curve/{metric}",
            "useGlobalXaxisKey": True,
            "lineSmoothness": 0,
            "displayPoints": True,
        },
        {"type": "PARALLEL", "selectedParams": axes, "selectedMetrics": [at_equal_training]},
    ]
    state = {
        "searchFilter": f"tags.kind = '{run.kind}'",
        "orderByKey": f"metrics.`{metric}`",
        "orderByAsc": False,
        "selectedColumns": [
            column for column in widths if column not in (_NAME_COLUMN, _STATUS_COLUMN)
        ],
        "columnOrder": [*widths, "duration"],
        "columnWidths": widths,
        "runsHiddenMode": "FIRST_20_RUNS",
        "globalLineChartConfig": {"xAxisKey": "metric", "selectedXAxisMetricKey": "epoch"},
        "isAccordionReordered": True,  # Otherwise our section is sorted among the generated ones.
        "compareRunSections": [
            {"uuid": _VIEW_KEY, "name": "Search", "display": True, "columns": 1}
        ],
        "compareRunCharts": [
            chart | {"uuid": chart["type"], "metricSectionId": _VIEW_KEY} for chart in charts
        ],
    }
    created = round(run.launches[0].started * 1000) if run.launches else 0
    return json.dumps({"name": "Leaderboard", "createdAt": created, "state": json.dumps(state)})


def _column_widths(names: list[str], total_width: int) -> dict[str, int]:
    """Return a width for each column that shows its name, or as much of it as there is room for."""
    full_widths = {name: max(24 + 7 * len(name), _MIN_SETTING_WIDTH) for name in names}
    max_width = max(full_widths.values(), default=0)
    while sum(min(width, max_width) for width in full_widths.values()) > total_width:
        max_width -= 1
    return {name: min(width, max_width) for name, width in full_widths.items()}
