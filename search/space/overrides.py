"""A change to one key of a space, as `--set` and the Python calls ask for it."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

from search.space.document import Keys, as_text, read_assignment


class Override(NamedTuple):
    """One changed key.

    Args:
        keys: The path to the key, such as `("data", "image_size")`.
        value: Its new value, as plain data.
        source: What an error names as the origin of the change, such as `--set epochs=2`.
    """

    keys: Keys
    value: Any
    source: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `KEY=VALUE`, where the key may be dotted and the value is read as in a file."""
        source = f"--set {text}"
        return cls(*read_assignment(text, source), source)

    @classmethod
    def of(cls, key: str, value: object) -> Self:
        """Set a dotted key to a Python value, which may also be a path, a set or a NumPy array."""
        text = as_text(value)
        return cls(tuple(key.strip().split(".")), json.loads(text), f"--set {key}={text}")


def as_overrides(changes: Mapping[str, Any] | Iterable[Override | str] | str) -> list[Override]:
    """Return changes as overrides, whether they are a mapping from keys or `KEY=VALUE` texts."""
    if isinstance(changes, Mapping):
        return [Override.of(key, value) for key, value in changes.items()]
    listed = [changes] if isinstance(changes, str) else changes
    return [Override.parse(each) if isinstance(each, str) else each for each in listed]
