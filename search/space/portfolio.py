"""The `portfolio` key: configurations that are trained whole, before the sampler has a say."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from protoprop.support.errors import FieldError, did_you_mean
from search.space.parameters import Params
from search.space.schema import Space

# `base: best` in an entry takes these settings from the best trial so far on a frozen backbone.
BASE, BEST = "base", "best"
INHERITED = "backbone", "image_size"


def configuration(space: Space, entry: Mapping[str, Any], base: Params | None = None) -> Params:
    """Return an entry as a configuration of the space.

    Args:
        space: Gives the settings that the entry does not name, and overrules those that it fixes.
        entry: One item of the space's portfolio.
        base: The best trial's configuration, for an entry that asks for it.
    """
    inherited = {name: value for name, value in (base or {}).items() if name in INHERITED}
    return space.nearest(inherited | {key: v for key, v in entry.items() if key != BASE})


def portfolio_problems(space: Space, changed: Collection[str]) -> Iterator[str]:
    """Yield what is wrong with the entries, apart from parameters that were `changed` since."""
    for number, entry in enumerate(space.portfolio, 1):
        for name, value in entry.items():
            if problem := _problem(space, name, value, name in changed):
                yield f"entry {number} of the portfolio {problem}"


def _problem(space: Space, name: str, value: Any, changed: bool) -> str | None:
    if name == BASE:
        return None if value == BEST else f"has {BASE} {value!r}. Write {BASE}: {BEST}."
    if changed:
        return None
    if name not in space.parameters:
        return f"names {name!r}, which is no parameter. {did_you_mean(name, space.parameters)}"
    try:
        allowed = space.parameters[name].hull.allows(space.known.check(name, value))
    except FieldError:
        allowed = False
    return None if allowed else f"has {name} {value!r}, which is not among that parameter's values."
