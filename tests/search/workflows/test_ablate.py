import csv
import json
import statistics
import tarfile
from dataclasses import replace

import pytest

from protoprop.data import encode_split
from protoprop.support.errors import InputError
from search.report.comparison.entries import ComparisonEntry, EntryScores
from search.space import Space, load_space
from search.state import journal
from search.state.ranking import winner
from search.workflows.ablations.plan import AblationPlan, winning_overrides
from search.workflows.ablations.results import draw_figure4
from search.workflows.ablations.rows import TABLES, AblationRow, choose_tables
from search.workflows.resume import checked_data
from tests.search.commands import ROOT, sets

QUICK = "--space", "space.yaml", "--out", "study", *sets("epochs=1")


def read_table(path):
    with path.open(encoding="utf-8-sig") as file:
        return {next(iter(row.values())): row for row in csv.DictReader(file)}


def read_seeds(folder):
    return json.loads((folder / "ablation.json").read_text())


def unpack(fixture, workspace):
    with tarfile.open(ROOT / "tests" / "fixtures" / f"{fixture}.tar.xz") as archive:
        archive.extractall(workspace.folder, filter="data")
    # Its MLflow store names the folder that it was made in.
    (workspace.folder / "mlflow.db").unlink(missing_ok=True)


def fixing(**params):
    data = {"root": "builtin:shapes", "image_size": 16, "images_per_pair": 16}
    parameters = {name: {"value": value} for name, value in params.items()}
    return Space.model_validate({"name": "base", "data": data, "parameters": parameters})


def labels(names, space):
    tables = choose_tables(names, [], space, lambda _: None)
    return [row.label for rows in tables.values() for row in rows]


def test_each_row_is_a_valid_configuration_of_its_own():
    for rows in TABLES.values():
        base = {"word_vectors": "words", "graph_bias": True}  # neither the paper's nor the code's
        settings = {fixing().settings(row.params(base)) for row in rows}
        assert len(settings) == len(rows)


def test_rows_that_would_change_nothing_are_left_out():
    space = fixing(lambda_hsic=0, graph_layers=1)
    assert labels(["3"], space) == ["Cosine similarity", "ProtoProp"]


def test_another_model_is_never_called_protoprop():
    space = fixing(model="compcos")
    assert labels(["2"], space) == ["Frozen backbone", "compcos"]
    rows = choose_tables(["baselines"], [], space, lambda _: None)["baselines"]
    models = {row.label: row.params(space.default_params())["model"] for row in rows}
    assert (models["ProtoProp"], models["compcos"]) == ("protoprop", "compcos")


def test_rows_share_a_folder_only_if_they_are_one_configuration(tmp_path):
    plan = AblationPlan(fixing(lambda_hsic=10), 2, tmp_path)
    base, spelt = (
        plan.add(AblationRow("Base")),
        plan.add(AblationRow("Unread", {"word_vectors": "words"})),
    )
    up, down = (
        plan.add(AblationRow(label, {"lr": lr})) for label, lr in (("lr/x", 0.1), ("LR x", 0.2))
    )
    assert base == spelt
    assert [cell.folder.name for cell in (base, up, down)] == ["base", "lr-x", "lr-x-2"]


def test_ablate_trains_and_tests_each_configuration_once_a_seed(workspace):
    study = workspace.folder / "study"
    output = workspace.command(
        "ablate", *QUICK, "--seeds", 2, "--row", "lambda_hsic=0", "--table", 2
    )
    assert "Left out: Frozen backbone" in output
    runs = [journal.read_run(path.parent) for path in study.glob("*/journal.sqlite")]
    assert [([t.seed for t in run.trials], len(run.tests)) for run in runs] == [([0, 1], 1)] * 2
    trials = read_seeds(study)["trials"]
    scores = [100 * trial["test"]["hm"] for trial in trials if trial["params"]["lambda_hsic"] == 0]
    expected = f"{statistics.mean(scores):.1f} ± {statistics.stdev(scores) / 2**0.5:.1f}"
    assert read_table(study / "table2.csv")["No independence loss"]["Test HM"] == expected
    assert read_table(study / "rows.csv")["lambda_hsic=0"]["Test HM"] == expected
    assert read_table(study / "comparison.csv")["No independence loss"]["Test HM"] == expected
    assert json.loads((study / "comparison.json").read_text())["against"] == "ProtoProp"


