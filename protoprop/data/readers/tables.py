"""The parsing of CSV, TSV, JSON and Parquet files into rows of text.

No cell's type is guessed, so `007` stays as it is. `labels_table` turns these rows into labels.
"""

import csv
import io
import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from protoprop.data.readers.columns import REQUIRED_ROLES, ColumnMapping, attribute_column_indices
from protoprop.data.readers.formats import unsupported_table_reason
from protoprop.data.readers.names import NA, normalise_label
from protoprop.data.readers.text import read_text
from protoprop.support.errors import InputError
from protoprop.support.files import DISK_FULL, escape_surrogates
from protoprop.support.tables import from_text_cell
from protoprop.support.wording import LineErrors, counted, raise_if_any, short_list

# A file in a folder is taken for a table if it has one of these suffixes.
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".pq")
_DELIMITERS = ",\t;|"
_MAX_HEADER_ROW = 50
_JSON_HINT = "Write one JSON object a line."
_QUOTE_HINT = "Put quotes around a value that holds the separator."
# These are the remedies for a cell with several values, outside and inside an attribute column.
ONE_VALUE_HINT = "Keep one, or join them with a hyphen."
SEPARATOR_HINT = (
    "If any of them is right, say what separates them with --separator ';' (in a space file, "
    "data.separator). Else keep one, or join them with a hyphen."
)
# Besides white space, these include the zero-width space and the direction marks of pasted text.
_BLANKS = " \t\n\xa0\u2007\u202f\u3000\u200b\u200e\u200f"

# This is a row's line number, and its cells.
Record = tuple[int, list[str]]


@dataclass
class RawTable:
    """A table's cells as text, before they are read as labels.

    Args:
        header: The columns' names.
        roles: The index of the column for each role, such as "image".
        records: For each row, its line number and a cell for each column. In Parquet and in a JSON
            array, rows are numbered instead, from 1.
        errors: What is wrong with its lines. A line that could not be parsed has no record.
        warnings: Messages about guesses that were made in reading it.
        shift_errors: Messages about records whose cells seem to be in the wrong columns.
        image_folder: The cache's folder of its images, if the table itself held them.
    """

    header: list[str]
    roles: dict[str, int]
    records: list[Record]
    errors: LineErrors
    warnings: list[str] = field(default_factory=list)
    shift_errors: list[str] = field(default_factory=list)
    image_folder: Path | None = None


def read_table(path: Path, columns: ColumnMapping, encoding: str | None = None) -> RawTable:
    """Parse a table into rows of text, and find its columns.

    Images that are embedded in a Parquet file are unpacked into the cache.

    Args:
        path: The file. Its suffix tells Parquet and JSON from delimited text, whose delimiter and
            header row are detected.
        columns: How to find the columns and read the cells.
        encoding: The code page to try if the text is not Unicode.

    Returns:
        The table. Bad lines are not raised but collected in its `errors`, which the caller must
        report.

    Raises:
        NoHeaderError: If a column that is needed is missing.
        InputError: If the file is unreadable, empty, or in a format that is not supported.
    """
    suffix = path.suffix.lower()
    reason = unsupported_table_reason(path)
    if reason:
        raise InputError(reason)
    if suffix in (".parquet", ".pq"):
        return _read_parquet(path, columns)
    text = read_text(path, encoding=encoding)
    if not text.strip():
        raise InputError(f"{path}: is empty. Give a header, then a row for each image.")
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _read_json(path, text, columns)
    return _read_delimited(path, text, columns)


def _read_delimited(path: Path, text: str, columns: ColumnMapping) -> RawTable:
    delimiter, header_line, header = _find_header(text, columns)
    errors = LineErrors(path)
    location = f"{path}:{header_line}"
    columns.locate(header, location)  # A bad header is refused before any row is parsed.

    pieces = text.split("\n", header_line)
    body = pieces[header_line] if len(pieces) > header_line else ""
    records = [
        (line, cells)
        for line, cells in _parse_rows(body, delimiter, header_line, errors)
        if not _is_blank_or_comment(cells) and cells != header
    ]
    if not columns.literal:
        # R's write.csv puts all text in quotes, so there a bare NA can only be a missing value.
        written_by_r = text.startswith('"') and f'"{NA}"' not in text
        records = [
            (line, ["" if written_by_r and cell == NA else from_text_cell(cell) for cell in cells])
            for line, cells in records
        ]
    if records and all(_has_row_name(cells, header) for _, cells in records):
        header = ["", *header]
    table = RawTable(header, columns.locate(header, location), records, errors)
    _fit_records_to_header(path, table)
    return table


def _is_blank_or_comment(cells: list[str]) -> bool:
    if any(cells[1:]):
        return False
    return not any(cells) or cells[0].startswith("#")


