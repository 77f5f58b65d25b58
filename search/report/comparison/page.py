"""Writes a comparison's files: JSON, tables, charts and the page."""

import base64
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from protoprop.evaluation.answers import nested
from protoprop.support.wording import counted
from search.report.comparison import charts
from search.report.comparison.differences import Difference, clear_leader, differences, family_size
from search.report.comparison.entries import DIFFERENCED, MEASURES, Comparison, ComparisonEntry
from search.report.comparison.notices import notices
from search.report.page import write_page
from search.report.tables import MISSING, Table, measures, store
from search.report.text import assignments, duration, metric_name
from search.state.result import SearchResult
from search.state.significance import CONFIDENCE

FORMAT = 1
FILE = "comparison.html"
DATA_FILE = "comparison.json"
FINAL_MODELS_LEGEND = (
    "What predict does: each search's best/, in percent. Its size is in MB, and its latency in ms "
    "for an image on one CPU thread."
)


def write_comparison(comparison: Comparison, folder: Path) -> Path:
    """Returns the page. What an earlier comparison there had, and this one lacks, is removed."""
    store(folder / DATA_FILE, json.dumps(as_dict(comparison), indent=2) + "\n")
    made = {
        "comparison": main_table(comparison),
        "comparison-final-models": final_models_table(comparison),
        "comparison-open": open_table(comparison),
        "comparison-differences": _difference_table(comparison),
        "comparison-settings": _settings_table(comparison),
    }
    for name, table in made.items():
        table.save(folder, name)
    return write_page(
        folder / FILE,
        comparison=comparison,
        headline=headline(comparison),
        data=dict.fromkeys(f"{run.dataset_name} ({run.fingerprint})" for run in comparison.runs),
        notices=notices(comparison),
        tables=made,
        final_models_legend=FINAL_MODELS_LEGEND,
        charts=_save_charts(comparison, folder),
        confidence=f"{CONFIDENCE:.0%}",
        family=counted(family_size(comparison), "comparison"),
        commands=dict.fromkeys(r.launches[-1].command for r in comparison.runs if r.launches),
    )


def headline(comparison: Comparison) -> str:
    if not any(map(comparison.settled, comparison.splits)):
        return "No model has a final result"
    key = comparison.runs[0].metric
    measure = f"{'test' if comparison.side == 'test' else 'validation'} {metric_name(key)}"
    if len(comparison.models) == 1:
        return f"The {measure} of {comparison.models[0]}"
    leaders = [clear_leader(comparison, split, key) for split in comparison.splits]
    if not (named := list(dict.fromkeys(filter(None, leaders)))):
        return f"No model leads beyond the noise in {measure}"
    if len(leaders) == 1:
        return f"{named[0]} leads in {measure}"
    wins = (f"{model} leads on {leaders.count(model)}" for model in named)
    return f"{' and '.join(wins)} of {len(leaders)} splits in {measure}"


def closing_lines(comparison: Comparison, folder: Path) -> list[object]:
    return [*notices(comparison), f"Page: {folder / FILE}, with its tables and charts beside it"]


def as_dict(comparison: Comparison) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "scores": comparison.side,
        "rows": [_row(entry) for entry in comparison.entries],
        "against": comparison.against,
        "comparisons": family_size(comparison),
        "differences": [
            {"model": model, "split": split, "metric": key} | gap._asdict()
            for key in MEASURES
            for (model, split), gap in differences(comparison, key).items()
        ],
        "notices": list(map(str, notices(comparison))),
    }


def _row(entry: ComparisonEntry) -> dict[str, Any]:
    run = entry.run
    return {
        "model": entry.model,
        "split": entry.split,
        "run": run and str(run.folder.absolute()),
        "dataset": run and {"name": run.dataset_name, "fingerprint": run.fingerprint},
        "cost": entry.cost,
        "params": entry.params,
        "seeds": sorted(entry.val.seeds) if entry.val else [],
        "val": entry.val and nested(entry.val.mean),
        "test": entry.test and nested(entry.test.mean),
        "delivered": entry.delivered,
        "error": entry.problem,
    }


