"""The result of a sweep: its scores at each value, as JSON, a table and a plot for a paper."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from search.report import plot
from search.report.tables import MISSING, Table, percent, signed_points, write_or_remove
from search.report.text import metric_name, value_text
from search.space import Value
from search.state.records import Trial
from search.state.significance import CONFIDENCE, mean_interval, t_test

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FILE_STEM = "sweep"


@dataclass(frozen=True)
class SweepPoint:
    """The trainings of a sweep at one value of its setting.

    Args:
        value: The setting's value.
        scores: The best validation score of each training that has one, as a fraction, by seed.
        failures: How many of its trainings diverged or failed.
    """

    value: Value
    scores: dict[int, float]
    failures: int

    @classmethod
    def of(cls, value: Value, trials: Sequence[Trial], metric: str) -> Self:
        """Collect the scores of the trainings at one value.

        Args:
            value: The setting's value.
            trials: Its trainings, one for each seed.
            metric: The validation metric, such as "hm".

        Returns:
            The point. A training that diverged counts with its best score before that, and one
            that failed does not count.
        """
        scores = {}
        for trial in trials:
            best = None if trial.state == "failed" else trial.best(metric)
            if best:
                scores[trial.seed] = best.val[metric]
        return cls(value, scores, failures=sum(trial.state != "complete" for trial in trials))

    @property
    def mean(self) -> float | None:
        """The mean score over the seeds, or None if no seed gave a score."""
        return statistics.fmean(self.scores.values()) if self.scores else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """Student's 95% interval for the mean, or None with fewer than two scores."""
        return mean_interval(list(self.scores.values()), None)


@dataclass(frozen=True)
class Sweep:
    """The validation scores of a search's winner at several values of one setting.

    Args:
        folder: Where the sweep's journal and files are.
        param: The setting that is varied.
        metric: The validation metric, such as "hm".
        winner: The number of the search trial whose configuration is varied.
        winners_value: The value that the search chose.
        points: The results, in the order of the values.
        dependent_settings: The other settings that the space changes along with this one.
    """

    folder: Path
    param: str
    metric: str
    winner: int
    winners_value: Value
    points: list[SweepPoint]
    dependent_settings: list[str]

    @property
    def reference(self) -> SweepPoint:
        """The point that the others are compared with: the winner's value, or else the first."""
        matching = (point for point in self.points if point.value == self.winners_value)
        return next(matching, self.points[0])

    @property
    def legend(self) -> str:
        """The sentences that explain the table's figures."""
        text = (
            f"Trial {self.winner} at each {self.param}, trained to full length on fresh seeds and "
            f"scored on validation, in percent. The {CONFIDENCE:.0%} intervals are over seeds, and "
            "a difference is paired by seed."
        )
        if self.dependent_settings:
            text += f" The space changes {', '.join(self.dependent_settings)} with it."
        return text

    def records(self) -> list[dict[str, Any]]:
        """Return each point's `value`, `mean` and `interval`, as `sweep --json` prints them."""
        return [
            {
                "value": point.value,
                "mean": point.mean,
                "interval": list(point.interval) if point.interval else None,
            }
            for point in self.points
        ]

    def table(self) -> Table:
        """Return a row for each value, with its score and its difference from the reference."""
        score_title = f"Validation {metric_name(self.metric)}"
        difference_title = f"Difference from {value_text(self.reference.value)}"
        has_failures = any(point.failures for point in self.points)
        rows = []
        for point in self.points:
            interval = point.interval
            row = {
                self.param: value_text(point.value),
                score_title: MISSING if point.mean is None else percent(point.mean),
                "Interval": " to ".join(map(percent, interval)) if interval else MISSING,
                difference_title: self._difference_text(point),
                "Seeds": str(len(point.scores)),
            }
            if has_failures:
                row["Diverged or failed"] = str(point.failures)
            rows.append(row)
        return Table.of(rows)

    def save(self) -> None:
        """Write `sweep.json`, the table as Markdown, LaTeX and CSV, and the plot, to `folder`."""
        from search.report.comparison import charts

        write_or_remove(
            self.folder / f"{_FILE_STEM}.json", json.dumps(self.records(), indent=2) + "\n"
        )
        self.table().save(self.folder, _FILE_STEM)
        with charts.styled():
            charts.save(self._figure(), self.folder, _FILE_STEM, ("png", "svg", "pdf"))

    def _difference_text(self, point: SweepPoint) -> str:
        """Return a point's difference from the reference, paired by seed, with its interval."""
        reference = self.reference
        seeds = sorted(point.scores.keys() & reference.scores.keys())
        if point is reference or not seeds:
            return MISSING
        point_scores = [point.scores[seed] for seed in seeds]
        reference_scores = [reference.scores[seed] for seed in seeds]
        gap = t_test(point_scores, reference_scores, paired=True)
        if gap.margin is None:
            return signed_points(gap.difference)
        low = signed_points(gap.difference - gap.margin)
        high = signed_points(gap.difference + gap.margin)
        return f"{signed_points(gap.difference)} ({low} to {high})"

    def _figure(self) -> "Figure":
        from matplotlib.figure import Figure

        figure = Figure(figsize=(4.6, 3.2))
        axes = figure.subplots()
        for x, point in enumerate(self.points):
            scores = [100 * score for score in point.scores.values()]
            axes.plot([x + 0.12] * len(scores), scores, ".", color=plot.STOPPED)
            if point.interval:
                ends = [100 * end for end in point.interval]
                axes.plot([x, x], ends, "_-", color=plot.WINNER, linewidth=1)
            if point.mean is not None:
                axes.plot(x, 100 * point.mean, "o", color=plot.WINNER)
        labels = [plot.shorten(value_text(point.value)) for point in self.points]
        axes.set_xticks(range(len(labels)), labels)
        axes.set_xlim(-0.5, len(labels) - 0.5)
        axes.set(xlabel=self.param, ylabel=f"Validation {metric_name(self.metric)} (%)")
        axes.set_title(f"Mean with {CONFIDENCE:.0%} interval; grey dots are seeds", fontsize=9)
        return figure
