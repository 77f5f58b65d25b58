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

# All in seconds.
BATCH_INTERVAL = 5.0
SYSTEM_METRICS_INTERVAL = 30.0
LONGEST_RETRY_INTERVAL = 60.0
REQUEST_PATIENCE = 10.0
LONG_JOB_PATIENCE = 120.0  # for importing MLflow, creating a store or uploading a file
EXIT_LIMIT = 180.0
INTERRUPTED_EXIT_LIMIT = 20.0


class _AbandonedError(BaseException):
    """Ends the thread once nobody waits for it."""


class Tracker:
    """Mirrors one launch to MLflow. Enter it once the journal has the launch.

    Entering starts a thread that writes whatever of the journal MLflow lacks, and then each change.
    Leaving ends every MLflow run and, unless by an exception, uploads the results. MLflow's
    failures are never raised: `notify` gets the first, possibly on the thread, and it tries again.
    """

    def __init__(self, run: Run, notify: Callable[[str], None]) -> None:
        self._run = run
        self._notify = notify
        self._uri = store.tracking_uri()
        self._thread = threading.Thread(target=self._work, name="mlflow", daemon=True)
        self._lock = threading.Lock()
        self._changes: dict[int, Trial] = {}
        self._leaving = threading.Event()
        self._interrupted = self._abandoned = self._notified = False
        self._due = math.inf
        self._next_sample = 0.0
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
        self._start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._interrupted = error is not None
        self._leaving.set()
        self._wait(INTERRUPTED_EXIT_LIMIT if self._interrupted else EXIT_LIMIT)

    def changed(self, trial: Trial) -> None:
        """Call it after each journal commit of a trial, a new one's too."""
        with self._lock:
            self._changes[trial.number] = _snapshot(trial)

    @property
    def page(self) -> str | None:
        """What follows the UI's address to show this search; None while MLflow is out of reach."""
        mirror = self._mirror
        return view.page(mirror.experiment) if mirror else None

    def _start(self) -> None:
        store.configure()
        # Ray and MLflow both import these, and two threads that first import one package at once
        # can make Python 3.11 raise a deadlock error in either.
        for shared in ("requests", "yaml"):
            importlib.import_module(shared)
        self._thread.start()

    def _wait(self, limit: float) -> None:
        """Waits for as long as the thread makes progress, up to the limit."""
        end = time.monotonic() + limit
        try:
            while self._thread.is_alive() and time.monotonic() < min(end, self._due):
                self._thread.join(0.1)
        finally:
            self._abandoned = True
        if self._thread.is_alive():
            self._report("it did not finish in time")

    def _work(self) -> None:
        pause = 0.0
        system_metrics()  # the CPU's load is measured from here
        with suppress(_AbandonedError):
            while not self._leaving.wait(pause):
                written = self._attempt(self._write_changes)
                pause = BATCH_INTERVAL if written else min(2 * pause + 1, LONGEST_RETRY_INTERVAL)
            self._attempt(self._write_ending)

    def _attempt(self, write: Callable[[], None]) -> bool:
        # The second try starts from what MLflow holds, which mends a deleted run or experiment.
        for last in (False, True):
            try:
                write()
                return True
            except Exception as error:
                self._mirror = None
                if last:
                    self._report(_reason(error))
            finally:
                self._due = math.inf
        return False

    def _write_changes(self) -> None:
        with self._lock:
            changes, self._changes = self._changes, {}
        self._run.trials = list(({t.number: t for t in self._run.trials} | changes).values())
        changed = list(changes.values())
        if self._mirror is None:
            self._open().write_search(self._run, "RUNNING")
            changed = self._run.trials
        if changed:
            self._write_trials(changed, live=True)
        if self._mirror and time.monotonic() >= self._next_sample:
            self._next_sample = time.monotonic() + SYSTEM_METRICS_INTERVAL
            self._expect(REQUEST_PATIENCE)
            self._mirror.write_system_metrics()

    def _write_ending(self) -> None:
        # After an exception the driver's run may hold a change that was never committed.
        run = self._run = read_run(self._run.folder)
        mirror = self._write_trials(run.trials, live=False)
        unfinished = self._interrupted or not all(trial.finished for trial in run.trials)
        self._expect(LONG_JOB_PATIENCE)
        mirror.write_search(run, "KILLED" if unfinished else "FINISHED")
        if not self._interrupted:
            self._expect(LONG_JOB_PATIENCE)
            from search.tracking.artifacts import upload

            upload(mirror, run, lambda: self._expect(LONG_JOB_PATIENCE))

    def _write_trials(self, trials: Iterable[Trial], live: bool) -> "Mirror":
        mirror = self._mirror or self._open()
        self._expect(REQUEST_PATIENCE)
        mirror.check_parent()
        for trial in trials:
            self._expect(REQUEST_PATIENCE)
            mirror.write_trial(self._run, trial, live)
        return mirror

    def _open(self) -> "Mirror":
        self._expect(LONG_JOB_PATIENCE)
        from search.tracking.mirror import Mirror

        client = store.connect(self._uri)
        self._mirror = Mirror(client, self._run, lambda: self._expect(REQUEST_PATIENCE))
        return self._mirror

    def _expect(self, seconds: float) -> None:
        """Says how long the next piece of work may take before it counts as hung."""
        if self._abandoned:
            raise _AbandonedError
        self._due = time.monotonic() + seconds

    def _report(self, reason: str) -> None:
        with self._lock:
            first, self._notified = not self._notified, True
        if first:
            self._notify(
                redact(
                    f"MLflow at {self._uri} is behind: {reason}. Nothing is lost: once that cause "
                    "is gone, this search or the same command again brings it up to date."
                )
            )


def sync(run: Run, notify: Callable[[str], None]) -> None:
    """Brings MLflow up to date with a run that no launch is working on, and waits for that."""
    tracker = Tracker(run, notify)
    tracker._leaving.set()
    with store.keeping_callers_setup():
        tracker._start()
        tracker._wait(math.inf)


def _snapshot(trial: Trial) -> Trial:
    return replace(trial, evaluations=list(trial.evaluations))


def _reason(error: BaseException) -> str:
    """The root cause in a line: MLflow wraps 'Connection refused' in four other messages."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return redact(" ".join(text.split()))[:400].rstrip(".")
