"""The driver's decisions. Each is journalled before it takes effect."""

import math
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from protoprop.settings import Settings
from search.engine.agenda import Agenda
from search.engine.jobs import Job, Outcome, Terms
from search.errors import SearchError
from search.state.journal import Journal
from search.state.ranking import NO_SCORE, leaderboard, score
from search.state.records import Evaluation, State, Stored, Trial
from search.state.store import Store, trial_files
from search.strategy.wall_time import check_time, convert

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
    """Hands out jobs, and turns their outcomes into journal entries.

    It is also the scheduler's ledger.
    """

    def __init__(self, journal: Journal, store: Store, observer: Observer) -> None:
        self._journal, self.store, self._observer = journal, store, observer
        self.notify = observer.notify
        self.run = run = journal.run
        if run.decision is None or run.decision.terms != run.terms:
            self._convert_time()
        self._agenda = Agenda(run, self)
        self._leaders = [trial for trial in leaderboard(run) if not trial.active]
        self._losses: Counter[int] = Counter()  # of a trial's worker, since it last got further
        self._advised: set[str] = set()
        self._caching: set[int] = set()
        self._failures = 0
        self._slowest_epoch = 0.0
        self._retain_leaders()
        self.remove_orphans()

    def has_work(self) -> bool:
        return self._agenda.peek() is not None

    def terms(self, threads: int) -> Terms:
        run, space = self.run, self.run.space
        every = space.checkpoints.every_seconds
        return Terms(run.metric, run.rungs, threads, every, space.plugins, space.unlisted)

    def queued(self) -> list[Settings]:
        return [self.run.space.settings(t.params) for t in self.run.trials if not t.finished]

    def placed(self, hardware: str, concurrency: int) -> None:
        launch = self.run.launches[-1]
        launch.hardware, launch.concurrency = hardware, concurrency
        self.notify(f"Training on {hardware}, {concurrency} at a time.")

    def next_job(self) -> Job | None:
        if (trial := self._agenda.take()) is None:
            return None
        metric, full = self.run.metric, len(self._leaders) == self.run.space.checkpoints.keep
        bar = (
            score(self._leaders[-1], metric) if full and not self._always_kept(trial) else NO_SCORE
        )
        if trial.source is not None and not self._always_kept(trial):
            bar = math.inf, math.inf
        progress = trial.checkpoint, len(trial.evaluations), score(trial, metric)
        return Job(trial.number, trial.params, trial.seed, *progress, bar, trial.until, trial.fold)

    def started(self, number: int) -> None:
        trial = self.run.trials[number]
        trial.state, trial.started = "running", trial.started or time.time()
        self._commit(trial)

    def record(self, number: int, outcome: Outcome) -> bool:
        """Returns whether the trial goes on."""
        trial = self.run.trials[number]
        if outcome.state == "unstored":
            raise SearchError(
                f"trial {number} could not read or write its files on {outcome.node}: "
                f"{outcome.message}. Nothing is lost: make room or restore access, then run the "
                "same command to resume."
            )
        trial.node, trial.device, trial.threads = outcome.node, outcome.device, outcome.threads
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

        files = trial.checkpoint, trial.model, outcome.checkpoint
        evaluation = replace(outcome.evaluation, time=time.time())
        self._note_progress(trial, evaluation)
        if evaluation.beats(trial.best(self.run.metric), self.run.metric):
            trial.model = outcome.model
        trial.checkpoint = outcome.checkpoint or trial.checkpoint
        trial.evaluations.append(evaluation)
        if outcome.state == "complete":
            _end(trial, "complete")
        elif outcome.state == "paused":
            trial.state = "paused"
        self._commit(trial, evaluation, files)
        if trial.source is None:
            if not trial.active:
                self._leaders.append(trial)
                self._retain_leaders()
            self._convert_time()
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
        self._agenda.put_back(trial)
        origin = "its checkpoint" if trial.checkpoint else "the start"
        self.notify(f"Trial {number} lost its worker, and goes on from {origin}.")

    def requeue(self, number: int) -> None:
        """Start a trial again, from its checkpoint, since its worker was stopped on purpose."""
        self._agenda.put_back(self.run.trials[number])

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
        kept = {f.name for trial in self.run.trials for f in (trial.checkpoint, trial.model) if f}
        with suppress(OSError):  # they only take room, and the next launch gets them
            for name in trial_files(self.store.names()) - kept:
                self.store.delete(name)

    def add(self, trial: Trial) -> None:
        self._journal.add_trial(trial)
        self._observer.changed(trial)

    def save(self, trial: Trial) -> None:
        self._leaders = [leader for leader in self._leaders if leader is not trial]
        self._commit(trial)

    def prune(self, trial: Trial) -> None:
        files = (trial.checkpoint,)
        _end(trial, "pruned")
        self._commit(trial, files=files)

    def save_run(self) -> None:
        self._journal.save_run()

    def _convert_time(self) -> None:
        if (allowance := convert(self.run)) is not None:
            self.run.allowance = allowance
            self.save_run()
            check_time(self.run)

    def _commit(
        self, trial: Trial, new: Evaluation | None = None, files: tuple[Stored | None, ...] = ()
    ) -> None:
        """Journals the trial, and only then deletes those of `files` that it has let go of."""
        self._journal.save_trial(trial, new)
        self._agenda.reconsider()
        self._observer.changed(trial)
        for file in files:
            if file and file not in (trial.checkpoint, trial.model):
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
        chosen = decision and (trial.source is not None or trial.number == decision.winner)
        return trial.number == 0 or trial.held_out or trial.fold is not None or bool(chosen)

    def _retain_leaders(self) -> None:
        metric, keep = self.run.metric, self.run.space.checkpoints.keep
        self._leaders.sort(key=lambda trial: (score(trial, metric), -trial.number), reverse=True)
        for trial in self._leaders[keep:]:
            if trial.model and not self._always_kept(trial):
                model, trial.model = trial.model, None
                self._commit(trial, files=(model,))
        del self._leaders[keep:]

    def _end_badly(
        self, trial: Trial, state: State, message: str | None, trace: str | None
    ) -> None:
        files = trial.checkpoint, trial.model
        _end(trial, state)
        trial.error = message
        if not self._always_kept(trial):
            trial.model = None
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
