"""Helpers that look for the parts of a data set, wherever unpacking left them."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from protoprop.data.images.discovery import is_junk
from protoprop.support.errors import InputError

Item = TypeVar("Item")

_MAX_DEPTH = 3
_MAX_SUBFOLDERS = 100
_SAMPLE_SIZE = 20


class MissingPartError(InputError):
    """The error for a part of a data set that was not found, but may be inside an archive."""


def list_folder(folder: Path) -> list[Path]:
    """List a folder's files and subfolders, except hidden ones and others such as `__MACOSX`.

    Args:
        folder: The folder.

    Returns:
        Their paths, in sorted order.

    Raises:
        InputError: If the folder cannot be read.
    """
    try:
        return sorted(path for path in folder.iterdir() if not is_junk(path.name))
    except OSError as error:
        raise InputError(f"{folder}: cannot be read: {error.strerror}. Check access.") from None


def folders_near(root: Path) -> Iterator[Path]:
    """Walk a folder breadth first, to three levels below it.

    Args:
        root: The folder at which to start.

    Yields:
        The root, and then the folders that `subfolders` finds below it, the nearest first.
    """
    level = [root]
    for _ in range(_MAX_DEPTH):
        yield from level
        level = [subfolder for folder in level for subfolder in subfolders(folder)]
    yield from level


def subfolders(folder: Path) -> list[Path]:
    """List the direct subfolders in which a part of a data set may lie.

    Args:
        folder: The folder.

    Returns:
        Its subfolders in sorted order, except hidden ones. The list is empty if the folder cannot
        be read, or has over 100 subfolders: those are one for each pair, and hold only images.
    """
    try:
        with os.scandir(folder) as scan:
            names = [entry.name for entry in scan if entry.is_dir() and not is_junk(entry.name)]
    except OSError:
        return []
    if len(names) > _MAX_SUBFOLDERS:
        return []
    return [folder / name for name in sorted(names)]


def sample_evenly(items: Sequence[Item]) -> Sequence[Item]:
    """Take a small sample, enough to tell a wrong folder from one that only lacks a few files.

    Args:
        items: The items to sample.

    Returns:
        At most 20 evenly spaced items, starting with the first.
    """
    step = len(items) // _SAMPLE_SIZE + 1
    return items[::step]


def holds_any(folder: Path, files: Sequence[str]) -> bool:
    """Check whether some paths start at a folder, by trying a sample of them.

    Args:
        folder: The folder.
        files: The paths, of which at most 20 are tried.

    Returns:
        Whether any of the sample exists there.
    """
    # Unlike Path.exists, this is false for a name that is too long or cannot be reached.
    return any(os.path.exists(folder / file) for file in sample_evenly(files))  # noqa: PTH110


def path_prefix(folder: Path, root: Path) -> str:
    """Return the text that turns a path from a folder into a path from the root.

    Args:
        folder: The root, or a folder below it.
        root: The root.

    Returns:
        The folder's relative path with a final slash, or "" if it is the root.
    """
    return "" if folder == root else f"{folder.relative_to(root).as_posix()}/"
