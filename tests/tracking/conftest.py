import shutil

import pytest

from search.tracking import store, tracker
from tests.tracking.searches import new_search

store.configure()


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    path = tmp_path_factory.mktemp("mlflow") / "mlflow.db"
    store.connect(f"sqlite:///{path}")
    return path


@pytest.fixture
def client(empty_store, tmp_path, monkeypatch):
    """A client of the store that a tracker finds by default: ./mlflow.db."""
    shutil.copy(empty_store, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME", raising=False)
    monkeypatch.setattr(tracker, "BATCH_INTERVAL", 0.02)
    return store.connect(f"sqlite:///{tmp_path}/mlflow.db")


@pytest.fixture
def journal(tmp_path):
    return new_search(tmp_path / "run")
