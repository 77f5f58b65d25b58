"""The detection of a data set's layout, which chooses the reader for a path."""

import os
import re
from pathlib import Path

from protoprop.data.labels import Labels
from protoprop.data.readers import aoclevr, natural
from protoprop.data.readers.archives import find_archives, is_archive, unpack_archives
from protoprop.data.readers.columns import NEW_SPLIT_HINT, ColumnMapping, NoHeaderError
from protoprop.data.readers.folders import read_folders
from protoprop.data.readers.formats import unsupported_table_reason
from protoprop.data.readers.labels_table import read_labels_tables
from protoprop.data.readers.locating import MissingPartError, folders_near, list_folder
from protoprop.data.readers.names import split_named_in
from protoprop.data.readers.tables import TABLE_SUFFIXES
from protoprop.data.readers.text import check_encoding
from protoprop.data.shapes import read_shapes
from protoprop.data.splits.stated import find_stated_split
from protoprop.settings import BUILTIN_ROOT, DataConfig
from protoprop.support.errors import FieldError, InputError
from protoprop.support.wording import raise_if_any, short_list

# Archives are unpacked to this depth, as Google Drive packs a folder of archives into one more.
_MAX_ARCHIVE_DEPTH = 2


def read_labels(config: DataConfig, *, lenient: bool = False) -> Labels:
    """Read a data set's labels, in whichever layout they come.

    This may write to the cache, where archives are unpacked and the built-in shapes are drawn.

    Args:
        config: Where the data is, and how to read it.
        lenient: Whether to accept labels that look mistyped, such as `Red` beside `red`.

    Returns:
        A row for each image, with the split that the data itself states, if it states one. No new
        split is made, and the images are not checked.

    Raises:
        InputError: If the path does not exist, holds no data set or several, or has bad labels.
    """
    labels = read_shapes(config) if config.root == BUILTIN_ROOT else _read_path(config, lenient)
    if not labels.tables:
        requested_columns = ColumnMapping(config.columns).attribute_names()
        if len(requested_columns) > len(labels.attribute_columns):
            raise FieldError(
                "columns",
                f"columns names several attributes, but {config.root} has one for each image. "
                "Give a table with those columns.",
            )
    return labels


def _read_path(config: DataConfig, lenient: bool) -> Labels:
    if config.encoding is not None:
        check_encoding(config.encoding)
    # os.path is silent about an unknown ~user and an overlong name, where pathlib raises.
    path = Path(os.path.expanduser(config.root)).absolute()  # noqa: PTH111
    if not config.root or not os.path.exists(path):  # noqa: PTH110
        raise InputError(
            f"{config.root or repr('')}: no such file or folder. "
            "Give a data set's folder or its labels table."
        )
    try:
        if path.is_dir():
            labels = _read_folder_or_its_archives(path, _folder_name(path), config)
        elif is_archive(path):
            name = path.name.partition(".")[0]
            labels = _unpack_and_read([path], [path], name, config, depth=_MAX_ARCHIVE_DEPTH)
        else:
            labels = _read_table(path, _folder_name(path.parent), config)
    except PermissionError as error:
        raise InputError(f"{error.filename}: {error.strerror}. Check access.") from None
    if not lenient:
        raise_if_any(labels.typo_errors)
    labels.copies = "identical" if labels.benchmark else config.copies
    if not labels.has_split and not ColumnMapping(config.columns).wants_new_split:
        find_stated_split(labels, path, config.encoding)
    return labels


def _read_folder_or_its_archives(
    folder: Path, name: str, config: DataConfig, depth: int = _MAX_ARCHIVE_DEPTH
) -> Labels:
    """Read a folder as it is or, if a part is missing, with `depth` levels of archives unpacked."""
    try:
        return _read_folder(folder, name, config)
    except MissingPartError:
        folder = _inside_wrappers(folder)
        archives = find_archives(folder) if depth else []
        if not archives:
            raise
    return _unpack_and_read(list_folder(folder), archives, name, config, depth)


def _inside_wrappers(folder: Path) -> Path:
    """Descend through folders that hold nothing but one folder and perhaps some text files."""
    contents = [path for path in list_folder(folder) if path.suffix not in (".txt", ".md")]
    is_wrapper = len(contents) == 1 and contents[0].is_dir() and not contents[0].samefile(folder)
    return _inside_wrappers(contents[0]) if is_wrapper else folder


def _unpack_and_read(
    contents: list[Path], archives: list[Path], name: str, config: DataConfig, depth: int
) -> Labels:
    mirror = unpack_archives(contents, archives, config.encoding)
    try:
        return _read_folder_or_its_archives(mirror, name, config, depth - 1)
    except FieldError:
        raise
    except InputError as error:
        # The user knows the folder of archives, not its mirror in the cache.
        error.args = (str(error).replace(str(mirror), str(contents[0].parent)),)
        raise


