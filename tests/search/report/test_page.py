import base64
import csv
import html
import io
import json
import random
import re
import subprocess
import sys
from contextlib import closing
from typing import get_args

import numpy as np
import optuna
import pytest
from optuna.storages.journal import JournalFileBackend
from PIL import Image

from protoprop.settings import BUILTIN_ROOT
from protoprop.support.errors import InputError
from search.report.axes import ChartAxis
from search.report.evidence_charts import heat_map_overlay
from search.report.mistakes import MOST_CLASSES, confusion, pair_scores
from search.report.page import write_report
from search.report.search_charts import TrialMarkers, progress_chart
from search.report.tables import MISSING
from search.report.text import value_text
from search.state.journal import Journal, read_run
from search.state.ranking import winner
from search.state.records import State
from tests.search.report import runs

PRIORS = runs.make_space().default_params()


def text_of(run):
    """What a reader sees of the report, leaving out the charts."""
    page = write_report(run).read_text()
    page = re.sub(r"<(script|style)\b.*?</\1>|<[^>]+>", " ", page, flags=re.DOTALL)
    return " ".join(html.unescape(page).split())


def table(run, name):
    with (run.folder / "tables" / f"{name}.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def extended(run, score):
    """The run after one more trial."""
    with closing(Journal(run.folder)) as journal:
        trial = runs.trained(len(run.trials), PRIORS | {"lr": 1e-3}, [score])
        journal.add_trial(trial)
        journal.save_trial(trial, trial.evaluations[0])
        runs.decide(journal.run)
        journal.save_run()
    return read_run(run.folder)


@pytest.fixture
def reseeded(tmp_path):
    """Trial 1 leads the search by luck, and trial 2 wins on fresh seeds."""
    params = [PRIORS, PRIORS | {"lr": 1e-3}, PRIORS | {"lambda_hsic": 50.0}]
    trials = [runs.trained(n, params[n], [hm]) for n, hm in enumerate([0.7, 0.95, 0.85])]
    for source, scores in enumerate([(0.72, 0.74), (0.6, 0.7, 0.8), (0.88, 0.90, 0.92)]):
        for seed, hm in enumerate(scores, start=1):
            trials.append(runs.trained(len(trials), params[source], [hm], seed=seed, source=source))
    return runs.store(tmp_path, trials)


@pytest.fixture
def one_seed(tmp_path):
    trials = [runs.trained(0, PRIORS, [0.5]), runs.trained(1, PRIORS | {"lr": 2e-3}, [0.8])]
    return runs.store(tmp_path, trials)


def test_the_report_leads_with_the_reseeded_winner_and_its_uncertainty(reseeded):
    text = text_of(reseeded)
    top = text[: text.index("The search")]
    assert "Trial 2 has the best settings For a paper not tested yet" in top
    assert "validation HM 90.0 ± 1.2 (mean ± standard error over 3 seeds" in top
    assert "+18.0 validation HM" in top and "exceeds the noise" in top
    assert "lambda_hsic = 50 (upper end)" in top
    assert "demo" not in text
    assert table(reseeded, "settings")[1] == {
        "Parameter": "lambda_hsic",
        "Winner": "50",
        "Default": "10",
        "Searched": "0, 1, 5, 10, 25, 50",
    }


def test_a_tested_run_leads_with_the_test(reseeded):
    text = text_of(runs.add_test(reseeded))
    assert "Trial 2 has the best settings For a paper test HM 88.0" in text
    assert "not tested yet" not in text
    assert [row["HM"] for row in table(reseeded, "test")] == ["88.0 ± 1.2", "70.0 ± 1.2"]


def test_one_seed_claims_no_certainty(one_seed):
    text = text_of(one_seed)
    assert "80.0 (one seed)" in text
    assert "+30.0 validation HM" in text
    assert "luck cannot be ruled out" in text


def test_the_demo_is_announced_before_any_score(tmp_path):
    text = text_of(runs.searched(tmp_path, 1, space=runs.make_space(data={"root": BUILTIN_ROOT})))
    assert text.index("DEMO on built-in data") < text.index("HM")


def test_a_search_where_all_failed_shows_why(tmp_path):
    text = text_of(runs.failed(tmp_path, "RuntimeError: out of memory"))
    assert "No trial gave a score" in text
    assert "0, 1, 2, 3, 4 and 2 more failed RuntimeError: out of memory" in text


def test_an_unfinished_search_only_has_a_leader(tmp_path):
    trials = [runs.trained(0, PRIORS, [0.5], "running"), runs.trained(1, PRIORS, [], "pending")]
    text = text_of(runs.store(tmp_path, trials))
    assert "Trial 0 leads" in text
    assert "The search is unfinished" in text


def test_an_earlier_winners_test_is_not_passed_off_as_the_present_ones(one_seed):
    text = text_of(extended(runs.add_test(one_seed), 0.9))
    assert "not tested yet Trial 2 has validation HM 90.0" in text
    assert "The test is out of date. It was of trial 1, after 2 trials." in text
    assert "the whole test, of an earlier winner" in text


def test_an_extension_that_keeps_the_winner_keeps_the_test_and_says_so(one_seed):
    text = text_of(extended(runs.add_test(one_seed), 0.1))
    assert "Trial 1 has the best settings For a paper test HM 78.0" in text
    assert "extended after its test, by 1 trial" in text


@pytest.mark.parametrize("seed", range(12))
def test_any_state_of_a_search_has_a_report(tmp_path, seed):
    """With scores at both limits, no searched parameter, and values carried in from outside."""
    rng = random.Random(seed)
    space = runs.make_space(parameters=rng.choice([runs.PARAMETERS, {}]))
    trials = [
        runs.trained(
            number,
            space.default_params() | rng.choice([{}, {"lr": 0.5, "lambda_hsic": 3.0}]),
            [rng.choice([0.0, 1.0])] * rng.randint(0, 2),
            rng.choice(get_args(State)),
            source=0 if number > 3 else None,
        )
        for number in range(rng.randint(0, 6))
    ]
    best = winner(run := runs.store(tmp_path, trials, space))
    assert (f"Trial {best.trial.number} " if best else "No trial ") in text_of(run)


def test_the_report_shows_a_run_that_was_tested_extended_and_tested_again(one_seed):
    run = runs.add_test(extended(runs.add_test(one_seed), 0.9))
    assert "tested, extended and tested again" in text_of(run)
    uses = [(row["Trials by then"], row["Test HM"]) for row in table(run, "test-uses")]
    assert uses == [("2", "78.0"), ("3", "88.0")]


def test_a_repeated_test_is_not_called_an_extension(one_seed):
    text = text_of(runs.add_test(runs.add_test(one_seed)))
    assert "The test set was used 2 times" in text
    assert "extended" not in text


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda file, record: file.unlink(), "is missing"),
        (lambda file, record: file.write_text("{"), "is damaged"),
        (lambda file, record: file.write_text(json.dumps(record | {"groups": 1})), "is damaged"),
        (lambda file, record: file.write_text(json.dumps(record | {"time": 1})), "another test"),
        (lambda file, record: file.write_text('{"format": 2}'), "a later release"),
    ],
)
def test_without_usable_evidence_the_test_keeps_its_figures(one_seed, spoil, reason):
    run = runs.add_test(one_seed)
    file = run.folder / "test" / "evidence.json"
    spoil(file, json.loads(file.read_text()))
    text = text_of(run)
    assert "test HM 78.0" in text
    assert reason in text


