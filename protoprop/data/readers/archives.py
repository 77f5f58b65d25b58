"""The unpacking of zip and tar archives, once each, into the cache.

Nothing is written to an archive's own folder, which may be read-only.
"""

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
from protoprop.data.readers.locating import list_folder, subfolders
from protoprop.data.readers.text import decode_text
from protoprop.support.cache import cache_dir, file_stamp, writing_to_cache
from protoprop.support.errors import InputError
from protoprop.support.files import DISK_FULL
from protoprop.support.hashing import short_hash
from protoprop.support.progress import with_progress

_CACHE_SUBFOLDER = "unpacked-v3"
_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_DAMAGED_ARCHIVE_ERRORS = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    LZMAError,
    EOFError,
    RuntimeError,
)
_ZIP_UTF8_FLAG = 0x800


def is_archive(path: Path) -> bool:
    """Check whether a path is a zip or tar archive.

    Args:
        path: The path. Its content is not read.

    Returns:
        Whether it is a file with such a suffix, as in `.zip` or `.tar.gz`.
    """
    return path.name.lower().endswith(_SUFFIXES) and path.is_file()


def without_archive_suffix(name: str) -> str:
    """Return the name that an archive's folder would have had, if the user had unpacked it.

    Args:
        name: The name of a file or folder.

    Returns:
        The name without a suffix such as `.tar.gz`. Any other name is unchanged.
    """
    for suffix in _SUFFIXES:
        if name.lower().endswith(suffix):
            return name[: -len(suffix)]
    return name


def find_archives(folder: Path) -> list[Path]:
    """List the archives in a folder or, if it has none, those in its direct subfolders.

    Args:
        folder: The folder.

    Returns:
        The archives' paths, in sorted order.
    """
    archives = [path for path in list_folder(folder) if is_archive(path)]
    if archives:
        return archives
    for subfolder in subfolders(folder):
        archives += [path for path in list_folder(subfolder) if is_archive(path)]
    return archives


def unpack_archives(contents: list[Path], archives: list[Path], encoding: str | None) -> Path:
    """Mirror some files and folders in the cache, with the archives among them unpacked.

    Args:
        contents: The files and folders, all from one folder.
        archives: The archives to unpack, which are among `contents` or directly inside one of them.
        encoding: The code page of any names in a zip archive that are not Unicode.

    Returns:
        A folder in the cache that has a symbolic link for each of `contents`. An archive's link
        keeps its name, but leads to a folder of what it holds.

    Raises:
        InputError: If an archive is damaged, or has a path that points outside it.
    """

    def link_target(path: Path) -> Path:
        if path in archives:
            return cached_folder(path, encoding, lambda folder: _unpack(path, folder, encoding))
        if any(archive.parent == path for archive in archives):
            return unpack_archives(list_folder(path), archives, encoding)
        return path

    return folder_of_links({path.name: link_target(path) for path in contents})


def folder_of_links(targets: Mapping[str, Path]) -> Path:
    """Make a folder of symbolic links in the cache, or reuse an equal one.

    Args:
        targets: The path that each link leads to, by the link's name.

    Returns:
        The folder.
    """

    def make_links(folder: Path) -> None:
        for name, target in targets.items():
            (folder / name).symlink_to(target)

    key = short_hash({name: str(path) for name, path in targets.items()})
    return _make_folder_once(key, make_links)


def cached_folder(source: Path, variant: str | None, fill: Callable[[Path], None]) -> Path:
    """Return the cache's folder of what was extracted from a file, and make it if need be.

    Args:
        source: The file. A new size or modification time gives it a new folder.
        variant: Whatever else decides the folder's content, such as an encoding or a column.
        fill: Writes the content into the empty folder that it is given.

    Returns:
        The complete folder.
    """
    status = source.stat()
    key = short_hash(str(source.resolve()), status.st_size, status.st_mtime_ns, variant)
    return _make_folder_once(key, fill)


def _make_folder_once(key: str, fill: Callable[[Path], None]) -> Path:
    """Return a folder of the cache, after making it if it is missing or has been changed.

    The folder appears under its name only when `fill` has finished.
    """
    target = cache_dir() / _CACHE_SUBFOLDER / key
    scratch = target.with_suffix(".partial")
    checksum_file = target.with_suffix(".seal")
    with writing_to_cache(target):
        with suppress(OSError):
            if checksum_file.read_bytes() == _folder_checksum(target):
                return target
        for stale in (scratch, target):
            shutil.rmtree(stale, ignore_errors=True)
        scratch.mkdir()
        try:
            fill(scratch)
            scratch.rename(target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        checksum_file.write_bytes(_folder_checksum(target))
    return target


def _folder_checksum(folder: Path) -> bytes:
    """Hash a folder's top-level names and its files' sizes and times, without reading any file."""
    paths = (f"{parent}/{name}" for parent, _, names in os.walk(folder) for name in names)
    stamps = sorted(file_stamp(path) for path in paths if not os.path.islink(path))  # noqa: PTH114
    return short_hash(sorted(path.name for path in folder.iterdir()), stamps).encode()


def _unpack(archive: Path, folder: Path, encoding: str | None) -> None:
    try:
        for name, source in _open_members(archive, encoding):
            path = PurePosixPath(name.replace("\\", "/"))
            if path.is_absolute() or ".." in path.parts:
                raise InputError(f"{archive}: {name!r} points outside the archive. Repack it.")
            if not any(map(is_junk, path.parts)):
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                with (folder / path).open("wb") as file:
                    shutil.copyfileobj(source, file)
    except (*_DAMAGED_ARCHIVE_ERRORS, UnicodeError, OSError) as error:
        if getattr(error, "errno", None) in DISK_FULL:
            raise
        cause = str(error).partition("\n")[0].rstrip(":")
        raise InputError(
            f"{archive}: cannot be unpacked ({cause}). Download it again, or unpack it yourself."
        ) from None


def _open_members(archive: Path, encoding: str | None) -> Iterator[tuple[str, IO[bytes]]]:
    """Yield the name and an open stream of each regular file. A link could lead anywhere."""
    title = f"Unpacking {archive.name}"
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            files = [member for member in zipped.infolist() if not member.is_dir()]
            for file in with_progress(files, title):
                with zipped.open(file) as source:
                    yield _zip_member_name(file, archive, encoding), source
        return
    with tarfile.open(archive) as tar:
        for member in with_progress([member for member in tar if member.isfile()], title):
            stream = tar.extractfile(member)
            if stream:
                yield member.name, stream


def _zip_member_name(member: zipfile.ZipInfo, archive: Path, encoding: str | None) -> str:
    """Decode a member's name anew where the archive states no encoding, as zipfile takes cp437."""
    if member.flag_bits & _ZIP_UTF8_FLAG or member.filename != member.orig_filename:
        return member.filename
    raw = member.filename.encode("cp437")
    return decode_text(raw, archive / raw.decode(errors="replace"), encoding)
