"""The files that go to MLflow when a launch ends. Tags hold digests, so each is sent only once."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

from mlflow.entities import LoggedModelOutput
from mlflow.exceptions import MlflowException
from mlflow.pyfunc import save_model
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

import protoprop
from protoprop.methods.plugins.modules import import_requirements, imports_in
from protoprop.model.card import read_card
from search.state import ranking
from search.state.records import Run, StoredFile
from search.state.store import DamagedFileError, open_store
from search.tracking import pyfunc, store
from search.tracking.entries import WINNER_PREFIX
from search.tracking.mirror import Mirror, RemoteRun

_TABLES = "trials.parquet", "finalists.parquet", "curves.parquet", "finalist_curves.parquet"
_RESULTS = "summary.json", *_TABLES, "best/config.yaml", "report.html", "tables/importances.csv"
_WEIGHTS = "model.safetensors"
_DIGEST_TAG = "protoprop.sha256."
_MODEL = "model"
_NOT_FOR_PREDICTING = {"pytest", "onnxscript"}


def upload(mirror: Mirror, run: Run, progress: Callable[[], None]) -> None:
    """Brings the artifacts up to date, the small ones first. progress: called before each."""

    def once(remote: RemoteRun, name: str, digest: str, send: Callable[[], None]) -> None:
        progress()
        if remote.tags.get(_DIGEST_TAG + name) != digest:
            mirror.tag(remote, _DIGEST_TAG + name, "incomplete")  # what a kill leaves is found
            send()
            mirror.tag(remote, _DIGEST_TAG + name, digest)

    parent, best = mirror.parent, run.folder / "best"
    if folder := store.local_folder(parent.artifacts):
        for left_by_a_kill in folder.rglob(".artifact.uploading.*"):
            left_by_a_kill.unlink()
    for name in _RESULTS:
        if (file := run.folder / name).is_file():
            send = partial(mirror.client.log_artifact, parent.id, file, name.rpartition("/")[0])
            once(parent, name, _digest(file), send)
    if all(map(Path.is_file, files := [best / _WEIGHTS, best / "config.yaml"])):
        digest = _digest(*files, Path(pyfunc.__file__))  # so a fix to serving reaches old runs
        once(parent, _MODEL, digest, partial(_log_model, mirror, best, digest))
    leaders = {t.number: t.model for t in ranking.leaderboard(run)[: run.space.checkpoints.keep]}
    for number, child in mirror.children.items():
        if weights := leaders.get(number):
            with suppress(DamagedFileError):  # as in a folder copied without its checkpoints
                send = partial(_log_weights, mirror, child, run, weights)
                once(child, _WEIGHTS, weights.sha256, send)
        elif number not in leaders and _DIGEST_TAG + _WEIGHTS in child.tags:
            progress()
            _delete(mirror, child.artifacts, _WEIGHTS)
            mirror.untag(child, _DIGEST_TAG + _WEIGHTS)


def _log_model(mirror: Mirror, best: Path, digest: str) -> None:
    """Logs a new winner. Earlier ones stay, as a registered model may point at them."""
    ours = Path(protoprop.__file__).parent
    card = read_card(best / "config.yaml")
    own = (plugin.imports for plugin in card.recipe.settings.plugins)
    needs = import_requirements((imports_in(ours) - _NOT_FOR_PREDICTING).union(["pandas"], *own))
    # Stated, as MLflow would infer them in a new process. PyPI has torch 2.9.0, but no 2.9.0+cpu.
    packages = sorted({name for names in needs.installed.values() for name in names})
    with tempfile.TemporaryDirectory(prefix="protoprop-mlflow-") as scratch:
        # Without the list of images, whose signatures are thumbnails of the user's data.
        folder, needed = str(Path(scratch, _MODEL)), Path(scratch, "best")
        needed.mkdir()
        for name in _WEIGHTS, "config.yaml":
            shutil.copy(best / name, needed)
        save_model(
            folder,
            python_model=pyfunc.__file__,
            artifacts={"best": needed.as_uri()},
            code_paths=[str(path) for path in (ours, *needs.loose)],
            pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in packages],
            model_config=pyfunc.CONFIG,
            signature=pyfunc.signature(card.vocabulary),
        )
        try:
            uri = _as_logged_model(mirror, folder, digest)
        except MlflowException as error:
            if error.error_code not in ("ENDPOINT_NOT_FOUND", "NOT_IMPLEMENTED"):
                raise
            # Azure ML has no logged models. The next winner replaces `model`, but not its copy.
            for path in _MODEL, (lasting := f"{_MODEL}-{digest[:8]}"):
                mirror.client.log_artifacts(mirror.parent.id, folder, path)
            uri = f"runs:/{mirror.parent.id}/{lasting}"
    mirror.tag(mirror.parent, "model_uri", uri)


def _as_logged_model(mirror: Mirror, folder: str, digest: str) -> str:
    """Completes an interrupted upload of this winner, and removes that of any other."""
    client, parent, tags = mirror.client, mirror.parent, {_DIGEST_TAG + _MODEL: digest}
    query = f"source_run_id = '{parent.id}' AND name = '{_MODEL}'"
    found, model = client.search_logged_models([mirror.experiment], query), None
    for earlier in sorted(found, key=lambda each: each.creation_timestamp):
        if tags.items() <= earlier.tags.items():
            model = earlier
        elif earlier.status == "READY":
            model = None  # `runs:/ID/model` means the newest
        else:
            _delete(mirror, earlier.artifact_location)
            client.finalize_logged_model(earlier.model_id, "FAILED")
            client.delete_logged_model(earlier.model_id)
    if model is None:
        chosen = (item for item in parent.tags.items() if item[0].startswith(WINNER_PREFIX))
        params = {key.removeprefix(WINNER_PREFIX): value for key, value in chosen}
        model = client.create_logged_model(mirror.experiment, _MODEL, parent.id, tags, params)
    if model.status != "READY":
        client.log_model_artifacts(model.model_id, folder)
        client.finalize_logged_model(model.model_id, "READY")
    outputs = client.get_run(parent.id).outputs
    if not (outputs and any(each.model_id == model.model_id for each in outputs.model_outputs)):
        client.log_outputs(parent.id, [LoggedModelOutput(model.model_id, step=0)])
    return model.model_uri


def _log_weights(mirror: Mirror, child: RemoteRun, run: Run, weights: StoredFile) -> None:
    with tempfile.TemporaryDirectory(prefix="protoprop-mlflow-") as folder:
        (Path(folder) / _WEIGHTS).write_bytes(open_store(run).get(weights))
        mirror.client.log_artifacts(child.id, folder)


def _delete(mirror: Mirror, location: str, name: str | None = None) -> None:
    # Not every store can delete, and not every user may.
    with suppress(MlflowException, NotImplementedError):
        get_artifact_repository(location, mirror.client.tracking_uri).delete_artifacts(name)


def _digest(*paths: Path) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()
