"""One whole search through the command line, and all that users do with its folder."""

import json
import shutil
import signal
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

import protoprop
from protoprop.data import open_dataset
from search.space import load_space
from search.state import journal
from search.state.ranking import leaderboard, winner
from search.workflows import resume
from search.workflows.estimate import estimate
from tests.protoprop.data.builders import split_table_dataset, table_dataset
from tests.search.commands import ROOT, finish, mlflow_runs, results, sets
from tests.search.conftest import FINALISTS

pytestmark = pytest.mark.xdist_group("finished")


def test_the_priors_run_to_the_end_and_others_stop_early(finished):
    run = finished.read()
    trials = run.search_trials
    assert (trials[0].params, trials[0].state) == (run.space.default_params(), "complete")
    assert len({str(trial.params) for trial in trials}) == len(trials) == 6
    assert {trial.epochs for trial in trials if trial.state == "pruned"} & set(run.rungs)
    assert "DEMO" in finished.output.splitlines()[0]
    assert "DEMO" in finished.output.splitlines()[-1]
    assert not finished.leftovers()


def test_the_winner_is_reported_by_its_held_out_seeds(finished):
    run, summary = finished.read(), json.loads((finished.run / "summary.json").read_text())
    seeds = [
        t for t in run.trials if t.role == "evaluation" and t.source == leaderboard(run)[0].number
    ]
    assert [trial.seed for trial in seeds] == [1, 2]
    assert summary["best"]["trial"] == leaderboard(run)[0].number
    mean = sum(max(e.val["hm"] for e in t.evaluations) for t in seeds) / 2
    assert summary["best"]["val"]["hm"] == pytest.approx(mean)
    assert {"hm", "hm_se", "auc", "hm_at_val_bias"} <= summary["test"].keys()
    assert sum(summary["trials"].values()) == 6


def test_the_tables_hold_every_trial_and_evaluation(finished):
    run = finished.read()
    trials = pq.read_table(finished.run / "trials.parquet").to_pylist()
    assert [(row["state"], row["lr"], row["epochs"], row["val_hm"]) for row in trials] == [
        (t.state, t.params["lr"], t.epochs, t.best("hm").val["hm"]) for t in run.search_trials
    ]
    curves = pq.read_table(finished.run / "curves.parquet")
    assert curves["loss"].to_pylist() == [
        e.losses["loss"] for trial in run.search_trials for e in trial.evaluations
    ]


def test_only_the_leaders_the_priors_and_the_finalists_keep_files(finished):
    run = finished.read()
    kept = [*leaderboard(run)[:2], run.trials[0], *run.trials[6:]]
    stored = {path.name for path in (finished.run / "checkpoints").iterdir()}
    assert stored == {file.name for trial in kept for file in (trial.model, trial.scores)}


def test_status_loads_neither_torch_nor_ray(finished):
    command = [sys.executable, "-X", "importtime", "-m", "search", "status", finished.run]
    shown, printed = (
        subprocess.run(command + flags, capture_output=True, text=True, check=True, cwd=ROOT)
        for flags in ([], ["--json"])
    )
    assert f"Winner:   trial {winner(finished.read()).trial.number}" in shown.stdout
    assert printed.stdout == (finished.run / "summary.json").read_text()
    imported = {line.rpartition("|")[2].strip() for line in shown.stderr.splitlines()}
    assert "search.state.journal" in imported
    assert not imported & {"torch", "ray", "mlflow"}


def test_train_reproduces_the_winner_to_the_bit(finished, workspace):
    best = finished.run / "best"
    workspace.command("train", "--config", best / "config.yaml", "--out", "again")
    again = workspace.folder / "again"
    ours, theirs = protoprop.load(again).card, protoprop.load(best).card
    assert (ours.members, ours.calibration) == (theirs.members, theirs.calibration)
    assert len(ours.members) > 1 and ours.result["val"] == theirs.result["val"]
    assert (again / "model.safetensors").read_bytes() == (best / "model.safetensors").read_bytes()


def test_predict_needs_only_best_and_agrees_with_the_stored_predictions(finished, workspace):
    shutil.copytree(finished.run / "best", workspace.folder / "model")
    test = open_dataset(finished.read().space.data).test
    rows = range(0, len(test), 97)
    printed = workspace.command("predict", "model", *map(test.path, rows), "--top", 2, "--json")
    predicted = {entry["image"]: entry["predictions"][0] for entry in json.loads(printed)}
    stored = pq.read_table(finished.run / "test" / "predictions.parquet").to_pylist()
    for row in rows:
        first = predicted[str(test.path(row))]
        assert first["attribute"] == stored[row]["predicted_attribute"]
        assert first["object"] == stored[row]["predicted_object"]
        assert first["probability"] == pytest.approx(stored[row]["probability"], abs=1e-4)


def test_a_changed_space_is_refused_with_the_difference(finished):
    before = (finished.run / journal.FILE).read_bytes()
    output = finished.search(*sets("lr.max=0.5", "data.split=5:5"), status=2)
    for expected in ("max: 0.02", "max: 0.5", "data.split: was 4:6", "fingerprint", "--warm-start"):
        assert expected in output
    assert (finished.run / journal.FILE).read_bytes() == before


def test_a_search_killed_twice_equals_an_uninterrupted_one(finished, workspace):
    for evaluations in (3, 8):
        process = workspace.start_search(*FINALISTS)
        workspace.wait_for_evaluations(process, evaluations)
        process.kill()
        finish(process, -signal.SIGKILL)
        assert not workspace.leftovers()
    workspace.search(*FINALISTS)

    run = workspace.read()
    assert results(run) == results(finished.read())
    (parent,), children = mlflow_runs(workspace.folder)
    assert len(children) == len(run.trials)
    assert {entry.info.status for entry in [parent, *children]} <= {"FINISHED", "KILLED"}
    ends = sorted(child.data.tags["state"] for child in children)
    assert ends == sorted(trial.state for trial in run.trials)


