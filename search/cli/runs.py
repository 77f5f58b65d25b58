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
    Budget,
    Column,
    Data,
    Details,
    Encoding,
    Json,
    Missing,
    Moved,
    Out,
    Overrides,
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
    out: Out = None,
    trials: Annotated[
        int | None, typer.Option(metavar="N", help="So many trials, in place of a budget.")
    ] = None,
    overrides: Overrides = None,
    address: Address = None,
    test: Annotated[bool, typer.Option("--test", help="End with the final test.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check space and data, print the plan, start nothing.")
    ] = False,
    warm_start: Annotated[
        Path | None, typer.Option(metavar="OLD_RUN", help="Carry its results into a new search.")
    ] = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Give failed trials another go.")
    ] = False,
    column: Column = None,
    separator: Separator = None,
    encoding: Encoding = None,
    missing: Missing = None,
    budget: Budget = None,
    max_latency_ms: Annotated[
        float | None,
        typer.Option(metavar="MS", help="The final model's most time for an image, on one thread."),
    ] = None,
    max_size_mb: Annotated[
        float | None, typer.Option(metavar="MB", help="The final model's largest size.")
    ] = None,
    tries: Annotated[
        list[str] | None,
        typer.Option(
            "--try",
            metavar="'KEY=VALUE ...'",
            help="Train the default configuration with these changes too, to the end.",
        ),
    ] = None,
) -> None:
    """Search a space. The same command again resumes; a higher --budget extends."""
    started = time.time()  # before the imports, which take seconds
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


def status(folder: RunFolder, as_json: Json = False, details: Details = False) -> None:
    """Show a search's progress and leaderboard, also while it runs."""
    from search.state import journal
    from search.state.ranking import unfinished_count
    from search.state.summary import summarize
    from search.terminal.standings import print_standings

    run = journal.read_run(folder)
    if run.kind == "sweep":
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
    data: Moved = None,
    trust_code: TrustCode = False,
    address: Address = None,
    trial: TrialNumber = None,
    details: Details = False,
) -> None:
    """Test best/, the winner's seeds and the default configuration's. Every use is recorded."""
    from search.api.runs import open_run
    from search.report.notices import cautions, demo
    from search.state.result import SearchResult
    from search.terminal.console import say
    from search.terminal.standings import print_headline, print_test_details, print_trial_test

    opened = open_run(folder, trust_code=trust_code)
    opened.test(data, trial=trial, address=address)
    run = opened.read()
    if trial is not None:
        print_trial_test(run.trial_tests[-1])
    else:
        print_headline(SearchResult(run))
        if details:
            print_test_details(run.tests[-1])
    say(*demo(run), *cautions(SearchResult(run)))
    typer.echo(f"Report: {folder / 'report.html'}")
    if trial is None:
        typer.echo(f"Predictions: {folder / 'test' / 'predictions.parquet'}")


def sweep(
    context: typer.Context,
    folder: RunFolder,
    param: Annotated[str, typer.Option(metavar="NAME", help="The setting to vary.")],
    values: Annotated[
        str | None, typer.Option(metavar="A,B,C", help="Its values; by default the space's.")
    ] = None,
    seeds: Annotated[int, typer.Option(metavar="N", min=1, help="Trainings at each value.")] = 3,
    as_json: Json = False,
    data: Moved = None,
    trust_code: TrustCode = False,
    address: Address = None,
) -> None:
    """Train the winner at each value of one setting, and plot its validation score."""
    from search.api.runs import open_run
    from search.api.sweeping import SweepRequest, run_sweep
    from search.space.document import read_assignment
    from search.terminal.console import drawn, plain_console, say

    open_run(folder).require_trust(trust_code)
    listed = None
    if values is not None:
        _, listed = read_assignment(f"values=[{values.strip('[]')}]", f"--values {values}")
    with redirect_stdout(sys.stderr):
        result = run_sweep(
            folder, SweepRequest(invocation_of(context), param, listed, seeds, data, address)
        )
    if as_json:
        typer.echo(json.dumps(result.records(), indent=2))
        return
    plain_console().print("", drawn(result.table()), "", result.legend, sep="\n")
    say(f"Plot:  {result.folder / 'sweep.png'}, also as .svg and .pdf")
    say(f"Table: {result.folder / 'sweep.md'}, also as .tex and .csv")


def refit(
    folder: RunFolder,
    data: Annotated[
        str | None, typer.Option(metavar="PATH", help="In place of the run's: moved, or grown.")
    ] = None,
    trust_code: TrustCode = False,
    address: Address = None,
) -> None:
    """Train the model of best/ again on every labelled image, into RUN/refit."""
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
        Path | None, typer.Option(metavar="DIR", help="Write here instead of the run's folder.")
    ] = None,
) -> None:
    """Write report.html, with its tables as Markdown, LaTeX and CSV. It needs only the run."""
    from search.api.runs import open_run

    typer.echo(f"Report: {open_run(folder).report(to)}")
