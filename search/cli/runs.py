"""The commands on one run: `search`, `status`, `test`, `sweep`, `refit` and `report`."""

import json
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from search.cli.options import (
    Address,
    Column,
    Data,
    Encoding,
    Json,
    Missing,
    MovedData,
    Overrides,
    RetryFailed,
    RunFolder,
    Separator,
    SpaceFile,
    TrialNumber,
    TrustCode,
    invocation_of,
    read_overrides,
)


def search(
    context: typer.Context,
    source: SpaceFile,
    data: Data = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="RUN", help="The run's folder. The default is runs/NAME, by the space's name."
        ),
    ] = None,
    trials: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Run up to this many search trials, in place of the space's budget."
        ),
    ] = None,
    overrides: Overrides = None,
    address: Address = None,
    test: Annotated[
        bool,
        typer.Option(
            "--test",
            help="End with the final test, unless this very model has had it. The run records "
            "that use of the test set.",
        ),
    ] = False,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run",
            help="Check the space and the data, and print the plan with an estimate of its time "
            "and disk space. Start no search.",
        ),
    ] = False,
    warm_start: Annotated[
        Path | None,
        typer.Option(
            metavar="OLD_RUN",
            help="Start a new search from this run's results. If they are not comparable, its "
            "best configurations are trained first.",
        ),
    ] = None,
    retry_failed: RetryFailed = False,
    column: Column = None,
    separator: Separator = None,
    encoding: Encoding = None,
    missing: Missing = None,
    budget: Annotated[
        str | None,
        typer.Option(
            metavar="N|TIME",
            help="All that the search may spend: a number of full trainings of the default "
            "configuration, or a wall time such as 6h. The default is the space's.",
        ),
    ] = None,
    max_latency_ms: Annotated[
        float | None,
        typer.Option(
            metavar="MS",
            help="The final model's maximum time for one image, in milliseconds on one CPU thread.",
        ),
    ] = None,
    max_size_mb: Annotated[
        float | None,
        typer.Option(metavar="MB", help="The final model's maximum size, in millions of bytes."),
    ] = None,
    tries: Annotated[
        list[str] | None,
        typer.Option(
            "--try",
            metavar="'KEY=VALUE ...'",
            help="Also train the default configuration with these changes, to the end. They may "
            "lie outside the space's ranges. Can be repeated.",
        ),
    ] = None,
) -> None:
    """Search a space for the best settings, and write the final model to RUN/best.

    The same command resumes a search that was stopped. With a higher --budget
    or --trials, it extends one that has finished.
    """
    # A budget in wall time includes the imports below, which take seconds.
    started = time.time()
    from search.api.request import SearchRequest, run_search
    from search.space.changes import read_changes
    from search.space.overrides import as_overrides

    changes = read_overrides(
        overrides, column, separator=separator, encoding=encoding, missing=missing
    )
    limits = {"limits.latency_ms": max_latency_ms, "limits.size_mb": max_size_mb}
    changes += as_overrides({key: limit for key, limit in limits.items() if limit is not None})
    request = SearchRequest(
        invocation_of(context),
        source,
        data=data,
        out=out,
        trials=trials,
        overrides=changes,
        address=address,
        test=test,
        warm_start=warm_start,
        retry_failed=retry_failed,
        dry_run=dry_run,
        budget=budget,
        started=started,
        tries=[read_changes(text, f"--try {text!r}") for text in tries or ()],
    )
    run_search(request)


def status(
    folder: RunFolder,
    as_json: Json = False,
    details: Annotated[
        bool,
        typer.Option(
            "--details",
            help="Also print the tables of the final selection, of each setting's importance and "
            "of the test.",
        ),
    ] = False,
) -> None:
    """Show a search's progress, leaderboard and results, also while it runs.

    For a search that was stopped, it prints the command that resumes it.
    """
    from search.state import journal
    from search.state.ranking import unfinished_count
    from search.state.summary import summarize
    from search.terminal.standings import print_standings

    run = journal.read_run(folder)
    if run.kind == "sweep" and not as_json:
        ended = sum(trial.finished for trial in run.trials)
        typer.echo(f"{ended} of the sweep's {len(run.trials)} trainings have ended.")
        typer.echo(f"To go on with it, or to see its table: {run.resume_command()}")
        return
    if as_json:
        typer.echo(json.dumps(summarize(run), indent=2))
        return
    active = journal.is_active(folder)
    print_standings(run, active, details)
    if not active and run.launches and unfinished_count(run):
        typer.echo(f"It was stopped. To resume it: {run.resume_command()}")


