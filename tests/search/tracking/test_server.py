"""A tracking server that is absent, hangs or comes back."""

import socket
from contextlib import ExitStack

import pytest
from mlflow import MlflowClient

from search.tracking import Tracker, sync, tracker
from tests.search.tracking.searches import (
    assert_mirrored,
    launched,
    parents,
    serving,
    train,
    wait_until,
)


@pytest.fixture
def silent(client, monkeypatch):
    """A port of our own, named as the tracking server. It refuses until told to listen."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        port = held.getsockname()[1]
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{port}")
        yield held


def test_a_search_goes_on_without_its_server_and_says_so_once(silent, journal, capfd):
    notices = []
    with Tracker(journal.run, notices.append) as tracking:
        wait_until(lambda: notices)
        train(journal, [0.2], "complete", tracking.changed)

    (notice,) = notices
    assert "Connection refused" in notice and "127.0.0.1" in notice and "hunter2" not in notice
    assert capfd.readouterr() == ("", "")


def test_a_server_that_hangs_does_not_keep_the_search_from_ending(silent, journal, monkeypatch):
    monkeypatch.setattr(tracker, "REQUEST_TIMEOUT", 0.3)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "3600")
    silent.listen()
    notices = []
    with Tracker(journal.run, notices.append) as tracking:
        train(journal, [0.2], "complete", tracking.changed)
    (notice,) = notices
    assert "did not finish in time" in notice


def test_a_store_that_mlflow_cannot_open_is_named_and_left_alone(client, journal, tmp_path):
    (tmp_path / "mlflow.db").write_text("not a database")
    notices = []
    sync(journal.run, notices.append)
    (notice,) = notices
    assert "mlflow.db" in notice and "not a database" in notice
    assert (tmp_path / "mlflow.db").read_text() == "not a database"


def test_a_server_that_comes_back_gets_everything(client, silent, journal, monkeypatch, capfd):
    monkeypatch.setattr(tracker, "LONGEST_RETRY_INTERVAL", 0.2)
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    train(journal, [0.2, 0.3])
    sync(journal.run, lambda notice: None)
    (journal.run.folder / "report.html").write_text("report")
    port = silent.getsockname()[1]
    notices = []
    with ExitStack() as stack:
        with Tracker(launched(journal).run, notices.append) as tracking:
            wait_until(lambda: notices)
            train(journal, [0.4], "pruned", tracking.changed)
            silent.close()
            stack.enter_context(serving(port))
            wait_until(lambda: parents(client, journal.run))
        remote = MlflowClient(f"http://127.0.0.1:{port}")
        parent, _ = assert_mirrored(remote, journal.run)
        assert [file.path for file in remote.list_artifacts(parent.info.run_id)] == ["report.html"]
    assert len(notices) == 1
    assert capfd.readouterr() == ("", "")
