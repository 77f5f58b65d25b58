"""A user's labels table: image, attribute, object, and optionally split, group and more."""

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
    HOW_TO_CODE,
    NEW_SPLIT,
    REQUIRED,
    Columns,
    attribute_columns,
    clashing_names,
)
from protoprop.data.readers.locating import holds_any, prefix
from protoprop.data.readers.names import (
    NA,
    SPLIT_NAMES,
    joined_labels,
    lists_in,
    marks_unknowns,
    normalise_label,
    parse_list_cell,
    second_spellings,
)
from protoprop.data.readers.paths import relocated
from protoprop.data.readers.tables import ANY_VALUE, ONE_VALUE, RawTable, read_table
from protoprop.settings import DataConfig
from protoprop.support.errors import InputError
from protoprop.support.files import encodable
from protoprop.support.tables import as_path_cell, as_text_cell
from protoprop.support.wording import counted, raise_all, short_list

LEFT_OUT_COLUMN = "left_out"  # in a split that we write: why a row is unused
_INDEX_COLUMN = re.compile(r"|#|index|unnamed: ?\d+|__index_level_\d+__", re.IGNORECASE)
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\ud800-\udc7f\udd00-\udfff]")


def read_labels_tables(
    folder: Path, table_splits: Mapping[Path, str], name: str, config: DataConfig
) -> Labels:
    """table_splits: tables in or below `folder`, each with the split that it is named after."""
    columns = Columns(config.columns, config.separator, literal=config.cells == "text")
    tables = {path: read_table(path, columns, config.encoding) for path in table_splits}
    extras = tuple(dict.fromkeys(title for table in tables.values() for title in _extras(table)))
    first = next(iter(tables.values()))
    groups = tuple(encodable(first.header[index]) for index in attribute_columns(first.roles))
    rows = {p: _rows(tables[p], side, extras, groups, columns) for p, side in table_splits.items()}
    places: dict[Pair, str] = {}
    for path, table in tables.items():
        for (line, _), row in zip(table.records, rows[path], strict=True):
            for pair in row.pairs or [row.pair]:
                places.setdefault(pair, f"{path}:{line}")
    slips = [text for table in tables.values() for text in table.slips]
    slips += second_spellings((place, pair) for pair, place in places.items())
    if not columns.literal:
        slips += [f"{name}: {clash}" for clash in clashing_names(groups)]
    if faults := [text for table in tables.values() for text in table.faults.messages()]:
        raise_all(faults + slips)
    if empty := [path for path in tables if not rows[path]]:
        raise InputError(f"{empty[0]}: has a header but no rows. Add a row for each image.")

    labels = Labels(
        name, folder, [], extras, slips=slips, tables=tuple(tables), attribute_columns=groups
    )
    roles = ["object"] if groups[1:] else ["attribute", "object"]
    labels.columns = {role: encodable(first.header[first.roles[role]]) for role in roles}
    labels.warnings = [warning for table in tables.values() for warning in table.warnings]
    if unpacked := {path: table.images for path, table in tables.items() if table.images}:
        labels.root = folder_of_links(
            {_link(path, folder): images for path, images in unpacked.items()}
        )
    for path in tables:
        start = f"{_link(path, folder)}/" if path in unpacked else _start(folder, path, rows[path])
        if start.startswith("../"):
            labels.warnings.append(f"The images were found above the table's folder, in {start}.")
        for row in rows[path]:
            file = posixpath.normpath(posixpath.join(start, row.file))
            labels.rows.append(row._replace(file=file.removeprefix(f"{folder}/")))
    labels.rows = relocated(labels.root, labels.rows, config.encoding, labels.warnings)
    _raise_root(labels)
    return labels


def _link(path: Path, folder: Path) -> str:
    return "-".join(path.relative_to(folder).parts)


def _extras(table: RawTable) -> dict[str, int]:
    return {
        title: index
        for index, title in enumerate(table.header)
        if index not in table.roles.values() and not _INDEX_COLUMN.fullmatch(title)
    }


