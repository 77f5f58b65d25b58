"""A sweep's result: its scores at each value, as JSON, a table and a plot for a paper."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from search.report import plot
from search.report.tables import MISSING, Table, percent, points, store
from search.report.text import metric_name, value_text
from search.space import Value
from search.state.records import Trial
from search.state.significance import CONFIDENCE, mean_interval, t_test

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NAME = "sweep"


@dataclass(frozen=True)
class SweepPoint:
    """The trainings at one value.

    Args:
        value: The setting's value.
        scores: The best validation of each seed that reached one, by seed.
        broken: How many of its trainings diverged or failed.
    """

    value: Value
    scores: dict[int, float]
    broken: int

    @classmethod
    def of(cls, value: Value, trials: Sequence[Trial], metric: str) -> Self:
        """Collect the scores. A training that diverged counts with its best score before that."""
        scores = {
            trial.seed: best.val[metric]
            for trial in trials
            if trial.state != "failed" and (best := trial.best(metric))
        }
        return cls(value, scores, sum(trial.state != "complete" for trial in trials))

    @property
    def mean(self) -> float | None:
        """The mean over the seeds; None if none gave a score."""
        return statistics.fmean(self.scores.values()) if self.scores else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """Student's interval for the mean; None with fewer than two scores."""
        return mean_interval(list(self.scores.values()), None)


@dataclass(frozen=True)
class Sweep:
    """One setting's effect on the winner.

    Args:
        folder: Where its journal and files are.
        param: The setting.
        metric: The validation metric, such as "hm".
        winner: The number of the trial that is varied.
        winners_value: The value that the search chose.
        points: The results, in the order of the values.
        following: The other settings that the space changes along with this one.
    """

    folder: Path
    param: str
    metric: str
    winner: int
    winners_value: Value
    points: list[SweepPoint]
    following: list[str]

    @property
    def reference(self) -> SweepPoint:
        """The point that the others are compared with: the winner's own, or else the first."""
        own = (point for point in self.points if point.value == self.winners_value)
        return next(own, self.points[0])

    @property
    def legend(self) -> str:
        """What the table's figures are."""
        along = f" The space changes {', '.join(self.following)} with it." if self.following else ""
        return (
            f"Trial {self.winner} at each {self.param}, trained to full length on fresh seeds and "
            f"scored on validation, in percent. The {CONFIDENCE:.0%} intervals are over seeds, and "
            f"a difference is paired by seed.{along}"
        )

    def records(self) -> list[dict[str, Any]]:
        """Return each point's `value`, `mean` and `interval`, as `sweep --json` prints them."""
        return [
            {"value": p.value, "mean": p.mean, "interval": p.interval and list(p.interval)}
            for p in self.points
        ]

    def table(self) -> Table:
        """Return a row for each value."""
        versus = f"Difference from {value_text(self.reference.value)}"
        rows = []
        for point in self.points:
            mean, ends = point.mean, point.interval
            row = {
                self.param: value_text(point.value),
                f"Validation {metric_name(self.metric)}": MISSING
                if mean is None
                else percent(mean),
                "Interval": f"{percent(ends[0])} to {percent(ends[1])}" if ends else MISSING,
                versus: self._difference(point),
                "Seeds": str(len(point.scores)),
            }
            if any(each.broken for each in self.points):
                row["Diverged or failed"] = str(point.broken)
            rows.append(row)
        return Table.of(rows)

    def save(self) -> None:
        """Write `sweep.json`, the table as Markdown, LaTeX and CSV, and the plot."""
        from search.report.comparison import charts

        store(self.folder / f"{NAME}.json", json.dumps(self.records(), indent=2) + "\n")
        self.table().save(self.folder, NAME)
        with charts.styled():
            charts.save(self._figure(), self.folder, NAME, ("png", "svg", "pdf"))

    def _difference(self, point: SweepPoint) -> str:
        reference = self.reference
        seeds = sorted(point.scores.keys() & reference.scores.keys())
        if point is reference or not seeds:
            return MISSING
        own, theirs = ([each.scores[seed] for seed in seeds] for each in (point, reference))
        gap = t_test(own, theirs, paired=True)
        if gap.margin is None:
            return points(gap.difference)
        low, high = gap.difference - gap.margin, gap.difference + gap.margin
        return f"{points(gap.difference)} ({points(low)} to {points(high)})"

    def _figure(self) -> "Figure":
        from matplotlib.figure import Figure

        figure = Figure(figsize=(4.6, 3.2))
        axes = figure.subplots()
        for place, point in enumerate(self.points):
            scores = [100 * score for score in point.scores.values()]
            axes.plot([place + 0.12] * len(scores), scores, ".", color=plot.STOPPED)
            if point.interval:
                ends = [100 * end for end in point.interval]
                axes.plot([place, place], ends, "_-", color=plot.WINNER, linewidth=1)
            if point.mean is not None:
                axes.plot(place, 100 * point.mean, "o", color=plot.WINNER)
        labels = [plot.shortened(value_text(point.value)) for point in self.points]
        axes.set_xticks(range(len(labels)), labels)
        axes.set_xlim(-0.5, len(labels) - 0.5)
        axes.set(xlabel=self.param, ylabel=f"Validation {metric_name(self.metric)} (%)")
        axes.set_title(f"Mean with {CONFIDENCE:.0%} interval; grey dots are seeds", fontsize=9)
        return figure
