"""Each setting's effect, as `search.effects` estimates it, in sentences, tables and charts."""

import math
import random

from search.effects import Effect, Effects
from search.effects.estimation import MIN_TRIALS
from search.report import plot
from search.report.axes import ChartAxis
from search.report.plot import Chart, Trace
from search.report.search_charts import TrialMarkers
from search.report.tables import MISSING, Table, percent
from search.report.text import value_text
from search.state.records import Run, Trial

_FINDING_TEXTS = {"matters": "matters", "negligible": "no effect", "unclear": "cannot tell"}
_BAND_COLOUR = "rgba(11,110,110,0.13)"


def describe_effects(run: Run, effects: Effects | None) -> str:
    """Say which settings mattered, which did not, and for which the trials cannot tell.

    Args:
        run: The search.
        effects: Its estimated effects, or None if it has too few scores for an estimate.

    Returns:
        One or more sentences.
    """
    if not run.space.searched:
        return "None was searched."
    if effects is None:
        return f"The trials cannot tell: that takes {MIN_TRIALS} or more, with unequal scores."
    important = [effect for effect in effects.settings if effect.finding == "matters"]
    negligible = [effect for effect in effects.settings if effect.finding == "negligible"]
    unclear = [effect for effect in effects.settings if effect.finding == "unclear"]
    sentences = [
        f"{effect.name} matters ({effect.importance:.0%} of the variation that settings cause; "
        f"best at {value_text(effect.best_value)})."
        for effect in important
    ]
    if negligible:
        sentences.append(f"No effect: {', '.join(effect.name for effect in negligible)}.")
    if unclear and important:
        sentences.append("For the rest the trials cannot tell, but protoprop sweep can.")
    elif unclear:
        first = unclear[0]
        low, high = first.importance_interval
        sentences.append(
            f"The trials cannot tell which settings matter. The likeliest is {first.name}, with an "
            f"estimated {first.importance:.0%} of the variation that they cause ({low:.0%} to "
            f"{high:.0%}). To find out, run protoprop sweep --param {first.parameter.name}."
        )
    return " ".join(sentences)


def importance_table(effects: Effects | None) -> Table:
    """Tabulate how much each setting matters.

    Args:
        effects: The estimated effects. None gives an empty table.

    Returns:
        A row for each setting, the most important first, with figures in percent or points.
    """
    if effects is None:
        return Table([], [])
    rows = []
    for effect in effects.settings:
        best_value = value_text(effect.best_value) if effect.finding == "matters" else MISSING
        rows.append(
            {
                "Setting": effect.name,
                "Importance": percent(effect.importance),
                "Interval": " to ".join(map(percent, effect.importance_interval)),
                "Best on average": best_value,
                "Best minus worst": percent(max(effect.mean) - min(effect.mean)),
                "Finding": _FINDING_TEXTS[effect.finding],
            }
        )
    return Table.of(rows)


def effects_table(effects: Effects | None) -> Table:
    """Tabulate the figures behind the charts of the effects.

    Args:
        effects: The estimated effects. None gives an empty table.

    Returns:
        A row for each setting and value, with the expected score and its interval in percent.
    """
    if effects is None:
        return Table([], [])
    return Table.of(
        {
            "Setting": effect.name,
            "Value": value_text(value),
            "Expected score": percent(mean),
            "Low": percent(low),
            "High": percent(high),
        }
        for effect in effects.settings
        for value, mean, low, high in zip(
            effect.values, effect.mean, effect.low, effect.high, strict=True
        )
    )


def effect_chart(markers: TrialMarkers, effects: Effects, effect: Effect) -> Chart:
    """Draw one setting's effect with its interval, over each trial's score at full length.

    Args:
        markers: The search's trials.
        effects: All the estimated effects, so that every such chart has the same vertical range.
        effect: The one to draw.

    Returns:
        The chart, in percent.
    """
    axis = ChartAxis(effect.parameter)
    trial_scores = {number: 100 * score for number, score in effects.full_length.items()}
    all_scores = list(trial_scores.values())
    for any_effect in effects.settings:
        all_scores += [100 * score for score in (*any_effect.low, *any_effect.high)]
    margin = 0.05 * (max(all_scores) - min(all_scores)) + 0.5

    def point_of(trial: Trial) -> tuple[float, float] | None:
        case = markers.run.space.parameters[axis.parameter.name].case_for(trial.params)
        if case is not effect.parameter:
            return None
        position = _jittered_position(axis, trial, jitter=0.25)
        if position is None or trial.number not in trial_scores:
            return None
        return position, trial_scores[trial.number]

    return plot.chart(
        [*markers.dots(point_of), *_estimate_traces(axis, effect)],
        plot.labelled_axis(axis.ticks(), range=[-0.25, 1.25] if axis.choices else [-0.1, 1.1]),
        {"range": [min(all_scores) - margin, max(all_scores) + margin]},
        height=190,
        showlegend=False,
    )