def _rows(
    table: RawTable, side: str, extras: Sequence[str], column_names: Sequence[str], columns: Columns
) -> list[LabelRow]:
    """A row for each record. What is wrong with them goes to the table's faults."""
    plain = [role for role in ("image", "split", "group") if role in table.roles]
    given = {role: _column(table, table.roles[role], role) for role in plain}
    if "group" in given and not columns.literal and marks_unknowns(set(given["group"])):
        given["group"] = ["" if group == NA else group for group in given["group"]]
    names = list(column_names) if column_names[1:] else ["attribute"]
    attributes = [
        _labels(table, index, name, columns, may_be_blank=len(names) > 1)
        for index, name in zip(attribute_columns(table.roles), names, strict=True)
    ]
    objects = [
        "".join(cell[:1]) for cell in _labels(table, table.roles["object"], "object", columns)
    ]

    def pairs(number: int) -> tuple[Pair, ...]:
        return tuple(
            (value, objects[number], *[name] * (len(names) > 1))
            for name, cells in zip(names, attributes, strict=True)
            for value in cells[number]
        )

    sides = [""] * len(table.records)
    if any(given.get("split", ())) or columns.codes:
        sides = _sides(table, given["split"], columns)
    elif not columns.wants_new_split:
        sides = [side] * len(sides)
    places = [_extras(table).get(title) for title in extras]
    return [
        LabelRow(
            posixpath.normpath(given["image"][number].replace("\\", "/")),
            objects[number],
            pairs(number),
            sides[number],
            normalise_label(given["group"][number]) if "group" in given else "",
            tuple("" if index is None else encodable(cells[index]) for index in places),
        )
        for number, (_, cells) in enumerate(table.records)
    ]


def _column(table: RawTable, index: int, role: str) -> list[str]:
    for line, cells in table.records:
        _check_text(table, line, cells[index], role)
        if role == "image" and not cells[index]:
            table.faults.add(line, "the image is empty", "Give the image, or delete the row.")
    return [cells[index] for _, cells in table.records]


def _labels(
    table: RawTable,
    index: int,
    role: str,
    columns: Columns,
    may_be_blank: bool = False,
) -> list[list[str]]:
    """Return each record's values in one column."""
    separator, remedy = (None, ONE_VALUE) if role == "object" else (columns.separator, ANY_VALUE)
    column = [cells[index] for _, cells in table.records]
    lists = list(map(parse_list_cell, column)) if columns.literal else lists_in(column)
    found = []
    for (line, _), parts in zip(table.records, lists, strict=True):
        if separator:
            parts = tuple(value for part in parts for value in part.split(separator))
        elif len(parts) > 1:
            table.faults.add(line, f"the {role} holds several values", remedy)
            parts = parts[:1]
        for part in parts:
            _check_text(table, line, part, role)
        found.append(sorted(set(map(normalise_label, parts)) - {""}))
        if not (found[-1] or may_be_blank):
            table.faults.add(line, f"the {role} is empty", f"Give the {role}, or delete the row.")
    if may_be_blank and not columns.literal:
        found = _without_unknowns(table, found, role)
    joined = dict(joined_labels(set().union(*found)))
    remedy = f"Part them with {separator!r}, or join them with a hyphen." if separator else remedy
    for (line, _), values in zip(table.records, found, strict=True):
        for value in filter(joined.get, values):
            table.faults.add(line, f"the {role} {value[:60]!r} holds several values", remedy)
    if doubtful := [repr(label) for label, certain in joined.items() if not certain]:
        table.warnings.append(
            f"Each of these was read as one {role}, but may be several: {short_list(doubtful)}."
        )
    return found


