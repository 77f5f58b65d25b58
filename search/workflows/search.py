"""The `search` command opens the run, trains its trials, exports the final model and may test."""

import time
from dataclasses import dataclass
from pathlib import Path

from protoprop.data import Dataset
from protoprop.training.named_files import file_digests
from search.cluster.requirements import variants_naming_files
from search.cluster.workers import open_workers
from search.errors import SearchError
from search.state.invocation import Invocation
from search.state.journal import Journal
from search.state.ranking import winner
from search.state.records import Run
from search.state.result import SearchResult
from search.workflows import resume
from search.workflows.checks import check_backbones
from search.workflows.launch import Display, launch


@dataclass(frozen=True)
class LaunchOptions:
    """These options apply to one launch of a search, and are no part of its space.

    Args:
        invocation: The command, which the journal records as the way to resume the run.
        started: When the command began, in Unix seconds. A budget in wall time counts from there.
        address: The address of a Ray cluster to train on, if one was given.
        test: Whether to run the final test afterwards, unless the result has been tested already.
        warm_start: The folder of an earlier search whose results a new run begins with.
        retry_failed: Whether to queue the trials that have failed again.
    """

    invocation: Invocation
    started: float
    address: str | None = None
    test: bool = False
    warm_start: Path | None = None
    retry_failed: bool = False


def search(
    wanted: Run, dataset: Dataset, options: LaunchOptions, display: Display
) -> tuple[Run, str | None]:
    """Start, resume or extend a search, and return when it has ended.

    It holds the lock of the run's folder throughout, and writes the journal, the final model, the
    tables and the report there.

    Args:
        wanted: The run that the user asks for, from `resume.new_run`. If its folder holds this
            search already, that is resumed with the new budget.
        dataset: The run's data.
        options: The options of this launch.
        display: Where progress is shown.

    Returns:
        The run as its journal has it, and the path of its page in MLflow's UI, or None if MLflow
        cannot be reached.

    Raises:
        InputError: The folder holds another search or is in use, or a backbone cannot be built.
        SearchError: The search cannot go on, or no trial gave a result.
    """
    check_backbones(wanted.space)
    wanted.digests = file_digests(variants_naming_files(wanted.space), dataset.vocabulary)

    def prefill(run: Run) -> None:
        from search.workflows.warm_start import read_warm_start_source, warm_start

        if options.warm_start:
            display.notify(warm_start(run, read_warm_start_source(options.warm_start)))

    with resume.open_for_launch(wanted, prefill) as journal:
        run = journal.run
        ended = sum(trial.finished for trial in run.trials if trial.origin is None)
        if ended:
            display.notify(f"Resuming {run.folder}: {ended} trials have ended, and are kept.")
        if options.warm_start and run.launches:
            display.notify("--warm-start only begins a search, and this one has begun.")
        resume.check_store(run)
        resume.warn_if_test_images_changed(run, dataset, display.notify)
        if options.retry_failed:
            resume.requeue_trials(
                journal, [trial for trial in run.trials if trial.state == "failed"]
            )
        resume.retrain_lost_models(journal, display.notify)
        mlflow_page = launch(
            journal,
            dataset,
            invocation=options.invocation,
            started=options.started,
            address=options.address,
            display=display,
            conclude=lambda complete: _write_results(journal, dataset, options, display, complete),
        )
    if winner(run) is None:
        last = run.trials[-1]
        raise SearchError(f"no trial gave a result. Trial {last.number} {last.state}: {last.error}")
    return run, mlflow_page


def _write_results(
    journal: Journal, dataset: Dataset, options: LaunchOptions, display: Display, complete: bool
) -> None:
    """Export the final model, test it if asked and the launch is complete, and write the report."""
    from search.results.export import export_final_model
    from search.results.publish import publish

    run = journal.run
    try:
        with open_workers(run, options.address, display.notify) as workers:
            export_final_model(journal, dataset, workers)
            # The export counts towards a budget in wall time, and the test does not.
            journal.touch_launch(time.time())
            # Running the same command again must not be another use of the test set.
            if complete and options.test and winner(run) and not SearchResult(run).test:
                from search.results.final_test import run_test

                run_test(journal, workers=workers)
    finally:
        publish(run)
