"""The driver's decisions. Each is journalled before it takes effect."""

import math
import time
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from protoprop.settings import Settings
from search.engine.jobs import Job, StepReport, WorkerConfig
from search.errors import SearchError
from search.state.journal import Journal
from search.state.ranking import NO_SCORE, leaderboard, score
from search.state.records import Evaluation, Role, State, StoredFile, Trial
from search.state.store import Store, trial_files
from search.strategy.actions import Action, Decide
from search.strategy.budget import TimeBudget
from search.strategy.scheduler import Scheduler

# Failures in a row that stop a launch: before any trial has reported, and after.
_FAILURES_AT_START, _FAILURES_LATER = 3, 10
# The automatic limit on a trial's silence: so many of the slowest epoch seen, within these seconds.
_SILENT_EPOCHS, _LEAST_SILENCE, _UNKNOWN_SILENCE = 10, 30 * 60, 12 * 3600
_REPLAY_MARGIN = 3


class Observer(Protocol):
    def changed(self, trial: Trial) -> None:
        """Called after each commit of a trial."""

    def notify(self, message: str) -> None: ...


class Coordinator:
    """Hands out the jobs that the scheduler asks for, and journals their outcomes."""

    def __init__(self, journal: Journal, store: Store, observer: Observer) -> None:
        self._journal, self.store, self._observer = journal, store, observer
        self.notify = observer.notify
        self.run = run = journal.run
        self._scheduler = Scheduler(run)
        self._queue = deque(trial for trial in run.trials if trial.active)
        self._has_asked = False  # Tune asks many times a second while a worker idles
        self._leaders = [trial for trial in leaderboard(run) if not trial.active]
        self._losses: Counter[int] = Counter()  # of a trial's worker, since it last got further
        self._advised: set[str] = set()
        self._caching: set[int] = set()
        self._failures = 0
        self._slowest_epoch = 0.0
        for action in self._scheduler.first_actions():
            self._apply(action)
        self._retain_leaders()
        self.remove_orphans()

    def has_work(self) -> bool:
        """Return whether a job is ready, after asking the scheduler if anything has changed."""
        while not (self._queue or self._has_asked):
            actions = self._scheduler.next_actions()
            for action in actions:
                self._apply(action)
            self._has_asked = not actions
        return bool(self._queue)

    def is_out_of_time(self) -> bool:
        """Return whether the trials must stop, so that the export ends within the budget."""
        return self._scheduler.budget.is_over

    def cut_short(self) -> None:
        """End the trials that are under way, whose workers have stopped, and name the winner.

        They keep their checkpoints, from which a higher budget goes on.
        """
        self._queue.clear()
        for trial in self.run.trials:
            if trial.active:
                trial.state, trial.ended = "pruned", time.time()
                self._commit(trial)
        self._leaders = leaderboard(self.run)
        self._retain_leaders()
        self._has_asked = False
        self.has_work()

    def worker_config(self, threads: int) -> WorkerConfig:
        run, space = self.run, self.run.space
        every = space.checkpoints.every_seconds
        return WorkerConfig(run.metric, run.rungs, threads, every, space.plugins, space.unlisted)

    def queued(self) -> list[Settings]:
        return [self.run.space.settings(t.params) for t in self.run.trials if not t.finished]

    def placed(self, hardware: str, concurrency: int) -> None:
        launch = self.run.launches[-1]
        launch.hardware, launch.concurrency = hardware, concurrency
        self._has_asked = False
        self.notify(f"Training on {hardware}, {concurrency} at a time.")

    def next_job(self) -> Job | None:
        if not self.has_work():
            return None
        trial = self._queue.popleft()
        metric, full = self.run.metric, len(self._leaders) == self.run.space.checkpoints.keep
        save_threshold = (
            score(self._leaders[-1], metric) if full and not self._always_kept(trial) else NO_SCORE
        )
        if not trial.competes and not self._always_kept(trial):
            save_threshold = math.inf, math.inf
        progress = trial.checkpoint, len(trial.evaluations), score(trial, metric)
        part = trial.until, trial.fold, trial.sample
        return Job(trial.number, trial.params, trial.seed, *progress, save_threshold, *part)

    def started(self, number: int) -> None:
        trial = self.run.trials[number]
        trial.state, trial.started = "running", trial.started or time.time()
        self._commit(trial)

    def record(self, number: int, outcome: StepReport) -> bool:
        """Returns whether the trial goes on."""
        trial = self.run.trials[number]
        if outcome.state == "unstored":
            raise SearchError(
                f"trial {number} could not read or write its files on {outcome.node}: "
                f"{outcome.message}. Nothing is lost: make room or restore access, then run the "
                "same command to resume."
            )
        trial.node, trial.device, trial.threads = outcome.node, outcome.device, outcome.threads
        trial.feature_seconds += outcome.feature_seconds
        trial.feature_images += outcome.feature_images
        self._caching.discard(number)
        if outcome.state == "caching":
            self._caching.add(number)
        elif outcome.state in ("diverged", "failed"):
            self._end_badly(trial, outcome.state, outcome.message, outcome.trace)
        if outcome.evaluation is None:
            return trial.active
        if outcome.message:
            self.notify(f"Trial {number}: {outcome.message}.")
        self.advise(outcome.advice)

        files = [*trial.files, *filter(None, [outcome.checkpoint])]
        evaluation = replace(outcome.evaluation, time=time.time())
        self._note_progress(trial, evaluation)
        if evaluation.beats(trial.best(self.run.metric), self.run.metric):
            trial.model, trial.scores = outcome.model, outcome.scores
        trial.checkpoint = outcome.checkpoint or trial.checkpoint
        trial.evaluations.append(evaluation)
        if outcome.state == "complete":
            _end(trial, "complete")
        elif outcome.state == "paused":
            trial.state = "paused"
        self._commit(trial, evaluation, files)
        if trial.competes and not trial.active:
            self._leaders.append(trial)
            self._retain_leaders()
        return trial.active

    def advise(self, advice: str | None) -> None:
        if advice and advice not in self._advised:
            self._advised.add(advice)
            self.notify(advice)

    def lost(self, number: int, cause: str) -> None:
        """The trial's worker or node died, which need not be the trial's fault."""
        trial = self.run.trials[number]
        trial.workers_lost += 1
        self._losses[number] += 1
        if (times := self._losses[number]) > self.run.space.faults.retries:
            advice = "If the system killed it for memory, lower batch_size or the concurrency."
            self.fail(number, f"its worker died {times} time(s) in a row. {advice}", cause)
            return
        self._log(trial, cause)
        self._commit(trial)
        self._queue.appendleft(trial)
        origin = "its checkpoint" if trial.checkpoint else "the start"
        self.notify(f"Trial {number} lost its worker, and goes on from {origin}.")

    def requeue(self, number: int) -> None:
        """Start a trial again, from its checkpoint, since its worker was stopped on purpose."""
        self._queue.appendleft(self.run.trials[number])

    def fail(self, number: int, message: str, trace: str | None = None) -> None:
        self._end_badly(self.run.trials[number], "failed", message, trace)

    def allowed_silence(self, number: int) -> float:
        """The seconds between two of a trial's reports after which it counts as hung."""
        trial = self.run.trials[number]
        if number in self._caching:
            return _UNKNOWN_SILENCE
        # With no checkpoint, it first trains its recorded epochs again and reports none of them.
        replay = 0 if trial.checkpoint else _REPLAY_MARGIN * trial.seconds
        if (minutes := self.run.space.faults.timeout_minutes) != "auto":
            return replay + 60 * minutes
        if not self._slowest_epoch:
            return replay + _UNKNOWN_SILENCE
        epochs = max(1.0, float((self.run.space.unlisted | trial.params)["eval_every"] or 1))
        return replay + max(_LEAST_SILENCE, _SILENT_EPOCHS * epochs * self._slowest_epoch)

    def remove_orphans(self) -> None:
        """Deletes the files that the journal does not point at. No worker may be running."""
        kept = {f.name for trial in self.run.trials for f in trial.files}
        with suppress(OSError):  # they only take room, and the next launch gets them
            for name in trial_files(self.store.names()) - kept:
                self.store.delete(name)

    def _apply(self, action: Action) -> None:
        budget = self._scheduler.budget
        if isinstance(action, Decide):
            action.apply(self.run)
        else:
            trial, files = action.trial, action.trial.files
            action.apply(self.run)
            self._commit(trial, files=files)
            if trial.active:
                self._leaders = [leader for leader in self._leaders if leader is not trial]
                self._queue.append(trial)
        if isinstance(budget, TimeBudget) and budget.is_known:
            self.run.allowance = budget.total()
        if isinstance(action, Decide) or isinstance(budget, TimeBudget):
            self._journal.save_run()

    def _commit(
        self, trial: Trial, new: Evaluation | None = None, files: Sequence[StoredFile] = ()
    ) -> None:
        """Journals the trial, and only then deletes those of `files` that it has let go of."""
        self._journal.save_trial(trial, new)
        self._has_asked = False
        self._observer.changed(trial)
        for file in files:
            if file not in trial.files:
                with suppress(OSError):  # the next `remove_orphans` gets it
                    self.store.delete(file.name)

    def _note_progress(self, trial: Trial, evaluation: Evaluation) -> None:
        if not evaluation.epoch:
            return  # it has not trained yet
        self._failures = self._losses[trial.number] = 0
        per_epoch = evaluation.seconds / (evaluation.epoch - trial.epochs)
        self._slowest_epoch = max(self._slowest_epoch, per_epoch)

    def _always_kept(self, trial: Trial) -> bool:
        """Whether the test or `best/` may need its file, however it ranks."""
        decision = self.run.decision
        if trial.role == Role.SWEEP:
            return False
        if decision and (trial.is_finalist or trial.number == decision.winner):
            return True
        return trial.number == 0 or trial.role not in (Role.SEARCH, Role.SELECTION)

    def _retain_leaders(self) -> None:
        metric, keep = self.run.metric, self.run.space.checkpoints.keep
        self._leaders.sort(key=lambda trial: (score(trial, metric), -trial.number), reverse=True)
        for trial in self._leaders[keep:]:
            if trial.model and not self._always_kept(trial):
                files = trial.files
                trial.model = trial.scores = None
                self._commit(trial, files=files)
        del self._leaders[keep:]

    def _end_badly(
        self, trial: Trial, state: State, message: str | None, trace: str | None
    ) -> None:
        files = trial.files
        _end(trial, state)
        trial.error = message
        if not self._always_kept(trial):
            trial.model = trial.scores = None
        self._commit(trial, files=files)
        if state != "failed":
            return
        log = self._log(trial, f"{message}\n{trace or ''}")
        self.notify(f"Trial {trial.number} failed: {message} (log: {log})")
        self._failures += 1
        reported = any(other.epochs for other in self.run.trials)
        if self._failures >= (_FAILURES_LATER if reported else _FAILURES_AT_START):
            raise SearchError(
                f"the {'last' if reported else 'first'} {self._failures} trials all failed, so "
                f"the search has stopped. Trial {trial.number}: {message} (log: {log})"
            )

    def _log(self, trial: Trial, text: str) -> str:
        path = self.run.folder / "logs" / f"trial-{trial.number}.log"
        path.parent.mkdir(exist_ok=True)
        with path.open("a", encoding="utf-8") as log:
            log.write(f"{time.ctime()}, seed {trial.seed}, {trial.params}\n{text}\n")
        return str(path)


def _end(trial: Trial, state: State) -> None:
    trial.state, trial.ended, trial.checkpoint = state, time.time(), None
