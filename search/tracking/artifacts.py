"""The files that go to MLflow when a launch ends. Tags hold checksums, so each is sent once."""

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
_CHECKSUM_TAG_PREFIX = "protoprop.sha256."
_MODEL = "model"
_NOT_FOR_PREDICTING = {"pytest", "onnxscript"}


def upload(mirror: Mirror, run: Run, progress: Callable[[], None]) -> None:
    """Bring a search's artifacts in MLflow up to date, the small ones first.

    The parent run gets the result files, and the final model as a logged model. The best
    `checkpoints.keep` trials get their weights, and those of any other trial are deleted.

    Args:
        mirror: The search's runs in MLflow.
        run: The search, whose results have been written to its folder.
        progress: Is called before each artifact.
    """

    def send_if_changed(
        remote: RemoteRun, name: str, sha256: str, send: Callable[[], None]
    ) -> None:
        progress()
        tag = _CHECKSUM_TAG_PREFIX + name
        if remote.tags.get(tag) != sha256:
            mirror.tag(remote, tag, "incomplete")  # So a later launch finds what a kill leaves.
            send()
            mirror.tag(remote, tag, sha256)

    parent = mirror.parent
    artifact_folder = store.local_folder(parent.artifact_uri)
    if artifact_folder:
        for left_by_a_kill in artifact_folder.rglob(".artifact.uploading.*"):
            left_by_a_kill.unlink()
    for name in _RESULTS:
        file = run.folder / name
        if file.is_file():
            subfolder = name.rpartition("/")[0]
            send = partial(mirror.client.log_artifact, parent.id, file, subfolder)
            send_if_changed(parent, name, _sha256_of_files(file), send)

    best = run.folder / "best"
    model_files = [best / _WEIGHTS, best / "config.yaml"]
    if all(file.is_file() for file in model_files):
        # The serving code counts too, so that a fix to it reaches old runs.
        sha256 = _sha256_of_files(*model_files, Path(pyfunc.__file__))
        send_if_changed(parent, _MODEL, sha256, partial(_log_model, mirror, best, sha256))

    leaders = ranking.leaderboard(run)[: run.space.checkpoints.keep]
    leaders_weights = {trial.number: trial.model for trial in leaders}
    for number, child in mirror.children.items():
        weights = leaders_weights.get(number)
        if weights:
            with suppress(DamagedFileError):  # A folder may be copied without its checkpoints.
                send = partial(_log_weights, mirror, child, run, weights)
                send_if_changed(child, _WEIGHTS, weights.sha256, send)
        elif number not in leaders_weights and _CHECKSUM_TAG_PREFIX + _WEIGHTS in child.tags:
            progress()
            _delete_artifacts(mirror, child.artifact_uri, _WEIGHTS)
            mirror.untag(child, _CHECKSUM_TAG_PREFIX + _WEIGHTS)


def _log_model(mirror: Mirror, best: Path, sha256: str) -> None:
    """Log a new final model. Earlier ones stay, as a registered model may point at them."""
    package_folder = Path(protoprop.__file__).parent
    card = read_card(best / "config.yaml")
    plugin_imports = (plugin.imports for plugin in card.recipe.settings.plugins)
    package_imports = imports_in(package_folder) - _NOT_FOR_PREDICTING
    imports = import_requirements(package_imports.union(["pandas"], *plugin_imports))
    # The requirements are stated, as MLflow would start a new process to infer them. They go
    # without a local suffix, as PyPI has torch 2.9.0 but no 2.9.0+cpu.
    packages = sorted({name for names in imports.installed.values() for name in names})
    with tempfile.TemporaryDirectory(prefix="protoprop-mlflow-") as scratch:
        model_folder = str(Path(scratch, _MODEL))
        # This copy lacks the list of images, whose signatures are thumbnails of the user's data.
        best_copy = Path(scratch, "best")
        best_copy.mkdir()
        for name in _WEIGHTS, "config.yaml":
            shutil.copy(best / name, best_copy)
        save_model(
            model_folder,
            python_model=pyfunc.__file__,
            artifacts={"best": best_copy.as_uri()},
            code_paths=[str(path) for path in (package_folder, *imports.uninstalled)],
            pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in packages],
            model_config=pyfunc.CONFIG,
            signature=pyfunc.signature(card.vocabulary),
        )
        try:
            uri = _upload_logged_model(mirror, model_folder, sha256)
        except MlflowException as error:
            if error.error_code not in ("ENDPOINT_NOT_FOUND", "NOT_IMPLEMENTED"):
                raise
            # Azure ML has no logged models. The next winner replaces `model`, but not its copy.
            lasting_path = f"{_MODEL}-{sha256[:8]}"
            for path in _MODEL, lasting_path:
                mirror.client.log_artifacts(mirror.parent.id, model_folder, path)
            uri = f"runs:/{mirror.parent.id}/{lasting_path}"
    mirror.tag(mirror.parent, "model_uri", uri)


def _upload_logged_model(mirror: Mirror, folder: str, sha256: str) -> str:
    """Upload a saved model as the parent's newest logged model.

    An interrupted upload of the same model is completed, and that of any other is removed.

    Returns:
        The logged model's URI.
    """
    client, parent = mirror.client, mirror.parent
    tags = {_CHECKSUM_TAG_PREFIX + _MODEL: sha256}
    query = f"source_run_id = '{parent.id}' AND name = '{_MODEL}'"
    earlier_models = client.search_logged_models([mirror.experiment_id], query)
    model = None
    for earlier in sorted(earlier_models, key=lambda logged: logged.creation_timestamp):
        if tags.items() <= earlier.tags.items():
            model = earlier
        elif earlier.status == "READY":
            model = None  # `runs:/ID/model` means the newest, so an older match is of no use.
        else:
            _delete_artifacts(mirror, earlier.artifact_location)
            client.finalize_logged_model(earlier.model_id, "FAILED")
            client.delete_logged_model(earlier.model_id)
    if model is None:
        params = {
            key.removeprefix(WINNER_PREFIX): value
            for key, value in parent.tags.items()
            if key.startswith(WINNER_PREFIX)
        }
        model = client.create_logged_model(mirror.experiment_id, _MODEL, parent.id, tags, params)
    if model.status != "READY":
        client.log_model_artifacts(model.model_id, folder)
        client.finalize_logged_model(model.model_id, "READY")
    outputs = client.get_run(parent.id).outputs
    linked_ids = [output.model_id for output in outputs.model_outputs] if outputs else []
    if model.model_id not in linked_ids:
        client.log_outputs(parent.id, [LoggedModelOutput(model.model_id, step=0)])
    return model.model_uri


def _log_weights(mirror: Mirror, child: RemoteRun, run: Run, weights: StoredFile) -> None:
    with tempfile.TemporaryDirectory(prefix="protoprop-mlflow-") as folder:
        (Path(folder) / _WEIGHTS).write_bytes(open_store(run).get(weights))
        mirror.client.log_artifacts(child.id, folder)


def _delete_artifacts(mirror: Mirror, location: str, name: str | None = None) -> None:
    """Try to delete the named artifact at a location, or all of them if there is no name."""
    # Not every store can delete, and not every user may.
    with suppress(MlflowException, NotImplementedError):
        get_artifact_repository(location, mirror.client.tracking_uri).delete_artifacts(name)


def _sha256_of_files(*paths: Path) -> str:
    """Return one checksum of the files' contents, taken in this order."""
    hasher = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: hasher)
    return hasher.hexdigest()
