"""The charts of how the search went."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from search.report import plot
from search.report.plot import Chart, Trace
from search.report.text import metric_name, time_unit
from search.state.ranking import leaderboard, score
from search.state.records import Run, Trial

# More lines than this hide each other, and only slow the page.
_MOST_LINES = 300


class MarkerStyle(NamedTuple):
    name: str
    colour: str
    size: int = 6
    width: float = 1
    prominent: bool = False


_STOPPED = MarkerStyle("Stopped", plot.STOPPED)
_COMPLETE = MarkerStyle("Complete", plot.COMPLETE)
_PRIORS = MarkerStyle("Default", plot.PRIORS, 10, 2.5, prominent=True)
_WINNER = MarkerStyle("Winner", plot.WINNER, 11, 2.5, prominent=True)


class TrialMarkers:
    """ranked: the leaderboard. scores: trial number -> its best validation, in percent."""

    def __init__(self, run: Run, winner: Trial) -> None:
        self.run, self.winner = run, winner
        self.ranked = leaderboard(run)
        self.sampled = len(self.ranked) > _MOST_LINES
        self.scores = {trial.number: 100 * score(trial, run.metric)[0] for trial in self.ranked}

    def by_kind(self, trials: Iterable[Trial]) -> dict[MarkerStyle, list[Trial]]:
        """In the order of drawing, so that the winner is on top."""
        groups: dict[MarkerStyle, list[Trial]] = {
            _STOPPED: [],
            _COMPLETE: [],
            _PRIORS: [],
            _WINNER: [],
        }
        special = {0: _PRIORS, self.winner.number: _WINNER}
        for trial in trials:
            ordinary = _COMPLETE if trial.state == "complete" else _STOPPED
            groups[special.get(trial.number, ordinary)].append(trial)
        return groups

    def dots(self, point_of: Callable[[Trial], tuple[float, float] | None]) -> list[Trace]:
        """Return a dot for each trial that has a point, coloured by its kind."""
        traces = []
        for kind, trials in self.by_kind(self.ranked).items():
            placed = [(point, trial) for trial in trials if (point := point_of(trial))]
            points = [(x, y, f"Trial {trial.number}: {y:.1f}") for (x, y), trial in placed]
            rim = {"color": "white", "width": 1.5 if kind.prominent else 0}
            traces.append(plot.dots(points, kind.name, color=kind.colour, size=kind.size, line=rim))
        return traces

    def sample(self) -> list[Trial]:
        """Trials evenly spread over the leaderboard, always with the winner and the priors."""
        step = math.ceil(len(self.ranked) / _MOST_LINES)
        kept = (0, self.winner.number)
        return [t for rank, t in enumerate(self.ranked) if rank % step == 0 or t.number in kept]

    def hover(self, trial: Trial) -> str:
        return f"Trial {trial.number}: {self.scores[trial.number]:.1f}"


def progress_chart(marks: TrialMarkers) -> Chart:
    """The search's validations in the order that they came in, by the compute spent until then."""
    trials = marks.run.search_trials
    unit, length = time_unit(sum(trial.seconds for trial in trials if trial.origin is None))
    steps: list[tuple[float, float]] = []
    peaks: dict[int, float] = {}
    spent, evaluations = 0.0, [(e, trial) for trial in trials for e in trial.evaluations]
    for evaluation, trial in sorted(evaluations, key=lambda item: item[0].time):
        spent += evaluation.seconds / length if trial.origin is None else 0
        value = 100 * evaluation.val[marks.run.metric]
        if value == marks.scores.get(trial.number):
            peaks.setdefault(trial.number, spent)
        if trial.number in marks.scores and (not steps or value > steps[-1][1]):
            steps.append((spent, value))
    steps.append((spent, steps[-1][1]))
    return plot.chart(
        [
            plot.lines([steps], "Best so far", color=plot.INK, width=1.5, shape="hv"),
            *marks.dots(lambda trial: (peaks[trial.number], marks.scores[trial.number])),
        ],
        plot.titled(f"Compute ({unit})", rangemode="tozero"),
        plot.titled(f"Best validation {metric_name(marks.run.metric)} (%)"),
        showlegend=False,
    )


def learning_curves(marks: TrialMarkers) -> Chart:
    def curve(trial: Trial) -> list[tuple[float, float]]:
        return [(e.epoch, 100 * e.val[marks.run.metric]) for e in trial.evaluations]

    traces = []
    for kind, trials in marks.by_kind(marks.sample()).items():
        ends = [(*curve(trial)[-1], marks.hover(trial)) for trial in trials]
        line = plot.lines(map(curve, trials), kind.name, color=kind.colour, width=kind.width)
        dots = plot.dots(ends, kind.name, color=kind.colour, size=kind.size)
        traces += [line | {"opacity": 1 if kind.prominent else 0.6}, dots]
    return plot.chart(
        traces,
        plot.titled("Epoch", rangemode="tozero", showgrid=False),
        plot.titled(f"Validation {metric_name(marks.run.metric)} (%)"),
        shapes=[plot.rule(rung) for rung in marks.run.rungs],
        showlegend=False,
    )
