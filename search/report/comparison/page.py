"""Writing a comparison's files: its JSON, its tables, its charts and its page."""

import base64
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from protoprop.evaluation.answers import nest_column_metrics
from protoprop.support.wording import counted
from search.report.comparison import charts
from search.report.comparison.differences import Difference, clear_leader, differences, family_size
from search.report.comparison.entries import (
    DIFFERENCE_METRICS,
    TABLE_METRICS,
    Comparison,
    ComparisonEntry,
)
from search.report.comparison.notices import notices
from search.report.page import write_page
from search.report.tables import MISSING, Table, metric_cells, write_or_remove
from search.report.text import assignments, duration, metric_name
from search.state.result import SearchResult
from search.state.significance import CONFIDENCE

# This is the version of the format of comparison.json.
FORMAT = 1
PAGE_FILE = "comparison.html"
DATA_FILE = "comparison.json"
FINAL_MODELS_LEGEND = (
    "What predict does: each search's best/, in percent. Its size is in MB, and its latency in ms "
    "for an image on one CPU thread."
)


def write_comparison(comparison: Comparison, folder: Path) -> Path:
    """Write a comparison's JSON, tables, charts and page.

    Tables and charts that an earlier comparison left there, and that this one lacks, are removed.

    Args:
        comparison: The comparison.
        folder: The folder to write to.

    Returns:
        The path of `comparison.html`.
    """
    write_or_remove(folder / DATA_FILE, json.dumps(as_dict(comparison), indent=2) + "\n")
    tables = {
        "comparison": main_table(comparison),
        "comparison-final-models": final_models_table(comparison),
        "comparison-open": open_world_table(comparison),
        "comparison-differences": _difference_table(comparison),
        "comparison-settings": _settings_table(comparison),
    }
    for name, table in tables.items():
        table.save(folder, name)
    runs = comparison.runs
    return write_page(
        folder / PAGE_FILE,
        comparison=comparison,
        headline=comparison_headline(comparison),
        datasets=dict.fromkeys(f"{run.dataset_name} ({run.fingerprint})" for run in runs),
        notices=notices(comparison),
        tables=tables,
        final_models_legend=FINAL_MODELS_LEGEND,
        charts=_save_charts(comparison, folder),
        confidence=f"{CONFIDENCE:.0%}",
        family=counted(family_size(comparison), "comparison"),
        commands=dict.fromkeys(run.launches[-1].command for run in runs if run.launches),
    )


def comparison_headline(comparison: Comparison) -> str:
    """Say which model leads by more than the noise, in the metric of the first search.

    Args:
        comparison: The comparison.

    Returns:
        A title such as "protoprop leads in test HM", with no full stop.
    """
    if not any(map(comparison.final_scores, comparison.splits)):
        return "No model has a final result"
    key = comparison.runs[0].metric
    scored_on = "test" if comparison.scored_on == "test" else "validation"
    metric = f"{scored_on} {metric_name(key)}"
    if len(comparison.models) == 1:
        return f"The {metric} of {comparison.models[0]}"
    leader_by_split = [clear_leader(comparison, split, key) for split in comparison.splits]
    leaders = list(dict.fromkeys(filter(None, leader_by_split)))
    if not leaders:
        return f"No model leads beyond the noise in {metric}"
    if len(leader_by_split) == 1:
        return f"{leaders[0]} leads in {metric}"
    wins = (f"{model} leads on {leader_by_split.count(model)}" for model in leaders)
    return f"{' and '.join(wins)} of {len(leader_by_split)} splits in {metric}"


def closing_lines(comparison: Comparison, folder: Path) -> list[object]:
    """Return what a command prints after a comparison's tables.

    Args:
        comparison: The comparison.
        folder: Where it was written.

    Returns:
        Its notices, and then a line with the path of its page.
    """
    page_line = f"Page: {folder / PAGE_FILE}, with its tables and charts beside it"
    return [*notices(comparison), page_line]


def as_dict(comparison: Comparison) -> dict[str, Any]:
    """Convert a comparison to the content of `comparison.json`.

    Args:
        comparison: The comparison.

    Returns:
        Plain data, with scores as fractions. docs/comparing.md describes the keys.
    """
    return {
        "format": FORMAT,
        "scores": comparison.scored_on,
        "rows": [_entry_as_dict(entry) for entry in comparison.entries],
        "against": comparison.against,
        "comparisons": family_size(comparison),
        "differences": [
            {"model": model, "split": split, "metric": key} | gap._asdict()
            for key in TABLE_METRICS
            for (model, split), gap in differences(comparison, key).items()
        ],
        "notices": list(map(str, notices(comparison))),
    }


def main_table(comparison: Comparison) -> Table:
    """Tabulate the single models' scores and the searches' costs, as in the paper's Table 1.

    Args:
        comparison: The comparison.

    Returns:
        A row for each split and model, in the order given. A score is bold if it is above every
        other on its split by more than the noise.
    """
    rows: list[dict[str, str]] = []
    bold = set()
    for split in comparison.splits:
        leader_by_metric = [clear_leader(comparison, split, key) for key in TABLE_METRICS]
        for entry in comparison.entries:
            if entry.split != split:
                continue
            is_provisional = entry.problem and entry.val
            name = f"{entry.model} (unfinished)" if is_provisional else entry.model
            row = _name_cells(name, split)
            for column, leader in enumerate(leader_by_metric, start=len(row)):
                if leader == entry.model:
                    bold.add((len(rows), column))
            scores = comparison.scores(entry)
            row |= metric_cells(scores.mean if scores else {}, TABLE_METRICS, comparison.scored_on)
            row["Seeds"] = str(len(scores.seeds)) if scores else MISSING
            row["Trainings"] = f"{entry.cost['spent']:.1f}" if entry.cost else MISSING
            row["Compute"] = duration(entry.cost["seconds"]) if entry.cost else MISSING
            rows.append(row)
    return replace(Table.of(rows), bold=frozenset(bold))


