"""The charts and pictures that are drawn from a test's stored evidence."""

import base64
import io
from collections import Counter
from collections.abc import Sequence
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageColor

from search.report import plot
from search.report.mistakes import MOST_CLASSES, Confusion, PairScore, pair_scores
from search.report.plot import Chart, Trace
from search.state.evidence import Evidence, Grid, PatchPoint, SeenUnseenCurve

_SYMBOLS = [
    "circle",
    "square",
    "triangle-up",
    "diamond",
    "cross",
    "x",
    "triangle-down",
    "star",
    "pentagon",
    "hourglass",
]
# Beyond this many columns, a number no longer fits in its cell on a phone.
_MAX_COLUMNS_WITH_TEXT = 10


class _Cell(NamedTuple):
    """One cell of a heat map. Its shade is from 0 to 1, and None leaves it blank."""

    shade: float | None = None
    hover_text: str = ""
    text: str = ""


def seen_unseen_chart(evidence: Evidence) -> Chart:
    """Draw seen against unseen accuracy as the bias rises.

    Args:
        evidence: The test's evidence for one attribute column, which must have a curve.

    Returns:
        A chart with a line for each seed of the winner and of the default configuration.
    """

    def trace(curves: list[SeenUnseenCurve], name: str, colour: str) -> Trace:
        paths = (
            [(100 * x, 100 * y) for x, y in zip(curve.unseen, curve.seen, strict=True)]
            for curve in curves
        )
        return plot.lines(paths, name, color=colour, width=1.75) | {"opacity": 0.85}

    all_curves = evidence.baseline_curves + evidence.winner_curves
    best_unseen = max(curve.unseen[-1] for curve in all_curves)
    return plot.chart(
        [
            trace(evidence.baseline_curves, "Default", plot.DEFAULT),
            trace(evidence.winner_curves, "Winner", plot.WINNER),
        ],
        plot.titled_axis("Unseen accuracy (%)", range=[0, 102 * best_unseen + 0.5]),
        plot.titled_axis("Seen accuracy (%)", rangemode="tozero"),
        height=360,
        showlegend=True,
    )


def confusion_chart(matrix: Confusion) -> Chart:
    """Draw a confusion matrix.

    Args:
        matrix: The counts, of attributes or of objects.

    Returns:
        A heat map in which a cell is shaded by its share of the row's images.
    """
    rows = matrix.names
    columns = [*matrix.names, "(any other)"] if matrix.is_truncated else matrix.names
    cells = {}
    for y, counts in enumerate(matrix.counts):
        total = sum(counts)
        if not total:
            continue
        for x, count in enumerate(counts):
            hover_text = f"{rows[y]} → {columns[x]}: {count} of {total}"
            cells[y, x] = _Cell(count / total, hover_text, str(count) if count else "")
    return _heat_map(cells, rows, columns, x_title="Predicted", y_title="True")


def fits_a_grid(evidence: Evidence) -> bool:
    """Return whether the attribute × object grid is small enough to draw with its labels.

    Args:
        evidence: The test's evidence for one attribute column.

    Returns:
        True if there are at most `MOST_CLASSES` attributes, and at most as many objects.
    """
    return max(len(evidence.attributes), len(evidence.objects)) <= MOST_CLASSES


def pair_chart(evidence: Evidence) -> Chart:
    """Draw the final model's accuracy on each pair.

    Args:
        evidence: The test's evidence for one attribute column.

    Returns:
        A heat map of the attribute × object grid with the unseen pairs outlined or, if that grid
        is too large, a histogram of the pairs' accuracies.
    """
    scores = pair_scores(evidence)
    if not fits_a_grid(evidence):
        return _pair_histogram(scores)
    cells = {}
    for pair, _, images, correct in scores:
        hover_text = f"{evidence.name(pair)}: {correct} of {images}"
        cells[pair] = _Cell(correct / images, hover_text, f"{100 * correct / images:.0f}")
    outlines = [_outline(*score.pair) for score in scores if not score.seen]
    return _heat_map(
        cells,
        evidence.attributes,
        evidence.objects,
        x_title="Object",
        y_title="Attribute",
        shapes=outlines,
    )


