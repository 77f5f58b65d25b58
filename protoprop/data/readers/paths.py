"""Finding images whose paths are spelt otherwise than on disk, and never another in their place.

Paths may differ in spelling, and all of them in one way more: by the folders of another machine,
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
from protoprop.data.readers.names import split_in
from protoprop.support.errors import InputError
from protoprop.support.wording import counted, short_list

Key = tuple[str, ...]

_LABEL_STUDIO = re.compile(r"^/data/upload/\d+/[0-9a-f]{8}-|^/data/local-files/\?d=")
_SPREADSHEET = re.compile(r"^0+(?=\d+$)|(?<=\d)\.0$")  # what it does to a name that is a number


class _Change(NamedTuple):
    """What turns a given path into one on disk."""

    dropped: Key = ()
    added: Key = ()
    suffix: str = ""


def relocated(
    folder: Path, rows: list[LabelRow], encoding: str | None, notes: list[str]
) -> list[LabelRow]:
    """`rows`, where a path that leads nowhere from `folder` is that of the one image it means."""
    here = {row.file for row in rows if os.path.lexists(os.path.join(folder, row.file))}  # noqa: PTH118
    if not (lost := [row for row in rows if row.file not in here]):
        return rows
    keys = {file: _key(file, encoding) for file in files_below(folder, look_inside=False)[0]}
    by_end: dict[Key, list[str]] = defaultdict(list)
    for file, (*folders, name) in keys.items():
        for form in {name, _SPREADSHEET.sub("", posixpath.splitext(name)[0])}:
            for start in range(len(folders) + 1):
                by_end[*folders[start:], form].append(file)
    fits = {row: _fits(row, by_end, keys) for row in lost}
    if not here and (unclear := [row for row, fit in fits.items() if len(fit) > 1]):
        raise InputError(
            f"{folder}: more than one image fits {counted(len(unclear), 'path')}, such as "
            f"{unclear[0].file} ({short_list(fits[unclear[0]])}). Give the paths from this folder."
        )
    found = [(row, *fit.popitem()) for row, fit in fits.items() if len(fit) == 1]
    changes = Counter(change for _, _, change in found)
    usual = _Change() if here else max(changes, key=changes.__getitem__, default=None)
    claims = Counter([*here, *{row.file: file for row, file, _ in found}.values()])
    if moves := {row: file for row, file, how in found if how == usual and claims[file] == 1}:
        row, file = next(iter(moves.items()))
        notes.append(
            f"Found {counted(len(moves), 'image')} under other paths than are given, such as "
            f"{row.file} at {file}."
        )
    return [row._replace(file=moves.get(row, row.file)) for row in rows]


def _key(file: str, encoding: str | None = None) -> Key:
    file = os.fsencode(file).decode(encoding or "utf-8", "replace") if _is_raw(file) else file
    file = file.partition("?")[0] if re.match(r"\w\w+:/", file) else _LABEL_STUDIO.sub("", file)
    file = unicodedata.normalize("NFC", html.unescape(unquote(file))).casefold()
    *folders, name = file.replace("\\", "/").lstrip("/").split("/")
    return *map(_letters, folders), name.replace(" ", "_")


def _is_raw(file: str) -> bool:
    return bool(re.search("[\udc80-\udcff]", file))


def _letters(name: str) -> str:
    """Punctuation stays only between digits, as 1-11 is not 11-1."""
    return re.sub(r"(?<!\d)[\W_]|[\W_](?!\d)", "", name.casefold())


def _fits(row: LabelRow, by_end: dict[Key, list[str]], keys: dict[str, Key]) -> dict[str, _Change]:
    """The images with which a row shares the longest end of its path."""
    *folders, name = _key(row.file)
    bare = posixpath.splitext(name)[1] not in SUFFIXES
    given = *folders, _SPREADSHEET.sub("", name) if bare else name
    start = next((start for start in range(len(given)) if given[start:] in by_end), 0)
    shared, files = len(given) - start, by_end.get(given[start:], [])[:100]
    own = [file for file in files if row.split == split_in(posixpath.dirname(file)) != ""]
    labels = {*map(_letters, row.pair), _letters("".join(row.pair))}
    fits = {}
    for file in own or files:
        # Folders that are named after the row's own labels or split differ from row to row.
        above = keys[file][:-shared]
        added = tuple(f for f in above if f not in labels and not (own and split_in(f)))
        # photos/1.png is not masks/1.png.
        if not start or shared > 1 or added in ((), ("images",)):
            suffix = posixpath.splitext(keys[file][-1])[1] if bare else ""
            fits[file] = _Change(given[:start], added, suffix)
    return fits
