"""Run folders as released versions wrote them. Each must keep opening, whole. Never remake one.

Each holds searches on the data beside it that were tested, then extended and killed in a trial.
Format 1 has one, by count and with `method: guided`. Format 2 has one by count and one budgeted,
on a split that they made and a frozen backbone's folder, with their MLflow store. Format 3 has an
ensemble with language, folds, a refit and an audit; a search of two attribute columns; and one of
a user's method. Its `expected.json` holds what `predict --top 2 --json` printed for each model.

All is checked under other defaults than those that the runs began with.
"""

import json
import sqlite3
import sys
import tarfile
from contextlib import closing
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import protoprop
from search.state import journal
from search.state.ranking import unfinished_count, winner
from tests.search.commands import finish, results, sets

FIXTURES = Path(__file__).parents[2] / "fixtures"
RUNS = {
    "tiny": ("format-1", "space.yaml", ["--trials", 5]),
    "counted": ("format-2", "counted.yaml", ["--trials", 8]),
    "budgeted": ("format-2", "budgeted.yaml", ["--budget", 12]),
    "ensemble": ("format-3", "ensemble.yaml", ["--budget", 20]),
    "columns": ("format-3", "columns.yaml", ["--trials", 4]),
    "plugin": ("format-3", "plugin.yaml", ["--trials", 4]),
}
CHANGED = {"prototype_dim": 7, "graph_layers": 3, "lambda_sep": 0.5, "similarity": "cosine"}
# A later release: the `protoprop` command, with other defaults for settings, data and strategy.
LATER = f"""
import dataclasses
from protoprop.settings import DataConfig, Settings

def change(cls, **defaults):
    for name, value in defaults.items():
        assert getattr(cls, name) != value
        setattr(cls, name, value)
        cls.__dataclass_fields__[name].default = value
    fields = {{field.name: field.default for field in dataclasses.fields(cls)}}
    if init := cls.__init__.__kwdefaults__:
        init.update(defaults)
    else:
        pairs = zip(fields, cls.__init__.__defaults__)
        cls.__init__.__defaults__ = tuple(defaults.get(name, old) for name, old in pairs)

change(Settings, **{CHANGED!r}, epochs=99.0)
change(DataConfig, crop="pad", split_seed=5)
from search.space import Space
Space.model_fields["seed"].default = 11
Space.model_rebuild(force=True)
import sys
from search.cli import main
for line in sys.argv[1:]:
    try:
        main(line.split())
    except SystemExit as exit:
        assert not exit.code
"""


def later(workspace, *commands):
    return finish(workspace.start(*commands, entry=("-c", LATER)))


def unpack(fixture, folder):
    with tarfile.open(FIXTURES / f"{fixture}.tar.xz") as archive:
        archive.extractall(folder, filter="data")


@pytest.fixture(params=RUNS)
def old(request, workspace):
    fixture, workspace.space, workspace.limit = RUNS[request.param]
    unpack(fixture, workspace.folder)
    workspace.run = workspace.folder / "runs" / request.param
    # Its MLflow store names the folder that it was made in.
    (workspace.folder / "mlflow.db").unlink(missing_ok=True)
    return workspace


def test_it_opens_with_the_summary_that_was_stored_and_is_left_untouched(old):
    before = (old.run / journal.FILE).read_bytes()
    stored = json.loads((old.run / "summary.json").read_text())
    now = json.loads(later(old, f"status {old.run} --json"))
    assert set(stored.pop("warnings", [])) <= set(now["warnings"])
    if old.space != "space.yaml":  # killed between two writes of the summary
        assert stored.pop("cost")["spent"] <= now["cost"]["spent"]
        assert sum(stored.pop("trials").values()) <= sum(now["trials"].values())
    assert {key: now[key] for key in stored} == stored
    old.command("report", old.run, "--to", "drawn")
    page = (old.folder / "drawn" / "report.html").read_text(encoding="utf-8")
    assert "Where the model errs" in page
    assert (old.run / journal.FILE).read_bytes() == before


@pytest.mark.slow
def test_it_predicts_what_it_did_and_extends_under_its_own_defaults(old):
    before, limit = old.read(), " ".join(map(str, old.limit))
    stored = pq.read_table(old.run / "test" / "predictions.parquet").to_pylist()
    data = Path(before.space.data.root.removesuffix("/labels.csv")).name
    images = " ".join(f"{data}/{row['image']}" for row in stored)
    output = later(
        old,
        f"predict {old.run} {images} --top 1 --json --trust-code",
        f"search --space {old.space} {limit} --test",
    )
    answers, _ = json.JSONDecoder().raw_decode(output)
    for row, answer in zip(stored, answers, strict=True):
        (first,) = answer["predictions"]
        names = [key.removeprefix("predicted_") for key in row if key.startswith("predicted_")]
        labels = first | first.get("attributes", {})
        assert [labels[name] for name in names] == [row[f"predicted_{name}"] for name in names]
        assert first["probability"] == pytest.approx(row["probability"], abs=1e-3)

    after = old.read()
    assert "trained again" not in output and not unfinished_count(after)
    for was, now in zip(before.trials, after.trials, strict=False):
        assert now.evaluations[: len(was.evaluations)] == was.evaluations
        assert now.epochs > was.epochs or was.state != "running"
    assert winner(after).is_unbiased and after.tests[-1].winner == winner(after).trial.number
    assert (after.space.seed, after.space.data.crop) == (0, "whole")
    assert after.space.settings(after.trials[-1].params).lambda_sep == 0.01
    with closing(sqlite3.connect(old.run / journal.FILE)) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (journal.FORMAT,)


def test_the_models_and_mlflow_models_of_format_3_predict_as_they_did(tmp_path, monkeypatch):
    import mlflow

    unpack("format-3", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # MLflow adds each model's code to it
    for folder, answers in json.loads(Path("expected.json").read_text()).items():
        images = [answer["image"] for answer in answers]
        stored = [each for answer in answers for each in answer["predictions"]]
        probabilities = pytest.approx([each["probability"] for each in stored], abs=1e-3)
        ranked = protoprop.load(folder, trust_code=True).predict(images, top=2)
        found = [each for predictions in ranked for each in predictions]
        assert [each.object for each in found] == [each["object"] for each in stored]
        assert [each.probability for each in found] == probabilities
        if folder.endswith("best"):
            (logged,) = Path("mlruns", Path(folder).parent.name).glob("models/*/artifacts")
            served = mlflow.pyfunc.load_model(str(logged)).predict(images, params={"top": 2})
            assert list(served.probability) == probabilities


@pytest.mark.slow
def test_a_run_of_today_goes_on_unchanged_when_defaults_change(workspace):
    workspace.search("--trials", 2, *sets("epochs=2"))
    workspace.search("--trials", 2, "--out", "twin", *sets("epochs=2"))
    workspace.search("--trials", 3, "--out", "twin", *sets("epochs=2"))
    later(workspace, "search --space space.yaml --trials 3 --set epochs=2")
    assert results(workspace.read()) == results(journal.read_run(workspace.folder / "twin"))


def test_guided_begins_no_new_search(workspace):
    assert "write sampler: surrogate" in workspace.search(*sets("method=guided"), status=2)
