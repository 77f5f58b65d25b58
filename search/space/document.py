"""A YAML file as plain data that remembers where each key was written."""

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
MAX_VALUES = 100_000  # counted with aliases expanded
MAX_REPEATED = 1_000_000  # the characters that aliases may add
MAX_DIGITS = 40  # of a number

Keys = tuple[str, ...]

_TYPED = tuple(f"tag:yaml.org,2002:{kind}" for kind in ("null", "bool", "int", "float"))
_MERGE = "tag:yaml.org,2002:merge"
_CURLY_QUOTES = "“”„‘’"  # noqa: RUF001


@dataclass
class Document:
    """values: the file's content. places: key path -> "file:line", or the flag that set it."""

    values: dict[str, Any]
    places: dict[Keys, str] = field(default_factory=dict)

    def place(self, keys: Sequence[str]) -> str:
        """Where `keys` was written, or else the nearest key above it."""
        path = tuple(keys)
        while path not in self.places:
            path = path[:-1]
        return self.places[path]

    def set(self, keys: Keys, value: Any, place: str) -> None:
        section = self.values
        for key in keys[:-1]:
            if not isinstance(section.get(key), dict):
                section[key] = {}
            section = section[key]
        if isinstance(section.get(keys[-1]), dict):
            self.places = {k: p for k, p in self.places.items() if k[: len(keys)] != keys}
        section[keys[-1]] = value
        # What is wrong with a key above it, such as a prior outside its range, may be this value.
        self.places |= {keys[:depth]: place for depth in range(1, len(keys) + 1)}

    @contextmanager
    def locating(self, *keys: str) -> Iterator[None]:
        """Gives a `FieldError` about a key under `keys` its place."""
        try:
            yield
        except FieldError as error:
            raise InputError(f"{self.place((*keys, error.key))}: {error}") from None


def read_document(path: Path, max_bytes: int = MAX_BYTES) -> Document:
    try:
        # Text pasted from a web page or a word processor is indented with no-break spaces.
        text = read_text(path, max_bytes).replace("\u00a0", " ")
    except EncodingError:  # its advice is for data
        raise InputError(f"{path}: this is not Unicode text. Save it as UTF-8.") from None
    reader = _Reader(str(path), lines=True)
    values = reader.read(text)
    if not isinstance(values, dict):
        raise InputError(f"{path}: this is not a YAML mapping. Write lines of the form key: value.")
    return Document(values, {(): str(path)} | reader.places)


def from_mapping(values: Mapping[str, Any]) -> Document:
    """A copy, in the types that a file would give."""
    return Document(json.loads(as_text(values)), {(): "the space"})


def as_text(value: Any) -> str:
    """A Python value as `read_assignment` reads it."""

    def plain(item: Any) -> Any:
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        if isinstance(item, Mapping):
            return dict(item)
        if hasattr(item, "tolist"):  # NumPy's numbers and arrays
            return item.tolist()
        if isinstance(item, Set):
            return sorted(item, key=repr)
        if isinstance(item, Iterable) and not isinstance(item, bytes):
            return list(item)
        raise InputError(
            f"a {type(item).__name__} cannot be part of a space. Use a list or a number."
        )

    return json.dumps(value, default=plain, ensure_ascii=False)


def read_assignment(text: str, place: str) -> tuple[Keys, Any]:
    """KEY=VALUE, where the key may be dotted and the value is read as in a file."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise InputError(f"{place}: write it as KEY=VALUE, such as epochs=2.")
    return tuple(key.strip().split(".")), _Reader(place, lines=False).read(value)


class _Reader:
    """Builds values from YAML 1.2 nodes, where 5e-5 is a number and 4:6 is text."""

    def __init__(self, source: str, lines: bool) -> None:
        self._source = source
        self._lines = lines
        self._yaml = YAML(typ="safe", pure=True)
        self._yaml.max_depth = MAX_DEPTH
        self._count = self._characters_left = 0
        self.places: dict[Keys, str] = {}

    def read(self, text: str) -> Any:
        self._characters_left = len(text) + MAX_REPEATED
        try:
            # A %YAML 1.1 directive would turn 4:6 into 246.
            node = self._yaml.compose(re.sub(r"(?m)^%YAML\s+1\.\d+", "%YAML 1.2", text))
            return None if node is None else self._build(node, (), 0)
        except MaxDepthExceededError:
            raise self._too_deep() from None
        except MarkedYAMLError as error:
            line = error.problem_mark.line
            tabbed = "\t" in "".join(text.splitlines()[line : line + 1])
            remedy = "Use spaces, not tabs." if tabbed else "Check indents, brackets and colons."
            raise InputError(f"{self._at(line)}: not YAML: {error.problem}. {remedy}") from None
        except InputError:
            raise
        except (YAMLError, ValueError, OverflowError) as error:
            problem = str(error).splitlines()[0]
            raise InputError(f"{self._source}: not YAML: {problem}. Remove it.") from None

    def _at(self, line: int) -> str:
        return f"{self._source}:{line + 1}" if self._lines else self._source

    def _too_deep(self) -> InputError:
        return InputError(f"{self._source}: nested more than {MAX_DEPTH} deep. Flatten it.")

    def _build(self, node: Node, keys: Keys, depth: int) -> Any:
        self._count += 1
        if depth > MAX_DEPTH:
            raise self._too_deep()
        if self._count > MAX_VALUES:
            raise InputError(
                f"{self._source}: more than {MAX_VALUES:,} values once aliases are expanded. "
                "Use fewer aliases."
            )
        if isinstance(node, SequenceNode):
            return [self._build(item, keys, depth + 1) for item in node.value]
        if isinstance(node, MappingNode):
            return self._build_mapping(node, keys, depth + 1)
        text, place = self._text(node), self._at(node.start_mark.line)
        if node.tag in _TYPED:
            if len(text) > MAX_DIGITS:
                raise InputError(f"{place}: a number has more than {MAX_DIGITS} digits. Round it.")
            try:
                return self._yaml.constructor.construct_object(node)
            except (ValueError, LookupError):
                kind = node.tag.rpartition(":")[2]
                raise InputError(f"{place}: {text!r} is no !!{kind}. Correct it.") from None
        if text.startswith(tuple(_CURLY_QUOTES)):
            raise InputError(f'{place}: {text} has curly quotes. Use straight ones (").')
        return text

    def _text(self, node: Node) -> str:
        self._characters_left -= len(node.value)
        if self._characters_left < 0:
            raise InputError(
                f"{self._source}: its aliases repeat more than {MAX_REPEATED:,} characters. "
                "Use fewer aliases."
            )
        if found := re.search(r"[\0\ud800-\udfff]", node.value):
            place = self._at(node.start_mark.line)
            raise InputError(f"{place}: {found[0]!r} is not a character of text. Remove it.")
        return node.value

    def _build_mapping(self, node: MappingNode, keys: Keys, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            place = self._at(key_node.start_mark.line)
            if not isinstance(key_node, ScalarNode):
                raise InputError(f"{place}: a key must be a plain word. Check the brackets.")
            key = self._text(key_node)
            if key_node.tag == _MERGE:
                base = self._build(value_node, keys, depth)
                for part in base if isinstance(base, list) else [base]:
                    if not isinstance(part, dict):
                        raise InputError(f"{place}: << merges mappings only. Point it at one.")
                    merged = part | merged
            elif key in own:
                first = self.places[(*keys, key)]
                raise InputError(f"{place}: duplicate key {key!r}, first at {first}. Keep one.")
            else:
                self.places[(*keys, key)] = place
                own[key] = self._build(value_node, (*keys, key), depth)
        return merged | own
