"""The final model's scores on the test images, as sentences, a table and two charts."""

from collections.abc import Mapping
from typing import Any

from protoprop.support.wording import counted
from search.report import plot
from search.report.plot import Chart
from search.report.tables import Table, metric_text, percent
from search.state.records import FinalModelScores
from search.state.significance import CONFIDENCE

_QUOTED_CONFIDENCE = 0.8
# With a smaller top margin, the chart's save button would cover the most confident answers.
_MARGIN = {"l": 8, "r": 12, "t": 40, "b": 8}
_COLUMN_TITLES = {
    "accuracy": "Accuracy",
    "seen_accuracy": "Seen",
    "unseen_accuracy": "Unseen",
    "attribute_accuracy": "Attribute",
    "object_accuracy": "Object",
    "hm": "HM",
    "auc": "AUC",
    "ece": "ECE",
}
# A metric's key has no suffix in the search's own world, and one of these in the other.
_WORLD_PHRASES = {"": "", "_open": "in the open world, ", "_closed": "in the closed world, "}


def scores_table(scores: FinalModelScores) -> Table:
    """Tabulate the final model's accuracies, HM, AUC and calibration error, in percent.

    Args:
        scores: The final model's test scores.

    Returns:
        A table with one row. With several attribute columns, a row for each follows.
    """
    by_column = scores.get("groups", {})
    named_scores: list[tuple[str, Mapping[str, Any]]] = [("all", scores), *by_column.items()]
    rows = []
    for name, metrics in named_scores:
        row = {"Group": name} if by_column else {}
        row |= {title: metric_text(metrics, key) for key, title in _COLUMN_TITLES.items()}
        rows.append(row)
    return Table.of(rows)


def legend(scores: FinalModelScores) -> str:
    """Explain the columns of `scores_table`.

    Args:
        scores: The final model's test scores.

    Returns:
        A few sentences, which also give the number of images and the interval of the HM.
    """
    interval_text = ""
    if scores["hm_interval"]:
        low, high = scores["hm_interval"]
        interval_text = (
            f". Over pairs, the {CONFIDENCE:.0%} interval of its HM is {percent(low)} to "
            f"{percent(high)}"
        )
    return (
        f"Of the {counted(scores['images'], 'image')}, {scores['unseen_images']:,} show an unseen "
        "pair. The first five columns are accuracies. HM and AUC are lower than a paper's, as the "
        "model also chooses among pairs that the test does not have, and its bias was fitted "
        f"before the test{interval_text}. ECE is the mean gap between probability and accuracy."
    )


def attribute_columns_legend(scores: FinalModelScores) -> str:
    """Explain the row "all" that `scores_table` has with several attribute columns.

    Args:
        scores: The final model's test scores.

    Returns:
        The explanation, with the accuracy on new combinations if the test has any. It is empty
        with one attribute column.
    """
    if "groups" not in scores:
        return ""
    text = "In the row 'all', every label of an image must be right, and HM and AUC are means."
    images = scores["new_combination_images"]
    if images:
        text += (
            f" Of {counted(images, 'image')} whose combination no training image has, it gets "
            f"{percent(scores['new_combination_accuracy'])}% right."
        )
    return text


def describe_abstention(scores: FinalModelScores) -> str:
    """Say how many images the final model answers with `--min-confidence 0.8`, and how well.

    Args:
        scores: The final model's test scores.

    Returns:
        One sentence.
    """
    outcome = "no image"
    for point in scores["coverage"]:
        if point["min_confidence"] >= _QUOTED_CONFIDENCE:
            answered = percent(point["answered"])
            outcome = f"{answered}% of images, {percent(point['accuracy'])}% of those rightly"
            break
    return f"With --min-confidence {_QUOTED_CONFIDENCE} it answers {outcome}."


def describe_protocol_scores(scores: FinalModelScores) -> str:
    """Give the final model's HM and AUC by the field's protocol, which compare with a paper's.

    Args:
        scores: The final model's test scores.

    Returns:
        One sentence, with the figures of each world that was scored.
    """
    metrics = scores["protocol"]
    figures = (
        f"{phrase}HM {percent(metrics[f'hm{suffix}'])} and AUC {percent(metrics[f'auc{suffix}'])}"
        for suffix, phrase in _WORLD_PHRASES.items()
        if f"hm{suffix}" in metrics
    )
    return f"By the same protocol, best/ has {'; '.join(figures)}."


def reliability_chart(scores: FinalModelScores) -> Chart:
    """Draw the reliability diagram, which shows accuracy against predicted probability.

    Args:
        scores: The final model's test scores.

    Returns:
        A chart with a dot for each bin of probability, which is larger for more images.
    """
    points = []
    sizes = []
    for bin_ in scores["reliability"]:
        hover_text = counted(int(bin_["images"]), "image")
        points.append((100 * bin_["confidence"], 100 * bin_["accuracy"], hover_text))
        sizes.append(5 + 25 * (bin_["images"] / scores["images"]) ** 0.5)
    return plot.chart(
        [
            plot.lines([[(0, 0), (100, 100)]], "", color=plot.STOPPED, width=1, dash="dot"),
            plot.dots(points, "", color=plot.WINNER, size=sizes),
        ],
        plot.titled_axis("Probability given (%)", range=[0, 102]),
        plot.titled_axis("Accuracy (%)", range=[0, 102]),
        showlegend=False,
        margin=_MARGIN,
    )


def coverage_chart(scores: FinalModelScores) -> Chart:
    """Draw the accuracy against the share of images that are answered.

    Args:
        scores: The final model's test scores.

    Returns:
        A chart with a dot for each value of `--min-confidence`.
    """
    points = []
    for threshold in scores["coverage"]:
        hover_text = f"--min-confidence {threshold['min_confidence']:g}"
        points.append((100 * threshold["answered"], 100 * threshold["accuracy"], hover_text))
    return plot.chart(
        [
            plot.lines([[(x, y) for x, y, _ in points]], "", color=plot.WINNER, width=1.75),
            plot.dots(points, "", color=plot.WINNER, size=5),
        ],
        plot.titled_axis("Images answered (%)", range=[0, 102]),
        plot.titled_axis("Accuracy (%)", range=[0, 102]),
        showlegend=False,
        margin=_MARGIN,
    )