def test_compute_leaves_out_what_a_warm_start_brought(tmp_path):
    trials = [
        runs.trained(0, PRIORS, [0.1, 0.6, *[0.5] * 7]),
        runs.trained(1, PRIORS, [0.1, 0.2, 0.3], "pruned"),
        runs.trained(2, PRIORS, [0.1], "diverged"),
        runs.trained(3, PRIORS, [0.2], "pruned", origin="an earlier run"),
        runs.trained(4, PRIORS, [0.5] * 9, source=0),
    ]
    assert "3.7 min of compute, 90 s of it on fresh seeds" in text_of(runs.store(tmp_path, trials))


def test_the_best_score_rises_with_each_validation_but_not_with_a_diverged_trial(tmp_path):
    trials = [
        runs.trained(0, PRIORS, [0.1, 0.6, 0.5]),
        runs.trained(1, PRIORS, [0.9], "diverged"),
        runs.trained(2, PRIORS, [0.7, 0.2]),
    ]
    run = runs.store(tmp_path, trials)
    line, priors, best = progress_chart(TrialMarkers(run, run.trials[2]))["data"]
    assert (line["x"][:-1], line["y"][:-1]) == ([10, 20, 50, 60], [10, 60, 70, 70])
    assert (priors["x"], best["x"]) == ([20], [50])


@pytest.mark.parametrize(
    ("backbone", "centre"),
    [("resnet18", 0), ("microsoft/resnet-18", 0), ("vit_tiny_patch16_224", 0.5)],
)
def test_a_heat_map_is_clearest_where_its_patch_is_centred(backbone, centre):
    grid = np.zeros((4, 4))
    grid[1, 2] = 1
    png = Image.open(io.BytesIO(base64.b64decode(heat_map_overlay(grid.tolist(), backbone))))
    opacity = np.asarray(png)[..., 3]
    cells = (np.argwhere(opacity == opacity.min()).mean(axis=0) + 0.5) * 4 / png.width
    assert cells == pytest.approx([1 + centre, 2 + centre])


