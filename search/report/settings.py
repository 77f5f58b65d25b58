"""What each setting does: a sentence, tables and charts of `search.effects`."""

import math
import random

from search.effects import Effect, Effects
from search.effects.estimation import FEWEST_TRIALS
from search.report import plot
from search.report.axes import ChartAxis
from search.report.plot import Chart
from search.report.search_charts import TrialMarkers
from search.report.tables import MISSING, Table, percent
from search.report.text import value_text
from search.state.records import Run, Trial

_FINDINGS = {"matters": "matters", "negligible": "no effect", "unclear": "cannot tell"}
_BAND = "rgba(11,110,110,0.13)"


def finding(run: Run, effects: Effects | None) -> str:
    """Return which settings mattered, which did not, and for which the trials cannot tell."""
    if not run.space.searched:
        return "None was searched."
    if effects is None:
        return f"The trials cannot tell: that takes {FEWEST_TRIALS} or more, with unequal scores."
    found = {kind: [e for e in effects.settings if e.finding == kind] for kind in _FINDINGS}
    sentences = [
        f"{effect.name} matters ({effect.importance:.0%} of the variation that settings cause; "
        f"best at {value_text(effect.best_value)})."
        for effect in found["matters"]
    ]
    if found["negligible"]:
        sentences.append(f"No effect: {', '.join(effect.name for effect in found['negligible'])}.")
    if found["unclear"] and found["matters"]:
        sentences.append("For the rest the trials cannot tell, but protoprop sweep can.")
    elif found["unclear"]:
        first = found["unclear"][0]
        low, high = first.importance_interval
        sentences.append(
            f"The trials cannot tell which settings matter. The likeliest is {first.name}, with an "
            f"estimated {first.importance:.0%} of the variation that they cause ({low:.0%} to "
            f"{high:.0%}). To find out, run protoprop sweep --param {first.parameter.name}."
        )
    return " ".join(sentences)


def importance_table(effects: Effects | None) -> Table:
    """Return a row for each setting, the most important first."""
    return Table.of(
        {
            "Setting": effect.name,
            "Importance": percent(effect.importance),
            "Interval": " to ".join(map(percent, effect.importance_interval)),
            "Best on average": value_text(effect.best_value)
            if effect.finding == "matters"
            else MISSING,
            "Best minus worst": percent(max(effect.mean) - min(effect.mean)),
            "Finding": _FINDINGS[effect.finding],
        }
        for effect in (effects.settings if effects else [])
    )


def effects_table(effects: Effects | None) -> Table:
    """Return the figures behind the charts of the effects: a row for each setting and value."""
    return Table.of(
        {
            "Setting": effect.name,
            "Value": value_text(value),
            "Expected score": percent(mean),
            "Low": percent(low),
            "High": percent(high),
        }
        for effect in (effects.settings if effects else [])
        for value, mean, low, high in zip(
            effect.values, effect.mean, effect.low, effect.high, strict=True
        )
    )


def effect_chart(marks: TrialMarkers, effects: Effects, effect: Effect) -> Chart:
    """Return one setting's effect with its interval, over each trial's score at full length."""
    axis = ChartAxis(effect.parameter)
    places = [axis.position(value) or 0.0 for value in effect.values]

    def path(scores: list[float]) -> list[tuple[float, float]]:
        return sorted(zip(places, (100 * score for score in scores), strict=True))

    if axis.choices:
        bars = zip(path(effect.low), path(effect.high), strict=True)
        means = [(x, y, f"Expected: {y:.1f}") for x, y in path(effect.mean)]
        estimate = [
            plot.lines(bars, "", color=plot.INK, width=2),
            plot.dots(means, "", color=plot.INK, size=8, symbol="square"),
        ]
    else:
        outline = [*path(effect.low), *reversed(path(effect.high))]
        band = plot.lines([outline], "", width=0) | {"fill": "toself", "fillcolor": _BAND}
        estimate = [band, plot.lines([path(effect.mean)], "", color=plot.INK, width=2)]

    scores = {number: 100 * score for number, score in effects.full_length.items()}
    every = [*scores.values(), *(100 * s for e in effects.settings for s in (*e.low, *e.high))]
    margin = 0.05 * (max(every) - min(every)) + 0.5

    def point(trial: Trial) -> tuple[float, float] | None:
        applies = marks.run.space.parameters[axis.parameter.name].given(trial.params)
        place = _place(axis, trial, 0.25) if applies is effect.parameter else None
        return (
            None if place is None or trial.number not in scores else (place, scores[trial.number])
        )

    return plot.chart(
        [*marks.dots(point), *estimate],
        plot.labelled(axis.ticks(), range=[-0.25, 1.25] if axis.choices else [-0.1, 1.1]),
        {"range": [min(every) - margin, max(every) + margin]},
        height=190,
        showlegend=False,
    )


def parallel_chart(marks: TrialMarkers, scores: dict[int, float], score_name: str) -> Chart:
    """Return the trials' settings and these scores as parallel coordinates.

    They are drawn as lines, because plotly's own parallel coordinates need WebGL.
    """
    axes = [ChartAxis(parameter) for parameter in marks.run.space.searched]
    high = math.ceil(100 * max(scores.values()))
    low = min(math.floor(100 * min(scores.values())), high - 1)

    def path(trial: Trial) -> list[tuple[float, float]]:
        places = [_place(axis, trial, 0 if trial is marks.winner else 0.04) for axis in axes]
        places.append((100 * scores[trial.number] - low) / (high - low))
        return [(column, place) for column, place in enumerate(places) if place is not None]

    trials = [trial for trial in marks.sample() if trial.number in scores]
    trials.sort(key=lambda trial: scores[trial.number], reverse=True)
    top = math.ceil(len(trials) / 10)
    lines = [
        plot.lines(map(path, trials[top:]), "Others", color="#d9dee3", width=1),
        plot.lines(map(path, trials[:top]), "Best tenth", color=plot.COMPLETE, width=1),
    ]
    lines += [
        plot.lines(map(path, own), kind.name, color=kind.colour, width=kind.width)
        for kind, own in marks.by_kind(trials).items()
        if kind.prominent
    ]
    names = [*(axis.parameter.name for axis in axes), score_name]
    ticks = [*(axis.ticks() for axis in axes), [(0.0, str(low)), (1.0, str(high))]]
    return plot.chart(
        lines,
        plot.labelled(
            enumerate(names), range=[-0.4, len(names) - 0.6], showgrid=True, gridcolor=plot.STOPPED
        ),
        {"visible": False, "range": [-0.08, 1.08]},
        height=380,
        annotations=[_tag(x, y, text) for x, column in enumerate(ticks) for y, text in column],
    )


def _place(axis: ChartAxis, trial: Trial, spread: float) -> float | None:
    """Trials that share a listed value are spread by a share of the step between values."""
    name = axis.parameter.name
    position = axis.position(trial.params[name]) if name in trial.params else None
    if position is None or not axis.choices:
        return position
    return position + random.Random(trial.number).uniform(-spread, spread) / len(axis.choices)


def _tag(x: float, y: float, text: str) -> dict[str, object]:
    label = {"text": plot.plain(plot.shortened(text, 14)), "font": {"size": 11, "color": plot.INK}}
    return label | {"x": x, "y": y, "showarrow": False, "bgcolor": "rgba(255,255,255,0.85)"}
