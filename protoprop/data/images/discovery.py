"""Which files in a folder are images."""

import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path

from protoprop.data.readers.formats import file_head, unsupported_image_reason
from protoprop.support.errors import InputError
from protoprop.support.wording import counted, short_list

# HEIC cannot be decoded, but such photographs should be reported rather than passed over.
SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".jfif", ".jpeg", ".jpg"}
    | {".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
    | {".apng", ".dib", ".j2k", ".jp2", ".jpe", ".mpo", ".pbm", ".pnm", ".qoi", ".tga"}
)
# Under another name, a file is an image if it starts like one. Not like a TIFF: raw files do too.
_STARTS = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|....ftypavif", re.DOTALL)
_NO_IMAGES = (".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".xmp", ".db", ".ini")
_COPIES = ("~", ".bak", ".orig", ".old", ".tmp", ".part", ".crdownload", "_original")


def is_junk(name: str) -> bool:
    """Hidden files, and what file managers leave behind."""
    return name.startswith((".", "~$")) or name in ("__MACOSX", "@eaDir")


def find_images(paths: Iterable[Path]) -> list[Path]:
    """The given files and the images below the given folders, each folder's sorted by name."""
    found: list[Path] = []
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder. Check the path.")
        images, others = files_below(path) if path.is_dir() else ([""], [])
        for warning in skipped_file_warnings(path, others):
            logging.getLogger(__name__).warning(warning)
        if not images:
            raise InputError(f"{path}: holds no images ({', '.join(sorted(SUFFIXES))}).")
        found += [path / image for image in images]
    if not found:
        raise InputError("No images were given. Name image files or folders.")
    return list(dict.fromkeys(found))


def files_below(root: Path, look_inside: bool = True) -> tuple[list[str], list[str]]:
    """The images, and what else may hold some: sorted paths from `root`, with forward slashes."""
    images: list[str] = []
    others: list[str] = []

    def unlisted(error: OSError) -> None:
        others.append(f"{Path(error.filename).relative_to(root).as_posix()}/")

    for folder, subfolders, files in os.walk(root, onerror=unlisted, followlinks=True):
        here = Path(folder)
        subfolders[:] = [
            name for name in subfolders if not is_junk(name) and not _loops(here / name)
        ]
        for name in files:
            if not is_junk(name) and not name.lower().endswith(_NO_IMAGES):
                found = images if _is_image(here / name, look_inside) else others
                found.append((here.relative_to(root) / name).as_posix())
    return sorted(images), sorted(others)


def _is_image(path: Path, look_inside: bool) -> bool:
    if path.suffix.lower() in SUFFIXES:
        return True
    if not look_inside:
        return not path.suffix
    is_file = not path.name.endswith(_COPIES) and os.path.isfile(path)  # noqa: PTH113
    return is_file and bool(_STARTS.match(file_head(path)))


def skipped_file_warnings(root: Path, others: list[str]) -> list[str]:
    """A warning about what `files_below` did not take for images, if there is any."""

    def why(file: str) -> str:
        if file.endswith("/"):
            return "a folder that cannot be read"
        is_file = os.path.isfile(root / file)  # noqa: PTH113
        return (is_file and unsupported_image_reason(root / file)) or "not a format that is read"

    kinds = {Path(file).suffix.lower(): file for file in others}
    named = short_list((f"{file} ({why(file)})" for file in list(kinds.values())[:10]), 10)
    return [f"Left out {counted(len(others), 'file')}, such as {named}."] if others else []


def _loops(folder: Path) -> bool:
    return os.path.islink(folder) and any(  # noqa: PTH114
        folder.samefile(above) for above in folder.absolute().parents
    )
