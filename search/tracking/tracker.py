"""The thread that writes to MLflow, so that a slow or absent server never holds up a search."""

import copy
import importlib
import math
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from search.cluster.machine import system_metrics
from search.privacy import redact
from search.state.journal import read_run
from search.state.records import Run, Trial
from search.tracking import store, view

if TYPE_CHECKING:
    from search.tracking.mirror import Mirror

# These are all in seconds.
BATCH_INTERVAL = 5.0
SYSTEM_METRICS_INTERVAL = 30.0
LONGEST_RETRY_INTERVAL = 60.0
# At its end, a launch waits this long for one request.
REQUEST_TIMEOUT = 10.0
# It waits this long for importing MLflow, creating a store or uploading a file.
LONG_JOB_TIMEOUT = 120.0
# It waits this long for all that is left to write, and less after an exception such as Ctrl-C.
EXIT_LIMIT = 180.0
INTERRUPTED_EXIT_LIMIT = 20.0


class _AbandonedError(BaseException):
    """Ends the thread once nobody waits for it."""


class Tracker:
    """Mirrors one launch to MLflow, as a context manager to enter once the journal has the launch.

    Entering starts a thread that writes whatever of the journal MLflow lacks, and then the changes
    that `changed` is told of, every few seconds. Leaving ends every MLflow run and, unless by an
    exception, uploads the results. It waits a limited time for that.

    MLflow's failures are never raised. The tracker reports the first, and keeps trying.

    Args:
        run: The search, as its journal has it.
        notify: Shows the first failure to the user. It may be called on the tracker's thread.
    """

    def __init__(self, run: Run, notify: Callable[[str], None]) -> None:
        self._run = run
        self._notify = notify
        self._uri = store.tracking_uri()
        self._thread = threading.Thread(target=self._write_until_exit, name="mlflow", daemon=True)
        self._lock = threading.Lock()
        self._changed_trials: dict[int, Trial] = {}
        self._exiting = threading.Event()
        self._interrupted = False
        self._abandoned = False
        self._has_reported_failure = False
        # By `time.monotonic`, the thread's present piece of work counts as hung after this.
        self._deadline = math.inf
        self._next_system_metrics_at = 0.0
        self._mirror: Mirror | None = None

    def __enter__(self) -> Self:
        # From here on the thread has a run of its own, which changes only through `changed`.
        run = self._run
        self._run = replace(
            run,
            trials=[_snapshot(trial) for trial in run.trials],
            launches=copy.deepcopy(run.launches),
            tests=list(run.tests),
        )
        self._start_thread()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._interrupted = error is not None
        self._exiting.set()
        self._wait_for_thread(INTERRUPTED_EXIT_LIMIT if self._interrupted else EXIT_LIMIT)

    def changed(self, trial: Trial) -> None:
        """Queue a copy of a trial for the thread's next write, without waiting for MLflow.

        Args:
            trial: A trial, new or not, that has just been committed to the journal.
        """
        with self._lock:
            self._changed_trials[trial.number] = _snapshot(trial)

    @property
    def page(self) -> str | None:
        """The search's page, as a suffix of the UI's address, or None if MLflow is out of reach."""
        mirror = self._mirror
        return view.page(mirror.experiment_id) if mirror else None

    def _start_thread(self) -> None:
        store.configure()
        # Ray and MLflow both import these, and two threads that first import one package at once
        # can make Python 3.11 raise a deadlock error in either.
        for shared in ("requests", "yaml"):
            importlib.import_module(shared)
        self._thread.start()

    def _wait_for_thread(self, limit: float) -> None:
        """Wait for as long as the thread makes progress, up to `limit` seconds, then abandon it."""
        end = time.monotonic() + limit
        try:
            while self._thread.is_alive() and time.monotonic() < min(end, self._deadline):
                self._thread.join(0.1)
        finally:
            self._abandoned = True
        if self._thread.is_alive():
            self._report_failure("it did not finish in time")

    def _write_until_exit(self) -> None:
        """Write batches of changes, less often while that fails, and at last the final state."""
        pause = 0.0
        system_metrics()  # The CPU's load is measured from here.
        with suppress(_AbandonedError):
            while not self._exiting.wait(pause):
                written = self._try_twice(self._write_changes)
                pause = BATCH_INTERVAL if written else min(2 * pause + 1, LONGEST_RETRY_INTERVAL)
            self._try_twice(self._write_final_state)

    def _try_twice(self, write: Callable[[], None]) -> bool:
        """Call `write`, and once more if it fails. Return whether it succeeded."""
        # The second try starts from what MLflow holds, which restores a deleted run or experiment.
        for is_last_try in (False, True):
            try:
                write()
                return True
            except Exception as error:
                self._mirror = None
                if is_last_try:
                    self._report_failure(_root_cause(error))
            finally:
                self._deadline = math.inf
        return False

    def _write_changes(self) -> None:
        """Write the trials that have changed or, with a new mirror, all that MLflow lacks."""
        with self._lock:
            changes = self._changed_trials
            self._changed_trials = {}
        trials_by_number = {trial.number: trial for trial in self._run.trials} | changes
        self._run.trials = list(trials_by_number.values())
        to_write = list(changes.values())
        if self._mirror is None:
            self._open_mirror().write_search(self._run, "RUNNING")
            to_write = self._run.trials
        if to_write:
            self._write_trials(to_write, live=True)
        if self._mirror and time.monotonic() >= self._next_system_metrics_at:
            self._next_system_metrics_at = time.monotonic() + SYSTEM_METRICS_INTERVAL
            self._set_deadline(REQUEST_TIMEOUT)
            self._mirror.write_system_metrics()

    def _write_final_state(self) -> None:
        """End every MLflow run as the journal on disk has it, and upload the results."""
        # After an exception the driver's run may hold a change that was never committed.
        run = self._run = read_run(self._run.folder)
        mirror = self._write_trials(run.trials, live=False)
        unfinished = self._interrupted or not all(trial.finished for trial in run.trials)
        self._set_deadline(LONG_JOB_TIMEOUT)
        mirror.write_search(run, "KILLED" if unfinished else "FINISHED")
        if not self._interrupted:
            self._set_deadline(LONG_JOB_TIMEOUT)
            from search.tracking.artifacts import upload

            upload(mirror, run, progress=lambda: self._set_deadline(LONG_JOB_TIMEOUT))

    def _write_trials(self, trials: Iterable[Trial], live: bool) -> "Mirror":
        mirror = self._mirror or self._open_mirror()
        self._set_deadline(REQUEST_TIMEOUT)
        mirror.check_parent()
        for trial in trials:
            self._set_deadline(REQUEST_TIMEOUT)
            mirror.write_trial(self._run, trial, live)
        return mirror

    def _open_mirror(self) -> "Mirror":
        self._set_deadline(LONG_JOB_TIMEOUT)
        from search.tracking.mirror import Mirror

        client = store.connect(self._uri)
        self._mirror = Mirror(client, self._run, lambda: self._set_deadline(REQUEST_TIMEOUT))
        return self._mirror

    def _set_deadline(self, seconds: float) -> None:
        """Allow the next piece of work so many seconds, or end the thread if it was abandoned."""
        if self._abandoned:
            raise _AbandonedError
        self._deadline = time.monotonic() + seconds

    def _report_failure(self, reason: str) -> None:
        """Tell the user that MLflow is behind, unless this tracker has done so before."""
        with self._lock:
            is_first = not self._has_reported_failure
            self._has_reported_failure = True
        if is_first:
            self._notify(
                redact(
                    f"MLflow at {self._uri} is behind: {reason}. Nothing is lost: once that cause "
                    "is gone, this search or the same command again brings it up to date."
                )
            )


def sync(run: Run, notify: Callable[[str], None]) -> None:
    """Bring MLflow up to date with a run that no launch is working on, and wait for that.

    The artifacts are uploaded too. The caller's environment and logging are restored afterwards.

    Args:
        run: The run, whose journal is read again from its folder.
        notify: Is told if MLflow fails, as that is not raised.
    """
    tracker = Tracker(run, notify)
    tracker._exiting.set()
    with store.restoring_configuration():
        tracker._start_thread()
        tracker._wait_for_thread(math.inf)


def _snapshot(trial: Trial) -> Trial:
    return replace(trial, evaluations=list(trial.evaluations))


def _root_cause(error: BaseException) -> str:
    """Return the innermost error in one line. MLflow wraps 'Connection refused' in four others."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return redact(" ".join(text.split()))[:400].rstrip(".")
