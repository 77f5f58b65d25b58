"""Stores as people have them: a folder, a moved project, an odd path, an older server."""

import shutil
import sqlite3
import sys
import threading
from contextlib import closing
from pathlib import Path

import mlflow
import pytest
from mlflow.tracking._tracking_service import utils
from werkzeug.exceptions import NotFound
from werkzeug.serving import make_server

from search.state.journal import Journal
from search.tracking import store, sync, tracking_uri
from tests.search.commands import OPEN_PATHS
from tests.search.tracking.searches import assert_mirrored, launched, new_search, parents, train
from tests.search.tracking.test_model import crown, rows


def assert_has_model(client, run, predictor, images):
    parent, _ = assert_mirrored(client, run)
    model = mlflow.pyfunc.load_model(f"runs:/{parent.info.run_id}/model", model_config=OPEN_PATHS)
    assert model.predict(images).to_dict("records") == rows(predictor.predict(images))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sqlite", "file"])
def test_a_model_is_logged_under_an_odd_path(kind, empty_store, tmp_path, photos, monkeypatch):
    (project := tmp_path / "my%20project #1 é").mkdir()
    shutil.copy(empty_store, project)
    monkeypatch.chdir(project)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    if kind == "file":
        monkeypatch.setenv("MLFLOW_TRACKING_URI", "file:./store")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri())  # for loading the model
    predictor = crown(journal := new_search(project / "run"), seed=0)
    assert_has_model(store.connect(tracking_uri()), journal.run, predictor, photos)
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == [project.name]


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
@pytest.mark.parametrize("kind", ["sqlite", "file"])
def test_a_moved_project_writes_nothing_to_its_old_place(
    kind, move, empty_store, tmp_path, monkeypatch
):
    notices = []

    def work(project, journal, report):
        monkeypatch.chdir(project)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"{project}/store" if kind == "file" else "")
        train(journal, [0.5])
        (journal.run.folder / "report.html").write_text(report)
        sync(journal.run, notices.append)
        journal.close()
        utils._artifact_repos_cache.clear()  # as the end of the process does

    def contents(folder):
        return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}

    (old := tmp_path / "old").mkdir()
    shutil.copy(empty_store, old)
    work(old, new_search(old / "run"), "first")
    new = Path(move(old, tmp_path / "new"))
    before = contents(old)
    work(new, journal := launched(Journal(new / "run")), "second")
    assert contents(old) == before

    if kind == "file":
        assert ["mlflow migrate-filestore" in notice for notice in notices] == [True]
        return

    parent, _ = assert_mirrored(client := store.connect(tracking_uri()), journal.run)
    assert "/new/" in parent.info.artifact_uri and not notices
    assert (
        Path(client.download_artifacts(parent.info.run_id, "report.html")).read_text() == "second"
    )


def test_a_store_of_an_older_mlflow_is_left_to_mlflows_own_upgrade(
    empty_store, journal, tmp_path, monkeypatch
):
    old = shutil.copy(empty_store, tmp_path / "old.db")
    with closing(sqlite3.connect(old)) as db, db:
        db.execute("UPDATE alembic_version SET version_num = '0584bdc529eb'")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{old}")
    notices = []
    sync(journal.run, notices.append)
    assert ["mlflow db upgrade" in notice for notice in notices] == [True]


def test_artifacts_that_were_put_elsewhere_stay_there(client, journal, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    location = (disk / "mlruns" / "mine").as_uri()
    client.create_experiment(journal.run.space.name, location)
    for _ in range(2):
        sync(journal.run, pytest.fail)
    (parent,) = parents(client, journal.run)
    assert parent.info.artifact_uri.startswith(location)


@pytest.mark.slow
def test_a_server_without_logged_models_gets_the_model_as_artifacts(
    client, journal, tmp_path, photos, monkeypatch
):
    monkeypatch.setenv("_MLFLOW_SERVER_FILE_STORE", tracking_uri())
    monkeypatch.setenv("_MLFLOW_SERVER_ARTIFACT_ROOT", (tmp_path / "served").as_uri())
    monkeypatch.setattr(sys, "path", list(sys.path))
    from mlflow.server import app

    def older(request, respond):
        return (NotFound() if "logged-models" in request["PATH_INFO"] else app)(request, respond)

    server = make_server("127.0.0.1", 0, older, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.port}")
    try:
        first = crown(journal, seed=0)
        earlier = parents(client, journal.run)[0].data.tags["model_uri"]
        assert_has_model(client, journal.run, crown(launched(journal), seed=1), photos)
        kept = (
            mlflow.pyfunc.load_model(earlier, model_config=OPEN_PATHS)
            .predict(photos)
            .to_dict("records")
        )
        assert kept == rows(first.predict(photos))
    finally:
        server.shutdown()
