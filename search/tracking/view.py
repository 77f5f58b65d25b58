"""A saved view for MLflow's UI, whose own default hides the trials and all their figures."""

import json

from search.effects import Effects
from search.state.records import Run
from search.strategy.curves import common_rung
from search.tracking.entries import LABEL_TAG, rung_metric

_KEY = "leaderboard"
TAG = f"mlflow.sharedViewState.{_KEY}"
WINNER_TAG = "winner"
# In px: what a window of 1,600 px leaves for the table, and the least for a setting's column.
_TABLE_WIDTH, _NARROWEST = 1270, 72
_NAME, _STATUS = "attributes.`Run Name`", "runDateAndNestInfo"


def page(experiment: str) -> str:
    """The view's address within the UI. Without the workflow type, it opens on LLM traces."""
    return f"#/experiments/{experiment}/runs?workflowType=machine_learning&viewStateShareKey={_KEY}"


def leaderboard(run: Run, effects: Effects | None = None, is_shared: bool = False) -> str:
    """Return the value of the experiment's `TAG`: the search trials, best first.

    Args:
        run: The search whose settings get columns.
        effects: What its settings do. If not all have room, the most important are shown.
        is_shared: Whether the experiment has other searches, so that a column must name each one's.
    """
    metric = run.space.metric.name
    ranked = [effect.parameter.name for effect in effects.settings] if effects else []
    searched = list(dict.fromkeys([*ranked, *(p.name for p in run.space.searched)]))
    widths = {_NAME: 110, _STATUS: 44, f"tags.`{WINNER_TAG}`": 66, "tags.`state`": 90}
    widths |= {f"tags.`{LABEL_TAG}`": 170} if is_shared else {}
    widths |= {f"metrics.`{metric}`": 80, "metrics.`epoch`": 60}
    room = _TABLE_WIDTH - sum(widths.values())
    searched = searched[: room // _NARROWEST]
    widths |= {f"params.`{name}`": width for name, width in _fitted(searched, room).items()}
    # Parallel coordinates leave out a trial that lacks one of their parameters.
    axes = [name for name in searched if not run.space.parameters[name].when]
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
        "selectedColumns": [column for column in widths if column not in (_NAME, _STATUS)],
        "columnOrder": [*widths, "duration"],
        "columnWidths": widths,
        "runsHiddenMode": "FIRST_20_RUNS",
        "globalLineChartConfig": {"xAxisKey": "metric", "selectedXAxisMetricKey": "epoch"},
        "isAccordionReordered": True,  # or this section is sorted in among the generated ones
        "compareRunSections": [{"uuid": _KEY, "name": "Search", "display": True, "columns": 1}],
        "compareRunCharts": [
            chart | {"uuid": chart["type"], "metricSectionId": _KEY} for chart in charts
        ],
    }
    created = round(run.launches[0].started * 1000) if run.launches else 0
    return json.dumps({"name": "Leaderboard", "createdAt": created, "state": json.dumps(state)})


def _fitted(names: list[str], room: int) -> dict[str, int]:
    """Return a width for each column that shows its name, or as much of it as there is room for."""
    wanted = {name: max(24 + 7 * len(name), _NARROWEST) for name in names}
    widest = max(wanted.values(), default=0)
    while sum(min(width, widest) for width in wanted.values()) > room:
        widest -= 1
    return {name: min(width, widest) for name, width in wanted.items()}
