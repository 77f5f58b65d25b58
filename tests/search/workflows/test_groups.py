"""One search of a table with two attribute columns, and every way of using its model."""

import json
import sys
from contextlib import closing

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import protoprop
import search
from protoprop.data import load_image, open_dataset
from tests.protoprop.data import builders
from tests.search.commands import OPEN_PATHS, ROOT, Workspace, mlflow_runs, sets
from tests.search.workflows.test_delivered import files

pytestmark = pytest.mark.xdist_group("groups")

LABELS = ["colour", "finish", "object"]
COLUMNS = "--column", "attribute=colour,finish", "--separator", ";"
SETTINGS = sets(
    *("validation.folds=1", "finalists.top=1", "finalists.seeds=2", "run_cap=2", "epochs=8"),
    *("batch_size=16", "augmentation=none", "lambda_hsic=0", "lr=[0.003, 0.01]"),
    "early_terminate.type=none",
)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with closing(Workspace(tmp_path_factory.mktemp("groups"))) as space:
        space.table = builders.grouped_dataset(space.folder / "data", 12) / "labels.csv"
        space.rows = pd.read_csv(space.table, keep_default_na=False)
        space.options = "--data", space.table, *COLUMNS, *SETTINGS
        space.output = space.search(*space.options, "--test")
        space.test = open_dataset(space.read().space.data).test
        space.summary = search.open_run(space.run).summary
        space.delivered = space.summary["delivered"]
        yield space


def accuracy(shop, answers):
    """Any of a cell's values is right, and so is anything for a blank."""
    truth = shop.rows.set_index("image").loc[list(shop.test.files), LABELS].values
    pairs = zip(answers, truth, strict=True)
    return np.mean(
        [all(not t or a in t.split(";") for a, t in zip(*p, strict=True)) for p in pairs]
    )


def test_the_summary_terminal_and_report_have_each_groups_results(shop):
    for found in shop.delivered, shop.summary["test"], shop.summary["best"]["val"]:
        assert list(found["groups"]) == LABELS[:2]
        for key in "hm", "auc":
            assert found[key] == pytest.approx(np.mean([g[key] for g in found["groups"].values()]))
    each = [group["accuracy"] for group in shop.delivered["groups"].values()]
    assert 0.4 < shop.delivered["accuracy"] <= each[0]
    assert 0 < shop.delivered["new_combination_images"] < len(shop.test)
    assert "images from training" in shop.output and "Folds:" in shop.output
    page = (shop.run / "report.html").read_text()
    assert "Where the model errs: finish" in page and "What the prototypes see: colour" in page
    table = pd.read_parquet(shop.run / "test" / "predictions.parquet")
    assert accuracy(shop, table[[f"predicted_{n}" for n in LABELS]].values) == table.correct.mean()


def test_predict_names_a_value_for_each_group_and_reproduces_the_accuracy(shop):
    shop.command("predict", shop.run, *files(shop.test), "--out", "answers.csv")
    table = pd.read_csv(shop.folder / "answers.csv")
    assert accuracy(shop, table[LABELS].values) == shop.delivered["accuracy"]
    assert (table.finish_probability >= table.probability - 1e-6).all()
    [record] = json.loads(shop.command("predict", shop.run, shop.test.path(0), "--json"))
    first = record["predictions"][0]
    assert first["attributes"] == dict(table.loc[0, LABELS[:2]]) and "attribute" not in first
    assert " | ".join(table.loc[0, LABELS]) in shop.command("predict", shop.run, shop.test.path(0))


def test_images_are_retrieved_by_any_subset_of_labels(shop):
    model, images = protoprop.load(shop.run), files(shop.test)
    truth = shop.rows.set_index("image").loc[list(shop.test.files)]
    for wanted, obj in ({"finish": "wet"}, None), (None, "cube"), ({"finish": "red"}, "sphere"):
        hits = truth.iloc[[hit.image for hit in model.retrieve(images, wanted, obj, top=3)]]
        assert not wanted or set(hits.finish) <= {wanted["finish"], ""}
        assert not obj or set(hits.object) == {obj}
    where = "--where", "colour=blue", "--where", "object=cube", "--json"
    found = json.loads(shop.command("predict", shop.run, *images, *where))
    assert found[0]["image"] == images[model.retrieve(images, "blue", "cube")[0].image]
    with pytest.raises(protoprop.InputError, match="'red' is a value of colour and finish"):
        model.retrieve(images, "red", "cube")


