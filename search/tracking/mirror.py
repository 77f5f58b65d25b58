"""A search's runs in MLflow: finds those that exist, and writes what they lack."""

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
from search.tracking.entries import EVALUATIONS_TAG, HISTORY_TAG, SEARCH_TAG, TRIAL_TAG, RunRecord

_PARENT_TAG = "mlflow.parentRunId"
_DESCRIPTION_TAG = "mlflow.note.content"
_OUR_DESCRIPTION_TAG = "protoprop.description"  # the checksum of what we last wrote there
_POINTS_PER_REQUEST = 800  # a request holds 1,000 items, params and tags included


class SupersededError(Exception):
    """The parent run was deleted, or a copy of the run folder has continued it."""


@dataclass
class RemoteRun:
    """An MLflow run as it was last read or written."""

    id: str
    status: str
    tags: dict[str, str]
    has_params: bool
    artifacts: str
    started: int

    @classmethod
    def of(cls, found: entities.Run) -> Self:
        info, data = found.info, found.data
        tags, has_params = dict(data.tags), bool(data.params)
        return cls(info.run_id, info.status, tags, has_params, info.artifact_uri, info.start_time)

    @property
    def evaluations(self) -> int:
        return int(self.tags.get(EVALUATIONS_TAG, 0))

    def is_earlier_attempt(self, trial: Trial) -> bool:
        return self.tags.get(entries.ATTEMPT_TAG) not in (None, entries.attempt(trial))

    def is_ahead(self, trial: Trial) -> bool:
        return self.evaluations > len(trial.evaluations) and not self.is_earlier_attempt(trial)


