"""A searched parameter as an axis from 0 to 1, and whether a value sits at an end of it."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from protoprop.settings import Settings
from protoprop.support.errors import FieldError
from search.report.text import value_text
from search.space import Parameter, Value

# How much of a continuous range counts as its edge, at each end.
_EDGE = 0.05


@dataclass(frozen=True)
class ChartAxis:
    """Listed values are evenly spaced, numbers in rising order. A range keeps its scale."""

    parameter: Parameter
    known: type[Settings] = Settings

    def __post_init__(self) -> None:
        object.__setattr__(self, "parameter", self.parameter.hull)

    @property
    def choices(self) -> list[Any]:
        listed: list[Any] = list(self.parameter.values)
        return sorted(listed) if all(map(_is_number, listed)) else listed

    def position(self, value: Any) -> float | None:
        """None for a value that the parameter does not take."""
        span = self.parameter.range
        if span is None:
            choices = self.choices
            return choices.index(value) / (len(choices) - 1) if value in choices else None
        if not _is_number(value) or not span.low <= value <= span.high:
            return None
        if span.log:
            return math.log(value / span.low) / math.log(span.high / span.low)
        return (value - span.low) / (span.high - span.low)

    def ticks(self) -> list[tuple[float, str]]:
        span = self.parameter.range
        if span is None:
            values = self.choices[:: math.ceil(len(self.choices) / 8)]
        else:
            middle = span.nearest(float(f"{span.middle():.2g}"))
            values = list(dict.fromkeys([span.low, middle, span.high]))
        return [(self.position(value) or 0.0, value_text(value)) for value in values]

    def edge(self, value: Value) -> Literal["lower", "upper"] | None:
        """The end that `value` sits at, if the range could be widened there."""
        span, choices = self.parameter.range, self.choices
        # Of two values, either is an end, which tells nothing.
        ordered = span or (len(choices) > 2 and all(map(_is_number, choices)))
        position = self.position(value)
        if position is None or not ordered:
            return None
        low, high = (span.low, span.high) if span else (choices[0], choices[-1])
        margin = _EDGE if span else 0
        if position <= margin and self._allows_beyond(low, -1):
            return "lower"
        if position >= 1 - margin and self._allows_beyond(high, +1):
            return "upper"
        return None

    def _allows_beyond(self, end: float, direction: int) -> bool:
        name = self.parameter.name
        whole = self.known.kind(name) is int
        try:
            self.known.check(
                name, end + direction if whole else math.nextafter(end, direction * math.inf)
            )
        except FieldError:
            return False
        return True


def _is_number(value: Value) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
