"""Writers of CSV, Parquet and JSON Lines tables, and the escaping of formulas in CSV cells."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from protoprop.support.errors import InputError
from protoprop.support.files import atomic_write_output

Rows = Iterable[Mapping[str, Any]]

_PARQUET_ROW_GROUP_SIZE = 8192
_FORMULA_PREFIXES = "=", "+", "-", "@"
NUMBER_PATTERN = r"[-+]?\d[\d,]*\.?\d*(e[-+]?\d+)?"


def check_table_suffix(path: Path) -> None:
    """Check that a path's suffix names a format that `write_table` can write.

    Args:
        path: The table's path, which need not exist.

    Raises:
        InputError: If the suffix is not `.csv`, `.parquet` or `.jsonl`, in any letter case.
    """
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"{path}: cannot tell the format. End the name in {', '.join(_WRITERS)}.")


def write_table(path: Path, columns: Mapping[str, type], rows: Rows) -> None:
    """Write rows to a table file atomically, in the format that its suffix names.

    An existing file is replaced only if it is a table with the same columns. That is checked
    before the first row is taken, so a refusal wastes none of a generator's work. In a CSV file,
    text that a spreadsheet would run as a formula is escaped.

    Args:
        path: The file, which ends in `.csv`, `.parquet` or `.jsonl`.
        columns: The type of each column, in order: `str`, `float` or `bool`.
        rows: The values of each row, by column. A column that a row lacks is left blank.

    Raises:
        InputError: If the suffix is unknown, the file holds something else, or it cannot be
            written.
    """
    check_table_suffix(path)
    if path.exists() and list(_read_header(path)) != list(columns):
        raise InputError(f"{path}: holds something else, which would be lost. Name another file.")
    complete_rows = ({name: row.get(name) for name in columns} for row in rows)
    with atomic_write_output(path) as scratch:
        _WRITERS[path.suffix.lower()](scratch, columns, complete_rows)


def _read_header(path: Path) -> Iterable[str]:
    """Return the column names of an existing table, or none if it cannot be read as one."""
    import pyarrow.parquet as pq

    with suppress(OSError, ValueError, csv.Error):
        if path.suffix.lower() == ".parquet":
            return pq.read_schema(path).names
        with path.open(encoding="utf-8-sig", newline="") as file:
            if path.suffix.lower() == ".csv":
                return map(from_text_cell, next(csv.reader(file), ()))
            return _first_json_keys(file)
    return ()


def _first_json_keys(lines: Iterator[str]) -> Iterable[str]:
    first_row = json.loads(next(lines, ""))
    return first_row if isinstance(first_row, dict) else ()


def _write_csv(path: Path, columns: Mapping[str, type], rows: Rows) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(as_text_cell, columns))
        for row in rows:
            writer.writerow([_csv_cell(name, value) for name, value in row.items()])


def _csv_cell(column: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return as_path_cell(value) if column == "image" else as_text_cell(value)


def _write_jsonl(path: Path, _columns: Mapping[str, type], rows: Rows) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{json.dumps(row)}\n" for row in rows)


def _write_parquet(path: Path, columns: Mapping[str, type], rows: Rows) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    arrow_types = {str: pa.string(), float: pa.float64(), bool: pa.bool_()}
    schema = pa.schema({name: arrow_types[column_type] for name, column_type in columns.items()})
    remaining_rows = iter(rows)
    with path.open("wb") as file, pq.ParquetWriter(file, schema) as writer:
        while row_group := list(islice(remaining_rows, _PARQUET_ROW_GROUP_SIZE)):
            writer.write_table(pa.Table.from_pylist(row_group, schema))


_WRITERS = {".csv": _write_csv, ".parquet": _write_parquet, ".jsonl": _write_jsonl}


def as_text_cell(cell: str) -> str:
    """Escape a CSV cell, so that a spreadsheet does not run it as a formula.

    Args:
        cell: The cell's text.

    Returns:
        The text, after an apostrophe if it starts with `=`, `+`, `-` or `@` and is not a number.
    """
    return f"'{cell}" if _is_formula(cell) else cell


def as_path_cell(path: str) -> str:
    """Escape a path for a CSV cell, so that it is no formula but still leads to the same file.

    Args:
        path: The path.

    Returns:
        The path, after `./` if it starts like a formula.
    """
    return f"./{path}" if _is_formula(path) else path


def from_text_cell(cell: str) -> str:
    """Undo the escaping of `as_text_cell`.

    Args:
        cell: A cell as it was read from a CSV file.

    Returns:
        The text without its leading apostrophe, if the rest starts like a formula.
    """
    if cell.startswith("'") and _is_formula(cell[1:]):
        return cell[1:]
    return cell


def _is_formula(cell: str) -> bool:
    return cell.lstrip().startswith(_FORMULA_PREFIXES) and not re.fullmatch(NUMBER_PATTERN, cell)