@pytest.mark.parametrize(
    ("name", "entry", "value", "edge"),
    [
        ("lambda_hsic", {"values": [50, 0, 10]}, 50, "upper"),
        ("lambda_hsic", {"values": [50, 0, 10]}, 10, None),
        ("lambda_hsic", {"values": [50, 0, 10]}, 0, None),
        ("lambda_hsic", {"values": [1, 10]}, 10, None),
        ("graph_layers", {"values": [1, 2, 3]}, 3, None),
        ("similarity", {"values": ["dot", "cosine", "l2"]}, "l2", None),
        ("lr", {"min": 1e-5, "max": 1e-1, "distribution": "log_uniform_values"}, 1.2e-5, "lower"),
        ("lr", {"min": 1e-5, "max": 1e-1, "distribution": "log_uniform_values"}, 1e-4, None),
        ("lr", {"min": 1e-5, "max": 1e-1}, 0.099, "upper"),
    ],
)
def test_an_edge_is_named_only_where_the_range_could_be_widened(name, entry, value, edge):
    (parameter,) = runs.make_space(parameters={name: entry}).searched
    assert ChartAxis(parameter).edge(value) == edge


def search_of_methods_won_by(folder, **winning):
    """A search whose ranges depend on the method. The default's ridge lies at an edge."""
    parameters = {
        "epochs": {"value": 1},
        "model": {"values": ["protoprop", "additive", "crm"], "prior": "additive"},
        "lr": {
            "values": [0.001, 0.002, 0.004],
            "prior": 0.002,
            "cases": [{"when": {"model": "crm"}, "values": [0.002, 0.004, 0.008]}],
        },
        "prior_weight": {
            "values": [0, 0.5, 1],
            "prior": 0.5,
            "cases": [{"when": {"model": "crm"}, "value": 1}],
        },
        "ridge": {"values": [0.125, 0.5, 3], "prior": 0.125},
        "freeze": {"value": "all"},
    }
    space = runs.make_space(parameters=parameters)
    trials = [
        runs.trained(0, space.default_params(), [0.1]),
        runs.trained(1, space.complete(winning), [0.9]),
    ]
    return runs.store(folder, trials, space)


@pytest.mark.parametrize(
    ("winning", "edges"),
    [
        ({"model": "protoprop", "lr": 0.004}, ["lr = 0.004 (upper end)"]),
        ({"model": "crm", "lr": 0.002}, ["lr = 0.002 (lower end)"]),
        ({"model": "crm", "lr": 0.004}, []),
    ],
)
def test_a_winner_is_judged_by_the_ranges_that_it_was_drawn_from(tmp_path, winning, edges):
    text = text_of(search_of_methods_won_by(tmp_path, **winning))
    assert re.findall(r"\w+ = \S+ \(\w+ end\)", text) == edges


def test_a_setting_that_a_trials_method_does_not_read_is_not_shown_as_its_own(tmp_path):
    text = text_of(search_of_methods_won_by(tmp_path, model="protoprop"))
    assert f"ridge {MISSING} 0.125" in text


def test_settings_are_spelt_as_in_a_space_file():
    values = [5e-5, 1.23456e-4, 0.001, 10.0, 4096, 20000.0, True, None, "none"]
    spelt = ["5e-5", "1.235e-4", "0.001", "10", "4096", "20000", "true", "null", "none"]
    assert [value_text(value) for value in values] == spelt


def test_at_cgqas_size_every_image_is_still_counted():
    attributes, objects = ([f"word {n}" for n in range(count)] for count in (413, 674))
    evidence = runs.evidence(0, attributes, objects, 5098)
    assert sum(score.images for score in pair_scores(evidence)) == 5098
    for side in (0, 1):
        matrix = confusion(evidence, side)
        assert (len(matrix.names), matrix.is_truncated) == (MOST_CLASSES, True)
        for name, row in zip(matrix.names, matrix.counts, strict=True):
            images = [o.images for o in evidence.outcomes if f"word {o.truth[side]}" == name]
            assert sum(row) == sum(images)


def test_optuna_opens_the_study_also_after_a_second_report(tmp_path):
    run = runs.searched(tmp_path, 6)
    for _ in range(2):
        write_report(run)
    storage = optuna.storages.JournalStorage(JournalFileBackend(str(tmp_path / "optuna-study.log")))
    study = optuna.load_study(study_name="shoes", storage=storage)
    assert len(study.trials) == 6
    assert study.best_value == winner(run).val["hm"]


def test_the_command_needs_neither_data_nor_torch_nor_ray(one_seed, tmp_path_factory, pytestconfig):
    run, elsewhere = runs.add_test(one_seed), tmp_path_factory.mktemp("out") / "new"
    before = sorted(run.folder.rglob("*"))
    script = "import typer; from search.cli.runs import report; typer.run(report)"
    command = [sys.executable, "-X", "importtime", "-c", script, run.folder, "--to", elsewhere]
    ended = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    imported = {line.split("|")[-1].strip() for line in ended.stderr.splitlines()}
    assert ended.returncode == 0
    assert imported & {"jinja2", "torch", "ray", "mlflow"} == {"jinja2"}
    assert "Where the model errs" in (elsewhere / "report.html").read_text()
    assert (elsewhere / "tables" / "test.tex").exists()
    assert sorted(run.folder.rglob("*")) == before


def test_a_file_as_the_destination_is_refused_with_the_remedy(one_seed):
    with pytest.raises(InputError, match="--to DIR"):
        write_report(one_seed, one_seed.folder / "journal.sqlite")