def test_an_ablation_of_format_2_opens_whole_and_gains_a_seed(workspace):
    unpack("format-2-ablation", workspace)
    study = workspace.folder / "runs" / "tiny-ablation"
    old, (base, other) = journal.read_run(study), read_seeds(study)["trials"]
    assert [t.best("hm").val for t in old.trials] == [base["val"], other["val"]]
    assert "2 complete" in workspace.command("status", study)
    with pytest.raises(InputError, match="holds an ablation on other data"):
        AblationPlan(load_space(workspace.folder / "space.yaml", ["data.split=2:8"]), 1, study)

    # A row that is the base, so that the stored row without the independence loss is not asked for.
    workspace.command("ablate", "--space", "space.yaml", "--row", "epochs=1", "--seeds", 2)
    first, second = journal.read_run(study / "base-configuration").trials
    assert (first.evaluations, second.seed) == (old.trials[0].evaluations, 1)
    carried, _, kept = read_seeds(study)["trials"]
    assert (carried["weights"], kept) == (base["weights"], other)
    assert carried["test"]["hm"] == pytest.approx(base["test"]["hm"])
    assert journal.read_run(study) == old


@pytest.mark.xdist_group("finished")
def test_from_gives_the_winner_whatever_the_space_fixes(finished):
    space, run = load_space("aoclevr", winning_overrides(finished.read())), finished.read()
    assert (space.default_params(), space.data) == (winner(run).params, run.space.data)
    assert space.seed not in {trial.seed for trial in run.trials}


@pytest.mark.slow
def test_from_keeps_the_runs_own_split_and_records_its_use_of_the_test_set_once(workspace):
    unpack("format-2", workspace)
    source, study = workspace.folder / "runs" / "budgeted", workspace.folder / "study"
    before = journal.read_run(source)
    # As if the run had begun when splits were made in another way.
    data = replace(before.space.data, root=str(workspace.folder / "data"), split_seed=1)
    other = checked_data(data)
    assert other.fingerprint != before.fingerprint
    before = replace(before, fingerprint=other.fingerprint, rows=encode_split(other.dataset))
    journal.Journal.create(before).close()
    flags = "--from", source, "--data", "data", "--seeds", 1, "--row", "epochs=1"
    with journal.locked(source):  # a use that cannot be recorded must not happen
        assert "another process" in workspace.command("ablate", *QUICK, *flags, status=2)
    assert not journal.read_run(study / "base-configuration").tests
    for _ in range(2):
        workspace.command("ablate", *QUICK, *flags)
    assert journal.read_run(study / "base-configuration").fingerprint == before.fingerprint
    assert journal.read_run(source).earlier_test_uses == before.earlier_test_uses + 1
    assert read_seeds(study)["test_uses"] == 1


@pytest.mark.slow
def test_splits_draws_figure_4(workspace):
    workspace.command("splits", *QUICK, "--seeds", 1, "--ratio", "5:5", "--ratio", "2:8")
    study = workspace.folder / "study"
    assert list(read_table(study / "figure4.csv")) == ["2:8", "5:5"]
    assert journal.read_run(study / "2-8" / "protoprop").space.data.split == "2:8"
    assert (study / "figure4.png").read_bytes().startswith(b"\x89PNG")
    assert "published" in (study / "figure4.svg").read_text(encoding="utf-8")


def test_no_published_curve_is_drawn_beside_splits_of_other_data(tmp_path):
    scores = EntryScores(dict.fromkeys(("hm", "hm_seen", "hm_unseen"), 0.5), {})
    draw_figure4([ComparisonEntry("ProtoProp", "1:3", val=scores, test=scores)], tmp_path, False)
    drawn = (tmp_path / "figure4.svg").read_text(encoding="utf-8")
    assert "1:3" in drawn and "published" not in drawn
