"""Archives as downloaded. They are unpacked once, into the cache; their folder is left alone."""

import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO

from filelock import FileLock

from protoprop.data.images import is_junk
from protoprop.data.progress import tracked
from protoprop.data.survey import short_hash
from protoprop.errors import InputError
from protoprop.files import DISK_FULL, cache_dir

_FOLDER = "unpacked-v1"
_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz")
_UTF8_FLAG = 0x800


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES) and path.is_file()


def without_suffix(name: str) -> str:
    """The name that an archive's folder would have had, had the user unpacked it."""
    return next((name[: -len(end)] for end in _SUFFIXES if name.lower().endswith(end)), name)


def unpacked(contents: list[Path]) -> Path:
    """A folder of links to `contents`, in which each archive's link leads to what it holds."""
    targets = {path.name: _content(path) if is_archive(path) else path for path in contents}

    def link(folder: Path) -> None:
        for name, target in targets.items():
            (folder / name).symlink_to(target)

    return _made_once(short_hash({name: str(path) for name, path in targets.items()}), link)


def _content(archive: Path) -> Path:
    state = archive.stat()
    key = short_hash(str(archive.resolve()), state.st_size, state.st_mtime_ns)
    return _made_once(key, lambda folder: _unpack(archive, folder))


def _made_once(key: str, fill: Callable[[Path], None]) -> Path:
    """A folder of the cache, which appears only when `fill` has finished."""
    target = cache_dir() / _FOLDER / key
    scratch = target.with_suffix(".partial")
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock")):
        if not target.is_dir():
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            try:
                fill(scratch)
                scratch.rename(target)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    return target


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
        if error.errno in DISK_FULL:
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
                    yield _name(file), source
        return
    with tarfile.open(archive) as tar:
        members = [member for member in tar if member.isfile()]
        _require_room(archive, sum(member.size for member in members), room)
        for member in tracked(members, title):
            if stream := tar.extractfile(member):
                yield member.name, stream


def _name(member: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 without saying so, which zipfile takes for code page 437."""
    if not member.flag_bits & _UTF8_FLAG:
        with suppress(UnicodeError):
            return member.filename.encode("cp437").decode()
    return member.filename


def _require_room(archive: Path, needed: int, room: int) -> None:
    if needed > room:
        raise InputError(
            f"{archive}: unpacks to {needed / 1e9:.1f} GB, and {cache_dir()} has "
            f"{room / 1e9:.1f} GB free. Free some space, or set PROTOPROP_CACHE to a larger disk."
        )
