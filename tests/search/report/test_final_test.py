"""The final test on tiny models that were really trained."""

import csv
import json
import shutil
import statistics
from contextlib import closing
from dataclasses import replace
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest

import protoprop
from protoprop.data import fingerprint, open_dataset
from protoprop.model.assembly import benchmark_model
from protoprop.settings import Settings
from protoprop.support.errors import InputError
from protoprop.training.loop import Trainer
from search.cli import main
from search.errors import SearchError
from search.report.notices import cautions
from search.report.page import write_report
from search.results.error_analysis import downsample_curve
from search.results.export import export_final_model, load_trained_model
from search.results.final_test import run_test
from search.state.evidence import read_evidence
from search.state.journal import Journal, read_run
from search.state.records import Evaluation, Role, Run, Trial
from search.state.result import SearchResult
from search.state.store import open_store
from search.workflows.resume import warn_if_test_images_changed
from tests.protoprop.data import builders
from tests.search.report import runs

TINY = {
    "backbone": "small",
    "weights": "none",
    "epochs": 6,
    "batch_size": 16,
    "backbone_dim": 16,
    "prototype_dim": 8,
    "graph_hidden_dim": 16,
}
# The priors' rate is too low to learn anything, so trial 1 wins.
RATES = 1e-7, 1e-2


def search(folder, data, plan, **fixed):
    """Trains each (index into RATES, seed, source) of the plan as a search would."""
    parameters = {name: {"value": value} for name, value in (TINY | fixed).items()}
    parameters["lr"] = {"values": list(RATES), "prior": RATES[0]}
    space = runs.make_space(data={"root": str(data), "image_size": 32}, parameters=parameters)
    dataset = open_dataset(space.data)
    run = Run(folder, "id", space, dataset.name, fingerprint(dataset))
    for number, (rate, seed, source) in enumerate(plan):
        trial = Trial(number, space.complete({"lr": RATES[rate]}), seed, source, state="complete")
        trial.role = Role.SEARCH if source is None else Role.SELECTION
        trainer = Trainer(Settings.from_dict(trial.params), dataset, space.data, seed)
        trainer.train_to(TINY["epochs"])
        trial.evaluations = [Evaluation(TINY["epochs"], trainer.validate().as_dict())]
        trial.model = open_store(run).put(f"model-{number}", trainer.weights())
        run.trials.append(trial)
    runs.decide(run)
    Journal.create(run).close()
    return folder


def use_test_set(folder, data=None):
    with closing(Journal(folder)) as journal:
        return run_test(journal, data and str(data))


def command(*arguments):
    with mock.patch("sys.argv", ["protoprop"]), pytest.raises(SystemExit) as ended:
        main([str(argument) for argument in arguments])
    return ended.value.code


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return builders.aoclevr_dataset(tmp_path_factory.mktemp("data"), per_pair=5, size=32)


@pytest.fixture(scope="module")
def untested(tmp_path_factory, data):
    plan = [(0, 0, None), (1, 0, None), (0, 1, 0), (0, 2, 0), (1, 1, 1), (1, 2, 1)]
    return search(tmp_path_factory.mktemp("run"), data, plan)


@pytest.fixture
def folder(untested, tmp_path):
    return shutil.copytree(untested, tmp_path / "run")


@pytest.fixture(scope="module")
def run(untested, tmp_path_factory):
    folder = shutil.copytree(untested, tmp_path_factory.mktemp("tested") / "run")
    use_test_set(folder)
    return read_run(folder)


@pytest.fixture(scope="module")
def predictions(run):
    return pq.read_table(run.folder / "test" / "predictions.parquet").to_pylist()


def test_the_figures_are_means_and_standard_errors_over_the_fresh_seeds(run):
    (use,), dataset = run.tests, open_dataset(run.space.data)
    for reported, trials in ((use.test, (4, 5)), (use.details["baseline"]["test"], (0, 2, 3))):
        models = [benchmark_model(load_trained_model(run, run.trials[n]), dataset) for n in trials]
        closed = [model.evaluate(dataset.test) for model in models]
        expected = {
            "hm": [metrics.hm for metrics in closed],
            "auc_open": [model.evaluate(dataset.test, "open").auc for model in models],
            "hm_top3": [model.evaluate(dataset.test, topk=3).hm for model in models],
            "hm_at_val_bias": [
                metrics.hm_at(model.evaluate(dataset.val).bias)
                for model, metrics in zip(models, closed, strict=True)
            ],
        }
        for key, values in expected.items():
            assert reported[key] == pytest.approx(statistics.fmean(values))
            assert reported[f"{key}_se"] == pytest.approx(
                statistics.stdev(values) / len(values) ** 0.5
            )
    assert (use.winner, use.trials) == (1, 2)
    gain = use.test["hm"] - use.details["baseline"]["test"]["hm"]
    assert use.details["verdict"]["difference"] == pytest.approx(gain)
    assert gain > 0