class Mirror:
    """Keeps no state that MLflow does not hold, so after any error a new one takes over.

    progress: called before each stage of reading what is there, which for a large search is long.
    """

    def __init__(self, client: MlflowClient, run: Run, progress: Callable[[], None]) -> None:
        self.client = client
        self._progress = progress
        progress()
        self.experiment = self._open_experiment(run)
        self.parent, self.children = self._find(run) or (self._create_parent(run), {})

    def write_search(self, run: Run, status: str) -> None:
        has_results = status != "RUNNING" and run.kind == "search"
        effects = estimate_effects(run) if has_results else None
        entry = entries.search_entry(run, status, effects)
        if has_results:
            self._describe(entries.description(run, effects))
            self._save_view(run, effects)
            # A new winner may lack a conditional parameter that the last one had.
            for key in self.parent.tags.keys() - entry.tags.keys():
                if key.startswith(entries.WINNER_PREFIX):
                    self.untag(self.parent, key)
            self._mark_winner(entry.tags.get(entries.WINNER_PREFIX + TRIAL_TAG))
        self._write(self.parent, entry)

    def write_system_metrics(self) -> None:
        """Add the present load of the driver's machine to the parent run."""
        now = round(time.time() * 1000)
        step = (now - self.parent.started) // 1000
        load = [entities.Metric(f"system/{k}", v, now, step) for k, v in system_metrics().items()]
        self.client.log_batch(self.parent.id, load, synchronous=True)

    def _describe(self, text: str) -> None:
        """Replace the parent's description, unless a user has edited it."""
        shown = self.client.get_run(self.parent.id).data.tags.get(_DESCRIPTION_TAG, "")
        if shown != text and self.parent.tags.get(_OUR_DESCRIPTION_TAG) == checksum(shown):
            tags = {_DESCRIPTION_TAG: text, _OUR_DESCRIPTION_TAG: checksum(text)}
            batch = [entities.RunTag(key, value) for key, value in tags.items()]
            self.client.log_batch(self.parent.id, tags=batch, synchronous=True)
            self.parent.tags |= tags

    def _save_view(self, run: Run, effects: Effects | None) -> None:
        searches = self.client.search_runs([self.experiment], "tags.kind = 'parent'")
        others = (found for found in searches if found.info.run_id != self.parent.id)
        is_shared = any(entries.WINNER_PREFIX + TRIAL_TAG in other.data.tags for other in others)
        layout = view.leaderboard(run, effects, is_shared)
        self.client.set_experiment_tag(self.experiment, view.TAG, layout)

    def _mark_winner(self, winner: str | None) -> None:
        """The leaderboard is in the order of one seed, which the finalists may have overturned."""
        for number, child in self.children.items():
            if str(number) == winner and view.WINNER_TAG not in child.tags:
                self.tag(child, view.WINNER_TAG, "yes")
            elif str(number) != winner and view.WINNER_TAG in child.tags:
                self.untag(child, view.WINNER_TAG)

    def write_trial(self, run: Run, trial: Trial, live: bool) -> None:
        child = self.children.get(trial.number)
        if child and child.is_earlier_attempt(trial):
            self.client.delete_run(child.id)  # MLflow cannot take back points
            child = None
        entry = entries.trial_entry(run, trial, child.evaluations if child else 0, live)
        if child is None:
            tags = entry.tags | {_PARENT_TAG: self.parent.id, EVALUATIONS_TAG: "0"}
            child = self.children[trial.number] = self._create(entry, tags)
        if trial.error is None and entries.ERROR_TAG in child.tags:
            self.untag(child, entries.ERROR_TAG)
        self._write(child, entry)

    def check_parent(self) -> None:
        found = self.client.get_run(self.parent.id)
        continued = found.data.tags.get(HISTORY_TAG, "") != self.parent.tags.get(HISTORY_TAG, "")
        if continued or found.info.lifecycle_stage != "active":
            raise SupersededError

    def tag(self, remote: RemoteRun, key: str, value: str) -> None:
        self.client.set_tag(remote.id, key, value, synchronous=True)
        remote.tags[key] = value

    def untag(self, remote: RemoteRun, key: str) -> None:
        self.client.delete_tag(remote.id, key)
        del remote.tags[key]

    def _write(self, remote: RemoteRun, entry: RunRecord) -> None:
        points = [entities.Metric(*point) for point in entry.points]
        while len(points) > _POINTS_PER_REQUEST:
            self.client.log_batch(remote.id, points[:_POINTS_PER_REQUEST], synchronous=True)
            del points[:_POINTS_PER_REQUEST]
        params = [] if remote.has_params else [entities.Param(*p) for p in entry.params.items()]
        # Tags go last, as they say how many evaluations have been written.
        tags = [entities.RunTag(k, v) for k, v in entry.tags.items() if remote.tags.get(k) != v]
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
            self.client.set_experiment_tag(self.experiment, view.TAG, view.leaderboard(run))
        entry = entries.search_entry(run, "RUNNING")
        guide = {_DESCRIPTION_TAG: entries.GUIDE, _OUR_DESCRIPTION_TAG: checksum(entries.GUIDE)}
        return self._create(entry, entry.tags | guide)

    def _create(self, entry: RunRecord, tags: dict[str, str]) -> RemoteRun:
        return RemoteRun.of(
            self.client.create_run(self.experiment, entry.started, tags, entry.name)
        )

    def _open_experiment(self, run: Run) -> str:
        own = run.experiment or run.space.name
        wanted = os.environ.get("MLFLOW_EXPERIMENT_NAME") or own
        if chosen := os.environ.get("MLFLOW_EXPERIMENT_ID"):  # `mlflow.set_experiment` sets it
            wanted = self.client.get_experiment(chosen).name
        # MLflow's default is under the working directory, which a Ray job loses when it ends.
        file = store.sqlite_file(uri := self.client.tracking_uri)
        artifacts = (file.parent / "mlruns" / own).as_uri() if file else None
        # A deleted experiment keeps its name, and restoring it would bring back all its runs.
        names = itertools.chain([wanted], (f"{wanted} ({n})" for n in itertools.count(2)))
        candidates = (self._experiment(name, artifacts) for name in names)
        experiment = next(each for each in candidates if each.lifecycle_stage == "active")
        moving.follow_move(uri, experiment)
        return experiment.experiment_id

    def _experiment(self, name: str, artifacts: str | None) -> entities.Experiment:
        if found := self.client.get_experiment_by_name(name):
            return found
        try:
            return self.client.get_experiment(self.client.create_experiment(name, artifacts))
        except MlflowException:
            if found := self.client.get_experiment_by_name(name):  # another search was quicker
                return found
            raise

    def _find(self, run: Run) -> tuple[RemoteRun, dict[int, RemoteRun]] | None:
        """The parent and children that hold nothing but what this journal has too.

        Copies of a folder share an id. The first to go on continues the runs; when another goes
        its own way, none fits, and it gets a parent of its own.
        """
        marks = set(itertools.chain(*entries.history(run)))
        for parent in self._search(SEARCH_TAG, run.id):
            if not marks.issuperset(parent.tags.get(HISTORY_TAG, "").split()):
                continue
            children = self._children(parent)
            trials = run.trials
            if not any(n >= len(trials) or c.is_ahead(trials[n]) for n, c in children.items()):
                return parent, children
        return None

    def _children(self, parent: RemoteRun) -> dict[int, RemoteRun]:
        children: dict[int, RemoteRun] = {}
        for child in self._search(_PARENT_TAG, parent.id):
            if EVALUATIONS_TAG not in child.tags:  # a run that a user nested here
                continue
            # A request that timed out can still create its run, after its retry has.
            if children.setdefault(int(child.tags[TRIAL_TAG]), child) is not child:
                self.client.delete_run(child.id)
        return children

    def _search(self, tag: str, value: str) -> Iterator[RemoteRun]:
        token = None
        while True:
            self._progress()
            page = self.client.search_runs(
                [self.experiment], f"tags.`{tag}` = '{value}'", max_results=250, page_token=token
            )
            yield from map(RemoteRun.of, page)
            if not (token := page.token):
                return
