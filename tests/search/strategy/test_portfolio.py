"""The shipped `custom` on a real journal and store, with made-up scores, times and workers."""

import heapq
import itertools
import random
import sys
from dataclasses import replace

import pytest

from search.engine.coordinator import Coordinator
from search.engine.jobs import StepReport
from search.report.notices import cautions
from search.space import load_space
from search.state import journal
from search.state.cost import cost
from search.state.model_sources import made_from
from search.state.ranking import unfinished_count, winner
from search.state.records import Evaluation, Launch, Run, Trial
from search.state.result import SearchResult
from search.state.store import new_file_name, open_store
from search.state.warnings import search_warnings
from search.strategy.pricing import Pricing
from search.workflows import resume
from tests.search.commands import results
from tests.search.engine.test_coordinator import SILENT

SIGLIP, BASE = "google/siglip-base-patch16-224", "facebook/dinov2-base"
# Millions of parameters, and how good the backbone is.
BACKBONES = {
    "facebook/dinov2-small": (22, 0.5),
    "microsoft/resnet-50": (24, 0.4),
    "microsoft/resnet-18": (11, 0.3),
    SIGLIP: (93, 0.45),
    BASE: (87, 0.7),
    "timm/mobilenetv3_large_100.ra_in1k": (4, 0.2),
}
SMALL, LARGE = (700, 350), (23_000, 3200)
GAIN_OF_FINE_TUNING = 0.0
FEATURE_PARTS = 16


@pytest.fixture
def plan(tmp_path):
    def make(budget, *overrides, images=SMALL, name="run"):
        overrides = "method=random", "precision=float32", *overrides
        space = load_space("custom", overrides, data="builtin:shapes", budget=budget)
        sizes = {name: size * 10**6 for name, (size, _) in BACKBONES.items()}
        folder = tmp_path / name
        return Run(folder, name, space, "made up", "", (5.0,), backbone_sizes=sizes, images=images)

    return make


def steps(job, run, store, slowness, parts_left, head_slowness):
    """A worker's outcomes, each after so many seconds. Workers share the work on features."""
    estimate = Pricing(run).estimate(job.params, job.sample)
    estimated_seconds = 0
    for _ in parts_left.setdefault(estimate.feature_set, iter(range(FEATURE_PARTS))):
        estimated_seconds += estimate.feature_seconds / FEATURE_PARTS
        yield slowness * estimate.feature_seconds / FEATURE_PARTS, None
    if estimated_seconds:
        seconds = slowness * estimated_seconds
        images = round(1000 * estimated_seconds / estimate.latency_ms)
        yield 0, StepReport("running", feature_seconds=seconds, feature_images=images)
    last = job.params["epochs"]
    epochs = [*range(5, int(last), 5), last] if run.space.takes_steps(job.params) else [last]
    for before, epoch in list(itertools.pairwise([0.0, *epochs]))[job.recorded :]:
        luck = random.Random(f"{job.params} {job.seed} {epoch}").random() / 20
        score, seconds = BACKBONES[job.params["backbone"]][1] + luck, estimate.epoch_seconds
        score += GAIN_OF_FINE_TUNING * (estimate.work == "backbone")
        seconds *= slowness * head_slowness(job, run) * (epoch - before)
        evaluation = Evaluation(epoch, {"hm": score, "auc_exact": score}, seconds=seconds)
        state = (
            "complete" if epoch == last else "paused" if epoch >= (job.until or last) else "running"
        )
        checkpoint, model = (store.put(new_file_name(job.trial, kind), b"") for kind in "cm")
        yield seconds, StepReport(state, evaluation, checkpoint, model)


def launch(wanted, workers=1, slowness=1.0, reports=-1, head_slowness=lambda job, run: 1):
    with resume.open_for_launch(wanted) as opened:
        run, store, parts_left, events = opened.run, open_store(opened.run), {}, []
        opened.add_launch(Launch(0, 0, "", {}, "", workers))
        coordinator = Coordinator(opened, store, SILENT)

        def schedule(number, stream):
            seconds, outcome = next(stream)
            heapq.heappush(events, (run.launches[-1].seen + seconds, number, outcome, stream))

        while reports and not coordinator.is_out_of_time():
            while len(events) < workers and (job := coordinator.next_job()):
                coordinator.record_start(job.trial)
                run.trials[job.trial].started = run.launches[-1].seen
                schedule(job.trial, steps(job, run, store, slowness, parts_left, head_slowness))
            if not events:
                break
            while run.launches[-1].seen < events[0][0] and not coordinator.is_out_of_time():
                now = run.launches[-1].seen
                run.launches[-1].seen = min(now * 1.02 + 1, events[0][0])
            if not coordinator.is_out_of_time():
                _, number, outcome, stream = heapq.heappop(events)
                reports -= bool(outcome and outcome.evaluation)
                if outcome is None or coordinator.record(number, outcome):
                    schedule(number, stream)
        opened.touch_launch(run.launches[-1].seen)
        if coordinator.is_out_of_time():
            coordinator.end_at_deadline()
    return journal.read_run(wanted.folder)