def test_evaluate_reproduces_the_figures_and_takes_some_of_the_columns(shop, copy):
    def scored(*options):
        return json.loads(copy.command("evaluate", copy.run, "--json", "--data", *options))

    found = scored(shop.table, "--split", "test")
    assert (found["accuracy"], found["ece"]) == pytest.approx(
        (shop.delivered["accuracy"], shop.delivered["ece"])
    )
    rows = shop.rows[shop.rows.image.isin(shop.test.files)]
    rows.to_csv(other := shop.table.with_name("other.csv"), index=False)
    assert scored(other)["accuracy"] == found["accuracy"]
    fewer = scored(other, "--column", "attribute=colour")
    assert fewer["accuracy"] == shop.delivered["groups"]["colour"]["accuracy"]
    some = scored(shop.table, "--split", "test", "--column", "attribute=finish")
    assert (some["images"], list(some["groups"])) == (len(shop.test), ["finish"])
    rows.replace({"finish": {"wet": "dry"}}).to_csv(other, index=False)
    assert "the attribute 'finish: dry'" in copy.command("evaluate", copy.run, "--data", other)


def test_onnx_reproduces_the_accuracy(shop):
    shop.command("export", shop.run, "--onnx", "model.onnx")
    session, view = (
        onnxruntime.InferenceSession(shop.folder / "model.onnx"),
        protoprop.load(shop.run).view,
    )
    pairs = json.loads(session.get_modelmeta().custom_metadata_map["pairs"])
    images = np.stack([load_image(file, view) for file in files(shop.test)]).transpose(0, 3, 1, 2)
    (answers,) = session.run(["answer"], {"images": np.float32(images / 255)})
    named = [(pairs[colour][0], *pairs[finish]) for colour, finish in answers]
    assert accuracy(shop, named) == shop.delivered["accuracy"]


def test_the_mlflow_model_reproduces_the_accuracy(shop, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{shop.folder / 'mlflow.db'}")
    monkeypatch.setattr(sys, "path", list(sys.path))  # loading puts its code there
    (parent,), _ = mlflow_runs(shop.folder)
    assert parent.data.metrics["delivered_finish/hm"] == shop.delivered["groups"]["finish"]["hm"]
    model = mlflow.pyfunc.load_model(parent.data.tags["model_uri"], model_config=OPEN_PATHS)
    answers = model.predict(pd.DataFrame({"image": files(shop.test)}))
    assert accuracy(shop, answers[LABELS].values) == shop.delivered["accuracy"]


@pytest.mark.slow
def test_a_refit_keeps_the_groups_and_an_audit_finds_a_wrong_value_in_one(shop, copy, tmp_path):
    model = search.open_run(copy.run).refit()
    assert model.vocabulary.seen.all() and model.vocabulary.column_sizes == {
        "colour": 4,
        "finish": 4,
    }
    rows, test = shop.rows.copy(), set(shop.test.files)
    wrong = [n for n in rows.index[rows.finish == "wet"] if rows.image[n] not in test][:30:10]
    rows["split"] = "train"
    data = open_dataset(shop.read().space.data)
    for split in data.splits:
        rows.loc[rows.image.isin(split.files), "split"] = split.name
    rows.loc[wrong, "finish"] = "dull"
    rows.loc[wrong, "split"] = "val"
    rows.loc[rows.image.isin(data.unused) & ~rows.index.isin(wrong), "split"] = "unused"
    rows.to_csv(table := shop.table.with_name("wrong.csv"), index=False)
    once = sets("run_cap=1", "finalists.top=0", "validation.folds=0", "lr=0.003")
    copy.search(*shop.options, *once, "--data", table, "--out", "wrong")
    doubts = json.loads(
        copy.command("data", "audit", "wrong", "--json").partition("\n[")[2].join(["[", ""])
    )
    found = {d["image"]: (d["finish"], d["suggested_finish"]) for d in doubts[:8]}
    assert [found.get(image) for image in rows.image[wrong]] == [("dull", "wet")] * 3


@pytest.mark.slow
def test_methods_that_learn_groups_are_compared_and_others_refused_at_once(shop, workspace):
    options = (
        "--space",
        "space.yaml",
        *shop.options,
        *sets("run_cap=1", "epochs=1", "finalists.top=0"),
    )
    output = workspace.command(
        "compare", *options, "--models", "independent,tmn", "--out", "c", status=2
    )
    assert "tmn learns one attribute per image" in output and not (workspace.folder / "c").exists()
    mine = f"model={ROOT / 'examples' / 'own_method.py'}:MyMethod"
    assert "handles_groups" in workspace.search(*shop.options, *sets(mine), status=2)
    workspace.command("compare", *options, "--models", "independent,protoprop", "--out", "c")
    rows = json.loads((workspace.folder / "c" / "comparison.json").read_text())["rows"]
    assert [list(row["val"]["groups"]) for row in rows] == [LABELS[:2]] * 2


def test_data_check_shows_a_grid_for_each_group_and_what_hiding_costs(shop):
    output = shop.command("data", "check", shop.table, *COLUMNS)
    assert (
        "by colour" in output and "by finish" in output and "of 576 images from training" in output
    )
