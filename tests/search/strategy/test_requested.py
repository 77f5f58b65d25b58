"""`--try`, on a real journal and store, with made-up scores in place of workers."""

from dataclasses import replace

import pytest

from protoprop.support.errors import InputError
from search.space import load_space
from search.space.changes import with_changes
from search.state.cost import cost
from search.state.ranking import leaderboard, selection_seeds, unfinished_count, winner
from search.state.records import Role
from tests.search.commands import results
from tests.search.engine import test_coordinator
from tests.search.engine.test_coordinator import drive
from tests.search.report.runs import make_space


def trying(run, **changes):
    return replace(
        run, requested=[with_changes(run.space, run.space.default_params(), changes, "--try")]
    )


def score_from_now_on(monkeypatch, hm):
    work = test_coordinator.work

    def scored(job, store):
        for outcome in work(job, store):
            val = outcome.evaluation.val | {"hm": hm}
            yield replace(outcome, evaluation=replace(outcome.evaluation, val=val))

    monkeypatch.setattr(test_coordinator, "work", scored)


def test_a_new_search_trains_it_whole_within_its_budget_although_it_lies_beyond_the_space(plan):
    run = drive(trying(plan("run", 20), lr=1e-6, lambda_hsic=3))
    (own,) = (trial for trial in run.trials if trial.role == Role.REQUESTED)
    assert (own.params["lr"], own.state, own.epochs) == (1e-6, "complete", 6)
    assert cost(run).spent <= 20 and not unfinished_count(run)


def test_a_poor_one_leaves_a_finished_search_as_it_was_and_is_added_once(plan, monkeypatch):
    before = drive(plan("run", 20))
    score_from_now_on(monkeypatch, 0)
    after = drive(trying(plan("run", 20), lr=1e-6))
    assert results(after)[:-1] == results(before)
    assert winner(after).trial.number == winner(before).trial.number and not unfinished_count(after)
    assert results(drive(trying(plan("run", 20), lr=1e-6))) == results(after)
    assert results(drive(plan("run", 20))) == results(after)


def test_a_pruned_trial_that_is_asked_for_goes_on_to_its_end(plan):
    before = drive(plan("run", 20))
    pruned = leaderboard(before)[-1]
    after = drive(replace(plan("run", 20), requested=[pruned.params]))
    assert pruned.state == "pruned" and after.trials[pruned.number].state == "complete"
    assert len(after.search_trials) == len(before.search_trials)


def test_a_better_one_must_beat_the_winner_on_as_many_seeds_and_is_then_measured(plan, monkeypatch):
    before = winner(run := drive(plan("run", 40)))
    seeds = len(selection_seeds(run, before.trial))
    score_from_now_on(monkeypatch, 2)
    run = drive(trying(plan("run", 40), lr=0.05))
    best = winner(run)
    assert best.trial.role == Role.REQUESTED and best.is_unbiased and not unfinished_count(run)
    assert (
        seeds
        and len(selection_seeds(run, best.trial)) == seeds
        and len(best.seeds) == len(before.seeds)
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lamda_hsic": 1}, "Did you mean 'lambda_hsic'"),
        ({"lr": -1}, "lr"),
        ({"backbone": "resnet50"}, "can only be what the space allows"),
        ({"world": "open"}, "can only be what the space allows"),
        ({"graph_layers": 1, "graph_hidden_dim": 256}, "no effect with this graph_layers"),
        ({"ridge": 1}, "does not read ridge"),
    ],
)
def test_a_change_that_cannot_work_is_refused(changes, message):
    space = make_space()
    with pytest.raises(InputError, match=f"--try: .*{message}"):
        with_changes(space, space.default_params(), changes, "--try")


def test_a_change_switches_on_the_settings_that_depend_on_it():
    space = make_space()
    shallow = with_changes(space, space.default_params(), {"graph_layers": 1}, "")
    assert "graph_hidden_dim" not in shallow
    assert with_changes(space, shallow, {"graph_layers": 2}, "") == space.default_params()


def test_a_long_and_poor_one_does_not_crowd_out_the_search(plan):
    run = drive(trying(plan("run", 40), lr=0.05, epochs=24))
    assert len(run.search_trials) > 30


def test_one_beyond_the_space_takes_no_point_from_a_grid(plan):
    run = drive(trying(plan("run", 40, "sampler=grid", "lr=1e-3"), lambda_hsic=3))
    assert sorted(trial.params["lambda_hsic"] for trial in run.search_trials) == [0, 1, 3, 10]


def test_an_unfinished_one_is_withdrawn_by_a_launch_without_it(plan):
    before = drive(plan("run", 20))
    assert unfinished_count(drive(trying(plan("run", 20), lr=1e-6), reports=2))
    after = drive(plan("run", 20))
    assert not unfinished_count(after) and after.trials[-1].state == "pruned"
    assert after.decision == before.decision


def test_a_change_keeps_the_other_values_of_a_configuration_beyond_the_space():
    space = load_space("custom", data="builtin:shapes")
    tried = with_changes(space, space.default_params(), {"lr": 0.05, "epochs": 40}, "")
    assert with_changes(space, tried, {"lambda_hsic": 5}, "") == tried | {"lambda_hsic": 5}
