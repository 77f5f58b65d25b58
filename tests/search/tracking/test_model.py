"""The winner as an MLflow model."""

import base64
import json
import os
import re
import socket
import subprocess
import sys
import tarfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import mlflow
import psutil
import pytest
import requests
import torch

import protoprop
from protoprop.data import open_dataset
from protoprop.model.assembly import single_model
from protoprop.model.card import Recipe
from protoprop.training.loop import Trainer
from search.tracking import sync, tracking_uri
from tests.search.commands import OPEN_PATHS
from tests.search.tracking.searches import launched, parents, train, wait_until

pytestmark = pytest.mark.usefixtures("own_path")


@pytest.fixture
def own_path(client, monkeypatch):
    """Loading a model puts its code on the path."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri())
    monkeypatch.setattr(sys, "path", list(sys.path))


@cache
def untrained(seed):
    data = protoprop.DataConfig(image_size=32, images_per_pair=1)
    settings = protoprop.Settings(backbone="small", weights="none", backbone_dim=16)
    shapes = open_dataset(data)
    weights = Trainer(settings, shapes, data, seed, (), torch.device("cpu")).weights()
    return single_model(Recipe(settings, data), shapes, weights, {})


def crown(journal, seed):
    """Ends a search with a real, if untrained, model in best/."""
    untrained(seed).save(journal.run.folder / "best")
    train(journal, [0.5 + len(journal.run.trials) / 10])
    sync(journal.run, pytest.fail)
    return untrained(seed)


def rows(predictions):
    return [
        {"image": image, "rank": rank, **pair._asdict()}
        | {"probability": pytest.approx(pair.probability, abs=1e-6)}
        for image, pairs in enumerate(predictions)
        for rank, pair in enumerate(pairs, start=1)
    ]


def test_the_logged_model_predicts_as_the_present_winner_does(client, journal, photos, capfd):
    crown(journal, seed=0)
    predictor = crown(launched(journal), seed=1)
    sync(journal.run, pytest.fail)
    assert capfd.readouterr() == ("", "")

    (parent,) = parents(client, journal.run)
    logged = client.search_logged_models([parent.info.experiment_id])
    assert sorted(model.params["trial"] for model in logged) == ["0", "1"]
    for uri in (parent.data.tags["model_uri"], f"runs:/{parent.info.run_id}/model"):
        model = mlflow.pyfunc.load_model(uri, model_config=OPEN_PATHS)
        assert model.predict(photos).to_dict("records") == rows(predictor.predict(photos))

    files = [Path(photo).read_bytes() for photo in photos]
    ranked = model.predict(files, params={"top": 3, "world": "open"})
    assert ranked.to_dict("records") == rows(predictor.predict(photos, 3, "open"))

    stated = (Path(logged[0].artifact_location[7:]) / "requirements.txt").read_text()
    assert {"torch", "timm", "pillow"} <= (names := set(re.findall(r"(\S+)==", stated)))
    assert not names & {"ray", "pytest", "protoprop-search"}


class Killed(BaseException):
    """Ends the writer where it stands."""


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(
    ("step", "next_seed"),
    [("finalize_logged_model", 0), ("finalize_logged_model", 1), ("set_tag", 0)],
)
def test_a_resume_leaves_nothing_of_a_killed_upload(step, next_seed, client, journal, monkeypatch):
    real = getattr(mlflow.MlflowClient, step)

    def kill(*arguments, **options):
        if step != "set_tag" or "model_uri" in arguments:
            raise Killed
        real(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(mlflow.MlflowClient, step, kill)
        crown(journal, seed=0)
    crown(launched(journal), next_seed)

    (parent,) = parents(client, journal.run)
    (model,) = client.search_logged_models([parent.info.experiment_id])
    assert (model.status, model.model_uri) == ("READY", parent.data.tags["model_uri"])
    outputs = client.get_run(parent.info.run_id).outputs.model_outputs
    assert [output.model_id for output in outputs] == [model.model_id]
    assert len(list(Path("mlruns").rglob("MLmodel"))) == 1


def test_a_loaded_model_opens_no_path_unless_its_loader_allows_that(client, journal, photos):
    predictor = crown(journal, seed=0)
    model = mlflow.pyfunc.load_model(parents(client, journal.run)[0].data.tags["model_uri"])
    with pytest.raises(Exception, match="open_paths"):
        model.predict(photos, params={"open_paths": True})
    files = [Path(photo).read_bytes() for photo in photos]
    assert model.predict(files).to_dict("records") == rows(predictor.predict(photos))


def test_the_models_of_format_2_predict_as_they_did(tmp_path):
    with tarfile.open(Path(__file__).parents[2] / "fixtures" / "format-2.tar.xz") as archive:
        archive.extractall(old := tmp_path / "old", filter="data")
    for name, worlds in json.loads((old / "predictions.json").read_text()).items():
        (folder,) = (old / "mlruns" / name).glob("models/*/artifacts")
        model = mlflow.pyfunc.load_model(str(folder))
        for world, stored in worlds.items():
            images = [str(old / "data" / image) for image in stored]
            found = model.predict(images, params={"top": 2, "world": world})
            expected = [row for ranked in stored.values() for row in ranked]
            assert found[["attribute", "object"]].values.tolist() == [row[:2] for row in expected]
            assert list(found.probability) == pytest.approx([row[2] for row in expected], abs=1e-3)


@pytest.mark.slow
def test_a_served_model_takes_base64_and_opens_no_path(client, journal, photos):
    expected = rows(crown(journal, seed=0).predict(photos))
    texts = [base64.b64encode(Path(photo).read_bytes()).decode() for photo in photos]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    uri = parents(client, journal.run)[0].data.tags["model_uri"]
    command = f"-m mlflow models serve -m {uri} --env-manager local -h 127.0.0.1 -p {port}"
    session = requests.Session()
    session.trust_env = False

    def ask(*images):
        return session.post(f"http://127.0.0.1:{port}/invocations", json={"inputs": images})

    def is_up():
        assert server.poll() is None
        with suppress(requests.ConnectionError):
            return session.get(f"http://127.0.0.1:{port}/ping").ok

    # MLflow looks for uvicorn on the PATH, and `make test-slow` activates no environment.
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    words = [sys.executable, *command.split()]
    with psutil.Popen(words, env=env, stdout=subprocess.DEVNULL) as server:
        try:
            wait_until(is_up)
            as_uri = f"data:image/png;base64,{texts[1]}"
            assert ask(texts[0], as_uri).json()["predictions"] == expected
            refused, absent = ask(photos[0]), ask(f"{photos[0]}.gone")
            assert (refused.status_code, refused.text) == (400, absent.text)
            assert "base64" in refused.text
            answered, unanswered = ask(texts[0], photos[1]).json()["predictions"]
        finally:
            for process in (*server.children(recursive=True), server):
                process.kill()
    assert answered == expected[0] | {"error": ""}
    assert (unanswered["image"], unanswered["rank"]) == (1, 0)
    assert unanswered["error"].startswith("image 1: ")
