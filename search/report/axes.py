"""A searched parameter as a chart's axis, and whether a value lies at the edge of its range."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from protoprop.settings import Settings
from protoprop.support.errors import FieldError
from search.report.text import value_text
from search.space import Parameter, Value

# This fraction of a continuous range counts as its edge, at each end.
_EDGE_SHARE = 0.05
_MAX_TICKS = 8


@dataclass(frozen=True)
class ChartAxis:
    """An axis that maps the values of a parameter to positions from 0 to 1.

    Listed values are evenly spaced, and a range keeps its linear or logarithmic scale.

    Args:
        parameter: A parameter with several values. Its cases are merged into one axis.
        settings_type: The class that declares the setting, whose bounds `edge` needs.
    """

    parameter: Parameter
    settings_type: type[Settings] = Settings

    def __post_init__(self) -> None:
        object.__setattr__(self, "parameter", self.parameter.merged_cases)

    @property
    def choices(self) -> list[Any]:
        """The listed values, in rising order if all are numbers. A range has none."""
        values: list[Any] = list(self.parameter.values)
        return sorted(values) if all(map(_is_number, values)) else values

    def position(self, value: Any) -> float | None:
        """Return where a value lies on the axis.

        Args:
            value: A value of the setting.

        Returns:
            Its position from 0 to 1, or None if the parameter does not take that value.
        """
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
        """Return positions and labels for up to 8 listed values, or a range's ends and middle."""
        span = self.parameter.range
        if span is None:
            values = self.choices[:: math.ceil(len(self.choices) / _MAX_TICKS)]
        else:
            middle = span.nearest(float(f"{span.middle():.2g}"))
            values = list(dict.fromkeys([span.low, middle, span.high]))
        return [(self.position(value) or 0.0, value_text(value)) for value in values]

    def edge(self, value: Value) -> Literal["lower", "upper"] | None:
        """Return the end of the axis at which a value lies, if the space could be widened there.

        Args:
            value: A value of the setting.

        Returns:
            "lower" or "upper" if it is within 5% of a range's end, or is the first or last of three
            or more listed numbers. None otherwise, or if the setting allows nothing beyond.
        """
        span = self.parameter.range
        choices = self.choices
        # With only two values each is an end, so being at one says nothing.
        is_ordered = span is not None or (len(choices) > 2 and all(map(_is_number, choices)))
        position = self.position(value)
        if position is None or not is_ordered:
            return None
        low, high = (span.low, span.high) if span else (choices[0], choices[-1])
        margin = _EDGE_SHARE if span else 0
        if position <= margin and self._allows_beyond(low, -1):
            return "lower"
        if position >= 1 - margin and self._allows_beyond(high, +1):
            return "upper"
        return None

    def _allows_beyond(self, end: float, direction: int) -> bool:
        """Return whether the setting accepts the next number below (-1) or above (+1) `end`."""
        name = self.parameter.name
        if self.settings_type.field_type(name) is int:
            next_value = end + direction
        else:
            next_value = math.nextafter(end, direction * math.inf)
        try:
            self.settings_type.check(name, next_value)
        except FieldError:
            return False
        return True


def _is_number(value: Value) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
