"""The test, the refit and the audit of a finished run, and the choice of where they run."""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from protoprop.evaluation.answers import nested
from search.cluster import uses_cluster
from search.cluster.workers import open_workers
from search.errors import translate_os_errors
from search.state import journal
from search.state.records import Run

Result = TypeVar("Result")
# Takes the run's folder, where its data is now, and the address of a cluster.
Step = Callable[[Path, str | None, str | None], Result]


def run_step(step: Step[Result], run: Run, data: str | None, address: str | None) -> Result:
    """Run one of the steps below: in this process, or from another one if it uses a cluster.

    With no address, a run that trained on GPUs which this machine lacks uses the Ray cluster that
    this machine is a node of, if that has any.
    """
    address = address or cluster_with_gpus(run)
    work = partial(step, run.folder, data, address)
    return in_subprocess(work) if uses_cluster(address) else work()


def run_final_test(folder: Path, data: str | None, address: str | None) -> dict[str, Any]:
    """Test the run, publish the result, and return the winner's metrics."""
    from search.results.final_test import run_test
    from search.results.publish import publish
    from search.tracking import sync

    with _locked(folder), closing(journal.Journal(folder)) as opened:
        with open_workers(opened.run, address, _say) as workers:
            use = run_test(opened, data, workers)
        publish(opened.run)
        sync(opened.run, _say)  # it sets variables, which is not safe while Ray is connected
    return nested(use.test)


def run_trial_test(
    number: int, folder: Path, data: str | None, address: str | None
) -> dict[str, Any]:
    """Test one trial, publish the result, and return its metrics."""
    from search.results.publish import publish
    from search.tracking import sync
    from search.workflows.any_trial import test_trial

    with _locked(folder), closing(journal.Journal(folder)) as opened:
        with open_workers(opened.run, address, _say) as workers:
            use = test_trial(opened, number, data, workers, _say)
        publish(opened.run)
        sync(opened.run, _say)
    return nested(use.test)


def run_trial_export(number: int, folder: Path, data: str | None, address: str | None) -> Path:
    """Write one trial as a model, and return its folder. The search may be running meanwhile."""
    from search.workflows.any_trial import export_trial

    run = journal.read_run(folder)
    with translate_os_errors(), open_workers(run, address, _say) as workers:
        return export_trial(run, number, data, workers, _say)


def run_refit(folder: Path, data: str | None, address: str | None) -> Path:
    """Refit the run's model, and return the new model's folder."""
    from search.workflows.refit import refit

    with _locked(folder):
        run = journal.read_run(folder)
        with open_workers(run, address, _say) as workers:
            return refit(run, data, workers, _say)


def run_audit(folder: Path, data: str | None, address: str | None) -> list[dict[str, Any]]:
    """Audit the run's labels, and return the doubtful ones."""
    from search.workflows.audit import audit

    with _locked(folder):
        run = journal.read_run(folder)
        with open_workers(run, address, _say) as workers:
            return audit(run, data, workers, _say).rows


def cluster_with_gpus(run: Run) -> str | None:
    """Return the address of a cluster with GPUs, if the run had some and this machine has none."""
    trained_on_gpus = {trial.device for trial in run.trials} - {None, "cpu"}
    if uses_cluster(None) or not trained_on_gpus:
        return None
    from protoprop.support.devices import default_device

    if default_device().type == "cuda":
        return None
    from search.cluster.hosts import is_node_of_gpu_cluster

    if in_subprocess(partial(is_node_of_gpu_cluster, run.folder / "logs")):
        _say("Using the Ray cluster's GPUs, as this machine has none. --address local would not.")
        return "auto"
    _say("This runs on the CPU, though the search trained on GPUs. --address names a cluster.")
    return None


def in_subprocess(work: Callable[[], Result]) -> Result:
    """Keep Ray out of the caller's process, and its messages out of a command's results."""
    from search.api.driver_process import run_in_subprocess

    with redirect_stdout(sys.stderr):
        return run_in_subprocess(work)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with translate_os_errors(), journal.locked(folder):
        yield


def _say(message: str) -> None:
    print(message, file=sys.stderr)
