"""The charts and pictures that are drawn from a test's stored evidence."""

import base64
import io
from collections import Counter
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
from PIL import Image, ImageColor

from search.report import plot
from search.report.mistakes import MOST_CLASSES, Confusion, PairScore, pair_scores
from search.report.plot import Chart, Trace
from search.state.evidence import Evidence, Grid, PatchPoint, SeenUnseenCurve

_SYMBOLS = [
    *("circle", "square", "triangle-up", "diamond", "cross"),
    *("x", "triangle-down", "star", "pentagon", "hourglass"),
]
# Beyond this many columns, a figure no longer fits in its cell on a phone.
_MOST_WITH_FIGURES = 10


def seen_unseen_chart(evidence: Evidence) -> Chart:
    def trace(curves: list[SeenUnseenCurve], name: str, colour: str) -> Trace:
        paths = (
            [(100 * x, 100 * y) for x, y in zip(curve.unseen, curve.seen, strict=True)]
            for curve in curves
        )
        return plot.lines(paths, name, color=colour, width=1.75) | {"opacity": 0.85}

    reach = max(curve.unseen[-1] for curve in evidence.baseline_curves + evidence.winner_curves)
    return plot.chart(
        [
            trace(evidence.baseline_curves, "Default", plot.PRIORS),
            trace(evidence.winner_curves, "Winner", plot.WINNER),
        ],
        plot.titled("Unseen accuracy (%)", range=[0, 102 * reach + 0.5]),
        plot.titled("Seen accuracy (%)", rangemode="tozero"),
        height=360,
        showlegend=True,
    )


def confusion_chart(confusion: Confusion) -> Chart:
    rows, columns = confusion.names, confusion.names + ["(any other)"] * confusion.cut
    cells = {
        (y, x): (n / sum(row), f"{rows[y]} → {columns[x]}: {n} of {sum(row)}", str(n) if n else "")
        for y, row in enumerate(confusion.counts)
        for x, n in enumerate(row)
        if any(row)
    }
    return _heat_map(cells, rows, columns, ("Predicted", "True"))


def fits_a_grid(evidence: Evidence) -> bool:
    return max(len(evidence.attributes), len(evidence.objects)) <= MOST_CLASSES


def pair_chart(evidence: Evidence) -> Chart:
    """Accuracy on the attribute × object grid or, where that is too large, as a histogram."""
    scores = pair_scores(evidence)
    if not fits_a_grid(evidence):
        return _pair_histogram(scores)
    cells = {
        pair: (right / n, f"{evidence.name(pair)}: {right} of {n}", f"{100 * right / n:.0f}")
        for pair, _, n, right in scores
    }
    outlines = [_outline(*score.pair) for score in scores if not score.seen]
    titles = "Object", "Attribute"
    return _heat_map(cells, evidence.attributes, evidence.objects, titles, shapes=outlines)


def patch_chart(evidence: Evidence, points: list[PatchPoint], side: int) -> Chart:
    """Coloured by the head's own label and shaped by the other, as in the paper's Figure 5."""
    names = (evidence.attributes, evidence.objects)[side]
    labels = sorted({point.truth[side] for point in points})
    colours = [names[label].lower() for label in labels]
    # Where the labels are colours, any other colouring would mislead.
    if not ImageColor.colormap.keys() >= set(colours):
        colours = plot.COLOURS
    traces = []
    for label, colour in zip(labels, cycle(colours)):
        own = [point for point in points if point.truth[side] == label]
        traces.append(
            plot.dots(
                [(point.x, point.y, evidence.name(point.truth)) for point in own],
                plot.shortened(names[label]),
                color=colour,
                line={"color": plot.INK, "width": 0.3},
                symbol=[_SYMBOLS[point.truth[1 - side] % len(_SYMBOLS)] for point in own],
                size=6,
                opacity=0.85,
            )
        )
    return plot.chart(traces, {"visible": False}, {"visible": False}, 400, showlegend=True)


def veil(similarities: Grid, backbone: str) -> str:
    """A base64 PNG to lay over an image, which darkens the least similar patches."""
    grid = np.array(similarities, dtype=np.float32)
    grid = (grid - grid.min()) / (np.ptp(grid) or 1)
    # Padded, strided convolutions centre a patch on its cell's top left corner, not its middle.
    start = 1.5 if backbone == "small" or "resnet" in backbone.lower() else 1
    box = (start, start, start + grid.shape[1], start + grid.shape[0])
    padded = Image.fromarray(np.pad(grid, 1, mode="edge"))
    strength = np.asarray(padded.resize((32, 32), Image.Resampling.BILINEAR, box))
    dark, glow = np.array([10, 16, 40, 205]), np.array([255, 200, 60, 25])
    pixels = dark + strength[..., None] ** 2 * (glow - dark)
    png = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(png, "PNG")
    return base64.b64encode(png.getvalue()).decode()


def _pair_histogram(scores: list[PairScore]) -> Chart:
    traces = []
    for seen, name, colour in ((True, "Seen", plot.STOPPED), (False, "Unseen", plot.WINNER)):
        tally = Counter(10 * round(10 * score.accuracy) for score in scores if score.seen == seen)
        bars = {"type": "bar", "x": list(tally), "y": list(tally.values())}
        traces.append(bars | {"name": name, "marker": {"color": colour}})
    accuracy = plot.titled("Accuracy (%, to the nearest ten)", range=[-6, 106], dtick=20)
    return plot.chart(traces, accuracy, plot.titled("Pairs"), showlegend=True)


def _heat_map(
    cells: dict[tuple[int, int], tuple[float, str, str]],
    rows: Sequence[str],
    columns: Sequence[str],
    titles: tuple[str, str],
    **layout: Any,
) -> Chart:
    """cells: (row, column) -> its shade from 0 to 1, its text on hovering, and its figure."""
    xs, ys = list(range(len(columns))), list(range(len(rows)))
    grid = [[cells.get((y, x), (None, "", "")) for x in xs] for y in ys]
    trace = {
        "type": "heatmap",
        "x": xs,
        "y": ys,
        "z": [[shade for shade, _, _ in row] for row in grid],
        "hovertext": [[plot.plain(hover) for _, hover, _ in row] for row in grid],
        "text": [[figure for _, _, figure in row] for row in grid],
        "texttemplate": "%{text}" if len(columns) <= _MOST_WITH_FIGURES else "",
        "textfont": {"size": 11, "color": plot.INK},
        "hoverinfo": "text",
        "hoverongaps": False,
        "colorscale": plot.SCALE,
        "zmin": 0,
        "zmax": 1,
        "showscale": False,
        "xgap": 2,
        "ygap": 2,
    }
    font = {"size": 12 if max(len(rows), len(columns)) <= _MOST_WITH_FIGURES else 10}
    x = plot.titled(titles[0], tickfont=font, **plot.labelled(enumerate(columns)))
    y = plot.titled(titles[1], tickfont=font, **plot.labelled(enumerate(rows)))
    y["autorange"] = "reversed"
    return plot.chart([trace], x, y, height=min(170 + 24 * len(rows), 520), **layout)


def _outline(row: int, column: int) -> dict[str, Any]:
    box = {"x0": column - 0.47, "x1": column + 0.47, "y0": row - 0.45, "y1": row + 0.45}
    return box | {"type": "rect", "line": {"color": plot.INK, "width": 1.5}}
