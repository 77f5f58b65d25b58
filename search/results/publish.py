"""The files that a finished launch leaves in the run folder, all derived from the journal."""

from contextlib import closing
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from protoprop.support.files import atomic_write, encodable
from search.report.page import write_report
from search.state.journal import Journal
from search.state.records import Run, Trial
from search.state.summary import write_summary

FORMAT = 1
_TYPES = {int: pa.int64(), float: pa.float64(), bool: pa.bool_()}


def publish(run: Run) -> None:
    """summary.json, the Parquet tables and the report."""
    write_summary(run)
    for name, table in tables(run).items():
        if not name.startswith("finalist") or table.num_rows:
            with atomic_write(run.folder / f"{name}.parquet") as scratch:
                pq.write_table(table, scratch)
    write_report(run)


def count_test_use(folder: Path) -> None:
    """Records a use of the run's test set that was not its own test. Hold the run's lock."""
    with closing(Journal(folder)) as journal:
        journal.run.earlier_test_uses += 1
        journal.save_run()
        publish(journal.run)


def tables(run: Run) -> dict[str, pa.Table]:
    finalists = [
        _row(run, trial) | {"source": trial.source, "fold": trial.fold, "sample": trial.sample}
        for trial in run.trials
        if not trial.competes
    ]
    curves = [row for trial in run.search_trials for row in _curve(trial)]
    finalist_curves = [
        row | {"source": trial.source, "seed": trial.seed, "fold": trial.fold}
        for trial in run.trials
        if not trial.competes
        for row in _curve(trial)
    ]
    return {
        "trials": _table(run, [_row(run, trial) for trial in run.search_trials], "trial"),
        "finalists": _table(run, finalists, "trial"),
        "curves": _table(run, curves, "trial", "epoch"),
        "finalist_curves": _table(run, finalist_curves, "trial", "source", "seed", "epoch"),
    }


def _curve(trial: Trial) -> list[dict[str, Any]]:
    return [{"trial": trial.number} | each.by_name() for each in trial.evaluations]


def _row(run: Run, trial: Trial) -> dict[str, Any]:
    """`epochs` is how far the trial got; the parameter of that name is `max_epochs` here."""
    best = trial.best(run.metric)
    settings = [*run.space.parameters, *(name for params in run.requested for name in params)]
    names = {name: "max_epochs" if name == "epochs" else name for name in settings}
    return (
        {"trial": trial.number, "state": trial.state, "seed": trial.seed}
        | {column: trial.params.get(name) for name, column in names.items()}
        | {"val_hm": None, "val_auc": None}
        | {f"val_{name}": value for name, value in (best.val if best else {}).items()}
        | {"best_epoch": best and best.epoch, "epochs": trial.epochs}
        | {"seconds": float(trial.seconds), "error": trial.error and encodable(trial.error)}
        | {"role": trial.role.value}
    )


def _type(run: Run, column: str) -> pa.DataType:
    """By name, so that a column has one type in every run, even one where it is empty."""
    if column in run.space.known.field_names():
        return _TYPES.get(run.space.known.kind(column), pa.string())
    if column in ("trial", "seed", "source", "fold", "sample"):
        return pa.int64()
    return pa.string() if column in ("state", "error", "role") else pa.float64()


def _table(run: Run, rows: list[dict[str, Any]], *always: str) -> pa.Table:
    names = dict.fromkeys([*always, *(name for row in rows for name in row)])
    columns = {name: pa.array([row.get(name) for row in rows], _type(run, name)) for name in names}
    return pa.table(columns, metadata={"format": str(FORMAT)})
