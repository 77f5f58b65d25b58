"""The charts of how the search went, and of what each parameter did."""

import math
import random
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from search.records import Run, Trial
from search.report import plot
from search.report.axes import Axis
from search.report.compute import compute, progress
from search.report.plot import Chart, Trace
from search.report.text import capitalised, metric_name, time_unit
from search.sampling import importances
from search.selection import Contender, leaderboard, score

# More lines than this hide each other, and only slow the page.
MOST_LINES = 300
# fANOVA takes a second for this many trials, and ten for 2,000.
MOST_ANALYSED = 250


class _Kind(NamedTuple):
    name: str
    colour: str
    size: int
    width: float


# In the order of drawing, so that the winner is on top.
_KINDS = _STOPPED, _COMPLETE, _PRIORS, _WINNER = (
    _Kind("Stopped", plot.STOPPED, 5, 1),
    _Kind("Complete", plot.COMPLETE, 6, 1),
    _Kind("Priors", plot.PRIORS, 10, 2.5),
    _Kind("Winner", plot.WINNER, 11, 2.5),
)


class SearchCharts:
    """Each method gives None, or nothing, where there are too few trials to draw."""

    def __init__(self, run: Run, winner: Contender) -> None:
        self._run, self._winner = run, winner.trial
        self._ranked = leaderboard(run)
        self._scores = {t.number: 100 * score(t, run.metric)[0] for t in self._ranked}
        self._measure = f"validation {metric_name(run.metric)}"
        self._axes = [Axis(p) for p in run.space.searched] if len(self._ranked) > 1 else []

    def progress(self) -> Chart | None:
        if len(self._ranked) < 2:
            return None
        total = compute(self._run).search
        unit, length = time_unit(total)
        spent = {trial.number: seconds / length for trial, seconds in progress(self._run)}
        best = list(accumulate((self._scores[number] for number in spent), max))
        steps = [*zip(spent.values(), best, strict=True), (total / length, best[-1])]
        return plot.chart(
            [
                plot.lines([steps], "Best so far", color=plot.INK, width=1.5, shape="hv"),
                *self._dots(lambda trial: spent[trial.number]),
            ],
            plot.titled(f"Compute ({unit})", rangemode="tozero"),
            plot.titled(f"Best {self._measure} (%)"),
            showlegend=False,
        )

    def learning_curves(self) -> Chart:
        def curve(trial: Trial) -> list[tuple[float, float]]:
            return [(e.epoch, 100 * e.val[self._run.metric]) for e in trial.evaluations]

        traces = []
        for kind, trials in self._by_kind(self._sample()):
            ends = [(*curve(trial)[-1], self._hover(trial)) for trial in trials]
            line = plot.lines(map(curve, trials), kind.name, color=kind.colour, width=kind.width)
            dots = plot.dots(ends, kind.name, color=kind.colour, size=kind.size - 2)
            traces += [line | {"opacity": 1 if kind in (_WINNER, _PRIORS) else 0.6}, dots]
        return plot.chart(
            traces,
            plot.titled("Epoch", rangemode="tozero", showgrid=False),
            plot.titled(f"{capitalised(self._measure)} (%)"),
            shapes=[plot.rule(rung) for rung in self._run.rungs],
            showlegend=False,
        )

    def importance(self) -> Chart | None:
        trials = self._run.search_trials
        if len(trials) > MOST_ANALYSED:
            trials = random.Random(0).sample(trials, MOST_ANALYSED)
        shares = importances(replace(self._run, trials=trials)) if len(self._axes) > 1 else {}
        if not shares:
            return None
        bars = {
            "type": "bar",
            "orientation": "h",
            "x": list(shares.values()),
            "y": list(range(len(shares))),
            "text": [f"{share:.0%}" for share in shares.values()],
            "textposition": "outside",
            "cliponaxis": False,
            "hoverinfo": "skip",
            "marker": {"color": plot.COMPLETE},
        }
        return plot.chart(
            [bars],
            {"visible": False, "range": [0, 1.15 * max(shares.values())]},
            plot.labelled(enumerate(shares), autorange="reversed", ticklabelstandoff=8),
            height=20 + 26 * len(shares),
            bargap=0.35,
        )

    def slices(self) -> dict[str, Chart]:
        low, high = min(self._scores.values()), max(self._scores.values())
        margin = 0.05 * (high - low) + 0.5
        return {
            axis.parameter.name: plot.chart(
                self._dots(partial(self._place, axis, spread=0.25)),
                plot.labelled(axis.ticks(), range=[-0.25, 1.25] if axis.choices else [-0.1, 1.1]),
                {"range": [low - margin, high + margin]},
                height=190,
                showlegend=False,
            )
            for axis in self._axes
        }

    def parallel(self) -> Chart | None:
        """Drawn as lines, because plotly's own parallel coordinates need WebGL."""
        if not self._axes:
            return None
        low, high = (
            math.floor(min(self._scores.values())),
            math.floor(max(self._scores.values())) + 1,
        )

        def path(trial: Trial) -> list[tuple[float, float]]:
            places = [self._place(axis, trial, 0.04) for axis in self._axes]
            places.append((self._scores[trial.number] - low) / (high - low))
            return [(column, place) for column, place in enumerate(places) if place is not None]

        sample = self._sample()
        top = {trial.number for trial in self._ranked[: math.ceil(len(self._ranked) / 10)]}
        leading, others = _Kind("Best tenth", plot.COMPLETE, 0, 1), _Kind("Others", "#d9dee3", 0, 1)
        groups = [
            (others, [trial for trial in sample if trial.number not in top]),
            (leading, [trial for trial in sample if trial.number in top]),
            *(group for group in self._by_kind(sample) if group[0] in (_PRIORS, _WINNER)),
        ]
        names = [*(axis.parameter.name for axis in self._axes), metric_name(self._run.metric)]
        ticks = [*(axis.ticks() for axis in self._axes), [(0.0, str(low)), (1.0, str(high))]]
        return plot.chart(
            [plot.lines(map(path, ts), k.name, color=k.colour, width=k.width) for k, ts in groups],
            plot.labelled(enumerate(names), range=[-0.4, len(names) - 0.6])
            | {"showgrid": True, "gridcolor": plot.STOPPED},
            {"visible": False, "range": [-0.08, 1.08]},
            height=380,
            annotations=[_tag(x, y, text) for x, marks in enumerate(ticks) for y, text in marks],
        )

    def _by_kind(self, trials: Iterable[Trial]) -> list[tuple[_Kind, list[Trial]]]:
        groups: dict[_Kind, list[Trial]] = {kind: [] for kind in _KINDS}
        for trial in trials:
            ordinary = _COMPLETE if trial.state == "complete" else _STOPPED
            special = {0: _PRIORS, self._winner.number: _WINNER}
            groups[special.get(trial.number, ordinary)].append(trial)
        return list(groups.items())

    def _dots(self, x_of: Callable[[Trial], float | None]) -> list[Trace]:
        traces = []
        for kind, trials in self._by_kind(self._ranked):
            placed = [(x, trial) for trial in trials if (x := x_of(trial)) is not None]
            points = [(x, self._scores[trial.number], self._hover(trial)) for x, trial in placed]
            rim = {"color": "white", "width": 1.5 if kind in (_WINNER, _PRIORS) else 0}
            traces.append(plot.dots(points, kind.name, color=kind.colour, size=kind.size, line=rim))
        return traces

    def _sample(self) -> list[Trial]:
        """Trials evenly spread over the leaderboard, always with the winner and the priors."""
        step = math.ceil(len(self._ranked) / MOST_LINES)
        kept = (0, self._winner.number)
        return [t for rank, t in enumerate(self._ranked) if rank % step == 0 or t.number in kept]

    def _place(self, axis: Axis, trial: Trial, spread: float) -> float | None:
        """Trials that share a listed value are spread by a share of the step between values."""
        name = axis.parameter.name
        position = axis.position(trial.params[name]) if name in trial.params else None
        if position is None or not axis.choices or trial is self._winner:
            return position
        return position + random.Random(trial.number).uniform(-spread, spread) / len(axis.choices)

    def _hover(self, trial: Trial) -> str:
        return f"Trial {trial.number}: {self._scores[trial.number]:.1f}"


def _tag(x: float, y: float, text: str) -> dict[str, Any]:
    label = {"text": plot.plain(plot.shortened(text, 14)), "font": {"size": 11, "color": plot.INK}}
    return label | {"x": x, "y": y, "showarrow": False, "bgcolor": "rgba(255,255,255,0.85)"}
