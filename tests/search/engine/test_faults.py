"""Faults, each on a real driver."""

import json
import os
import shlex
import signal
import socket
import subprocess

import pytest

from tests.search import gates
from tests.search.commands import ROOT, finish, mlflow_runs, results, sets

ONE_GATED_TRIAL = "--trials", 1, *sets(gates.MODEL)
IMPOSSIBLE_WIDTH, OVERFLOWING_WIDTH = 2**40, 2**62
# Our own widths have limits. This one shows only in a trial, not in the check before the search.
GREEDY = """
import sys

class Greedy(MyMethod):
    class Options:
        compose: str = 'sum'
        sharpness: float = 10.0
        lambda_overlap: float = 0.1
        width: int = 512

    def build(self):
        super().build()
        if "search.engine.trial_runner" in sys.modules:
            torch.empty(self.settings.width, 16)
"""


@pytest.fixture
def gate(on_ray):
    gates.write_method(on_ray.folder)
    return gates.Gate(on_ray.folder)


def greedy(workspace, width):
    source = (ROOT / "examples" / "own_method.py").read_text()
    (workspace.folder / "greedy.py").write_text(source + GREEDY)
    return "model=greedy.py:Greedy", f"width={width}"


def test_divergence_exceptions_and_lack_of_memory_each_cost_one_trial(workspace):
    output = workspace.search(
        *sets(
            "method=grid",
            "epochs=2",
            "lambda_hsic=0",
            "lr={values: [1e-3, 1e30], prior: 1e-3}",
            *greedy(workspace, [512, IMPOSSIBLE_WIDTH, OVERFLOWING_WIDTH]),
            "run_cap=50",
        )
    )
    trials = {(t.params["lr"], t.params["width"]): t for t in workspace.read().trials}
    assert trials[1e-3, 512].state == "complete"
    assert (trials[1e30, 512].state, trials[1e30, 512].evaluations) == ("diverged", [])
    assert "out of memory. Lower batch_size" in trials[1e-3, IMPOSSIBLE_WIDTH].error
    broken = trials[1e-3, OVERFLOWING_WIDTH]
    log = workspace.run / "logs" / f"trial-{broken.number}.log"
    assert (broken.state, broken.workers_lost) == ("failed", 0)
    assert log.read_text().count("Traceback") == 1
    assert str(log.relative_to(workspace.folder)) in output
    assert "after 6 trials: every configuration has been tried" in output


@pytest.mark.slow
def test_a_search_whose_first_trials_all_fail_stops_and_can_be_mended(workspace):
    output = workspace.search(*sets(*greedy(workspace, IMPOSSIBLE_WIDTH)), status=1)
    assert "the first 3 trials all failed" in output
    assert "out of memory" in output.splitlines()[-1]
    assert (workspace.run / "report.html").exists()
    workspace.search("--trials", 1)
    assert [trial.state for trial in workspace.read().trials] == ["complete"]


@pytest.mark.slow
def test_a_killed_worker_is_retried_and_a_hung_one_times_out(on_ray, gate):
    gate.close_after(2)
    process = on_ray.start_search("--trials", 2, *sets(gates.MODEL, "faults.timeout_minutes=0.3"))
    on_ray.wait_until(process, lambda run: gate.held() and run.trials[0].epochs == 2)
    (killed,) = gate.held()
    gate.close_after(4)
    os.kill(killed, signal.SIGKILL)
    on_ray.wait_until(process, lambda _: gate.held() - {killed})
    gate.remove()  # the second worker stays held, as if it hung

    output = finish(process)
    first, second = on_ray.read().trials
    assert "lost its worker, and goes on from its checkpoint" in output
    assert [e.epoch for e in first.evaluations] == [1, 2, 3, 4]
    assert first.state == "failed"
    assert "timed out" in first.error
    assert second.state in ("complete", "pruned")
    assert not on_ray.leftovers()


