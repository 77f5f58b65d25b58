"""A long error, cut to what a terminal can show. The whole goes to a file."""

from collections.abc import Iterator
from itertools import groupby

from protoprop.support.cache import cache_dir
from protoprop.support.errors import InputError
from protoprop.support.files import atomic_write, encodable
from protoprop.support.hashing import checksum

_MOST_LINES = 20
_MOST_ITEMS = 5  # of each indented list, so that the faults after a long one still show


def shortened(message: str) -> str:
    """The message itself if it is short, or if no file can hold it."""
    lines = message.split("\n")
    if len(lines) <= _MOST_LINES:
        return message
    try:
        path = cache_dir() / "errors" / f"{checksum(message)}.txt"
        with atomic_write(path) as scratch:
            scratch.write_text(f"{encodable(message)}\n", encoding="utf-8")
    except (OSError, InputError):
        return message
    shown = list(_with_short_lists(lines))
    if len(shown) > _MOST_LINES:
        shown[_MOST_LINES // 2 : -1] = ["..."]  # the last line may be the remedy
    return "\n".join([*shown, f"All {len(lines):,} lines are in {path}"])


def _with_short_lists(lines: list[str]) -> Iterator[str]:
    for indented, run in groupby(lines, key=lambda line: line.startswith("  ")):
        items = list(run)
        if indented and len(items) > _MOST_ITEMS + 1:
            items[_MOST_ITEMS:] = [f"  and {len(items) - _MOST_ITEMS:,} more"]
        yield from items
