"""The validation of configuration dataclasses, driven by their annotations.

These are plain dataclasses and not pydantic models, because this package must run on a machine
that has little more than PyTorch.
"""

import inspect
import math
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Self, Union, get_args, get_origin, get_type_hints

from protoprop.support.errors import FieldError, did_you_mean

_TYPE_DESCRIPTIONS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    dict: "a mapping",
    list: "a list",
}
_BOUNDS = {
    "low": (operator.ge, "Give {} or more."),
    "above": (operator.gt, "Give more than {}."),
    "high": (operator.le, "Give {} or less."),
    "below": (operator.lt, "Give less than {}."),
}


def option(
    default: Any,
    *,
    low: float | None = None,
    above: float | None = None,
    high: float | None = None,
    below: float | None = None,
) -> Any:
    """Declare a numeric setting with bounds, in a method's `Options`.

    Args:
        default: The value when a space gives none.
        low: The smallest value allowed.
        above: A lower bound that is itself not allowed.
        high: The largest value allowed.
        below: An upper bound that is itself not allowed.

    Returns:
        A dataclass field, with the bounds that were given as its metadata.

    Example:
        >>> from protoprop import ProtoProp, option
        >>> class Tight(ProtoProp):
        ...     class Options:
        ...         lambda_norm: float = option(0.5, low=0)
        ...         norm_dropout: float = option(0.1, low=0, below=1)
    """
    bounds = {"low": low, "above": above, "high": high, "below": below}
    given_bounds = {name: bound for name, bound in bounds.items() if bound is not None}
    return field(default=default, metadata=given_bounds)


def setting_names(options: type, ignoring: type = object) -> list[str]:
    """List the settings that a class of options declares, those of its base classes first.

    Args:
        options: A class whose annotated attributes are settings. One that is a `ClassVar` or
            `Final`, or has no annotation, is a constant.
        ignoring: A base class whose own and inherited attributes are left out.

    Returns:
        The settings' names.
    """
    names: dict[str, None] = {}
    for base in reversed(options.__mro__):
        if base in ignoring.__mro__:
            continue
        for name, annotation in inspect.get_annotations(base).items():
            # An annotation is a string under `from __future__ import annotations`, so compare text.
            if not re.match(r"(\w+\.)?(ClassVar|Final)\b", str(annotation)):
                names[name] = None
    return list(names)


_annotations: Callable[[type], dict[str, Any]] = cache(get_type_hints)


@dataclass(frozen=True)
class ValidatedConfig:
    """A base for frozen dataclasses that refuse values of the wrong type or out of bounds.

    The constructor converts each value to its field's type, or raises a `FieldError`.
    """

    def __post_init__(self) -> None:
        for name in self.field_names():
            object.__setattr__(self, name, self.check(name, getattr(self, name)))

    @classmethod
    def field_names(cls) -> list[str]:
        """Return the names of all fields, in the order of their declaration."""
        return [spec.name for spec in fields(cls)]

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Build a configuration from values that a user wrote.

        Args:
            values: Values by field name. The other fields keep their defaults.

        Returns:
            The configuration.

        Raises:
            FieldError: If a name is unknown or a value is not allowed.
        """
        return cls(**{name: cls.check(name, value) for name, value in values.items()})

    @classmethod
    def field_type(cls, name: str) -> Any:
        """Return the type of a field.

        Args:
            name: The field's name.

        Returns:
            Its annotation without any `| None`, such as `int` or a `Literal`.

        Raises:
            FieldError: If there is no such field.
        """
        if name not in cls.field_names():
            raise FieldError(name, f"unknown key {name!r}. {did_you_mean(name, cls.field_names())}")
        hint = _annotations(cls)[name]
        if get_origin(hint) in (Union, UnionType):
            return next(member for member in get_args(hint) if member is not NoneType)
        return hint

    @classmethod
    def check(cls, name: str, value: Any) -> Any:
        """Validate one field's value, regardless of the other fields.

        Args:
            name: The field's name.
            value: The value to check.

        Returns:
            The value in the field's own type, so that 10 and 10.0 make the same configuration.

        Raises:
            FieldError: If there is no such field, or the value is of the wrong type, not among the
                choices, or out of bounds.
        """
        expected_type = cls.field_type(name)
        if value is None and NoneType in get_args(_annotations(cls)[name]):
            return None
        if get_origin(expected_type) is Literal:
            choices = get_args(expected_type)
            if value not in choices:
                advice = did_you_mean(value, choices)
                raise FieldError(name, f"{name} cannot be {value!r}. {advice}")
            return value
        value = _convert(name, value, get_origin(expected_type) or expected_type)
        bounds = cls.__dataclass_fields__[name].metadata
        for key, (satisfies, advice) in _BOUNDS.items():
            if key in bounds and not satisfies(value, bounds[key]):
                raise FieldError(name, f"{name} cannot be {value!r}. {advice.format(bounds[key])}")
        return value


def _convert(name: str, value: Any, target_type: type) -> Any:
    """Convert a value to a field's type. A number must be finite, and is never rounded."""
    if target_type in (int, float):
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if is_number and math.isfinite(value) and (target_type is float or value == int(value)):
            return target_type(value)
    elif isinstance(value, target_type):
        return target_type(value)
    raise FieldError(name, f"{name} cannot be {value!r}. Give {_TYPE_DESCRIPTIONS[target_type]}.")
