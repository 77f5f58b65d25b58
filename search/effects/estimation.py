"""Estimates of each setting's effect and importance from a run's trials, with 95% intervals."""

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

MIN_TRIALS = 8
# The time of the fit grows as the cube of the number of scores, so a larger search is sampled.
_MAX_TRIALS = 250
# An effect is negligible if its best and its worst score are surely closer than this.
_NEGLIGIBLE_DIFFERENCE = 0.01
_POSTERIOR_DRAWS = 1000
# The effect of a range is given at so many values.
_GRID_SIZE = 12
# An effect is averaged over so many random configurations, unless the caller gives others.
_REFERENCE_CONFIGURATIONS = 200
_QUANTILES = (1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2

Finding = Literal["matters", "negligible", "unclear"]


@dataclass(frozen=True)
class Effect:
    """The effect of one setting on the score of a whole training, averaged over the other settings.

    Scores and shares are fractions.

    Args:
        name: The setting and, if it has cases, the one meant, such as `lr (model=crm)`.
        parameter: Its entry in the space.
        values: The values at which the effect is given, numbers in rising order.
        mean: The expected score at each value.
        low: The lower end of each score's interval. The interval shows the uncertainty relative to
            the mean over all values, and not that of the mean itself.
        high: The upper end of each score's interval.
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
    """The estimated effects of a search's settings.

    Args:
        settings: Each searched setting that the trials varied, the most important first.
        full_length: Each modelled trial's expected score if it is trained to the end, by number.
    """

    settings: list[Effect]
    full_length: dict[int, float]


def estimate_effects(run: Run, configurations: Sequence[Params] = ()) -> Effects | None:
    """Estimate each setting's effect on the run's metric at the end of a training.

    Trials that were pruned count too, with their scores at the rungs that they reached.

    Args:
        run: The search, which need not have ended.
        configurations: The configurations to average over. If empty, a random sample of the space.

    Returns:
        The effects. None if too few trials have a score, all have the same, or no setting varies.
    """
    axes = Axes(run.space, dense=True)
    points = {trial.number: axes.encode(trial.params) for trial in run.search_trials}
    trials = [
        trial
        for trial in run.trials_in_space
        if _learning_curve(run, trial) and len(points[trial.number]) == len(axes.by_name)
    ]
    if len(trials) > _MAX_TRIALS:
        trials = random.Random(0).sample(trials, _MAX_TRIALS)
    curves = [_learning_curve(run, trial) for trial in trials]
    last_scores = {curve[-1] for curve in curves}
    if len(trials) < MIN_TRIALS or len(last_scores) == 1:
        return None

    tried = _applicable_values(axes, [trial.params for trial in trials])
    reference = _applicable_values(axes, configurations or _random_configurations(axes))
    varied_axes = [
        axis
        for name, axis in axes.by_name.items()
        if len({point[name] for point in tried if name in point}) > 1
        and any(name in point for point in reference)
    ]
    if not varied_axes:
        return None

    # Until a trial is complete, the furthest rung that any has reached stands for the end.
    epochs = [*run.rungs, run.space.largest("epochs")][: max(map(len, curves))]
    grids = [_grid_values(axis) for axis in varied_axes]
    factors = [
        _create_factor(axis, grid, tried, reference)
        for axis, grid in zip(varied_axes, grids, strict=True)
    ]
    with threadpool_limits(1):  # One thread gives the same sums on any number of cores.
        model = LearningCurveModel(factors, curves, epochs)
        draws_by_axis = model.draw_effects(_POSTERIOR_DRAWS)
    variances = np.column_stack(
        [draws**2 @ factor.weights for draws, factor in zip(draws_by_axis, factors, strict=True)]
    )
    # A setting causes no variance in the configurations to which it does not apply.
    variances *= [np.mean([axis.name in point for point in reference]) for axis in varied_axes]
    variance_shares = variances / variances.sum(axis=1, keepdims=True)
    effects = [
        _summarize_effect(axis, grid, draws, shares, model.full_length_mean())
        for axis, grid, draws, shares in zip(
            varied_axes, grids, draws_by_axis, variance_shares.T, strict=True
        )
    ]
    scores = model.full_length_scores().clip(0, 1).tolist()
    return Effects(
        settings=sorted(effects, key=lambda effect: -effect.importance),
        full_length={trial.number: score for trial, score in zip(trials, scores, strict=True)},
    )


def _learning_curve(run: Run, trial: Trial) -> tuple[float, ...]:
    """Return a trial's score at each rung that it reached. One that diverged gets no better."""
    if trial.state == "diverged":
        return (best_score_until(trial, run.metric),) * (len(run.rungs) + 1)
    return () if trial.state == "failed" else scores_by_rung(trial, run.metric, run.rungs)


def _applicable_values(axes: Axes, configurations: Sequence[Params]) -> list[dict[str, Any]]:
    """Return each configuration's values on those axes that can change its training.

    On the others, dense axes give it the prior, which must not get the credit for its score.
    """
    sparse_axes = Axes(axes.space, dense=False)
    points = []
    for params in configurations:
        applicable = sparse_axes.encode(params)
        values = axes.encode(params)
        points.append({name: value for name, value in values.items() if name in applicable})
    return points


def _random_configurations(axes: Axes) -> list[Params]:
    cube = UnitCube(axes.distributions)
    units = np.random.default_rng(0).random((_REFERENCE_CONFIGURATIONS, cube.dimensions))
    return [axes.decode(cube.point(unit)) for unit in units]


def _grid_values(axis: Axis) -> list[Any]:
    """Return all of an axis's values, or some spread over its range, as Optuna has them."""
    cube = UnitCube({axis.name: axis.distribution})
    count = len(axis.parameter.values)
    units = (np.arange(count) + 0.5) / count if count else np.linspace(0, 1, _GRID_SIZE)
    return list(dict.fromkeys(cube.point(unit[None])[axis.name] for unit in units))


def _create_factor(
    axis: Axis, grid: list[Any], tried: list[dict[str, Any]], reference: list[dict[str, Any]]
) -> Factor:
    """Return an axis as a factor, with each grid value weighted by the reference points near it."""
    cube = UnitCube({axis.name: axis.distribution})

    def features_of(points: list[dict[str, Any]]) -> Array:
        return cube.features(cube.locate(points))

    grid_features = features_of([{axis.name: value} for value in grid])
    reference = [point for point in reference if axis.name in point]
    nearest = cdist(features_of(reference), grid_features).argmin(axis=1)
    weights = np.bincount(nearest, minlength=len(grid)) / len(reference)
    tried_features = features_of([{axis.name: point.get(axis.name, grid[0])} for point in tried])
    applies = np.array([axis.name in point for point in tried], dtype=float)
    return Factor(tried_features, grid_features, weights, applies)


def _summarize_effect(
    axis: Axis, grid: list[Any], draws: Array, variance_shares: Array, mean_score: float
) -> Effect:
    """Return the means and intervals of posterior draws of a main effect and of its importance."""
    low, high = np.quantile(mean_score + draws, _QUANTILES, axis=0).clip(0, 1)
    low_share, high_share = np.quantile(variance_shares, _QUANTILES).tolist()
    return Effect(
        name=axis.name,
        parameter=axis.parameter,
        values=[axis.decode(value) for value in grid],
        mean=(mean_score + draws.mean(axis=0)).clip(0, 1).tolist(),
        low=low.tolist(),
        high=high.tolist(),
        importance=float(variance_shares.mean()),
        importance_interval=(low_share, high_share),
        finding=_classify_effect(draws),
    )


def _classify_effect(draws: Array) -> Finding:
    """Return whether an effect is surely small, surely not zero at some value, or neither.

    The test for zero allows for multiple comparisons, since it looks at all the values.
    """
    if np.quantile(np.ptp(draws, axis=1), CONFIDENCE) < _NEGLIGIBLE_DIFFERENCE:
        return "negligible"
    mean = draws.mean(axis=0)
    deviation = draws.std(axis=0) + 1e-12
    critical_value = np.quantile((np.abs(draws - mean) / deviation).max(axis=1), CONFIDENCE)
    return "matters" if (np.abs(mean) / deviation).max() > critical_value else "unclear"
