"""Writing to the cache: under a lock, and with a checksum, so that no damaged file is used."""

import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from protoprop.data.images.survey import stamp
from protoprop.support.files import DISK_FULL

_SETTLED_SECONDS = 2  # File times are coarse: a write right after another may not show in them.

# A worker reads a file through once, not for each of its trials.
_verified: dict[Path, str] = {}


@contextmanager
def filling_cache(target: Path) -> Iterator[None]:
    """Keeps other processes waiting while `target` is made."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_suffix(".lock")):
            yield
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        remedy = "PROTOPROP_CACHE moves the cache to another disk"
        raise OSError(error.errno, f"no room in {target.parents[1]}; {remedy}") from None


def seal(path: Path, content: Path | None = None) -> None:
    """content: a file that is about to take its place."""
    _seal_of(path).write_bytes(_checksum(path, content))


def is_intact(path: Path) -> bool:
    """Whether the file is there, and as it was when it was sealed."""
    try:
        state, age = stamp(path), time.time() - path.stat().st_ctime
        if _verified.get(path) != state and _seal_of(path).read_bytes() != _checksum(path):
            return False
    except OSError:
        return False
    if age > _SETTLED_SECONDS:
        _verified[path] = state
    return True


def _seal_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.crc32")


def _checksum(path: Path, content: Path | None = None) -> bytes:
    value = zlib.crc32(path.name.encode())
    with (content or path).open("rb") as file:
        while block := file.read(2**20):
            value = zlib.crc32(block, value)
    return b"%08x" % value
