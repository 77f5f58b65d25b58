"""The `portfolio` key, which lists configurations to train in full before any are sampled."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from protoprop.support.errors import FieldError, did_you_mean
from search.space.parameters import Params
from search.space.schema import Space

# `base: best` in an entry takes these settings from the best trial so far on a frozen backbone.
BASE = "base"
BEST = "best"
INHERITED = "backbone", "image_size"


def entry_configuration(
    space: Space, entry: Mapping[str, Any], base: Params | None = None
) -> Params:
    """Turn an entry of the portfolio into a whole configuration.

    Args:
        space: The space, which supplies the settings that the entry does not name and overrules
            those that it fixes.
        entry: One item of the space's portfolio.
        base: The best trial's configuration, for an entry that has `base: best`.

    Returns:
        The configuration of the space that is nearest to the entry.
    """
    inherited = {name: value for name, value in (base or {}).items() if name in INHERITED}
    stated = {name: value for name, value in entry.items() if name != BASE}
    return space.nearest(inherited | stated)


def portfolio_problems(space: Space, changed: Collection[str]) -> Iterator[str]:
    """Check the entries of a space's portfolio against its parameters.

    Args:
        space: The space.
        changed: The names of parameters that differ from the file's, as after `--set`. The
            entries' values for them are not checked.

    Yields:
        A message for each mistake.
    """
    for number, entry in enumerate(space.portfolio, 1):
        for name, value in entry.items():
            problem = _value_problem(space, name, value, is_changed=name in changed)
            if problem:
                yield f"entry {number} of the portfolio {problem}"


def _value_problem(space: Space, name: str, value: Any, is_changed: bool) -> str | None:
    if name == BASE:
        return None if value == BEST else f"has {BASE} {value!r}. Write {BASE}: {BEST}."
    if is_changed:
        return None
    if name not in space.parameters:
        return f"names {name!r}, which is no parameter. {did_you_mean(name, space.parameters)}"
    try:
        is_allowed = space.parameters[name].merged_cases.allows(
            space.settings_class.check(name, value)
        )
    except FieldError:
        is_allowed = False
    if is_allowed:
        return None
    return f"has {name} {value!r}, which is not among that parameter's values."
