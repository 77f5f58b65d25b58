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
    Overrides,
    RetryFailed,
    Separator,
    TrustCode,
    invocation_of,
    read_overrides,
)
from search.errors import SearchError

Seeds = Annotated[
    int, typer.Option(metavar="N", min=1, help="How many times each configuration is trained.")
]
BaseSpace = Annotated[
    str | None,
    typer.Option(
        "--space",
        metavar="FILE",
        help="A space file or the name of a shipped space, whose default configuration is the "
        "base. It is not needed with --from.",
    ),
]
WinnerOf = Annotated[
    Path | None,
    typer.Option(
        "--from",
        metavar="RUN",
        help="Take this search's winner as the base, on its data and split. That run records the "
        "use of its test set.",
    ),
]


def compare(
    context: typer.Context,
    out: Annotated[
        Path,
        typer.Option(
            metavar="DIR",
            help="The folder for the tables, the charts and the page. New searches go to "
            "DIR/SPLIT/MODEL.",
        ),
    ],
    runs: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[RUN]...",
            help="The folders of searches that exist, in place of --space and --models.",
        ),
    ] = None,
    space: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="A space file or the name of a shipped space, for new searches."
        ),
    ] = None,
    models: Annotated[
        list[str] | None,
        typer.Option(
            metavar="A,B,C",
            help="The models to search: built-in methods, your own as FILE.py:Class, or variants "
            "from the space's models section.",
        ),
    ] = None,
    splits: Annotated[
        list[str] | None,
        typer.Option(
            metavar="U:S,...",
            help="The splits to search each model on: ratios of unseen to seen pairs such as "
            "2:8,4:6, or tables that each hold a split. By default the data is used as it is.",
        ),
    ] = None,
    budget: Annotated[
        str | None,
        typer.Option(
            metavar="N|TIME",
            help="All that each search may spend: a number of full trainings, or a wall time such "
            "as 6h. The default is the space's.",
        ),
    ] = None,
    trials: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Run up to this many trials in each search, in place of the space's budget.",
        ),
    ] = None,
    data: Data = None,
    overrides: Overrides = None,
    address: Address = None,
    test: Annotated[
        bool,
        typer.Option(
            "--test",
            help="Test each winner that has not been tested. Its run records that use of the test "
            "set.",
        ),
    ] = False,
    against: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL",
            help="The model from which differences are taken. The default is the first.",
        ),
    ] = None,
    parallel: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="How many searches run at once on a cluster. The default is 3, or 1 with a "
            "budget in wall time.",
        ),
    ] = None,
    retry_failed: RetryFailed = False,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Check every search and print its plan. Start none."),
    ] = False,
    trust_code: TrustCode = False,
    column: Column = None,
    separator: Separator = None,
    encoding: Encoding = None,
    missing: Missing = None,
) -> None:
    """Compare several models in one table, with tests of their differences.

    Give the folders of searches that exist, or give --space and --models to
    search each model at the same budget first. The same command resumes.
    """
    from search.api.compare import make_comparison
    from search.api.request import SearchRequest
    from search.report.comparison.page import (
        FINAL_MODELS_LEGEND,
        closing_lines,
        comparison_headline,
        final_models_table,
        main_table,
        open_world_table,
    )
    from search.terminal.console import say
    from search.workflows.comparison_grid import split_at_commas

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
    comparison = make_comparison(
        shared,
        runs=runs or (),
        models=split_at_commas(models or ()),
        splits=split_at_commas(splits or ()),
        against=against,
        parallel=parallel,
        trust_code=trust_code,
    )
    if not dry_run:
        typer.echo(
            f"\n{comparison_headline(comparison)}.\n"
            "For a paper: single models, in percent, mean ± standard error.\n"
        )
        typer.echo(main_table(comparison).to_markdown())
        final_models = final_models_table(comparison)
        if final_models.rows:
            typer.echo(f"{FINAL_MODELS_LEGEND}\n\n{final_models.to_markdown()}")
        open_world = open_world_table(comparison)
        if open_world.rows:
            typer.echo(f"In the open world:\n\n{open_world.to_markdown()}")
        say(*closing_lines(comparison, out))
    failed = [entry.name for entry in comparison.entries if entry.failed]
    if failed:
        raise SearchError(
            f"{', '.join(failed)} failed; the causes are above. The other models are kept, and the "
            "same command tries these again."
        )


def ablate(
    context: typer.Context,
    source: BaseSpace = None,
    data: Data = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="The folder for the tables and each row's run. The default is "
            "runs/NAME-ablation, by the space's name.",
        ),
    ] = None,
    overrides: Overrides = None,
    table: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A table to make: 2 or 3 of the paper, baselines or variants. Can be repeated. "
            "With neither --table nor --row, 2 and 3 are made.",
        ),
    ] = None,
    row: Annotated[
        list[str] | None,
        typer.Option(
            metavar="'KEY=VALUE ...'",
            help="A row of your own, as changes to the base configuration. Can be repeated.",
        ),
    ] = None,
    seeds: Seeds = 5,
    winner_of: WinnerOf = None,
    address: Address = None,
    trust_code: TrustCode = False,
    column: Column = None,
    separator: Separator = None,
    encoding: Encoding = None,
    missing: Missing = None,
) -> None:
    """Train and test the paper's ablations, or your own, over several seeds.

    Each row changes a base configuration, and is trained with no early
    stopping. The rows are tested once all are trained. The same command
    resumes.
    """
    from search.api import ablation
    from search.api.request import SearchRequest

    changes = read_overrides(
        overrides, column, separator=separator, encoding=encoding, missing=missing
    )
    request = SearchRequest(
        invocation_of(context), source or "", data=data, out=out, overrides=changes, address=address
    )
    study = ablation.AblationRequest(request, seeds=seeds, source=winner_of, trust_code=trust_code)
    ablation.ablate(study, table_names=table or (), custom_rows=row or ())


def splits(
    context: typer.Context,
    source: BaseSpace = None,
    data: Data = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="The folder for the figure and each split's run. The default is "
            "runs/NAME-splits, by the space's name.",
        ),
    ] = None,
    overrides: Overrides = None,
    ratio: Annotated[
        list[str] | None,
        typer.Option(
            metavar="U:S",
            help="A split: a ratio of unseen to seen pairs such as 4:6, or a table that holds a "
            "split. Can be repeated. The default is the paper's six, from 2:8 to 7:3.",
        ),
    ] = None,
    seeds: Seeds = 5,
    winner_of: WinnerOf = None,
    address: Address = None,
    trust_code: TrustCode = False,
    column: Column = None,
    separator: Separator = None,
    encoding: Encoding = None,
    missing: Missing = None,
) -> None:
    """Train and test one configuration on several splits, and draw the paper's Figure 4.

    The same command resumes.
    """
    from search.api import ablation
    from search.api.request import SearchRequest

    changes = read_overrides(
        overrides, column, separator=separator, encoding=encoding, missing=missing
    )
    request = SearchRequest(
        invocation_of(context), source or "", data=data, out=out, overrides=changes, address=address
    )
    study = ablation.AblationRequest(request, seeds=seeds, source=winner_of, trust_code=trust_code)
    ablation.splits(study, ratios=ratio or ())