def _without_unknowns(table: RawTable, found: list[list[str]], role: str) -> list[list[str]]:
    """Take R's `NA` for a blank, in a column that may have blanks."""
    if not marks_unknowns(set().union(*found)):
        return found
    rows = counted(sum(NA in cell for cell in found), "row")
    table.warnings.append(
        f"In {role}, NA ({rows}) is read as unknown. If it is a label, set data.cells to text."
    )
    return [[value for value in cell if value != NA] for cell in found]


def _check_text(table: RawTable, line: int, value: str, role: str) -> None:
    if role != "image" and encodable(value) != value:
        table.faults.add(line, f"the {role} is not Unicode text", "Write it as UTF-8.")
    elif _CONTROL.search(value):
        cause = f"the {role} {value[:60]!r} holds a line break or a control character"
        table.faults.add(line, cause, "Remove it, or look for a stray quote.")


def _sides(table: RawTable, given: list[str], columns: Columns) -> list[str]:
    values = [value.lower().removesuffix(".0") for value in given]
    title, codes = table.header[table.roles["split"]], SPLIT_NAMES | columns.codes
    remedy = (
        "Give train, val, test or unused, or say what "
        f"{short_list(sorted(set(values) - set(codes)))} "
        f"stand for: {HOW_TO_CODE}. If the column {title!r} is no split, pass it over with "
        f"{NEW_SPLIT}."
    )
    for (line, _), value, text in zip(table.records, values, given, strict=True):
        if value not in codes:
            cause = f"the split cannot be {text[:60]!r}" if value else "the split is empty"
            table.faults.add(line, cause, remedy if value else "Fill it in, or delete the row.")
    return [codes.get(value, "") for value in values]


def _start(folder: Path, table: Path, rows: list[LabelRow]) -> str:
    """The way from `folder` to where the table's paths begin."""
    own, files = prefix(table.parent, folder), [row.file for row in rows]
    starts = (own, f"{own}images/", f"{own}../", f"{own}../images/")
    if any(file.startswith("../") for file in files):
        return own
    return next((start for start in starts if holds_any(folder / start, files)), own)


def _raise_root(labels: Labels) -> None:
    """To a folder that holds both the table and its images."""
    # Paths are normalised, so every ".." stands at the front.
    if levels := max(row.file.split("/").count("..") for row in labels.rows):
        root = labels.root.joinpath(*[".."] * levels).resolve()
        start = prefix(labels.root.resolve(), root)
        labels.rows = [
            row._replace(file=posixpath.normpath(posixpath.join(start, row.file)))
            for row in labels.rows
        ]
        labels.root = root


def format_labels_table(labels: Labels, folder: Path, separator: str | None) -> str:
    """CSV text for a file in `folder`: image paths lead from there."""
    group = ["group"] if any(row.group_id for row in labels.rows) else []
    own = [*REQUIRED, "split", "group"]
    kept = [place for place, name in enumerate(labels.extra_names) if name != LEFT_OUT_COLUMN]
    # A column that was passed over must not be taken for ours when the file is read again.
    names = (labels.extra_names[place] for place in kept)
    extras = [f"original {name}" if name.lower() in own else name for name in names]
    reason = [LEFT_OUT_COLUMN] if any(row.split in LEFT_OUT for row in labels.rows) else []
    start = Path(os.path.relpath(labels.root.resolve(), folder.resolve())).as_posix()
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    attributes = labels.attribute_columns if labels.attribute_columns[1:] else ["attribute"]
    header = ["image", *attributes, "object", "split", *group, *extras, *reason]
    writer.writerow(map(as_text_cell, header))
    for row in labels.rows:
        file, left_out = posixpath.normpath(posixpath.join(start, row.file)), row.split in LEFT_OUT
        cells = [(separator or "").join(pair[0] for pair in cell) for cell in labels.cells(row)]
        cells += [row.object, UNUSED if left_out else row.split]
        cells += [row.group_id] if group else []
        cells += [row.extras[place] for place in kept]
        cells += [row.split if left_out else ""] if reason else []
        writer.writerow([as_path_cell(file), *map(as_text_cell, cells)])
    return text.getvalue()
