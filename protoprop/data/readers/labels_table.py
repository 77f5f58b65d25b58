"""The reader and the writer of a user's labels table.

Such a table has a row for each image. Its columns are the image, the attribute and the object, and
optionally the split, the group and any others.
"""

import csv
import io
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from protoprop.data.labels import LEFT_OUT, UNUSED, LabelRow, Labels, Pair
from protoprop.data.readers.archives import folder_of_links
from protoprop.data.readers.columns import (
    CODES_HINT,
    NEW_SPLIT_HINT,
    REQUIRED_ROLES,
    ColumnMapping,
    attribute_column_indices,
    name_clash_errors,
)
from protoprop.data.readers.locating import holds_any, path_prefix
from protoprop.data.readers.names import (
    NA,
    SPLIT_NAMES,
    find_joined_labels,
    na_means_missing,
    normalise_label,
    parse_list_cell,
    parse_list_column,
    spelling_errors,
)
from protoprop.data.readers.paths import resolve_image_paths
from protoprop.data.readers.tables import ONE_VALUE_HINT, SEPARATOR_HINT, RawTable, read_table
from protoprop.settings import DataConfig
from protoprop.support.errors import InputError
from protoprop.support.files import escape_surrogates
from protoprop.support.tables import as_path_cell, as_text_cell
from protoprop.support.wording import counted, raise_if_any, short_list

# In a split that we write, this column says why a row is unused.
LEFT_OUT_COLUMN = "left_out"
_INDEX_COLUMN = re.compile(r"|#|index|unnamed: ?\d+|__index_level_\d+__", re.IGNORECASE)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0a-\x1f\ud800-\udc7f\udd00-\udfff]")


def read_labels_tables(
    folder: Path, table_splits: Mapping[Path, str], name: str, config: DataConfig
) -> Labels:
    """Read one labels table, or several that together make a data set, and locate its images.

    Args:
        folder: The folder in or below which the tables lie.
        table_splits: Each table, with the split that its file is named after, or "" for none. A
            split column in the table takes precedence.
        name: The data set's name.
        config: Its `columns`, `separator`, `cells` and `encoding` say how the tables are read.

    Returns:
        The rows of all tables, in order. Their root is `folder`, a folder above it that also holds
        the images, or one in the cache if a Parquet file holds them. Labels that look mistyped
        are recorded, for the caller to refuse.

    Raises:
        NoHeaderError: If a table lacks a column that is needed.
        InputError: If a table is unreadable or empty, or has bad rows. Those are all listed.
    """
    columns = ColumnMapping(config.columns, config.separator, literal=config.cells == "text")
    tables = {path: read_table(path, columns, config.encoding) for path in table_splits}
    extra_names = tuple(
        dict.fromkeys(title for table in tables.values() for title in _extra_columns(table))
    )
    first = next(iter(tables.values()))
    attribute_names = tuple(
        escape_surrogates(first.header[index]) for index in attribute_column_indices(first.roles)
    )
    rows = {
        path: _label_rows(tables[path], split, extra_names, attribute_names, columns)
        for path, split in table_splits.items()
    }

    likely_typos = _likely_typos(tables, rows)
    if not columns.literal:
        likely_typos += [f"{name}: {clash}" for clash in name_clash_errors(attribute_names)]
    errors = [message for table in tables.values() for message in table.errors.messages()]
    if errors:
        raise_if_any(errors + likely_typos)
    for path in tables:
        if not rows[path]:
            raise InputError(f"{path}: has a header but no rows. Add a row for each image.")

    labels = Labels(name, folder, [], extra_names)
    labels.typo_errors = likely_typos
    labels.tables = tuple(tables)
    labels.attribute_columns = attribute_names
    roles = ["object"] if len(attribute_names) > 1 else ["attribute", "object"]
    labels.columns = {role: escape_surrogates(first.header[first.roles[role]]) for role in roles}
    labels.warnings = [warning for table in tables.values() for warning in table.warnings]
    _add_rows_with_full_paths(labels, folder, tables, rows)
    labels.rows = resolve_image_paths(labels.root, labels.rows, config.encoding, labels.warnings)
    _move_root_up(labels)
    return labels


