"""Finds a search's runs in MLflow, and writes what they lack of the journal."""

import itertools
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

from mlflow import MlflowClient, entities
from mlflow.exceptions import MlflowException

from protoprop.support.hashing import checksum
from search.cluster.machine import system_metrics
from search.effects import Effects, estimate_effects
from search.state.records import Run, Trial
from search.tracking import entries, moving, store, view
from search.tracking.entries import EVALUATIONS_TAG, HISTORY_TAG, SEARCH_TAG, TRIAL_TAG, RunEntry

_PARENT_TAG = "mlflow.parentRunId"
_DESCRIPTION_TAG = "mlflow.note.content"
# This tag holds the checksum of the description that we last wrote.
_OUR_DESCRIPTION_TAG = "protoprop.description"
# A request holds 1,000 items, params and tags included.
_POINTS_PER_REQUEST = 800


class SupersededError(Exception):
    """The parent run was deleted, or a copy of the run folder has continued it."""


@dataclass
class RemoteRun:
    """An MLflow run, as it was when we last read or wrote it.

    Args:
        id: MLflow's id for it.
        status: Its MLflow status, such as "RUNNING".
        tags: Its tags.
        has_params: Whether its params have been written, which is done only once.
        artifact_uri: Where its artifacts are.
        started: When it started, in Unix milliseconds.
    """

    id: str
    status: str
    tags: dict[str, str]
    has_params: bool
    artifact_uri: str
    started: int

    @classmethod
    def from_mlflow(cls, mlflow_run: entities.Run) -> Self:
        """Copy what a mirror needs to know from one of MLflow's runs.

        Args:
            mlflow_run: The run, as MLflow's client returned it.

        Returns:
            The copy, without metrics.
        """
        info, data = mlflow_run.info, mlflow_run.data
        return cls(
            id=info.run_id,
            status=info.status,
            tags=dict(data.tags),
            has_params=bool(data.params),
            artifact_uri=info.artifact_uri,
            started=info.start_time,
        )

    @property
    def written_evaluations(self) -> int:
        """The number of its trial's evaluations that have been written to it."""
        return int(self.tags.get(EVALUATIONS_TAG, 0))

    def is_earlier_attempt(self, trial: Trial) -> bool:
        """Return whether this run shows a training that its trial has since started over.

        Args:
            trial: The journal's trial of the same number.

        Returns:
            True if this run has evaluations, and its first is not the trial's first.
        """
        return self.tags.get(entries.ATTEMPT_TAG) not in (None, entries.attempt_id(trial))

    def is_ahead(self, trial: Trial) -> bool:
        """Return whether this run has got further than the journal, as a copied folder's may.

        Args:
            trial: The journal's trial of the same number.

        Returns:
            True if this run has more evaluations of the same training.
        """
        has_more = self.written_evaluations > len(trial.evaluations)
        return has_more and not self.is_earlier_attempt(trial)


