"""Configurations with some settings changed, as `--try`, `--row` and `sweep` ask for."""

import shlex

from protoprop.settings import COUPLED_SETTINGS
from protoprop.support.errors import FieldError, InputError, did_you_mean
from search.space.document import read_assignment
from search.space.parameters import Params, Value
from search.space.schema import Space

# These name code, files or a protocol, which were checked and staged for the space's values alone.
_RESTRICTED_TO_SPACE = *COUPLED_SETTINGS, "image_size", "known_pairs", "world", "topk"


def read_changes(text: str, source: str) -> Params:
    """Parse settings that are written as `lr=1e-3 epochs=20`.

    Args:
        text: The assignments, quoted as in a shell where a value has a space.
        source: What an error names as their origin, such as the flag.

    Returns:
        Each setting's value, which has not been validated yet.

    Raises:
        InputError: The text is malformed, or names no setting.
    """
    changes = {}
    try:
        for assignment in shlex.split(text):
            keys, value = read_assignment(assignment, source)
            changes[".".join(keys)] = value
    except ValueError as error:
        raise InputError(f"{source}: {str(error).removeprefix(f'{source}: ')}") from None
    if not changes:
        raise InputError(f"{source}: it names no setting. Write it like 'lr=1e-3 epochs=20'.")
    return changes


def with_changes(space: Space, base: Params, changes: Params, source: str) -> Params:
    """Return a configuration with some settings changed, which may take it outside the space.

    A setting that names code, files or the evaluation protocol, such as `model` or `backbone`, can
    only be changed to a value that the space allows.

    Args:
        space: The space, which supplies the parameters that a change activates.
        base: The configuration to start from.
        changes: The new values.
        source: What an error names as their origin, such as the flag.

    Returns:
        A new, whole configuration.

    Raises:
        InputError: A value is not valid, or the change would have no effect on the training.
    """
    try:
        changes = {name: _check_value(space, name, value) for name, value in changes.items()}
        params = _apply_changes(space, base, changes)
        model = space.settings(params).model
    except FieldError as error:
        raise InputError(f"{source}: {error}") from None
    for name in changes:
        if name not in space.read_by(params):
            raise InputError(f"{source}: the model {model} does not read {name}.")
        if name in space.parameters and name not in params:
            conditions = " and ".join(space.parameters[name].when)
            raise InputError(f"{source}: {name} has no effect with this {conditions}.")
    return params


def _apply_changes(space: Space, base: Params, changes: Params) -> Params:
    """Return the changed configuration, with exactly those parameters whose `when` now holds."""
    requested = base | changes
    params = space.complete(requested)
    for name, value in requested.items():
        parameter = space.parameters.get(name)
        if parameter is None:
            if value != space.setting_defaults[name]:
                params[name] = value
            continue
        # `complete` has moved the value into its case's range, which only a new case calls for.
        is_same_case = parameter.case_for(base) is parameter.case_for(params)
        if name in params and name in space.read_by(params) and (name in changes or is_same_case):
            params[name] = value
    return params


def _check_value(space: Space, name: str, value: object) -> Value:
    """Return the value in its setting's type, or raise `FieldError` if it may not be used."""
    if name not in space.settings_class.field_names():
        advice = did_you_mean(name, space.settings_class.field_names())
        raise FieldError(name, f"unknown setting {name!r}. {advice}")
    checked = space.settings_class.check(name, value)
    if name in _RESTRICTED_TO_SPACE:
        parameter = space.parameters.get(name)
        if parameter:
            is_allowed = parameter.merged_cases.allows(checked)
        else:
            is_allowed = checked == space.setting_defaults[name]
        if not is_allowed:
            raise FieldError(
                name,
                f"{name} can only be what the space allows, and {value!r} is not. Search anew.",
            )
    return checked
