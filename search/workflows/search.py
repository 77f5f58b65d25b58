"""The `search` command's workflow: check, open the run, launch, export, and test if asked."""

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
    invocation: Invocation
    started: float
    address: str | None = None
    test: bool = False
    warm_start: Path | None = None
    retry_failed: bool = False


def search(
    wanted: Run, dataset: Dataset, options: LaunchOptions, display: Display
) -> tuple[Run, str | None]:
    """Starts, resumes or extends the search. Returns it, and its page in MLflow."""
    check_backbones(wanted.space)
    wanted.digests = file_digests(variants_naming_files(wanted.space), dataset.vocabulary)

    def prefill(run: Run) -> None:
        from search.workflows.warm_start import read_source, warm_start

        if options.warm_start:
            display.notify(warm_start(run, read_source(options.warm_start)))

    with resume.open_run(wanted, prefill) as journal:
        run = journal.run
        if ended := sum(trial.finished for trial in run.trials if trial.origin is None):
            display.notify(f"Resuming {run.folder}: {ended} trials have ended, and are kept.")
        if options.warm_start and run.launches:
            display.notify("--warm-start only begins a search, and this one has begun.")
        resume.check_store(run)
        resume.note_changed_test_images(run, dataset, display.notify)
        if options.retry_failed:
            resume.reopen(journal, [trial for trial in run.trials if trial.state == "failed"])
        resume.retrain_lost_models(journal, display.notify)
        page = launch(
            journal,
            dataset,
            options.invocation,
            options.started,
            options.address,
            display,
            lambda ended: _conclude(journal, dataset, options, display, ended),
        )
    if winner(run) is None:
        last = run.trials[-1]
        raise SearchError(f"no trial gave a result. Trial {last.number} {last.state}: {last.error}")
    return run, page


def _conclude(
    journal: Journal, dataset: Dataset, options: LaunchOptions, display: Display, ended: bool
) -> None:
    from search.results.export import export_winner
    from search.results.publish import publish

    run = journal.run
    try:
        with open_workers(run, options.address, display.notify) as workers:
            export_winner(journal, dataset, workers)
            journal.touch_launch(time.time())  # the export is on the budget, and the test is not
            # Running the same command again is not another look at the test set.
            if ended and options.test and winner(run) and not SearchResult(run).test:
                from search.results.final_test import run_test

                run_test(journal, workers=workers)
    finally:
        publish(run)
