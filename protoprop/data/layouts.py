"""Finds out which layout a path holds, and reads it."""

import os
from pathlib import Path

from protoprop.config import BUILTIN_ROOT, DataConfig
from protoprop.data import aoclevr, natural, tables
from protoprop.data.archives import is_archive, unpacked
from protoprop.data.columns import NoHeaderError
from protoprop.data.dataset import Dataset
from protoprop.data.folders import read_folders
from protoprop.data.labels import Labels
from protoprop.data.labels_table import read_labels_table
from protoprop.data.locating import MissingError, entries, folders_near
from protoprop.data.shapes import read_shapes
from protoprop.data.splitting import split_labels
from protoprop.data.wording import some
from protoprop.errors import InputError

_AUTOMATIC_SPLIT = "unseen", "unseen_pairs", "split_seed"
_SPLIT_KEYS = "split", "variant", "split_id", "seen_seed", "images_per_pair", *_AUTOMATIC_SPLIT


def open_dataset(config: DataConfig) -> Dataset:
    """Reads the labels at `config.root`, and splits them if they bring no split of their own."""
    labels = read_labels(config)
    if not any(row.split for row in labels.rows):
        labels = split_labels(labels, config)
        labels.options = _AUTOMATIC_SPLIT
    for key in _SPLIT_KEYS:
        if key not in labels.options and getattr(config, key) != getattr(DataConfig, key):
            heeded = f" It heeds {', '.join(labels.options)}." if labels.options else ""
            labels.warnings.append(f"data.{key} has no effect on this data.{heeded}")
    return labels.to_dataset()


def read_labels(config: DataConfig) -> Labels:
    if config.root == BUILTIN_ROOT:
        return read_shapes(config)
    # os.path is silent about an unknown ~user and an overlong name, where pathlib raises.
    path = Path(os.path.expanduser(config.root)).absolute()  # noqa: PTH111
    if not config.root or not os.path.exists(path):  # noqa: PTH110
        raise InputError(
            f"{config.root or repr('')}: no such file or folder. "
            "Give a data set's folder or its labels table."
        )
    if path.is_dir():
        return _read_folder_or_its_archives(path, config)
    if is_archive(path):
        return _read_folder(unpacked([path]), path.name.partition(".")[0], config)
    return read_labels_table(path, _table_name(_name(path.parent), path), config)


def _read_folder_or_its_archives(folder: Path, config: DataConfig) -> Labels:
    try:
        return _read_folder(folder, _name(folder), config)
    except MissingError:
        if not any(map(is_archive, entries(folder))):
            raise
    copy = unpacked(entries(folder))
    try:
        return _read_folder(copy, _name(folder), config)
    except MissingError as error:
        # The user knows the folder of archives, not its copy in the cache.
        raise MissingError(str(error).replace(str(copy), str(folder))) from None


def _read_folder(folder: Path, name: str, config: DataConfig) -> Labels:
    contents = entries(folder)
    found = [path for path in contents if path.suffix.lower() in tables.SUFFIXES and path.is_file()]
    if named := [path for path in found if path.stem.lower() == "labels"]:
        return read_labels_table(_only(named), name, config)
    nearby = list(folders_near(folder))
    is_aoclevr = folder / aoclevr.METADATA in found or any(map(aoclevr.is_aoclevr, nearby))
    is_natural = any(map(natural.is_natural, nearby))
    has_other = any(any(below.glob("labels.csv")) for below in nearby)
    if is_aoclevr + is_natural + has_other > 1:
        raise InputError(f"{folder}: holds several data sets. Name the folder of one of them.")
    if is_aoclevr:
        return aoclevr.read_aoclevr(folder, name, config)
    if is_natural:
        return natural.read_natural(folder, name)
    if found:
        return _read_table_or_folders(_only(found), name, config)
    if len(contents) == 1 and contents[0].is_dir():
        # Archives wrap their content in a folder.
        return _read_folder(contents[0], name, config)
    return read_folders(folder, name)


def _read_table_or_folders(table: Path, name: str, config: DataConfig) -> Labels:
    try:
        return read_labels_table(table, _table_name(name, table), config)
    except NoHeaderError as error:
        try:
            labels = read_folders(table.parent, name)
        except MissingError:
            raise error from None
        labels.warnings.append(f"The labels are the folders' names, not the table's: {error}")
        return labels


def _only(found: list[Path]) -> Path:
    if len(found) > 1:
        raise InputError(
            f"{found[0].parent}: holds several tables ({some(path.name for path in found)}). "
            "Give the path of the one with the labels."
        )
    return found[0]


def _name(folder: Path) -> str:
    return folder.resolve().name if folder.name == ".." else folder.name


def _table_name(folder_name: str, table: Path) -> str:
    return folder_name if table.stem.lower() == "labels" else f"{folder_name}/{table.name}"
