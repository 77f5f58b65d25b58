"""Writing tables as CSV, Parquet or JSON Lines, with no text that a spreadsheet would run."""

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

_GROUP = 8192
_STARTS_A_FORMULA = "=", "+", "-", "@"
NUMBER = r"[-+]?\d[\d,]*\.?\d*(e[-+]?\d+)?"


def check_format(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"{path}: cannot tell the format. End the name in {', '.join(_WRITERS)}.")


def write_table(path: Path, columns: Mapping[str, type], rows: Rows) -> None:
    """Replaces only an earlier table of this kind, and checks that before it takes a row.

    columns: each one's type. What a row lacks is left blank.
    """
    check_format(path)
    if path.exists() and list(_header(path)) != list(columns):
        raise InputError(f"{path}: holds something else, which would be lost. Name another file.")
    whole = ({name: row.get(name) for name in columns} for row in rows)
    with atomic_write_output(path) as scratch:
        _WRITERS[path.suffix.lower()](scratch, columns, whole)


def _header(path: Path) -> Iterable[str]:
    import pyarrow.parquet as pq

    with suppress(OSError, ValueError, csv.Error):
        if path.suffix.lower() == ".parquet":
            return pq.read_schema(path).names
        with path.open(encoding="utf-8-sig", newline="") as file:
            if path.suffix.lower() == ".csv":
                return map(from_text_cell, next(csv.reader(file), ()))
            return _keys(file)
    return ()


def _keys(lines: Iterator[str]) -> Iterable[str]:
    return first if isinstance(first := json.loads(next(lines, "")), dict) else ()


def _csv(path: Path, columns: Mapping[str, type], rows: Rows) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(as_text_cell, columns))
        writer.writerows([_cell(name, value) for name, value in row.items()] for row in rows)


def _cell(column: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return as_path_cell(value) if column == "image" else as_text_cell(value)


def _jsonl(path: Path, _columns: Mapping[str, type], rows: Rows) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{json.dumps(row)}\n" for row in rows)


def _parquet(path: Path, columns: Mapping[str, type], rows: Rows) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    kinds = {str: pa.string(), float: pa.float64(), bool: pa.bool_()}
    schema, rest = pa.schema({name: kinds[kind] for name, kind in columns.items()}), iter(rows)
    with path.open("wb") as file, pq.ParquetWriter(file, schema) as writer:
        while group := list(islice(rest, _GROUP)):
            writer.write_table(pa.Table.from_pylist(group, schema))


_WRITERS = {".csv": _csv, ".parquet": _parquet, ".jsonl": _jsonl}


def as_text_cell(cell: str) -> str:
    """Return the cell, after an apostrophe if it starts like a formula and is not a number."""
    return f"'{cell}" if _is_formula(cell) else cell


def as_path_cell(path: str) -> str:
    """Return the same for a path, which a leading `./` leaves usable."""
    return f"./{path}" if _is_formula(path) else path


def from_text_cell(cell: str) -> str:
    """Undo `as_text_cell`."""
    return cell[1:] if cell.startswith("'") and _is_formula(cell[1:]) else cell


def _is_formula(cell: str) -> bool:
    return cell.lstrip().startswith(_STARTS_A_FORMULA) and not re.fullmatch(NUMBER, cell)
