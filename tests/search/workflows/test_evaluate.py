"""`protoprop evaluate`, on a run that the released version made."""

import csv
import json
import shutil
import tarfile
from collections import Counter
from pathlib import Path

import pytest
from typer.testing import CliRunner

import protoprop
from protoprop.data import open_dataset
from search.cli import app
from search.state import journal


@pytest.fixture
def run(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parents[2] / "fixtures" / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return Path("runs/tiny")


def rows_of(name):
    dataset = open_dataset(protoprop.DataConfig(root="data"))
    split = getattr(dataset, name)
    return [
        (str(split.path(index)), *dataset.vocabulary.pair_name(label))
        for index, label in enumerate(split.labels.flat)
    ]


def table(rows, header=("image", "attribute", "object"), encoding="utf-8"):
    with Path("new.csv").open("w", newline="", encoding=encoding) as file:
        csv.writer(file).writerows([header, *rows])
    return "new.csv"


def text(model, data, *flags):
    arguments = ["evaluate", str(model), "--data", data, *flags]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def scored(model, data, *flags):
    return json.loads(text(model, data, "--json", *flags))


def uses(run):
    return json.loads((run / "summary.json").read_text())["test_uses"]


def test_its_own_validation_images_give_the_stored_metrics(run):
    stored, before = protoprop.load(run).card.result["val"], (run / journal.FILE).read_bytes()
    for found in scored(run, "data", "--split", "val"), scored(run, table(rows_of("val")[::-1])):
        assert {name: found[name] for name in stored} == pytest.approx(stored, abs=1e-4)
        assert found["hm_at_val_bias"] == pytest.approx(stored["hm"])
    assert (run / journal.FILE).read_bytes() == before


def test_accuracies_and_confusions_are_those_of_predict(run):
    rows = rows_of("val")
    found, ranked = scored(run, table(rows)), protoprop.load(run).predict(r[0] for r in rows)
    pairs = [(row[1:], first[:2]) for row, (first,) in zip(rows, ranked, strict=True)]
    for name, part in (("", slice(2)), ("attribute_", slice(1)), ("object_", slice(1, 2))):
        right = sum(true[part] == guess[part] for true, guess in pairs)
        assert found[f"{name}accuracy"] == pytest.approx(right / found["images"])
    wrong = Counter(pair for pair in pairs if pair[0] != pair[1])
    first = found["confusions"][0]
    assert wrong[tuple(first["true"]), tuple(first["predicted"])] == first["images"]
    assert first["images"] == max(wrong.values())


def test_unknown_labels_are_counted_and_named_and_change_no_score(run):
    rows = rows_of("val")
    image, attribute, obj = rows[0]
    clean = scored(run, table(rows))
    strange = [(image, "grün", obj), (image, "grün", "cone"), (image, attribute, "cone")]
    data = table(rows + strange, ("image", "finish", "object"), "utf-8-sig")
    found = scored(run, data, "--column", "attribute=finish")
    unknown = {"left_out": 3, "unknown_attributes": {"grün": 2}, "unknown_objects": {"cone": 2}}
    assert found == clean | unknown
    assert "2  the attribute 'grün'" in text(run, data, "--column", "attribute=finish")
    with pytest.raises(protoprop.InputError, match="does not know grün, cone"):
        text(run, table(strange))


def test_one_image_has_an_accuracy_and_no_curve(run):
    data = table(rows_of("val")[:1])
    assert (found := scored(run, data))["images"] == 1
    assert "accuracy" in found
    assert "hm" not in found
    assert "need images of both seen and unseen pairs" in text(run, data)


def test_its_training_images_are_scored_only_when_asked_for(run):
    train, val, whole = rows_of("train"), rows_of("val"), scored(run, "data")
    assert whole["images"] == len(val) + len(rows_of("test"))
    assert scored(run, "data", "--split", "train")["images"] == len(train)


def test_a_missing_image_is_named(run):
    with pytest.raises(protoprop.InputError, match=r"gone\.png: missing"):
        text(run, table([*(rows := rows_of("val")), ("gone.png", *rows[0][1:])]))


def test_missing_images_are_skipped_and_counted_if_asked(run):
    rows = rows_of("val")
    found = scored(run, table([*rows, ("gone.png", *rows[0][1:])]), "--missing", "skip")
    assert found["images"] == len(rows)
    assert "Left out 1 row whose image is gone." in found["notes"]
    Path(rows_of("test")[0][0]).unlink()
    found = scored(run, "data", "--split", "test", "--missing", "skip")
    assert found["images"] == len(rows_of("test")) - 1
    assert "left out 1 row whose image is gone" in " ".join(found["notes"])


def test_its_test_images_count_as_a_use_whatever_they_are_called(run):
    before = uses(run)
    assert "trained on" in " ".join(scored(run, "data")["notes"])
    assert uses(run) == before + 1

    # The data has moved since the search, so only a card that knows where it is can tell.
    image, *pair = rows_of("test")[0]
    data = table([(shutil.copy(image, "renamed.png"), *pair)])
    assert "could not be checked" in text(run, data)
    card = run / "best" / "config.yaml"
    old = protoprop.load(run).card.recipe.data.root
    card.write_text(card.read_text().replace(old, str(Path("data").absolute())))
    assert "use of the test set" in text(run / "best", data)
    assert uses(run) == before + 2
    assert "by evaluate" in (run / "report.html").read_text(encoding="utf-8")
    assert "report it" in text(shutil.copytree(run / "best", "copy"), data)
    assert uses(run) == before + 2