def _save_charts(comparison: Comparison, folder: Path) -> dict[str, str]:
    """Returns each one's SVG in base64."""
    saved = {}
    with charts.styled():
        for name, figure in {
            "comparison-scores": charts.score_chart(comparison),
            "comparison-differences": charts.difference_chart(comparison),
        }.items():
            charts.save(figure, folder, name, ("svg", "pdf"))
            if figure:
                saved[name] = base64.b64encode((folder / f"{name}.svg").read_bytes()).decode()
    return saved


def main_table(comparison: Comparison) -> Table:
    """The paper's Table 1, with the models in the order given."""
    rows: list[dict[str, str]] = []
    bold = set()
    for split in comparison.splits:
        leaders = [clear_leader(comparison, split, key) for key in MEASURES]
        for entry in (entry for entry in comparison.entries if entry.split == split):
            scores, cost = comparison.scores(entry), entry.cost
            row = _names(entry.model + " (unfinished)" * bool(entry.problem and entry.val), split)
            bold |= {(len(rows), n) for n, m in enumerate(leaders, len(row)) if m == entry.model}
            row |= measures(scores.mean if scores else {}, MEASURES, comparison.side)
            row["Seeds"] = str(len(scores.seeds)) if scores else MISSING
            row["Trainings"] = f"{cost['spent']:.1f}" if cost else MISSING
            rows.append(row | {"Compute": duration(cost["seconds"]) if cost else MISSING})
    return replace(Table.of(rows), bold=frozenset(bold))


def final_models_table(comparison: Comparison) -> Table:
    """Return what each search's `best/` does on the test images or, untested, on validation."""
    rows = []
    for entry in comparison.entries:
        model = SearchResult(entry.run).final_model if entry.run else None
        row = _names(entry.model, entry.split)
        if comparison.side == "test" and entry.delivered:
            row |= measures(entry.delivered, ("accuracy", "hm", "auc"), "test")
        elif comparison.side == "val" and model:
            row |= measures(model.val, ("hm", "auc"), "val")
        else:
            continue
        row["Members"] = str(len(model.members)) if model else MISSING
        row["Size"] = f"{model.size_mb:.1f}" if model else MISSING
        row["Latency"] = f"{model.latency_ms:.1f}" if model else MISSING
        rows.append(row)
    return Table.of(rows)


def open_table(comparison: Comparison) -> Table:
    """The same four measures among all pairs, for the models whose test has them besides."""
    rows = []
    for entry in comparison.entries:
        means = scores.mean if (scores := comparison.scores(entry)) else {}
        if own := {key.replace("_open", ""): means[key] for key in means if "_open" in key}:
            rows.append(_names(entry.model, entry.split) | measures(own, MEASURES, comparison.side))
    return Table.of(rows)


def _difference_table(comparison: Comparison) -> Table:
    columns = [differences(comparison, key) for key in DIFFERENCED]
    rows: list[list[str]] = []
    bold = set()
    for model, split in columns[0]:
        row = list(_names(model, split).values())
        for gap in (column[model, split] for column in columns):
            if gap.exceeds_noise:
                bold.add((len(rows), len(row)))
            row += _gap(gap)
        rows.append([*row, "yes" if gap.paired else "no"])
    names = [f"{comparison.against} minus", *["Split"] * (comparison.splits != [None])]
    side = comparison.side.capitalize()
    titles = [t for key in DIFFERENCED for t in (f"{side} {metric_name(key)}", "Interval", "p")]
    return Table([*names, *titles, "Paired"], rows, frozenset(bold))


def _settings_table(comparison: Comparison) -> Table:
    """What each search chose."""
    return Table.of(
        _names(entry.model, entry.split) | {"Settings": assignments(entry.chosen)}
        for entry in comparison.entries
        if entry.chosen
    )


def _names(model: str, split: str | None) -> dict[str, str]:
    return {"Model": model} if split is None else {"Model": model, "Split": split}


def _gap(gap: Difference) -> list[str]:
    if gap.low is None or gap.high is None or gap.p_value is None:
        return [f"{100 * gap.difference:+.1f}", MISSING, MISSING]
    interval = f"[{100 * gap.low:+.1f}, {100 * gap.high:+.1f}]"
    return [f"{100 * gap.difference:+.1f}", interval, f"{gap.p_value:.2g}"]
