"""The commands that set runs side by side: `compare`, `ablate` and `splits`."""

from pathlib import Path
from typing import Annotated

import typer

from search.cli.options import (
    Address,
    Column,
    Data,
    Encoding,
    Missing,
    Out,
    Overrides,
    Separator,
    TrustCode,
    invocation_of,
    read_overrides,
)
from search.errors import SearchError

Seeds = Annotated[int, typer.Option(metavar="N", min=1, help="Trainings of each configuration.")]
BaseSpace = Annotated[
    str | None,
    typer.Option("--space", metavar="FILE", help="A space file, or a shipped one; or give --from."),
]
Winner = Annotated[
    Path | None,
    typer.Option("--from", metavar="RUN", help="Start from that search's winner, not the priors."),
]


def compare(
    context: typer.Context,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the table, and new searches.")],
    runs: Annotated[
        list[Path] | None, typer.Argument(metavar="[RUN]...", help="Searches that exist.")
    ] = None,
    space: Annotated[
        str | None, typer.Option(metavar="FILE", help="A space file, or a shipped one.")
    ] = None,
    models: Annotated[
        list[str] | None, typer.Option(metavar="A,B,C", help="The models to search in it.")
    ] = None,
    splits: Annotated[
        list[str] | None,
        typer.Option(metavar="U:S,...", help="Ratios such as 2:8,4:6, or tables with a split."),
    ] = None,
    budget: Annotated[
        str | None, typer.Option(metavar="N|TIME", help="Of each search: full trainings, or as 6h.")
    ] = None,
    trials: Annotated[
        int | None, typer.Option(metavar="N", help="So many trials each, in place of a budget.")
    ] = None,
    data: Data = None,
    overrides: Overrides = None,
    address: Address = None,
    test: Annotated[
        bool, typer.Option("--test", help="Test each winner, which its run records.")
    ] = False,
    against: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Differences are from it; else the first.")
    ] = None,
    parallel: Annotated[
        int | None, typer.Option(metavar="N", help="Searches at once on a cluster; 3 by default.")
    ] = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Give failed trials another go.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check and print each search's plan, start nothing.")
    ] = False,
    trust_code: TrustCode = False,
    column: Column = None,
    separator: Separator = None,
    encoding: Encoding = None,
    missing: Missing = None,
) -> None:
    """Search several models at one budget, and write their table. The same command resumes."""
    from search.api.compare import make_comparison
    from search.api.request import SearchRequest
    from search.report.comparison.page import (
        FINAL_MODELS_LEGEND,
        closing_lines,
        final_models_table,
        headline,
        main_table,
        open_table,
    )
    from search.terminal.console import say
    from search.workflows.comparison_grid import listed

    changes = read_overrides(
        overrides, column, separator=separator, encoding=encoding, missing=missing
    )
    shared = SearchRequest(
        invocation_of(context),
        space or "",
        data=data,
        out=out,
        trials=trials,
        overrides=changes,
        address=address,
        test=test,
        retry_failed=retry_failed,
        dry_run=dry_run,
        budget=budget,
    )
    grid = listed(models or ()), listed(splits or ())
    result = make_comparison(shared, runs or (), *grid, against, parallel, trust_code)
    if not dry_run:
        typer.echo(
            f"\n{headline(result)}.\n"
            "For a paper: single models, in percent, mean ± standard error.\n"
        )
        typer.echo(main_table(result).to_markdown())
        if (final := final_models_table(result)).rows:
            typer.echo(f"{FINAL_MODELS_LEGEND}\n\n{final.to_markdown()}")
        if (opened := open_table(result)).rows:
            typer.echo(f"In the open world:\n\n{opened.to_markdown()}")
        say(*closing_lines(result, out))
    if failed := [entry.name for entry in result.entries if entry.failed]:
        raise SearchError(
            f"{', '.join(failed)} failed; the causes are above. The other models are kept, and the "
            "same command tries these again."
        )


def ablate(
    context: typer.Context,
    source: BaseSpace = None,
    data: Data = None,
    out: Out = None,
    overrides: Overrides = None,
    table: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="2, 3, baselines or variants; 2 and 3 by default."),
    ] = None,
    row: Annotated[
        list[str] | None,
        typer.Option(metavar="'KEY=VALUE ...'", help="A row of your own, beside the base."),
    ] = None,
    seeds: Seeds = 5,
    winner_of: Winner = None,
    address: Address = None,
    trust_code: TrustCode = False,
    column: Column = None,
    separator: Separator = None,
    encoding: Encoding = None,
    missing: Missing = None,
) -> None:
    """Train and test the paper's ablations over seeds. The same command again resumes."""
    from search.api import ablation
    from search.api.request import SearchRequest

    changes = read_overrides(
        overrides, column, separator=separator, encoding=encoding, missing=missing
    )
    request = SearchRequest(
        invocation_of(context), source or "", data, out, overrides=changes, address=address
    )
    ablation.ablate(
        ablation.AblationRequest(request, seeds, winner_of, trust_code), table or (), row or ()
    )


def splits(
    context: typer.Context,
    source: BaseSpace = None,
    data: Data = None,
    out: Out = None,
    overrides: Overrides = None,
    ratio: Annotated[
        list[str] | None,
        typer.Option(metavar="U:S", help="Such as 4:6, or a table with a split; six by default."),
    ] = None,
    seeds: Seeds = 5,
    winner_of: Winner = None,
    address: Address = None,
    trust_code: TrustCode = False,
    column: Column = None,
    separator: Separator = None,
    encoding: Encoding = None,
    missing: Missing = None,
) -> None:
    """Train and test one configuration on several splits, and draw the paper's Figure 4."""
    from search.api import ablation
    from search.api.request import SearchRequest

    changes = read_overrides(
        overrides, column, separator=separator, encoding=encoding, missing=missing
    )
    request = SearchRequest(
        invocation_of(context), source or "", data, out, overrides=changes, address=address
    )
    ablation.splits(ablation.AblationRequest(request, seeds, winner_of, trust_code), ratio or ())
