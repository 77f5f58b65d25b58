"""Counts and lists inside messages."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from protoprop.support.errors import InputError

_FEW = 5


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def short_list(names: Iterable[str], most: int = _FEW) -> str:
    listed = list(names)
    rest = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def raise_all(messages: Iterable[str]) -> None:
    if text := "\n".join(messages):
        raise InputError(text)


class LineErrors:
    """A file's bad lines, to be reported at once: a message for each remedy."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._found: dict[str, dict[int, str]] = defaultdict(dict)

    def add(self, line: int, cause: str, remedy: str) -> None:
        self._found[remedy].setdefault(line, cause)

    def messages(self) -> list[str]:
        messages = []
        for remedy, causes in self._found.items():
            first, *others = sorted(causes)
            rest, listed = (
                f" (also line {short_list(map(str, others))})" if others else "",
                "",
            )
            if len(others) > _FEW:
                rest = f" (also {len(others):,} more lines)"
                listed = "".join(f"\n  line {line}: {causes[line]}" for line in others)
            messages.append(f"{self._path}:{first}: {causes[first]}{rest}. {remedy}{listed}")
        return messages
