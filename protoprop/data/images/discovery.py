"""Finding the image files in a folder."""

import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path

from protoprop.data.readers.formats import read_first_bytes, unsupported_image_reason
from protoprop.support.errors import InputError
from protoprop.support.wording import counted, short_list

# HEIC cannot be decoded, but such photographs should be reported rather than passed over.
SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".jfif", ".jpeg", ".jpg"}
    | {".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
    | {".apng", ".dib", ".j2k", ".jp2", ".jpe", ".mpo", ".pbm", ".pnm", ".qoi", ".tga"}
)
# A file with another suffix is an image if it starts like one. TIFF is not among these, because
# cameras' raw files start like it too.
_MAGIC_NUMBERS = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|....ftypavif", re.DOTALL)
_METADATA_SUFFIXES = (
    ".txt",
    ".md",
    ".csv",
    ".tsv",
    ".json",
    ".jsonl",
    ".xml",
    ".xmp",
    ".db",
    ".ini",
)
_BACKUP_ENDINGS = ("~", ".bak", ".orig", ".old", ".tmp", ".part", ".crdownload", "_original")


def is_junk(name: str) -> bool:
    """Return whether a file or folder is hidden, or was left behind by a file manager.

    Args:
        name: Its name, without any folders.

    Returns:
        True for names such as `.DS_Store`, `~$labels.xlsx` and `__MACOSX`.
    """
    return name.startswith((".", "~$")) or name in ("__MACOSX", "@eaDir")


def find_images(paths: Iterable[Path]) -> list[Path]:
    """Expand files and folders to a list of image files, and log a warning about skipped files.

    Args:
        paths: Files, which are taken as they are, and folders, which are searched recursively.

    Returns:
        The files in the given order and without repeats. Each folder's images are sorted by path.

    Raises:
        InputError: A path does not exist, a folder holds no images, or no path was given.
    """
    image_paths: list[Path] = []
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder. Check the path.")
        if not path.is_dir():
            image_paths.append(path)
            continue
        images, others = files_below(path)
        for warning in skipped_file_warnings(path, others):
            logging.getLogger(__name__).warning(warning)
        if not images:
            raise InputError(f"{path}: holds no images ({', '.join(sorted(SUFFIXES))}).")
        image_paths += [path / image for image in images]
    if not image_paths:
        raise InputError("No images were given. Name image files or folders.")
    return list(dict.fromkeys(image_paths))


def files_below(root: Path, look_inside: bool = True) -> tuple[list[str], list[str]]:
    """List the files below a folder, divided into images and others.

    Links are followed. Hidden files, and metadata such as text files and tables, are ignored.

    Args:
        root: The folder.
        look_inside: Whether to read the first bytes of a file that has no image suffix, to tell if
            it is an image. If false, such a file counts as one only if it has no suffix at all.

    Returns:
        The images, and the others that may hold images. The latter include folders that cannot be
        read, which end in "/". Both are sorted paths relative to `root`, with forward slashes.
    """
    images: list[str] = []
    others: list[str] = []

    def note_unreadable_folder(error: OSError) -> None:
        others.append(f"{Path(error.filename).relative_to(root).as_posix()}/")

    for location, subfolders, files in os.walk(
        root, onerror=note_unreadable_folder, followlinks=True
    ):
        folder = Path(location)
        subfolders[:] = [
            name for name in subfolders if not is_junk(name) and not _links_to_parent(folder / name)
        ]
        for name in files:
            if is_junk(name) or name.lower().endswith(_METADATA_SUFFIXES):
                continue
            relative_path = (folder.relative_to(root) / name).as_posix()
            if _is_image(folder / name, look_inside):
                images.append(relative_path)
            else:
                others.append(relative_path)
    return sorted(images), sorted(others)


def _is_image(path: Path, look_inside: bool) -> bool:
    if path.suffix.lower() in SUFFIXES:
        return True
    if not look_inside:
        return not path.suffix
    if path.name.endswith(_BACKUP_ENDINGS) or not os.path.isfile(path):  # noqa: PTH113
        return False
    return bool(_MAGIC_NUMBERS.match(read_first_bytes(path)))


def skipped_file_warnings(root: Path, others: list[str]) -> list[str]:
    """Tell the user which files `files_below` did not take for images, and why.

    Args:
        root: The folder that was searched.
        others: The second list that `files_below` returned.

    Returns:
        One warning, with an example for each of up to ten suffixes, or none if `others` is empty.
    """
    if not others:
        return []

    def reason(file: str) -> str:
        if file.endswith("/"):
            return "a folder that cannot be read"
        is_file = os.path.isfile(root / file)  # noqa: PTH113
        specific_reason = unsupported_image_reason(root / file) if is_file else ""
        return specific_reason or "not a format that is read"

    example_by_suffix = {Path(file).suffix.lower(): file for file in others}
    examples = [f"{file} ({reason(file)})" for file in list(example_by_suffix.values())[:10]]
    return [f"Left out {counted(len(others), 'file')}, such as {short_list(examples, 10)}."]


def _links_to_parent(folder: Path) -> bool:
    """Return whether the folder is a link to one above it, which would make a walk endless."""
    return os.path.islink(folder) and any(  # noqa: PTH114
        folder.samefile(parent) for parent in folder.absolute().parents
    )
