"""`--trial`, `--try` and `sweep` on a real search that has ended."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import protoprop
import search
from protoprop.data import open_dataset
from search.state import journal
from search.state.ranking import winner
from tests.protoprop.data.builders import aoclevr_dataset
from tests.search import gates
from tests.search.commands import finish, mlflow_runs, results, sets
from tests.search.conftest import FINALISTS


@pytest.fixture
def own(finished, workspace):
    shutil.copytree(finished.run, workspace.run)
    Image.new("RGB", (16, 16), "red").save(workspace.folder / "a.png")
    return workspace


def test_a_pruned_trial_is_trained_again_to_the_score_that_it_had(own):
    trial = next(t for t in own.read().trials if t.state == "pruned" and not t.model)
    first = own.command("predict", own.run, "a.png", "--trial", trial.number)
    assert f"weights of trial {trial.number} were not kept" in first
    assert "in brackets" in first and "[attribute " in first
    again = own.command("predict", own.run, "a.png", "--trial", trial.number, "--json")

    model = search.open_run(own.run).model(trial=trial.number)
    assert model.card.result["val"]["auc_exact"] == pytest.approx(trial.best("hm").val["auc_exact"])
    ((answer,),) = model.predict([own.folder / "a.png"], top=1)
    assert json.loads(again)[0]["predictions"][0]["probability"] == pytest.approx(
        answer.probability
    )
    ((of_best,),) = protoprop.load(own.run).predict([own.folder / "a.png"], top=1)
    assert of_best.probability != answer.probability
    assert "has trials 0 to" in own.command("predict", own.run, "a.png", "--trial", 99, status=2)


def test_every_use_of_the_test_set_by_a_trial_is_recorded(own):
    before = search.open_run(own.run).summary
    seed = own.read().tests[-1].details["seeds"][0]
    output = own.command("test", own.run, "--trial", seed["trial"])
    assert "Single trials were tested 1 time" in output
    after = json.loads((own.run / "summary.json").read_text())
    assert after["test_uses"] == before["test_uses"] + 1 and after["test"] == before["test"]
    assert after["trial_tests"][0]["test"]["auc"] == pytest.approx(seed["test"]["auc"])
    assert "Tests of single trials" in (own.run / "report.html").read_text()

    data = "--data", "builtin:shapes", "--split", "test"
    own.command("evaluate", own.run, *data, "--trial", seed["trial"])
    assert own.read().test_uses == before["test_uses"] + 2


@pytest.mark.slow
def test_a_trial_is_exported(own):
    onnxruntime = pytest.importorskip("onnxruntime")
    own.command("export", own.run, "--onnx", "trial.onnx", "--trial", 0)
    session = onnxruntime.InferenceSession(own.folder / "trial.onnx")
    (scores,) = session.run(None, {"images": np.zeros((2, 3, 16, 16), np.float32)})
    assert scores.shape == (2, 24)


def test_a_finished_search_trains_what_is_tried_to_the_end(own):
    before = own.read()
    own.search(*FINALISTS, "--try", "lr=3e-3 lambda_hsic=2")
    run = own.read()
    tried = run.trials[len(before.trials)]
    assert (tried.params["lr"], tried.params["lambda_hsic"]) == (3e-3, 2)
    assert (tried.state, tried.epochs) == ("complete", 6)
    assert results(run)[: len(before.trials)] == results(before)
    assert search.open_run(own.run).trials.set_index("trial").role[tried.number] == "requested"
    assert "Did you mean" in own.search("--try", "lamda_hsic=2", status=2)


def test_a_sweep_opens_no_test_image_and_goes_on_after_a_kill(workspace):
    data = aoclevr_dataset(workspace.folder / "data", per_pair=8)
    gates.write_method(workspace.folder)
    workspace.search("--data", data, "--trials", 2, *sets(gates.MODEL, "epochs=3"))
    test = open_dataset(workspace.read().space.data).test
    for row in range(len(test)):
        test.path(row).write_bytes(b"not an image")
    searched = (workspace.run / journal.FILE).read_bytes()
    shutil.copytree(workspace.run, unbroken := workspace.folder / "unbroken")
    flags = "--param", "lambda_hsic", "--values", "0,10", "--seeds", 2, "--trust-code"

    (gate := gates.Gate(workspace.folder)).close_after(2)
    process = workspace.start("sweep", workspace.run, *flags)
    workspace.wait_until(process, lambda _: gate.held())
    process.kill()
    process.communicate()
    gate.open()
    folder = workspace.run / "sweeps" / "lambda_hsic"
    assert journal.read_run(folder).trials[0].epochs == 2
    output = finish(workspace.start("sweep", workspace.run, *flags))
    assert "Difference from" in output and "paired by seed" in output

    printed = workspace.command("sweep", unbroken, *flags, "--json")
    records = json.loads(printed[printed.index("[\n") :])
    assert records == json.loads((folder / "sweep.json").read_text())
    assert [record["value"] for record in records] == [0, 10]
    assert all(r["interval"][0] <= r["mean"] <= r["interval"][1] for r in records)
    best, sweep = winner(workspace.read()), journal.read_run(folder)
    assert all(
        t.params | {"lambda_hsic": 0} == best.params | {"lambda_hsic": 0} for t in sweep.trials
    )
    assert {(trial.state, trial.epochs) for trial in sweep.trials} == {("complete", 3)}
    assert Image.open(folder / "sweep.png").width > 400 and (folder / "sweep.tex").exists()
    assert (workspace.run / journal.FILE).read_bytes() == searched
    parents, _ = mlflow_runs(workspace.folder)
    assert len(parents) == 3 and len({parent.info.experiment_id for parent in parents}) == 1


def test_a_sweep_in_python_takes_the_spaces_values(own, monkeypatch):
    monkeypatch.chdir(own.folder)
    monkeypatch.setenv("PROTOPROP_EXECUTOR", "inline")
    run = search.open_run(own.run)
    records = run.sweep("lambda_hsic", seeds=1)
    assert [(r["value"], r["interval"]) for r in records] == [(0, None), (1, None), (10, None)]
    assert "Name its values" in own.command("sweep", own.run, "--param", "epochs", status=2)
    assert "Did you mean" in own.command("sweep", own.run, "--param", "lamda_hsic", status=2)


def test_an_ablation_of_a_winner_needs_no_space_and_its_rows_share_an_experiment(own):
    own.command("ablate", "--from", own.run, "--row", "lambda_clst=0", "--seeds", 1)
    parents, _ = mlflow_runs(own.folder)
    assert len({parent.info.run_name for parent in parents}) == 2
    assert len({parent.info.experiment_id for parent in parents}) == 1
    assert "Give --space, or --from" in own.command("ablate", status=2)
