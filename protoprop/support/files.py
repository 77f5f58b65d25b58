"""Where derived files live, and how to write a file so that a crash never leaves half of one."""

import errno
import hashlib
import json
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from protoprop.support.errors import InputError

DISK_FULL = errno.ENOSPC, errno.EDQUOT
SCRATCH = ".*.????????.partial"  # the names that `replacing` writes under
_ABANDONED_SECONDS = 24 * 3600


def cache_dir() -> Path:
    """The folder for what can be rebuilt: decoded images, frozen features, staged data."""
    if chosen := os.environ.get("PROTOPROP_CACHE"):
        folder = Path(chosen).expanduser().absolute()
    else:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "protoprop"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        if error.errno in DISK_FULL:
            raise
        raise InputError(
            f"{folder}: cannot hold the cache: {error.strerror}. Set PROTOPROP_CACHE to a folder "
            "that you can write to."
        ) from None
    return folder


def remove_abandoned(scratch: Iterable[Path]) -> None:
    """Those that nobody has written to for a day."""
    for path in scratch:
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path; what was written there replaces `path` whole, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(path.parent.glob(SCRATCH))
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def replacing_output(path: Path) -> Iterator[Path]:
    """`replacing`, for a file that the user named. A full disk is not the name's fault."""
    try:
        with replacing(path) as scratch:
            yield scratch
    except OSError as error:
        if error.errno in DISK_FULL:
            raise
        raise InputError(f"{path}: cannot be written: {error.strerror}. Name another.") from None


def checksum(content: object) -> str:
    """Of plain data, however a file spells it."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def encodable(text: str) -> str:
    """Text that may hold a file name which is not UTF-8, with that name's bytes spelt out."""
    return text.encode(errors="backslashreplace").decode()
