"""A search with a budget, on a real journal and store, with made-up scores in place of workers."""

import math
import random
import statistics
import time
from dataclasses import replace

import pytest

from protoprop.support.errors import InputError
from search.engine.coordinator import Coordinator
from search.engine.jobs import StepReport
from search.report.notices import cautions
from search.space import load_space
from search.state import journal
from search.state.cost import cost
from search.state.ranking import default_configuration, leaderboard, unfinished_count, winner
from search.state.records import Evaluation, Launch, Trial
from search.state.result import SearchResult
from search.state.store import open_store, trial_file_names
from search.state.summary import summarize
from search.state.warnings import search_warnings
from search.strategy.allocation import FinalistPlan, plan_finalists, plan_rung_sizes
from search.strategy.asha import AshaMove, PromotionAsha
from search.workflows import resume
from search.workflows.warm_start import read_warm_start_source, warm_start
from tests.search.commands import results
from tests.search.engine.test_coordinator import SILENT, drive, work

SCORES = {"hm": 0.5, "auc_exact": 0.5}


def watched(wanted, look):
    """One launch with one worker. `look` sees the run and its store after each report."""
    with resume.open_for_launch(wanted) as opened:
        store = open_store(opened.run)
        coordinator = Coordinator(opened, store, SILENT)
        while job := coordinator.next_job():
            for outcome in work(job, store):
                going = coordinator.record(job.trial, outcome)
                look(opened.run, store)
                if not going:
                    break
    return opened.run


@pytest.mark.parametrize(
    ("written", "read"),
    [(20, 20), ("20", 20), (2.5, 2.5), ("6h", "6h"), ("1 H 30 min", "1h30m"), ("2 days", "2d")],
)
def test_a_budget_is_trainings_or_time(plan, written, read):
    assert plan("run", written).space.budget == read


@pytest.mark.parametrize(
    ("budget", "message"),
    [
        (0.5, "The least that works is 1"),
        (-3, "The least that works is 1"),
        (1e9, "the limit is 100,000"),
        *((text, "such as 6h") for text in ("6 parsecs", "0h", "1,5h", True, "nan", [1])),
    ],
)
def test_a_budget_that_cannot_work_is_refused(plan, budget, message):
    with pytest.raises(InputError, match=f"--budget: .*{message}"):
        plan("run", budget)


@pytest.mark.parametrize("name", ["aoclevr", "utzappos", "cgqa", "custom"])
def test_trials_replace_the_budget_of_a_shipped_space(name):
    assert load_space(name, data="builtin:shapes").budget
    space = load_space(name, data="builtin:shapes", trials=4)
    assert (space.budget, space.run_cap, plan_finalists(space, math.inf)) == (
        None,
        4,
        FinalistPlan(0 if name == "custom" else 3, 5, 4, 3),
    )


def test_quotas_fit_the_money_and_never_take_back():
    rng = random.Random(0)
    for _ in range(300):
        levels, most = rng.randint(1, 5), rng.choice([1, 7, 2000])
        prices = sorted(rng.uniform(0.02, 0.7) for _ in range(levels))
        have = sorted((rng.randint(0, min(most, 9)) for _ in range(levels)), reverse=True)
        money = rng.uniform(-1, 30)
        quotas = plan_rung_sizes(money, prices, [3.0**-k for k in range(levels)], have, most)
        price = sum((q - h) * p for q, h, p in zip(quotas, have, prices, strict=True))
        assert quotas == sorted(quotas, reverse=True) and quotas[0] <= most
        assert all(q >= h for q, h in zip(quotas, have, strict=True))
        assert price <= max(money, 0) + 1e-6
        assert quotas[0] == most or money - price < prices[0]


def test_the_final_never_takes_more_than_half(plan):
    for keys in [(), ("finalists.top=5", "finalists.seeds=9")]:
        space = plan("run", 20, *keys).space
        assert all(plan_finalists(space, n).total <= n / 2 for n in range(1, 200))
    assert plan_finalists(plan("run", 20, "finalists.top=0").space, 50).total == 0


@pytest.mark.parametrize(("budget", "workers"), [(1, 1), (4, 1), (7.5, 3), (12, 1), (21, 4)])
def test_a_search_spends_its_budget_and_no_more(plan, budget, workers):
    run = drive(plan("run", budget), workers=workers)
    assert 0.95 * budget <= cost(run).spent <= budget + 1e-9
    assert summarize(run)["cost"] == {"budget": budget, "spent": cost(run).spent}
    assert not unfinished_count(run) and run.trials[0].state == "complete"
    assert not any(trial.checkpoint for trial in run.trials)
    assert all(seed.model for seed in (*winner(run).seeds, *default_configuration(run).seeds))


