"""Changes to single keys of a space, as `--set` and the Python calls ask for them."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

from search.space.document import Keys, read_assignment, to_json_text


class Override(NamedTuple):
    """A new value for one key of a space.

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
        """Parse the argument of `--set`.

        Args:
            text: `KEY=VALUE`, where the key may be dotted and the value is YAML, as in a file.

        Returns:
            The override. Whether the key exists is checked when the space is loaded.

        Raises:
            InputError: The text is malformed.
        """
        source = f"--set {text}"
        keys, value = read_assignment(text, source)
        return cls(keys, value, source)

    @classmethod
    def of(cls, key: str, value: object) -> Self:
        """Make an override from a Python value.

        Args:
            key: A key, which may be dotted.
            value: Plain data, which may also hold paths, sets and NumPy values.

        Returns:
            The override, whose `source` is the equivalent `--set` flag.
        """
        text = to_json_text(value)
        return cls(tuple(key.strip().split(".")), json.loads(text), f"--set {key}={text}")


def as_overrides(changes: Mapping[str, Any] | Iterable[Override | str] | str) -> list[Override]:
    """Convert changes to overrides, in whichever form a user gave them.

    Args:
        changes: A mapping from dotted keys to values, one `KEY=VALUE` string, or an iterable of
            such strings and overrides.

    Returns:
        An override for each change, in the same order.

    Raises:
        InputError: A string is malformed, or a value cannot be part of a space.
    """
    if isinstance(changes, Mapping):
        return [Override.of(key, value) for key, value in changes.items()]
    if isinstance(changes, str):
        changes = [changes]
    return [Override.parse(change) if isinstance(change, str) else change for change in changes]
