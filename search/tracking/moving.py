"""Repairs the MLflow store of a project that was moved or copied, as it holds absolute paths."""

import sqlite3
from contextlib import closing

from mlflow.entities import Experiment

from search.tracking import store, view

# Each of these tables of MLflow's has a column with the location of artifacts.
_LOCATION_COLUMNS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}


def repoint_artifacts(uri: str, experiment: Experiment) -> None:
    """Point an experiment at the `mlruns` folder beside its SQLite file, if the project has moved.

    MLflow has no API for that, so this edits the database. No artifact is moved, and an experiment
    that we did not set up is left alone.

    Args:
        uri: The tracking URI.
        experiment: The experiment, as the store has it now.

    Raises:
        ValueError: The store is a folder that has moved, which cannot be repaired.
    """
    if view.TAG not in experiment.tags:
        return
    old_uri = experiment.artifact_location
    old_folder = store.local_folder(old_uri)
    if not old_folder:
        return
    file_store = store.local_folder(uri)
    if (
        file_store
        and old_folder.name == experiment.experiment_id
        and old_folder.parent != file_store
    ):
        raise ValueError(
            f"this file store was moved from {old_folder.parent}. Make it a database with `mlflow "
            "migrate-filestore`, or name a new experiment in MLFLOW_EXPERIMENT_NAME"
        )
    database = store.sqlite_file(uri)
    if not (database and old_uri.startswith("file:") and old_folder.parent.name == "mlruns"):
        return
    new_folder = database.parent / "mlruns" / old_folder.name
    old_project = old_folder.parents[1]
    # If neither the artifacts nor the rest of the project came along, they stay where they are.
    moved = (
        new_folder.exists() or not old_project.exists() or (old_project / database.name).exists()
    )
    if new_folder.resolve() == old_folder or not moved:
        return
    with closing(sqlite3.connect(database, timeout=30)) as db, db:
        for table, column in _LOCATION_COLUMNS.items():
            db.execute(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                f"WHERE instr({column} || '/', :old || '/') = 1",
                {"old": old_uri, "new": new_folder.as_uri()},
            )
