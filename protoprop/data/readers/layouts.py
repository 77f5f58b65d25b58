"""Finds out which layout a path holds, and reads it."""

import os
import re
from pathlib import Path

from protoprop.data.labels import Labels
from protoprop.data.readers import aoclevr, natural, tables
from protoprop.data.readers.archives import find_archives, is_archive, unpacked
from protoprop.data.readers.columns import NEW_SPLIT, Columns, NoHeaderError
from protoprop.data.readers.folders import read_folders
from protoprop.data.readers.formats import unsupported_table_reason
from protoprop.data.readers.labels_table import read_labels_tables
from protoprop.data.readers.locating import MissingError, entries, folders_near
from protoprop.data.readers.names import split_in
from protoprop.data.readers.text import require_known
from protoprop.data.shapes import read_shapes
from protoprop.data.splits.stated import find_stated_split
from protoprop.settings import BUILTIN_ROOT, DataConfig
from protoprop.support.errors import FieldError, InputError
from protoprop.support.wording import raise_all, short_list

_NESTING = 2  # Google Drive packs a folder of archives into one more.


def read_labels(config: DataConfig, *, lenient: bool = False) -> Labels:
    """lenient: takes labels that look mistyped as they are."""
    labels = read_shapes(config) if config.root == BUILTIN_ROOT else _read_path(config, lenient)
    if not labels.tables and len(Columns(config.columns).attributes()) > len(
        labels.attribute_columns
    ):
        raise FieldError(
            "columns",
            f"columns names several attributes, but {config.root} has one for each image. "
            "Give a table with those columns.",
        )
    return labels


def _read_path(config: DataConfig, lenient: bool) -> Labels:
    if config.encoding is not None:
        require_known(config.encoding)
    # os.path is silent about an unknown ~user and an overlong name, where pathlib raises.
    path = Path(os.path.expanduser(config.root)).absolute()  # noqa: PTH111
    if not config.root or not os.path.exists(path):  # noqa: PTH110
        raise InputError(
            f"{config.root or repr('')}: no such file or folder. "
            "Give a data set's folder or its labels table."
        )
    try:
        if path.is_dir():
            labels = _read_folder_or_its_archives(path, _name(path), config)
        elif is_archive(path):
            labels = _read_unpacked([path], [path], path.name.partition(".")[0], config, _NESTING)
        else:
            labels = _read_table(path, _name(path.parent), config)
    except PermissionError as error:
        raise InputError(f"{error.filename}: {error.strerror}. Check access.") from None
    raise_all(() if lenient else labels.slips)
    labels.copies = "identical" if labels.benchmark else config.copies
    if not labels.has_split and not Columns(config.columns).wants_new_split:
        find_stated_split(labels, path, config.encoding)
    return labels


def _read_folder_or_its_archives(
    folder: Path, name: str, config: DataConfig, depth: int = _NESTING
) -> Labels:
    try:
        return _read_folder(folder, name, config)
    except MissingError:
        folder = _inside_wrappers(folder)
        if not depth or not (archives := find_archives(folder)):
            raise
    return _read_unpacked(entries(folder), archives, name, config, depth)


def _inside_wrappers(folder: Path) -> Path:
    contents = [path for path in entries(folder) if path.suffix not in (".txt", ".md")]
    is_wrapper = len(contents) == 1 and contents[0].is_dir() and not contents[0].samefile(folder)
    return _inside_wrappers(contents[0]) if is_wrapper else folder


def _read_unpacked(
    contents: list[Path], archives: list[Path], name: str, config: DataConfig, depth: int
) -> Labels:
    copy = unpacked(contents, archives, config.encoding)
    try:
        return _read_folder_or_its_archives(copy, name, config, depth - 1)
    except FieldError:
        raise
    except InputError as error:
        # The user knows the folder of archives, not its copy in the cache.
        error.args = (str(error).replace(str(copy), str(contents[0].parent)),)
        raise


