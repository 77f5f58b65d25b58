"""The charts of a search's progress and of its trials' learning curves."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from search.report import plot
from search.report.plot import Chart, Trace
from search.report.text import metric_name, time_unit
from search.state.ranking import leaderboard, score
from search.state.records import Run, Trial

# More lines than this hide each other, and only slow the page.
_MAX_LINES = 300


class MarkerStyle(NamedTuple):
    """How one kind of trial is drawn.

    Args:
        name: The kind's name in a legend.
        colour: The colour of its dots and lines.
        size: The diameter of its dots, in pixels.
        width: The width of its lines, in pixels.
        prominent: Whether it stands out, as the winner and the default configuration do.
    """

    name: str
    colour: str
    size: int = 6
    width: float = 1
    prominent: bool = False


_STOPPED = MarkerStyle("Stopped", plot.STOPPED)
_COMPLETE = MarkerStyle("Complete", plot.COMPLETE)
_DEFAULT = MarkerStyle("Default", plot.DEFAULT, size=10, width=2.5, prominent=True)
_WINNER = MarkerStyle("Winner", plot.WINNER, size=11, width=2.5, prominent=True)


class TrialMarkers:
    """The ranked trials of a search, with the styles in which every chart draws them.

    Args:
        run: The search.
        winner: The search trial that has won or leads.

    Attributes:
        ranked: The leaderboard, best first.
        is_sampled: Whether there are too many trials to draw a line for each.
        scores: Each ranked trial's best validation score in percent, by trial number.
    """

    def __init__(self, run: Run, winner: Trial) -> None:
        self.run = run
        self.winner = winner
        self.ranked = leaderboard(run)
        self.is_sampled = len(self.ranked) > _MAX_LINES
        self.scores = {trial.number: 100 * score(trial, run.metric)[0] for trial in self.ranked}

    def by_style(self, trials: Iterable[Trial]) -> dict[MarkerStyle, list[Trial]]:
        """Sort trials into stopped ones, complete ones, the default configuration and the winner.

        Args:
            trials: The trials to draw.

        Returns:
            The trials of each of the four styles, in drawing order so that the winner is on top.
        """
        trials_by_style: dict[MarkerStyle, list[Trial]] = {
            _STOPPED: [],
            _COMPLETE: [],
            _DEFAULT: [],
            _WINNER: [],
        }
        for trial in trials:
            trials_by_style[self._style_of(trial)].append(trial)
        return trials_by_style

    def dots(self, point_of: Callable[[Trial], tuple[float, float] | None]) -> list[Trace]:
        """Draw a dot for each ranked trial, in its style.

        Args:
            point_of: Returns a trial's (x, y), or None to leave it out. Hovering shows its y.

        Returns:
            A trace for each style.
        """
        traces = []
        for style, trials in self.by_style(self.ranked).items():
            points = []
            for trial in trials:
                point = point_of(trial)
                if point:
                    x, y = point
                    points.append((x, y, f"Trial {trial.number}: {y:.1f}"))
            rim = {"color": "white", "width": 1.5 if style.prominent else 0}
            trace = plot.dots(points, style.name, color=style.colour, size=style.size, line=rim)
            traces.append(trace)
        return traces

    def sample(self) -> list[Trial]:
        """Return about 300 trials at most, evenly spread by rank, with the winner and trial 0."""
        step = math.ceil(len(self.ranked) / _MAX_LINES)
        always_drawn = (0, self.winner.number)
        return [
            trial
            for rank, trial in enumerate(self.ranked)
            if rank % step == 0 or trial.number in always_drawn
        ]

    def hover_text(self, trial: Trial) -> str:
        """Return the text that is shown on hovering over a trial.

        Args:
            trial: One of the ranked trials.

        Returns:
            Its number and its best score, such as "Trial 7: 81.3".
        """
        return f"Trial {trial.number}: {self.scores[trial.number]:.1f}"

    def _style_of(self, trial: Trial) -> MarkerStyle:
        if trial.number == self.winner.number:
            return _WINNER
        if trial.number == 0:
            return _DEFAULT
        return _COMPLETE if trial.state == "complete" else _STOPPED


def progress_chart(markers: TrialMarkers) -> Chart:
    """Draw the best validation score so far against the compute that had been spent by then.

    Validations count in the order in which they were recorded. Results that a warm start carried
    over cost nothing.

    Args:
        markers: The search's trials.

    Returns:
        A chart with a step line, and a dot for each trial at its best validation.
    """
    trials = markers.run.search_trials
    unit, unit_seconds = time_unit(sum(trial.seconds for trial in trials if trial.origin is None))
    evaluations = [(evaluation, trial) for trial in trials for evaluation in trial.evaluations]

    best_so_far: list[tuple[float, float]] = []
    spent_at_peak: dict[int, float] = {}
    spent = 0.0
    for evaluation, trial in sorted(evaluations, key=lambda item: item[0].time):
        if trial.origin is None:
            spent += evaluation.seconds / unit_seconds
        value = 100 * evaluation.val[markers.run.metric]
        if value == markers.scores.get(trial.number):
            spent_at_peak.setdefault(trial.number, spent)
        if trial.number in markers.scores and (not best_so_far or value > best_so_far[-1][1]):
            best_so_far.append((spent, value))
    best_so_far.append((spent, best_so_far[-1][1]))

    def peak(trial: Trial) -> tuple[float, float]:
        return spent_at_peak[trial.number], markers.scores[trial.number]

    return plot.chart(
        [
            plot.lines([best_so_far], "Best so far", color=plot.INK, width=1.5, shape="hv"),
            *markers.dots(peak),
        ],
        plot.titled_axis(f"Compute ({unit})", rangemode="tozero"),
        plot.titled_axis(f"Best validation {metric_name(markers.run.metric)} (%)"),
        showlegend=False,
    )


def learning_curves(markers: TrialMarkers) -> Chart:
    """Draw the trials' validation scores against their epochs.

    Args:
        markers: The search's trials, of which a large search draws only a sample.

    Returns:
        A chart with a line for each trial, and a dotted vertical line at each rung.
    """
    metric = markers.run.metric

    def curve(trial: Trial) -> list[tuple[float, float]]:
        return [
            (evaluation.epoch, 100 * evaluation.val[metric]) for evaluation in trial.evaluations
        ]

    traces = []
    for style, trials in markers.by_style(markers.sample()).items():
        last_points = [(*curve(trial)[-1], markers.hover_text(trial)) for trial in trials]
        lines = plot.lines(map(curve, trials), style.name, color=style.colour, width=style.width)
        traces.append(lines | {"opacity": 1 if style.prominent else 0.6})
        traces.append(plot.dots(last_points, style.name, color=style.colour, size=style.size))
    return plot.chart(
        traces,
        plot.titled_axis("Epoch", rangemode="tozero", showgrid=False),
        plot.titled_axis(f"Validation {metric_name(metric)} (%)"),
        shapes=[plot.vertical_line(rung) for rung in markers.run.rungs],
        showlegend=False,
    )