def test_the_stored_predictions_are_what_the_exported_model_predicts(run, predictions, data):
    answers = protoprop.load(run.folder).predict([data / row["image"] for row in predictions])
    assert len(predictions) == 5 * len(builders.PAIRS)
    for row, (answer,) in zip(predictions, answers, strict=True):
        truth = row["attribute"], row["object"]
        assert (row["predicted_attribute"], row["predicted_object"]) == answer[:2]
        assert row["probability"] == pytest.approx(answer.probability, abs=1e-5)
        assert (row["correct"], row["seen"]) == (truth == answer[:2], truth in builders.SEEN)


def test_the_report_agrees_with_the_predictions(run, predictions):
    page = write_report(run).read_text()
    with (run.folder / "tables" / "errors-by-label.csv").open(encoding="utf-8-sig") as file:
        groups = list(csv.DictReader(file))
    assert {group["Value"] for group in groups} == {"small", "large", "rubber", "metal"}
    for group in groups:
        own = [
            row["correct"]
            for row in predictions
            if row[f"label_{group['Label']}"] == group["Value"]
        ]
        assert (group["Images"], group["Accuracy"]) == (str(len(own)), f"{100 * np.mean(own):.1f}")
    evidence = read_evidence(run.folder, run.tests[0].time)
    errors = sum(o.images for o in evidence.outcomes if o.predicted != o.truth)
    assert errors == sum(not row["correct"] for row in predictions)
    assert len(evidence.attribute_points) == len(evidence.object_points) == len(predictions)
    assert evidence.examples[0].jpeg in page


