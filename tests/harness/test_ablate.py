import csv
import json
import statistics

import pytest

from protoprop.config import Settings
from search import journal
from search.ablation.rows import TABLES
from search.ablation.study import winning_overrides
from search.selection import winner
from search.space import load_space
from tests.harness.commands import finish, sets

QUICK = "--space", "space.yaml", "--out", "study", *sets("epochs=1")


def read_table(path):
    with path.open(encoding="utf-8-sig") as file:
        return {next(iter(row.values())): row for row in csv.DictReader(file)}


def test_each_row_is_a_valid_configuration_of_its_own():
    for rows in TABLES.values():
        settings = {Settings.from_dict(row.params({"word_vectors": "words"})) for row in rows}
        assert len(settings) == len(rows)


def test_ablate_trains_each_configuration_once_a_seed(workspace):
    names = [
        "blue",
        "brown",
        "cyan",
        "gray",
        "green",
        "purple",
        "red",
        "yellow",
        "cube",
        "cylinder",
        "sphere",
    ]
    lines = [f"{name} {index} {index % 3} 1\n" for index, name in enumerate(names)]
    (workspace.folder / "words.txt").write_text("".join(lines))
    output = workspace.command(
        "ablate",
        *QUICK,
        *sets("word_vectors=words.txt"),
        "--seeds",
        2,
        "--row",
        "lambda_hsic=0",
        "--table",
        2,
    )
    study = workspace.folder / "study"
    assert "Left out: Frozen backbone" in output
    assert len(journal.read_run(study).trials) == 4 * 2
    trials = json.loads((study / "ablation.json").read_text())["trials"]
    scores = [100 * trial["test"]["hm"] for trial in trials if trial["params"]["lambda_hsic"] == 0]
    expected = f"{statistics.mean(scores):.1f} ± {statistics.stdev(scores) / 2**0.5:.1f}"
    assert read_table(study / "table2.csv")["No independence loss"]["Test HM"] == expected
    assert read_table(study / "rows.csv")["lambda_hsic=0"]["Test HM"] == expected


@pytest.mark.xdist_group("finished")
def test_from_gives_the_winner_whatever_the_space_fixes(finished):
    space = load_space("custom", winning_overrides(finished.run), data="builtin:shapes")
    assert (space.priors(), space.data.image_size) == (winner(finished.read()).params, 16)


@pytest.mark.slow
def test_a_row_that_was_given_up_is_not_trained_on(workspace):
    process = workspace.start("ablate", *QUICK, "--seeds", 1, "--row", "epochs=9999")
    workspace.run = workspace.folder / "study"
    workspace.wait_for_evaluations(process, 3)
    process.terminate()
    finish(process, 143)
    workspace.command("ablate", *QUICK, "--seeds", 1, "--row", "epochs=2")
    assert [t.state for t in workspace.read().trials] == ["complete", "pruned", "complete"]


@pytest.mark.slow
def test_splits_draws_figure_4(workspace):
    workspace.command("splits", *QUICK, "--seeds", 1, "--ratio", "5:5", "--ratio", "2:8")
    study = workspace.folder / "study"
    assert list(read_table(study / "figure4.csv")) == ["2:8", "5:5"]
    assert journal.read_run(study / "2-8").space.data.split == "2:8"
    assert (study / "figure4.png").read_bytes().startswith(b"\x89PNG")
