"""The race on pair folds, on a real journal and store, with made-up scores in place of workers."""

import random
from collections import Counter

import pytest

from search.engine.coordinator import Coordinator
from search.engine.jobs import Outcome
from search.report.choice import choice, race_table
from search.space import load_space
from search.state.cost import cost
from search.state.ranking import outstanding, raced, winner
from search.state.records import Evaluation, Run
from search.state.store import new_name, open_store
from search.state.summary import summarize
from search.workflows import resume
from search.workflows.warm_start import read_source, warm_start
from tests.search.commands import results
from tests.search.engine.test_coordinator import SILENT, drive
from tests.search.strategy.test_budget import BUDGETED


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "space.yaml").write_text(BUDGETED)

    def make(name, budget, *overrides):
        overrides = "validation.folds=auto", *overrides
        space = load_space(tmp_path / "space.yaml", overrides, budget=budget)
        return Run(tmp_path / name, name, space, "made up", "fingerprint", (1.0, 2.0, 4.0))

    return make


def searched(wanted, lead):
    """Every rival is ahead on validation. lead: its gain over the priors on each fold."""
    with resume.open_run(wanted) as opened:
        coordinator = Coordinator(opened, store := open_store(opened.run), SILENT)
        while job := coordinator.next_job():
            rival = job.params != wanted.space.priors()
            score = 0.5 + rival * (0.2 + job.params["lr"])
            if job.fold is not None:
                score = random.Random(job.fold).uniform(0.2, 0.7) + rival * lead(job.fold)
            evaluation = Evaluation(job.until or 6.0, {"hm": score, "auc_exact": 0.5})
            file = store.put(new_name(job.trial, "model"), b"")
            state = "paused" if job.until else "complete"
            coordinator.record(job.trial, Outcome(state, evaluation, model=file))
    return opened.run


@pytest.mark.parametrize(
    ("lead", "priors_win"),
    [
        (lambda fold: -0.01 - 0.001 * fold, True),
        (lambda fold: 0.005 + 0.05 * (-1) ** fold, True),
        (lambda fold: 0.02 + 0.005 * (-1) ** fold, False),
    ],
)
def test_the_priors_win_unless_beaten_by_more_than_the_noise(plan, lead, priors_win):
    run = searched(plan("run", 20), lead)
    found = summarize(run)["selection"]
    assert (winner(run).trial.number == 0) == found["priors_won"] == priors_win
    assert choice(run).startswith("The priors win") == priors_win and found["folds"] == 4
    first, *rest = race_table(run).rows
    assert first[-1] == "wins"
    ahead = [row for row in rest if row[-2] != "–" and float(row[-2]) > float(first[-2])]
    assert all(row[-1] in ("within noise", "behind on folds") for row in ahead)


@pytest.mark.parametrize(("budget", "workers"), [(8, 1), (12, 2), (20, 1), (45, 4)])
def test_finalists_meet_the_same_folds_within_the_budget(plan, budget, workers):
    run = drive(plan("run", budget), workers=workers)
    assert cost(run).spent <= budget and not outstanding(run)
    folds = {t.number: [each.fold for each in raced(run, t)] for t in run.search_trials}
    assert all(own == list(range(len(own))) for own in folds.values())
    assert len(folds[0]) == len(folds[winner(run).trial.number]) == max(map(len, folds.values()))
    assert (len(folds[0]) > 1) == (budget >= 12)
    assert all(seed.fold is None and seed.model for seed in winner(run).seeds)


def test_a_number_of_folds_is_granted_and_not_exceeded(plan):
    run = drive(plan("run", 30, "validation.folds=6"))
    assert max(Counter(t.source for t in run.trials if t.fold is not None).values()) == 6


def test_the_only_configuration_gets_folds_for_its_calibration(plan):
    run = drive(plan("run", None, "run_cap=1", "finalists.seeds=2"))
    assert [trial.fold for trial in run.trials] == [None, 0, 1, 2, None]


def test_a_race_on_folds_resumes_to_the_same_result_and_can_be_carried_over(plan):
    whole = drive(plan("whole", 14))
    while outstanding(run := drive(plan("cut", 14), reports=17)):
        pass
    assert results(run) == results(whole) and run.decision == whole.decision
    for folds, carried in ("auto", True), (0, False):
        warm_start(
            new := plan(f"new{folds}", 14, f"validation.folds={folds}"), read_source(run.folder)
        )
        assert any(trial.fold is not None for trial in new.trials) == carried
