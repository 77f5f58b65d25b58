"""CSV, TSV, JSON Lines and Parquet files as rows of text. `NA` and `007` stay as they are."""

import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from protoprop.data.columns import Columns
from protoprop.data.text import read_bytes, read_text
from protoprop.data.wording import counted, some
from protoprop.errors import InputError

MAX_BYTES = 256 * 2**20
MAX_ROWS = 5_000_000
SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".pq")
_SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_DELIMITERS = ",\t;|"
_ROWS_ABOVE_HEADER = 50
_JSON_REMEDY = "Write one JSON object a line."
# Besides white space: the zero-width space, and the direction marks that pasting brings along.
_BLANKS = " \t\n\xa0\u2007\u202f\u3000\u200b\u200e\u200f"

Record = tuple[int, list[str]]


@dataclass
class Table:
    """records: a line's number (a row's, in Parquet or a JSON array) and a cell a column."""

    header: list[str]
    roles: dict[str, int]
    records: list[Record]
    warnings: list[str] = field(default_factory=list)


def read_table(path: Path, columns: Columns) -> Table:
    suffix = path.suffix.lower()
    if suffix in _SPREADSHEETS:
        raise InputError(f"{path}: spreadsheets are not read. Save the sheet as CSV.")
    if suffix in (".parquet", ".pq"):
        return _read_parquet(path, columns)
    text = read_text(path, MAX_BYTES)
    if not text.strip():
        raise InputError(f"{path}: is empty. Give a header, then a row for each image.")
    _require_few_rows(path, text.count("\n"))
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _read_json(path, text, columns)
    return _read_delimited(path, text, columns)


def _require_few_rows(path: Path, rows: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"{path}: more than the limit of {MAX_ROWS:,} rows. Use a part of it.")


def _read_delimited(path: Path, text: str, columns: Columns) -> Table:
    delimiter, line, header = _find_header(text, columns)
    columns.locate(header, f"{path}:{line}")
    body = text.split("\n", line)[line:] or [""]
    records = [
        (number, cells)
        for number, cells in _parse(path, body[0], delimiter, line)
        if any(cells) and cells != header and not _is_comment(cells)
    ]
    if records and all(_has_row_name(cells, header) for _, cells in records):
        header = ["", *header]
    table = Table(header, columns.locate(header, f"{path}:{line}"), records)
    _square(path, table)
    return table


def _find_header(text: str, columns: Columns) -> tuple[str, int, list[str]]:
    """The delimiter, last line and cells of the row that is most like a header."""
    declared = re.match(r'\s*"?sep=(.)', text, re.IGNORECASE)
    head = text[: 2**20]
    best: tuple[str, int, list[str]] = (",", 1, [])
    best_score = (0, 0)
    for delimiter in declared[1] if declared else _DELIMITERS:
        reader = csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True)
        with suppress(csv.Error):
            for cells in islice(filter(any, reader), _ROWS_ABOVE_HEADER):
                likeness = columns.likeness(cells)
                # Where no row names a column, the widest makes the most helpful message.
                score = (likeness, 0 if likeness > 1 else sum(map(bool, cells)))
                if score > best_score:
                    best, best_score = (delimiter, reader.line_num, _trimmed(cells)), score
    return best


def _parse(path: Path, text: str, delimiter: str, lines_above: int) -> Iterator[Record]:
    # Strict, or one unclosed quote would swallow the rows below it; but spaces after a closing
    # quote are harmless.
    text = re.sub(f'" +(?={re.escape(delimiter)}|$)', '"', text, flags=re.MULTILINE)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = lines_above + 1
    try:
        for cells in reader:
            yield line, _trimmed(cells)
            line = lines_above + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}:{line}: this row cannot be read ({error}). "
            'Close its quotes, and write a quote inside quotes as "".'
        ) from None


def _trimmed(cells: list[str]) -> list[str]:
    return [cell.strip(_BLANKS) for cell in cells]


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and not any(cells[1:])


def _has_row_name(cells: list[str], header: list[str]) -> bool:
    """R writes an index column with no cell in the header."""
    return len(cells) == len(header) + 1 and cells[0].isdigit() and bool(cells[-1])


def _square(path: Path, table: Table) -> None:
    width = len(table.header)
    named = max(index for index, name in enumerate(table.header) if name) + 1
    short = []
    for line, cells in table.records:
        if any(cells[width:]):
            raise InputError(
                f"{path}:{line}: {len(cells)} cells, but the header has {width}. "
                "Put quotes around a value that holds the separator."
            )
        if len(cells) < named:
            short.append(str(line))
        cells[:] = (cells + [""] * width)[:width]
    if short:
        table.warnings.append(
            f"{path}: fewer cells than the header in {counted(len(short), 'row')} "
            f"(line {some(short)}). The last cells were taken to be the empty ones."
        )


def _read_json(path: Path, text: str, columns: Columns) -> Table:
    """An object a line, or one array of objects."""
    if text.lstrip().startswith("["):
        objects = list(enumerate(_parse_json(text, path, 1), start=1))
    else:
        lines = enumerate(text.split("\n"), start=1)
        objects = [(n, _parse_json(line, path, n)) for n, line in lines if line.strip(_BLANKS)]
    for number, values in objects:
        if not isinstance(values, dict):
            raise InputError(f"{path}:{number}: not a JSON object. {_JSON_REMEDY}")
    header = list(dict.fromkeys(key for _, values in objects for key in values))
    rows = [(number, [values.get(key) for key in header]) for number, values in objects]
    return _from_values(path, header, rows, columns)


def _parse_json(text: str, path: Path, line: int) -> Any:
    def without_repeats(items: list[tuple[str, Any]]) -> dict[str, Any]:
        values = {key.strip(_BLANKS): value for key, value in items}
        if len(values) < len(items):
            raise InputError(f"{path}:{line}: a key occurs twice in one object. Remove one.")
        return values

    try:
        return json.loads(
            text,
            parse_int=str,
            parse_float=str,
            parse_constant=lambda _: None,
            object_pairs_hook=without_repeats,
        )
    except json.JSONDecodeError as error:
        place = f"{path}:{line + error.lineno - 1}"
        raise InputError(f"{place}: not valid JSON ({error.msg}). {_JSON_REMEDY}") from None
    except RecursionError:
        raise InputError(f"{path}:{line}: nested too deeply. {_JSON_REMEDY}") from None


def _read_parquet(path: Path, columns: Columns) -> Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(read_bytes(path, MAX_BYTES)))
        _require_few_rows(path, file.metadata.num_rows)
        table = file.read()
        rows = zip(*(column.to_pylist() for column in table.columns), strict=True)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path}: not a Parquet file ({error}). Write it again.") from None
    return _from_values(path, _trimmed(table.column_names), list(enumerate(rows, 1)), columns)


def _from_values(
    path: Path, header: list[str], rows: list[tuple[int, Any]], columns: Columns
) -> Table:
    roles = columns.locate(header, str(path))
    records = []
    for number, values in rows:
        for role, index in roles.items():
            if isinstance(values[index], list | dict):
                raise InputError(
                    f"{path}:{number}: {header[index]!r} holds several values. "
                    f"Give the {role} as one {'path' if role == 'image' else 'name'}."
                )
        if any(cells := _trimmed([_text(value) for value in values])):
            records.append((number, cells))
    return Table(header, roles, records)


def _text(value: object) -> str:
    match value:
        case None:
            return ""
        case bytes():
            return value.decode(errors="replace")
        # pandas stores a gap as NaN, and whole numbers beside a gap as floats.
        case float() if value != value:
            return ""
        case float() if value.is_integer():
            return str(int(value))
    return str(value)