def _find_header(text: str, columns: ColumnMapping) -> tuple[str, int, list[str]]:
    """Return the delimiter, last line number and cells of the row that is most like a header."""
    declared = re.match(r'\s*"?sep=(.)', text, re.IGNORECASE)
    delimiters = declared[1] if declared else _DELIMITERS
    beginning = text[: 2**20]
    best: tuple[str, int, list[str]] = (",", 1, [])
    best_score = (0, 0)
    for delimiter in delimiters:
        reader = csv.reader(io.StringIO(beginning), delimiter=delimiter, skipinitialspace=True)
        with suppress(csv.Error):
            for cells in islice(filter(any, reader), _MAX_HEADER_ROW):
                if not columns.literal:
                    cells = [from_text_cell(cell) for cell in cells]
                matches = columns.count_required_columns(cells)
                # Where no row names two columns, the widest makes the most helpful message.
                width = 0 if matches > 1 else sum(map(bool, cells))
                if (matches, width) > best_score:
                    best_score = (matches, width)
                    best = (delimiter, reader.line_num, _strip_cells(cells))
    return best


def _parse_rows(
    text: str, delimiter: str, lines_above: int, errors: LineErrors
) -> Iterator[Record]:
    """Yield each row with the number of its first line, and record those that cannot be parsed."""
    # The parser must be strict, or one unclosed quote would swallow the rows below it. Spaces after
    # a closing quote are harmless, so they are removed first.
    text = re.sub(f'" +(?={re.escape(delimiter)}|$)', '"', text, flags=re.MULTILINE)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        line = lines_above + reader.line_num + 1
        try:
            yield line, _strip_cells(next(reader))
        except StopIteration:
            return
        except csv.Error as error:
            remedy = 'Close its quotes, and write a quote inside quotes as "".'
            errors.add(line, f"this row cannot be read ({error})", remedy)


def _strip_cells(cells: list[str]) -> list[str]:
    return [cell.strip(_BLANKS) for cell in cells]


def _has_row_name(cells: list[str], header: list[str]) -> bool:
    """Return whether a row starts with a number that has no cell in the header, as R writes."""
    return len(cells) == len(header) + 1 and cells[0].isdigit() and bool(cells[-1])


def _fit_records_to_header(path: Path, table: RawTable) -> None:
    """Give every record the header's width, and record what is wrong with those that lack it."""
    width = len(table.header)
    named_width = max(index for index, name in enumerate(table.header) if name) + 1
    length_counts = Counter(len(cells) for _, cells in table.records)
    usual_length = max(length_counts, key=length_counts.__getitem__, default=0)
    uneven_lines = set()
    short_lines = []
    fitted_records = []
    for line, cells in table.records:
        if any(cells[width:]):
            table.errors.add(line, f"{len(cells)} cells, but the header has {width}", _QUOTE_HINT)
            continue
        if len(cells) != usual_length or any(cells[named_width:]):
            uneven_lines.add(line)
        if len(cells) < named_width:
            short_lines.append(str(line))
        fitted_records.append((line, (cells + [""] * width)[:width]))
    table.records = fitted_records
    table.shift_errors = _shift_errors(path, table, uneven_lines)
    if short_lines:
        table.warnings.append(
            f"{path}: fewer cells than the header in {counted(len(short_lines), 'row')} "
            f"(line {short_list(short_lines)}). The last cells were taken to be the empty ones."
        )


def _shift_errors(path: Path, table: RawTable, uneven_lines: set[int]) -> list[str]:
    """Return errors for the labels that only a stray or a lost delimiter seems to have made."""
    errors = LineErrors(path)
    role_by_index = dict.fromkeys(attribute_column_indices(table.roles), "attribute")
    role_by_index[table.roles["object"]] = "object"

    # A spreadsheet evens the rows out, but the last label still stands one column too far right.
    last = max(role_by_index)
    last_labels = {cells[last] for _, cells in table.records} - {""}
    overflowing_lines = {
        line
        for line, cells in table.records
        if last + 1 < len(cells) and cells[last + 1] in last_labels
    }
    suspect_lines = set(uneven_lines)
    if len(overflowing_lines) <= len(table.records) / 10:
        suspect_lines |= overflowing_lines

    for index, role in role_by_index.items():
        sound_labels = {""}
        for line, cells in table.records:
            if line not in suspect_lines:
                sound_labels.add(normalise_label(cells[index]))
        for line, cells in table.records:
            if line in suspect_lines and normalise_label(cells[index]) not in sound_labels:
                cause = f"the cells seem shifted, which would make {cells[index][:60]!r} an {role}"
                errors.add(line, cause, f"Give each row a cell for each column. {_QUOTE_HINT}")
    return errors.messages()