def test_a_search_stopped_at_random_moments_equals_an_uninterrupted_one(plan):
    keys = "finalists.top=2", "finalists.seeds=1", "checkpoints.paused=2"
    whole, rng = drive(plan("whole", 12, *keys)), random.Random(0)
    run = drive(plan("parts", 12, *keys), reports=1)
    while unfinished_count(run):
        run = drive(plan("parts", 12, *keys), reports=rng.randint(1, 6))
    assert results(run) == results(whole)
    assert (run.decision, cost(run)) == (whole.decision, cost(whole))
    assert any(trial.starts > 2 for trial in run.trials)
    assert results(drive(plan("parts", 12, *keys))) == results(whole)


def test_paused_trials_hold_a_bounded_number_of_checkpoints(plan):
    held = []

    def look(run, store):
        held.append(sum(name.endswith("checkpoint") for name in trial_file_names(store.names())))

    run = watched(plan("run", 14, "checkpoints.paused=3"), look)
    assert max(held) == 3 + 1  # and the one that is running
    assert any(trial.repeated for trial in run.trials) and cost(run).spent <= 14


def test_the_winner_is_measured_on_seeds_that_no_choice_saw(plan):
    run = drive(plan("run", 20))
    best, raced = winner(run), [t for t in run.trials if t.role == "selection"]
    assert {trial.source for trial in raced} == {trial.number for trial in leaderboard(run)[:3]}
    assert len(best.seeds) == 2 and all(seed.role == "evaluation" for seed in best.seeds)
    assert min(seed.number for seed in best.seeds) > max(trial.number for trial in raced)
    seeds = [t.seed for t in run.trials if best.trial.number in (t.number, t.source)]
    assert len(set(seeds)) == len(seeds)
    assert best.val["hm"] == statistics.fmean(seed.best("hm").val["hm"] for seed in best.seeds)


def test_a_higher_budget_extends_and_a_lower_one_changes_nothing(plan):
    first = drive(plan("run", 6))
    assert results(drive(plan("run", 3))) == results(first)
    longer = drive(plan("run", 14))
    assert 0.95 * 14 <= cost(longer).spent <= 14
    assert len(longer.search_trials) > len(first.search_trials) and winner(longer).has_fresh_seeds
    for before, after in zip(first.trials, longer.trials, strict=False):
        assert after.evaluations[: len(before.evaluations)] == before.evaluations


def test_an_extension_races_its_new_leaders(plan):
    drive(plan("run", 20, "method=random"))
    run = drive(plan("run", 40, "method=random"))
    raced = {trial.source for trial in run.trials if trial.role != "evaluation"}
    assert {trial.number for trial in leaderboard(run)[:2]} <= raced
    assert len(winner(run).seeds) >= 4 and 0.95 * 40 <= cost(run).spent <= 40


def test_a_trial_retried_after_the_race_ends_and_leaves_no_checkpoint(plan):
    timed(plan("run", 6), fault=lambda trial: trial.number == 2 and "failed")
    with resume.open_for_launch(plan("run", 6)) as opened:
        resume.requeue_trials(opened, [opened.run.trials[2]])
    run = drive(plan("run", 6))
    assert run.trials[2].state == "pruned" and not run.trials[2].checkpoint
    assert not unfinished_count(run)


def test_the_race_stands_when_no_held_out_seed_scores(plan):
    def fault(trial):
        lucky = trial.source == leaderboard(journal.read_run(wanted.folder))[0].number
        return (trial.role == "evaluation" or lucky) and "diverged"

    wanted = plan("run", 8, "finalists.top=2", "finalists.seeds=1")
    run = timed(wanted, fault=lambda trial: trial.source is not None and fault(trial))
    assert winner(run).trial.number == run.decision.winner != leaderboard(run)[0].number


def test_max_hours_shrinks_the_final_with_the_search(plan):
    run = timed(plan("run", 200, "max_hours=0.01", "method=random"))
    assert winner(run).has_fresh_seeds and 36 <= 3600 * run.hours <= 36 * 1.5


def test_a_promotion_with_no_checkpoint_has_time_to_catch_up(plan):
    with resume.open_for_launch(plan("run", 5, "faults.timeout_minutes=1")) as opened:
        opened.add_trial(Trial(0, {}, evaluations=[Evaluation(1, SCORES, seconds=600)]))
        coordinator = Coordinator(opened, open_store(opened.run), SILENT)
        assert coordinator.timeout_seconds(0) > 600 + 60


