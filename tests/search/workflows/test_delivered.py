"""One search of a user's table, on folds; and every way of using the model that it delivers."""

import json
import shutil
import sys
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

import protoprop
import search
from protoprop.data import open_dataset
from tests.protoprop.data import builders
from tests.protoprop.model.test_export import check_export
from tests.search.commands import OPEN_PATHS, Workspace, mlflow_runs, sets

pytestmark = pytest.mark.xdist_group("delivered")

GRID = [(f"a{a}", f"o{o}") for a in range(5) for o in range(5)]
NEVER_LISTED = GRID.pop(7)
SETTINGS = sets(
    *("validation.folds=2", "finalists.top=1", "finalists.seeds=2", "run_cap=2", "epochs=8"),
    *("batch_size=16", "augmentation=none", "lambda_hsic=0", "lr=[0.003, 0.01]"),
    *("early_terminate.type=none", "data.unseen=0.25"),
)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with closing(Workspace(tmp_path_factory.mktemp("shop"))) as space:
        space.table = builders.table_dataset(space.folder / "data", GRID, 20) / "labels.csv"
        space.options = "--data", space.table, *SETTINGS
        rows = pd.read_csv(space.table)
        assert rows.object[0] == "o0"
        rows.loc[::120, "object"] = "o3"  # four of the first pair's images
        rows.to_csv(space.table, index=False)
        space.wrong = set(rows.image[::120])
        space.output = space.search(*space.options, "--test")
        space.data = open_dataset(space.read().space.data)
        space.delivered = json.loads((space.run / "summary.json").read_text())["delivered"]
        yield space


def accuracy(shop, answers):
    truth = map(shop.data.vocabulary.pair_name, shop.data.test.labels.flat)
    return np.mean([tuple(answer) == pair for answer, pair in zip(answers, truth, strict=True)])


def files(split):
    return [str(split.path(index)) for index in range(len(split))]


def test_the_summary_terminal_and_report_lead_with_the_delivered_model(shop):
    found, page = shop.delivered, (shop.run / "report.html").read_text()
    assert found["world"] == "open" and found["members"] > 2 and found["accuracy"] > 0.5
    assert found["protocol"]["auc"] >= found["protocol"]["auc_open"] == pytest.approx(found["auc"])
    assert sum(each["images"] for each in found["reliability"]) == len(shop.data.test)
    assert f"What predict does: {100 * found['accuracy']:.1f}% of test images" in shop.output
    assert "2 folds for the calibration" in shop.output
    papers = {key: f"{100 * figure:.1f}" for key, figure in found["protocol"].items()}
    said = "has HM {hm} and AUC {auc}; in the open world, HM {hm_open} and AUC {auc_open}."
    assert said.format(**papers) in page
    assert page.index("Reliability") < page.index("the whole test")
    assert protoprop.load(shop.run).card.result["folds"] == [0, 1]


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_predict_reproduces_the_delivered_accuracy(shop, suffix):
    out = shop.folder / f"answers.{suffix}"
    shop.command("predict", shop.run, *files(shop.data.test), "gone.png", "--out", out, status=2)
    readers = {"csv": pd.read_csv, "parquet": pd.read_parquet}
    table = readers[suffix](out) if suffix in readers else pd.read_json(out, lines=True)
    assert "gone.png" in table.error.iloc[-1] and table.error[:-1].isna().all()
    assert accuracy(shop, table[["attribute", "object"]].values[:-1]) == shop.delivered["accuracy"]
    assert (table.attribute_probability[:-1] >= table.probability[:-1] - 1e-6).all()


def test_predict_replaces_no_file_but_its_own_answers(shop):
    before, image = shop.table.read_bytes(), shop.data.test.path(0)
    output = shop.command("predict", shop.run, image, "--out", shop.table, status=2)
    assert "holds something else" in output and shop.table.read_bytes() == before
    for _ in range(2):
        shop.command("predict", shop.run, image, "--out", "twice.csv", "--min-confidence", 1)
    assert pd.read_csv(shop.folder / "twice.csv").abstained.all()


def test_evaluate_reproduces_the_delivered_figures(shop, copy):
    output = copy.command("evaluate", copy.run, "--data", shop.table, "--split", "test", "--json")
    found, keys = json.loads(output), ("accuracy", "unseen_accuracy", "auc", "ece")
    assert [found[key] for key in keys] == pytest.approx([shop.delivered[key] for key in keys])


