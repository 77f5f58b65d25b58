"""Checks for configuration dataclasses, driven by their annotations.

Plain dataclasses rather than pydantic, because the method must run on a bare PyTorch machine.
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

_NOUNS = {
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
    """A numeric field. `low` and `high` are allowed; `above` and `below` are not."""
    bounds = {"low": low, "above": above, "high": high, "below": below}
    return field(default=default, metadata={k: v for k, v in bounds.items() if v is not None})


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
            # Compared as text, which it is under `from __future__ import annotations`.
            if not re.match(r"(\w+\.)?(ClassVar|Final)\b", str(annotation)):
                names[name] = None
    return list(names)


_annotations: Callable[[type], dict[str, Any]] = cache(get_type_hints)


@dataclass(frozen=True)
class ValidatedConfig:
    """A frozen dataclass that refuses values of the wrong type or out of bounds."""

    def __post_init__(self) -> None:
        for name in self.field_names():
            object.__setattr__(self, name, self.check(name, getattr(self, name)))

    @classmethod
    def field_names(cls) -> list[str]:
        return [spec.name for spec in fields(cls)]

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return cls(**{name: cls.check(name, value) for name, value in values.items()})

    @classmethod
    def kind(cls, name: str) -> Any:
        """The annotation of a field, without its `| None`."""
        if name not in cls.field_names():
            raise FieldError(name, f"unknown key {name!r}. {did_you_mean(name, cls.field_names())}")
        hint = _annotations(cls)[name]
        if get_origin(hint) in (Union, UnionType):
            return next(arm for arm in get_args(hint) if arm is not NoneType)
        return hint

    @classmethod
    def check(cls, name: str, value: Any) -> Any:
        """`value` in the field's own type, so that 10 and 10.0 are one configuration."""
        kind = cls.kind(name)
        if value is None and NoneType in get_args(_annotations(cls)[name]):
            return None
        if get_origin(kind) is Literal:
            if value not in get_args(kind):
                advice = did_you_mean(value, get_args(kind))
                raise FieldError(name, f"{name} cannot be {value!r}. {advice}")
            return value
        value = _convert(name, value, get_origin(kind) or kind)
        bounds = cls.__dataclass_fields__[name].metadata
        for key, (holds, advice) in _BOUNDS.items():
            if key in bounds and not holds(value, bounds[key]):
                raise FieldError(name, f"{name} cannot be {value!r}. {advice.format(bounds[key])}")
        return value


def _convert(name: str, value: Any, kind: type) -> Any:
    if kind in (int, float):
        number = isinstance(value, int | float) and not isinstance(value, bool)
        if number and math.isfinite(value) and (kind is float or value == int(value)):
            return kind(value)
    elif isinstance(value, kind):
        return kind(value)
    raise FieldError(name, f"{name} cannot be {value!r}. Give {_NOUNS[kind]}.")
