"""`search.Trainable` under the stock Ray Tune."""

import re

import pytest

import protoprop
import search
from protoprop.data import open_dataset
from tests.search.commands import ROOT, finish, mlflow_runs

CONFIG = {
    "data": {"image_size": 16, "images_per_pair": 8},
    "backbone": "small",
    "weights": "none",
    "epochs": 3,
    "batch_size": 32,
}


@pytest.fixture
def trainable(tmp_path, monkeypatch):
    monkeypatch.setattr("ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH", str(tmp_path))
    return lambda **changes: search.Trainable(CONFIG | changes)


def test_a_checkpoint_resumes_exactly_and_is_a_model(trainable, tmp_path):
    whole, resumed = trainable(), trainable()
    first = whole.train()
    resumed.restore(whole.save(str(tmp_path / "checkpoint")))
    rest = [(whole.train(), resumed.train()) for _ in range(2)]
    assert [(ours["epoch"], ours["done"]) for ours, _ in rest] == [(2, False), (3, True)]
    for ours, theirs in rest:
        assert (ours["val_hm"], ours["loss"]) == (theirs["val_hm"], theirs["loss"])
    model = protoprop.load(tmp_path / "checkpoint")
    validation = open_dataset(model.card.recipe.data).val
    assert model.evaluate(validation).auc_exact == pytest.approx(first["val_auc_exact"])


def test_a_diverged_training_ends_with_a_score_that_asha_can_rank(trainable):
    result = trainable(lr=1e30).train()
    assert (result["diverged"], result["done"], result["val_hm"]) == (True, True, 0)
    assert (result["val_auc_exact"], result["loss"]) == (0, float("inf"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"lamda_hsic": 1}, "Did you mean 'lambda_hsic'"), ({"data": "photos"}, "absolute path")],
)
def test_a_bad_config_names_its_cause(trainable, change, cause):
    with pytest.raises(protoprop.InputError, match=cause):
        trainable(**change)


@pytest.mark.slow
def test_the_example_tunes_logs_to_mlflow_and_leaves_a_model(workspace):
    example = ROOT / "examples" / "ray_tune.py"
    assert len(example.read_text().splitlines()) <= 40
    # The stock Ray asks clouds where it runs, unless its home describes the cluster.
    (workspace.folder / "ray_bootstrap_config.yaml").write_text("{}")
    workspace.env |= {"HOME": str(workspace.folder), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    # Ray ends a worker by raising SystemExit in it, which prints a traceback if it lands in a
    # finaliser. So workers' output is left out. A trial's error is still printed, by Tune itself.
    workspace.env["RAY_LOG_TO_DRIVER"] = "0"
    output = finish(workspace.start(entry=[str(example)], cold=True))

    runs, _ = mlflow_runs(workspace.folder)
    assert len(runs) == 6 and len({run.data.params["lr"] for run in runs}) == 6
    assert {run.info.status for run in runs} == {"FINISHED"}
    assert {run.data.metrics["epoch"] for run in runs} <= {3, 9}
    best = max(run.data.metrics["val_hm"] for run in runs)
    assert f"Validation HM {best:.1%}" in output
    model = protoprop.load(re.search(r"^Model: (.+)$", output, re.MULTILINE)[1])
    assert model.card.result["val"]["hm"] == pytest.approx(best, abs=0.02)
