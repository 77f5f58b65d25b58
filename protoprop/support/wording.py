"""Helpers that put counts, lists and many errors into a message for the user."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from protoprop.support.errors import InputError

_MAX_LISTED = 5


def counted(number: int, noun: str) -> str:
    """Format a count with its noun, in the singular or the plural.

    Args:
        number: The count.
        noun: A singular noun whose plural only adds an "s".

    Returns:
        Text such as "1 image" or "1,200 images".
    """
    ending = "" if number == 1 else "s"
    return f"{number:,} {noun}{ending}"


def short_list(names: Iterable[str], most: int = _MAX_LISTED) -> str:
    """Join the first few names with commas, and say how many more there are.

    Args:
        names: The names, in the order in which to show them.
        most: The largest number of names to show.

    Returns:
        Text such as "red, green and 7 more". It is empty if there are no names.
    """
    all_names = list(names)
    text = ", ".join(all_names[:most])
    if len(all_names) > most:
        text += f" and {len(all_names) - most:,} more"
    return text


def raise_if_any(messages: Iterable[str]) -> None:
    """Raise one error that holds all the messages, or do nothing if there are none.

    Args:
        messages: The error messages, each of which gets a line.

    Raises:
        InputError: If there is any message.
    """
    text = "\n".join(messages)
    if text:
        raise InputError(text)


class LineErrors:
    """A collector of the errors in a file's lines, so that they can all be reported at once.

    Args:
        path: The file, which the messages name.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._causes_by_remedy: dict[str, dict[int, str]] = defaultdict(dict)

    def add(self, line: int, cause: str, remedy: str) -> None:
        """Record an error, unless the line already has one with the same remedy.

        Args:
            line: The line's number, from 1.
            cause: What is wrong, as a clause with no full stop.
            remedy: How to correct it, as a sentence. Errors with one remedy share a message.
        """
        self._causes_by_remedy[remedy].setdefault(line, cause)

    def messages(self) -> list[str]:
        """Format the errors that were recorded.

        Returns:
            One message for each remedy. It gives the first line's cause and the other lines'
            numbers or, if there are more than five others, lists each one's cause below.
        """
        messages = []
        for remedy, causes in self._causes_by_remedy.items():
            first, *others = sorted(causes)
            also = ""
            details = ""
            if len(others) > _MAX_LISTED:
                also = f" (also {len(others):,} more lines)"
                details = "".join(f"\n  line {line}: {causes[line]}" for line in others)
            elif others:
                also = f" (also line {short_list(map(str, others))})"
            messages.append(f"{self._path}:{first}: {causes[first]}{also}. {remedy}{details}")
        return messages
