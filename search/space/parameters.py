"""The entries under `parameters` in a space file.

Their syntax is that of Weights & Biases sweeps, with the further keys `prior`, `when` and `cases`.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from protoprop.settings import COUPLED_SETTINGS, DataConfig, Settings
from protoprop.support.errors import FieldError, did_you_mean

Value = str | int | float | bool | None
# A configuration maps the names of settings to their values.
Params = dict[str, Value]

_ENTRY_KEYS = ("value", "values", "min", "max", "q", "distribution", "prior", "when", "cases")
_LINEAR = ("uniform", "int_uniform", "q_uniform")
_LOGARITHMIC = ("log_uniform_values", "q_log_uniform_values")
# Trials scored under different protocols could not be ranked against each other.
_NEVER_SEARCHED = ("world", "topk")
# Values are rounded to 12 decimal places, and steps are counted in floats.
_MIN_STEP = 1e-12
_MAX_STEPS = 1e15
# Every combination of `COUPLED_SETTINGS` is checked before a search, so their number is limited.
_MAX_COMBINATIONS = 2_000


@dataclass(frozen=True)
class Range:
    """A range of numbers, with both ends included.

    Args:
        low: The lower end.
        high: The upper end.
        log: Whether it is sampled on a logarithmic scale.
        step: If it is given, the range holds only `low + k × step` for whole numbers k.
        integer: Whether it holds only whole numbers.
    """

    low: float
    high: float
    log: bool = False
    step: float | None = None
    integer: bool = False

    def nearest(self, value: float) -> float:
        """Clip a number to the range, and round it to the nearest step.

        Args:
            value: Any number.

        Returns:
            The nearest number in the range, as an `int` if the range is of whole numbers.
        """
        value = min(max(value, self.low), self.high)
        if self.step or self.integer:
            step = self.step or 1
            last_index = math.floor((self.high - self.low) / step + 1e-9)
            index = min(round((value - self.low) / step), last_index)
            value = round(self.low + step * index, 12)
        return int(value) if self.integer else value

    def at(self, share: float) -> float:
        """Interpolate between the ends of the range, on its linear or logarithmic scale.

        Args:
            share: The fraction of the way from `low` (0) to `high` (1).

        Returns:
            The number at that point, which is not rounded to a step.
        """
        if self.log:
            return self.low * (self.high / self.low) ** share
        return self.low + (self.high - self.low) * share

    def middle(self) -> float:
        """Return the number in the range nearest to its centre, which is geometric if `log`."""
        if self.log:
            return self.nearest(math.sqrt(self.low * self.high))
        return self.nearest((self.low + self.high) / 2)


@dataclass(frozen=True)
class Parameter:
    """A setting of a space, which is fixed, chosen from a list, or drawn from a range.

    Args:
        name: The setting's name.
        prior: Its value in the default configuration.
        values: The values to choose from, of which a fixed setting has one and a range none.
        range: The range to draw from, or None if the values are listed.
        when: It is sampled only while each parameter named here has one of the values listed.
        cases: Alternative values or ranges. The first whose own `when` holds replaces these.
    """

    name: str
    prior: Value
    values: tuple[Value, ...] = ()
    range: Range | None = None
    when: dict[str, tuple[Value, ...]] = field(default_factory=dict)
    cases: tuple["Parameter", ...] = ()

    @property
    def fixed(self) -> bool:
        """Whether it leaves the sampler no choice, though its value may differ between cases."""
        return all(len(case.values) == 1 for case in (self, *self.cases))

    @property
    def conditions(self) -> set[str]:
        """The names of the parameters that its own `when` and those of its cases depend on."""
        return {name for case in (self, *self.cases) for name in case.when}

    @property
    def merged_cases(self) -> "Parameter":
        """A parameter without cases whose values or range cover those of all this one's cases."""
        if not self.cases:
            return self
        all_cases = self, *self.cases
        all_values = (value for case in all_cases for value in case.values)
        values: list[Any] = list(dict.fromkeys(all_values))
        spans = [case.range for case in all_cases if case.range]
        if not spans:
            return replace(self, values=tuple(values), cases=())
        ends = [value for value in values if value is not None]
        ends += [end for span in spans for end in (span.low, span.high)]
        log = all(span.log for span in spans) and min(ends) > 0
        span = Range(min(ends), max(ends), log, integer=spans[0].integer)
        return replace(self, values=(), range=span, cases=())

    def case_for(self, params: Mapping[str, Value]) -> "Parameter":
        """Return the case of this parameter that applies in a configuration.

        Args:
            params: The values of the other parameters.

        Returns:
            The first case whose `when` holds, or else the parameter itself.
        """
        return next((case for case in self.cases if case.active(params)), self)

    def nearest(self, value: Value) -> Value:
        """Replace a value by one that the parameter allows, without regard to its cases.

        Args:
            value: Any value.

        Returns:
            The value itself if it is allowed, else the nearest in the range, or else the `prior`.
        """
        if self.allows(value):
            return value
        if self.range and isinstance(value, int | float):
            return self.range.nearest(value)
        return self.prior

    def allows(self, value: Value) -> bool:
        """Return whether the parameter can take a value, without regard to its cases.

        Args:
            value: Any value.

        Returns:
            True if it is listed, or lies in the range and on a step, up to rounding.
        """
        if self.range is None:
            return value in self.values
        return isinstance(value, int | float) and math.isclose(self.range.nearest(value), value)

    def active(self, params: Mapping[str, Value]) -> bool:
        """Return whether the parameter's `when` holds in a configuration.

        Args:
            params: The values of the other parameters. A condition on a missing one fails.

        Returns:
            True if every condition holds, or if there is none.
        """
        return all(name in params and params[name] in self.when[name] for name in self.when)

    def to_dict(self) -> dict[str, Any]:
        """Return the parameter's entry as a space file spells it."""
        entry: dict[str, Any]
        if self.range is not None:
            span = self.range
            distribution = "log_uniform_values" if span.log else "uniform"
            entry = {"min": span.low, "max": span.high, "prior": self.prior}
            if span.step:
                entry |= {"distribution": f"q_{distribution}", "q": span.step}
            elif span.integer and not span.log:
                entry["distribution"] = "int_uniform"
            else:
                entry["distribution"] = distribution
        elif len(self.values) == 1:
            entry = {"value": self.prior}
        else:
            entry = {"values": list(self.values), "prior": self.prior}
        if self.when:
            entry["when"] = {name: list(values) for name, values in self.when.items()}
        if self.cases:
            entry["cases"] = [case.to_dict() for case in self.cases]
        return entry


