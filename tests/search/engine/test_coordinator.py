"""The driver's decisions on a real journal and store, with made-up scores in place of workers."""

import random
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from protoprop.support.errors import InputError
from search.engine.coordinator import Coordinator
from search.engine.jobs import StepReport
from search.errors import SearchError
from search.space import load_space
from search.state import journal
from search.state.ranking import leaderboard, unfinished_count, winner
from search.state.records import Evaluation, Launch, Run, TestUse
from search.state.store import new_file_name, open_store, write_launch_marker
from search.strategy.plan import estimate_seconds_left
from search.workflows import resume
from search.workflows.warm_start import read_warm_start_source, warm_start
from tests.search.commands import SPACE, results

SILENT = SimpleNamespace(changed=lambda trial: None, notify=lambda message: None)


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "space.yaml").write_text(SPACE)

    def make(name, *overrides):
        space = load_space(tmp_path / "space.yaml", overrides)
        return Run(tmp_path / name, name, space, "made up", "fingerprint", (1.0, 2.0, 4.0))

    return make


def work(job, store):
    """A worker's outcomes. Scores tie often, as they do with few validation images."""
    best = job.best
    for epoch in range(job.recorded + 1, 7):
        rng = random.Random(f"{job.params} {job.seed} {epoch}")
        val = {"hm": round(rng.random(), 1), "auc_exact": round(rng.random(), 2)}
        evaluation, model = Evaluation(float(epoch), val, seconds=1.0), None
        if evaluation.score("hm") > best:
            best = evaluation.score("hm")
            model = (
                store.put(new_file_name(job.trial, "model"), str(best).encode())
                if best >= job.save_threshold
                else None
            )
        checkpoint = store.put(new_file_name(job.trial, "checkpoint"), b"")
        state = {job.until: "paused", 6: "complete"}.get(epoch, "running")
        if job.fold is None:
            yield StepReport(state, evaluation, checkpoint, model)
        else:
            yield StepReport(state, evaluation, checkpoint, scores=model)


def drive(wanted, reports=None, workers=1, seed=0, prefill=None):
    """One launch, which ends after that many reports. With several workers, some die."""
    rng, active = random.Random(seed), {}
    with resume.open_for_launch(wanted, prefill) as opened:
        store = open_store(opened.run)
        coordinator = Coordinator(opened, store, SILENT)
        while reports != 0:
            while len(active) < workers and (job := coordinator.next_job()):
                coordinator.record_start(job.trial)
                active[job.trial] = work(job, store)
            if not active:
                break
            number = rng.choice(list(active))
            if workers > 1 and rng.random() < 0.1:
                coordinator.record_lost_worker(number, "killed")
                del active[number]
            elif not coordinator.record(number, next(active[number])):
                del active[number]
            reports = reports and reports - 1
    return journal.read_run(wanted.folder)


FINALISTS = "finalists.top=2", "finalists.seeds=2"


@pytest.mark.parametrize("seed", range(2))
def test_stopping_anywhere_changes_no_decision(plan, seed):
    rng = random.Random(seed)
    whole = drive(plan("whole", "run_cap=14", f"seed={seed}", *FINALISTS))
    for _ in range(6):
        drive(plan("pieces", "run_cap=14", f"seed={seed}", *FINALISTS), reports=rng.randint(1, 9))
    pieces = drive(plan("pieces", "run_cap=14", f"seed={seed}", *FINALISTS))
    assert results(pieces) == results(whole)


@pytest.mark.parametrize("seed", range(3))
def test_the_leaders_best_weights_are_kept_and_no_others(plan, seed):
    wanted = plan("run", "run_cap=16", f"seed={seed}", *FINALISTS)
    drive(wanted, reports=25, workers=4, seed=seed)
    run = drive(wanted, workers=4, seed=seed)
    store, kept = (
        open_store(run),
        [*leaderboard(run)[:2], run.trials[0], *(t for t in run.trials if t.role == "evaluation")],
    )
    assert len(run.search_trials) == 16
    assert set(store.names()) == {trial.model.name for trial in kept}
    for trial in kept:
        assert store.get(trial.model).decode() == str(trial.best("hm").score("hm"))


