"""`protoprop train`, `predict` and `evaluate` on a table that states no validation split."""

import csv
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import protoprop
from protoprop.data import open_dataset
from search.cli import app

COLOURS, SHAPES = ("red", "green", "blue", "grey"), ("cube", "ball", "cone", "ring")


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The data's folder, with the model in it, and what `train` printed."""
    folder, rng = tmp_path_factory.mktemp("trained"), np.random.default_rng(0)
    rows = [("purple", "cube", "test")] * 2
    for row, colour in enumerate(COLOURS):
        for column, shape in enumerate(SHAPES):
            sides = ["test"] * 2 + ["train"] * 8 * (row != column)
            rows += [(colour, shape, side) for side in sides]
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerow(["image", "attribute", "object", "split"])
        for n, row in enumerate(rows):
            Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(
                folder / f"{n}.png"
            )
            csv.writer(file).writerow([f"{n}.png", *row])
    settings = {"backbone": "small", "weights": "none", "epochs": 1, "backbone_dim": 16}
    data = {"root": str(folder / "labels.csv"), "image_size": 16}
    (folder / "mine.yaml").write_text(json.dumps({"settings": settings, "data": data}))
    result = command("train", "--config", folder / "mine.yaml", "--out", folder / "model", "--json")
    assert result.exit_code == 0, result.exception
    return folder, result


def test_train_gives_the_datas_warnings_and_the_model_keeps_them(trained):
    folder, result = trained
    stored = protoprop.load(folder / "model").card.result["warnings"]
    assert any("purple" in warning for warning in stored)
    assert all(warning in result.stderr for warning in stored)
    assert json.loads(result.stdout)["warnings"] == stored


def test_evaluate_takes_the_validation_split_that_training_derived(trained):
    folder, result = trained
    flags = folder / "model", "--data", folder / "labels.csv", "--json", "--split"
    val, train = (json.loads(command("evaluate", *flags, name).stdout) for name in ("val", "train"))
    stored = json.loads(result.stdout)["val"]
    assert {name: val[name] for name in stored} == pytest.approx(stored, abs=1e-4)
    assert not any("was trained on" in note for note in val["notes"])
    assert val["images"] + train["images"] <= 12 * 8


def test_evaluate_refuses_images_that_were_all_trained_on(trained, tmp_path):
    folder, _ = trained
    train = open_dataset(protoprop.load(folder / "model").card.recipe.data).train
    shutil.copy(train.path(0), tmp_path / "new.png")
    (tmp_path / "new.csv").write_text("image,attribute,object\nnew.png,red,ball\n")
    result = command("evaluate", folder / "model", "--data", tmp_path / "new.csv")
    assert "trained on all of these images" in str(result.exception)


def test_predict_answers_all_that_it_can_read_and_names_the_rest(trained, tmp_path):
    folder, _ = trained
    for name in "012":
        shutil.copy(folder / f"{name}.png", tmp_path)
    (tmp_path / "1.png").write_bytes((folder / "1.png").read_bytes()[:300])
    arguments = "predict", folder / "model", tmp_path, tmp_path / "gone.png", "--json"

    result = command(*arguments)
    rows = json.loads(result.stdout)
    assert [len(row["predictions"]) for row in rows] == [3, 0, 3, 0]
    assert "1.png: unreadable" in rows[1]["error"] and "gone.png: missing" in rows[3]["error"]
    assert isinstance(result.exception, protoprop.InputError)
    assert str(result.exception).splitlines() == [rows[1]["error"], rows[3]["error"]]

    found = json.loads(command(*arguments, "--pair", "red", "ball").stdout)
    assert {row["image"][-5:] for row in found} == {"0.png", "2.png"}


@pytest.mark.parametrize("key", ["seed=-1", "threads=0", "rungs=[0]", "metric=hm", "format=9"])
def test_train_names_a_bad_key(trained, key):
    result = command("train", "--config", trained[0] / "mine.yaml", "--set", key)
    assert str(result.exception).startswith(f"--set {key}: {key.split('=')[0]} cannot be")
