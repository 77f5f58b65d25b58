"""Atomic file writes, with which a crash never leaves half of a file."""

import errno
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from protoprop.support.errors import InputError

DISK_FULL = errno.ENOSPC, errno.EDQUOT
SCRATCH_PATTERN = ".*.????????.partial"  # This glob matches the scratch files of `atomic_write`.
_ABANDONED_SECONDS = 24 * 3600


def remove_abandoned_files(scratch: Iterable[Path]) -> None:
    """Delete those scratch files that have not been written to for a day.

    Args:
        scratch: The files to consider. Any that cannot be deleted are skipped.
    """
    for path in scratch:
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Write a file completely or not at all, by way of a scratch file beside it.

    The file's folder is created if need be, and abandoned scratch files in it are deleted.

    Args:
        path: The file to create or replace.

    Yields:
        The scratch path, to which the block must write. When the block ends, that file is flushed
        to the disk and renamed to `path`. If the block raises, it is deleted instead.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned_files(path.parent.glob(SCRATCH_PATTERN))
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def atomic_write_output(path: Path) -> Iterator[Path]:
    """Write a file as `atomic_write` does, where the user chose its path.

    Args:
        path: The file to create or replace.

    Yields:
        The scratch path, to which the block must write.

    Raises:
        InputError: If the file cannot be written. A full disk stays an `OSError`, as the path is
            not at fault.
    """
    try:
        with atomic_write(path) as scratch:
            yield scratch
    except OSError as error:
        if error.errno in DISK_FULL:
            raise
        raise InputError(f"{path}: cannot be written: {error.strerror}. Name another.") from None


def escape_surrogates(text: str) -> str:
    """Make text safe to print or store as UTF-8.

    Args:
        text: Text that may hold a file name which is not UTF-8. Python represents the invalid
            bytes of such a name as lone surrogates, which cannot be encoded.

    Returns:
        The text with a backslash escape for each surrogate. Valid text is unchanged.
    """
    return text.encode(errors="backslashreplace").decode()
