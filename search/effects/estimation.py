"""From a run's trials to each setting's effect and importance, with intervals."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy.spatial.distance import cdist
from threadpoolctl import threadpool_limits

from search.effects.model import Factor, LearningCurveModel
from search.space import Parameter, Params, Value
from search.state.records import Run, Trial
from search.state.significance import CONFIDENCE
from search.strategy.curves import best_score_until, scores_by_rung
from search.strategy.sampling.axes import Axes, Axis
from search.strategy.sampling.cube import UnitCube
from search.strategy.sampling.gaussian_process import Array

FEWEST_TRIALS = 8
# The fit takes the cube of the number of scores, so a larger search is sampled.
MOST_TRIALS = 250
# An effect is negligible if its best and its worst value are surely closer than this.
NEGLIGIBLE = 0.01
_DRAWS = 1000
_GRID_VALUES = 12
_REFERENCE_CONFIGURATIONS = 200
_QUANTILES = (1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2

Finding = Literal["matters", "negligible", "unclear"]


@dataclass(frozen=True)
class Effect:
    """What one setting does to the score of a whole training, averaged over the other settings.

    Args:
        name: The setting and, if it has cases, the one meant, such as `lr (model=crm)`.
        parameter: Its entry in the space.
        values: The values at which the effect is given, numbers in rising order.
        mean: The expected score at each value.
        low: The lower end of each score's interval, relative to the mean over all values.
        high: The upper end.
        importance: Its share in the variance that all settings' main effects have.
        importance_interval: The interval of that share.
        finding: Whether the trials show that it matters, show that it does not, or cannot tell.
    """

    name: str
    parameter: Parameter
    values: list[Value]
    mean: list[float]
    low: list[float]
    high: list[float]
    importance: float
    importance_interval: tuple[float, float]
    finding: Finding

    @property
    def best_value(self) -> Value:
        """The value with the highest expected score."""
        return self.values[self.mean.index(max(self.mean))]


@dataclass(frozen=True)
class Effects:
    """What a search has found out about its settings.

    Args:
        settings: Each searched setting that the trials varied, the most important first.
        full_length: By trial number, the score that it has or should have when trained to the end.
    """

    settings: list[Effect]
    full_length: dict[int, float]


def estimate_effects(run: Run, among: Sequence[Params] = ()) -> Effects | None:
    """Estimate each setting's effect on the run's metric at full length.

    Args:
        run: The search, which need not have ended.
        among: The configurations to average over, if they are not all those of the space.

    Returns:
        The effects, or None if too few trials have a score, or all have the same.
    """
    axes = Axes(run.space, dense=True)
    points = {trial.number: axes.encode(trial.params) for trial in run.search_trials}
    trials = [
        trial
        for trial in run.trials_in_space
        if _curve(run, trial) and len(points[trial.number]) == len(axes.by_name)
    ]
    if len(trials) > MOST_TRIALS:
        trials = random.Random(0).sample(trials, MOST_TRIALS)
    curves = [_curve(run, trial) for trial in trials]
    tried = [points[trial.number] for trial in trials]
    varied = [axis for name, axis in axes.by_name.items() if len({p[name] for p in tried}) > 1]
    if len(trials) < FEWEST_TRIALS or not varied or len({curve[-1] for curve in curves}) == 1:
        return None

    # Until a trial is complete, the furthest rung that any has reached stands for the end.
    epochs = [*run.rungs, run.space.largest("epochs")][: max(map(len, curves))]
    reference = [axes.encode(params) for params in among or _random_configurations(axes)]
    grids = [_grid(axis) for axis in varied]
    factors = [_factor(a, g, tried, reference) for a, g in zip(varied, grids, strict=True)]
    with threadpool_limits(1):  # the same sums on any number of cores
        model = LearningCurveModel(factors, curves, epochs)
        draws = model.draw_effects(_DRAWS)
    variances = np.column_stack([d**2 @ f.weights for d, f in zip(draws, factors, strict=True)])
    shares = variances / variances.sum(axis=1, keepdims=True)
    effects = [
        _effect(axis, grid, own, share, model.full_length_mean())
        for axis, grid, own, share in zip(varied, grids, draws, shares.T, strict=True)
    ]
    expected = zip(trials, model.full_length_scores().clip(0, 1).tolist(), strict=True)
    return Effects(
        sorted(effects, key=lambda effect: -effect.importance),
        {trial.number: score for trial, score in expected},
    )


def _curve(run: Run, trial: Trial) -> tuple[float, ...]:
    """Return its score at each rung that it reached. One that diverged gets no better."""
    if trial.state == "diverged":
        return (best_score_until(trial, run.metric),) * (len(run.rungs) + 1)
    return () if trial.state == "failed" else scores_by_rung(trial, run.metric, run.rungs)


def _random_configurations(axes: Axes) -> list[Params]:
    cube = UnitCube(axes.distributions)
    units = np.random.default_rng(0).random((_REFERENCE_CONFIGURATIONS, cube.dimensions))
    return [axes.decode(cube.point(unit)) for unit in units]


def _grid(axis: Axis) -> list[Any]:
    """Return all of an axis's values, or so many spread over its range, as Optuna has them."""
    cube = UnitCube({axis.name: axis.distribution})
    count = len(axis.parameter.values)
    units = (np.arange(count) + 0.5) / count if count else np.linspace(0, 1, _GRID_VALUES)
    return list(dict.fromkeys(cube.point(unit[None])[axis.name] for unit in units))


def _factor(
    axis: Axis, grid: list[Any], tried: list[dict[str, Any]], reference: list[dict[str, Any]]
) -> Factor:
    cube = UnitCube({axis.name: axis.distribution})

    def located(points: list[dict[str, Any]]) -> Array:
        return cube.features(cube.locate(points))

    on_grid = located([{axis.name: value} for value in grid])
    nearest = cdist(located(reference), on_grid).argmin(axis=1)
    weights = np.bincount(nearest, minlength=len(grid)) / len(reference)
    return Factor(located(tried), on_grid, weights)


def _effect(axis: Axis, grid: list[Any], draws: Array, shares: Array, average: float) -> Effect:
    low, high = np.quantile(average + draws, _QUANTILES, axis=0).clip(0, 1)
    least, most = np.quantile(shares, _QUANTILES).tolist()
    return Effect(
        axis.name,
        axis.parameter,
        [axis.decode(value) for value in grid],
        (average + draws.mean(axis=0)).clip(0, 1).tolist(),
        low.tolist(),
        high.tolist(),
        float(shares.mean()),
        (least, most),
        _finding(draws),
    )


def _finding(draws: Array) -> Finding:
    """Say that it matters if some value is surely off the mean, allowing for looking at all."""
    if np.quantile(np.ptp(draws, axis=1), CONFIDENCE) < NEGLIGIBLE:
        return "negligible"
    mean, deviation = draws.mean(axis=0), draws.std(axis=0) + 1e-12
    by_chance = np.quantile((np.abs(draws - mean) / deviation).max(axis=1), CONFIDENCE)
    return "matters" if (np.abs(mean) / deviation).max() > by_chance else "unclear"
