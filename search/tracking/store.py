"""Finds and opens MLflow's tracking store, and keeps MLflow's own messages off the terminal."""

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
from search.privacy import TELEMETRY_OFF, silence_telemetry, temporary_variables

if TYPE_CHECKING:
    from mlflow import MlflowClient

_SQLITE_PREFIX = "sqlite:///"
_ANY_TABLE = "SELECT 1 FROM sqlite_master LIMIT 1"
_LOGGERS = "mlflow", "alembic"
_DEFAULT_VARIABLES = {
    "MLFLOW_ALLOW_FILE_STORE": "true",  # A folder is a store only if the user has named it.
    "MLFLOW_CONFIGURE_LOGGING": "false",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # MLflow's own retries last minutes, and repeating a request that creates a run makes two.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
}


def tracking_uri() -> str:
    """Return the URI of the MLflow store that searches are written to.

    Returns:
        MLFLOW_TRACKING_URI, or else the SQLite file `mlflow.db` beside the default folder of runs.
        A local folder is given as an absolute `file:` URI.
    """
    default = default_runs_folder().absolute().parent / "mlflow.db"
    uri = os.environ.get("MLFLOW_TRACKING_URI") or _sqlite_uri(default)
    folder = local_folder(uri)
    # MLflow would join a relative folder to the working directory without escaping that.
    return folder.as_uri() if folder else uri


def sqlite_file(uri: str) -> Path | None:
    """Return the database file that a SQLite URI names.

    Args:
        uri: A tracking URI.

    Returns:
        The absolute path, whether or not it exists, or None for any other kind of store.
    """
    if not uri.startswith(_SQLITE_PREFIX):
        return None
    return Path(unquote(uri.removeprefix(_SQLITE_PREFIX).partition("?")[0])).absolute()


def local_folder(uri: str) -> Path | None:
    """Return the folder on this machine that a URI names.

    Args:
        uri: A tracking URI or a location of artifacts.

    Returns:
        The resolved path of a `file:` URI or a plain path. None for anything else, such as a
        server, a database or a bucket.
    """
    if uri.startswith("file:"):
        return Path(unquote(urlparse(uri).path)).resolve()
    if ":" in uri or uri in ("databricks", "databricks-uc"):
        return None
    return Path(uri).resolve()


def configure() -> None:
    """Keep MLflow off the terminal, turn off its telemetry, and make its requests fail quickly.

    It changes the environment, loggers and warning filters of the whole process. Call it before
    importing MLflow.
    """
    silence_telemetry()
    for name, value in _DEFAULT_VARIABLES.items():
        os.environ.setdefault(name, value)
    for logger in map(logging.getLogger, _LOGGERS):
        logger.handlers = [logging.NullHandler()]
        logger.propagate = False
    warnings.filterwarnings("ignore", module=r"mlflow\b")


@contextmanager
def restoring_configuration() -> Iterator[None]:
    """Undo, when the block ends, what `configure` has changed within it.

    This is for a process that is not ours, such as a user's notebook.
    """
    with temporary_variables(TELEMETRY_OFF):
        import_module("mlflow")  # This sets up its logging as it would have for the caller.
        unset_defaults = {
            name: value for name, value in _DEFAULT_VARIABLES.items() if name not in os.environ
        }
        loggers = [logging.getLogger(name) for name in _LOGGERS]
        previous = [(logger.handlers, logger.propagate) for logger in loggers]
        try:
            with temporary_variables(unset_defaults), warnings.catch_warnings():
                yield
        finally:
            for logger, (handlers, propagate) in zip(loggers, previous, strict=True):
                logger.handlers = handlers
                logger.propagate = propagate


def connect(uri: str) -> "MlflowClient":
    """Import MLflow and open a tracking store. A SQLite store is created if it is new.

    Args:
        uri: The tracking URI.

    Returns:
        MLflow's client for it.
    """
    from mlflow import MlflowClient

    database = sqlite_file(uri)
    if database:
        _create_if_empty(database)
    return MlflowClient(uri)


def _create_if_empty(path: Path) -> None:
    """Give a new SQLite store its tables in one transaction.

    MLflow builds them by dozens of migrations, and a store is unusable for good if those are
    interrupted or run twice at once. So they run on a scratch file, whose result is copied in.
    """
    from mlflow import MlflowClient

    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path, timeout=30, isolation_level=None)) as db:
        if db.execute(_ANY_TABLE).fetchone():
            return
        with tempfile.TemporaryDirectory(prefix="protoprop-mlflow-") as folder:
            scratch = Path(folder, "mlflow.db")
            MlflowClient(_sqlite_uri(scratch)).search_experiments()
            with closing(sqlite3.connect(scratch)) as scratch_db:
                _begin, *statements, _commit = scratch_db.iterdump()
        db.execute("BEGIN EXCLUSIVE")
        if not db.execute(_ANY_TABLE).fetchone():  # Another process may have been quicker.
            for statement in statements:
                db.execute(statement)
        db.execute("COMMIT")


def _sqlite_uri(path: Path) -> str:
    # Only what SQLAlchemy would misread is escaped, as MLflow takes the rest as a plain path.
    return _SQLITE_PREFIX + "".join(quote(char) if char in "%?" else char for char in str(path))
