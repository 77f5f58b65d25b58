"""CSV, TSV, JSON Lines and Parquet files as rows of text. `007` stays as it is."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from protoprop.data.readers.columns import REQUIRED, Columns, attribute_columns
from protoprop.data.readers.formats import unsupported_table_reason
from protoprop.data.readers.names import NA, normalise_label
from protoprop.data.readers.text import read_text
from protoprop.support.errors import InputError
from protoprop.support.files import DISK_FULL, encodable
from protoprop.support.tables import from_text_cell
from protoprop.support.wording import LineErrors, counted, raise_all, short_list

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".pq")
_DELIMITERS = ",\t;|"
_ROWS_ABOVE_HEADER = 50
_JSON_REMEDY = "Write one JSON object a line."
_QUOTE = "Put quotes around a value that holds the separator."
ONE_VALUE = "Keep one, or join them with a hyphen."
ANY_VALUE = (
    "If any of them is right, say what parts them with --separator ';' (in a space file, "
    "data.separator). Else keep one, or join them with a hyphen."
)
# Besides white space: the zero-width space, and the direction marks that pasting brings along.
_BLANKS = " \t\n\xa0\u2007\u202f\u3000\u200b\u200e\u200f"

Record = tuple[int, list[str]]


@dataclass
class RawTable:
    """records: a line's number (a row's, in Parquet or a JSON array) and a cell a column.

    faults: the lines that could not be read, and are not among the records.
    slips: the lines that were read, but seem to have their cells in the wrong columns.
    images: the folder with the images, if the table itself held them.
    """

    header: list[str]
    roles: dict[str, int]
    records: list[Record]
    faults: LineErrors
    warnings: list[str] = field(default_factory=list)
    slips: list[str] = field(default_factory=list)
    images: Path | None = None


def read_table(path: Path, columns: Columns, encoding: str | None = None) -> RawTable:
    suffix = path.suffix.lower()
    if advice := unsupported_table_reason(path):
        raise InputError(advice)
    if suffix in (".parquet", ".pq"):
        return _read_parquet(path, columns)
    text = read_text(path, encoding=encoding)
    if not text.strip():
        raise InputError(f"{path}: is empty. Give a header, then a row for each image.")
    read = _read_json if suffix in (".jsonl", ".ndjson", ".json") else _read_delimited
    return read(path, text, columns)


def _read_delimited(path: Path, text: str, columns: Columns) -> RawTable:
    delimiter, line, header = _find_header(text, columns)
    faults = LineErrors(path)
    columns.locate(header, f"{path}:{line}")
    body = text.split("\n", line)[line:] or [""]
    records = [
        (number, cells)
        for number, cells in _parse(body[0], delimiter, line, faults)
        if any(cells[1:]) or (any(cells) and not cells[0].startswith("#"))
        if cells != header
    ]
    if not columns.literal:
        # R's write.csv puts all text in quotes, so there a bare NA can only be a missing value.
        by_r = text.startswith('"') and f'"{NA}"' not in text
        records = [
            (number, ["" if by_r and cell == NA else from_text_cell(cell) for cell in cells])
            for number, cells in records
        ]
    if records and all(_has_row_name(cells, header) for _, cells in records):
        header = ["", *header]
    table = RawTable(header, columns.locate(header, f"{path}:{line}"), records, faults)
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
                cells = cells if columns.literal else list(map(from_text_cell, cells))
                matches = columns.required_matches(cells)
                # Where no row names a column, the widest makes the most helpful message.
                score = (matches, 0 if matches > 1 else sum(map(bool, cells)))
                if score > best_score:
                    best, best_score = (delimiter, reader.line_num, _trimmed(cells)), score
    return best


def _parse(text: str, delimiter: str, lines_above: int, faults: LineErrors) -> Iterator[Record]:
    # Strict, or one unclosed quote would swallow the rows below it; but spaces after a closing
    # quote are harmless.
    text = re.sub(f'" +(?={re.escape(delimiter)}|$)', '"', text, flags=re.MULTILINE)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        line = lines_above + reader.line_num + 1
        try:
            yield line, _trimmed(next(reader))
        except StopIteration:
            return
        except csv.Error as error:
            remedy = 'Close its quotes, and write a quote inside quotes as "".'
            faults.add(line, f"this row cannot be read ({error})", remedy)


def _trimmed(cells: list[str]) -> list[str]:
    return [cell.strip(_BLANKS) for cell in cells]


def _has_row_name(cells: list[str], header: list[str]) -> bool:
    """R writes an index column with no cell in the header."""
    return len(cells) == len(header) + 1 and cells[0].isdigit() and bool(cells[-1])


def _square(path: Path, table: RawTable) -> None:
    """Gives every record the header's width."""
    width = len(table.header)
    named = max(index for index, name in enumerate(table.header) if name) + 1
    lengths = Counter(len(cells) for _, cells in table.records)
    usual = max(lengths, key=lengths.__getitem__, default=0)
    uneven, short, records, table.records = set(), [], table.records, []
    for line, cells in records:
        if any(cells[width:]):
            table.faults.add(line, f"{len(cells)} cells, but the header has {width}", _QUOTE)
            continue
        if len(cells) != usual or any(cells[named:]):
            uneven.add(line)
        if len(cells) < named:
            short.append(str(line))
        table.records.append((line, (cells + [""] * width)[:width]))
    table.slips = _shifted(path, table, uneven)
    if short:
        table.warnings.append(
            f"{path}: fewer cells than the header in {counted(len(short), 'row')} "
            f"(line {short_list(short)}). The last cells were taken to be the empty ones."
        )


