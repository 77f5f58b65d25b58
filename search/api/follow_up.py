"""The steps that follow a search (test, export, refit and audit), and where they run."""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from protoprop.evaluation.answers import nest_column_metrics
from search.cluster import uses_cluster
from search.cluster.workers import Workers, open_workers
from search.errors import translate_os_errors
from search.state import journal
from search.state.records import Run, TestUse, TrialTest

Result = TypeVar("Result")
# A step takes the run's folder, where its data is now, and the address of a cluster.
Step = Callable[[Path, str | None, str | None], Result]


def run_step(step: Step[Result], run: Run, data: str | None, address: str | None) -> Result:
    """Run one of this module's steps, in this process or, if it uses a cluster, in a subprocess.

    Args:
        step: The step, such as `run_final_test`.
        run: The search.
        data: Where its data is now, or None if that has not moved.
        address: A Ray cluster, or "local" for this machine. With None, a cluster is used if the
            environment names one, or if `cluster_with_gpus` finds one.

    Returns:
        What the step returns.
    """
    address = address or cluster_with_gpus(run)
    work = partial(step, run.folder, data, address)
    return run_with_output_on_stderr(work) if uses_cluster(address) else work()


def run_final_test(folder: Path, data: str | None, address: str | None) -> dict[str, Any]:
    """Test a run, record that use of the test set, and update its summary, report and MLflow.

    Args:
        folder: The run's folder, which is locked meanwhile.
        data: Where its data is now, or None if that has not moved.
        address: The Ray cluster whose workers do the work, if any.

    Returns:
        The winner's test metrics, as fractions.
    """
    from search.results.final_test import run_test

    return _test_and_publish(
        lambda opened, workers: run_test(opened, data, workers), folder, address
    )


def run_trial_test(
    number: int, folder: Path, data: str | None, address: str | None
) -> dict[str, Any]:
    """Test one trial, record that use of the test set, and update the summary, report and MLflow.

    Args:
        number: The trial. If its weights were not kept, it is trained again.
        folder: The run's folder, which is locked meanwhile.
        data: Where its data is now, or None if that has not moved.
        address: The Ray cluster whose workers do the work, if any.

    Returns:
        The trial's test metrics, as fractions.
    """
    from search.workflows.any_trial import test_trial

    def test(opened: journal.Journal, workers: Workers) -> TrialTest:
        return test_trial(opened, number, data, workers, _print_to_stderr)

    return _test_and_publish(test, folder, address)


def _test_and_publish(
    test: Callable[[journal.Journal, Workers], TestUse | TrialTest],
    folder: Path,
    address: str | None,
) -> dict[str, Any]:
    """Run a test under the run's lock, update its summary, report and MLflow, and return it."""
    from search.results.publish import publish
    from search.tracking import sync

    with _lock_run(folder), closing(journal.Journal(folder)) as opened:
        with open_workers(opened.run, address, _print_to_stderr) as workers:
            use = test(opened, workers)
        publish(opened.run)
        # This sets environment variables, which is not safe while Ray is connected.
        sync(opened.run, _print_to_stderr)
    return nest_column_metrics(use.test)


def run_trial_export(number: int, folder: Path, data: str | None, address: str | None) -> Path:
    """Write one trial as a model.

    Args:
        number: The trial. If its weights were not kept, it is trained again.
        folder: The run's folder. It is not locked, so the search may be running meanwhile.
        data: Where its data is now, or None if that has not moved.
        address: The Ray cluster whose workers do the work, if any.

    Returns:
        The model's folder, `trials/N` in the run's.
    """
    from search.workflows.any_trial import export_trial

    run = journal.read_run(folder)
    with translate_os_errors(), open_workers(run, address, _print_to_stderr) as workers:
        return export_trial(run, number, data, workers, _print_to_stderr)


def run_refit(folder: Path, data: str | None, address: str | None) -> Path:
    """Train a run's final model again on every labelled image.

    Args:
        folder: The run's folder, which is locked meanwhile.
        data: Data to use in place of the run's, if any.
        address: The Ray cluster whose workers do the work, if any.

    Returns:
        The new model's folder, `refit/` in the run's.
    """
    from search.workflows.refit import refit

    with _lock_run(folder):
        run = journal.read_run(folder)
        with open_workers(run, address, _print_to_stderr) as workers:
            return refit(run, data, workers, _print_to_stderr)


def run_audit(folder: Path, data: str | None, address: str | None) -> list[dict[str, Any]]:
    """Look for wrong labels in a run's data, and keep the result in its `audit.json`.

    Args:
        folder: The run's folder, which is locked meanwhile.
        data: Where its data is now, or None if that has not moved.
        address: The Ray cluster whose workers do the work, if any.

    Returns:
        A row for each doubtful label, the likeliest to be wrong first.
    """
    from search.workflows.audit import audit

    with _lock_run(folder):
        run = journal.read_run(folder)
        with open_workers(run, address, _print_to_stderr) as workers:
            return audit(run, data, workers, _print_to_stderr).rows


def cluster_with_gpus(run: Run) -> str | None:
    """Look for a cluster to continue on, if a run trained on GPUs and this machine has none.

    In that case it says on standard error where the work will run.

    Args:
        run: The search.

    Returns:
        The address "auto" if this machine is a node of a Ray cluster that has GPUs. None if it is
        not, if no GPU is lacking, or if the environment names a cluster already.
    """
    trained_on_gpus = any(trial.device not in (None, "cpu") for trial in run.trials)
    if uses_cluster(None) or not trained_on_gpus:
        return None
    from protoprop.support.devices import default_device

    if default_device().type == "cuda":
        return None
    from search.cluster.hosts import is_node_of_gpu_cluster

    if run_with_output_on_stderr(partial(is_node_of_gpu_cluster, run.folder / "logs")):
        _print_to_stderr(
            "Using the Ray cluster's GPUs, as this machine has none. --address local would not."
        )
        return "auto"
    _print_to_stderr(
        "This runs on the CPU, though the search trained on GPUs. --address names a cluster."
    )
    return None


def run_with_output_on_stderr(work: Callable[[], Result]) -> Result:
    """Call a function in a subprocess, and print its output on standard error.

    That keeps Ray out of the caller's process, and Ray's messages out of a command's results.

    Args:
        work: The function. It and its result must be picklable.

    Returns:
        What `work` returned.
    """
    from search.api.driver_process import run_in_subprocess

    with redirect_stdout(sys.stderr):
        return run_in_subprocess(work)


@contextmanager
def _lock_run(folder: Path) -> Iterator[None]:
    with translate_os_errors(), journal.locked(folder):
        yield


def _print_to_stderr(message: str) -> None:
    print(message, file=sys.stderr)
