"""Searches written through the real journal, and what MLflow holds of them."""

import subprocess
import sys
import time
import uuid
from contextlib import contextmanager

import psutil

from search.space import Space
from search.state.journal import Journal
from search.state.records import Evaluation, Launch, Role, Run, Trial
from search.state.store import open_store


def new_search(folder, name=None):
    """The journal of a new search, in an experiment of its own unless it is named."""
    space = Space.model_validate(
        {
            "name": name or f"search-{uuid.uuid4().hex[:8]}",
            "data": {"root": "images"},
            "checkpoints": {"keep": 2},
            "parameters": {"lr": {"min": 1e-4, "max": 1.0}},
        }
    )
    return launched(Journal.create(Run(folder, uuid.uuid4().hex, space, "shapes", "f00d")))


def launched(journal):
    now = time.time()
    journal.add_launch(Launch(now, now, "protoprop search", {}, "2 cores"))
    return journal


def train(journal, scores, state="complete", changed=lambda trial: None, **fields):
    """Adds a trial that validates every half epoch."""
    number = len(journal.run.trials)
    fields = {"params": {"lr": 0.001 * (number + 1)}, "started": time.time()} | fields
    if "source" in fields:
        fields.setdefault("role", Role.SELECTION)
    trial = Trial(number, state="running", **fields)
    journal.add_trial(trial)
    changed(trial)
    return go_on(journal, trial, scores, state, changed)


def go_on(journal, trial, scores, state="complete", changed=lambda trial: None, losses=()):
    for hm in scores:
        val = {"hm": hm, "auc": hm / 2, "auc_exact": hm / 2}
        parts = {"loss": 1 - hm} | dict(losses)
        evaluation = Evaluation(trial.epochs + 0.5, val, parts, 1.0, time.time())
        trial.evaluations.append(evaluation)
        journal.save_trial(trial, evaluation)
        changed(trial)
    trial.state = state
    trial.ended = time.time() if trial.finished else None
    weights = f"weights of {trial.number}".encode()
    trial.model = open_store(journal.run).put(f"{trial.number}.safetensors", weights)
    journal.save_trial(trial)
    changed(trial)
    return trial


def parents(client, run):
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    return list(client.search_runs(experiments, f"tags.`protoprop.search` = '{run.id}'"))


def children(client, parent):
    query = f"tags.`mlflow.parentRunId` = '{parent.info.run_id}'"
    found = client.search_runs([parent.info.experiment_id], query)
    return sorted(found, key=lambda child: int(child.data.tags["trial"]))


def curve(client, child, key="curve/val_hm"):
    points = client.get_metric_history(child.info.run_id, key)
    return sorted((point.step, point.value) for point in points)


def assert_mirrored(client, run, parent=None):
    """One ended MLflow run a trial, with its parameters, its state and each evaluation once."""
    if parent is None:
        (parent,) = parents(client, run)
    found = children(client, parent)
    assert [int(child.data.tags["trial"]) for child in found] == list(range(len(run.trials)))
    for child, trial in zip(found, run.trials, strict=True):
        assert child.data.tags["state"] == trial.state
        assert child.data.params.items() >= {k: str(v) for k, v in trial.params.items()}.items()
        assert curve(client, child) == [(e.epoch * 1000, e.val["hm"]) for e in trial.evaluations]
    assert not {each.info.status for each in (parent, *found)} & {"RUNNING", "SCHEDULED"}
    return parent, found


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextmanager
def serving(port):
    """A real server on ./mlflow.db."""
    command = [sys.executable, "-m", "mlflow", "server", "--workers=1", f"--port={port}"]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            yield
        finally:
            for process in (*server.children(recursive=True), server):
                process.kill()
