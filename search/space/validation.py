"""Validation of a space, which reports all its mistakes at once, each with its file and line."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import ValidationError

from protoprop.settings import Settings
from protoprop.support.errors import FieldError, InputError
from search.space.document import Document, Keys
from search.space.schema import Space

_MAX_PROBLEMS = 30
# Values beyond these limits are taken for typing errors. The limits are not the settings' own
# bounds, because a stored run or model that exceeds them must still open.
_WIDTH_SETTINGS = [name for name in Settings.field_names() if name.endswith("_dim")]
_UPPER_LIMITS = dict.fromkeys(_WIDTH_SETTINGS, 32_768) | {"epochs": 100_000}
_MAX_VALIDATIONS = 1_000_000
_MAX_IMAGES_PER_PAIR = 100_000


def validate(document: Document, problems: Sequence[str] = ()) -> Space:
    """Validate a document as a space.

    After each mistake the faulty key is removed and the rest is validated again, so that up to 30
    mistakes are reported together.

    Args:
        document: The space's keys. It is changed in place if it has mistakes.
        problems: Messages for mistakes that were found earlier, to be reported with these.

    Returns:
        The space, if there is no mistake.

    Raises:
        InputError: There are mistakes. The message has a line for each, in the file's order.
    """
    messages = list(problems)
    while len(messages) < _MAX_PROBLEMS:
        try:
            space = Space.model_validate(document.values)
        except ValidationError as failure:
            errors = failure.errors()
        else:
            for keys, message in _exceeded_limits(space):
                messages.append(f"{document.location(keys)}: {message}")
            if not messages:
                return space
            break
        keys, message = _describe_first_error(errors, document.values)
        # An error about the space as a whole may only be caused by a key that was removed.
        if messages and not errors[0]["loc"] and keys[:1] in ((), ("parameters",)):
            break
        messages.append(f"{document.location(keys)}: {message}")
        if keys == ("name",):
            document.values["name"] = "space"
        elif not remove_key(document.values, keys[:2]):
            break
    raise InputError("\n".join(sorted(messages, key=_line_number)))


def remove_key(values: dict[str, Any], keys: Keys) -> bool:
    """Remove a key from a space's content, along with the `when` conditions that name it.

    Args:
        values: The content, which is changed in place.
        keys: A top-level key, or a section and one of its keys.

    Returns:
        Whether the key was there.
    """
    section = values.get(keys[0]) if len(keys) > 1 else values
    if not keys or not isinstance(section, dict) or keys[-1] not in section:
        return False
    del section[keys[-1]]
    if keys[:-1] == ("parameters",):
        for entry in section.values():
            if isinstance(entry, dict) and isinstance(entry.get("when"), dict):
                entry["when"].pop(keys[-1], None)
    return True


def _describe_first_error(errors: Sequence[Any], values: dict[str, Any]) -> tuple[Keys, str]:
    """Return the key that the first of pydantic's errors is about, and a message for the user."""
    first = errors[0]
    keys = tuple(map(str, first["loc"]))
    cause = first.get("ctx", {}).get("error")
    if isinstance(cause, FieldError):
        if keys or cause.key in values:
            return (*keys, cause.key), str(cause)
        # Only a check of the whole space names its key by a dotted path.
        return tuple(cause.key.split(".")), str(cause)
    if cause is not None:
        return keys, str(cause)

    # A key that takes a number or "auto" fails once for each, with the type appended to its path.
    keys = keys[:2]
    errors_of_key = [error for error in errors if tuple(map(str, error["loc"][:2])) == keys]
    expected = " or ".join(
        "a mapping" if "dictionary" in error["msg"] else error["msg"].split("should be ")[-1]
        for error in errors_of_key
    )
    return keys, f"{'.'.join(keys)} cannot be {first['input']!r}. It must be {expected}."


def _line_number(problem: str) -> float:
    """Return the line of a message that starts with "file:line: ", or else infinity."""
    number = problem.partition(": ")[0].rpartition(":")[2]
    return int(number) if number.isdecimal() else float("inf")


def _exceeded_limits(space: Space) -> Iterator[tuple[Keys, str]]:
    """Yield each key whose value is implausibly large or small, with a message."""
    for name, limit in _UPPER_LIMITS.items():
        largest = max(_numeric_values(space, name), default=0)
        if largest > limit:
            yield ("parameters", name), f"{name} cannot be {largest:g}. Give {limit} or less."

    epochs = max(_numeric_values(space, "epochs"), default=space.epochs({}))
    eval_every = min(_numeric_values(space, "eval_every"), default=epochs)
    if epochs > _MAX_VALIDATIONS * eval_every:
        message = (
            f"eval_every cannot be {eval_every:g} with {epochs:g} epochs: a training validates "
            f"{_MAX_VALIDATIONS:,} times at most. Raise it."
        )
        yield ("parameters", "eval_every"), message

    images = space.data.images_per_pair
    if images > _MAX_IMAGES_PER_PAIR:
        message = f"images_per_pair cannot be {images}. Give {_MAX_IMAGES_PER_PAIR} or less."
        yield ("data", "images_per_pair"), message


def _numeric_values(space: Space, name: str) -> list[float]:
    """Return the numbers that a parameter lists, or the ends of its range."""
    parameter = space.parameters.get(name)
    if parameter is None:
        return []
    parameter = parameter.merged_cases
    values = (parameter.range.low, parameter.range.high) if parameter.range else parameter.values
    return [value for value in values if isinstance(value, int | float)]