@pytest.mark.slow
def test_signals_a_damaged_checkpoint_and_an_absent_mlflow_change_no_result(on_ray, gate):
    on_ray.env["PROTOPROP_EXECUTOR"] = "inline"  # which must give what Ray gives
    with socket.socket() as reserved:  # bound, so that nothing else answers there
        reserved.bind(("127.0.0.1", 0))
        on_ray.env["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        assert "MLflow" in on_ray.search(*ONE_GATED_TRIAL)
    del on_ray.env["MLFLOW_TRACKING_URI"], on_ray.env["PROTOPROP_EXECUTOR"]
    expected = results(on_ray.read())
    on_ray.run.rename(on_ray.folder / "uninterrupted")

    # A terminal sends Ctrl-C to the whole process group, a scheduler SIGTERM to the driver.
    for number, send, epoch in ((signal.SIGINT, os.killpg, 2), (signal.SIGTERM, os.kill, 4)):
        gate.close_after(epoch)
        process = on_ray.start_search(*ONE_GATED_TRIAL)
        on_ray.wait_for_evaluations(process, epoch)
        assert json.loads(on_ray.command("status", on_ray.run, "--json"))["trials"]["running"]
        assert "another process is working on" in on_ray.search(*ONE_GATED_TRIAL, status=2)
        send(process.pid, number)
        assert "Run the same command" in finish(process, 128 + number)
        assert not on_ray.leftovers()
        parents, children = mlflow_runs(on_ray.folder)
        assert {run.info.status for run in parents + children} == {"KILLED"}

    gate.open()
    checkpoint = on_ray.run / "checkpoints" / on_ray.read().trials[0].checkpoint.name
    checkpoint.write_bytes(checkpoint.read_bytes()[:-100] + bytes(100))
    on_ray.env["PROTOPROP_EXECUTOR"] = "inline"
    assert "is damaged" in on_ray.search(*ONE_GATED_TRIAL)
    assert results(on_ray.read()) == expected


@pytest.mark.slow
def test_a_full_disk_stops_the_search_cleanly_and_it_resumes(workspace):
    private = ["unshare", "--map-root-user", "--mount"]
    (workspace.folder / "runs").mkdir()
    mount = "mount -t tmpfs -o size=3m tmpfs runs"
    if subprocess.run([*private, *shlex.split(mount)], cwd=workspace.folder).returncode:
        pytest.skip("needs a mount namespace, for a small disk")
    script = f"""{mount}; "$@"; echo "status $?"; cp -r runs full
        mount -o remount,size=99m runs && "$@" && cp -r runs done"""
    arguments = "search", "--space", "space.yaml", "--trials", 2
    output = finish(workspace.start(*arguments, prefix=[*private, "sh", "-c", script, "sh"]))
    assert "No space left" in output
    assert "status 1" in output
    workspace.run = workspace.folder / "full" / "tiny"
    (stopped,) = workspace.read().trials
    workspace.run = workspace.folder / "done" / "tiny"
    first, second = workspace.read().trials
    assert stopped.state == "running"
    assert stopped.evaluations == first.evaluations[: len(stopped.evaluations)] != []
    assert (first.state, second.finished) == ("complete", True)


WATCHING_THE_ENVIRONMENT = """
import os, sys

def watch(event, arguments):
    ray = sys.modules.get("ray._private.worker")
    if event == "os.putenv" and arguments[0] not in os.environb:
        running = getattr(getattr(ray, "global_worker", None), "node", None) is not None
        print("added", "under" if running else "before", "Ray:", arguments[0].decode())

sys.addaudithook(watch)
from search.cli import main
main()
"""


@pytest.mark.slow
def test_the_driver_adds_no_environment_variable_while_rays_threads_may_read_them(on_ray):
    arguments = "search", "--space", "space.yaml", "--trials", "1", *sets("epochs=1")
    output = finish(on_ray.start(*arguments, entry=("-c", WATCHING_THE_ENVIRONMENT), cold=True))
    assert "added before Ray: RAY_AUTH_TOKEN" in output
    assert not [line for line in output.splitlines() if "added under Ray" in line]
