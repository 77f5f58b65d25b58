"""One launch: from an opened journal to every trial ended, mirrored to MLflow."""

import os
import platform
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module, metadata
from pathlib import Path
from typing import Protocol

import protoprop
from protoprop.data import Dataset
from search import cluster
from search.engine.coordinator import Coordinator, Observer
from search.engine.features import cache_features
from search.errors import SearchError, is_disk_full
from search.privacy import redact
from search.state.invocation import Invocation
from search.state.journal import Journal
from search.state.records import Commit, Launch, Run, Trial
from search.state.store import open_store, sign_store
from search.state.summary import write_summary
from search.tracking import Tracker
from search.workflows.resume import retrain_lost_models

_SAVE_SECONDS = 10.0
_PACKAGES = (
    *("torch", "torchvision", "torch-geometric", "timm", "transformers", "peft"),
    *("ray", "optuna", "mlflow", "numpy"),
)


class Display(Observer, Protocol):
    def refresh(self, run: Run) -> None:
        """Called each second while trials run."""


class _Audience:
    """Passes each event to MLflow and to the terminal."""

    def __init__(self, tracker: Tracker, display: Display) -> None:
        self._observers, self.notify = (tracker, display), display.notify

    def changed(self, trial: Trial) -> None:
        for observer in self._observers:
            observer.changed(trial)


def launch(
    journal: Journal,
    dataset: Dataset,
    invocation: Invocation,
    started: float,
    address: str | None,
    display: Display,
    conclude: Callable[[bool], None],
) -> str | None:
    """Trains whatever the run still lacks, and returns its page in MLflow.

    started: when the command began, in Unix seconds, as a budget in wall time counts from there.
    conclude: writes the results before MLflow takes them, and is told whether the launch ran to its
    end. It is not called after a signal.
    """
    this = Launch(started, time.time(), redact(str(invocation)), _versions(), "", git=git_commit())
    for last in journal.run.launches[-1:]:  # until this one has its workers
        this.hardware, this.concurrency = last.hardware, last.concurrency
    this.directory, this.invocation = str(Path.cwd()), invocation
    journal.add_launch(this)
    with Tracker(journal.run, display.notify) as tracker:
        try:
            _train(journal, dataset, address, display, tracker)
            if retrain_lost_models(journal, display.notify):  # a late winner's were not kept
                _train(journal, dataset, address, display, tracker)
        except SearchError:
            with suppress(Exception):  # the first error is the one to show
                conclude(False)
            raise
        finally:
            _leave_note(journal)
        conclude(True)
    return tracker.page


def _train(
    journal: Journal, dataset: Dataset, address: str | None, display: Display, tracker: Tracker
) -> None:
    run, store = journal.run, open_store(journal.run)
    coordinator = Coordinator(journal, store, _Audience(tracker, display))
    if coordinator.is_out_of_time():
        coordinator.cut_short()
    if not coordinator.has_work():
        return

    sign_store(run)
    if not cluster.uses_cluster(address):
        cache_features(run.space, dataset, coordinator.advise)
    saved = 0.0

    def tick() -> None:
        nonlocal saved
        run.launches[-1].seen = now = time.time()
        if now - saved > _SAVE_SECONDS:
            saved = now
            _leave_note(journal)
        display.refresh(run)

    inline = os.environ.get("PROTOPROP_EXECUTOR") == "inline" and not cluster.uses_cluster(address)
    executor = import_module(f"search.engine.{'inline' if inline else 'tune'}")
    executor.execute(coordinator, dataset, address, tick)
    if coordinator.is_out_of_time():
        coordinator.cut_short()
    coordinator.remove_orphans()
    display.refresh(run)


def _leave_note(journal: Journal) -> None:
    """Records the time spent and the standings. Neither is worth hiding another error for."""
    try:
        journal.touch_launch(time.time())
        write_summary(journal.run)
    except Exception as error:
        if not is_disk_full(error):
            raise


def _versions() -> dict[str, str]:
    found = {"protoprop-search": protoprop.__version__, "python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):  # it may go by another name: mlflow-skinny
            found[name] = metadata.version(name)
    return found


def git_commit() -> Commit | None:
    """Of the working directory's repository or, outside one, of the checkout that we run from."""
    checkout = Path(protoprop.__file__).parents[1]
    for folder in (Path(), checkout) if (checkout / ".git").exists() else (Path(),):
        with suppress(OSError, subprocess.SubprocessError):
            # Untracked files do not count, as the run's own folder is one.
            changes = _git(folder, "status", "--porcelain", "--untracked-files=no")
            return Commit(_git(folder, "rev-parse", "--verify", "HEAD").decode(), bool(changes))
    return None


def _git(folder: Path, *arguments: str) -> bytes:
    command = ["git", "--no-optional-locks", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=30)
    return done.stdout.strip()
