"""Archives as downloaded. They are unpacked once, into the cache; their folder is left alone."""

import errno
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from filelock import FileLock

from protoprop.data.images import is_junk
from protoprop.data.progress import tracked
from protoprop.data.survey import short_hash
from protoprop.errors import InputError
from protoprop.files import cache_dir

_FOLDER = "unpacked-v1"
_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES) and path.is_file()


def unpacked(contents: list[Path]) -> Path:
    """A folder like the one that holds `contents`, with a folder in place of each archive."""
    states = [_state(path) for path in contents]
    target = cache_dir() / _FOLDER / short_hash(states)
    if target.is_dir():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock")):
        if not target.is_dir():
            _assemble(contents, target)
    return target


def _state(path: Path) -> list[object]:
    if not is_archive(path):
        return [str(path)]
    return [str(path), path.stat().st_size, path.stat().st_mtime_ns]


def _assemble(contents: list[Path], target: Path) -> None:
    scratch = target.with_suffix(".partial")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        for path in contents:
            if is_archive(path):
                _unpack(path, scratch / path.name)
            else:
                (scratch / path.name).symlink_to(path)
        scratch.rename(target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _unpack(archive: Path, folder: Path) -> None:
    try:
        for name, source in _members(archive, shutil.disk_usage(folder.parent).free):
            path = PurePosixPath(name.replace("\\", "/"))
            if path.is_absolute() or ".." in path.parts:
                raise InputError(f"{archive}: {name!r} points outside the archive. Repack it.")
            if not any(map(is_junk, path.parts)):
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                with (folder / path).open("wb") as file:
                    shutil.copyfileobj(source, file)
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError) as error:
        raise _damaged(archive, error) from None
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise
        raise _damaged(archive, error) from None


def _damaged(archive: Path, error: Exception) -> InputError:
    cause = str(error).partition("\n")[0].rstrip(":")
    return InputError(
        f"{archive}: cannot be unpacked ({cause}). Download it again, or unpack it yourself."
    )


def _members(archive: Path, room: int) -> Iterator[tuple[str, IO[bytes]]]:
    """Regular files only: a link in an archive could lead anywhere."""
    title = f"Unpacking {archive.name}"
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            files = [member for member in zipped.infolist() if not member.is_dir()]
            _require_room(archive, sum(member.file_size for member in files), room)
            for file in tracked(files, title):
                with zipped.open(file) as source:
                    yield file.filename, source
        return
    with tarfile.open(archive) as tar:
        members = [member for member in tar if member.isfile()]
        _require_room(archive, sum(member.size for member in members), room)
        for member in tracked(members, title):
            if stream := tar.extractfile(member):
                yield member.name, stream


def _require_room(archive: Path, needed: int, room: int) -> None:
    if needed > room:
        raise InputError(
            f"{archive}: unpacks to {needed / 1e9:.1f} GB, and {cache_dir()} has "
            f"{room / 1e9:.1f} GB free. Free some space, or set PROTOPROP_CACHE to a larger disk."
        )
