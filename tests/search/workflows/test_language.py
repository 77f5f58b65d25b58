"""Methods that read text, through the search: a tiny random SigLIP on the built-in shapes."""

import json
from contextlib import closing

import pandas as pd
import pytest

import protoprop
import search
from protoprop.data import open_dataset
from tests.protoprop.backbones.repositories import save_with_text
from tests.search.commands import Workspace, sets

pytestmark = [pytest.mark.xdist_group("language"), pytest.mark.slow]

PROMPTS = ["a {attribute} {object}", "{object} in {attribute}"]


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    with closing(Workspace(tmp_path_factory.mktemp("language"))) as space:
        save_with_text("siglip", folder := space.folder / "siglip")
        space.options = sets(
            *(f"backbone={folder}", "weights=torchvision", "freeze=all", "node_features=text"),
            *("augmentation=none", "epochs=2", "lambda_hsic=0", "lr=0.01", "run_cap=2"),
            *(f"prompt={json.dumps(PROMPTS)}", "validation.folds=1", "finalists.top=1"),
            "finalists.seeds=1",
        )
        models = "--models", "protoprop,zero_shot,csp", "--out", "table", "--test"
        space.command("compare", "--space", "space.yaml", *space.options, *models)
        yield space


def test_each_is_a_row_in_both_worlds_and_the_prompt_is_searched(compared):
    rows = json.loads((compared.folder / "table" / "comparison.json").read_text())["rows"]
    assert [row["model"] for row in rows] == ["protoprop", "zero_shot", "csp"]
    assert all({"auc", "auc_open"} <= row["test"].keys() for row in rows)
    opened = pd.read_csv(compared.folder / "table" / "comparison-open.csv", dtype=str)
    shown = [float(cell.split()[0]) for cell in opened["Test AUC"]]
    assert shown == pytest.approx([100 * row["test"]["auc_open"] for row in rows], abs=0.06)
    ours, plain = (
        search.open_run(compared.folder / "table" / n) for n in ("protoprop", "zero_shot")
    )
    assert sorted(plain.trials.prompt) == sorted(PROMPTS) and len(plain.curves) == 2
    start = ours.curves.query("epoch == 0").set_index("trial").val_auc_exact
    assert start[0] == pytest.approx(plain.trials.val_auc_exact[0], abs=0.01)


def test_predict_and_evaluate_take_labels_by_name(compared):
    run = compared.folder / "table" / "protoprop"
    val = open_dataset(protoprop.load(run).card.recipe.data).val
    added = "--add-object", "kettle", "--add-attribute", "teal", "--json"
    [record] = json.loads(compared.command("predict", run, val.path(0), "--top", 99, *added))
    assert len(record["predictions"]) == 9 * 4
    assert sum(p["probability"] for p in record["predictions"]) == pytest.approx(1, abs=1e-4)
    table = compared.folder / "new.csv"
    table.write_text(f"image,attribute,object\n{val.path(0)},teal,kettle\n{val.path(1)},red,cube\n")
    found = json.loads(compared.command("evaluate", run, "--data", table, *added))
    assert (found["images"], found["left_out"]) == (2, 0)


def test_a_backbone_with_no_text_tower_is_refused_before_any_trial(workspace):
    output = workspace.search(*sets("model=zero_shot"), status=2)
    assert "google/siglip-base-patch16-224" in output and not workspace.run.exists()


def test_trials_that_fail_after_the_validation_at_the_start_stop_the_search(compared, workspace):
    (workspace.folder / "mine.py").write_text(
        "from protoprop import ProtoProp\n"
        "class Mine(ProtoProp):\n"
        "    def before_step(self, step, steps):\n"
        "        assert step != 1\n"
    )
    more = sets("model=mine.py:Mine", "run_cap=6", "lr=[0.01, 0.02, 0.03]")
    assert "the first 3 trials all failed" in workspace.search(*compared.options, *more, status=1)