def parse_parameters(
    entries: Mapping[str, Any], settings_type: type[Settings], defaults: Mapping[str, Value]
) -> dict[str, Parameter]:
    """Parse and validate the `parameters` section of a space.

    Args:
        entries: Each setting's entry, as a file has it.
        settings_type: The class that declares the settings, with their types and bounds.
        defaults: Each setting's default. An entry with no `prior` takes that if it allows it, and
            otherwise its middle value.

    Returns:
        The parameters by name, each after those that its conditions depend on.

    Raises:
        FieldError: An entry has a mistake. The error's key is that parameter's name.
    """
    parameters = {}
    for name, entry in entries.items():
        if name not in settings_type.field_names():
            advice = _advice_on_unknown(name, settings_type)
            raise FieldError(name, f"unknown parameter {name!r}. {advice}")
        try:
            parameters[name] = _parse_entry(settings_type, name, entry, defaults[name])
        except FieldError as error:
            raise FieldError(name, error.message) from None
    sizes = {
        name: len(parameters[name].merged_cases.values)
        for name in COUPLED_SETTINGS
        if name in parameters
    }
    if math.prod(sizes.values()) > _MAX_COMBINATIONS:
        largest = max(sizes, key=sizes.__getitem__)
        problem = f"makes more than {_MAX_COMBINATIONS:,} combinations of {', '.join(sizes)}"
        raise _error(largest, f"{problem}. List fewer values.")
    return _in_dependency_order(parameters)


