"""`ablate` and `splits`: comparisons in which each search has one configuration, and is tested."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from protoprop.data.splits.unseen_pairs import unseen_percent
from protoprop.settings.plugins import Plugin, require_trust
from protoprop.support.errors import InputError
from search import cluster
from search.api.request import SearchRequest, load_request_space
from search.api.runs import SearchRun
from search.api.search_queue import (
    choose_parallelism,
    error_message_of,
    lock_comparison,
    run_searches,
)
from search.errors import SearchError
from search.report.comparison.entries import Comparison, ComparisonEntry
from search.report.comparison.page import closing_lines, write_comparison
from search.results.publish import record_test_use
from search.space import Space
from search.state import journal
from search.terminal.console import say
from search.workflows.ablations.plan import (
    AblationPlan,
    inherited_space_keys,
    reference_run,
    winning_overrides,
)
from search.workflows.ablations.results import (
    RATIOS,
    draw_figure4,
    paper_table,
    write_ablation_json,
)
from search.workflows.ablations.rows import AblationRow, choose_tables, model_title
from search.workflows.checks import check_backbones
from search.workflows.comparison_grid import (
    ComparisonCell,
    folder_names,
    is_table,
    split_at_commas,
    split_changes,
)


@dataclass(frozen=True)
class AblationRequest:
    """What `ablate` or `splits` was asked to do.

    Args:
        request: The space, the data, the folder and the cluster, as for a search. Its `space` may
            be empty if `source` is given.
        seeds: How many times each configuration is trained.
        source: The search whose winner is the base configuration, as `--from` names it. With None
            the base is the space's default configuration.
        trust_code: Whether the code of a method that `source` holds may run.
    """

    request: SearchRequest
    seeds: int
    source: Path | None
    trust_code: bool

    def load_base(self, kind: str, fallback_data: str | None = None) -> tuple[Space, Path]:
        """Load the space whose default configuration is the base, and choose the output folder.

        Args:
            kind: "ablation" or "splits", which ends the name of the default folder.
            fallback_data: The data to use if the request names none.

        Returns:
            The space and the folder. The space has the defaults of the rows that the folder holds
            already, or else those of `source`.

        Raises:
            InputError: There is neither a space nor a `source` with a winner, or `source` holds
                code that is not trusted.
        """
        request = replace(self.request, data=self.request.data or fallback_data)
        plugins: Sequence[Plugin] = ()
        if self.source:
            run = journal.read_run(self.source)
            plugins = run.space.plugins
            require_trust([plugin.name for plugin in plugins], self.trust_code, run.folder)
            overrides = [*winning_overrides(run), *request.overrides]
            request = replace(
                request, space=request.space or inherited_space_keys(run), overrides=overrides
            )
        elif not request.space:
            raise InputError("nothing to start from. Give --space, or --from with a finished run.")
        space = load_request_space(request, plugins=plugins)
        folder = request.out or cluster.default_runs_folder() / f"{space.name}-{kind}"
        earlier_run = reference_run(folder, self.source)
        return load_request_space(request, like=earlier_run, quiet=True, plugins=plugins), folder


def ablate(study: AblationRequest, table_names: Sequence[str], custom_rows: Sequence[str]) -> None:
    """Train and test each row of the ablation tables, and print and write the tables.

    The same call resumes, and trains only what the folder lacks.

    Args:
        study: The base configuration, the seeds and the folder.
        table_names: Any of "2", "3", "baselines" and "variants". With none and no `custom_rows`,
            the paper's Tables 2 and 3 are made.
        custom_rows: Further rows, each as changes to the base such as "lr=1e-3 epochs=20".

    Raises:
        InputError: The space, the data, a table's name or a row is wrong.
        SearchError: Some seeds gave no result. The tables have been written all the same.
    """
    base, folder = study.load_base("ablation")
    tables = choose_tables(table_names, custom_rows, base, say)
    plan = AblationPlan(base, study.seeds, folder, source=study.source)
    cells = {row.label: plan.add(row) for rows in tables.values() for row in rows}
    entries = _train_and_test(study, [plan], folder)
    for name, rows in tables.items():
        table = paper_table([replace(entries[cells[row.label]], model=row.label) for row in rows])
        table.save(folder, name)
        say(f"\n{name}: percent, mean ± standard error\n\n{table.to_markdown()}")
    say(f"These tables are in {folder}, as Markdown, LaTeX and CSV.")
    # Every table has the base already, so adding it again only looks up the name of its row.
    base_name = plan.add(AblationRow("Base")).model
    _write_and_check(study, list(entries.values()), base_name, folder)


def splits(study: AblationRequest, ratios: Sequence[str]) -> None:
    """Train and test the base configuration on several splits, and draw the paper's Figure 4.

    The same call resumes, and trains only what the folder lacks.

    Args:
        study: The base configuration, the seeds and the folder.
        ratios: The splits, each as unseen:seen pairs such as "4:6", or as the path of a table
            that holds a split. With none, the paper's six ratios are used.

    Raises:
        InputError: The space, the data or a split is wrong.
        SearchError: Some seeds gave no result. The figure has been written all the same.
    """
    names = split_at_commas(ratios) or list(RATIOS)
    first_table = next(filter(is_table, names), None)
    base, folder = study.load_base("splits", fallback_data=first_table)
    row = AblationRow(model_title(base.default_params()))
    data_changes = {name: split_changes(base.data, name, "--ratio") for name in names}
    names.sort(key=lambda name: 0 if is_table(name) else unseen_percent(name))
    plans = []
    for name, subfolder in folder_names(names, "--ratio").items():
        space = base.model_copy(update={"data": replace(base.data, **data_changes[name])})
        plan = AblationPlan(space, study.seeds, folder / subfolder, name, study.source)
        plan.add(row)
        plans.append(plan)
    entries = list(_train_and_test(study, plans, folder).values())

    table = paper_table(entries, "Split" if any(map(is_table, names)) else "Unseen:seen")
    table.save(folder, "figure4")
    are_predefined_splits = all("split" in changes for changes in data_changes.values())
    draw_figure4(entries, folder, are_predefined_splits)
    say(f"\n{table.to_markdown()}\nFigure: {folder / 'figure4.png'}")
    _write_and_check(study, entries, row.label, folder)


def _train_and_test(
    study: AblationRequest, plans: Sequence[AblationPlan], folder: Path
) -> dict[ComparisonCell, ComparisonEntry]:
    """Train every row, and only then test those that have not been tested."""
    check_backbones(next(iter(plans[0].searches.values())))
    shared = replace(study.request, retry_failed=True, experiment=folder.resolve().name)
    searches = {
        cell: replace(shared, space=space, like=plan.like.folder if plan.like else None)
        for plan in plans
        for cell, space in plan.searches.items()
    }
    with lock_comparison(folder):
        for plan in plans:
            plan.adopt_old_format_seeds()
        parallel = choose_parallelism(None, shared.address)
        with closing(run_searches(searches, parallel, progress=True)) as outcomes:
            problems = dict(outcomes)
        for plan in plans:
            untested_cells = plan.untested()
            if untested_cells and study.source:
                _record_test_use(study.source, plan.data.fingerprint)
            for cell in untested_cells:
                problems[cell] = error_message_of(SearchRun(cell.folder, trust_code=True).test)
            write_ablation_json(plan)
    return {cell: cell.entry(problems[cell]) for cell in searches}


def _record_test_use(source: Path, fingerprint: str) -> None:
    """Record in the search that gave the base, if it has this data, that its test set is used."""
    if journal.read_run(source).fingerprint == fingerprint:
        with journal.locked(source):
            record_test_use(source)


def _write_and_check(
    study: AblationRequest, entries: list[ComparisonEntry], against: str, folder: Path
) -> None:
    """Write the comparison's files, and then raise `SearchError` if any row lacks a seed."""
    comparison = Comparison(entries, against, testing=True)
    write_comparison(comparison, folder)
    say(*closing_lines(comparison, folder))
    incomplete = [
        entry.name for entry in entries if not entry.test or len(entry.test.seeds) < study.seeds
    ]
    if incomplete:
        raise SearchError(
            f"some seeds gave no result, for: {'; '.join(incomplete)}. The causes are above. The "
            "same command tries the failed ones again."
        )
