"""Building blocks for charts, as the plain data that plotly.js takes.

Building the same charts with plotly's Python classes would take seconds.
"""

import html
from collections.abc import Iterable, Sequence
from typing import Any

Chart = dict[str, Any]
Trace = dict[str, Any]

# These are the colours of text, of secondary text and of grid lines. report.css has them too.
INK = "#1d2733"
MUTED = "#5d6b7a"
RULE = "#e6e9ed"
# These mark the winner, the default configuration, complete trials and all other trials.
WINNER = "#0b6e6e"
DEFAULT = "#c2610c"
COMPLETE = "#5b8db8"
STOPPED = "#b4bcc6"
# This is Paul Tol's "muted" scheme, which holds up under colour blindness, followed by a grey.
COLOURS = [
    "#332288",
    "#cc6677",
    "#117733",
    "#ddcc77",
    "#88ccee",
    "#882255",
    "#44aa99",
    "#999933",
    "#aa4499",
    "#777777",
]
# The scale of heat maps is light throughout, so that dark text can be read on every shade.
COLOUR_SCALE = [[0, "#f3f7f7"], [1, "#55b0a8"]]

_FONT = "system-ui, -apple-system, 'Segoe UI', Roboto, 'Liberation Sans', Arial, sans-serif"
_AXIS_DEFAULTS = {
    "gridcolor": RULE,
    "zeroline": False,
    "automargin": True,
    "fixedrange": True,
    "ticklabelstandoff": 4,
}


def chart(
    traces: Iterable[Trace],
    x_axis: dict[str, Any],
    y_axis: dict[str, Any],
    height: int = 320,
    **layout: Any,
) -> Chart:
    """Assemble a chart in the report's style.

    Args:
        traces: What to draw, from back to front. Traces with no points are dropped.
        x_axis: plotly's options for the horizontal axis.
        y_axis: Those for the vertical axis.
        height: The chart's height in pixels.
        **layout: Further keys of plotly's layout, each of which replaces our default whole.

    Returns:
        The `data` and the `layout` for `Plotly.newPlot`.
    """
    defaults = {
        "height": height,
        "margin": {"l": 8, "r": 12, "t": 8, "b": 8},
        "font": {"family": _FONT, "size": 12, "color": MUTED},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "hovermode": "closest",
        "hoverlabel": {"bgcolor": "white", "font": {"color": INK}, "align": "left"},
        "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom"},
        "xaxis": _AXIS_DEFAULTS | x_axis,
        "yaxis": _AXIS_DEFAULTS | y_axis,
    }
    return {"data": [trace for trace in traces if len(trace["x"])], "layout": defaults | layout}


def escape(text: str) -> str:
    """Escape text for plotly.js, which reads tags such as `<a>` and `<b>` in every text.

    Args:
        text: A label. Any that comes from a user's data must pass through here.

    Returns:
        The text, with `&`, `<` and `>` as HTML entities.
    """
    return html.escape(text, quote=False)


def titled_axis(title: str, **options: Any) -> dict[str, Any]:
    """Describe an axis with a title.

    Args:
        title: The title, which is escaped here.
        **options: plotly's further options for the axis, such as `range`.

    Returns:
        An axis for `chart`.
    """
    return {"title": {"text": escape(title), "standoff": 8}, **options}


def labelled_axis(ticks: Iterable[tuple[float, str]], **options: Any) -> dict[str, Any]:
    """Describe a numeric axis whose ticks have text labels.

    This stands in for a categorical axis, on which plotly would read "007" and "7" as one number.

    Args:
        ticks: Each tick's position and label. The labels are shortened and escaped here.
        **options: plotly's further options for the axis.

    Returns:
        An axis for `chart`.
    """
    ticks = list(ticks)
    return {
        "tickvals": [position for position, _ in ticks],
        "ticktext": [escape(shorten(label)) for _, label in ticks],
        "showgrid": False,
        "ticks": "",
        # At a slant, plotly drops the last label when it would overhang the chart.
        "autotickangles": [0, 90],
        **options,
    }


def shorten(label: str, max_length: int = 20) -> str:
    """Shorten a label in its middle, because long names often differ only in their last word.

    Args:
        label: The label.
        max_length: The most characters that it may have.

    Returns:
        The label itself if it fits, or else its two ends around an ellipsis.
    """
    if len(label) <= max_length:
        return label
    return f"{label[: max_length // 2]}…{label[1 - max_length // 2 :]}"


def dots(points: Sequence[tuple[float, float, str]], name: str, **marker: Any) -> Trace:
    """Make a trace of markers.

    Args:
        points: Each point's x, y and the text shown on hovering, which is escaped here.
        name: The trace's name in the legend, which is escaped too.
        **marker: plotly's options for the markers, such as `color` and `size`.

    Returns:
        The trace, with coordinates rounded to four decimal places.
    """
    return {
        "mode": "markers",
        "name": escape(name),
        "x": [round(x, 4) for x, _, _ in points],
        "y": [round(y, 4) for _, y, _ in points],
        "text": [escape(text) for _, _, text in points],
        "hoverinfo": "text",
        "cliponaxis": False,
        "marker": marker,
    }


def lines(paths: Iterable[Iterable[tuple[float, float]]], name: str, **line: Any) -> Trace:
    """Make one trace of many lines, because thousands of traces would freeze a page.

    Args:
        paths: Each line's points, as (x, y).
        name: The trace's name in the legend. It is not escaped.
        **line: plotly's options for the lines, such as `color` and `width`.

    Returns:
        The trace, with a gap after each line and coordinates rounded to four decimal places.
    """
    xs: list[float | None] = []
    ys: list[float | None] = []
    for path in paths:
        for x, y in path:
            xs.append(round(x, 4))
            ys.append(round(y, 4))
        xs.append(None)
        ys.append(None)
    return {"mode": "lines", "name": name, "x": xs, "y": ys, "hoverinfo": "skip", "line": line}


def vertical_line(x: float) -> dict[str, Any]:
    """Make a dotted line over the whole height of a chart.

    Args:
        x: Its position on the horizontal axis.

    Returns:
        An item for a layout's `shapes`.
    """
    ends = {"x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1}
    line = {"color": MUTED, "width": 1, "dash": "dot"}
    return ends | {"type": "line", "layer": "below", "line": line}