def backbones(run, role="portfolio"):
    return [trial.params["backbone"] for trial in run.trials if trial.role == role]


def test_features_are_charged_once_and_a_dear_backbone_only_where_it_fits(plan):
    run = launch(plan(16))
    assert 0.9 * 16 <= cost(run).spent <= 16 and not unfinished_count(run)
    assert BASE not in backbones(run) and SIGLIP not in backbones(run)
    charges = [trial.features for trial in run.trials[:5]]
    assert charges[3] > 3 and charges[:3] + charges[4:] == [0] * 4
    assert any(trial.role == "search" for trial in run.trials[1:]), "the sampler has its share"


def test_a_search_with_a_portfolio_resumes_to_the_same_result(plan):
    whole, rng = launch(plan(14, name="whole")), random.Random(0)
    while unfinished_count(run := launch(plan(14), reports=rng.randint(3, 12))):
        pass
    assert results(run) == results(whole) and cost(run) == cost(whole)


def test_a_larger_budget_fine_tunes_the_best_backbone(plan):
    run = launch(plan(100_000, "run_cap=24", "finalists.top=0"))
    tuned = [trial.params for trial in run.trials if trial.params["tuned_blocks"]]
    assert tuned and {params["backbone"] for params in tuned} == {BASE}


def test_a_poor_backbone_is_not_fine_tuned_for_being_the_only_affordable_one(plan):
    run = launch(plan(40, "run_cap=22", "finalists.top=0"))
    tuned = [trial for trial in run.trials if trial.entry and trial.params["tuned_blocks"]]
    assert any("mobilenet" in name for name in backbones(run))
    assert not any("mobilenet" in trial.params["backbone"] for trial in tuned)


def test_the_worse_of_two_backbones_is_not_probed_for_fine_tuning(plan):
    run = launch(plan("10m", "run_cap=22", images=(5000, 3000)), workers=2, slowness=0.8)
    assert any("mobilenet" in name for name in backbones(run))
    assert not any("mobilenet" in trial.params["backbone"] for trial in fine_tunings(run))


def test_what_a_flag_fixes_holds_for_the_whole_portfolio(plan):
    run = launch(plan(None, "run_cap=6", "finalists.top=0", "tuned_blocks=2", f"backbone={SIGLIP}"))
    assert {(t.params["backbone"], t.params["tuned_blocks"]) for t in run.trials} == {(SIGLIP, 2)}
    assert len({tuple(trial.params.items()) for trial in run.trials}) == 6


def test_nothing_is_spent_on_a_backbone_that_the_limits_rule_out(plan):
    run = launch(plan(None, "run_cap=14", "finalists.top=0", "limits.size_mb=50"))
    assert {BACKBONES[trial.params["backbone"]][0] for trial in run.trials[1:]} == {4, 11}
    assert winner(run).params["backbone"] == "microsoft/resnet-18"


def test_dear_backbones_are_probed_on_a_sample_and_the_best_is_paid_for(plan):
    run = launch(plan(75, "run_cap=22", images=LARGE))
    assert {SIGLIP, BASE} <= set(backbones(run, "probe"))
    assert BASE in backbones(run) and SIGLIP not in backbones(run)
    assert cost(run).spent <= 75 and winner(run).params["backbone"] == BASE


def test_no_features_are_bought_and_nothing_builds_on_the_best_before_the_probes_have_chosen(plan):
    run = launch(plan(80, "run_cap=24", images=LARGE), workers=4)
    probes = [trial for trial in run.trials if trial.role == "probe"]
    chosen = next(trial for trial in run.trials[probes[0].number :] if trial.role == "portfolio")
    meanwhile = [trial for trial in run.trials[1 : chosen.number] if trial.role == "search"]
    assert meanwhile and not any(trial.features or trial.rate > 1 for trial in meanwhile)
    assert chosen.params["backbone"] == BASE and chosen.state == "complete"
    entries = [trial.entry for trial in run.trials[: chosen.number] if trial.entry]
    assert not any("base" in run.space.portfolio[entry] for entry in entries)


def complete_repeats(run, role):
    return sum(trial.state == "complete" for trial in run.repeats(run.decision.winner, role))


def test_a_winner_whose_head_is_slower_than_its_estimate_gets_the_trainings_planned(plan):
    def head_slowness(job, run):
        return 3 if job.params["backbone"] == BASE else 1

    wanted = plan("10m", "model=protoprop", "image_size=112", "tuned_blocks=null")
    run = launch(replace(wanted, rungs=()), head_slowness=head_slowness)
    assert winner(run).params["backbone"] == BASE
    assert complete_repeats(run, "fold") == 3 and complete_repeats(run, "evaluation") >= 4


def test_where_the_deadline_cuts_the_winners_trainings_the_folds_go_before_its_third_seed(plan):
    def head_slowness(job, run):
        return 1.8 if run.decision else 1

    one_backbone = "backbone=facebook/dinov2-small", "image_size=112", "tuned_blocks=null"
    wanted = plan("6m", "model=protoprop", *one_backbone)
    run = launch(replace(wanted, rungs=()), head_slowness=head_slowness)
    assert complete_repeats(run, "fold") >= 2 and complete_repeats(run, "evaluation") == 2


