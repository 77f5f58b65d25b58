"""A launch takes an opened journal, trains until every trial has ended, and logs to MLflow."""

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
from search.state.store import open_store, write_launch_marker
from search.state.summary import write_summary
from search.tracking import Tracker
from search.workflows.resume import retrain_lost_models

_SAVE_INTERVAL_SECONDS = 10.0
# The journal records the versions of these packages for each launch.
_PACKAGES = (
    "torch",
    "torchvision",
    "torch-geometric",
    "timm",
    "transformers",
    "peft",
    "ray",
    "optuna",
    "mlflow",
    "numpy",
)


class Display(Observer, Protocol):
    """A display shows a launch's progress to the user, as the terminal's leaderboard does."""

    def refresh(self, run: Run) -> None:
        """Show the run's present state. This is called each second while trials run.

        Args:
            run: The run that is being trained.
        """


class _TrackerAndDisplay:
    """This observer passes each change of a trial to MLflow and to the display."""

    def __init__(self, tracker: Tracker, display: Display) -> None:
        self._observers = tracker, display
        self.notify = display.notify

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
    """Record a new launch in the journal, and train whatever the run still lacks.

    A new run and a resumed one are treated alike, as the coordinator derives the work that is left
    from the journal alone. The trials are mirrored to MLflow meanwhile.

    Args:
        journal: The run's journal. The caller holds the run's lock.
        dataset: The run's data.
        invocation: The command, which is recorded as the way to resume the run.
        started: When the command began, in Unix seconds. A budget in wall time counts from there.
        address: The address of a Ray cluster to train on, if one was given.
        display: Where progress is shown.
        conclude: A function that writes the results before MLflow takes them. It is called with
            True if the launch ran to its end, with False after a `SearchError`, and not at all
            after a signal.

    Returns:
        The path of the run's page, to follow the address of MLflow's UI. It is None if MLflow
        cannot be reached.

    Raises:
        SearchError: The search cannot go on.
    """
    record = Launch(
        started=started,
        seen=time.time(),
        command=redact(str(invocation)),
        versions=_package_versions(),
        hardware="",
        git=git_commit(),
        directory=str(Path.cwd()),
        invocation=invocation,
    )
    if journal.run.launches:  # The previous launch's figures stand until this one has its workers.
        previous = journal.run.launches[-1]
        record.hardware = previous.hardware
        record.concurrency = previous.concurrency
    journal.add_launch(record)
    with Tracker(journal.run, display.notify) as tracker:
        try:
            _train_remaining(journal, dataset, address, display, tracker)
            # The weights of a configuration that became the winner late may not have been kept.
            if retrain_lost_models(journal, display.notify):
                _train_remaining(journal, dataset, address, display, tracker)
        except SearchError:
            with suppress(Exception):  # The first error is the one to show.
                conclude(False)
            raise
        finally:
            _save_progress(journal)
        conclude(True)
    return tracker.page


def _train_remaining(
    journal: Journal, dataset: Dataset, address: str | None, display: Display, tracker: Tracker
) -> None:
    """Run the coordinator's jobs, with Ray Tune or in this process, until none is left."""
    run = journal.run
    coordinator = Coordinator(journal, open_store(run), _TrackerAndDisplay(tracker, display))
    if coordinator.is_out_of_time():
        coordinator.end_at_deadline()
    if not coordinator.has_work():
        return

    write_launch_marker(run)
    if not cluster.uses_cluster(address):
        cache_features(run.space, dataset, coordinator.advise)
    last_saved = 0.0

    def tick() -> None:
        nonlocal last_saved
        now = time.time()
        run.launches[-1].seen = now
        if now - last_saved > _SAVE_INTERVAL_SECONDS:
            last_saved = now
            _save_progress(journal)
        display.refresh(run)

    inline = os.environ.get("PROTOPROP_EXECUTOR") == "inline" and not cluster.uses_cluster(address)
    executor = import_module("search.engine.inline" if inline else "search.engine.tune")
    executor.execute(coordinator, dataset, address, tick)
    if coordinator.is_out_of_time():
        coordinator.end_at_deadline()
    coordinator.delete_orphan_files()
    display.refresh(run)


def _save_progress(journal: Journal) -> None:
    """Record the time spent and write `summary.json`, unless the disk is full.

    Neither is worth hiding another error for.
    """
    try:
        journal.touch_launch(time.time())
        write_summary(journal.run)
    except Exception as error:
        if not is_disk_full(error):
            raise


def _package_versions() -> dict[str, str]:
    versions = {"protoprop-search": protoprop.__version__, "python": platform.python_version()}
    for name in _PACKAGES:
        # A package may be installed under another name, such as mlflow-skinny.
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def git_commit() -> Commit | None:
    """Return the current git commit, and whether tracked files have changed since.

    Returns:
        The commit of the working directory's repository or, outside one, of the checkout that this
        package runs from. It is None if there is neither, or git cannot be run.
    """
    folders = [Path()]
    checkout = Path(protoprop.__file__).parents[1]
    if (checkout / ".git").exists():
        folders.append(checkout)
    for folder in folders:
        with suppress(OSError, subprocess.SubprocessError):
            # Untracked files do not count, as the run's own folder is one.
            changes = _git(folder, "status", "--porcelain", "--untracked-files=no")
            commit = _git(folder, "rev-parse", "--verify", "HEAD").decode()
            return Commit(commit, dirty=bool(changes))
    return None


def _git(folder: Path, *arguments: str) -> bytes:
    command = ["git", "--no-optional-locks", *arguments]
    process = subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=30)
    return process.stdout.strip()
