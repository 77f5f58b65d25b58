"""One entry under `parameters:`, as in Weights & Biases sweeps, plus `prior`, `when`, `cases`."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from protoprop.settings import COUPLED, DataConfig, Settings
from protoprop.support.errors import FieldError, did_you_mean

Value = str | int | float | bool | None
Params = dict[str, Value]

_KEYS = ("value", "values", "min", "max", "q", "distribution", "prior", "when", "cases")
_LINEAR = ("uniform", "int_uniform", "q_uniform")
_LOGARITHMIC = ("log_uniform_values", "q_log_uniform_values")
# Trials scored under different protocols could not be ranked against each other.
_NEVER_SEARCHED = ("world", "topk")
_FINEST_STEP, _MOST_STEPS = 1e-12, 1e15  # values are rounded to 12 places, and counted in floats
_MOST_COMBINATIONS = 2_000  # of the `COUPLED` settings, each of which is checked before a search


@dataclass(frozen=True)
class Range:
    """Numbers from `low` to `high`, both included; with a `step`, only low + k × step."""

    low: float
    high: float
    log: bool = False
    step: float | None = None
    integer: bool = False

    def nearest(self, value: float) -> float:
        value = min(max(value, self.low), self.high)
        if step := self.step or (1 if self.integer else None):
            last = math.floor((self.high - self.low) / step + 1e-9)
            value = round(self.low + step * min(round((value - self.low) / step), last), 12)
        return int(value) if self.integer else value

    def at(self, share: float) -> float:
        """Return the number that lies this share of the way from `low` to `high`, on its scale."""
        if self.log:
            return self.low * (self.high / self.low) ** share
        return self.low + (self.high - self.low) * share

    def middle(self) -> float:
        low, high = self.low, self.high
        return self.nearest(math.sqrt(low * high) if self.log else (low + high) / 2)


@dataclass(frozen=True)
class Parameter:
    """A setting that is fixed (one value), chosen from `values`, or drawn from a `range`.

    when: it is sampled only while each parameter named here has one of the values listed.
    cases: other values or ranges, of which the first whose own `when` holds replaces these.
    """

    name: str
    prior: Value
    values: tuple[Value, ...] = ()
    range: Range | None = None
    when: dict[str, tuple[Value, ...]] = field(default_factory=dict)
    cases: tuple["Parameter", ...] = ()

    @property
    def fixed(self) -> bool:
        """Whether no sampler has a say in it. Its value may still follow from other settings."""
        return all(len(case.values) == 1 for case in (self, *self.cases))

    @property
    def conditions(self) -> set[str]:
        """The parameters that it depends on."""
        return {name for case in (self, *self.cases) for name in case.when}

    @property
    def hull(self) -> "Parameter":
        """A parameter without cases that covers the values of all of them."""
        if not self.cases:
            return self
        every = self, *self.cases
        values: list[Any] = [*dict.fromkeys(value for case in every for value in case.values)]
        spans = [case.range for case in every if case.range]
        if not spans:
            return replace(self, values=tuple(values), cases=())
        ends = [value for value in values if value is not None]
        ends += [end for span in spans for end in (span.low, span.high)]
        log = all(span.log for span in spans) and min(ends) > 0
        span = Range(min(ends), max(ends), log, integer=spans[0].integer)
        return replace(self, values=(), range=span, cases=())

    def given(self, params: Mapping[str, Value]) -> "Parameter":
        """Return the case that applies beside these settings, or else the parameter itself."""
        return next((case for case in self.cases if case.active(params)), self)

    def nearest(self, value: Value) -> Value:
        """Return the value if it is allowed, else the nearest in the range, or else the prior."""
        if self.allows(value):
            return value
        if self.range and isinstance(value, int | float):
            return self.range.nearest(value)
        return self.prior

    def allows(self, value: Value) -> bool:
        if self.range is None:
            return value in self.values
        return isinstance(value, int | float) and math.isclose(self.range.nearest(value), value)

    def active(self, params: Mapping[str, Value]) -> bool:
        return all(name in params and params[name] in self.when[name] for name in self.when)

    def to_dict(self) -> dict[str, Any]:
        """The entry as a space file spells it."""
        entry: dict[str, Any]
        if self.range is not None:
            span = self.range
            kind = "log_uniform_values" if span.log else "uniform"
            entry = {"min": span.low, "max": span.high, "prior": self.prior}
            if span.step:
                entry |= {"distribution": f"q_{kind}", "q": span.step}
            else:
                whole = span.integer and not span.log
                entry["distribution"] = "int_uniform" if whole else kind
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
    entries: Mapping[str, Any], known: type[Settings], defaults: Mapping[str, Value]
) -> dict[str, Parameter]:
    """The parameters, each after those that its `when` names."""
    parameters = {}
    for name, entry in entries.items():
        if name not in known.field_names():
            raise FieldError(name, f"unknown parameter {name!r}. {_advice(name, known)}")
        try:
            parameters[name] = _parse(known, name, entry, defaults[name])
        except FieldError as error:
            raise FieldError(name, error.message) from None
    sizes = {name: len(parameters[name].hull.values) for name in COUPLED if name in parameters}
    if math.prod(sizes.values()) > _MOST_COMBINATIONS:
        problem = f"makes more than {_MOST_COMBINATIONS:,} combinations of {', '.join(sizes)}"
        raise _refusal(max(sizes, key=sizes.__getitem__), f"{problem}. List fewer values.")
    return _in_dependency_order(parameters)


def _advice(name: str, known: type[Settings]) -> str:
    if name in DataConfig.field_names():
        return f"It is the same for all trials: write it under data, as data.{name}."
    if name == "seed":
        return "Write seed: N at the top. finalists.seeds trains the leaders on further ones."
    return did_you_mean(name, known.field_names())


def _refusal(name: str, problem: str) -> FieldError:
    return FieldError(name, f"{name} {problem}")


def _parse(known: type[Settings], name: str, entry: Any, default: Value) -> Parameter:
    if not isinstance(entry, dict):
        key = "values" if isinstance(entry, list) else "value"
        raise _refusal(name, f"needs a mapping. Write {{{key}: {entry}}}.")
    if entry.keys() & {"mu", "sigma"}:
        raise _refusal(name, "has a normal distribution. Give min and max, and its peak as prior.")
    for key in entry:
        if key not in _KEYS:
            raise _refusal(name, f"has an unknown key {key!r}. {did_you_mean(key, _KEYS)}")
    if ["value" in entry, "values" in entry, "min" in entry or "max" in entry].count(True) != 1:
        raise _refusal(name, "needs exactly one of value, values, or min and max.")

    if "value" in entry or "values" in entry:
        parameter = Parameter(name, None, values=_parse_values(known, name, entry))
    else:
        parameter = Parameter(name, None, range=_parse_range(known, name, entry))
    if name in _NEVER_SEARCHED and not parameter.fixed:
        raise _refusal(name, "changes how trials are scored, so it cannot be searched. Fix it.")
    when = _parse_when(known, name, entry.get("when", {}))
    prior = _parse_prior(known, parameter, entry, default)
    cases = tuple(_parse(known, name, case, default) for case in _listed_cases(name, entry))
    return replace(parameter, prior=prior, when=when, cases=cases)


def _listed_cases(name: str, entry: dict[str, Any]) -> list[dict[str, Any]]:
    cases = entry.get("cases", [])
    if cases and name in ("model", *_NEVER_SEARCHED):
        raise _refusal(name, "cannot have cases. Remove them.")
    if not isinstance(cases, list) or not all(
        isinstance(case, dict) and case.get("when") and "cases" not in case for case in cases
    ):
        example = "cases: [{when: {model: crm}, values: [1, 2]}]"
        raise _refusal(name, f"has malformed cases. Give each its own when, as in {example}.")
    return cases


def _parse_values(known: type[Settings], name: str, entry: dict[str, Any]) -> tuple[Value, ...]:
    if "q" in entry or entry.get("distribution", "constant") not in ("constant", "categorical"):
        raise _refusal(name, "lists its values, so it takes no distribution or q. Remove them.")
    listed = [entry["value"]] if "value" in entry else entry["values"]
    if not isinstance(listed, list) or not listed:
        raise _refusal(name, "needs a list of at least one value, such as values: [1, 2].")
    values = tuple(known.check(name, value) for value in listed)
    for value, count in Counter(values).items():
        if count > 1:
            raise _refusal(name, f"lists {value!r} twice. Remove one.")
    return values


def _parse_range(known: type[Settings], name: str, entry: dict[str, Any]) -> Range:
    kind = known.kind(name)
    if kind not in (int, float):
        raise _refusal(name, "is not a number, so it has no min and max. List its values.")
    if entry.get("min") is None or entry.get("max") is None:
        raise _refusal(name, "needs both min and max.")
    distribution = entry.get("distribution", "uniform")
    if distribution == "log_uniform":
        raise _refusal(name, "has log_uniform, whose ends are exponents. Use log_uniform_values.")
    if distribution not in _LINEAR + _LOGARITHMIC:
        advice = did_you_mean(distribution, _LINEAR + _LOGARITHMIC)
        raise _refusal(name, f"has an unknown distribution {distribution!r}. {advice}")
    log = distribution in _LOGARITHMIC
    if log and isinstance(entry["min"], int | float) and entry["min"] <= 0:
        raise _refusal(
            name, f"has a log range from {entry['min']}. Give a min above 0, or list its values."
        )
    low, high = known.check(name, entry["min"]), known.check(name, entry["max"])
    if low >= high:
        remedy = "Swap them." if low > high else f"Write {{value: {low}}}."
        raise _refusal(name, f"has min {low}, which is not below max {high}. {remedy}")

    integer = kind is int or distribution == "int_uniform"
    step = entry.get("q", 1 if distribution.startswith("q_") else None)
    if step is not None and not (isinstance(step, int | float) and 0 < step <= high - low):
        raise _refusal(name, f"has q {step!r}. Give a number above 0 and at most max − min.")
    if step and step < (finest := max(_FINEST_STEP, (high - low) / _MOST_STEPS)):
        raise _refusal(name, f"has q {step!r}. Give {finest:g} or more, or no q.")
    if integer and any(number != int(number) for number in (low, high, step or 1)):
        raise _refusal(name, "takes whole numbers. Give a whole min, max and q.")
    return Range(low, high, log, step, integer)


def _parse_prior(
    known: type[Settings], parameter: Parameter, entry: dict[str, Any], default: Value
) -> Value:
    name, span = parameter.name, parameter.range
    if "prior" in entry:
        prior = known.check(name, entry["prior"])
        if not parameter.allows(prior):
            allowed = f"{span.low} to {span.high}" if span else list(parameter.values)
            steps = f" in steps of {span.step}" if span and span.step else ""
            raise _refusal(
                name, f"has prior {prior!r}, outside {allowed}{steps}. Move it or widen the range."
            )
        return prior
    if parameter.allows(default):
        return default
    if span:
        return known.check(name, span.middle())
    return parameter.values[(len(parameter.values) - 1) // 2]


def _parse_when(known: type[Settings], name: str, when: Any) -> dict[str, tuple[Value, ...]]:
    if not isinstance(when, dict):
        raise _refusal(name, "has a malformed when. Write it as when: {schedule: [cosine]}.")
    listed = {key: v if isinstance(v, list) else [v] for key, v in when.items()}
    return {key: tuple(known.check(key, v) for v in values) for key, values in listed.items()}


def _in_dependency_order(parameters: dict[str, Parameter]) -> dict[str, Parameter]:
    for name, parameter in parameters.items():
        for other in sorted(parameter.conditions):
            if other not in parameters:
                raise _refusal(name, f"depends on {other}, which is not listed. Add it.")
            if parameters[other].hull.range is not None:
                raise _refusal(name, f"depends on {other}, which is a range. List its values.")
    ordered: dict[str, Parameter] = {}
    while waiting := [name for name in parameters if name not in ordered]:
        ready = next((n for n in waiting if parameters[n].conditions <= ordered.keys()), None)
        if ready is None:
            raise _refusal(waiting[0], "is in a circle of when conditions. Remove one of them.")
        ordered[ready] = parameters[ready]
    return ordered
