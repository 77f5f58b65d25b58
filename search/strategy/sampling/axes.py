"""The translation between a space's parameters and Optuna's distributions."""

from collections.abc import Callable, Mapping
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from search.space import Parameter, Params, Space, Value


class Axis:
    """One searched parameter, or one case of it, as a parameter of Optuna.

    Args:
        parameter: The parameter or the case, with its values or its range.
        name: The name that Optuna knows it by.
        ranked: Whether a list of numbers becomes their ranks, so that neighbours inform each other.
        grid: Whether it is for a grid search, which ignores a log scale and keeps the steps.

    Attributes:
        distribution: Optuna's distribution for it.
    """

    def __init__(self, parameter: Parameter, name: str, ranked: bool, grid: bool) -> None:
        self.parameter = parameter
        self.name = name
        values: Any = parameter.values
        are_numbers = all(type(value) in (int, float) for value in values)
        self._values_by_rank: list[Value] = sorted(values) if ranked and are_numbers else []
        self.distribution: CategoricalDistribution | FloatDistribution | IntDistribution
        span = parameter.range
        if span is None:
            if self._values_by_rank:
                self.distribution = IntDistribution(0, len(values) - 1)
            else:
                self.distribution = CategoricalDistribution(values)
            return
        # Optuna has no steps on a log scale. There `decode` rounds, and a grid needs no scale.
        log = span.log and not grid
        step = None if log else span.step
        high = span.nearest(span.high)
        if span.integer:
            self.distribution = IntDistribution(int(span.low), int(high), log, int(step or 1))
        else:
            self.distribution = FloatDistribution(span.low, high, log, step)

    def encode(self, value: Any) -> Any:
        """Convert a setting's value to Optuna's.

        Args:
            value: A value that the parameter allows.

        Returns:
            Its rank if the axis is ranked, and otherwise the value itself.
        """
        if self._values_by_rank:
            return self._values_by_rank.index(value)
        return int(value) if isinstance(self.distribution, IntDistribution) else value

    def decode(self, value: Any) -> Value:
        """Convert Optuna's value to the setting's.

        Args:
            value: A value of `distribution`.

        Returns:
            The value that it stands for, which in a range is rounded to the nearest step.
        """
        span = self.parameter.range
        if span:
            return span.nearest(value)
        return self._values_by_rank[value] if self._values_by_rank else value

    def suggest(self, trial: optuna.Trial) -> Value:
        """Ask an Optuna trial's sampler for a value on this axis.

        Args:
            trial: The trial, which records the suggestion.

        Returns:
            The setting's value, already decoded.
        """
        distribution = self.distribution
        if isinstance(distribution, CategoricalDistribution):
            return trial.suggest_categorical(self.name, distribution.choices)
        is_integer = isinstance(distribution, IntDistribution)
        suggest: Any = trial.suggest_int if is_integer else trial.suggest_float
        value = suggest(
            self.name,
            distribution.low,
            distribution.high,
            step=distribution.step,
            log=distribution.log,
        )
        return self.decode(value)


class Axes:
    """The searched parameters of a space, as Optuna's parameters.

    Each case of a parameter is an axis of its own, such as `lr (model=crm)`.

    Args:
        space: The search space.
        dense: Whether every trial has every axis, for a sampler that needs one space for them all.
            Lists of numbers are then ranked, and an axis that is inactive in a trial is at its
            `prior`. Otherwise a trial has only the axes that matter to it, with their own values.

    Attributes:
        by_name: Each axis, by the name that Optuna knows it by.
        distributions: Each axis's distribution, by that name.
    """

    def __init__(self, space: Space, dense: bool) -> None:
        self.space = space
        self._dense = dense
        is_grid = space.sampler == "grid"
        self._by_parameter: dict[str, list[Axis]] = {}
        for parameter in space.searched:
            self._by_parameter[parameter.name] = [
                Axis(case, _axis_name(parameter, case), ranked=dense, grid=is_grid)
                for case in (parameter, *parameter.cases)
                if len(case.values) != 1
            ]
        self.by_name = {axis.name: axis for axes in self._by_parameter.values() for axis in axes}
        self.distributions: dict[str, BaseDistribution] = {
            name: axis.distribution for name, axis in self.by_name.items()
        }

    def encode(self, params: Params) -> dict[str, Any]:
        """Convert a configuration to Optuna's parameters.

        Args:
            params: The configuration.

        Returns:
            The value on each of its axes, by name. A value outside the space is left out.
        """
        point = {}
        chosen: Params = {}
        for name, parameter in self.space.parameters.items():
            for axis in self._axes_to_sample(parameter, chosen):
                case = axis.parameter
                applies = case is parameter.case_for(chosen)
                value = params.get(name, case.prior) if applies else case.prior
                if case.allows(value):
                    point[axis.name] = axis.encode(value)
            if name in params:
                chosen[name] = params[name]
        return point

    def decode(self, point: Mapping[str, Any]) -> Params:
        """Convert Optuna's parameters to a configuration.

        Args:
            point: The value on each axis, by name.

        Returns:
            The whole configuration, with the fixed parameters and without the inactive ones.
        """
        return self._build_configuration(lambda axis: axis.decode(point[axis.name]))

    def suggest(self, trial: optuna.Trial) -> Params:
        """Ask an Optuna trial's sampler for a configuration.

        Args:
            trial: The trial, which records the suggestions.

        Returns:
            The whole configuration, with the fixed parameters and without the inactive ones.
        """
        return self._build_configuration(lambda axis: axis.suggest(trial))

    def _build_configuration(self, value_of: Callable[[Axis], Value]) -> Params:
        """Return the configuration that takes each searched value from the axis of its case."""
        chosen: Params = {}
        for name, parameter in self.space.parameters.items():
            case = parameter.case_for(chosen)
            value = case.prior
            for axis in self._axes_to_sample(parameter, chosen):
                # The other cases' axes are sampled too, so that a dense trial has them all.
                axis_value = value_of(axis)
                if axis.parameter is case:
                    value = axis_value
            if parameter.active(chosen):
                chosen[name] = value
        return self.space.complete(chosen)

    def _axes_to_sample(self, parameter: Parameter, chosen: Params) -> list[Axis]:
        """Return those of a parameter's axes that a trial has, given the values chosen before."""
        axes = self._by_parameter.get(parameter.name, [])
        if self._dense or not axes:
            return axes
        case = parameter.case_for(chosen)
        if not self.space.affects_training(parameter, chosen):
            return []
        return [axis for axis in axes if axis.parameter is case]


def _axis_name(parameter: Parameter, case: Parameter) -> str:
    """Return the parameter's name, followed by the conditions of the case if it is one."""
    if case is parameter:
        return parameter.name
    conditions = (f"{name}={'|'.join(map(str, values))}" for name, values in case.when.items())
    return f"{parameter.name} ({', '.join(conditions)})"
