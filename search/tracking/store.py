"""Finds and opens the MLflow store, quietly."""

import logging
import os
import sqlite3
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote, urlparse

from search.cluster import default_runs_folder
from search.privacy import QUIET, silence_telemetry, temporary_variables

if TYPE_CHECKING:
    from mlflow import MlflowClient

_SQLITE = "sqlite:///"
_ANY_TABLE = "SELECT 1 FROM sqlite_master LIMIT 1"
_LOGGERS = "mlflow", "alembic"
_DEFAULTS = {
    "MLFLOW_ALLOW_FILE_STORE": "true",  # a folder is a store only if the user has named it
    "MLFLOW_CONFIGURE_LOGGING": "false",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # MLflow's own retries last minutes, and repeating a request that creates a run makes two.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
}


def tracking_uri() -> str:
    """MLFLOW_TRACKING_URI, or else `mlflow.db` beside the default folder of runs."""
    default = default_runs_folder().absolute().parent / "mlflow.db"
    uri = os.environ.get("MLFLOW_TRACKING_URI") or _sqlite_uri(default)
    # MLflow would join a relative one to the working directory without escaping that.
    return folder.as_uri() if (folder := local_folder(uri)) else uri


def sqlite_file(uri: str) -> Path | None:
    if not uri.startswith(_SQLITE):
        return None
    return Path(unquote(uri.removeprefix(_SQLITE).partition("?")[0])).absolute()


def local_folder(uri: str) -> Path | None:
    """Of a file store, or of artifacts on this machine."""
    if uri.startswith("file:"):
        return Path(unquote(urlparse(uri).path)).resolve()
    return None if ":" in uri or uri in ("databricks", "databricks-uc") else Path(uri).resolve()


def configure() -> None:
    """Keeps MLflow off the terminal and away from outside hosts. Call it before importing it."""
    silence_telemetry()
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    for logger in map(logging.getLogger, _LOGGERS):
        logger.handlers, logger.propagate = [logging.NullHandler()], False
    warnings.filterwarnings("ignore", module=r"mlflow\b")


@contextmanager
def keeping_callers_setup() -> Iterator[None]:
    """Undo `configure` afterwards, for a process that is not ours."""
    with temporary_variables(QUIET):
        import_module("mlflow")  # which sets up its logging as it would have for the caller
        unset = {name: value for name, value in _DEFAULTS.items() if name not in os.environ}
        loggers = [logging.getLogger(name) for name in _LOGGERS]
        before = [(logger.handlers, logger.propagate) for logger in loggers]
        try:
            with temporary_variables(unset), warnings.catch_warnings():
                yield
        finally:
            for logger, (handlers, propagate) in zip(loggers, before, strict=True):
                logger.handlers, logger.propagate = handlers, propagate


def connect(uri: str) -> "MlflowClient":
    from mlflow import MlflowClient

    if path := sqlite_file(uri):
        _create_if_empty(path)
    return MlflowClient(uri)


def _create_if_empty(path: Path) -> None:
    """Gives a new SQLite store its tables in one transaction.

    MLflow builds them by dozens of migrations, and a store is unusable for good if those are
    interrupted or run twice at once. So they run on a scratch file, whose result is copied in.
    """
    from mlflow import MlflowClient

    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path, timeout=30, isolation_level=None)) as db:
        if db.execute(_ANY_TABLE).fetchone():
            return
        with tempfile.TemporaryDirectory(prefix="protoprop-mlflow-") as folder:
            MlflowClient(_sqlite_uri(scratch := Path(folder, "mlflow.db"))).search_experiments()
            with closing(sqlite3.connect(scratch)) as made:
                _begin, *statements, _commit = made.iterdump()
        db.execute("BEGIN EXCLUSIVE")
        for statement in () if db.execute(_ANY_TABLE).fetchone() else statements:
            db.execute(statement)
        db.execute("COMMIT")


def _sqlite_uri(path: Path) -> str:
    # Only what SQLAlchemy would misread is escaped: MLflow takes the rest as a plain path.
    return _SQLITE + "".join(quote(c) if c in "%?" else c for c in str(path))
