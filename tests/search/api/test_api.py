"""`search.tune` and `search.open_run`, as a program or a notebook uses them."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from ruamel.yaml import YAML

import search
from protoprop import InputError
from search.api.tuning import as_request
from search.workflows.launch import git_commit
from tests.search.commands import ROOT, SPACE, finish, results

FINALISTS = {"finalists.top": 1, "finalists.seeds": 2}


@pytest.fixture
def here(workspace, monkeypatch):
    monkeypatch.chdir(workspace.folder)
    for name in os.environ.keys() - workspace.env.keys():
        monkeypatch.delenv(name)
    for name, value in workspace.env.items():
        monkeypatch.setenv(name, value)
    return workspace


def test_a_dict_tuned_from_a_thread_gives_the_commands_result(here, finished, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["notebook", "--secret"])
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    variables, space = dict(os.environ), YAML(typ="safe").load(SPACE)
    space["parameters"]["lambda_hsic"]["values"] = np.array([0, 1, 10])
    with ThreadPoolExecutor() as pool:
        run = pool.submit(search.tune, space, set=FINALISTS).result()
    assert results(run.read()) == results(finished.read())
    assert "Winner:   trial" in capsys.readouterr().out
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    assert variables == dict(os.environ)
    assert run.read().launches[0].command.startswith("search.tune(space={'name': 'tiny'")


def test_an_open_run_gives_what_its_files_hold(finished):
    run = search.open_run(finished.run)
    for name in "trials", "curves", "finalists":
        assert getattr(run, name).equals(pq.read_table(run.folder / f"{name}.parquet").to_pandas())
    stored = json.loads((run.folder / "summary.json").read_text())
    assert (run.best.params, run.best.val) == (stored["best"]["params"], stored["best"]["val"])
    assert len(run.model().predict(np.zeros((8, 8, 3), np.uint8), top=2)[0]) == 2


def test_a_call_is_recorded_so_that_status_can_offer_it():
    flags = {"out": Path("my runs"), "trials": 2, "budget": None, "test": True}
    request = as_request("tune", Path("s.yaml"), {"epochs": 2}, flags)
    words = "--space s.yaml --out 'my runs' --trials 2 --test --set epochs=2"
    assert (str(request.invocation), request.out) == (f"protoprop search {words}", Path("my runs"))


def test_bad_input_is_raised_in_the_caller(here):
    with pytest.raises(InputError, match="Did you mean 'lambda_hsic'"):
        search.tune("space.yaml", set={"lamda_hsic": 1})
    with pytest.raises(InputError, match="cannot be part of a space"):
        search.tune({"parameters": {"epochs": {"value": print}}})
    with pytest.raises(InputError, match="not a run"):
        search.open_run("nowhere")


def test_a_launch_records_the_commit_and_whether_the_tree_had_changed(here, finished):
    def git(*words):
        identity = "-c", "user.name=a", "-c", "user.email=a@example.org"
        return subprocess.check_output(["git", *identity, *words], text=True).strip()

    git("init", "-q")
    git("add", "space.yaml")
    git("commit", "-qm", "A space")
    (here.folder / "untracked").touch()
    assert vars(git_commit()) == {"commit": git("rev-parse", "HEAD"), "dirty": False}
    (here.folder / "space.yaml").write_text("")
    assert git_commit().dirty
    assert bool(search.open_run(finished.run).summary["git"]) == (ROOT / ".git").exists()


WITH_RAY = """
from pathlib import Path
import ray, search
from search import cluster

with cluster.connect(None, Path("logs")):
    kept = ray.put("mine")
    trials = search.tune("space.yaml", trials=2, set={"epochs": 1}, progress=False).trials
    print(len(trials), ray.get(ray.remote(lambda x: x).remote(kept)))
"""


@pytest.mark.slow
def test_a_script_with_no_main_guard_tunes_and_keeps_its_own_ray(workspace):
    (workspace.folder / "script.py").write_text(WITH_RAY)
    assert finish(workspace.start(entry=["script.py"])).strip() == "2 mine"


@pytest.mark.slow
def test_the_search_ends_with_a_caller_that_is_killed(workspace):
    caller = workspace.start(entry=["-c", "import search; search.tune('space.yaml', trials=500)"])
    workspace.wait_for_evaluations(caller, 1)
    caller.kill()
    caller.communicate()
    assert not workspace.leftovers()


@pytest.mark.slow
def test_a_jupyter_kernel_redraws_one_board_and_resumes_after_an_interrupt(here, finished):
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel()
    messages = []

    def listen(message):
        messages.append(message["msg_type"])
        if messages.count("update_display_data") == 1 and messages[-1] == "update_display_data":
            manager.interrupt_kernel()

    cell = f"import search; search.tune('space.yaml', set={FINALISTS})"
    try:
        replies = [
            client.execute_interactive(cell, output_hook=listen)["content"] for _ in range(2)
        ]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert [reply.get("ename") for reply in replies] == ["KeyboardInterrupt", None]
    assert messages.count("display_data") == 2
    assert results(here.read()) == results(finished.read())


@pytest.mark.slow
def test_the_tour_runs(workspace):
    shutil.copy(ROOT / "examples" / "tour.py", workspace.folder)
    output = finish(workspace.start(entry=["tour.py"]))
    assert "Test HM" in output and "Prediction(attribute='red'" in output
    assert (workspace.folder / "tour" / "curves.png").stat().st_size