def test_a_small_space_is_trained_whole_and_the_rest_goes_to_seeds(plan):
    run = drive(plan("run", 30, "lr=0.001"))
    assert [trial.state for trial in run.search_trials] == ["complete"] * 3
    assert len(winner(run).seeds) > 3 and cost(run).spent <= 30


def test_a_warm_start_reuses_the_seeds_that_are_trained(plan):
    old = drive(plan("old", 20, "lr=0.001"))

    def prefill(run):
        assert "finalists' seeds" in warm_start(run, read_warm_start_source(old.folder))

    new = drive(plan("new", 20, "lr=0.001"), prefill=prefill)
    carried = [trial for trial in new.trials if trial.origin and trial.source is not None]
    assert len(carried) == len(old.trials) - 3
    trained = [(tuple(trial.params.values()), trial.seed) for trial in new.trials]
    assert len(set(trained)) == len(trained)
    assert all(open_store(new).is_intact(seed.model) for seed in winner(new).seeds)


def test_a_run_may_change_from_a_count_to_a_budget_and_back(plan):
    counted = drive(plan("run", None, "run_cap=3", "finalists.top=0"))
    budgeted = drive(plan("run", 8))
    assert cost(counted).spent < 0.95 * 8 <= cost(budgeted).spent <= 8
    more = len(budgeted.search_trials) + 2
    assert len(drive(plan("run", None, f"run_cap={more}")).search_trials) == more


@pytest.mark.parametrize("workers", [1, 4])
def test_without_a_budget_one_in_eta_goes_on_at_each_rung(plan, workers):
    run = drive(plan("run", None, "run_cap=33", "finalists.top=0"), workers=workers)
    reached = [sum(t.epochs >= epoch for t in run.trials[1:]) for epoch in (1, 2, 4, 6)]
    assert reached == [32, 16, 8, 4]


def test_without_a_budget_the_winner_is_measured_on_seeds_that_no_choice_saw(plan):
    run = drive(plan("run", None, "run_cap=12"))
    best, raced = winner(run), [t for t in run.trials if t.role == "selection"]
    assert [trial.source for trial in raced] == [trial.number for trial in leaderboard(run)[:3]]
    assert len(best.seeds) == len(default_configuration(run).seeds) == 5
    assert best.is_unbiased and all(seed.role == "evaluation" for seed in best.seeds)


def test_a_worker_that_would_wait_trains_the_priors_seeds(plan):
    run = drive(plan("run", None, "run_cap=12"), workers=4)
    raced = [t.number for t in run.trials if t.role == "selection"]
    early = [t.source for t in run.trials[: max(raced)] if t.role == "evaluation"]
    assert set(early) == {0} and len(default_configuration(run).seeds) == 5


def test_without_a_budget_a_survivor_runs_to_the_end_though_most_trials_diverge(plan):
    def fault(trial):
        return trial.number > 1 and "diverged"

    run = timed(plan("run", None, "run_cap=17", "finalists.top=0"), fault)
    assert [trial.state for trial in run.trials[:3]] == ["complete", "complete", "diverged"]


def test_without_a_budget_retried_trials_are_promoted_and_race(plan):
    wanted = plan("run", None, "run_cap=3", "finalists.seeds=1")
    timed(wanted, fault=lambda trial: trial.source is None and trial.number > 0 and "failed")
    with resume.open_for_launch(wanted) as opened:
        resume.requeue_trials(opened, opened.run.trials[1:3])
    run = drive(wanted)
    assert "complete" in {trial.state for trial in run.trials[1:3]}
    assert {t.source for t in run.trials[3:] if t.role != "evaluation"} == {0, 1, 2}


def test_a_run_cap_that_adds_no_trial_leaves_an_old_runs_winner_alone(plan):
    wanted = plan("run", None, "lr=0.001", "run_cap=64", "finalists.top=0")
    first = drive(wanted)
    with resume.open_for_launch(
        wanted
    ) as opened:  # as formats 1 and 2 could decide, but no race would
        opened.run.decision = old = replace(first.decision, winner=leaderboard(first)[-1].number)
        opened.save_run()
    assert drive(plan("run", None, "lr=0.001", "run_cap=3", "finalists.top=0")).decision == old


def test_a_lone_configuration_is_trained_once_on_each_seed_and_all_at_once(plan):
    def lone(seeds):
        return plan("run", None, "run_cap=1", "seed=7", f"finalists.seeds={seeds}")

    assert [t.state for t in drive(lone(3), reports=1, workers=8).trials] == ["running"] * 3
    for count in 3, 4:
        run = drive(lone(count))
        assert [trial.seed for trial in run.trials] == list(range(7, 7 + count))
        assert len(winner(run).seeds) == count and summarize(run)["interval"]


