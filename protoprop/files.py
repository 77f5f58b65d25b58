"""Where derived files live, and how to write a file so that a crash never leaves half of one."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from protoprop.errors import InputError

DISK_FULL = errno.ENOSPC, errno.EDQUOT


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


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path; what was written there replaces `path` whole, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