def test(
    folder: RunFolder,
    data: MovedData = None,
    trust_code: TrustCode = False,
    address: Address = None,
    trial: TrialNumber = None,
    details: Annotated[
        bool, typer.Option("--details", help="Also print the tables with the further metrics.")
    ] = False,
) -> None:
    """Score a finished search on the test set. Every use is recorded.

    It scores the final model as predict runs it. For a paper, it also scores
    the seeds of the winner and of the default configuration by the field's
    protocol.
    """
    from search.api.runs import open_run
    from search.report.notices import cautions, demo_notices
    from search.state.result import SearchResult
    from search.terminal.console import say
    from search.terminal.standings import print_headline, print_test_details, print_trial_test

    search_run = open_run(folder, trust_code=trust_code)
    search_run.test(data, trial=trial, address=address)
    run = search_run.read()
    if trial is not None:
        print_trial_test(run.trial_tests[-1])
    else:
        print_headline(SearchResult(run))
        if details:
            print_test_details(run.tests[-1])
    say(*demo_notices(run), *cautions(SearchResult(run)))
    typer.echo(f"Report: {folder / 'report.html'}")
    if trial is None:
        typer.echo(f"Predictions: {folder / 'test' / 'predictions.parquet'}")


def sweep(
    context: typer.Context,
    folder: RunFolder,
    param: Annotated[str, typer.Option(metavar="NAME", help="The setting to vary.")],
    values: Annotated[
        str | None,
        typer.Option(
            metavar="A,B,C",
            help="The setting's values. By default they are those that the space lists, or five "
            "in its range and the winner's own.",
        ),
    ] = None,
    seeds: Annotated[
        int, typer.Option(metavar="N", min=1, help="How many trainings each value gets.")
    ] = 3,
    as_json: Json = False,
    data: MovedData = None,
    trust_code: TrustCode = False,
    address: Address = None,
) -> None:
    """Train the winner at each value of one setting, and plot its validation score.

    The plot and its table go to RUN/sweeps/NAME. The same command resumes.
    """
    from search.api.runs import open_run
    from search.api.sweeping import SweepRequest, run_sweep
    from search.space.document import read_assignment
    from search.terminal.console import plain_console, say, to_rich_table

    open_run(folder).require_trust(trust_code)
    value_list = None
    if values is not None:
        _, value_list = read_assignment(f"values=[{values.strip('[]')}]", f"--values {values}")
    request = SweepRequest(
        invocation_of(context),
        param=param,
        values=value_list,
        seeds=seeds,
        data=data,
        address=address,
    )
    # The progress goes to standard error, so that standard output holds only the result.
    with redirect_stdout(sys.stderr):
        result = run_sweep(folder, request)
    if as_json:
        typer.echo(json.dumps(result.records(), indent=2))
        return
    plain_console().print("", to_rich_table(result.table()), "", result.legend, sep="\n")
    say(f"Plot:  {result.folder / 'sweep.png'}, also as .svg and .pdf")
    say(f"Table: {result.folder / 'sweep.md'}, also as .tex and .csv")


def refit(
    folder: RunFolder,
    data: Annotated[
        str | None,
        typer.Option(
            metavar="PATH", help="The data to train on, if the run's has moved or has grown."
        ),
    ] = None,
    trust_code: TrustCode = False,
    address: Address = None,
) -> None:
    """Train the final model again on every labelled image, into RUN/refit.

    That includes the test images, so none is left to score the new model.
    Quote the test of best/, which stays as it is.
    """
    from search.api.runs import open_run

    open_run(folder, trust_code=trust_code).refit(data, address=address)
    typer.echo(f"Model: {folder / 'refit'}")
    typer.echo(
        "No image is left to score it: quote the test of best/. If few of your images show a new "
        "pair, say so to predict with --new-share."
    )


def report(
    folder: RunFolder,
    to: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The folder to write to. The default is the run's."),
    ] = None,
) -> None:
    """Write report.html, with its tables as Markdown, LaTeX and CSV.

    It needs only the run's folder, and works while the search is running.
    """
    from search.api.runs import open_run

    typer.echo(f"Report: {open_run(folder).report(to)}")
