"""A comparison's charts. They are for a paper, so matplotlib draws them, with no browser."""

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
from search.report.comparison.entries import DIFFERENCED, MEASURES, Comparison, EntryScores
from search.report.text import capitalised, metric_name

# A name -> a measure -> a split -> a score in percent.
Curves = Mapping[str, Mapping[str, Mapping[str, float]]]

FIGURE_4 = "hm_seen", "hm_unseen", "hm"
_STYLE: Any = {
    "text.parse_math": False,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
}
_MARKERS = "os^Dv<>PXh"


@contextmanager
def styled() -> Iterator[None]:
    """Draw and save inside it."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def save(figure: Figure | None, folder: Path, name: str, formats: Sequence[str]) -> None:
    """With no figure, it removes the files of an earlier one."""
    for path in (folder / f"{name}.{suffix}" for suffix in formats):
        if figure is None:
            path.unlink(missing_ok=True)
            continue
        with atomic_write(path) as scratch:
            figure.savefig(scratch, format=path.suffix[1:], dpi=130)


def score_chart(comparison: Comparison) -> Figure | None:
    if not any(map(comparison.settled, comparison.splits)):
        return None
    if len(comparison.splits) > 1:
        return split_curves(comparison, (*FIGURE_4, "auc"))
    scores = comparison.settled(comparison.splits[0])
    figure, panels = _rows(list(scores), len(MEASURES))
    for axes, key in zip(panels, MEASURES, strict=True):
        means, errors = _points(list(scores.values()), key)
        axes.errorbar(means, range(len(scores)), xerr=errors, fmt="o", color=plot.WINNER, capsize=2)
        axes.set(xlabel=f"{_title(comparison, key)} (%)")
    return figure


def split_curves(
    comparison: Comparison,
    keys: Sequence[str],
    splits: Sequence[str | None] = (),
    published: Curves | None = None,
) -> Figure:
    """The paper's Figure 4. splits: the axis, where it has more than were run."""
    splits = splits or comparison.splits
    figure = Figure(figsize=(11, 4))
    panels, places = figure.subplots(1, len(keys), sharey=True), range(len(splits))
    for axes, key in zip(panels, keys, strict=True):
        lines = {}
        for name, curves in (published or {}).items():
            values = [curves[key].get(str(split), math.nan) for split in splits]
            (lines[name],) = axes.plot(places, values, "--.", alpha=0.7, linewidth=1)
        for model, colour, marker in zip(comparison.models, cycle(plot.COLOURS), cycle(_MARKERS)):
            means, errors = _points([comparison.settled(s).get(model) for s in splits], key)
            style = {"color": colour, "marker": marker, "markersize": 4, "capsize": 2}
            lines[model] = axes.errorbar(places, means, errors, **style)
        axes.set_xticks(places, [plot.shortened(str(split)) for split in splits])
        ratios = all(":" in str(split) for split in splits)
        axes.set(title=_title(comparison, key), xlabel="unseen:seen pairs" if ratios else "split")
    panels[0].set(ylabel="percent, ± standard error", ylim=(0, 102))
    where: Any = "outside lower center"
    figure.legend(list(lines.values()), list(lines), loc=where, ncols=4, frameon=False)
    return figure


def difference_chart(comparison: Comparison) -> Figure | None:
    columns = {key: differences(comparison, key) for key in DIFFERENCED}
    labels = [m if s is None else f"{m}, {s}" for m, s in columns[DIFFERENCED[0]]]
    if not labels:
        return None
    figure, panels = _rows(labels, len(columns))
    for axes, (key, gaps) in zip(panels, columns.items(), strict=True):
        axes.axvline(0, color=plot.MUTED, linewidth=0.8)
        for row, gap in enumerate(gaps.values()):
            colour = plot.WINNER if gap.exceeds_noise else plot.MUTED
            axes.plot(100 * gap.difference, row, "o", color=colour)
            if gap.low is not None and gap.high is not None:
                axes.plot([100 * gap.low, 100 * gap.high], [row, row], "|-", color=colour)
        axes.set(xlabel=f"{_title(comparison, key)}: points by which {comparison.against} leads")
    return figure


def _rows(labels: list[str], panels: int) -> tuple[Figure, Any]:
    figure = Figure(figsize=(11, 0.9 + 0.26 * len(labels)))
    axes = figure.subplots(1, panels, sharey=True)
    axes[0].set_yticks(range(len(labels)), [plot.shortened(label, 44) for label in labels])
    axes[0].set_ylim(len(labels) - 0.5, -0.5)
    for each in axes:
        each.grid(axis="y", color=plot.RULE)
    return figure, axes


def _points(scores: Sequence[EntryScores | None], key: str) -> list[list[float]]:
    """Means and standard errors in percent, with gaps where there are none."""
    return [
        [100 * s.mean.get(name, math.nan) if s else math.nan for s in scores]
        for name in (key, f"{key}_se")
    ]


def _title(comparison: Comparison, key: str) -> str:
    return capitalised(f"{comparison.side} {metric_name(key)}")