def _advice_on_unknown(name: str, settings_type: type[Settings]) -> str:
    if name in DataConfig.field_names():
        return f"It is the same for all trials: write it under data, as data.{name}."
    if name == "seed":
        return "Write seed: N at the top. finalists.seeds trains the leaders on further ones."
    return did_you_mean(name, settings_type.field_names())


def _error(name: str, problem: str) -> FieldError:
    """Return an error whose message is the parameter's name followed by `problem`."""
    return FieldError(name, f"{name} {problem}")


def _parse_entry(settings_type: type[Settings], name: str, entry: Any, default: Value) -> Parameter:
    if not isinstance(entry, dict):
        key = "values" if isinstance(entry, list) else "value"
        raise _error(name, f"needs a mapping. Write {{{key}: {entry}}}.")
    if entry.keys() & {"mu", "sigma"}:
        raise _error(name, "has a normal distribution. Give min and max, and its peak as prior.")
    for key in entry:
        if key not in _ENTRY_KEYS:
            raise _error(name, f"has an unknown key {key!r}. {did_you_mean(key, _ENTRY_KEYS)}")
    forms = ["value" in entry, "values" in entry, "min" in entry or "max" in entry]
    if forms.count(True) != 1:
        raise _error(name, "needs exactly one of value, values, or min and max.")

    if "value" in entry or "values" in entry:
        parameter = Parameter(name, prior=None, values=_parse_values(settings_type, name, entry))
    else:
        parameter = Parameter(name, prior=None, range=_parse_range(settings_type, name, entry))
    if name in _NEVER_SEARCHED and not parameter.fixed:
        raise _error(name, "changes how trials are scored, so it cannot be searched. Fix it.")
    when = _parse_when(settings_type, name, entry.get("when", {}))
    prior = _parse_prior(settings_type, parameter, entry, default)
    cases = tuple(
        _parse_entry(settings_type, name, case, default) for case in _case_entries(name, entry)
    )
    return replace(parameter, prior=prior, when=when, cases=cases)


def _case_entries(name: str, entry: dict[str, Any]) -> list[dict[str, Any]]:
    cases = entry.get("cases", [])
    if cases and name in ("model", *_NEVER_SEARCHED):
        raise _error(name, "cannot have cases. Remove them.")
    is_well_formed = isinstance(cases, list) and all(
        isinstance(case, dict) and case.get("when") and "cases" not in case for case in cases
    )
    if not is_well_formed:
        example = "cases: [{when: {model: crm}, values: [1, 2]}]"
        raise _error(name, f"has malformed cases. Give each its own when, as in {example}.")
    return cases


def _parse_values(
    settings_type: type[Settings], name: str, entry: dict[str, Any]
) -> tuple[Value, ...]:
    if "q" in entry or entry.get("distribution", "constant") not in ("constant", "categorical"):
        raise _error(name, "lists its values, so it takes no distribution or q. Remove them.")
    raw_values = [entry["value"]] if "value" in entry else entry["values"]
    if not isinstance(raw_values, list) or not raw_values:
        raise _error(name, "needs a list of at least one value, such as values: [1, 2].")
    values = tuple(settings_type.check(name, value) for value in raw_values)
    for value, count in Counter(values).items():
        if count > 1:
            raise _error(name, f"lists {value!r} twice. Remove one.")
    return values