def test_a_copied_run_extends_and_retrains_a_winner_whose_weights_are_lost(finished, workspace):
    shutil.copytree(finished.run, workspace.run)
    before = workspace.read()
    lost = winner(before).seeds[0]
    (workspace.run / "checkpoints" / lost.model.name).write_bytes(b"damaged")
    output = workspace.search(*FINALISTS, "--trials", 7)
    after = workspace.read()
    assert f"weights of trial {lost.number} are lost" in output
    assert results(after)[lost.number] == results(before)[lost.number]
    assert len(after.search_trials) == 7
    assert after.trials[lost.number].model.sha256 == lost.model.sha256


@pytest.mark.slow
def test_a_warm_start_carries_results_into_a_wider_space(finished, workspace):
    workspace.search("--warm-start", finished.run, "--trials", 1, *sets("lr.max=0.05"))
    run = workspace.read()
    assert len(run.trials) == 7 and run.trials[6].origin is None
    for new, old in zip(run.trials, finished.read().search_trials, strict=False):
        assert (new.params, new.evaluations[: len(old.evaluations)]) == (
            old.params,
            old.evaluations,
        )
        assert new.origin or new.epochs > old.epochs, "only a promotion trains one again"
    assert protoprop.load(workspace.run).card.result["trial"] == leaderboard(run)[0].number


@pytest.mark.slow
def test_replacing_every_test_image_changes_nothing_in_a_search(workspace):
    root = split_table_dataset(workspace.folder / "data")
    options = "--data", root, "--trials", 3, *sets("batch_size=4")
    workspace.search(*options)
    first = workspace.read()
    test = open_dataset(first.space.data).test
    for index in range(len(test)):
        test.path(index).write_bytes(b"not even an image")
    shutil.rmtree(workspace.run)
    workspace.env["PROTOPROP_CACHE"] = str(workspace.folder / "cache")
    workspace.search(*options)
    second = workspace.read()
    assert (results(second), second.fingerprint) == (results(first), first.fingerprint)
    assert winner(second).seeds[0].model.sha256 == winner(first).seeds[0].model.sha256


def test_a_dry_run_prints_the_plan_and_starts_nothing(workspace):
    shim = [sys.executable, ROOT / "search" / "run.py", "--space", "aoclevr", "--dry-run"]
    environment = workspace.env | {"PYTHONPATH": ""}
    output = subprocess.check_output(shim, cwd=workspace.folder, env=environment, text=True)
    for expected in ("aoclevr-demo", "built-in shapes", "lambda_hsic: 0, 1, 5", "Time:", "Disk:"):
        assert expected in output
    assert [path.name for path in workspace.folder.iterdir()] == ["space.yaml"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["search", "--space", "space.yaml", "--data", "nowhere"], "--data: there is no data at"),
        (["search", "--space", "aoclevr", "--set", "lamda_hsic=1"], "Did you mean 'lambda_hsic'?"),
        (["search", "--space", "space.yaml", "--set", "weights=gone.pt"], "/gone.pt. Set weights"),
        (["status", "nowhere"], "not a run"),
        (["train", "--config", "space.yaml"], "space.yaml:1: unknown key 'name'"),
        (["predict", ".", "nowhere.png"], "nowhere.png"),
        (["ablate", "--space", "space.yaml", "--row", "scales=9"], "Give 3 or less"),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_bad_input_exits_2_with_one_message(workspace, arguments, expected):
    assert expected in workspace.command(*arguments, status=2).splitlines()[-1]
    assert not workspace.run.exists()


def test_train_refuses_the_listed_pairs_in_the_open_world(workspace):
    (workspace.folder / "mine.yaml").write_text(
        "settings: {known_pairs: listed, world: open}\ndata: {root: 'builtin:shapes'}"
    )
    assert "known_pairs" in workspace.command("train", "--config", "mine.yaml", status=2)


def test_the_estimate_heeds_the_size_of_the_space_and_max_hours(workspace):
    def trainings(*overrides):
        """The search's hours, in units of one finalist's training."""
        changes = "run_cap=5000", "finalists={top: 1, seeds: 1}", "early_terminate.type=none"
        space = load_space(workspace.folder / "space.yaml", [*changes, *overrides])
        data = resume.checked_data(space.data)
        cost = estimate(resume.new_run(workspace.run, space, data), data.dataset)
        return cost.search_hours / cost.finalist_hours

    assert trainings() == pytest.approx(5000, rel=0.01)
    assert trainings("lr=1e-3") == pytest.approx(3, rel=0.01)
    assert trainings("max_hours=1e-9") == pytest.approx(1, abs=0.01)


def test_a_search_that_skips_missing_images_resumes_and_tests(workspace):
    root = table_dataset(workspace.folder / "data")
    whole = open_dataset(protoprop.DataConfig(str(root)))
    whole.train.path(0).unlink()
    flags = "--data", root, "--missing", "skip", *sets("epochs=1")
    assert "Left out 1 row whose image is gone" in workspace.search(*flags, "--trials", 1)
    whole.test.path(0).unlink()
    assert "Resuming" in workspace.search(*flags, "--trials", 2, "--test")
    summary = json.loads((workspace.run / "summary.json").read_text())
    assert summary["left_out"] == {"missing": 2} and summary["test"]