def _shifted(path: Path, table: RawTable, uneven: set[int]) -> list[str]:
    """Errors for the labels that only a stray or a lost separator seems to have made."""
    slips, labels = LineErrors(path), dict.fromkeys(attribute_columns(table.roles), "attribute")
    labels[table.roles["object"]] = "object"
    # A spreadsheet evens the rows out, but the last label still stands a column too far.
    last = max(labels)
    known = {cells[last] for _, cells in table.records} - {""}
    moved = {line for line, cells in table.records if known.intersection(cells[last + 1 :][:1])}
    odd = uneven | (moved if len(moved) <= len(table.records) / 10 else set())
    for column, role in labels.items():
        sound = {
            normalise_label(cells[column]) for line, cells in table.records if line not in odd
        } | {""}
        for line, cells in table.records:
            if line in odd and normalise_label(cells[column]) not in sound:
                cause = f"the cells seem shifted, which would make {cells[column][:60]!r} an {role}"
                slips.add(line, cause, f"Give each row a cell for each column. {_QUOTE}")
    return slips.messages()


def _read_json(path: Path, text: str, columns: Columns) -> RawTable:
    """An object a line, or one array of objects."""
    faults, found = LineErrors(path), []
    if text.lstrip().startswith("["):
        found = list(enumerate(_parse_json(text, 1, faults) or [], start=1))
    elif isinstance(whole := _parse_json(text, 1, LineErrors(path)), dict) and (
        "\n" in text.strip() or path.suffix.lower() == ".json"
    ):
        kind = "a COCO file" if {"images", "annotations"} <= whole.keys() else "one JSON document"
        raise InputError(
            f"{path}: this JSON layout is not read: it is {kind}, with the keys "
            f"{short_list(key[:40] for key in whole)}. Write a CSV of image, attribute and "
            "object, or "
            "one JSON object a line (in pandas, orient='records')."
        )
    else:
        lines = enumerate(text.split("\n"), start=1)
        found = [(n, _parse_json(line, n, faults)) for n, line in lines if line.strip(_BLANKS)]
    for number, values in found:
        if not isinstance(values, dict):
            faults.add(number, "not a JSON object", _JSON_REMEDY)
    objects = [(number, values) for number, values in found if isinstance(values, dict)]
    header = list(dict.fromkeys(key for _, values in objects for key in values))
    if faults.messages() and columns.required_matches(header) < len(REQUIRED):
        raise_all(faults.messages())
    if {"data", "annotations"} <= set(header) and not columns.required_matches(header):
        raise InputError(f"{path}: Label Studio's full JSON is not read. Export CSV or JSON-MIN.")
    rows = [(number, [values.get(key) for key in header]) for number, values in objects]
    return _from_values(path, [encodable(key) for key in header], rows, columns, faults)


def _parse_json(text: str, line: int, faults: LineErrors) -> Any:
    def without_repeats(items: list[tuple[str, Any]]) -> dict[str, Any]:
        values = {key.strip(_BLANKS): value for key, value in items}
        if len(values) < len(items):
            faults.add(line, "a key occurs twice in one object", "Remove one.")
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
        faults.add(line + error.lineno - 1, f"not valid JSON ({error.msg})", _JSON_REMEDY)
    except RecursionError:
        faults.add(line, "nested too deeply", _JSON_REMEDY)
    return None


def _read_parquet(path: Path, columns: Columns) -> RawTable:
    from protoprop.data.readers.parquet import read_parquet

    try:
        values, names, images = read_parquet(path, columns)
        rows = list(enumerate(zip(*values.values(), strict=True), start=1))
    except InputError:
        raise
    except Exception as error:  # A damaged file fails in pyarrow's conversions too, in many ways.
        if getattr(error, "errno", None) in DISK_FULL:
            raise
        raise InputError(f"{path}: not a Parquet file ({error}). Write it again.") from None
    table = _from_values(path, _trimmed(list(values)), rows, columns, LineErrors(path))
    for index, title in enumerate(values):
        for _, cells in table.records if title in names else ():
            mark = columns.separator or "\0"
            cells[index] = mark.join(names[title].get(n, n) for n in cells[index].split(mark))
    table.images = images
    return table


def _from_values(
    path: Path, header: list[str], rows: list[tuple[int, Any]], columns: Columns, faults: LineErrors
) -> RawTable:
    table = RawTable(header, columns.locate(header, str(path)), [], faults)
    attributes = attribute_columns(table.roles)
    for number, values in rows:
        cells = [_text(value) for value in values]
        for index in table.roles.values():
            if isinstance(values[index], list | dict):
                inside = _leaves(values[index]) or [None]
                cells[index] = _text(inside[0])
                if columns.separator and index in attributes:
                    cells[index] = columns.separator.join(map(_text, inside))
                elif len(inside) > 1:
                    remedy = ANY_VALUE if index in attributes else ONE_VALUE
                    faults.add(number, f"{header[index]!r} holds several values", remedy)
        if any(cells := _trimmed(cells)):
            table.records.append((number, cells))
    return table


def _leaves(value: object) -> list[object]:
    if isinstance(value, list | tuple | dict):
        inside = value.values() if isinstance(value, dict) else value
        return [leaf for item in inside for leaf in _leaves(item)]
    return [] if value is None else [value]


def _text(value: object) -> str:
    match value:
        case None:
            return ""
        case bytes():
            return value.decode(errors="surrogateescape")
        # pandas stores a gap as NaN, and whole numbers beside a gap as floats.
        case float() if value != value:
            return ""
        case float() if value.is_integer():
            return str(int(value))
    return str(value)