@pytest.mark.parametrize("slowness", [0.3, 3])
@pytest.mark.parametrize(("seconds", "images"), [(90, SMALL), (300, SMALL), (120, LARGE)])
def test_a_budget_in_time_holds_and_ends_with_a_model(plan, seconds, images, slowness):
    run = launch(plan(f"{seconds}s", "run_cap=30", images=images), workers=2, slowness=slowness)
    assert 3600 * run.hours <= seconds - 5 and not unfinished_count(run)
    assert all(seed.model for seed in winner(run).seeds)


def test_a_machine_too_slow_for_the_default_trains_a_small_backbone_on_all_images_first(plan):
    run = launch(plan("90s", "run_cap=30", images=(1300, 350)), slowness=4)
    assert "mobilenet" in run.trials[1].params["backbone"] and not backbones(run, "probe")
    assert not run.trials[0].evaluations and winner(run).trial.is_search_trial
    assert 3600 * run.hours <= 90 and not unfinished_count(run)


def test_trials_that_the_deadline_stopped_are_not_said_to_be_at_chance(plan):
    run = launch(replace(plan("2m", images=LARGE), chance=0.01), slowness=2)
    assert run.trials[0].state == "pruned" and not search_warnings(run)


def test_where_not_all_images_fit_the_model_learns_from_a_sample_until_there_is_more_time(plan):
    run = launch(plan("2m", images=LARGE), slowness=2)
    assert winner(run).trial.role == "probe" and "of the 23,000 training" in str(
        cautions(SearchResult(run))[0]
    )
    longer = launch(plan("2h", "run_cap=3", images=LARGE), slowness=2)
    assert longer.trials[0].state == "complete" and winner(longer).trial.is_search_trial


@pytest.mark.parametrize("workers", [1, 2, 8])
def test_a_training_that_is_longer_than_the_budget_gets_the_time_that_there_is(plan, workers):
    run = launch(plan("30m", "tuned_blocks=3", "model=crm", images=(2500, 500)), workers, 1.2)
    assert (
        3600 * run.hours > 1000 and winner(run).trial.is_search_trial and not unfinished_count(run)
    )


def test_a_search_that_the_deadline_cut_is_the_same_when_it_is_run_again(plan):
    wanted = plan("150s", "checkpoints.keep=1", "run_cap=30")
    first = launch(wanted, workers=4, slowness=3)
    again = launch(wanted, workers=4, slowness=3)
    assert (made_from(again), again.decision) == (made_from(first), first.decision)


def fine_tunings(run):
    return [trial for trial in run.trials if trial.params["tuned_blocks"] and trial.rate > 1]


def test_the_search_goes_on_when_a_fine_tuning_leads_and_its_repeats_end_in_time(plan, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "GAIN_OF_FINE_TUNING", 0.5)
    run = launch(plan("2h", "run_cap=60"), workers=2, slowness=0.5)
    repeats = [trial for trial in fine_tunings(run) if trial.is_finalist]
    assert winner(run).params["tuned_blocks"] and len(run.search_trials) == 60
    assert repeats and all(trial.state == "complete" for trial in repeats)


def test_many_workers_start_no_fine_tuning_that_none_could_finish(plan):
    run = launch(plan("10m", "run_cap=90"), workers=32, slowness=0.5)
    assert fine_tunings(run)
    assert all(trial.epochs >= 4 for trial in fine_tunings(run))


def test_the_sampler_fine_tunes_only_the_leading_backbones(plan):
    run = launch(plan(100_000, "run_cap=50", "finalists.top=0"))
    sampled = [trial for trial in fine_tunings(run) if trial.role == "search"]
    assert sampled and {trial.params["backbone"] for trial in sampled} <= {
        BASE,
        "facebook/dinov2-small",
    }


def test_a_fine_tuning_is_not_timed_by_the_epochs_of_the_heads(plan):
    with resume.open_for_launch(plan(None, images=LARGE)) as opened:
        run, pricing = opened.run, Pricing(opened.run)
        for tuned_blocks in None, 3:
            params = run.space.complete({"tuned_blocks": tuned_blocks})
            opened.add_trial(pricing.assign_price(Trial(0, params)))
        coordinator = Coordinator(opened, open_store(run), SILENT)
        coordinator.record_start(coordinator.next_job().trial)
        seconds = 5 * pricing.estimate_trial(run.trials[0]).epoch_seconds
        evaluation = Evaluation(5, {"hm": 0.5, "auc_exact": 0.5}, seconds=seconds)
        coordinator.record(0, StepReport("running", evaluation))
        first_report = 2 * pricing.estimate_trial(run.trials[1]).epoch_seconds
        assert coordinator.timeout_seconds(0) < first_report < coordinator.timeout_seconds(1) / 5


def test_a_method_that_cannot_fine_tune_keeps_its_cached_features_beside_those_that_do(plan):
    run = plan(10, "tuned_blocks=2")
    work = [
        Pricing(run).estimate(run.space.complete({"model": m})).work for m in ("additive", "crm")
    ]
    assert work == ["head", "backbone"]
