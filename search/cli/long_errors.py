"""Cutting a long error message to what a terminal can show, with the whole of it in a file."""

from collections.abc import Iterator
from itertools import groupby

from protoprop.support.errors import InputError
from protoprop.support.files import atomic_write, escape_surrogates
from protoprop.support.hashing import checksum

_MAX_LINES = 20
# Each indented list is cut to this many items, so that the faults after a long one still show.
_MAX_LIST_ITEMS = 5


def shortened(message: str) -> str:
    """Shorten a message of more than 20 lines, and write the whole of it to a file in the cache.

    Args:
        message: The error message.

    Returns:
        The shortened message, whose last line names that file. It is the message itself if that
        is short, or if the file cannot be written.
    """
    lines = message.split("\n")
    if len(lines) <= _MAX_LINES:
        return message
    # On Windows, which gets a short error, importing the cache would print a warning.
    from protoprop.support.cache import cache_dir

    try:
        path = cache_dir() / "errors" / f"{checksum(message)}.txt"
        with atomic_write(path) as scratch:
            scratch.write_text(f"{escape_surrogates(message)}\n", encoding="utf-8")
    except (OSError, InputError):
        return message
    shown = list(_with_short_lists(lines))
    if len(shown) > _MAX_LINES:
        # The last line is kept, because it may be the remedy.
        shown = [*shown[: _MAX_LINES // 2], "...", shown[-1]]
    return "\n".join([*shown, f"All {len(lines):,} lines are in {path}"])


def _with_short_lists(lines: list[str]) -> Iterator[str]:
    """Yield the lines, with each long block of indented ones cut to its first few and a count."""
    for is_indented, block in groupby(lines, key=lambda line: line.startswith("  ")):
        items = list(block)
        if is_indented and len(items) > _MAX_LIST_ITEMS + 1:
            items[_MAX_LIST_ITEMS:] = [f"  and {len(items) - _MAX_LIST_ITEMS:,} more"]
        yield from items
