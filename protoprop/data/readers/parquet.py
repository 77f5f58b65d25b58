"""The reader of Parquet files, which hold image paths or, as on the Hugging Face Hub, images."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from protoprop.data.readers.archives import cached_folder
from protoprop.data.readers.columns import ColumnMapping
from protoprop.support.progress import with_progress

# Beside the unpacked images, this file lists each row's image.
_INDEX_FILE = ".cells.json"
_ROWS_PER_BATCH = 64


def read_parquet(
    path: Path, columns: ColumnMapping
) -> tuple[dict[str, list[Any]], dict[str, dict[str, str]], Path | None]:
    """Read a Parquet file's columns, and unpack any embedded images into the cache.

    Args:
        path: The file.
        columns: How to find its image column.

    Returns:
        Three things. The first is each column's values by its name, with a file name in place of
        each embedded image, and without any other column of embedded files. The second gives, for
        each Hugging Face `ClassLabel` column, the label that each number stands for. The third is
        the folder of unpacked images, or None if the file holds none.

    Raises:
        NoHeaderError: If the file lacks a column that is needed.
    """
    with path.open("rb") as stream:
        file = pq.ParquetFile(stream)
        titles = file.schema_arrow.names
        roles = columns.locate([title.strip() for title in titles], str(path))
        image_column = titles[roles["image"]]
        plain_columns = [field.name for field in file.schema_arrow if not _holds_files(file, field)]
        values = file.read(columns=plain_columns).to_pydict()
        image_folder = None
        if image_column not in plain_columns:
            folder, values[image_column] = _unpack_images(path, file, image_column)
            if any(entry.name != _INDEX_FILE for entry in folder.iterdir()):
                image_folder = folder
        return values, _class_names(file), image_folder


def _class_names(file: pq.ParquetFile) -> dict[str, dict[str, str]]:
    """Return, for each `ClassLabel` column, each number's label. -1 stands for no label."""
    metadata = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    class_names = {}
    for title, feature in metadata.get("info", {}).get("features", {}).items():
        if not isinstance(feature, dict):
            continue
        # A column of lists describes its elements under "feature".
        names = feature.get("feature", feature).get("names")
        if isinstance(names, list):
            by_number = {str(number): str(name) for number, name in enumerate(names)}
            class_names[title] = by_number | {"-1": ""}
    return class_names


def _holds_files(file: pq.ParquetFile, field: pa.Field) -> bool:
    """Return whether a column holds the content of files, and not text such as their paths."""
    if pa.types.is_struct(field.type):
        return field.type.get_field_index("bytes") >= 0
    if field.type not in (pa.binary(), pa.large_binary()):
        return False
    first_row = next(file.iter_batches(1, columns=[field.name]), None)
    if first_row is None:
        return False
    return b"\0" in (first_row[0][0].as_py() or b"")  # No path has a zero byte.


def _unpack_images(path: Path, file: pq.ParquetFile, title: str) -> tuple[Path, list[Any]]:
    """Return the cache's folder of a column's images, unpacked if need be, and each row's file.

    A row that has no embedded image keeps the path that it gives.
    """

    def fill(folder: Path) -> None:
        names: list[Any] = []
        for cell in _column_cells(path, file, title):
            image = cell if isinstance(cell, dict) else {"bytes": cell}
            name = image.get("path")
            if image["bytes"]:
                safe_name = re.sub(r".*[/\\]|[^\w.-]", "", str(name or "image"))[-50:]
                name = f"{len(names) + 1}-{safe_name}"
                (folder / name).write_bytes(image["bytes"])
            names.append(name)
        (folder / _INDEX_FILE).write_text(json.dumps(names))

    folder = cached_folder(path, title, fill)
    return folder, json.loads((folder / _INDEX_FILE).read_bytes())


def _column_cells(path: Path, file: pq.ParquetFile, title: str) -> Iterator[Any]:
    """Yield a column's cells, with few of them in memory at a time, and show the progress."""
    for row_group in with_progress(range(file.num_row_groups), f"Unpacking {path.name}"):
        for batch in file.iter_batches(_ROWS_PER_BATCH, row_groups=[row_group], columns=[title]):
            yield from batch[0].to_pylist()