def parallel_chart(markers: TrialMarkers, scores: dict[int, float], score_name: str) -> Chart:
    """Draw the trials' settings and scores as parallel coordinates.

    They are drawn as ordinary lines, because plotly's own parallel coordinates need WebGL.

    Args:
        markers: The search's trials, of which a large search draws only a sample.
        scores: Each trial's score as a fraction, by trial number. Trials without one are left out.
        score_name: The title of the last axis, which has the scores.

    Returns:
        The chart, in which the best tenth, the default configuration and the winner stand out.
    """
    axes = [ChartAxis(parameter) for parameter in markers.run.space.searched]
    high = math.ceil(100 * max(scores.values()))
    low = min(math.floor(100 * min(scores.values())), high - 1)

    def path(trial: Trial) -> list[tuple[float, float]]:
        jitter = 0 if trial is markers.winner else 0.04
        positions = [_jittered_position(axis, trial, jitter) for axis in axes]
        positions.append((100 * scores[trial.number] - low) / (high - low))
        return [(x, y) for x, y in enumerate(positions) if y is not None]

    trials = [trial for trial in markers.sample() if trial.number in scores]
    trials.sort(key=lambda trial: scores[trial.number], reverse=True)
    tenth = math.ceil(len(trials) / 10)
    traces = [
        plot.lines(map(path, trials[tenth:]), "Others", color="#d9dee3", width=1),
        plot.lines(map(path, trials[:tenth]), "Best tenth", color=plot.COMPLETE, width=1),
    ]
    traces += [
        plot.lines(map(path, styled_trials), style.name, color=style.colour, width=style.width)
        for style, styled_trials in markers.by_style(trials).items()
        if style.prominent
    ]

    names = [*(axis.parameter.name for axis in axes), score_name]
    ticks_by_axis = [*(axis.ticks() for axis in axes), [(0.0, str(low)), (1.0, str(high))]]
    tick_labels = [
        _tick_label(x, y, text) for x, ticks in enumerate(ticks_by_axis) for y, text in ticks
    ]
    return plot.chart(
        traces,
        plot.labelled_axis(
            enumerate(names), range=[-0.4, len(names) - 0.6], showgrid=True, gridcolor=plot.STOPPED
        ),
        {"visible": False, "range": [-0.08, 1.08]},
        height=380,
        annotations=tick_labels,
    )


def _estimate_traces(axis: ChartAxis, effect: Effect) -> list[Trace]:
    """Draw an effect as means with error bars for listed values, or as a line in a band."""
    positions = [axis.position(value) or 0.0 for value in effect.values]

    def path(scores: list[float]) -> list[tuple[float, float]]:
        return sorted(zip(positions, (100 * score for score in scores), strict=True))

    if axis.choices:
        bars = zip(path(effect.low), path(effect.high), strict=True)
        means = [(x, y, f"Expected: {y:.1f}") for x, y in path(effect.mean)]
        return [
            plot.lines(bars, "", color=plot.INK, width=2),
            plot.dots(means, "", color=plot.INK, size=8, symbol="square"),
        ]
    outline = [*path(effect.low), *reversed(path(effect.high))]
    band = plot.lines([outline], "", width=0) | {"fill": "toself", "fillcolor": _BAND_COLOUR}
    return [band, plot.lines([path(effect.mean)], "", color=plot.INK, width=2)]


def _jittered_position(axis: ChartAxis, trial: Trial, jitter: float) -> float | None:
    """Return a trial's position on an axis, or None if it has no value there.

    Trials that share a listed value would hide each other, so each is moved at random by up to
    about `jitter` times the step between values.
    """
    name = axis.parameter.name
    position = axis.position(trial.params[name]) if name in trial.params else None
    if position is None or not axis.choices:
        return position
    return position + random.Random(trial.number).uniform(-jitter, jitter) / len(axis.choices)


def _tick_label(x: float, y: float, text: str) -> dict[str, object]:
    label = {"text": plot.escape(plot.shorten(text, 14)), "font": {"size": 11, "color": plot.INK}}
    return label | {"x": x, "y": y, "showarrow": False, "bgcolor": "rgba(255,255,255,0.85)"}
