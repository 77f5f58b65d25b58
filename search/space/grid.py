"""A space's configurations, one by one."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from search.space.parameters import Parameter, Params, Value
from search.space.schema import Space


def grid(space: Space) -> Iterator[Params]:
    """Every configuration once. With a continuous range there is no end to them."""
    seen, ignored = set(), space.ignored
    # A range that nothing reads would give the same configuration for ever.
    parameters = [
        replace(p, range=None, values=(p.prior,), cases=()) if p in ignored else p
        for p in space.parameters.values()
    ]
    for params in _extend(space, {}, parameters):
        if (key := tuple(params.items())) not in seen:
            seen.add(key)
            yield params


def size(space: Space, most: int) -> int:
    """How many there are, counted up to `most`."""
    spans = [p.range for p in space.searched if p.range and not p.conditions]
    if any(not (span.step or span.integer) for span in spans):
        return most
    return sum(1 for _ in itertools.islice(grid(space), most))


def _extend(space: Space, chosen: Params, rest: list[Parameter]) -> Iterator[Params]:
    if not rest:
        yield space.complete(chosen)
    elif (first := rest[0]).active(chosen):
        case = first.given(chosen)
        for value in _values(case) if space.matters(first, chosen) else [case.prior]:
            yield from _extend(space, chosen | {first.name: value}, rest[1:])
    else:
        yield from _extend(space, chosen, rest[1:])


def _values(parameter: Parameter) -> Iterator[Value]:
    span = parameter.range
    if span is None:
        return iter(parameter.values)
    if step := span.step or span.integer:
        count = math.floor((span.high - span.low) / step + 1e-9) + 1
        return (span.nearest(span.low + k * step) for k in range(count))
    return (span.low + (span.high - span.low) / k for k in itertools.count(2))