def patch_chart(evidence: Evidence, points: list[PatchPoint], axis: int) -> Chart:
    """Draw the t-SNE of one head's pooled patches, as in the paper's Figure 5.

    Args:
        evidence: The test's evidence for one attribute column.
        points: That head's embedded patches, one for each image.
        axis: 0 for the attribute head, and 1 for the object head.

    Returns:
        A scatter plot that is coloured by the head's own label, with a marker for the other label.
    """
    names = evidence.objects if axis else evidence.attributes
    labels = sorted({point.truth[axis] for point in points})
    colours = [names[label].lower() for label in labels]
    # Where the labels are names of colours, any other colouring would mislead.
    if not ImageColor.colormap.keys() >= set(colours):
        colours = plot.COLOURS
    traces = []
    for label, colour in zip(labels, cycle(colours)):
        label_points = [point for point in points if point.truth[axis] == label]
        traces.append(
            plot.dots(
                [(point.x, point.y, evidence.name(point.truth)) for point in label_points],
                plot.shorten(names[label]),
                color=colour,
                line={"color": plot.INK, "width": 0.3},
                symbol=[_SYMBOLS[point.truth[1 - axis] % len(_SYMBOLS)] for point in label_points],
                size=6,
                opacity=0.85,
            )
        )
    return plot.chart(traces, {"visible": False}, {"visible": False}, height=400, showlegend=True)


def heat_map_overlay(similarities: Grid, backbone: str) -> str:
    """Make a translucent heat map to lay over an image, which darkens the least similar patches.

    Args:
        similarities: Each patch's similarity to a prototype, of shape (height, width). They are
            scaled to their own range.
        backbone: The backbone's name, which tells where in its cell a patch is centred.

    Returns:
        A 32 × 32 RGBA PNG, encoded in base64.
    """
    grid = np.array(similarities, dtype=np.float32)
    grid = (grid - grid.min()) / (np.ptp(grid) or 1)
    # Padded, strided convolutions centre a patch on its cell's top left corner, not its middle.
    start = 1.5 if backbone == "small" or "resnet" in backbone.lower() else 1
    box = (start, start, start + grid.shape[1], start + grid.shape[0])
    padded = Image.fromarray(np.pad(grid, 1, mode="edge"))
    strength = np.asarray(padded.resize((32, 32), Image.Resampling.BILINEAR, box))
    dark = np.array([10, 16, 40, 205])
    glow = np.array([255, 200, 60, 25])
    pixels = dark + strength[..., None] ** 2 * (glow - dark)
    png = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(png, "PNG")
    return base64.b64encode(png.getvalue()).decode()


def _pair_histogram(scores: list[PairScore]) -> Chart:
    traces = []
    for seen, name, colour in ((True, "Seen", plot.STOPPED), (False, "Unseen", plot.WINNER)):
        counts = Counter(10 * round(10 * score.accuracy) for score in scores if score.seen == seen)
        bars = {"type": "bar", "x": list(counts), "y": list(counts.values())}
        traces.append(bars | {"name": name, "marker": {"color": colour}})
    x_axis = plot.titled_axis("Accuracy (%, to the nearest ten)", range=[-6, 106], dtick=20)
    return plot.chart(traces, x_axis, plot.titled_axis("Pairs"), showlegend=True)


def _heat_map(
    cells: dict[tuple[int, int], _Cell],
    rows: Sequence[str],
    columns: Sequence[str],
    x_title: str,
    y_title: str,
    **layout: Any,
) -> Chart:
    """Draw `cells`, whose keys are (row, column), with the first row at the top."""
    xs = list(range(len(columns)))
    ys = list(range(len(rows)))
    grid = [[cells.get((y, x), _Cell()) for x in xs] for y in ys]
    trace = {
        "type": "heatmap",
        "x": xs,
        "y": ys,
        "z": [[cell.shade for cell in row] for row in grid],
        "hovertext": [[plot.escape(cell.hover_text) for cell in row] for row in grid],
        "text": [[cell.text for cell in row] for row in grid],
        "texttemplate": "%{text}" if len(columns) <= _MAX_COLUMNS_WITH_TEXT else "",
        "textfont": {"size": 11, "color": plot.INK},
        "hoverinfo": "text",
        "hoverongaps": False,
        "colorscale": plot.COLOUR_SCALE,
        "zmin": 0,
        "zmax": 1,
        "showscale": False,
        "xgap": 2,
        "ygap": 2,
    }
    font = {"size": 12 if max(len(rows), len(columns)) <= _MAX_COLUMNS_WITH_TEXT else 10}
    x_axis = plot.titled_axis(x_title, tickfont=font, **plot.labelled_axis(enumerate(columns)))
    y_axis = plot.titled_axis(y_title, tickfont=font, **plot.labelled_axis(enumerate(rows)))
    y_axis["autorange"] = "reversed"
    return plot.chart([trace], x_axis, y_axis, height=min(170 + 24 * len(rows), 520), **layout)


def _outline(row: int, column: int) -> dict[str, Any]:
    box = {"x0": column - 0.47, "x1": column + 0.47, "y0": row - 0.45, "y1": row + 0.45}
    return box | {"type": "rect", "line": {"color": plot.INK, "width": 1.5}}
