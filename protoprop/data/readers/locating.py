"""Looking for the parts of a data set, wherever unpacking left them."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from protoprop.data.images.discovery import is_junk
from protoprop.support.errors import InputError

Item = TypeVar("Item")

_DEPTH = 3
_MOST_SUBFOLDERS = 100
_PROBES = 20


class MissingError(InputError):
    """A part of a data set was not found. It may still be inside an archive."""


def entries(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not is_junk(path.name))
    except OSError as error:
        raise InputError(f"{folder}: cannot be read: {error.strerror}. Check access.") from None


def folders_near(root: Path) -> Iterator[Path]:
    """`root` and the folders a few levels below it, nearest first."""
    level = [root]
    for _ in range(_DEPTH):
        yield from level
        level = [sub for folder in level for sub in subfolders(folder)]
    yield from level


def subfolders(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as found:
            names = [entry.name for entry in found if entry.is_dir() and not is_junk(entry.name)]
    except OSError:
        return []
    # A crowd of folders is one a pair, and holds nothing that we look for.
    return [] if len(names) > _MOST_SUBFOLDERS else [folder / name for name in sorted(names)]


def sample_evenly(items: Sequence[Item]) -> Sequence[Item]:
    """A spread of items: enough to tell a wrong folder from one that lacks a few files."""
    return items[:: len(items) // _PROBES + 1]


def holds_any(folder: Path, files: Sequence[str]) -> bool:
    # Unlike Path.exists, this is false for a name that is too long or cannot be reached.
    return any(os.path.exists(folder / file) for file in sample_evenly(files))  # noqa: PTH110


def prefix(folder: Path, root: Path) -> str:
    return "" if folder == root else f"{folder.relative_to(root).as_posix()}/"
