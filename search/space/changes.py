"""A configuration with some settings changed, as `--try`, `--row` and `sweep` ask for."""

import shlex

from protoprop.settings import COUPLED
from protoprop.support.errors import FieldError, InputError, did_you_mean
from search.space.document import read_assignment
from search.space.parameters import Params
from search.space.schema import Space

# These name code, files or a protocol, which were checked and staged for the space's values alone.
_ONLY_AS_IN_THE_SPACE = *COUPLED, "image_size", "known_pairs", "world", "topk"


def read_changes(text: str, place: str) -> Params:
    """Read settings that are written as `lr=1e-3 epochs=20`.

    Args:
        text: The assignments, quoted as in a shell where a value has a space.
        place: What an error names as the source, such as the flag.

    Returns:
        Each setting's value, which is not checked yet.
    """
    changes = {}
    try:
        for item in shlex.split(text):
            keys, value = read_assignment(item, place)
            changes[".".join(keys)] = value
    except ValueError as error:
        raise InputError(f"{place}: {str(error).removeprefix(f'{place}: ')}") from None
    if not changes:
        raise InputError(f"{place}: it names no setting. Write it like 'lr=1e-3 epochs=20'.")
    return changes


def with_changes(space: Space, base: Params, changes: Params, place: str) -> Params:
    """Return a configuration with some settings changed, which may take it beyond the space.

    Args:
        space: Gives the settings that a change switches on.
        base: The configuration to start from.
        changes: The new values.
        place: What an error names as the source, such as the flag.

    Raises:
        InputError: A value is not valid, or the change would have no effect on the training.
    """
    try:
        changes = {name: _checked(space, name, value) for name, value in changes.items()}
        params = _completed(space, base, changes)
        model = space.settings(params).model
    except FieldError as error:
        raise InputError(f"{place}: {error}") from None
    for name in changes:
        if name not in space.read_by(params):
            raise InputError(f"{place}: the model {model} does not read {name}.")
        if name in space.parameters and name not in params:
            others = " and ".join(space.parameters[name].when)
            raise InputError(f"{place}: {name} has no effect with this {others}.")
    return params


def _completed(space: Space, base: Params, changes: Params) -> Params:
    """Return the changed configuration, with what the changes switch on and without the rest."""
    wanted = base | changes
    params = space.complete(wanted)
    for name, value in wanted.items():
        parameter = space.parameters.get(name)
        if parameter is None:
            if value != space.unlisted[name]:
                params[name] = value
            continue
        # `complete` has moved the value into its case's range, which only a new case calls for.
        is_same_case = parameter.given(base) is parameter.given(params)
        if name in params and name in space.read_by(params) and (name in changes or is_same_case):
            params[name] = value
    return params


def _checked(space: Space, name: str, value: object) -> str | int | float | bool | None:
    if name not in space.known.field_names():
        advice = did_you_mean(name, space.known.field_names())
        raise FieldError(name, f"unknown setting {name!r}. {advice}")
    checked = space.known.check(name, value)
    if name in _ONLY_AS_IN_THE_SPACE:
        parameter = space.parameters.get(name)
        if not (parameter.hull.allows(checked) if parameter else checked == space.unlisted[name]):
            raise FieldError(
                name,
                f"{name} can only be what the space allows, and {value!r} is not. Search anew.",
            )
    return checked
