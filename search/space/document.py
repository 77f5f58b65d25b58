"""YAML files as plain data that remembers where each key was written, for error messages."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from protoprop.data.readers.text import EncodingError, read_text
from protoprop.support.errors import FieldError, InputError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 100_000  # Values are counted with aliases expanded.
MAX_REPEATED_CHARACTERS = 1_000_000  # Aliases may add this many to the file's own.
MAX_NUMBER_DIGITS = 40

# The path to a key, such as ("data", "root").
Keys = tuple[str, ...]

_NON_TEXT_TAGS = tuple(f"tag:yaml.org,2002:{kind}" for kind in ("null", "bool", "int", "float"))
_MERGE_TAG = "tag:yaml.org,2002:merge"
_CURLY_QUOTES = "“”„‘’"  # noqa: RUF001


@dataclass
class Document:
    """The content of a YAML file, with the location of each key.

    Args:
        values: The content, as nested dicts and lists.
        locations: For each key's path, "file:line" or the flag that set it. The empty path must
            be there, and names the document as a whole.
    """

    values: dict[str, Any]
    locations: dict[Keys, str] = field(default_factory=dict)

    def location(self, keys: Sequence[str]) -> str:
        """Return where a key was written, to begin an error message with.

        Args:
            keys: The path to the key, which need not exist.

        Returns:
            Its location, such as "mine.yaml:14", or else that of the nearest key above it.
        """
        path = tuple(keys)
        while path not in self.locations:
            path = path[:-1]
        return self.locations[path]

    def set(self, keys: Keys, value: Any, location: str) -> None:
        """Set a key, and create the sections above it where they are missing.

        Args:
            keys: The path to the key.
            value: Its new value, which replaces the old one whole.
            location: Where the value comes from. It becomes the location of the key and of the
                sections above it.
        """
        section = self.values
        for key in keys[:-1]:
            if not isinstance(section.get(key), dict):
                section[key] = {}
            section = section[key]
        if isinstance(section.get(keys[-1]), dict):
            self.locations = {
                path: old_location
                for path, old_location in self.locations.items()
                if path[: len(keys)] != keys
            }
        section[keys[-1]] = value
        # This value may cause an error in a key above it, such as a `prior` outside its range.
        self.locations |= {keys[:depth]: location for depth in range(1, len(keys) + 1)}

    @contextmanager
    def locating_errors(self, *keys: str) -> Iterator[None]:
        """Prefix any `FieldError` that the block raises with the location of its key.

        Args:
            *keys: The path to the section that holds the error's key.

        Raises:
            InputError: In place of the `FieldError`.
        """
        try:
            yield
        except FieldError as error:
            raise InputError(f"{self.location((*keys, error.key))}: {error}") from None


def read_document(path: Path, max_bytes: int = MAX_BYTES) -> Document:
    """Read a YAML 1.2 file whose top level is a mapping.

    Args:
        path: The file.
        max_bytes: The largest size to accept.

    Returns:
        Its content, with the line of each key.

    Raises:
        InputError: It is not Unicode text, not YAML or not a mapping, or it exceeds a limit.
    """
    try:
        # Text pasted from a web page or a word processor is indented with no-break spaces.
        text = read_text(path, max_bytes).replace("\u00a0", " ")
    except EncodingError:
        # That error's own advice applies only to data files.
        raise InputError(f"{path}: this is not Unicode text. Save it as UTF-8.") from None
    reader = _YamlReader(str(path), has_line_numbers=True)
    values = reader.read(text)
    if not isinstance(values, dict):
        raise InputError(f"{path}: this is not a YAML mapping. Write lines of the form key: value.")
    return Document(values, {(): str(path)} | reader.locations)


def from_mapping(values: Mapping[str, Any]) -> Document:
    """Make a document of a space that was given as a Python mapping.

    Args:
        values: The space's keys. They may hold paths, sets and NumPy values.

    Returns:
        A deep copy, in the types that a file would give.
    """
    return Document(json.loads(to_json_text(values)), {(): "the space"})


def to_json_text(value: Any) -> str:
    """Serialise a Python value as JSON, which `read_assignment` can read back.

    Args:
        value: Plain data, which may also hold paths, sets, other iterables and NumPy values.

    Returns:
        The JSON text. Sets are sorted.

    Raises:
        InputError: It holds an object of any other type.
    """

    def to_plain_data(item: Any) -> Any:
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        if isinstance(item, Mapping):
            return dict(item)
        if hasattr(item, "tolist"):  # It is a NumPy number or array.
            return item.tolist()
        if isinstance(item, Set):
            return sorted(item, key=repr)
        if isinstance(item, Iterable) and not isinstance(item, bytes):
            return list(item)
        raise InputError(
            f"a {type(item).__name__} cannot be part of a space. Use a list or a number."
        )

    return json.dumps(value, default=to_plain_data, ensure_ascii=False)


def read_assignment(text: str, source: str) -> tuple[Keys, Any]:
    """Parse `KEY=VALUE`, where the key may be dotted and the value is YAML, as in a file.

    Args:
        text: The assignment.
        source: What an error names as its origin, such as the flag.

    Returns:
        The path to the key, and the value.

    Raises:
        InputError: It has no key or no "=", or the value is not YAML.
    """
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise InputError(f"{source}: write it as KEY=VALUE, such as epochs=2.")
    return tuple(key.strip().split(".")), _YamlReader(source, has_line_numbers=False).read(value)


class _YamlReader:
    """Builds values from YAML 1.2 nodes, where 5e-5 is a number and 4:6 is text."""

    def __init__(self, source: str, has_line_numbers: bool) -> None:
        self._source = source
        self._has_line_numbers = has_line_numbers
        self._yaml = YAML(typ="safe", pure=True)
        self._yaml.max_depth = MAX_DEPTH
        self._value_count = 0
        self._characters_left = 0
        self.locations: dict[Keys, str] = {}

    def read(self, text: str) -> Any:
        """Return the value that the text holds, and record the location of each of its keys."""
        self._characters_left = len(text) + MAX_REPEATED_CHARACTERS
        try:
            # A %YAML 1.1 directive would turn 4:6 into 246.
            node = self._yaml.compose(re.sub(r"(?m)^%YAML\s+1\.\d+", "%YAML 1.2", text))
            return None if node is None else self._build(node, (), 0)
        except MaxDepthExceededError:
            raise self._depth_error() from None
        except MarkedYAMLError as error:
            line = error.problem_mark.line
            has_tab = "\t" in "".join(text.splitlines()[line : line + 1])
            remedy = "Use spaces, not tabs." if has_tab else "Check indents, brackets and colons."
            location = self._location_of(line)
            raise InputError(f"{location}: not YAML: {error.problem}. {remedy}") from None
        except InputError:
            raise
        except (YAMLError, ValueError, OverflowError) as error:
            problem = str(error).splitlines()[0]
            raise InputError(f"{self._source}: not YAML: {problem}. Remove it.") from None

    def _location_of(self, line: int) -> str:
        return f"{self._source}:{line + 1}" if self._has_line_numbers else self._source

    def _depth_error(self) -> InputError:
        return InputError(f"{self._source}: nested more than {MAX_DEPTH} deep. Flatten it.")

    def _build(self, node: Node, keys: Keys, depth: int) -> Any:
        self._value_count += 1
        if depth > MAX_DEPTH:
            raise self._depth_error()
        if self._value_count > MAX_VALUES:
            raise InputError(
                f"{self._source}: more than {MAX_VALUES:,} values once aliases are expanded. "
                "Use fewer aliases."
            )
        if isinstance(node, SequenceNode):
            return [self._build(item, keys, depth + 1) for item in node.value]
        if isinstance(node, MappingNode):
            return self._build_mapping(node, keys, depth + 1)
        return self._build_scalar(node)

    def _build_scalar(self, node: Node) -> Any:
        text = self._checked_text(node)
        location = self._location_of(node.start_mark.line)
        if node.tag in _NON_TEXT_TAGS:
            if len(text) > MAX_NUMBER_DIGITS:
                raise InputError(
                    f"{location}: a number has more than {MAX_NUMBER_DIGITS} digits. Round it."
                )
            try:
                return self._yaml.constructor.construct_object(node)
            except (ValueError, LookupError):
                kind = node.tag.rpartition(":")[2]
                raise InputError(f"{location}: {text!r} is no !!{kind}. Correct it.") from None
        if text.startswith(tuple(_CURLY_QUOTES)):
            raise InputError(f'{location}: {text} has curly quotes. Use straight ones (").')
        return text

    def _checked_text(self, node: Node) -> str:
        """Return a scalar's text, which counts towards the limit on repeated characters."""
        self._characters_left -= len(node.value)
        if self._characters_left < 0:
            raise InputError(
                f"{self._source}: its aliases repeat more than {MAX_REPEATED_CHARACTERS:,} "
                "characters. Use fewer aliases."
            )
        invalid = re.search(r"[\0\ud800-\udfff]", node.value)
        if invalid:
            location = self._location_of(node.start_mark.line)
            raise InputError(f"{location}: {invalid[0]!r} is not a character of text. Remove it.")
        return node.value

    def _build_mapping(self, node: MappingNode, keys: Keys, depth: int) -> dict[str, Any]:
        """Build a mapping, whose explicit keys take precedence over those that `<<` merges in."""
        merged: dict[str, Any] = {}
        explicit: dict[str, Any] = {}
        for key_node, value_node in node.value:
            location = self._location_of(key_node.start_mark.line)
            if not isinstance(key_node, ScalarNode):
                raise InputError(f"{location}: a key must be a plain word. Check the brackets.")
            key = self._checked_text(key_node)
            if key_node.tag == _MERGE_TAG:
                value = self._build(value_node, keys, depth)
                bases = value if isinstance(value, list) else [value]
                for base in bases:
                    if not isinstance(base, dict):
                        raise InputError(f"{location}: << merges mappings only. Point it at one.")
                    merged = base | merged
            elif key in explicit:
                first = self.locations[(*keys, key)]
                raise InputError(f"{location}: duplicate key {key!r}, first at {first}. Keep one.")
            else:
                self.locations[(*keys, key)] = location
                explicit[key] = self._build(value_node, (*keys, key), depth)
        return merged | explicit
