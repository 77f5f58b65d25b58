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

Point = Mapping[str, Any]


class UnitCube:
    """groups: the axis of each column of `features`."""

    def __init__(self, space: Mapping[str, BaseDistribution]) -> None:
        self._axes = {name: _axis(distribution) for name, distribution in space.items()}
        widths = [1 if axis.ordered else axis.levels for axis in self._axes.values()]
        self.groups = np.repeat(np.arange(len(widths)), widths)
        self.dimensions = len(widths)

    def locate(self, points: Sequence[Point]) -> Array:
        axes = self._axes.items()
        return np.column_stack([axis.units([p[name] for p in points]) for name, axis in axes])

    def point(self, unit: Array) -> dict[str, Any]:
        pairs = zip(self._axes.items(), unit.tolist(), strict=True)
        return {name: axis.value(share) for (name, axis), share in pairs}

    def features(self, units: Array) -> Array:
        """What distances are taken in. Numbers keep their order; other choices are all 1 apart."""
        columns = []
        for axis, unit in zip(self._axes.values(), units.T, strict=True):
            level = np.minimum(np.floor(unit * axis.levels), axis.levels - 1)[:, None]
            if not axis.levels:
                columns.append(unit[:, None])
            elif axis.ordered:
                columns.append(level / max(axis.levels - 1, 1))
            else:
                columns.append((level == np.arange(axis.levels)) / np.sqrt(2))
        return np.hstack(columns)


class _Choices:
    """Each takes an equal part of the axis, numbers in rising order."""

    def __init__(self, choices: Sequence[Any]) -> None:
        self.ordered = all(type(choice) in (int, float) for choice in choices)
        self._choices = sorted(choices) if self.ordered else list(choices)
        self.levels = len(choices)

    def units(self, values: list[Any]) -> Array:
        return (np.array([self._choices.index(value) for value in values]) + 0.5) / self.levels

    def value(self, unit: float) -> Any:
        return self._choices[min(int(unit * self.levels), self.levels - 1)]


class _Numbers:
    """levels: how many equal steps it has; 0 if it is continuous or logarithmic."""

    ordered = True

    def __init__(self, span: FloatDistribution | IntDistribution) -> None:
        self._span, step = span, span.step or 0
        self.levels = round((span.high - span.low) / step) + 1 if step and not span.log else 0
        # Half a step beyond each end gives the ends their full share after rounding.
        ends = np.array([span.low - step / 2, span.high + step / 2])
        self._start, self._end = (np.log(ends) if span.log else ends).tolist()

    def units(self, values: list[Any]) -> Array:
        scaled = np.log(values) if self._span.log else np.array(values, dtype=float)
        return (scaled - self._start) / (self._end - self._start or 1)

    def value(self, unit: float) -> float:
        span, value = self._span, self._start + unit * (self._end - self._start)
        value = math.exp(value) if span.log else value
        if span.step:
            value = span.low + span.step * round((value - span.low) / span.step)
        return min(max(value, span.low), span.high)


def _axis(distribution: BaseDistribution) -> _Choices | _Numbers:
    if isinstance(distribution, CategoricalDistribution):
        return _Choices(distribution.choices)
    assert isinstance(distribution, FloatDistribution | IntDistribution)
    return _Numbers(distribution)
