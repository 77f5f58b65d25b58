"""Optuna's distributions as a unit cube, so that many points can be drawn and scored at once."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from search.strategy.sampling.gaussian_process import Array

# A point gives each parameter's value, by name.
Point = Mapping[str, Any]


class UnitCube:
    """A search space as a unit cube, with an axis from 0 to 1 for each parameter.

    A uniform draw from the cube is a uniform draw from the space, on a log scale where a
    distribution has one.

    Args:
        space: Optuna's distribution for each parameter, by name.

    Attributes:
        dimensions: The number of axes.
        column_axes: For each column of `features`, the index of the axis that it belongs to.
    """

    def __init__(self, space: Mapping[str, BaseDistribution]) -> None:
        self._axes = {name: _create_axis(distribution) for name, distribution in space.items()}
        widths = [1 if axis.is_ordered else axis.value_count for axis in self._axes.values()]
        self.column_axes = np.repeat(np.arange(len(widths)), widths)
        self.dimensions = len(widths)

    def locate(self, points: Sequence[Point]) -> Array:
        """Convert parameter values to coordinates in the cube.

        Args:
            points: The points, each with all of the parameters.

        Returns:
            Their coordinates, with shape (points, dimensions).
        """
        columns = [
            axis.to_units([point[name] for point in points]) for name, axis in self._axes.items()
        ]
        return np.column_stack(columns)

    def point(self, unit: Array) -> dict[str, Any]:
        """Convert coordinates in the cube to parameter values.

        Args:
            unit: One point's coordinates from 0 to 1, with shape (dimensions,).

        Returns:
            Each parameter's value by name, rounded to one that its distribution allows.
        """
        coordinates = zip(self._axes.items(), unit.tolist(), strict=True)
        return {name: axis.to_value(coordinate) for (name, axis), coordinate in coordinates}

    def features(self, units: Array) -> Array:
        """Convert coordinates in the cube to the features between which distances are measured.

        A number is one column from 0 to 1, and keeps its order. Other choices are one-hot columns,
        scaled so that any two choices are 1 apart.

        Args:
            units: The coordinates, with shape (points, dimensions).

        Returns:
            The features, with shape (points, columns).
        """
        columns = []
        for axis, unit in zip(self._axes.values(), units.T, strict=True):
            count = axis.value_count
            if not count:
                columns.append(unit[:, None])
                continue
            index = np.minimum(np.floor(unit * count), count - 1)[:, None]
            if axis.is_ordered:
                columns.append(index / max(count - 1, 1))
            else:
                columns.append((index == np.arange(count)) / np.sqrt(2))
        return np.hstack(columns)


class _ChoiceAxis:
    """An axis on which each choice takes an equal part. Numbers are in rising order."""

    def __init__(self, choices: Sequence[Any]) -> None:
        self.is_ordered = all(type(choice) in (int, float) for choice in choices)
        self._choices = sorted(choices) if self.is_ordered else list(choices)
        self.value_count = len(choices)

    def to_units(self, values: list[Any]) -> Array:
        indices = np.array([self._choices.index(value) for value in values])
        return (indices + 0.5) / self.value_count

    def to_value(self, unit: float) -> Any:
        return self._choices[min(int(unit * self.value_count), self.value_count - 1)]


class _NumberAxis:
    """An axis for a range of numbers. Its `value_count` is 0 if it is continuous or logarithmic."""

    is_ordered = True

    def __init__(self, distribution: FloatDistribution | IntDistribution) -> None:
        self._distribution = distribution
        step = distribution.step or 0
        self.value_count = 0
        if step and not distribution.log:
            self.value_count = round((distribution.high - distribution.low) / step) + 1
        # Half a step beyond each end gives the ends their full share after rounding.
        ends = np.array([distribution.low - step / 2, distribution.high + step / 2])
        self._start, self._end = (np.log(ends) if distribution.log else ends).tolist()

    def to_units(self, values: list[Any]) -> Array:
        scaled = np.log(values) if self._distribution.log else np.array(values, dtype=float)
        return (scaled - self._start) / (self._end - self._start or 1)

    def to_value(self, unit: float) -> float:
        low, high, step = self._distribution.low, self._distribution.high, self._distribution.step
        value = self._start + unit * (self._end - self._start)
        if self._distribution.log:
            value = math.exp(value)
        if step:
            value = low + step * round((value - low) / step)
        return min(max(value, low), high)


def _create_axis(distribution: BaseDistribution) -> _ChoiceAxis | _NumberAxis:
    if isinstance(distribution, CategoricalDistribution):
        return _ChoiceAxis(distribution.choices)
    assert isinstance(distribution, FloatDistribution | IntDistribution)
    return _NumberAxis(distribution)