def timed(wanted, fault=lambda trial: None):
    """One launch with one worker, whose clock runs as the made-up trainings say."""
    with resume.open_for_launch(wanted) as opened:
        opened.add_launch(Launch(now := time.time(), now, "", {}, ""))
        store = open_store(opened.run)
        coordinator = Coordinator(opened, store, SILENT)
        while job := coordinator.next_job():
            if state := fault(opened.run.trials[job.trial]):
                coordinator.record(job.trial, StepReport(state, message="made up"))
                continue
            for outcome in work(job, store):
                opened.touch_launch(opened.run.launches[-1].seen + outcome.evaluation.seconds)
                if not coordinator.record(job.trial, outcome) or coordinator.is_out_of_time():
                    break
            if coordinator.is_out_of_time():
                coordinator.end_at_deadline()
    return journal.read_run(wanted.folder)


def test_a_budget_in_wall_time_is_kept(plan):
    run = timed(plan("run", "1m"))
    assert 47 <= 3600 * run.hours <= 54 and winner(run).has_fresh_seeds  # the rest is the export's
    assert cost(run).budget == pytest.approx(9, rel=0.05)
    assert results(timed(plan("run", "1m"))) == results(run)


def test_a_budget_in_wall_time_outlives_priors_that_diverge_at_once(plan):
    run = timed(plan("run", "1m"), fault=lambda trial: trial.number == 0 and "diverged")
    assert winner(run) and 3600 * run.hours >= 45


def test_too_little_time_gives_a_model_all_the_same_and_more_time_goes_on_with_it(plan):
    short = timed(plan("run", "4s"))
    assert 3600 * short.hours <= 4 and not unfinished_count(short) and winner(short).trial.model
    assert "3 of 6 epochs" in str(cautions(SearchResult(short))[0])
    longer = timed(plan("run", "30s"))
    assert longer.trials[0].state == "complete" and not longer.trials[0].repeated
    assert longer.trials[0].evaluations[:3] == short.trials[0].evaluations and not cautions(
        SearchResult(longer)
    )


def curve(number, scores, state):
    points = [Evaluation(e, {"hm": hm, "auc_exact": 0}) for e, hm in enumerate(scores, start=1)]
    return Trial(number, {"epochs": 6}, state=state, evaluations=points)


def test_a_score_that_stands_still_is_promoted_last(plan):
    flat, moving = curve(1, [0.5] * 4, "pruned"), curve(2, [0.4, 0.41, 0.39, 0.42], "pruned")
    flat.until = moving.until = 4.0
    run = replace(plan("run", 5), trials=[curve(0, [0.1] * 6, "complete"), flat, moving])
    assert PromotionAsha(run).next_step(remaining=1.1, max_new_trials=0).move == AshaMove(
        moving, None
    )


def test_a_large_budget_does_without_the_first_pause(plan):
    ladder = PromotionAsha(plan("run", 5))
    (few, some), (many, all_of_them) = (ladder.rung_sizes(money, 2000) for money in (10, 80))
    assert some < few[1] < few[0] and all_of_them == many[1] >= many[0] - 2


def test_a_slow_starter_gets_a_second_chance(plan):
    ahead, rising = curve(1, [0.5, 0.5], "paused"), curve(2, [0.2, 0.45], "pruned")
    ahead.until = rising.until = 2.0
    run = replace(plan("run", 5), trials=[curve(0, [0.1] * 6, "complete"), ahead, rising])
    assert PromotionAsha(run).next_step(remaining=1.1, max_new_trials=0).move == AshaMove(
        rising, 4.0
    )


@pytest.mark.parametrize(
    ("scores", "warned"),
    [
        ([0.3, 0.4, 0.5, 0.6, 0.6, 0.6], []),
        ([0.1, 0.4, 0.5, 0.6, 0.6, 0.6], ["by epoch 1, when all were still at chance"]),
        ([0.3, 0.4, 0.5, 0.6, 0.7, 0.8], ["still improving at its last epoch, 6"]),
    ],
)
def test_blind_cuts_and_an_unfinished_winner_are_warned_of(plan, scores, warned):
    trials = [curve(0, scores, "complete"), curve(1, [0.09], "pruned")]
    trials[1].until = 1.0
    found = search_warnings(replace(plan("run", 2), trials=trials, chance=0.08))
    assert len(found) == len(warned)
    assert all(part in text for part, text in zip(warned, found, strict=True))