def _likely_typos(
    tables: Mapping[Path, RawTable], rows: Mapping[Path, list[LabelRow]]
) -> list[str]:
    """Return the errors for rows that seem shifted, and for second spellings of a label."""
    first_locations: dict[Pair, str] = {}
    for path, table in tables.items():
        for (line, _), row in zip(table.records, rows[path], strict=True):
            for pair in row.pairs or [row.pair]:
                first_locations.setdefault(pair, f"{path}:{line}")
    messages = [message for table in tables.values() for message in table.shift_errors]
    messages += spelling_errors((location, pair) for pair, location in first_locations.items())
    return messages


def _add_rows_with_full_paths(
    labels: Labels,
    folder: Path,
    tables: Mapping[Path, RawTable],
    rows: Mapping[Path, list[LabelRow]],
) -> None:
    """Append each table's rows, with image paths that start at the labels' root.

    If any table held its images itself, the root becomes a folder with a link to each table's.
    """
    embedded = {path: table.image_folder for path, table in tables.items() if table.image_folder}
    if embedded:
        labels.root = folder_of_links(
            {_link_name(path, folder): image_folder for path, image_folder in embedded.items()}
        )
    for path in tables:
        if path in embedded:
            start = f"{_link_name(path, folder)}/"
        else:
            start = _image_prefix(folder, path, rows[path])
        if start.startswith("../"):
            labels.warnings.append(f"The images were found above the table's folder, in {start}.")
        for row in rows[path]:
            file = posixpath.normpath(posixpath.join(start, row.file))
            labels.rows.append(row._replace(file=file.removeprefix(f"{folder}/")))


def _link_name(table_path: Path, folder: Path) -> str:
    return "-".join(table_path.relative_to(folder).parts)


def _extra_columns(table: RawTable) -> dict[str, int]:
    """Return the index of each column, by name, that has no role and does not number the rows."""
    return {
        title: index
        for index, title in enumerate(table.header)
        if index not in table.roles.values() and not _INDEX_COLUMN.fullmatch(title)
    }


def _label_rows(
    table: RawTable,
    table_split: str,
    extra_names: Sequence[str],
    attribute_names: Sequence[str],
    columns: ColumnMapping,
) -> list[LabelRow]:
    """Make a row of each record, and add what is wrong with any to the table's errors."""
    text_roles = [role for role in ("image", "split", "group") if role in table.roles]
    texts = {role: _text_column(table, table.roles[role], role) for role in text_roles}
    group_ids = texts.get("group", [""] * len(table.records))
    if not columns.literal and na_means_missing(set(group_ids)):
        group_ids = ["" if group_id == NA else group_id for group_id in group_ids]

    has_several_columns = len(attribute_names) > 1
    names = list(attribute_names) if has_several_columns else ["attribute"]
    attribute_cells = [
        _label_column(table, index, name, columns, may_be_blank=has_several_columns)
        for index, name in zip(attribute_column_indices(table.roles), names, strict=True)
    ]
    object_cells = _label_column(table, table.roles["object"], "object", columns)
    objects = [values[0] if values else "" for values in object_cells]

    if any(texts.get("split", ())) or columns.split_codes:
        splits = _parse_splits(table, texts["split"], columns)
    elif columns.wants_new_split:
        splits = [""] * len(table.records)
    else:
        splits = [table_split] * len(table.records)

    extra_indices = [_extra_columns(table).get(title) for title in extra_names]
    rows = []
    for number, (_, cells) in enumerate(table.records):
        file = posixpath.normpath(texts["image"][number].replace("\\", "/"))
        obj = objects[number]
        pairs: list[Pair] = []
        for name, column_cells in zip(names, attribute_cells, strict=True):
            for value in column_cells[number]:
                pairs.append((value, obj, name) if has_several_columns else (value, obj))
        group_id = normalise_label(group_ids[number])
        extras = tuple(
            "" if index is None else escape_surrogates(cells[index]) for index in extra_indices
        )
        rows.append(LabelRow(file, obj, tuple(pairs), splits[number], group_id, extras))
    return rows


