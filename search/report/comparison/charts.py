"""A comparison's charts. They are meant for a paper, so matplotlib draws them, with no browser."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from protoprop.support.files import atomic_write
from search.report import plot
from search.report.comparison.differences import differences
from search.report.comparison.entries import (
    DIFFERENCE_METRICS,
    TABLE_METRICS,
    Comparison,
    EntryScores,
)
from search.report.text import capitalised, metric_name

# `curves[name][metric][split]` is a score in percent.
Curves = Mapping[str, Mapping[str, Mapping[str, float]]]

# These metrics are the panels of the paper's Figure 4.
FIGURE_4 = "hm_seen", "hm_unseen", "hm"
_STYLE: Any = {
    "text.parse_math": False,
    "pdf.fonttype": 42,  # Publishers refuse the default, which is Type 3.
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
}
_MARKERS = "os^Dv<>PXh"


@contextmanager
def styled() -> Iterator[None]:
    """Apply our matplotlib style inside the block, where a figure must be both drawn and saved."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def save(figure: Figure | None, folder: Path, name: str, formats: Sequence[str]) -> None:
    """Write a figure in several formats.

    Args:
        figure: The figure. None removes the files instead, so that none is left from earlier.
        folder: The folder to write to.
        name: The files' name without a suffix.
        formats: Their suffixes, such as "svg" and "pdf".
    """
    for suffix in formats:
        path = folder / f"{name}.{suffix}"
        if figure is None:
            path.unlink(missing_ok=True)
            continue
        with atomic_write(path) as scratch:
            figure.savefig(scratch, format=suffix, dpi=130)


def score_chart(comparison: Comparison) -> Figure | None:
    """Draw each model's scores with their standard errors.

    Args:
        comparison: The comparison.

    Returns:
        For one split, a panel for each metric with a row for each model. For several splits, the
        curves of `split_curves`. None if no model has a final result.
    """
    if not any(map(comparison.final_scores, comparison.splits)):
        return None
    if len(comparison.splits) > 1:
        return split_curves(comparison, (*FIGURE_4, "auc"))
    scores = comparison.final_scores(comparison.splits[0])
    figure, panels = _figure_with_rows(list(scores), len(TABLE_METRICS))
    for axes, key in zip(panels, TABLE_METRICS, strict=True):
        means, errors = _means_and_errors(list(scores.values()), key)
        axes.errorbar(means, range(len(scores)), xerr=errors, fmt="o", color=plot.WINNER, capsize=2)
        axes.set(xlabel=f"{_metric_title(comparison, key)} (%)")
    return figure


def split_curves(
    comparison: Comparison,
    keys: Sequence[str],
    splits: Sequence[str | None] = (),
    published: Curves | None = None,
) -> Figure:
    """Draw each model's scores across the splits, as the paper's Figure 4 does.

    Args:
        comparison: The comparison.
        keys: Two or more metrics, each of which gets a panel.
        splits: The splits along the horizontal axis, which may include some that were not run. By
            default they are the comparison's.
        published: Scores from papers, in percent, to draw as dashed lines.

    Returns:
        The figure.
    """
    splits = splits or comparison.splits
    positions = range(len(splits))
    are_ratios = all(":" in str(split) for split in splits)
    figure = Figure(figsize=(11, 4))
    panels = figure.subplots(1, len(keys), sharey=True)
    for axes, key in zip(panels, keys, strict=True):
        lines = {}
        for name, curves in (published or {}).items():
            values = [curves[key].get(str(split), math.nan) for split in splits]
            (lines[name],) = axes.plot(positions, values, "--.", alpha=0.7, linewidth=1)
        for model, colour, marker in zip(comparison.models, cycle(plot.COLOURS), cycle(_MARKERS)):
            scores = [comparison.final_scores(split).get(model) for split in splits]
            means, errors = _means_and_errors(scores, key)
            style = {"color": colour, "marker": marker, "markersize": 4, "capsize": 2}
            lines[model] = axes.errorbar(positions, means, errors, **style)
        axes.set_xticks(positions, [plot.shorten(str(split)) for split in splits])
        x_label = "unseen:seen pairs" if are_ratios else "split"
        axes.set(title=_metric_title(comparison, key), xlabel=x_label)
    panels[0].set(ylabel="percent, ± standard error", ylim=(0, 102))
    legend_location: Any = "outside lower center"
    figure.legend(list(lines.values()), list(lines), loc=legend_location, ncols=4, frameon=False)
    return figure


def difference_chart(comparison: Comparison) -> Figure | None:
    """Draw by how many points the reference model leads each other model, with intervals.

    Args:
        comparison: The comparison.

    Returns:
        A figure with panels for AUC and HM, or None if there is no difference to show.
    """
    gaps_by_metric = {key: differences(comparison, key) for key in DIFFERENCE_METRICS}
    labels = [
        model if split is None else f"{model}, {split}"
        for model, split in gaps_by_metric[DIFFERENCE_METRICS[0]]
    ]
    if not labels:
        return None
    figure, panels = _figure_with_rows(labels, len(gaps_by_metric))
    for axes, (key, gaps) in zip(panels, gaps_by_metric.items(), strict=True):
        axes.axvline(0, color=plot.MUTED, linewidth=0.8)
        for row, gap in enumerate(gaps.values()):
            colour = plot.WINNER if gap.exceeds_noise else plot.MUTED
            axes.plot(100 * gap.difference, row, "o", color=colour)
            if gap.low is not None and gap.high is not None:
                axes.plot([100 * gap.low, 100 * gap.high], [row, row], "|-", color=colour)
        title = _metric_title(comparison, key)
        axes.set(xlabel=f"{title}: points by which {comparison.against} leads")
    return figure


def _figure_with_rows(labels: list[str], panel_count: int) -> tuple[Figure, Any]:
    """Return a figure and its panels, which stand side by side and share a row for each label."""
    figure = Figure(figsize=(11, 0.9 + 0.26 * len(labels)))
    panels = figure.subplots(1, panel_count, sharey=True)
    panels[0].set_yticks(range(len(labels)), [plot.shorten(label, 44) for label in labels])
    panels[0].set_ylim(len(labels) - 0.5, -0.5)
    for axes in panels:
        axes.grid(axis="y", color=plot.RULE)
    return figure, panels


def _means_and_errors(
    all_scores: Sequence[EntryScores | None], key: str
) -> tuple[list[float], list[float]]:
    """Return a metric's means and standard errors in percent, with NaN where there is none."""
    metrics = [scores.mean if scores else {} for scores in all_scores]
    means = [100 * values.get(key, math.nan) for values in metrics]
    errors = [100 * values.get(f"{key}_se", math.nan) for values in metrics]
    return means, errors


def _metric_title(comparison: Comparison, key: str) -> str:
    return capitalised(f"{comparison.scored_on} {metric_name(key)}")
