"""What `best/` does on the test images: sentences, a table and two charts."""

from protoprop.support.wording import counted
from search.report import plot
from search.report.plot import Chart
from search.report.tables import Table, metric_text, percent
from search.state.records import DeliveredScores
from search.state.significance import CONFIDENCE

_QUOTED_CONFIDENCE = 0.8
_MARGIN = {"l": 8, "r": 12, "t": 40, "b": 8}  # the save button would cover the surest answers


def legend(found: DeliveredScores) -> str:
    """Return what the columns of `table` are."""
    ends = found["hm_interval"]
    span = f". Over pairs, the {CONFIDENCE:.0%} interval of its HM is {_span(ends)}" if ends else ""
    return (
        f"Of the {counted(found['images'], 'image')}, {found['unseen_images']:,} show an unseen "
        "pair. The first five columns are accuracies. HM and AUC are lower than a paper's, as the "
        "model also chooses among pairs that the test does not have, and its bias was fitted "
        f"before the test{span}. ECE is the mean gap between probability and accuracy."
    )


def _span(ends: tuple[float, float]) -> str:
    return f"{percent(ends[0])} to {percent(ends[1])}"


def when_sure(found: DeliveredScores) -> str:
    point = next((p for p in found["coverage"] if p["min_confidence"] >= _QUOTED_CONFIDENCE), None)
    does = "no image"
    if point:
        answered, right = percent(point["answered"]), percent(point["accuracy"])
        does = f"{answered}% of images, {right}% of those rightly"
    return f"With --min-confidence {_QUOTED_CONFIDENCE} it answers {does}."


def by_protocol(found: DeliveredScores) -> str:
    """Its figures that can stand beside a paper's, in each world that it has them for."""
    own = found["protocol"]
    places = {"": "", "_open": "in the open world, ", "_closed": "in the closed world, "}
    figures = (
        f"{place}HM {percent(own[f'hm{world}'])} and AUC {percent(own[f'auc{world}'])}"
        for world, place in places.items()
        if f"hm{world}" in own
    )
    return f"By the same protocol, best/ has {'; '.join(figures)}."


def table(found: DeliveredScores) -> Table:
    names = {"accuracy": "Accuracy", "seen_accuracy": "Seen", "unseen_accuracy": "Unseen"}
    names |= {"attribute_accuracy": "Attribute", "object_accuracy": "Object"}
    names |= {"hm": "HM", "auc": "AUC", "ece": "ECE"}
    groups = found.get("groups", {})
    return Table.of(
        ({"Group": name} if groups else {}) | {t: metric_text(own, key) for key, t in names.items()}
        for name, own in [("all", found), *groups.items()]
    )


def of_groups(found: DeliveredScores) -> str:
    if "groups" not in found:
        return ""
    text = "In the row 'all', every label of an image must be right, and HM and AUC are means."
    if images := found["new_combination_images"]:
        text += (
            f" Of {counted(images, 'image')} whose combination no training image has, it gets "
            f"{percent(found['new_combination_accuracy'])}% right."
        )
    return text


def reliability_chart(found: DeliveredScores) -> Chart:
    bins = found["reliability"]
    marks = [
        (100 * b["confidence"], 100 * b["accuracy"], counted(int(b["images"]), "image"))
        for b in bins
    ]
    sizes = [5 + 25 * (b["images"] / found["images"]) ** 0.5 for b in bins]
    return plot.chart(
        [
            plot.lines([[(0, 0), (100, 100)]], "", color=plot.STOPPED, width=1, dash="dot"),
            plot.dots(marks, "", color=plot.WINNER, size=sizes),
        ],
        plot.titled("Probability given (%)", range=[0, 102]),
        plot.titled("Accuracy (%)", range=[0, 102]),
        showlegend=False,
        margin=_MARGIN,
    )


def coverage_chart(found: DeliveredScores) -> Chart:
    marks = [
        (100 * p["answered"], 100 * p["accuracy"], f"--min-confidence {p['min_confidence']:g}")
        for p in found["coverage"]
    ]
    return plot.chart(
        [
            plot.lines([[mark[:2] for mark in marks]], "", color=plot.WINNER, width=1.75),
            plot.dots(marks, "", color=plot.WINNER, size=5),
        ],
        plot.titled("Images answered (%)", range=[0, 102]),
        plot.titled("Accuracy (%)", range=[0, 102]),
        showlegend=False,
        margin=_MARGIN,
    )