def _parse_range(settings_type: type[Settings], name: str, entry: dict[str, Any]) -> Range:
    value_type = settings_type.field_type(name)
    if value_type not in (int, float):
        raise _error(name, "is not a number, so it has no min and max. List its values.")
    if entry.get("min") is None or entry.get("max") is None:
        raise _error(name, "needs both min and max.")

    distribution = entry.get("distribution", "uniform")
    if distribution == "log_uniform":
        raise _error(name, "has log_uniform, whose ends are exponents. Use log_uniform_values.")
    if distribution not in _LINEAR + _LOGARITHMIC:
        advice = did_you_mean(distribution, _LINEAR + _LOGARITHMIC)
        raise _error(name, f"has an unknown distribution {distribution!r}. {advice}")
    log = distribution in _LOGARITHMIC
    if log and isinstance(entry["min"], int | float) and entry["min"] <= 0:
        raise _error(
            name, f"has a log range from {entry['min']}. Give a min above 0, or list its values."
        )

    low = settings_type.check(name, entry["min"])
    high = settings_type.check(name, entry["max"])
    if low >= high:
        remedy = "Swap them." if low > high else f"Write {{value: {low}}}."
        raise _error(name, f"has min {low}, which is not below max {high}. {remedy}")

    step = entry.get("q", 1 if distribution.startswith("q_") else None)
    if step is not None:
        if not (isinstance(step, int | float) and 0 < step <= high - low):
            raise _error(name, f"has q {step!r}. Give a number above 0 and at most max − min.")
        finest_step = max(_MIN_STEP, (high - low) / _MAX_STEPS)
        if step < finest_step:
            raise _error(name, f"has q {step!r}. Give {finest_step:g} or more, or no q.")
    integer = value_type is int or distribution == "int_uniform"
    if integer and any(number != int(number) for number in (low, high, step or 1)):
        raise _error(name, "takes whole numbers. Give a whole min, max and q.")
    return Range(low, high, log=log, step=step, integer=integer)


def _parse_prior(
    settings_type: type[Settings], parameter: Parameter, entry: dict[str, Any], default: Value
) -> Value:
    """Return the entry's `prior`, else the setting's default if allowed, else the middle value."""
    name = parameter.name
    span = parameter.range
    if "prior" in entry:
        prior = settings_type.check(name, entry["prior"])
        if not parameter.allows(prior):
            allowed = f"{span.low} to {span.high}" if span else list(parameter.values)
            steps = f" in steps of {span.step}" if span and span.step else ""
            raise _error(
                name, f"has prior {prior!r}, outside {allowed}{steps}. Move it or widen the range."
            )
        return prior
    if parameter.allows(default):
        return default
    if span:
        return settings_type.check(name, span.middle())
    return parameter.values[(len(parameter.values) - 1) // 2]


def _parse_when(
    settings_type: type[Settings], name: str, when: Any
) -> dict[str, tuple[Value, ...]]:
    if not isinstance(when, dict):
        raise _error(name, "has a malformed when. Write it as when: {schedule: [cosine]}.")
    conditions = {}
    for other_name, allowed in when.items():
        values = allowed if isinstance(allowed, list) else [allowed]
        conditions[other_name] = tuple(settings_type.check(other_name, value) for value in values)
    return conditions


def _in_dependency_order(parameters: dict[str, Parameter]) -> dict[str, Parameter]:
    """Put each parameter after those that it depends on, and otherwise keep the file's order."""
    for name, parameter in parameters.items():
        for other in sorted(parameter.conditions):
            if other not in parameters:
                raise _error(name, f"depends on {other}, which is not listed. Add it.")
            if parameters[other].merged_cases.range is not None:
                raise _error(name, f"depends on {other}, which is a range. List its values.")
    ordered: dict[str, Parameter] = {}
    while len(ordered) < len(parameters):
        waiting = [name for name in parameters if name not in ordered]
        ready = (name for name in waiting if parameters[name].conditions <= ordered.keys())
        next_name = next(ready, None)
        if next_name is None:
            raise _error(waiting[0], "is in a circle of when conditions. Remove one of them.")
        ordered[next_name] = parameters[next_name]
    return ordered