def _read_folder(folder: Path, name: str, config: DataConfig) -> Labels:
    """Return a folder's labels, from the first source that it has.

    The sources are a table named `labels`, a benchmark's files, other tables, and folders' names.
    """
    contents = list_folder(folder)
    tables = _tables_in(folder)
    labels_tables = [path for path in tables if path.stem.lower() == "labels"]
    if labels_tables:
        return _read_table(_only_table(labels_tables), name, config)

    nearby = list(folders_near(folder))
    is_aoclevr = any(map(aoclevr.is_aoclevr, nearby))
    is_natural = any(map(natural.is_natural_split, nearby))
    has_table_below = any(any(below.glob("labels.csv")) for below in nearby)
    if sum([is_aoclevr, is_natural, has_table_below]) > 1:
        raise InputError(f"{folder}: holds several data sets. Name the folder of one of them.")
    if is_aoclevr:
        return aoclevr.read_aoclevr(folder, name, config)
    if is_natural:
        return natural.read_natural_split(folder, name)

    if len(tables) > 1:
        return _read_split_tables(folder, tables, name, config)
    if tables:
        return _read_table_or_folders(tables[0], name, config)
    if len(contents) == 1 and contents[0].is_dir():
        # Archives wrap their content in a folder.
        return _read_folder(contents[0], name, config)
    inner = _inside_wrappers(folder)
    if inner != folder and _tables_in(inner):
        # Only notes, or a split's lists, lie beside the folder that has the table.
        return _read_folder(inner, name, config)
    return _read_folders_or_other_tables(folder, nearby, name, config)


def _tables_in(folder: Path, suffixes: tuple[str, ...] = TABLE_SUFFIXES) -> list[Path]:
    return [
        path for path in list_folder(folder) if path.suffix.lower() in suffixes and path.is_file()
    ]


def _read_table(path: Path, name: str, config: DataConfig) -> Labels:
    if path.stem.lower() != "labels":
        name = f"{name}/{path.name}"
    return read_labels_tables(path.parent, {path: ""}, name, config)


def _read_split_tables(folder: Path, tables: list[Path], name: str, config: DataConfig) -> Labels:
    """Return the labels from a table for each split, or else from the only table.

    A split's table may come in shards, such as `train-00000-of-00002.parquet`.
    """
    relative_paths = {path: path.relative_to(folder).as_posix() for path in tables}
    table_splits = {}
    for path, relative_path in relative_paths.items():
        split = split_named_in(relative_path)
        if split:
            table_splits[path] = split
    # Without their numbers, the shards of one table have one name.
    unsharded_names = {
        re.sub(r"\d+-of-\d+.*|\d+\.parquet$", "", relative_paths[path]) for path in table_splits
    }
    if len(table_splits) < 2 or len(unsharded_names) > len(set(table_splits.values())):
        table_splits = {_only_table(tables): ""}
    if len(set(table_splits.values())) == 1:
        # Shards that all have one split's name hold the whole data set, which is not yet split.
        table_splits = dict.fromkeys(table_splits, "")

    labels = read_labels_tables(folder, table_splits, name, config)
    ignored = [relative_paths[path] for path in relative_paths if path not in table_splits]
    if ignored:
        labels.warnings.append(
            f"Ignored these tables, as they are named after no split: {short_list(ignored)}."
        )
    return labels


def _read_table_or_folders(table: Path, name: str, config: DataConfig) -> Labels:
    """Read a folder's only table or, if that lacks the columns of labels, the folders' names."""
    try:
        return _read_table(table, name, config)
    except NoHeaderError as error:
        try:
            labels = read_folders(table.parent, name, config.encoding)
        except MissingPartError:
            raise error from None
        labels.warnings.append(f"The labels are the folders' names, not the table's: {error}")
        if not labels.has_split and not ColumnMapping(config.columns).wants_new_split:
            text = table.read_bytes().lower()
            if re.search(rb"\btrain(ing)?\b", text) and re.search(rb"\b(test|val)", text):
                hint = f"It seems to state a split; a new one takes {NEW_SPLIT_HINT}."
                labels.split_error = f"{error} {hint}"
        return labels


def _read_folders_or_other_tables(
    folder: Path, nearby: list[Path], name: str, config: DataConfig
) -> Labels:
    """Read the folders' names or, failing that, tables in the subfolders or in a JSON file."""
    try:
        return read_folders(folder, name, config.encoding)
    except InputError as folder_error:
        tables = [path for below in nearby for path in _tables_in(below)]
        if not tables:
            # Each image may have a JSON file beside it, so those count only at the top.
            tables = _tables_in(folder, (".json",))
        files = [path for below in nearby for path in list_folder(below) if not is_archive(path)]
        reasons = [reason for reason in map(unsupported_table_reason, files) if reason]
        advice = reasons[:1]
        if tables:
            try:
                return _read_split_tables(folder, tables, name, config)
            except InputError as table_error:
                # The table's error stands alone unless the labels may well lie elsewhere.
                if not (advice or find_archives(folder) or isinstance(table_error, NoHeaderError)):
                    raise table_error from None
                advice.append(str(table_error))
        # The error keeps its type, by which the caller decides whether to unpack archives.
        raise type(folder_error)("\n".join([*advice, str(folder_error)])) from None


def _only_table(tables: list[Path]) -> Path:
    if len(tables) > 1:
        names = short_list(path.name for path in tables)
        raise InputError(
            f"{tables[0].parent}: holds several tables ({names}). "
            "Give the path of the one with the labels."
        )
    return tables[0]


def _folder_name(folder: Path) -> str:
    return folder.resolve().name if folder.name == ".." else folder.name
