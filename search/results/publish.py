"""Write the summary, tables and report in a run's folder, which are derived from its journal."""

from contextlib import closing
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from protoprop.support.files import atomic_write, escape_surrogates
from search.report.page import write_report
from search.state.journal import Journal
from search.state.records import Run, Trial
from search.state.summary import write_summary

FORMAT = 1
_ARROW_TYPES = {int: pa.int64(), float: pa.float64(), bool: pa.bool_()}


def publish(run: Run) -> None:
    """Write `summary.json`, the Parquet tables and the HTML report in the run's folder.

    The two tables of finalists are written only if they have rows.

    Args:
        run: The run, as its journal has it.
    """
    write_summary(run)
    for name, table in parquet_tables(run).items():
        if not name.startswith("finalist") or table.num_rows:
            with atomic_write(run.folder / f"{name}.parquet") as scratch:
                pq.write_table(table, scratch)
    write_report(run)


def record_test_use(folder: Path) -> None:
    """Record a use of a run's test set other than its own test, and write its files again.

    Args:
        folder: The run's folder. The caller holds the run's lock.
    """
    with closing(Journal(folder)) as journal:
        journal.run.earlier_test_uses += 1
        journal.save_run()
        publish(journal.run)


def parquet_tables(run: Run) -> dict[str, pa.Table]:
    """Build a run's tables of trials and of learning curves, without writing them.

    Args:
        run: The run, as its journal has it.

    Returns:
        The tables by name. `trials` has a row for each search trial, and `curves` for each of their
        validations. `finalists` and `finalist_curves` have the same for all other trials.
        docs/run-folder.md lists the columns.
    """
    trials, curves = [], []
    for trial in run.search_trials:
        trials.append(_trial_row(run, trial))
        curves += _curve_rows(trial)
    finalists, finalist_curves = [], []
    for trial in run.trials:
        if trial.is_search_trial:
            continue
        trial_keys = {"source": trial.source, "fold": trial.fold, "sample": trial.sample}
        finalists.append(_trial_row(run, trial) | trial_keys)
        curve_keys = {"source": trial.source, "seed": trial.seed, "fold": trial.fold}
        finalist_curves += [row | curve_keys for row in _curve_rows(trial)]
    return {
        "trials": _table(run, trials, "trial"),
        "finalists": _table(run, finalists, "trial"),
        "curves": _table(run, curves, "trial", "epoch"),
        "finalist_curves": _table(run, finalist_curves, "trial", "source", "seed", "epoch"),
    }


def _curve_rows(trial: Trial) -> list[dict[str, Any]]:
    return [{"trial": trial.number} | evaluation.by_name() for evaluation in trial.evaluations]


def _trial_row(run: Run, trial: Trial) -> dict[str, Any]:
    """Return a trial's parameters and the metrics of its best validation.

    The column `epochs` says how far the trial got, so the parameter of that name is `max_epochs`.
    """
    row: dict[str, Any] = {"trial": trial.number, "state": trial.state, "seed": trial.seed}
    requested_names = [name for params in run.requested for name in params]
    for name in (*run.space.parameters, *requested_names):
        column = "max_epochs" if name == "epochs" else name
        row[column] = trial.params.get(name)
    row |= {"val_hm": None, "val_auc": None}  # These columns exist even if no trial has a score.
    best = trial.best(run.metric)
    if best:
        row |= {f"val_{name}": value for name, value in best.val.items()}
    return row | {
        "best_epoch": best.epoch if best else None,
        "epochs": trial.epochs,
        "seconds": float(trial.seconds),
        "error": None if trial.error is None else escape_surrogates(trial.error),
        "role": trial.role.value,
    }


def _column_type(run: Run, column: str) -> pa.DataType:
    """Choose a column's type by its name, so that it is the same in every run, even if empty."""
    if column in run.space.settings_class.field_names():
        return _ARROW_TYPES.get(run.space.settings_class.field_type(column), pa.string())
    if column in ("trial", "seed", "source", "fold", "sample"):
        return pa.int64()
    if column in ("state", "error", "role"):
        return pa.string()
    return pa.float64()


def _table(run: Run, rows: list[dict[str, Any]], *first_columns: str) -> pa.Table:
    """Build a table that has `first_columns` even if it has no rows."""
    names = dict.fromkeys([*first_columns, *(name for row in rows for name in row)])
    arrays = {
        name: pa.array([row.get(name) for row in rows], _column_type(run, name)) for name in names
    }
    return pa.table(arrays, metadata={"format": str(FORMAT)})
