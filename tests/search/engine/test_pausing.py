"""A search with a budget through the command line: real Ray, real checkpoints, real kills."""

import json
import random
import signal
import time

import pytest

from protoprop.data import open_dataset
from protoprop.training.loop import Trainer
from search.state.cost import cost
from tests.search.commands import Workspace, finish, mlflow_runs, results, sets

OPTIONS = "--budget", 7, *sets("run_cap=99", "finalists.top=2", "finalists.seeds=1")

# The command, in a process that stops for good once the run has so many evaluations.
STOPPING = """
import threading
from search.cli import main
from search.engine.coordinator import Coordinator

record = Coordinator.record

def record_until_the_gate(self, *arguments):
    if sum(len(trial.evaluations) for trial in self.run.trials) >= {gate}:
        threading.Event().wait()
    return record(self, *arguments)

Coordinator.record = record_until_the_gate
main()
"""

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("paused")]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("paused"), ray=True)
    workspace.output = workspace.search(*OPTIONS, "--test")
    yield workspace
    workspace.close()


def test_the_budget_is_spent_and_shown(whole):
    summary = json.loads((whole.run / "summary.json").read_text())
    assert summary["cost"]["budget"] == 7 and 0.95 * 7 <= summary["cost"]["spent"] <= 7
    assert "Budget:   7 full trainings" in whole.output and "of 7 trainings spent" in whole.output
    assert summary["test"] and (whole.run / "report.html").exists()


def test_a_paused_trial_ends_as_if_it_had_never_paused(whole):
    run = whole.read()
    trial = next(t for t in run.search_trials if t.state == "complete" and t.starts > 2)
    settings, data = run.space.settings(trial.params), run.space.data
    trainer = Trainer(settings, open_dataset(data), data, trial.seed, run.rungs)
    straight = [trainer.advance() for _ in trainer.plan]
    assert [(e.val, e.losses) for e in trial.evaluations] == [
        (result.metrics.as_dict(), result.losses) for result in straight
    ]


def test_a_paused_trial_is_one_mlflow_run_and_none_is_left_open(whole):
    (parent,), children = mlflow_runs(whole.folder)
    assert len(children) == len(whole.read().trials)
    assert {run.info.status for run in [parent, *children]} == {"FINISHED"}


def test_tunes_own_logs_have_each_trials_parameters_and_metrics_by_name(whole):
    for trial in whole.read().trials:
        logs = (whole.run / "logs" / "tune").glob(f"trial-{trial.number}-*/result.json")
        rows = [json.loads(line) for log in logs for line in log.read_text().splitlines()]
        curve = sorted((row["epoch"], row["val_hm"], row["loss"]) for row in rows)
        assert curve == [(e.epoch, e.val["hm"], e.losses["loss"]) for e in trial.evaluations]
        assert all(row["config"].items() >= trial.params.items() for row in rows)


def test_a_search_killed_at_random_moments_equals_an_uninterrupted_one(whole, workspace):
    rng, expected = random.Random(0), whole.read()
    total = sum(len(trial.evaluations) for trial in expected.trials)
    for count in sorted(rng.sample(range(7, total - 4), 3)):
        # The kill falls anywhere in the next three evaluations, and so always before the end.
        entry = "-c", STOPPING.format(gate=count + 3)
        process = workspace.start("search", "--space", "space.yaml", *OPTIONS, entry=entry)
        workspace.wait_for_evaluations(process, count)
        time.sleep(rng.uniform(0, 0.05))
        process.kill()
        finish(process, -signal.SIGKILL)
    workspace.search(*OPTIONS)
    run = workspace.read()
    assert results(run) == results(expected)
    assert (run.decision, cost(run)) == (expected.decision, cost(expected))
    assert not [path for path in (workspace.run / "checkpoints").iterdir() if "checkp" in path.name]
