"""A space's parameters as Optuna's distributions."""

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
    """ranked: a list of numbers becomes its ranks, so that neighbours inform each other."""

    def __init__(self, parameter: Parameter, name: str, ranked: bool, grid: bool) -> None:
        self.parameter, self.name, span = parameter, name, parameter.range
        values: Any = parameter.values
        numbers = all(type(value) in (int, float) for value in values)
        self._ranks: list[Value] = sorted(values) if ranked and numbers else []
        self.distribution: CategoricalDistribution | FloatDistribution | IntDistribution
        if span is None:
            ranks = self._ranks and IntDistribution(0, len(values) - 1)
            self.distribution = ranks or CategoricalDistribution(values)
            return
        # Optuna has no steps on a log scale. There `decode` rounds, and a grid needs no scale.
        log, high = span.log and not grid, span.nearest(span.high)
        step = None if log else span.step
        if span.integer:
            self.distribution = IntDistribution(int(span.low), int(high), log, int(step or 1))
        else:
            self.distribution = FloatDistribution(span.low, high, log, step)

    def encode(self, value: Any) -> Any:
        if self._ranks:
            return self._ranks.index(value)
        return int(value) if isinstance(self.distribution, IntDistribution) else value

    def decode(self, value: Any) -> Value:
        span = self.parameter.range
        return span.nearest(value) if span else self._ranks[value] if self._ranks else value

    def suggest(self, trial: optuna.Trial) -> Value:
        name, kind = self.name, self.distribution
        if isinstance(kind, CategoricalDistribution):
            return trial.suggest_categorical(name, kind.choices)
        draw: Any = trial.suggest_int if isinstance(kind, IntDistribution) else trial.suggest_float
        return self.decode(draw(name, kind.low, kind.high, step=kind.step, log=kind.log))


class Axes:
    """The searched parameters. A trial has those that matter to it, with their own values.

    Each case of a parameter is an axis of its own, such as `lr (model=crm)`.

    dense: for a model that needs one space for all trials. Lists of numbers are ranked, and an
    axis that does not matter to a trial is at its prior.
    """

    def __init__(self, space: Space, dense: bool) -> None:
        self.space, self._dense = space, dense
        self._by_parameter = {
            parameter.name: [
                Axis(case, _label(parameter, case), dense, space.sampler == "grid")
                for case in (parameter, *parameter.cases)
                if len(case.values) != 1
            ]
            for parameter in space.searched
        }
        self.by_name = {axis.name: axis for axes in self._by_parameter.values() for axis in axes}
        self.distributions: dict[str, BaseDistribution] = {
            name: axis.distribution for name, axis in self.by_name.items()
        }

    def encode(self, params: Params) -> dict[str, Any]:
        """Return a configuration as Optuna's parameters."""
        point, chosen = {}, Params()
        for name, parameter in self.space.parameters.items():
            for axis in self._asked(parameter, chosen):
                case = axis.parameter
                applies = case is parameter.given(chosen)
                value = params.get(name, case.prior) if applies else case.prior
                if case.allows(value):
                    point[axis.name] = axis.encode(value)
            if name in params:
                chosen[name] = params[name]
        return point

    def decode(self, point: Mapping[str, Any]) -> Params:
        """Return the configuration that Optuna's parameters mean."""
        return self._configuration(lambda axis: axis.decode(point[axis.name]))

    def suggest(self, trial: optuna.Trial) -> Params:
        """Return the configuration that the trial's sampler proposes."""
        return self._configuration(lambda axis: axis.suggest(trial))

    def _configuration(self, value_of: Callable[[Axis], Value]) -> Params:
        chosen: Params = {}
        for name, parameter in self.space.parameters.items():
            case = parameter.given(chosen)
            value = case.prior
            for axis in self._asked(parameter, chosen):
                drawn = value_of(axis)
                value = drawn if axis.parameter is case else value
            if parameter.active(chosen):
                chosen[name] = value
        return self.space.complete(chosen)

    def _asked(self, parameter: Parameter, chosen: Params) -> list[Axis]:
        axes = self._by_parameter.get(parameter.name, [])
        if self._dense or not axes:
            return axes
        case = parameter.given(chosen)
        matters = self.space.matters(parameter, chosen)
        return [axis for axis in axes if matters and axis.parameter is case]


def _label(parameter: Parameter, case: Parameter) -> str:
    if case is parameter:
        return parameter.name
    conditions = (f"{name}={'|'.join(map(str, values))}" for name, values in case.when.items())
    return f"{parameter.name} ({', '.join(conditions)})"
