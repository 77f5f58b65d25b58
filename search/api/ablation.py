"""`ablate` and `splits`: comparisons in which each search has one configuration, and is tested."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from protoprop.data.splits.unseen_pairs import unseen_percent
from protoprop.settings.plugins import Plugin, require_trust
from protoprop.support.errors import InputError
from search import cluster
from search.api.request import SearchRequest, load
from search.api.runs import SearchRun
from search.api.search_queue import at_once, attempt, locked, run_searches
from search.errors import SearchError
from search.report.comparison.entries import Comparison, ComparisonEntry
from search.report.comparison.page import closing_lines, write_comparison
from search.results.publish import count_test_use
from search.space import Space
from search.state import journal
from search.terminal.console import say
from search.workflows.ablations.plan import AblationPlan, followed, keys_of, winning_overrides
from search.workflows.ablations.results import RATIOS, draw_figure4, paper_table, write_seeds
from search.workflows.ablations.rows import AblationRow, choose_tables, model_title
from search.workflows.checks import check_backbones
from search.workflows.comparison_grid import (
    ComparisonCell,
    folder_names,
    is_table,
    listed,
    split_changes,
)


@dataclass(frozen=True)
class AblationRequest:
    """source: the search whose winner is the base, in place of the space's priors."""

    request: SearchRequest
    seeds: int
    source: Path | None
    trust_code: bool

    def base(self, kind: str, data: str | None = None) -> tuple[Space, Path]:
        """Also the folder. data: stands in where the command names none."""
        request = replace(self.request, data=self.request.data or data)
        plugins: Sequence[Plugin] = ()
        if self.source:
            run = journal.read_run(self.source)
            require_trust([p.name for p in run.space.plugins], self.trust_code, run.folder)
            changes, plugins = [*winning_overrides(run), *request.overrides], run.space.plugins
            request = replace(request, space=request.space or keys_of(run), overrides=changes)
        elif not request.space:
            raise InputError("nothing to start from. Give --space, or --from with a finished run.")
        space = load(request, plugins=plugins)
        folder = request.out or cluster.default_runs_folder() / f"{space.name}-{kind}"
        return load(request, followed(folder, self.source), quiet=True, plugins=plugins), folder


def ablate(study: AblationRequest, table_names: Sequence[str], own_rows: Sequence[str]) -> None:
    base, folder = study.base("ablation")
    tables = choose_tables(table_names, own_rows, base, say)
    plan = AblationPlan(base, study.seeds, folder, source=study.source)
    cells = {row.label: plan.add(row) for rows in tables.values() for row in rows}
    entries = _measure(study, [plan], folder)
    for name, rows in tables.items():
        table = paper_table([replace(entries[cells[row.label]], model=row.label) for row in rows])
        table.save(folder, name)
        say(f"\n{name}: percent, mean ± standard error\n\n{table.to_markdown()}")
    say(f"These tables are in {folder}, as Markdown, LaTeX and CSV.")
    _conclude(study, list(entries.values()), plan.add(AblationRow("Base")).model, folder)


def splits(study: AblationRequest, ratios: Sequence[str]) -> None:
    names = listed(ratios) or list(RATIOS)
    base, folder = study.base("splits", next(filter(is_table, names), None))
    row = AblationRow(model_title(base.default_params()))
    changes = {name: split_changes(base.data, name, "--ratio") for name in names}
    names.sort(key=lambda name: 0 if is_table(name) else unseen_percent(name))
    plans = []
    for name, own in folder_names(names, "--ratio").items():
        space = base.model_copy(update={"data": replace(base.data, **changes[name])})
        plans.append(AblationPlan(space, study.seeds, folder / own, name, study.source))
        plans[-1].add(row)
    entries = list(_measure(study, plans, folder).values())
    table = paper_table(entries, "Split" if any(map(is_table, names)) else "Unseen:seen")
    table.save(folder, "figure4")
    draw_figure4(entries, folder, all("split" in change for change in changes.values()))
    say(f"\n{table.to_markdown()}\nFigure: {folder / 'figure4.png'}")
    _conclude(study, entries, row.label, folder)


def _measure(
    study: AblationRequest, plans: Sequence[AblationPlan], folder: Path
) -> dict[ComparisonCell, ComparisonEntry]:
    """Trains every row, and only then tests those that have not been."""
    check_backbones(next(iter(plans[0].searches.values())))
    shared = replace(study.request, retry_failed=True, experiment=folder.resolve().name)
    searches = {
        cell: replace(shared, space=space, like=plan.like.folder if plan.like else None)
        for plan in plans
        for cell, space in plan.searches.items()
    }
    with locked(folder):
        for plan in plans:
            plan.carry_over()
        with closing(run_searches(searches, at_once(None, shared.address), True)) as endings:
            problems = dict(endings)
        for plan in plans:
            if (due := plan.untested()) and study.source:
                _record_use(study.source, plan.data.fingerprint)
            problems |= {c: attempt(SearchRun(c.folder, trust_code=True).test) for c in due}
            write_seeds(plan)
    return {cell: cell.entry(problems[cell]) for cell in searches}


def _record_use(source: Path, fingerprint: str) -> None:
    """The search that gave the base learns that its test set is about to be used."""
    if journal.read_run(source).fingerprint == fingerprint:
        with journal.locked(source):
            count_test_use(source)


def _conclude(
    study: AblationRequest, entries: list[ComparisonEntry], against: str, folder: Path
) -> None:
    write_comparison(comparison := Comparison(entries, against, testing=True), folder)
    say(*closing_lines(comparison, folder))
    if short := [e.name for e in entries if not e.test or len(e.test.seeds) < study.seeds]:
        raise SearchError(
            f"some seeds gave no result, for: {'; '.join(short)}. The causes are above. The same "
            "command tries the failed ones again."
        )