class Mirror:
    """Writes one search to MLflow, as a parent run with a child run for each trial.

    Constructing it finds the search's experiment and runs, and creates the experiment and the
    parent if they are missing. It keeps no state that MLflow does not hold, so after any error a
    new mirror can take over.

    Args:
        client: The client of the tracking store.
        run: The search.
        progress: Is called before each stage of reading the existing runs, which takes long for a
            large search.

    Attributes:
        client: The client that was given.
        experiment_id: MLflow's id for the experiment.
        parent: The search's run.
        children: The trials' runs, by trial number.
    """

    def __init__(self, client: MlflowClient, run: Run, progress: Callable[[], None]) -> None:
        self.client = client
        self._progress = progress
        progress()
        self.experiment_id = self._open_experiment(run)
        self.parent, self.children = self._find_runs(run) or (self._create_parent(run), {})

    def write_search(self, run: Run, status: str) -> None:
        """Bring the parent run up to date.

        Args:
            run: The search.
            status: The MLflow status to give it. With any but "RUNNING", the results are written
                too: the winner, its metrics, the description and the saved view.
        """
        has_results = status != "RUNNING" and run.kind == "search"
        effects = estimate_effects(run) if has_results else None
        entry = entries.search_entry(run, status, effects)
        if has_results:
            self._write_description(entries.description(run, effects))
            self._save_view(run, effects)
            # A new winner may lack a conditional parameter that the last one had.
            for key in self.parent.tags.keys() - entry.tags.keys():
                if key.startswith(entries.WINNER_PREFIX):
                    self.untag(self.parent, key)
            self._mark_winner(entry.tags.get(entries.WINNER_PREFIX + TRIAL_TAG))
        self._write_entry(self.parent, entry)

    def write_system_metrics(self) -> None:
        """Add the present load of the driver's machine to the parent run."""
        now = round(time.time() * 1000)
        seconds_since_start = (now - self.parent.started) // 1000
        metrics = [
            entities.Metric(f"system/{name}", value, timestamp=now, step=seconds_since_start)
            for name, value in system_metrics().items()
        ]
        self.client.log_batch(self.parent.id, metrics, synchronous=True)

    def _write_description(self, text: str) -> None:
        """Replace the parent's description, unless a user has edited it."""
        shown = self.client.get_run(self.parent.id).data.tags.get(_DESCRIPTION_TAG, "")
        if shown != text and self.parent.tags.get(_OUR_DESCRIPTION_TAG) == checksum(shown):
            tags = {_DESCRIPTION_TAG: text, _OUR_DESCRIPTION_TAG: checksum(text)}
            batch = [entities.RunTag(key, value) for key, value in tags.items()]
            self.client.log_batch(self.parent.id, tags=batch, synchronous=True)
            self.parent.tags |= tags

    def _save_view(self, run: Run, effects: Effects | None) -> None:
        """Replace the experiment's saved leaderboard with one for this search's settings."""
        searches = self.client.search_runs([self.experiment_id], "tags.kind = 'parent'")
        others = (other for other in searches if other.info.run_id != self.parent.id)
        is_shared = any(entries.WINNER_PREFIX + TRIAL_TAG in other.data.tags for other in others)
        layout = view.leaderboard_view(run, effects, is_shared)
        self.client.set_experiment_tag(self.experiment_id, view.TAG, layout)

    def _mark_winner(self, winner: str | None) -> None:
        """Tag the run of the trial with this number as the winner, and no other.

        The leaderboard is in the order of one seed, which the final selection may have overturned.
        """
        for number, child in self.children.items():
            if str(number) == winner and view.WINNER_TAG not in child.tags:
                self.tag(child, view.WINNER_TAG, "yes")
            elif str(number) != winner and view.WINNER_TAG in child.tags:
                self.untag(child, view.WINNER_TAG)

    def write_trial(self, run: Run, trial: Trial, live: bool) -> None:
        """Bring a trial's run up to date. It is created if need be, or replaced if it is stale.

        Args:
            run: The search.
            trial: One of its trials.
            live: Whether the launch is still running. If not, an unfinished trial is shown as
                KILLED.
        """
        child = self.children.get(trial.number)
        if child and child.is_earlier_attempt(trial):
            self.client.delete_run(child.id)  # MLflow cannot take back metric points.
            child = None
        entry = entries.trial_entry(run, trial, child.written_evaluations if child else 0, live)
        if child is None:
            tags = entry.tags | {_PARENT_TAG: self.parent.id, EVALUATIONS_TAG: "0"}
            child = self._create_run(entry, tags)
            self.children[trial.number] = child
        if trial.error is None and entries.ERROR_TAG in child.tags:
            self.untag(child, entries.ERROR_TAG)
        self._write_entry(child, entry)

    def check_parent(self) -> None:
        """Read the parent run again, to check that this mirror may still write to it.

        Raises:
            SupersededError: It was deleted, or a copy of the run folder has continued it.
        """
        current = self.client.get_run(self.parent.id)
        continued = current.data.tags.get(HISTORY_TAG, "") != self.parent.tags.get(HISTORY_TAG, "")
        if continued or current.info.lifecycle_stage != "active":
            raise SupersededError

    def tag(self, remote: RemoteRun, key: str, value: str) -> None:
        """Set a tag, both in MLflow and in our copy of the run.

        Args:
            remote: The parent or a child.
            key: The tag's name.
            value: Its value.
        """
        self.client.set_tag(remote.id, key, value, synchronous=True)
        remote.tags[key] = value

    def untag(self, remote: RemoteRun, key: str) -> None:
        """Delete a tag, both in MLflow and in our copy of the run.

        Args:
            remote: The parent or a child.
            key: The name of a tag that it has.
        """
        self.client.delete_tag(remote.id, key)
        del remote.tags[key]

    def _write_entry(self, remote: RemoteRun, entry: RunEntry) -> None:
        """Write the entry's metric points, and whichever params, tags and status the run lacks."""
        points = [entities.Metric(*point) for point in entry.points]
        while len(points) > _POINTS_PER_REQUEST:
            self.client.log_batch(remote.id, points[:_POINTS_PER_REQUEST], synchronous=True)
            del points[:_POINTS_PER_REQUEST]
        params = []
        if not remote.has_params:
            params = [entities.Param(key, value) for key, value in entry.params.items()]
        # Tags go last, as they say how many evaluations have been written.
        tags = [
            entities.RunTag(key, value)
            for key, value in entry.tags.items()
            if remote.tags.get(key) != value
        ]
        if points or params or tags:
            self.client.log_batch(remote.id, points, params, tags, synchronous=True)
            remote.tags |= entry.tags
            remote.has_params = True
        if remote.status != entry.status:
            if entry.status in ("RUNNING", "SCHEDULED"):
                self.client.update_run(remote.id, entry.status)
            else:
                self.client.set_terminated(remote.id, entry.status, entry.ended)
            remote.status = entry.status

    def _create_parent(self, run: Run) -> RemoteRun:
        if run.kind == "search":
            self.client.set_experiment_tag(self.experiment_id, view.TAG, view.leaderboard_view(run))
        entry = entries.search_entry(run, "RUNNING")
        guide = {_DESCRIPTION_TAG: entries.GUIDE, _OUR_DESCRIPTION_TAG: checksum(entries.GUIDE)}
        return self._create_run(entry, entry.tags | guide)

    def _create_run(self, entry: RunEntry, tags: dict[str, str]) -> RemoteRun:
        created = self.client.create_run(self.experiment_id, entry.started, tags, entry.name)
        return RemoteRun.from_mlflow(created)

    def _open_experiment(self, run: Run) -> str:
        """Return the id of the experiment that MLflow's variables name, or else of the run's."""
        default_name = run.experiment or run.space.name
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or default_name
        chosen_id = os.environ.get("MLFLOW_EXPERIMENT_ID")  # `mlflow.set_experiment` sets it.
        if chosen_id:
            name = self.client.get_experiment(chosen_id).name
        uri = self.client.tracking_uri
        database = store.sqlite_file(uri)
        # MLflow's default is under the working directory, which a Ray job loses when it ends.
        artifact_uri = (database.parent / "mlruns" / default_name).as_uri() if database else None
        experiment = self._get_or_create_experiment(name, artifact_uri)
        # A deleted experiment keeps its name, and restoring it would bring back all its runs.
        suffix = 1
        while experiment.lifecycle_stage != "active":
            suffix += 1
            experiment = self._get_or_create_experiment(f"{name} ({suffix})", artifact_uri)
        moving.repoint_artifacts(uri, experiment)
        return experiment.experiment_id

    def _get_or_create_experiment(self, name: str, artifact_uri: str | None) -> entities.Experiment:
        experiment = self.client.get_experiment_by_name(name)
        if experiment:
            return experiment
        try:
            return self.client.get_experiment(self.client.create_experiment(name, artifact_uri))
        except MlflowException:
            experiment = self.client.get_experiment_by_name(name)
            if experiment:  # Another search has just created it.
                return experiment
            raise

    def _find_runs(self, run: Run) -> tuple[RemoteRun, dict[int, RemoteRun]] | None:
        """Return a parent and its children that hold nothing but what this journal has too.

        Copies of a run folder share an id. The first copy to be resumed continues the MLflow runs.
        When another copy is resumed too, no parent fits it, so it gets one of its own.
        """
        marks = set(itertools.chain(*entries.history_marks(run)))
        for parent in self._runs_with_tag(SEARCH_TAG, run.id):
            if not marks.issuperset(parent.tags.get(HISTORY_TAG, "").split()):
                continue
            children = self._read_children(parent)
            is_ahead_of_journal = any(
                number >= len(run.trials) or child.is_ahead(run.trials[number])
                for number, child in children.items()
            )
            if not is_ahead_of_journal:
                return parent, children
        return None

    def _read_children(self, parent: RemoteRun) -> dict[int, RemoteRun]:
        """Return the runs of a parent's trials by trial number, and delete any duplicates."""
        children: dict[int, RemoteRun] = {}
        for child in self._runs_with_tag(_PARENT_TAG, parent.id):
            if EVALUATIONS_TAG not in child.tags:  # A user has nested this run here.
                continue
            number = int(child.tags[TRIAL_TAG])
            if number in children:
                # A request that timed out can still create its run, after its retry has.
                self.client.delete_run(child.id)
            else:
                children[number] = child
        return children

    def _runs_with_tag(self, tag: str, value: str) -> Iterator[RemoteRun]:
        query = f"tags.`{tag}` = '{value}'"
        page_token = None
        while True:
            self._progress()
            page = self.client.search_runs(
                [self.experiment_id], query, max_results=250, page_token=page_token
            )
            yield from map(RemoteRun.from_mlflow, page)
            page_token = page.token
            if not page_token:
                return