def test_the_command_prints_percent_and_publishes_fractions(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.chdir(tmp_path)
    assert command("test", folder, "--details") == 0
    (use,) = read_run(folder).tests
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    sides = use.test, use.details["baseline"]["test"]
    assert "HM " + " ".join(f"{100 * s['hm']:.1f} ± {100 * s['hm_se']:.1f}" for s in sides) in lines
    assert lines[1].startswith(f"For a paper: test HM {100 * use.test['hm']:.1f} ±")
    assert f"Gain from the search: +{100 * (sides[0]['hm'] - sides[1]['hm']):.1f} test HM" in lines
    assert json.loads((folder / "summary.json").read_text())["test"] == use.test
    accuracy = use.details["delivered"]["accuracy"]
    assert f"{100 * accuracy:.1f}% of test images" in (folder / "report.html").read_text()


@pytest.mark.parametrize("name", ["test", "report"])
def test_the_commands_take_only_a_search(name, tmp_path, capsys):
    assert command(name, tmp_path / "nowhere") == 2
    assert not (tmp_path / "nowhere").exists()
    assert command(name, runs.store(tmp_path, [], kind="ablation").folder) == 2
    assert "is an ablation" in capsys.readouterr().err


def test_moved_data_gives_the_same_figures_and_a_second_record(run, data, tmp_path):
    folder = shutil.copytree(run.folder, tmp_path / "run")
    use_test_set(folder, shutil.copytree(data, tmp_path / "moved"))
    first, second = read_run(folder).tests
    assert second.test == first.test
    assert second.time > first.time


@pytest.mark.parametrize("fixed", [{}, {"known_pairs": "listed"}], ids=str)
def test_no_open_world_figure_rests_on_the_list_of_pairs(fixed, tmp_path):
    data = builders.table_dataset(tmp_path / "data", builders.PAIRS[1:])
    use = use_test_set(search(tmp_path / "run", data, [(1, 0, None)], **fixed))
    assert "hm" in use.test and ("hm_open" in use.test) == (not fixed)


def test_one_seed_of_a_model_without_prototypes_in_the_open_world(data, tmp_path):
    plan = [(0, 0, None), (1, 0, None)]
    use = use_test_set(search(tmp_path, data, plan, model="independent", world="open"))
    assert {"hm", "hm_closed", "hm_at_val_bias_closed", "hm_top2"} <= use.test.keys()
    assert not any(key.endswith(("_se", "_open")) for key in use.test)
    assert use.details["verdict"]["exceeds_noise"] is None
    page = write_report(read_run(tmp_path)).read_text()
    assert "Where the model errs" in page
    assert "What the prototypes see" not in page


def test_other_data_is_refused(folder, data, tmp_path):
    other = shutil.copytree(data, tmp_path / "other")
    builders.write_image(min((other / "images").glob("*_000000.png")), ("red", "cone"), 32)
    with pytest.raises(InputError, match=r"not the data .* fingerprint"):
        use_test_set(folder, other)
    with pytest.raises(InputError, match=r"not there.*--data"):
        use_test_set(folder, tmp_path / "nowhere")
    assert read_run(folder).tests == []


def test_every_bad_test_image_is_named(folder, data, tmp_path):
    other = shutil.copytree(data, tmp_path / "other")
    files = open_dataset(read_run(folder).space.data).test.files[:2]
    for file in files:
        (other / file).write_text("not an image")
    with pytest.raises(InputError, match="Restore or replace") as refusal:
        use_test_set(folder, other)
    assert all(file in str(refusal.value) for file in files)


def test_an_unfinished_search_is_refused(folder):
    with closing(Journal(folder)) as journal:
        journal.save_trial(replace(journal.run.trials[-1], state="running"))
    with pytest.raises(InputError, match="Run the same search command again"):
        use_test_set(folder)


def test_a_search_without_a_winner_is_refused(tmp_path):
    with pytest.raises(InputError, match="no winner"):
        use_test_set(runs.failed(tmp_path).folder)


def test_lost_weights_are_named_and_leave_no_half_test(folder):
    (folder / "checkpoints" / "model-3").unlink()
    with pytest.raises(SearchError, match="model-3"):
        use_test_set(folder)
    assert read_run(folder).tests == []
    assert not (folder / "test").exists()


def test_a_thinned_curve_keeps_its_ends_and_its_area():
    steps = np.random.default_rng(0).random(5000) < np.linspace(0.05, 0.95, 5000)
    seen, unseen = 1 - steps.cumsum() / steps.sum(), (~steps).cumsum() / (~steps).sum()
    curve = downsample_curve(seen, unseen)
    assert len(curve.seen) <= 200
    assert [curve.seen[0], curve.seen[-1]] == pytest.approx(seen[[0, -1]], abs=1e-4)
    area = np.trapezoid(curve.seen, curve.unseen)
    assert area == pytest.approx(np.trapezoid(seen, unseen), abs=1e-3)


@pytest.mark.parametrize("harm", ["killed after the journal", "damaged"])
def test_the_tests_files_come_back_without_another_use(run, tmp_path, harm):
    folder = shutil.copytree(run.folder, tmp_path / "run")
    files = {path: path.read_bytes() for path in (folder / "test").iterdir()}
    assert {path.name for path in files} == {"evidence.json", "predictions.parquet"}
    for path, content in files.items():
        path.write_bytes(content.replace(b"1", b"2"))
    if harm != "damaged":
        shutil.rmtree(folder / "test")
    assert command("report", folder) == 0
    assert {path: path.read_bytes() for path in files} == files
    assert (folder / "tables" / "errors-by-label.csv").exists()
    assert len(read_run(folder).tests) == 1


def test_test_images_that_were_replaced_are_flagged(run, data, tmp_path):
    folder, other = (shutil.copytree(p, tmp_path / p.name) for p in (run.folder, data))
    dataset, said = open_dataset(replace(run.space.data, root=str(other))), []
    warn_if_test_images_changed(run, dataset, pytest.fail)
    builders.write_image(dataset.test.path(0), builders.PAIRS[-1], 32)
    warn_if_test_images_changed(run, dataset, said.append)
    assert "test images have changed" in said[0]
    use_test_set(folder, other)
    assert "test images were changed" in cautions(SearchResult(read_run(folder)))[0].title


def test_a_damaged_winner_is_exported_anew(run, tmp_path):
    run = read_run(shutil.copytree(run.folder, tmp_path / "run"))
    config = run.folder / "best" / "config.yaml"
    intact = config.read_text()
    config.write_text(intact.replace("crop: whole", "crop: center"))
    with closing(Journal(run.folder)) as journal:
        export_final_model(journal, open_dataset(run.space.data))
    assert config.read_text() == intact
