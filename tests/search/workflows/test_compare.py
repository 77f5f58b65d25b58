import json
import shutil
import tarfile
import time
from pathlib import Path

import pytest

import search
from protoprop.data.readers.labels_table import format_labels_table
from protoprop.data.readers.layouts import read_labels
from protoprop.settings import DataConfig
from protoprop.support.errors import InputError
from search.api.compare import plan_grid
from search.api.request import SearchRequest, load_request_space
from search.state import journal
from search.state.invocation import Invocation
from search.workflows.comparison_grid import split_changes
from tests.search.commands import ROOT, SPACE, finish, sets

PLUGIN = "own_method.py:MyMethod"
SHAPES = DataConfig(image_size=16, images_per_pair=16)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"models": "protoprop, indepedent"}, "Did you mean 'independent'"),
        ({"models": ["protoprop"], "splits": "2:8,40"}, "--splits 40: no such split"),
        ({"models": ["protoprop"], "splits": Path("gone.csv")}, "--splits gone.csv: no such"),
        ({"models": ["protoprop"], "against": "cge"}, "--against cge"),
        ({"models": ["protoprop"], "parallel": 2, "address": "local"}, "--parallel: one search"),
        ({"models": ["protoprop", "other"]}, "other would be searched on other data"),
        ({"models": ["protoprop"], "runs": ["runs/a"]}, "--space is for new searches"),
        ({}, "name the models"),
    ],
)
def test_a_mistake_is_found_before_any_search_starts(tmp_path, arguments, message):
    other = "{data: {split: 2:8}, parameters: {model: {value: independent}}}"
    (tmp_path / "s.yaml").write_text(f"{SPACE}models:\n  other: {other}\n")
    with pytest.raises(InputError, match=message):
        search.compare(space=tmp_path / "s.yaml", out=tmp_path / "out", **arguments)
    assert not (tmp_path / "out").exists()


def test_a_ratio_splits_a_table_unless_it_has_a_split_of_its_own(tmp_path):
    table = tmp_path / "labels.csv"
    table.write_text(format_labels_table(read_labels(SHAPES), tmp_path, None))
    assert split_changes(SHAPES, "2:8", "--splits") == {"split": "2:8"}
    assert split_changes(SHAPES, str(table), "--splits") == {"root": str(table)}
    anew = DataConfig(str(table), columns={"split": ""})
    assert split_changes(anew, "1:3", "--splits") == {"unseen": 0.25}
    with pytest.raises(InputError, match="has one split only"):
        split_changes(DataConfig(str(table)), "2:8", "--splits")


def test_each_model_is_planned_on_each_split(tmp_path):
    (tmp_path / "s.yaml").write_text(SPACE)
    models, splits = ["protoprop", "independent"], ["2:8", "4:6"]
    searches = plan_grid(
        SearchRequest(Invocation("compare", {}), tmp_path / "s.yaml"), models, splits, tmp_path
    )
    spaces = {cell.folder: load_request_space(request) for cell, request in searches.items()}
    assert {folder: (s.data.split, s.prior("model")) for folder, s in spaces.items()} == {
        tmp_path / split.replace(":", "-") / model: (split, model)
        for split in splits
        for model in models
    }


def test_a_model_that_joins_a_search_of_format_2_follows_it(tmp_path, monkeypatch):
    with tarfile.open(ROOT / "tests" / "fixtures" / "format-2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    begun = (tmp_path / "runs" / "budgeted").rename(tmp_path / "runs" / "protoprop")
    models = ["independent", "protoprop"]
    searches = plan_grid(
        SearchRequest(Invocation("compare", {}), "budgeted.yaml"), models, [], tmp_path / "runs"
    )
    assert [request.like for request in searches.values()] == [begun, begun]


def finished_trainings(out):
    runs = [journal.read_run(path.parent) for path in out.glob("*/*/journal.sqlite")]
    return {(r.folder, t.number): t.evaluations for r in runs for t in r.trials if t.finished}


@pytest.mark.slow
def test_a_killed_comparison_resumes_and_repeats_no_training(workspace):
    shutil.copy(ROOT / "examples" / "own_method.py", workspace.folder)
    out, models = workspace.folder / "out", ["independent", PLUGIN]
    command = "compare", "--space", "space.yaml", "--models", ",".join(models), "--out", "out"
    command += "--splits", "2:8", "--trials", 1
    command += (*sets("epochs=1", "finalists.top=1", "finalists.seeds=2"),)

    killed = workspace.start(*command)
    workspace.run = out / "2-8" / "own_method.py-MyMethod"
    workspace.wait_until(killed, lambda run: any(trial.finished for trial in run.trials))
    killed.kill()
    killed.communicate()
    before, ended = finished_trainings(out), time.time()
    rows = json.loads((out / "comparison.json").read_text())["rows"]
    assert [row["test"] for row in rows] == [None] * 2 and rows[0]["val"] and rows[1]["error"]

    assert "Test HM" in workspace.command(*command, "--test")
    after = finished_trainings(out)
    assert before.items() <= after.items() and all(e[-1].time < ended for e in before.values())
    rows = json.loads((out / "comparison.json").read_text())["rows"]
    assert [(r["split"], r["model"]) for r in rows] == [("2:8", model) for model in models]
    for row in rows:
        summary = search.open_run(row["run"]).summary
        assert (row["test"], summary["test_uses"]) == (summary["test"], 1)
        assert row["val"] == summary["best"]["val"]
    assert not workspace.leftovers()


@pytest.mark.slow
def test_a_model_that_kills_its_driver_loses_no_other(workspace):
    source = (ROOT / "examples" / "own_method.py").read_text()
    dying = source.replace(
        "        dim = self", "        __import__('os')._exit(9)\n        dim = self"
    )
    (workspace.folder / "own_method.py").write_text(dying)
    command = "compare", "--space", "space.yaml", "--models", f"{PLUGIN},independent"
    output = finish(workspace.start(*command, "--trials", 1, *sets("epochs=1"), "--out", "o"), 1)
    assert f"Error: {PLUGIN} failed" in output
    bad, good = json.loads((workspace.folder / "o" / "comparison.json").read_text())["rows"]
    assert "status 9" in bad["error"] and good["val"] and not good["error"]
