"""Parquet files, with paths or, as on the Hugging Face Hub, with the images inside."""

import json
import re
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from protoprop.data.readers.archives import cached_folder
from protoprop.data.readers.columns import Columns
from protoprop.support.progress import with_progress

_INDEX = ".cells.json"
_BATCH = 64


def read_parquet(
    path: Path, columns: Columns
) -> tuple[dict[str, list[Any]], dict[str, dict[str, str]], Path | None]:
    """Its columns, their `_class_names`, and the folder with its images if it holds any."""
    with path.open("rb") as stream:
        file = pq.ParquetFile(stream)
        titles = file.schema_arrow.names
        image = titles[columns.locate([title.strip() for title in titles], str(path))["image"]]
        plain = [field.name for field in file.schema_arrow if not _holds_files(file, field)]
        values, images = file.read(columns=plain).to_pydict(), None
        if image not in plain:
            folder, values[image] = _unpack_images(path, file, image)
            images = folder if any(path.name != _INDEX for path in folder.iterdir()) else None
        return values, _class_names(file), images


def _class_names(file: pq.ParquetFile) -> dict[str, dict[str, str]]:
    """For each ClassLabel column, the label that each number stands for. -1 stands for none."""
    described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    return {
        title: {str(number): str(name) for number, name in enumerate(names)} | {"-1": ""}
        for title, feature in described.get("info", {}).get("features", {}).items()
        if isinstance(feature, dict)
        if isinstance(names := feature.get("feature", feature).get("names"), list)
    }


def _holds_files(file: pq.ParquetFile, field: pa.Field) -> bool:
    if pa.types.is_struct(field.type):
        return field.type.get_field_index("bytes") >= 0
    if field.type not in (pa.binary(), pa.large_binary()):
        return False
    first = next(file.iter_batches(1, columns=[field.name]), None)
    return first is not None and b"\0" in (first[0][0].as_py() or b"")  # which no path has


def _unpack_images(path: Path, file: pq.ParquetFile, title: str) -> tuple[Path, list[Any]]:
    """A folder in the cache, and for each row its file there, or else the path that it gives."""

    def fill(folder: Path) -> None:
        cells: list[Any] = []
        groups = with_progress(range(file.num_row_groups), f"Unpacking {path.name}")
        for batch in (b for group in groups for b in file.iter_batches(_BATCH, [group], [title])):
            for cell in batch[0].to_pylist():
                image = cell if isinstance(cell, dict) else {"bytes": cell}
                name = image.get("path")
                if image["bytes"]:
                    own = re.sub(r".*[/\\]|[^\w.-]", "", str(name or "image"))[-50:]
                    name = f"{len(cells) + 1}-{own}"
                    (folder / name).write_bytes(image["bytes"])
                cells.append(name)
        (folder / _INDEX).write_text(json.dumps(cells))

    folder = cached_folder(path, title, fill)
    return folder, json.loads((folder / _INDEX).read_bytes())
