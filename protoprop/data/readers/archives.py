"""Archives as downloaded. They are unpacked once, into the cache; their folder is left alone."""

import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from lzma import LZMAError
from pathlib import Path, PurePosixPath
from typing import IO

from protoprop.data.images.discovery import is_junk
from protoprop.data.readers.locating import entries, subfolders
from protoprop.data.readers.text import decode
from protoprop.support.cache import cache_dir, file_stamp, filling_cache
from protoprop.support.errors import InputError
from protoprop.support.files import DISK_FULL
from protoprop.support.hashing import short_hash
from protoprop.support.progress import with_progress

_FOLDER = "unpacked-v3"
_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_DAMAGE = zipfile.BadZipFile, tarfile.TarError, zlib.error, LZMAError, EOFError, RuntimeError
_UTF8_FLAG = 0x800


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES) and path.is_file()


def without_suffix(name: str) -> str:
    """The name that an archive's folder would have had, had the user unpacked it."""
    return next((name[: -len(end)] for end in _SUFFIXES if name.lower().endswith(end)), name)


def find_archives(folder: Path) -> list[Path]:
    """The archives in `folder`, or else those one folder down."""
    if own := list(filter(is_archive, entries(folder))):
        return own
    return [path for below in subfolders(folder) for path in entries(below) if is_archive(path)]


def unpacked(contents: list[Path], archives: list[Path], encoding: str | None) -> Path:
    """A folder of links to `contents`, in which each of `archives` leads to what it holds."""

    def target(path: Path) -> Path:
        if path in archives:
            return cached_folder(path, encoding, lambda folder: _unpack(path, folder, encoding))
        if any(archive.parent == path for archive in archives):
            return unpacked(entries(path), archives, encoding)
        return path

    return folder_of_links({path.name: target(path) for path in contents})


def folder_of_links(targets: Mapping[str, Path]) -> Path:
    def link(folder: Path) -> None:
        for name, target in targets.items():
            (folder / name).symlink_to(target)

    return _made_once(short_hash({name: str(path) for name, path in targets.items()}), link)


def cached_folder(source: Path, how: str | None, fill: Callable[[Path], None]) -> Path:
    state = source.stat()
    return _made_once(
        short_hash(str(source.resolve()), state.st_size, state.st_mtime_ns, how), fill
    )


def _made_once(key: str, fill: Callable[[Path], None]) -> Path:
    """A folder of the cache. It appears when `fill` has finished, and is remade if it changes."""
    target = cache_dir() / _FOLDER / key
    scratch, seal = target.with_suffix(".partial"), target.with_suffix(".seal")
    with filling_cache(target):
        with suppress(OSError):
            if seal.read_bytes() == _state(target):
                return target
        for stale in (scratch, target):
            shutil.rmtree(stale, ignore_errors=True)
        scratch.mkdir()
        try:
            fill(scratch)
            scratch.rename(target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        seal.write_bytes(_state(target))
    return target


def _state(folder: Path) -> bytes:
    paths = (f"{top}/{name}" for top, _, names in os.walk(folder) for name in names)
    stamps = sorted(file_stamp(path) for path in paths if not os.path.islink(path))  # noqa: PTH114
    return short_hash(sorted(path.name for path in folder.iterdir()), stamps).encode()


def _unpack(archive: Path, folder: Path, encoding: str | None) -> None:
    try:
        for name, source in _members(archive, encoding):
            path = PurePosixPath(name.replace("\\", "/"))
            if path.is_absolute() or ".." in path.parts:
                raise InputError(f"{archive}: {name!r} points outside the archive. Repack it.")
            if not any(map(is_junk, path.parts)):
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                with (folder / path).open("wb") as file:
                    shutil.copyfileobj(source, file)
    except (*_DAMAGE, UnicodeError, OSError) as error:
        if getattr(error, "errno", None) in DISK_FULL:
            raise
        cause = str(error).partition("\n")[0].rstrip(":")
        raise InputError(
            f"{archive}: cannot be unpacked ({cause}). Download it again, or unpack it yourself."
        ) from None


def _members(archive: Path, encoding: str | None) -> Iterator[tuple[str, IO[bytes]]]:
    """Regular files only: a link in an archive could lead anywhere."""
    title = f"Unpacking {archive.name}"
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            files = [member for member in zipped.infolist() if not member.is_dir()]
            for file in with_progress(files, title):
                with zipped.open(file) as source:
                    yield _name(file, archive, encoding), source
        return
    with tarfile.open(archive) as tar:
        for member in with_progress([member for member in tar if member.isfile()], title):
            if stream := tar.extractfile(member):
                yield member.name, stream


def _name(member: zipfile.ZipInfo, archive: Path, encoding: str | None) -> str:
    """Where the archive does not state a name's encoding, zipfile assumes cp437."""
    if member.flag_bits & _UTF8_FLAG or member.filename != member.orig_filename:
        return member.filename
    raw = member.filename.encode("cp437")
    return decode(raw, archive / raw.decode(errors="replace"), encoding)
