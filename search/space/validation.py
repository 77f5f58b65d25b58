"""Checks a space, and names all its mistakes at once, each with its place."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import ValidationError

from protoprop.settings import Settings
from protoprop.support.errors import FieldError, InputError
from search.space.document import Document, Keys
from search.space.schema import Space

_MOST_PROBLEMS = 30
# Sizes that are taken for a slip. They are not the settings' own bounds, as a stored run or model
# beyond them must still open.
_WIDTHS = [name for name in Settings.field_names() if name.endswith("_dim")]
_LARGEST = dict.fromkeys(_WIDTHS, 32_768) | {"epochs": 100_000}
_MOST_VALIDATIONS, _MOST_IMAGES_PER_PAIR = 1_000_000, 100_000


def validate(document: Document, problems: Sequence[str] = ()) -> Space:
    """Takes each faulty key out of the document and tries again. problems: those found before."""
    found = list(problems)
    while len(found) < _MOST_PROBLEMS:
        try:
            space = Space.model_validate(document.values)
        except ValidationError as failure:
            errors = failure.errors()
        else:
            found += [f"{document.place(keys)}: {message}" for keys, message in _excesses(space)]
            if not found:
                return space
            break
        keys, message = _first(errors, document.values)
        # What is wrong with the whole may only be that a key was taken out.
        if found and not errors[0]["loc"] and keys[:1] in ((), ("parameters",)):
            break
        found.append(f"{document.place(keys)}: {message}")
        if keys == ("name",):
            document.values["name"] = "space"
        elif not remove(document.values, keys[:2]):
            break
    raise InputError("\n".join(sorted(found, key=_line)))


def remove(values: dict[str, Any], keys: Keys) -> bool:
    """Takes out a key, with the `when` conditions that name it. False if it is not there."""
    section = values.get(keys[0]) if len(keys) > 1 else values
    if not keys or not isinstance(section, dict) or keys[-1] not in section:
        return False
    del section[keys[-1]]
    for entry in section.values() if keys[:-1] == ("parameters",) else ():
        if isinstance(entry, dict) and isinstance(entry.get("when"), dict):
            entry["when"].pop(keys[-1], None)
    return True


def _first(errors: Sequence[Any], values: dict[str, Any]) -> tuple[Keys, str]:
    first = errors[0]
    keys = tuple(map(str, first["loc"]))
    cause = first.get("ctx", {}).get("error")
    if isinstance(cause, FieldError):
        # Only a check of the whole space names its key by a dotted path.
        literal = keys or cause.key in values
        return (*keys, *([cause.key] if literal else cause.key.split("."))), str(cause)
    if cause is not None:
        return keys, str(cause)

    # A key that takes a number or "auto" fails once for each, with the type appended to its path.
    keys = keys[:2]
    alike = [error for error in errors if tuple(map(str, error["loc"][:2])) == keys]
    wanted = " or ".join(
        "a mapping" if "dictionary" in error["msg"] else error["msg"].split("should be ")[-1]
        for error in alike
    )
    return keys, f"{'.'.join(keys)} cannot be {first['input']!r}. It must be {wanted}."


def _line(problem: str) -> float:
    number = problem.partition(": ")[0].rpartition(":")[2]
    return int(number) if number.isdecimal() else float("inf")


def _excesses(space: Space) -> Iterator[tuple[Keys, str]]:
    """Each key that goes beyond its limit, with a message."""
    for name, limit in _LARGEST.items():
        if (largest := max(_numbers(space, name), default=0)) > limit:
            yield ("parameters", name), f"{name} cannot be {largest:g}. Give {limit} or less."
    epochs = max(_numbers(space, "epochs"), default=space.epochs({}))
    every = min(_numbers(space, "eval_every"), default=epochs)
    if epochs > _MOST_VALIDATIONS * every:
        message = (
            f"eval_every cannot be {every:g} with {epochs:g} epochs: a training validates "
            f"{_MOST_VALIDATIONS:,} times at most. Raise it."
        )
        yield ("parameters", "eval_every"), message
    if (images := space.data.images_per_pair) > _MOST_IMAGES_PER_PAIR:
        message = f"images_per_pair cannot be {images}. Give {_MOST_IMAGES_PER_PAIR} or less."
        yield ("data", "images_per_pair"), message


def _numbers(space: Space, name: str) -> list[float]:
    """Those that a parameter lists, or the ends of its range."""
    if not (entry := space.parameters.get(name)):
        return []
    entry = entry.hull
    values = (entry.range.low, entry.range.high) if entry.range else entry.values
    return [value for value in values if isinstance(value, int | float)]
