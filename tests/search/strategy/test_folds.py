"""The winner's pair folds, on a real journal and store, with made-up scores in place of workers."""

import pytest

from search.space import load_space
from search.state.cost import cost
from search.state.ranking import unfinished_count, winner
from search.state.records import Run
from search.workflows.warm_start import read_warm_start_source, warm_start
from tests.search.commands import results
from tests.search.engine.test_coordinator import drive
from tests.search.strategy.conftest import BUDGETED


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "space.yaml").write_text(BUDGETED)

    def make(name, budget, *overrides):
        overrides = "validation.folds=auto", *overrides
        space = load_space(tmp_path / "space.yaml", overrides, budget=budget)
        return Run(tmp_path / name, name, space, "made up", "fingerprint", (1.0, 2.0, 4.0))

    return make


def folds(run):
    return [(trial.source, trial.fold) for trial in run.trials if trial.role == "fold"]


@pytest.mark.parametrize(("budget", "workers", "count"), [(8, 1, 0), (12, 2, 2), (45, 4, 3)])
def test_only_the_winner_gets_folds_and_within_the_budget(plan, budget, workers, count):
    run = drive(plan("run", budget), workers=workers)
    assert cost(run).spent <= budget and not unfinished_count(run)
    assert folds(run) == [(winner(run).trial.number, fold) for fold in range(count)]
    assert all(seed.fold is None and seed.model for seed in winner(run).seeds)


def test_a_number_of_folds_is_granted(plan):
    assert len(folds(drive(plan("run", 30, "validation.folds=6")))) == 6


def test_the_only_configuration_gets_folds_for_its_calibration(plan):
    run = drive(plan("run", None, "run_cap=1", "finalists.seeds=2"))
    assert [trial.fold for trial in run.trials] == [None, None, 0, 1, 2]


def test_folds_resume_to_the_same_result_and_can_be_carried_over(plan):
    whole = drive(plan("whole", 14))
    while unfinished_count(run := drive(plan("cut", 14), reports=17)):
        pass
    assert results(run) == results(whole) and run.decision == whole.decision
    warm_start(new := plan("new", 14), read_warm_start_source(run.folder))
    assert len(folds(new)) == 2