def final_models_table(comparison: Comparison) -> Table:
    """Tabulate the scores, size and latency of each search's final model.

    Args:
        comparison: The comparison, which decides between test and validation scores.

    Returns:
        A row for each search whose final model has those scores.
    """
    rows = []
    for entry in comparison.entries:
        model = SearchResult(entry.run).final_model if entry.run else None
        row = _name_cells(entry.model, entry.split)
        if comparison.scored_on == "test" and entry.final_model_scores:
            row |= metric_cells(entry.final_model_scores, ("accuracy", "hm", "auc"), "test")
        elif comparison.scored_on == "val" and model:
            row |= metric_cells(model.val, ("hm", "auc"), "val")
        else:
            continue
        row["Members"] = str(len(model.members)) if model else MISSING
        row["Size"] = f"{model.size_mb:.1f}" if model else MISSING
        row["Latency"] = f"{model.latency_ms:.1f}" if model else MISSING
        rows.append(row)
    return Table.of(rows)


def open_world_table(comparison: Comparison) -> Table:
    """Tabulate the four metrics of `main_table` in the open world, among all possible pairs.

    Args:
        comparison: The comparison.

    Returns:
        A row for each closed-world search whose test also scored the open world.
    """
    rows = []
    for entry in comparison.entries:
        scores = comparison.scores(entry)
        means = scores.mean if scores else {}
        open_means = {key.replace("_open", ""): means[key] for key in means if "_open" in key}
        if open_means:
            cells = metric_cells(open_means, TABLE_METRICS, comparison.scored_on)
            rows.append(_name_cells(entry.model, entry.split) | cells)
    return Table.of(rows)


def _entry_as_dict(entry: ComparisonEntry) -> dict[str, Any]:
    run = entry.run
    return {
        "model": entry.model,
        "split": entry.split,
        "run": str(run.folder.absolute()) if run else None,
        "dataset": {"name": run.dataset_name, "fingerprint": run.fingerprint} if run else None,
        "cost": entry.cost,
        "params": entry.params,
        "seeds": sorted(entry.val.seeds) if entry.val else [],
        "val": nest_column_metrics(entry.val.mean) if entry.val else None,
        "test": nest_column_metrics(entry.test.mean) if entry.test else None,
        "delivered": entry.final_model_scores,
        "error": entry.problem,
    }


def _save_charts(comparison: Comparison, folder: Path) -> dict[str, str]:
    """Write the charts as SVG and PDF, and return each one's SVG in base64 by its name."""
    encoded = {}
    with charts.styled():
        figures = {
            "comparison-scores": charts.score_chart(comparison),
            "comparison-differences": charts.difference_chart(comparison),
        }
        for name, figure in figures.items():
            charts.save(figure, folder, name, ("svg", "pdf"))
            if figure:
                encoded[name] = base64.b64encode((folder / f"{name}.svg").read_bytes()).decode()
    return encoded


def _difference_table(comparison: Comparison) -> Table:
    """Return the reference minus each other model, in bold where that exceeds the noise."""
    header = [f"{comparison.against} minus"]
    if comparison.splits != [None]:
        header.append("Split")
    for key in DIFFERENCE_METRICS:
        header += [f"{comparison.scored_on.capitalize()} {metric_name(key)}", "Interval", "p"]
    header.append("Paired")

    gaps_by_metric = [differences(comparison, key) for key in DIFFERENCE_METRICS]
    rows: list[list[str]] = []
    bold = set()
    for model, split in gaps_by_metric[0]:
        row = list(_name_cells(model, split).values())
        row_gaps = [gaps[model, split] for gaps in gaps_by_metric]
        for gap in row_gaps:
            if gap.exceeds_noise:
                bold.add((len(rows), len(row)))
            row += _difference_cells(gap)
        row.append("yes" if row_gaps[-1].paired else "no")
        rows.append(row)
    return Table(header, rows, frozenset(bold))


def _settings_table(comparison: Comparison) -> Table:
    """Return the settings that each search chose."""
    return Table.of(
        _name_cells(entry.model, entry.split) | {"Settings": assignments(entry.searched_params)}
        for entry in comparison.entries
        if entry.searched_params
    )


def _name_cells(model: str, split: str | None) -> dict[str, str]:
    return {"Model": model} if split is None else {"Model": model, "Split": split}


def _difference_cells(gap: Difference) -> list[str]:
    """Return a difference and its interval in points, and its p-value."""
    if gap.low is None or gap.high is None or gap.p_value is None:
        return [f"{100 * gap.difference:+.1f}", MISSING, MISSING]
    interval = f"[{100 * gap.low:+.1f}, {100 * gap.high:+.1f}]"
    return [f"{100 * gap.difference:+.1f}", interval, f"{gap.p_value:.2g}"]