def test_an_extension_keeps_every_result_and_trains_no_seed_twice(plan):
    first = drive(plan("run", *FINALISTS))
    second = drive(plan("run", "run_cap=20", *FINALISTS))
    for before, after in zip(first.trials, second.trials, strict=False):
        assert after.evaluations[: len(before.evaluations)] == before.evaluations
    seeds = [(trial.source, trial.seed) for trial in second.trials if trial.source is not None]
    assert len(seeds) == len(set(seeds)) and len(second.search_trials) == 20
    assert {t.number for t in leaderboard(second)[:2]} <= {source for source, _ in seeds}


def test_a_winner_whose_weights_were_not_kept_gets_them_back(plan):
    wanted = plan("run", "run_cap=12", "checkpoints.keep=1")
    last = leaderboard(drive(wanted))[-1]
    with resume.open_for_launch(wanted) as opened:
        opened.run.decision = replace(opened.run.decision, winner=last.number)
        opened.save_run()
        assert last.model is None and resume.retrain_lost_models(opened, SILENT.notify)
    (seed,) = winner(drive(wanted)).seeds
    assert seed.number == last.number and seed.model


def test_computing_features_is_not_timed_as_a_hang(plan):
    with resume.open_for_launch(plan("run", "faults.timeout_minutes=1")) as opened:
        coordinator = Coordinator(opened, open_store(opened.run), SILENT)
        coordinator.record_start(coordinator.next_job().trial)
        assert coordinator.record(0, StepReport("caching"))
        assert coordinator.timeout_seconds(0) >= 12 * 3600
        assert coordinator.record(0, StepReport("running"))
        assert coordinator.timeout_seconds(0) == 60


def test_a_resume_refuses_other_weights_and_allows_a_default_to_be_spelled_out(plan):
    first = drive(replace(plan("run", "run_cap=2"), digests={"weights net.pt": "aa"}))
    with pytest.raises(InputError, match=r"weights net.pt: was aa, is now bb"):
        drive(replace(plan("run"), digests={"weights net.pt": "bb"}))
    assert results(drive(plan("run", "run_cap=2", "graph_layers=2"))) == results(first)
    with pytest.raises(InputError, match=r"graph_layers: was {value: 2}, is now {value: 3}"):
        drive(plan("run", "graph_layers=3"))


def test_spent_hours_start_no_new_trial_but_finish_those_begun(plan):
    wanted = plan("run", "max_hours=1")
    drive(wanted, reports=2)
    with resume.open_for_launch(wanted) as opened:
        opened.add_launch(Launch(0, 3600, "", {}, ""))
    assert [trial.state for trial in drive(wanted).trials] == ["complete"]
    assert len(drive(plan("run", "max_hours=2")).trials) == 6


def test_a_worker_that_keeps_dying_fails_its_trial_until_the_user_retries(plan):
    wanted = plan("run", "faults.retries=1", "run_cap=1")
    drive(wanted, reports=2)
    with resume.open_for_launch(wanted) as opened:
        coordinator = Coordinator(opened, open_store(opened.run), SILENT)
        while job := coordinator.next_job():
            coordinator.record_lost_worker(job.trial, "killed")
        assert (opened.run.trials[0].state, opened.run.trials[0].workers_lost) == ("failed", 2)
        resume.requeue_trials(opened, opened.run.trials)
    assert results(drive(wanted)) == results(drive(plan("other", "run_cap=1")))


def test_a_warm_start_adopts_only_what_the_new_search_would_have_got(plan):
    old = drive(plan("old", "run_cap=10"))

    def start(wanted):
        return drive(wanted, reports=0, prefill=lambda run: warm_start(run, old))

    narrower = start(plan("narrower", "lambda_hsic=[1, 10]"))
    inside = [trial.params for trial in old.trials if trial.params["lambda_hsic"]]
    assert [trial.params for trial in narrower.trials if trial.origin] == inside

    moved = start(replace(plan("moved"), fingerprint="other data"))
    assert not any(trial.evaluations for trial in moved.trials)
    assert moved.trials[0].params == moved.space.default_params()
    assert leaderboard(old)[0].params in [trial.params for trial in moved.trials]


def test_a_journal_of_a_later_format_or_a_damaged_one_is_refused_untouched(plan):
    path = drive(plan("run", "run_cap=1")).folder / journal.FILE
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 99")
    for cause in ("Upgrade", "cannot be read"):
        before = path.read_bytes()
        with pytest.raises(InputError, match=cause):
            drive(plan("run"))
        assert path.read_bytes() == before
        path.write_bytes(b"not a database" * 100)


