"""The search for images whose paths in a table differ from those on disk.

It must never put another image in a missing one's place. So paths may differ in their spelling,
and otherwise only in one way that is the same for all of them: by the folders of another machine,
or by a folder or an extension that they lack.
"""

import html
import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from protoprop.data.images.discovery import SUFFIXES, files_below
from protoprop.data.labels import LabelRow
from protoprop.data.readers.names import split_named_in
from protoprop.support.errors import InputError
from protoprop.support.wording import counted, short_list

# This is a path as its folders and its file name, each in a form that ignores their spelling.
PathParts = tuple[str, ...]

_LABEL_STUDIO_PREFIX = re.compile(r"^/data/upload/\d+/[0-9a-f]{8}-|^/data/local-files/\?d=")
# A spreadsheet drops the leading zeros of a name that is a number, and may append ".0".
_NUMBER_PADDING = re.compile(r"^0+(?=\d+$)|(?<=\d)\.0$")
_MAX_CANDIDATES = 100


class _Change(NamedTuple):
    """This turns a table's path into one on disk: drop leading folders, add some, add a suffix."""

    dropped: PathParts = ()
    added: PathParts = ()
    suffix: str = ""


def resolve_image_paths(
    folder: Path, rows: list[LabelRow], encoding: str | None, warnings: list[str]
) -> list[LabelRow]:
    """Correct the paths that lead to no file, where exactly one image below a folder fits.

    If any row's path exists as it is, the others may differ only in their spelling.

    Args:
        folder: The folder at which the paths start, and below which images are looked for.
        rows: The rows, with their paths as they were given.
        encoding: The code page of any file names that are not Unicode.
        warnings: A list, to which a warning is appended if any path is corrected.

    Returns:
        All the rows, in order. One whose image was not found keeps its path.

    Raises:
        InputError: If no path exists as it is, and several images fit one of them.
    """
    existing = {row.file for row in rows if os.path.lexists(os.path.join(folder, row.file))}  # noqa: PTH118
    lost_rows = [row for row in rows if row.file not in existing]
    if not lost_rows:
        return rows

    images, _ = files_below(folder, look_inside=False)
    parts_by_file = {file: _path_parts(file, encoding) for file in images}
    files_by_ending = _index_by_ending(parts_by_file)
    candidates = {row: _candidates(row, files_by_ending, parts_by_file) for row in lost_rows}
    ambiguous = [row for row, files in candidates.items() if len(files) > 1]
    if ambiguous and not existing:
        example = ambiguous[0]
        raise InputError(
            f"{folder}: more than one image fits {counted(len(ambiguous), 'path')}, such as "
            f"{example.file} ({short_list(candidates[example])}). Give the paths from this folder."
        )

    matches = []
    for row, files in candidates.items():
        if len(files) == 1:
            ((file, change),) = files.items()
            matches.append((row, file, change))
    allowed_change: _Change | None = _Change()
    if not existing:
        change_counts = Counter(change for _, _, change in matches)
        allowed_change = max(change_counts, key=change_counts.__getitem__, default=None)
    # An image that two different paths lead to is given to neither of the lost ones.
    file_by_given_path = {row.file: file for row, file, _ in matches}
    claims = Counter([*existing, *file_by_given_path.values()])
    corrected = {
        row: file for row, file, change in matches if change == allowed_change and claims[file] == 1
    }
    if corrected:
        row, file = next(iter(corrected.items()))
        warnings.append(
            f"Found {counted(len(corrected), 'image')} under other paths than are given, such as "
            f"{row.file} at {file}."
        )
    return [row._replace(file=corrected.get(row, row.file)) for row in rows]


def _index_by_ending(parts_by_file: dict[str, PathParts]) -> dict[PathParts, list[str]]:
    """Index the files by every ending of their paths, both with and without the extension."""
    files_by_ending: dict[PathParts, list[str]] = defaultdict(list)
    for file, (*folders, name) in parts_by_file.items():
        stem = _NUMBER_PADDING.sub("", posixpath.splitext(name)[0])
        for last_part in {name, stem}:
            for start in range(len(folders) + 1):
                files_by_ending[*folders[start:], last_part].append(file)
    return files_by_ending


def _path_parts(file: str, encoding: str | None = None) -> PathParts:
    """Split a path or URL into parts that ignore letter case, escapes and folders' punctuation."""
    if _has_undecoded_bytes(file):
        file = os.fsencode(file).decode(encoding or "utf-8", "replace")
    is_url = re.match(r"\w\w+:/", file)
    file = file.partition("?")[0] if is_url else _LABEL_STUDIO_PREFIX.sub("", file)
    file = unicodedata.normalize("NFC", html.unescape(unquote(file))).casefold()
    *folders, name = file.replace("\\", "/").lstrip("/").split("/")
    return *map(_without_punctuation, folders), name.replace(" ", "_")


def _has_undecoded_bytes(file: str) -> bool:
    return bool(re.search("[\udc80-\udcff]", file))


def _without_punctuation(name: str) -> str:
    """Fold the case and drop punctuation, except between digits, as 1-11 is not 11-1."""
    return re.sub(r"(?<!\d)[\W_]|[\W_](?!\d)", "", name.casefold())


def _candidates(
    row: LabelRow,
    files_by_ending: dict[PathParts, list[str]],
    parts_by_file: dict[str, PathParts],
) -> dict[str, _Change]:
    """Return the images that share the longest ending with a row's path, each with its change."""
    *folders, name = _path_parts(row.file)
    lacks_suffix = posixpath.splitext(name)[1] not in SUFFIXES
    if lacks_suffix:
        name = _NUMBER_PADDING.sub("", name)
    given = (*folders, name)
    start = next((start for start in range(len(given)) if given[start:] in files_by_ending), 0)
    dropped = given[:start]
    ending = given[start:]
    files = files_by_ending.get(ending, [])[:_MAX_CANDIDATES]
    in_same_split = [
        file for file in files if row.split and split_named_in(posixpath.dirname(file)) == row.split
    ]
    label_folders = {*map(_without_punctuation, row.pair), _without_punctuation("".join(row.pair))}

    candidates = {}
    for file in in_same_split or files:
        parts = parts_by_file[file]
        # Folders that are named after the row's own labels or split differ from row to row, so
        # they are no part of the change.
        added = tuple(
            folder
            for folder in parts[: -len(ending)]
            if folder not in label_folders and not (in_same_split and split_named_in(folder))
        )
        # photos/1.png is not masks/1.png, so a file name alone does not let folders be exchanged.
        if not dropped or len(ending) > 1 or added in ((), ("images",)):
            suffix = posixpath.splitext(parts[-1])[1] if lacks_suffix else ""
            candidates[file] = _Change(dropped, added, suffix)
    return candidates