def _text_column(table: RawTable, index: int, role: str) -> list[str]:
    """Return each record's cell in the image, split or group column, and record any errors."""
    for line, cells in table.records:
        _check_text(table, line, cells[index], role)
        if role == "image" and not cells[index]:
            table.errors.add(line, "the image is empty", "Give the image, or delete the row.")
    return [cells[index] for _, cells in table.records]


def _label_column(
    table: RawTable,
    index: int,
    role: str,
    columns: ColumnMapping,
    may_be_blank: bool = False,
) -> list[list[str]]:
    """Return each record's sorted labels in an attribute or object column, and record any errors.

    `role` is what messages call the column: "object", "attribute", or one of several's own name.
    """
    if role == "object":
        separator = None
        remedy = ONE_VALUE_HINT
    else:
        separator = columns.separator
        remedy = SEPARATOR_HINT
    column = [cells[index] for _, cells in table.records]
    if columns.literal:
        parsed_cells = [parse_list_cell(cell) for cell in column]
    else:
        parsed_cells = parse_list_column(column)

    cell_labels = []
    for (line, _), parts in zip(table.records, parsed_cells, strict=True):
        if separator:
            parts = tuple(value for part in parts for value in part.split(separator))
        elif len(parts) > 1:
            table.errors.add(line, f"the {role} holds several values", remedy)
            parts = parts[:1]
        for part in parts:
            _check_text(table, line, part, role)
        values = sorted(set(map(normalise_label, parts)) - {""})
        cell_labels.append(values)
        if not values and not may_be_blank:
            table.errors.add(line, f"the {role} is empty", f"Give the {role}, or delete the row.")
    if may_be_blank and not columns.literal:
        cell_labels = _without_na(table, cell_labels, role)

    if separator:
        remedy = f"Separate them with {separator!r}, or join them with a hyphen."
    _check_joined_labels(table, cell_labels, role, remedy)
    return cell_labels


def _check_joined_labels(
    table: RawTable, cell_labels: list[list[str]], role: str, remedy: str
) -> None:
    """Record an error for a label that is certainly several, and a warning for one that may be."""
    is_certain = dict(find_joined_labels(set().union(*cell_labels)))
    for (line, _), values in zip(table.records, cell_labels, strict=True):
        for value in values:
            if is_certain.get(value):
                table.errors.add(line, f"the {role} {value[:60]!r} holds several values", remedy)
    doubtful = [repr(label) for label, certain in is_certain.items() if not certain]
    if doubtful:
        table.warnings.append(
            f"Each of these was read as one {role}, but may be several: {short_list(doubtful)}."
        )


def _without_na(table: RawTable, cell_labels: list[list[str]], role: str) -> list[list[str]]:
    """Take R's `NA` for a blank, with a warning, in a column that may have blanks."""
    if not na_means_missing(set().union(*cell_labels)):
        return cell_labels
    rows = counted(sum(NA in values for values in cell_labels), "row")
    table.warnings.append(
        f"In {role}, NA ({rows}) is read as unknown. If it is a label, set data.cells to text."
    )
    return [[value for value in values if value != NA] for values in cell_labels]


def _check_text(table: RawTable, line: int, value: str, role: str) -> None:
    """Record an error for a control character or, except in a path, for invalid Unicode."""
    if role != "image" and escape_surrogates(value) != value:
        table.errors.add(line, f"the {role} is not Unicode text", "Write it as UTF-8.")
    elif _CONTROL_CHARACTER.search(value):
        cause = f"the {role} {value[:60]!r} holds a line break or a control character"
        table.errors.add(line, cause, "Remove it, or look for a stray quote.")


