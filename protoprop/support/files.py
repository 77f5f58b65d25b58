"""How to write a file so that a crash never leaves half of one."""

import errno
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from protoprop.support.errors import InputError

DISK_FULL = errno.ENOSPC, errno.EDQUOT
SCRATCH_PATTERN = ".*.????????.partial"  # the names that `atomic_write` writes under
_ABANDONED_SECONDS = 24 * 3600


def remove_abandoned(scratch: Iterable[Path]) -> None:
    """Those that nobody has written to for a day."""
    for path in scratch:
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a scratch path; what was written there replaces `path` whole, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(path.parent.glob(SCRATCH_PATTERN))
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
    """`atomic_write`, for a file that the user named. A full disk is not the name's fault."""
    try:
        with atomic_write(path) as scratch:
            yield scratch
    except OSError as error:
        if error.errno in DISK_FULL:
            raise
        raise InputError(f"{path}: cannot be written: {error.strerror}. Name another.") from None


def encodable(text: str) -> str:
    """Text that may hold a file name which is not UTF-8, with that name's bytes spelt out."""
    return text.encode(errors="backslashreplace").decode()