def test_files_that_are_not_the_searchs_are_never_deleted_or_replaced(plan):
    wanted = plan("run", "run_cap=2")
    (wanted.folder / "checkpoints").mkdir(parents=True)
    (mine := wanted.folder / "checkpoints" / "trial-1.pth").write_text("mine")
    (wanted.folder / "best").mkdir()
    with pytest.raises(InputError, match="has a best that a run would replace"):
        drive(wanted)
    (wanted.folder / "best").rmdir()
    drive(wanted)
    assert mine.read_text() == "mine"


def test_a_store_that_is_not_mounted_is_not_taken_for_lost_work(plan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = drive(plan("run", "run_cap=1", "checkpoints.storage=nfs"))
    monkeypatch.chdir(run.folder)
    resume.check_store(run)
    (tmp_path / "nfs").rename(tmp_path / "unmounted")
    with pytest.raises(SearchError, match="Mount or restore it"):
        resume.check_store(run)


def test_a_retried_trial_gets_its_best_weights_back(plan):
    wanted = plan("run", "run_cap=2", "early_terminate.type=none")
    drive(replace(wanted, rungs=()), reports=11)
    with resume.open_for_launch(wanted) as opened:
        Coordinator(opened, open_store(opened.run), SILENT).fail(1, "broken")
        resume.requeue_trials(opened, opened.run.trials[1:])
    run = drive(wanted)
    retried = run.trials[1]
    assert open_store(run).get(retried.model).decode() == str(retried.best("hm").score("hm"))


def test_a_search_is_undecided_until_its_finalists_have_run(plan):
    run = drive(plan("run", "run_cap=2", *FINALISTS), reports=12)
    assert all(trial.finished for trial in run.trials)
    assert unfinished_count(run) and not winner(run).is_unbiased


def test_a_warm_start_keeps_the_test_record_and_distrusts_other_rungs(plan):
    old = drive(plan("old", "run_cap=10"))
    old.tests.append(TestUse(0, 10, 0, {}, {}))
    wanted = replace(plan("new"), rungs=())
    run = drive(wanted, reports=0, prefill=lambda run: warm_start(run, old))
    assert run.earlier_test_uses == 1
    assert "pruned" in {trial.state for trial in old.trials} - {t.state for t in run.trials}


@pytest.mark.parametrize("seed", range(4))
def test_a_trial_that_is_trained_again_gets_as_far_as_it_had(plan, seed):
    wanted = plan("run", "run_cap=24", f"seed={seed}")
    before = drive(wanted)
    with resume.open_for_launch(wanted) as opened:
        for trial in opened.run.trials:
            if trial.state == "complete":
                opened.restart_trial(trial)
    assert results(drive(wanted)) == results(before)


def test_a_copy_is_refused_once_the_original_has_gone_on_in_their_shared_store(plan, tmp_path):
    wanted = plan("run", "run_cap=1", f"checkpoints.storage={tmp_path / 'nfs'}")
    shutil.copytree(drive(wanted).folder, tmp_path / "copy")
    resume.check_store(copy := journal.read_run(tmp_path / "copy"))
    with resume.open_for_launch(wanted) as opened:
        opened.add_launch(Launch(1, 1, "", {}, ""))
        write_launch_marker(opened.run)
    resume.check_store(journal.read_run(wanted.folder))
    with pytest.raises(InputError, match="another copy of this run has gone on"):
        resume.check_store(copy)


def test_a_store_that_cannot_be_listed_is_bad_input(plan, tmp_path):
    with pytest.raises(InputError, match=r"checkpoints.storage: cannot use"):
        resume.check_store(plan("run", f"checkpoints.storage={tmp_path / ('x' * 300)}"))


def test_an_ablation_is_no_warm_start(plan):
    with resume.open_for_launch(replace(plan("study"), kind="ablation")) as opened:
        folder = opened.run.folder
    with pytest.raises(InputError, match="it is an ablation"):
        read_warm_start_source(folder)


def test_the_time_left_stays_within_max_hours(plan):
    run = drive(plan("run", "run_cap=100000", "max_hours=1"), reports=6)
    run.launches.append(Launch(0, 1800, "", {}, ""))
    assert estimate_seconds_left(run) == 1800
