"""Enumerating and counting the configurations of a space."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from search.space.parameters import Parameter, Params, Value
from search.space.schema import Space


def grid(space: Space) -> Iterator[Params]:
    """Yield every configuration of a space once.

    Args:
        space: The space. If it searches a continuous range, the iterator never ends.

    Yields:
        Whole configurations, with the last parameter varying fastest.
    """
    ignored = space.ignored
    parameters = []
    for parameter in space.parameters.values():
        if parameter in ignored:
            # A range that no model reads would give the same configuration for ever.
            parameter = replace(parameter, range=None, values=(parameter.prior,), cases=())
        parameters.append(parameter)

    yielded = set()
    for params in _completions(space, {}, parameters):
        key = tuple(params.items())
        if key not in yielded:
            yielded.add(key)
            yield params


def count_configurations(space: Space, limit: int) -> int:
    """Count the distinct configurations of a space, up to a limit.

    Args:
        space: The space.
        limit: The count at which to stop.

    Returns:
        The count, or `limit` if there are more, as there are with a continuous range.
    """
    spans = [
        parameter.range
        for parameter in space.searched
        if parameter.range and not parameter.conditions
    ]
    if any(not (span.step or span.integer) for span in spans):
        return limit
    return sum(1 for _ in itertools.islice(grid(space), limit))


def _completions(space: Space, chosen: Params, remaining: list[Parameter]) -> Iterator[Params]:
    """Yield each configuration that adds values of the `remaining` parameters to `chosen`."""
    if not remaining:
        yield space.complete(chosen)
        return
    parameter, *later = remaining
    if not parameter.active(chosen):
        yield from _completions(space, chosen, later)
        return
    case = parameter.case_for(chosen)
    values = _grid_values(case) if space.affects_training(parameter, chosen) else [case.prior]
    for value in values:
        yield from _completions(space, chosen | {parameter.name: value}, later)


def _grid_values(parameter: Parameter) -> Iterator[Value]:
    """Iterate over a parameter's values. A continuous range gives distinct ones without end."""
    span = parameter.range
    if span is None:
        return iter(parameter.values)
    if span.step or span.integer:
        step = span.step or 1
        count = math.floor((span.high - span.low) / step + 1e-9) + 1
        return (span.nearest(span.low + index * step) for index in range(count))
    return (span.low + (span.high - span.low) / divisor for divisor in itertools.count(2))
