"""A user's labels table: image, attribute, object, and optionally split, group and more."""

import csv
import io
import os
import posixpath
import re
from collections import Counter
from pathlib import Path

from protoprop.config import DataConfig
from protoprop.data.archives import is_archive
from protoprop.data.columns import REQUIRED, Columns
from protoprop.data.labels import SPLITS, Labels, Pair, Row
from protoprop.data.locating import entries, holds_any, prefix
from protoprop.data.names import SPLIT_NAMES, require_one_spelling, tidy
from protoprop.data.tables import Table, read_table
from protoprop.data.wording import counted, some
from protoprop.errors import InputError

_INDEX_COLUMN = re.compile(r"|#|index|unnamed: ?\d+|__index_level_\d+__", re.IGNORECASE)
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f]")


def read_labels_table(path: Path, name: str, config: DataConfig) -> Labels:
    table = read_table(path, Columns(config.columns))
    if not table.records:
        raise InputError(f"{path}: has a header but no rows. Add a row for each image.")
    _require_filled(path, table)
    extras = {
        title: index
        for index, title in enumerate(table.header)
        if index not in table.roles.values() and not _INDEX_COLUMN.fullmatch(title)
    }
    if "split" not in table.roles and "split" not in config.columns:
        _refuse_unnamed_split(path, table, extras)
    rows = [_row(path, line, cells, table, extras) for line, cells in table.records]
    lines: dict[Pair, int] = {}
    for (line, _), row in zip(table.records, rows, strict=True):
        lines.setdefault(row.pair, line)
    require_one_spelling((f"{path}:{line}", pair) for pair, line in lines.items())
    root, rows = _anchored(path.parent, rows)
    _refuse_packed_images(path, root, rows)
    warnings = table.warnings + _straddling_groups(rows)
    return Labels(name, root, rows, tuple(extras), warnings=warnings)


def _refuse_unnamed_split(path: Path, table: Table, extras: dict[str, int]) -> None:
    """An automatic split would train on the user's test images."""
    for title, index in extras.items():
        if all(cells[index].lower() in SPLIT_NAMES for _, cells in table.records):
            raise InputError(
                f"{path}: the column {title!r} looks like a split. Use it with --column "
                f"split={title} (in a space file, data.columns: {{split: {title}}}), or pass it "
                """over with --column split= (data.columns: {split: ""})."""
            )


def _refuse_packed_images(path: Path, root: Path, rows: list[Row]) -> None:
    if holds_any(root, [row.file for row in rows]):
        return
    if archives := [entry.name for entry in entries(path.parent) if is_archive(entry)]:
        raise InputError(
            f"{path}: its images, such as {rows[0].file}, are not there. If they are in "
            f"{some(archives)}, unpack that beside the table."
        )


def _straddling_groups(rows: list[Row]) -> list[str]:
    placed = {(row.group, row.split) for row in rows if row.group and row.split in SPLITS}
    sides = Counter(group for group, _ in placed)
    if groups := sorted(group for group, count in sides.items() if count > 1):
        return [
            f"More than one split has images of {counted(len(groups), 'group')}, which inflates "
            f"the scores: {some(groups)}. `protoprop data split` keeps a group on one side."
        ]
    return []


def _require_filled(path: Path, table: Table) -> None:
    for role in (*REQUIRED, "split"):
        if (index := table.roles.get(role)) is None:
            continue
        empty = [str(line) for line, cells in table.records if not cells[index]]
        if empty and not (role == "split" and len(empty) == len(table.records)):
            rest = f" (also line {some(empty[1:])})" if empty[1:] else ""
            raise InputError(
                f"{path}:{empty[0]}: the {role} is empty{rest}. Fill it in, or delete the row."
            )


def _row(path: Path, line: int, cells: list[str], table: Table, extras: dict[str, int]) -> Row:
    given = {role: cells[index] for role, index in table.roles.items()}
    for role, value in given.items():
        if _CONTROL.search(value):
            raise InputError(
                f"{path}:{line}: the {role} {value[:60]!r} holds a line break or a control "
                "character. Remove it, or look for a stray quote."
            )
    split = given.get("split", "")
    if split and split.lower() not in SPLIT_NAMES:
        raise InputError(
            f"{path}:{line}: the split cannot be {split!r}. Give train, val, test or unused. If "
            f"the column {table.header[table.roles['split']]!r} holds something else, pass it "
            """over with --column split= (in a space file, data.columns: {split: ""})."""
        )
    return Row(
        posixpath.normpath(given["image"].replace("\\", "/")),
        (tidy(given["attribute"]), tidy(given["object"])),
        SPLIT_NAMES.get(split.lower(), ""),
        tidy(given.get("group", "")),
        tuple(cells[index] for index in extras.values()),
    )


def _anchored(folder: Path, rows: list[Row]) -> tuple[Path, list[Row]]:
    """A root that holds both the table and its images, and the rows with paths from there."""
    files = [row.file.removeprefix(f"{folder}/") for row in rows]
    root, start = folder, ""
    # Paths are normalised, so every ".." stands at the front.
    if levels := max(file.split("/").count("..") for file in files):
        root = folder.joinpath(*[".."] * levels).resolve()
        start = prefix(folder.resolve(), root)
    elif not holds_any(folder, files) and holds_any(folder / "images", files):
        start = "images/"
    if start:
        files = [posixpath.normpath(posixpath.join(start, file)) for file in files]
    return root, [row._replace(file=file) for row, file in zip(rows, files, strict=True)]


def format_labels_table(labels: Labels, folder: Path) -> str:
    """CSV text for a file in `folder`: image paths lead from there."""
    group = ["group"] if any(row.group for row in labels.rows) else []
    own = [*REQUIRED, "split", "group"]
    # A column that was passed over must not be taken for ours when the file is read again.
    extras = [f"original {name}" if name.lower() in own else name for name in labels.extra_names]
    start = Path(os.path.relpath(labels.root.resolve(), folder.resolve())).as_posix()
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*REQUIRED, "split", *group, *extras])
    for row in labels.rows:
        file = posixpath.normpath(posixpath.join(start, row.file))
        writer.writerow([file, *row.pair, row.split, *[row.group] * len(group), *row.extras])
    return text.getvalue()
