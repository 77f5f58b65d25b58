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

# File times are coarse, so a write right after another may not show in them. A file's stamp is
# trusted only once the file is this old.
_SETTLED_SECONDS = 2

# Each verified file's stamp is kept, so that a worker reads the file once and not for each trial.
_verified_stamps: dict[Path, str] = {}


def cache_dir() -> Path:
    """Return the folder for what can be rebuilt, such as decoded images and frozen features.

    It is created if it does not exist.

    Returns:
        `$PROTOPROP_CACHE`, or else `$XDG_CACHE_HOME/protoprop`, or else `~/.cache/protoprop`.

    Raises:
        InputError: If the folder cannot be created, for another reason than a full disk.
    """
    configured = os.environ.get("PROTOPROP_CACHE")
    if configured:
        folder = Path(configured).expanduser().absolute()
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
    """Return a string that changes whenever a file does, without reading the file.

    Args:
        path: The file, which must exist.

    Returns:
        Its size, modification time and status change time, joined by colons.
    """
    # ctime also shows a rewrite that kept the size and restored the modification time.
    status = os.stat(path)  # noqa: PTH116
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def cached_file(target: Path, compute: Callable[[], bytes]) -> Path:
    """Write a file of the cache and its checksum, unless the file is already there and intact.

    Args:
        target: The file, whose name must change with whatever decides its content.
        compute: Returns the content. Of several processes that need it, only one calls this.

    Returns:
        The target.
    """
    if is_intact(target):
        return target
    with writing_to_cache(target):
        if not is_intact(target):  # Another process may have made it meanwhile.
            content = compute()
            with atomic_write(target) as scratch:
                scratch.write_bytes(content)
            write_checksum(target)
    return target


def cache_lock(target: Path) -> FileLock:
    """Return the lock, shared between processes, that guards the making of a file or folder.

    Args:
        target: The file or folder. Its parent folder is created if need be.

    Returns:
        The lock, not yet acquired. Its file lies beside the target, with the suffix `.lock`.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(target.with_suffix(".lock"))


@contextmanager
def writing_to_cache(target: Path) -> Iterator[None]:
    """Hold the lock of a cache entry, so that other processes wait while the block writes it.

    Args:
        target: The entry, which is a file or folder in a subfolder of the cache.

    Yields:
        Nothing, once the lock is acquired.

    Raises:
        OSError: If the disk fills. The message then says how to move the cache.
    """
    try:
        with cache_lock(target):
            yield
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        remedy = "PROTOPROP_CACHE moves the cache to another disk"
        raise OSError(error.errno, f"no room in {target.parents[1]}; {remedy}") from None


def write_checksum(path: Path, content: Path | None = None) -> None:
    """Write the CRC-32 of a file's name and content beside it, for `is_intact` to check.

    Args:
        path: The file.
        content: A file that is about to be renamed to `path`, and is read in its place. With
            None, `path` itself is read.
    """
    _checksum_file(path).write_bytes(_checksum(path, content))


def is_intact(path: Path) -> bool:
    """Check a file against the checksum that `write_checksum` stored.

    A process that has verified a file reads it again only if its size or times have changed.

    Args:
        path: The file.

    Returns:
        Whether the file and its checksum both exist, and agree.
    """
    try:
        stamp = file_stamp(path)
        age_seconds = time.time() - path.stat().st_ctime
        already_verified = _verified_stamps.get(path) == stamp
        if not already_verified and _checksum_file(path).read_bytes() != _checksum(path):
            return False
    except OSError:
        return False
    if age_seconds > _SETTLED_SECONDS:
        _verified_stamps[path] = stamp
    return True


def _checksum_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.crc32")


def _checksum(path: Path, content: Path | None = None) -> bytes:
    crc = zlib.crc32(path.name.encode())
    with (content or path).open("rb") as file:
        while block := file.read(2**20):
            crc = zlib.crc32(block, crc)
    return b"%08x" % crc
