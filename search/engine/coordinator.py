"""The coordinator, which turns the scheduler's decisions into jobs and journals their results.

The docstring of `search.engine` explains the life of a trial, and how a killed search resumes.
"""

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
from search.state.ranking import NO_SCORE, score
from search.state.records import Evaluation, Role, Score, State, StoredFile, Trial
from search.state.store import Store, trial_file_names
from search.strategy.actions import Action, Decide
from search.strategy.budget import TimeBudget
from search.strategy.scheduler import Scheduler

# This many failed trials in a row stop a launch: before any trial has trained, and afterwards.
_MAX_FAILURES_AT_START = 3
_MAX_FAILURES_LATER = 10
# The automatic timeout is this many times what a report would take at the slowest epoch so far.
_TIMEOUT_FACTOR = 10
_MIN_TIMEOUT_SECONDS = 30 * 60
# This timeout applies where nothing tells how long the work takes.
_UNKNOWN_TIMEOUT_SECONDS = 12 * 3600
# Repeating a trial's recorded epochs may take this many times as long as they first did.
_REPLAY_MARGIN = 3
_SOUND_AND_STOPPED = "paused", "pruned", "complete"


class Observer(Protocol):
    """A listener to the coordinator, such as the terminal's live leaderboard."""

    def changed(self, trial: Trial) -> None:
        """Take note of a trial that has just been committed to the journal.

        Args:
            trial: The coordinator's own record, which it goes on changing.
        """

    def notify(self, message: str) -> None:
        """Show a message to the user.

        Args:
            message: One or more whole sentences.
        """