def test_onnx_reproduces_the_delivered_accuracy(shop, tmp_path):
    model = protoprop.load(shop.run)
    exported, _ = check_export(model, shop.data.test, tmp_path / "model.onnx", None)
    assert accuracy(shop, exported) == shop.delivered["accuracy"]


def test_the_mlflow_model_reproduces_the_delivered_accuracy(shop, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{shop.folder / 'mlflow.db'}")
    monkeypatch.setattr(sys, "path", list(sys.path))  # loading puts its code there
    (parent,), _ = mlflow_runs(shop.folder)
    assert parent.data.metrics["delivered_accuracy"] == shop.delivered["accuracy"]
    model = mlflow.pyfunc.load_model(parent.data.tags["model_uri"], model_config=OPEN_PATHS)
    images = pd.DataFrame({"image": files(shop.data.test)})
    assert (
        accuracy(shop, model.predict(images)[["attribute", "object"]].values)
        == shop.delivered["accuracy"]
    )
    assert model.predict(images, {"new_share": 0.0}).seen.all()
    assert model.predict(images[:2], {"min_confidence": 1.0}).abstained.all()


def test_a_pair_that_the_table_never_listed_is_named_by_default(shop, tmp_path):
    builders.table_dataset(tmp_path, [NEVER_LISTED], 10)
    answers = protoprop.load(shop.run).predict(sorted(tmp_path.glob("images/*")))
    share = np.mean([pairs[0][:2] == NEVER_LISTED for pairs in answers])
    found = json.loads(shop.command("evaluate", shop.run, "--data", tmp_path, "--json"))
    assert found["accuracy"] == share > 0.3


def test_another_ensemble_is_delivered_without_training_and_is_untested(shop, copy):
    copy.search(*shop.options, *sets("ensemble=1"))
    assert len(copy.read().trials) == len(shop.read().trials)
    assert len(protoprop.load(copy.run).card.members) == 1
    assert search.open_run(copy.run).summary["delivered"] is None


def test_a_refit_trains_on_every_image_and_is_never_scored_on_one(shop, copy, tmp_path):
    before = (copy.run / "best" / "model.safetensors").read_bytes()
    assert "480 images" in copy.command("refit", copy.run)
    model = protoprop.load(refit := copy.run / "refit")
    assert model.vocabulary.seen.all() and len(model.card.members) == shop.delivered["members"]
    assert (copy.run / "best" / "model.safetensors").read_bytes() == before
    assert search.open_run(copy.run).summary["test_uses"] == 1

    moved = shutil.copytree(shop.table.parent, tmp_path / "moved")
    for split in (), ("--split", "test"):
        output = copy.command("evaluate", refit, "--data", moved, *split, status=2)
        assert "trained on all of these images" in output
    builders.write_image(moved / "new.png", GRID[3])
    with (moved / "labels.csv").open("a") as table:
        table.write(f"new.png,{','.join(GRID[3])}\n")
    assert json.loads(copy.command("evaluate", refit, "--data", moved, "--json"))["images"] == 1
    (refit / "images.json.gz").unlink()
    assert "cannot be kept out" in copy.command("evaluate", refit, "--data", moved, status=2)


def test_an_audit_finds_wrong_labels_with_no_test_image(shop, copy, tmp_path):
    moved = shutil.copytree(shop.table.parent, tmp_path / "moved")
    for file in shop.data.test.files:
        (moved / file).unlink()
    copy.command("data", "audit", copy.run, "--data", moved, "--out", "doubts.csv")
    rows = json.loads(copy.command("data", "audit", copy.run, "--json"))
    wrong = shop.wrong & {*shop.data.train.files, *shop.data.val.files}
    # They share one mistake, which the others may teach to the model that judges one of them.
    first = {row["image"] for row in rows[: len(wrong) - 1]}
    assert first < wrong and len(first) == len(wrong) - 1 >= 2
    assert (rows[0]["object"], rows[0]["suggested_object"]) == ("o3", "o0")
    assert list(pd.read_csv(copy.folder / "doubts.csv").image) == [row["image"] for row in rows]
    assert f'alt="{rows[0]["image"]}"' in (copy.run / "report.html").read_text()
