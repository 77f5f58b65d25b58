"""What MLflow shows of a search."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import mlflow
import pytest

from search.state.model_sources import made_from
from search.state.records import Decision, Evaluation, TestUse
from search.tracking import Tracker, sync
from tests.search.tracking.searches import (
    assert_mirrored,
    children,
    curve,
    go_on,
    launched,
    parents,
    train,
    wait_until,
)


def statuses(client, run):
    return [r.info.status for p in parents(client, run) for r in (p, *children(client, p))]


def test_a_search_is_a_parent_run_with_a_child_a_trial(client, journal, capfd):
    notices = []
    with Tracker(journal.run, notices.append) as tracker:
        train(journal, [0.2, 0.6], "complete", tracker.changed)
        train(journal, [0.1], "pruned", tracker.changed)
        train(journal, [0.3], "diverged", tracker.changed)
        train(journal, [], "failed", tracker.changed, error="out of memory")
        train(journal, [0.5], "complete", tracker.changed, source=0, seed=7)

    _, found = assert_mirrored(client, journal.run)
    assert statuses(client, journal.run) == [*["FINISHED"] * 3, "FAILED", "FAILED", "FINISHED"]
    assert [child.data.tags["kind"] for child in found] == [*["search"] * 4, "finalist"]
    assert found[3].data.tags["error"] == "out of memory"
    assert found[4].info.run_name == f"trial 0 (seed 7) of run #{journal.run.id[:4]}"
    assert (notices, *capfd.readouterr()) == ([], "", "")


def test_a_trials_headline_metrics_are_those_of_its_best_validation(client, journal):
    trial = train(journal, [0.2, 0.8], "running")
    sync(journal.run, print)
    go_on(journal, trial, [0.5])
    sync(journal.run, print)

    _, (child,) = assert_mirrored(client, journal.run)
    expected = {"val_hm": 0.8, "val_auc": 0.4, "best_epoch": 1.0, "epoch": 1.5, "seconds": 3.0}
    assert child.data.metrics.items() >= expected.items()


def test_no_name_of_a_loss_costs_a_metric(client, journal):
    names = "loss (aux)", "acc@1", "acc#1", "../up", "a//b", "a/", "a/./b", "", "x" * 300, "λ/kl"
    losses = {name: float(number) for number, name in enumerate(names, start=2)}
    go_on(journal, train(journal, [], "running"), [0.5], losses=losses | {"val_hm": 9.5})
    sync(journal.run, pytest.fail)
    _, (child,) = assert_mirrored(client, journal.run)
    assert set(losses.values()) <= {v for k, v in child.data.metrics.items() if "curve/" in k}
    assert "curve/λ/kl" in child.data.metrics


def test_a_search_goes_to_the_experiment_that_the_program_has_set(client, journal, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", client.tracking_uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "overruled")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "")  # so that these two are restored
    monkeypatch.setattr("mlflow.tracking.fluent._active_experiment_id", None)
    chosen = mlflow.set_experiment("chosen")
    sync(journal.run, pytest.fail)
    assert [p.info.experiment_id for p in parents(client, journal.run)] == [chosen.experiment_id]


def test_a_curve_longer_than_one_request_arrives_whole(client, journal):
    train(journal, [n / 200 for n in range(150)])
    sync(journal.run, print)
    assert_mirrored(client, journal.run)


def test_an_interrupted_search_is_killed_and_runs_again_on_resume(client, journal):
    with pytest.raises(KeyboardInterrupt), Tracker(journal.run, print) as tracker:
        train(journal, [0.4], "complete", tracker.changed)
        trial = train(journal, [0.2], "running", tracker.changed)
        raise KeyboardInterrupt
    assert statuses(client, journal.run) == ["KILLED", "FINISHED", "KILLED"]

    with Tracker(launched(journal).run, print) as tracker:
        wait_until(lambda: statuses(client, journal.run) == ["RUNNING", "FINISHED", "RUNNING"])
        go_on(journal, trial, [0.3], "running", tracker.changed)
        _, child = children(client, *parents(client, journal.run))
        wait_until(lambda: len(curve(client, child)) == 2)
        go_on(journal, trial, [0.5], "complete", tracker.changed)
    assert_mirrored(client, journal.run)
    assert statuses(client, journal.run) == ["FINISHED"] * 3


def test_mlflow_never_holds_what_the_journal_does_not(client, journal):
    with pytest.raises(OSError), Tracker(journal.run, print) as tracker:
        trial = train(journal, [0.4], "running", tracker.changed)
        trial.evaluations.append(Evaluation(1.0, {"hm": 0.9, "auc_exact": 0.9}))
        trial.state = "complete"
        raise OSError("the commit failed")

    (child,) = children(client, *parents(client, journal.run))
    assert (child.info.status, curve(client, child)) == ("KILLED", [(500, 0.4)])


def test_the_parent_follows_the_winner_through_a_test_and_an_extension(client, journal):
    train(journal, [0.6], params={"lr": 0.1, "graph_hidden_dim": 64})
    details = {"seeds": [{"trial": 0}], "made_from": made_from(journal.run)}
    details |= {"world": "closed", "topk": 1}
    journal.add_test(TestUse(time.time(), 1, 0, {"hm": 0.55}, details))
    sync(journal.run, print)
    (parent,) = parents(client, journal.run)
    assert parent.data.metrics.items() >= {"best_val_hm": 0.6, "test_hm": 0.55}.items()

    train(launched(journal), [0.7], params={"lr": 0.2})
    sync(journal.run, print)
    (parent,) = parents(client, journal.run)
    winner = {key: value for key, value in parent.data.tags.items() if key.startswith("best.")}
    assert winner == {"best.trial": "1", "best.lr": "0.2"}
    assert parent.data.metrics["best_val_hm"] == 0.7
    assert parent.data.metrics["test_hm"] == pytest.approx(float("nan"), nan_ok=True)


def test_no_credential_is_stored(client, journal, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "correct-horse-battery")
    journal.run.launches[-1].command = "search --set checkpoints.storage=s3://me:hunter2@bucket"
    journal.touch_launch(time.time())
    train(journal, [], "failed", error="denied for correct-horse-battery")
    sync(journal.run, print)

    stored = Path("mlflow.db").read_bytes()
    assert b"denied for" in stored and b"@bucket" in stored
    assert b"hunter2" not in stored and b"correct-horse" not in stored


def test_importing_the_tracker_loads_neither_mlflow_nor_torch():
    code = "import sys, search.tracking; assert not {'mlflow', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[3])


def test_the_page_opens_a_saved_view_that_ranks_the_search_trials(client, journal):
    with Tracker(journal.run, print) as tracker:
        for score in (0.3, 0.9, 0.5):
            train(journal, [score, 0.1])
        train(journal, [0.95], source=1)

    experiment, key = re.fullmatch(r"#/experiments/(\d+)/.*Key=(\w+)", tracker.page).groups()
    saved = json.loads(client.get_experiment(experiment).tags[f"mlflow.sharedViewState.{key}"])
    view = json.loads(saved["state"])
    order = [f"{view['orderByKey']} {'ASC' if view['orderByAsc'] else 'DESC'}"]
    shown = client.search_runs([experiment], view["searchFilter"], order_by=order)
    assert [child.data.tags["trial"] for child in shown] == ["1", "2", "0"]
    # The finalists, not the order, decide the winner.
    assert "tags.`winner`" in view["selectedColumns"]
    assert [child.data.tags.get("winner") for child in shown] == ["yes", None, None]
    train(launched(journal), [0.99], source=2)
    journal.run.decision = Decision("", winner=2, seeds=0, priors_seeds=0)
    journal.save_run()
    sync(journal.run, print)
    shown = client.search_runs([experiment], view["searchFilter"], order_by=order)
    assert [child.data.tags.get("winner") for child in shown] == [None, "yes", None]


def test_a_paused_trial_is_one_run_which_is_never_left_running(client, journal):
    with pytest.raises(KeyboardInterrupt), Tracker(journal.run, pytest.fail) as tracker:
        promoted, dropped = (train(journal, [hm], "paused", tracker.changed) for hm in (0.4, 0.2))
        wait_until(lambda: statuses(client, journal.run) == ["RUNNING", "SCHEDULED", "SCHEDULED"])
        raise KeyboardInterrupt
    assert statuses(client, journal.run) == ["KILLED"] * 3
    _, before = assert_mirrored(client, journal.run)

    with Tracker(launched(journal).run, pytest.fail) as tracker:
        go_on(journal, promoted, [0.5], "running", tracker.changed)
        wait_until(lambda: statuses(client, journal.run) == ["RUNNING", "RUNNING", "SCHEDULED"])
        go_on(journal, promoted, [0.6], "paused", tracker.changed)
        go_on(journal, promoted, [0.7], "complete", tracker.changed)
        go_on(journal, dropped, [], "pruned", tracker.changed)
    _, after = assert_mirrored(client, journal.run)
    assert [child.info.run_id for child in after] == [child.info.run_id for child in before]
    assert statuses(client, journal.run) == ["FINISHED"] * 3