class Coordinator:
    """Hands out the jobs that the scheduler asks for, and journals what the workers report.

    An executor takes a job with `next_job`, calls `record_start` once a worker has it, and then
    passes each of the worker's reports to `record` until that returns False. If no report comes, it
    calls `record_lost_worker`, `fail` or `requeue`.

    Constructing a coordinator is what resumes a search. It queues the trials that the journal has
    as pending or running, reopens a finished search whose limits were raised, and deletes the
    stored files that are no longer needed. So no worker of the run may be training at that time.

    Args:
        journal: The run's journal, whose lock this process holds.
        store: The run's store of checkpoints and weights.
        observer: Is told of each commit of a trial, and shows messages to the user.

    Attributes:
        run: The journal's records, which the coordinator changes in place.
        store: The store that was given.
        notify: The observer's `notify`.
    """

    def __init__(self, journal: Journal, store: Store, observer: Observer) -> None:
        self._journal = journal
        self._observer = observer
        self.store = store
        self.notify = observer.notify
        self.run = journal.run
        self._scheduler = Scheduler(self.run)
        # These trials wait for a worker. One that is still `running` was left by an earlier launch.
        self._queue = deque(trial for trial in self.run.trials if trial.active)
        # Tune asks for work many times a second while a worker idles. So once the scheduler has
        # had nothing to do, it is not asked again until something changes.
        self._scheduler_is_idle = False
        # This counts, by trial number, the workers lost since the trial last made progress.
        self._workers_lost_in_a_row: Counter[int] = Counter()
        self._advice_shown: set[str] = set()
        self._trials_caching: set[int] = set()
        self._failures_in_a_row = 0
        self._slowest_epoch_seconds = 0.0
        for action in self._scheduler.first_actions():
            self._apply(action)
        self._keep_only_leaders_weights()
        self.delete_orphan_files()

    def has_work(self) -> bool:
        """Ask the scheduler for work if none is queued, and apply and journal what it decides.

        Returns:
            Whether a job is ready. If not, the search has ended or waits for a running trial.
        """
        while not (self._queue or self._scheduler_is_idle):
            actions = self._scheduler.next_actions()
            for action in actions:
                self._apply(action)
            self._scheduler_is_idle = not actions
        return bool(self._queue)

    def is_out_of_time(self) -> bool:
        """Return whether the trials must stop, so that the export ends within a time budget."""
        return self._scheduler.budget.is_past_deadline

    def end_at_deadline(self) -> None:
        """Mark all pending and running trials as pruned, and have the scheduler name the winner.

        Call it when the time budget is spent and the workers have stopped. The trials keep their
        checkpoints, from which a launch with a higher budget continues.
        """
        self._queue.clear()
        for trial in self.run.trials:
            if trial.active:
                trial.state = "pruned"
                trial.ended = time.time()
                self._commit(trial)
        self._keep_only_leaders_weights()
        self._scheduler_is_idle = False
        self.has_work()  # The scheduler's answer now is to name the winner.

    def worker_config(self, threads: int) -> WorkerConfig:
        """Return the configuration that all workers of this launch share.

        Args:
            threads: The number of CPU threads for each trial.

        Returns:
            What a `TrialRunner` needs of the run and its space, besides the job.
        """
        space = self.run.space
        return WorkerConfig(
            metric=self.run.metric,
            rungs=self.run.rungs,
            threads=threads,
            checkpoint_seconds=space.checkpoints.every_seconds,
            plugins=space.plugins,
            unlisted=space.setting_defaults,
        )

    def unfinished_settings(self) -> list[Settings]:
        """Return the settings of each trial that is pending, running or paused."""
        unfinished = (trial for trial in self.run.trials if not trial.finished)
        return [self.run.space.settings(trial.params) for trial in unfinished]

    def record_hardware(self, hardware: str, concurrency: int) -> None:
        """Note on the current launch what it trains on, and tell the user.

        Args:
            hardware: A description of the machines, for the report.
            concurrency: How many trials run at once, which the scheduler plans by.
        """
        launch = self.run.launches[-1]
        launch.hardware = hardware
        launch.concurrency = concurrency
        self._scheduler_is_idle = False
        self.notify(f"Training on {hardware}, {concurrency} at a time.")

    def next_job(self) -> Job | None:
        """Take the next trial from the queue, and describe how a worker starts or resumes it.

        Returns:
            The job, or None if there is nothing to train now. There may be more once a running
            trial has reported.
        """
        if not self.has_work():
            return None
        trial = self._queue.popleft()
        return Job(
            trial=trial.number,
            params=trial.params,
            seed=trial.seed,
            checkpoint=trial.checkpoint,
            recorded=len(trial.evaluations),
            best=score(trial, self.run.metric),
            save_threshold=self._save_threshold(trial),
            until=trial.until,
            fold=trial.fold,
            sample=trial.sample,
        )

    def record_start(self, number: int) -> None:
        """Journal that a worker has begun a trial's job. The time of its first start is kept.

        Args:
            number: The trial's number.
        """
        trial = self.run.trials[number]
        trial.state = "running"
        trial.started = trial.started or time.time()
        self._commit(trial)

    def record(self, number: int, report: StepReport) -> bool:
        """Journal one step of a trial, and then delete the stored files that it has replaced.

        Args:
            number: The trial's number.
            report: What its worker reported.

        Returns:
            True if the worker should take another step, and False if the trial has paused or ended.

        Raises:
            SearchError: The worker could not read or write its files, or too many trials in a row
                have failed.
        """
        trial = self.run.trials[number]
        if report.state == "unstored":
            raise SearchError(
                f"trial {number} could not read or write its files on {report.node}: "
                f"{report.message}. Nothing is lost: make room or restore access, then run the "
                "same command to resume."
            )
        trial.node = report.node
        trial.device = report.device
        trial.threads = report.threads
        trial.feature_seconds += report.feature_seconds
        trial.feature_images += report.feature_images
        self._trials_caching.discard(number)
        if report.state == "caching":
            self._trials_caching.add(number)
        elif report.state in ("diverged", "failed"):
            self._end_with_error(trial, report.state, report.message, report.trace)
        if report.evaluation is None:
            return trial.active
        if report.message:
            self.notify(f"Trial {number}: {report.message}.")
        self.advise(report.advice)

        # The new checkpoint is listed too, as a trial that is complete does not keep it.
        files_before = list(trial.files)
        if report.checkpoint:
            files_before.append(report.checkpoint)
        evaluation = replace(report.evaluation, time=time.time())
        self._note_progress(trial, evaluation)
        if evaluation.beats(trial.best(self.run.metric), self.run.metric):
            trial.model = report.model
            trial.scores = report.scores
        trial.checkpoint = report.checkpoint or trial.checkpoint
        trial.evaluations.append(evaluation)
        if report.state == "complete":
            _mark_ended(trial, "complete")
        elif report.state == "paused":
            trial.state = "paused"
        self._commit(trial, evaluation, files_before)
        if trial.is_search_trial and not trial.active:
            self._keep_only_leaders_weights()
        return trial.active

    def advise(self, advice: str | None) -> None:
        """Show advice to the user, unless this coordinator has shown the same before.

        Args:
            advice: The text. None shows nothing.
        """
        if advice and advice not in self._advice_shown:
            self._advice_shown.add(advice)
            self.notify(advice)

    def record_lost_worker(self, number: int, cause: str) -> None:
        """Journal that a trial's worker or node died, and put the trial first in the queue.

        That need not be the trial's fault. It fails only once it has lost more workers than
        `faults.retries` without making progress in between.

        Args:
            number: The trial's number.
            cause: What is known of the death, for the trial's log file.

        Raises:
            SearchError: The trial has failed, and so have too many before it in a row.
        """
        trial = self.run.trials[number]
        trial.workers_lost += 1
        self._workers_lost_in_a_row[number] += 1
        times = self._workers_lost_in_a_row[number]
        if times > self.run.space.faults.retries:
            advice = "If the system killed it for memory, lower batch_size or the concurrency."
            self.fail(number, f"its worker died {times} time(s) in a row. {advice}", cause)
            return
        self._append_to_log(trial, cause)
        self._commit(trial)
        self._queue.appendleft(trial)
        origin = "its checkpoint" if trial.checkpoint else "the start"
        self.notify(f"Trial {number} lost its worker, and goes on from {origin}.")

    def requeue(self, number: int) -> None:
        """Put a trial whose worker was stopped on purpose first in the queue.

        It resumes from its checkpoint, and uses up none of its retries.

        Args:
            number: The trial's number.
        """
        self._queue.appendleft(self.run.trials[number])

    def fail(self, number: int, message: str, trace: str | None = None) -> None:
        """Journal a trial as failed, write its log file and tell the user. It is not retried.

        Args:
            number: The trial's number.
            message: Why it failed, which is stored as the trial's error.
            trace: Further details for the log file, such as a traceback.

        Raises:
            SearchError: Too many trials in a row have failed.
        """
        self._end_with_error(self.run.trials[number], "failed", message, trace)

    def timeout_seconds(self, number: int) -> float:
        """Return how long a trial may go without a report before it counts as hung.

        That is `faults.timeout_minutes` or, if that is `auto`, a multiple of the slowest epoch so
        far. A trial gets more while it computes features, if it has epochs to repeat, or if its
        epochs cost more than the default configuration's, as those of a fine-tuning do.

        Args:
            number: The trial's number.

        Returns:
            The timeout in seconds.
        """
        trial = self.run.trials[number]
        if number in self._trials_caching:
            return _UNKNOWN_TIMEOUT_SECONDS
        # With no checkpoint, it first trains its recorded epochs again and reports none of them.
        replay_seconds = 0 if trial.checkpoint else _REPLAY_MARGIN * trial.seconds
        minutes = self.run.space.faults.timeout_minutes
        if minutes != "auto":
            return replay_seconds + 60 * minutes
        if not self._slowest_epoch_seconds:
            return replay_seconds + _UNKNOWN_TIMEOUT_SECONDS
        eval_every = (self.run.space.setting_defaults | trial.params)["eval_every"]
        epochs_per_report = max(1.0, float(eval_every or 1))
        epoch_seconds = self._slowest_epoch_seconds * max(trial.rate, 1)
        timeout = _TIMEOUT_FACTOR * epochs_per_report * epoch_seconds
        return replay_seconds + max(_MIN_TIMEOUT_SECONDS, timeout)

    def delete_orphan_files(self) -> None:
        """Delete the trials' files in the store that the journal does not name.

        A kill leaves such files behind. No worker may be running, as a file that it has written
        but not yet reported would be deleted too.
        """
        in_journal = {file.name for trial in self.run.trials for file in trial.files}
        with suppress(OSError):  # They only take up space, and the next launch tries again.
            for name in trial_file_names(self.store.names()) - in_journal:
                self.store.delete(name)

    def _apply(self, action: Action) -> None:
        """Apply and journal one of the scheduler's actions, and queue its trial if that trains."""
        budget = self._scheduler.budget
        if isinstance(action, Decide):
            action.apply(self.run)
        else:
            trial = action.trial
            files_before = trial.files
            action.apply(self.run)
            self._commit(trial, files_before=files_before)
            if trial.active:
                self._queue.append(trial)
        if isinstance(budget, TimeBudget) and budget.is_known:
            self.run.allowance = budget.total()
        if isinstance(action, Decide) or isinstance(budget, TimeBudget):
            self._journal.save_run()

    def _commit(
        self,
        trial: Trial,
        new_evaluation: Evaluation | None = None,
        files_before: Sequence[StoredFile] = (),
    ) -> None:
        """Journal the trial, and only then delete those of `files_before` that it no longer has."""
        self._journal.save_trial(trial, new_evaluation)
        self._scheduler_is_idle = False
        self._observer.changed(trial)
        for file in files_before:
            if file not in trial.files:
                with suppress(OSError):  # The next `delete_orphan_files` tries again.
                    self.store.delete(file.name)

    def _note_progress(self, trial: Trial, evaluation: Evaluation) -> None:
        """Reset the counts of faults and time the epochs, before the evaluation is appended."""
        if not evaluation.epoch:
            return  # This validation came before any training.
        self._failures_in_a_row = 0
        self._workers_lost_in_a_row[trial.number] = 0
        # An epoch that is dearer than the default configuration's is scaled down to that one.
        epochs = (evaluation.epoch - trial.epochs) * max(trial.rate, 1)
        seconds_per_epoch = evaluation.seconds / epochs
        self._slowest_epoch_seconds = max(self._slowest_epoch_seconds, seconds_per_epoch)

    def _save_threshold(self, trial: Trial) -> Score:
        """Return the score that the trial must reach for its weights to be worth storing."""
        if self._always_keeps_weights(trial):
            return NO_SCORE
        if not trial.is_search_trial:
            return math.inf, math.inf
        leaders = self._leaders_with_weights()
        keep = self.run.space.checkpoints.keep
        return score(leaders[keep - 1], self.run.metric) if len(leaders) >= keep else NO_SCORE

    def _leaders_with_weights(self) -> list[Trial]:
        """Return the search trials that hold weights and are not training, best first."""
        trials = [
            trial
            for trial in self.run.trials
            if trial.model and trial.is_search_trial and trial.state in _SOUND_AND_STOPPED
        ]
        return sorted(trials, key=lambda trial: score(trial, self.run.metric), reverse=True)

    def _always_keeps_weights(self, trial: Trial) -> bool:
        """Return whether the test or `best/` may need the trial's files, however it ranks."""
        decision = self.run.decision
        if trial.role == Role.SWEEP:
            return False
        if decision and (trial.is_finalist or trial.number == decision.winner):
            return True
        return trial.number == 0 or trial.role not in (Role.SEARCH, Role.SELECTION)

    def _keep_only_leaders_weights(self) -> None:
        """Delete the weights of the search trials below the best `checkpoints.keep`."""
        for trial in self._leaders_with_weights()[self.run.space.checkpoints.keep :]:
            if not self._always_keeps_weights(trial):
                files_before = trial.files
                trial.model = trial.scores = None
                self._commit(trial, files_before=files_before)

    def _end_with_error(
        self, trial: Trial, state: State, message: str | None, trace: str | None
    ) -> None:
        """Journal a trial as diverged or failed, and stop the launch after too many failures."""
        files_before = trial.files
        _mark_ended(trial, state)
        trial.error = message
        if not self._always_keeps_weights(trial):
            trial.model = trial.scores = None
        self._commit(trial, files_before=files_before)
        if state != "failed":
            return
        log = self._append_to_log(trial, f"{message}\n{trace or ''}")
        self.notify(f"Trial {trial.number} failed: {message} (log: {log})")
        self._failures_in_a_row += 1
        any_trained = any(other.epochs for other in self.run.trials)
        limit = _MAX_FAILURES_LATER if any_trained else _MAX_FAILURES_AT_START
        if self._failures_in_a_row >= limit:
            raise SearchError(
                f"the {'last' if any_trained else 'first'} {self._failures_in_a_row} trials all "
                f"failed, so the search has stopped. Trial {trial.number}: {message} (log: {log})"
            )

    def _append_to_log(self, trial: Trial, text: str) -> str:
        """Add an entry to the trial's log file, and return the file's path."""
        path = self.run.folder / "logs" / f"trial-{trial.number}.log"
        path.parent.mkdir(exist_ok=True)
        with path.open("a", encoding="utf-8") as log:
            log.write(f"{time.ctime()}, seed {trial.seed}, {trial.params}\n{text}\n")
        return str(path)


def _mark_ended(trial: Trial, state: State) -> None:
    trial.state = state
    trial.ended = time.time()
    trial.checkpoint = None
