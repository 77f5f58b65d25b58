"""The charts of how the search went."""

from itertools import accumulate

from search.records import Trial
from search.report import plot
from search.report.compute import compute, progress
from search.report.marks import Marks
from search.report.plot import Chart
from search.report.text import metric_name, time_unit


def progress_chart(marks: Marks) -> Chart:
    total = compute(marks.run).search
    unit, length = time_unit(total)
    spent = {trial.number: seconds / length for trial, seconds in progress(marks.run)}
    best = list(accumulate((marks.scores[number] for number in spent), max))
    steps = [*zip(spent.values(), best, strict=True), (total / length, best[-1])]
    return plot.chart(
        [
            plot.lines([steps], "Best so far", color=plot.INK, width=1.5, shape="hv"),
            *marks.dots(lambda trial: spent[trial.number]),
        ],
        plot.titled(f"Compute ({unit})", rangemode="tozero"),
        plot.titled(f"Best validation {metric_name(marks.run.metric)} (%)"),
        showlegend=False,
    )


def learning_curves(marks: Marks) -> Chart:
    def curve(trial: Trial) -> list[tuple[float, float]]:
        return [(e.epoch, 100 * e.val[marks.run.metric]) for e in trial.evaluations]

    traces = []
    for kind, trials in marks.by_kind(marks.sample()).items():
        ends = [(*curve(trial)[-1], marks.hover(trial)) for trial in trials]
        line = plot.lines(map(curve, trials), kind.name, color=kind.colour, width=kind.width)
        dots = plot.dots(ends, kind.name, color=kind.colour, size=kind.size - 2)
        traces += [line | {"opacity": 1 if kind.prominent else 0.6}, dots]
    return plot.chart(
        traces,
        plot.titled("Epoch", rangemode="tozero", showgrid=False),
        plot.titled(f"Validation {metric_name(marks.run.metric)} (%)"),
        shapes=[plot.rule(rung) for rung in marks.run.rungs],
        showlegend=False,
    )