def _read_json(path: Path, text: str, columns: ColumnMapping) -> RawTable:
    """Read JSON Lines with an object on each line, or one JSON array of objects."""
    errors = LineErrors(path)
    if text.lstrip().startswith("["):
        items = list(enumerate(_parse_json(text, 1, errors) or [], start=1))
    else:
        _refuse_json_document(path, text)
        items = [
            (number, _parse_json(line, number, errors))
            for number, line in enumerate(text.split("\n"), start=1)
            if line.strip(_BLANKS)
        ]

    objects = []
    for number, item in items:
        if isinstance(item, dict):
            objects.append((number, item))
        else:
            errors.add(number, "not a JSON object", _JSON_HINT)
    header = list(dict.fromkeys(key for _, values in objects for key in values))
    if errors.messages() and columns.count_required_columns(header) < len(REQUIRED_ROLES):
        raise_if_any(errors.messages())
    if {"data", "annotations"} <= set(header) and not columns.count_required_columns(header):
        raise InputError(f"{path}: Label Studio's full JSON is not read. Export CSV or JSON-MIN.")
    rows = [(number, [values.get(key) for key in header]) for number, values in objects]
    return _table_from_values(
        path, [escape_surrogates(key) for key in header], rows, columns, errors
    )


def _refuse_json_document(path: Path, text: str) -> None:
    """Refuse a file that is one JSON object, unless it may be JSON Lines with a single row."""
    document = _parse_json(text, 1, LineErrors(path))
    if not isinstance(document, dict):
        return
    if "\n" in text.strip() or path.suffix.lower() == ".json":
        is_coco = {"images", "annotations"} <= document.keys()
        kind = "a COCO file" if is_coco else "one JSON document"
        raise InputError(
            f"{path}: this JSON layout is not read: it is {kind}, with the keys "
            f"{short_list(key[:40] for key in document)}. Write a CSV of image, attribute and "
            "object, or one JSON object a line (in pandas, orient='records')."
        )


def _parse_json(text: str, line: int, errors: LineErrors) -> Any:
    """Return the value of JSON that starts at `line` of its file, with its numbers as text.

    Invalid JSON is recorded in `errors`, and gives None.
    """

    def build_object(items: list[tuple[str, Any]]) -> dict[str, Any]:
        values = {key.strip(_BLANKS): value for key, value in items}
        if len(values) < len(items):
            errors.add(line, "a key occurs twice in one object", "Remove one.")
        return values

    try:
        return json.loads(
            text,
            parse_int=str,
            parse_float=str,
            parse_constant=lambda _: None,
            object_pairs_hook=build_object,
        )
    except json.JSONDecodeError as error:
        errors.add(line + error.lineno - 1, f"not valid JSON ({error.msg})", _JSON_HINT)
    except RecursionError:
        errors.add(line, "nested too deeply", _JSON_HINT)
    return None


def _read_parquet(path: Path, columns: ColumnMapping) -> RawTable:
    from protoprop.data.readers.parquet import read_parquet

    try:
        values, class_names, image_folder = read_parquet(path, columns)
        rows = list(enumerate(zip(*values.values(), strict=True), start=1))
    except InputError:
        raise
    except Exception as error:  # A damaged file fails in pyarrow's conversions too, in many ways.
        if getattr(error, "errno", None) in DISK_FULL:
            raise
        raise InputError(f"{path}: not a Parquet file ({error}). Write it again.") from None
    table = _table_from_values(path, _strip_cells(list(values)), rows, columns, LineErrors(path))

    # Without a separator, splitting at a zero byte leaves a cell whole.
    separator = columns.separator or "\0"
    for index, title in enumerate(values):
        if title not in class_names:
            continue
        for _, cells in table.records:
            numbers = cells[index].split(separator)
            names = [class_names[title].get(number, number) for number in numbers]
            cells[index] = separator.join(names)
    table.image_folder = image_folder
    return table


def _table_from_values(
    path: Path,
    header: list[str],
    rows: list[tuple[int, Any]],
    columns: ColumnMapping,
    errors: LineErrors,
) -> RawTable:
    """Make a table of text from numbered rows of JSON's or Parquet's values, which may be lists."""
    table = RawTable(header, columns.locate(header, str(path)), [], errors)
    attribute_indices = attribute_column_indices(table.roles)
    for number, values in rows:
        cells = [_value_as_text(value) for value in values]
        for index in table.roles.values():
            if not isinstance(values[index], list | dict):
                continue
            leaves = _flatten(values[index]) or [None]
            cells[index] = _value_as_text(leaves[0])
            if columns.separator and index in attribute_indices:
                cells[index] = columns.separator.join(map(_value_as_text, leaves))
            elif len(leaves) > 1:
                remedy = SEPARATOR_HINT if index in attribute_indices else ONE_VALUE_HINT
                errors.add(number, f"{header[index]!r} holds several values", remedy)
        cells = _strip_cells(cells)
        if any(cells):
            table.records.append((number, cells))
    return table


def _flatten(value: object) -> list[object]:
    """Return the values inside nested lists and dictionaries, except None."""
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return [leaf for item in items for leaf in _flatten(item)]
    return [] if value is None else [value]


def _value_as_text(value: object) -> str:
    match value:
        case None:
            return ""
        case bytes():
            return value.decode(errors="surrogateescape")
        # pandas stores a gap as NaN, and whole numbers beside a gap as floats.
        case float() if math.isnan(value):
            return ""
        case float() if value.is_integer():
            return str(int(value))
    return str(value)