def _parse_splits(table: RawTable, cells: list[str], columns: ColumnMapping) -> list[str]:
    """Return the split that each cell of the split column names, and record any errors."""
    codes = [cell.lower().removesuffix(".0") for cell in cells]
    title = table.header[table.roles["split"]]
    split_by_code = SPLIT_NAMES | columns.split_codes
    unknown_codes = short_list(sorted(set(codes) - set(split_by_code)))
    remedy = (
        f"Give train, val, test or unused, or say what {unknown_codes} stand for: "
        f"{CODES_HINT}. If the column {title!r} is not a split, ignore it with "
        f"{NEW_SPLIT_HINT}."
    )
    for (line, _), code, cell in zip(table.records, codes, cells, strict=True):
        if code in split_by_code:
            continue
        if code:
            table.errors.add(line, f"the split cannot be {cell[:60]!r}", remedy)
        else:
            table.errors.add(line, "the split is empty", "Fill it in, or delete the row.")
    return [split_by_code.get(code, "") for code in codes]


def _image_prefix(folder: Path, table_path: Path, rows: list[LabelRow]) -> str:
    """Return the path from `folder` to the folder at which the table's image paths start.

    That is the table's folder or its parent, or `images/` in either.
    """
    table_prefix = path_prefix(table_path.parent, folder)
    files = [row.file for row in rows]
    if any(file.startswith("../") for file in files):
        return table_prefix
    for step in ("", "images/", "../", "../images/"):
        if holds_any(folder / f"{table_prefix}{step}", files):
            return f"{table_prefix}{step}"
    return table_prefix


def _move_root_up(labels: Labels) -> None:
    """Move the root up to a folder that holds every image, so that no path starts with `..`."""
    # Paths are normalised, so every ".." stands at the front.
    levels = max(row.file.split("/").count("..") for row in labels.rows)
    if not levels:
        return
    root = labels.root.joinpath(*[".."] * levels).resolve()
    start = path_prefix(labels.root.resolve(), root)
    labels.rows = [
        row._replace(file=posixpath.normpath(posixpath.join(start, row.file)))
        for row in labels.rows
    ]
    labels.root = root


def format_labels_table(labels: Labels, folder: Path, separator: str | None) -> str:
    """Format labels and their split as a CSV table that can be read again. Nothing is written.

    Args:
        labels: The labels.
        folder: The folder in which the table will be saved. Image paths are relative to it.
        separator: The text that joins an attribute cell's values, if a cell has several.

    Returns:
        The CSV text, with a row for every image. One that the split left out has the split
        "unused", and the reason in the column `left_out`.
    """
    has_groups = any(row.group_id for row in labels.rows)
    has_left_out = any(row.split in LEFT_OUT for row in labels.rows)
    extra_indices = [
        index for index, name in enumerate(labels.extra_names) if name != LEFT_OUT_COLUMN
    ]
    attribute_names = labels.attribute_columns
    if len(attribute_names) <= 1:
        attribute_names = ("attribute",)

    header = ["image", *attribute_names, "object", "split"]
    if has_groups:
        header.append("group")
    for index in extra_indices:
        name = labels.extra_names[index]
        # A column that the user had us ignore must not get a role when this table is read.
        is_role = name.lower() in (*REQUIRED_ROLES, "split", "group")
        header.append(f"original {name}" if is_role else name)
    if has_left_out:
        header.append(LEFT_OUT_COLUMN)

    start = Path(os.path.relpath(labels.root.resolve(), folder.resolve())).as_posix()
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(as_text_cell, header))
    for row in labels.rows:
        file = posixpath.normpath(posixpath.join(start, row.file))
        is_left_out = row.split in LEFT_OUT
        cells = [(separator or "").join(pair[0] for pair in cell) for cell in labels.cells(row)]
        cells += [row.object, UNUSED if is_left_out else row.split]
        if has_groups:
            cells.append(row.group_id)
        cells += [row.extras[index] for index in extra_indices]
        if has_left_out:
            cells.append(row.split if is_left_out else "")
        writer.writerow([as_path_cell(file), *map(as_text_cell, cells)])
    return text.getvalue()
