"""The cache of derived files, which are written under a lock and verified by a checksum."""

import os
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from protoprop.support.errors import InputError
from protoprop.support.files import DISK_FULL, atomic_write

_SETTLED_SECONDS = 2  # File times are coarse: a write right after another may not show in them.

# A worker reads a file through once, not for each of its trials.
_verified: dict[Path, str] = {}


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


def file_stamp(path: str | Path) -> str:
    """Return a text that changes whenever the file does, without reading the file."""
    # ctime also shows a rewrite that kept the size and restored the modification time.
    state = os.stat(path)  # noqa: PTH116
    return f"{state.st_size}:{state.st_mtime_ns}:{state.st_ctime_ns}"


def cached_file(target: Path, compute: Callable[[], bytes]) -> Path:
    """Make a file of the cache, unless it is there and intact.

    Args:
        target: The file, whose name must change with whatever decides its content.
        compute: Returns the content. Of several processes that need it, only one calls this.

    Returns:
        The target.
    """
    if is_intact(target):
        return target
    with filling_cache(target):
        if not is_intact(target):  # Another process may have made it meanwhile.
            content = compute()
            with atomic_write(target) as scratch:
                scratch.write_bytes(content)
            write_checksum(target)
    return target


def cache_lock(target: Path) -> FileLock:
    """Return the lock, shared between processes, that guards the making of a file or folder."""
    target.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(target.with_suffix(".lock"))


@contextmanager
def filling_cache(target: Path) -> Iterator[None]:
    """Keeps other processes waiting while `target` is made."""
    try:
        with cache_lock(target):
            yield
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        remedy = "PROTOPROP_CACHE moves the cache to another disk"
        raise OSError(error.errno, f"no room in {target.parents[1]}; {remedy}") from None


def write_checksum(path: Path, content: Path | None = None) -> None:
    """content: a file that is about to take its place."""
    _checksum_file(path).write_bytes(_checksum(path, content))


def is_intact(path: Path) -> bool:
    """Whether the file is there, and as it was when its checksum was written."""
    try:
        state, age = file_stamp(path), time.time() - path.stat().st_ctime
        if _verified.get(path) != state and _checksum_file(path).read_bytes() != _checksum(path):
            return False
    except OSError:
        return False
    if age > _SETTLED_SECONDS:
        _verified[path] = state
    return True


def _checksum_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.crc32")


def _checksum(path: Path, content: Path | None = None) -> bytes:
    value = zlib.crc32(path.name.encode())
    with (content or path).open("rb") as file:
        while block := file.read(2**20):
            value = zlib.crc32(block, value)
    return b"%08x" % value