def _read_folder(folder: Path, name: str, config: DataConfig) -> Labels:
    contents, found = entries(folder), _tables(folder)
    if named := [path for path in found if path.stem.lower() == "labels"]:
        return _read_table(_only(named), name, config)
    nearby = list(folders_near(folder))
    is_aoclevr = any(map(aoclevr.is_aoclevr, nearby))
    is_natural = any(map(natural.is_natural, nearby))
    has_other = any(any(below.glob("labels.csv")) for below in nearby)
    if is_aoclevr + is_natural + has_other > 1:
        raise InputError(f"{folder}: holds several data sets. Name the folder of one of them.")
    if is_aoclevr:
        return aoclevr.read_aoclevr(folder, name, config)
    if is_natural:
        return natural.read_natural(folder, name)
    if len(found) > 1:
        return _read_tables(folder, found, name, config)
    if found:
        return _read_table_or_folders(found[0], name, config)
    if len(contents) == 1 and contents[0].is_dir():
        # Archives wrap their content in a folder.
        return _read_folder(contents[0], name, config)
    if (inner := _inside_wrappers(folder)) != folder and _tables(inner):
        # Only notes, or a split's lists, lie beside the folder that has the table.
        return _read_folder(inner, name, config)
    return _read_folders_or_other_tables(folder, nearby, name, config)


def _tables(folder: Path, suffixes: tuple[str, ...] = tables.SUFFIXES) -> list[Path]:
    return [path for path in entries(folder) if path.suffix.lower() in suffixes and path.is_file()]


def _read_table(path: Path, name: str, config: DataConfig) -> Labels:
    name = name if path.stem.lower() == "labels" else f"{name}/{path.name}"
    return read_labels_tables(path.parent, {path: ""}, name, config)


def _read_tables(folder: Path, found: list[Path], name: str, config: DataConfig) -> Labels:
    """A table for each split, or its shards, such as train-00000-of-00002.parquet."""
    places = {path: path.relative_to(folder).as_posix() for path in found}
    sides = {path: side for path, place in places.items() if (side := split_in(place))}
    wholes = {re.sub(r"\d+-of-\d+.*|\d+\.parquet$", "", places[path]) for path in sides}
    if len(sides) < 2 or len(wholes) > len(set(sides.values())):
        sides = {_only(found): ""}
    if len(set(sides.values())) == 1:
        sides = dict.fromkeys(sides, "")
    labels = read_labels_tables(folder, sides, name, config)
    if others := [place for path, place in places.items() if path not in sides]:
        labels.warnings.append(
            f"Passed over, as they are named after no split: {short_list(others)}."
        )
    return labels


def _read_table_or_folders(table: Path, name: str, config: DataConfig) -> Labels:
    try:
        return _read_table(table, name, config)
    except NoHeaderError as error:
        try:
            labels = read_folders(table.parent, name, config.encoding)
        except MissingError:
            raise error from None
        labels.warnings.append(f"The labels are the folders' names, not the table's: {error}")
        if not labels.has_split and not Columns(config.columns).wants_new_split:
            text = table.read_bytes().lower()
            if re.search(rb"\btrain(ing)?\b", text) and re.search(rb"\b(test|val)", text):
                labels.doubt = f"{error} It seems to state a split; a new one takes {NEW_SPLIT}."
        return labels


def _read_folders_or_other_tables(
    folder: Path, nearby: list[Path], name: str, config: DataConfig
) -> Labels:
    try:
        return read_folders(folder, name, config.encoding)
    except InputError as error:
        # Each image may have a JSON file beside it, so those count only at the top.
        found = [path for below in nearby for path in _tables(below)] or _tables(folder, (".json",))
        files = [path for below in nearby for path in entries(below) if not is_archive(path)]
        advice = [text for text in map(unsupported_table_reason, files) if text][:1]
        if found:
            try:
                return _read_tables(folder, found, name, config)
            except InputError as reason:
                if not (advice or find_archives(folder) or isinstance(reason, NoHeaderError)):
                    raise reason from None
                advice.append(str(reason))
        raise type(error)("\n".join([*advice, str(error)])) from None


def _only(found: list[Path]) -> Path:
    if len(found) > 1:
        raise InputError(
            f"{found[0].parent}: holds several tables ({short_list(path.name for path in found)}). "
            "Give the path of the one with the labels."
        )
    return found[0]


def _name(folder: Path) -> str:
    return folder.resolve().name if folder.name == ".." else folder.name
