"""The reader of labels from folder names: `attribute_object/` or `attribute/object/`.

Those folders may stand inside `images/`, and inside `train/`, `val/` and `test/`.
"""

from collections.abc import Iterator
from pathlib import Path

from protoprop.data.images.discovery import files_below, skipped_file_warnings
from protoprop.data.labels import LabelRow, Labels, Pair
from protoprop.data.readers.archives import without_archive_suffix
from protoprop.data.readers.locating import MissingPartError
from protoprop.data.readers.names import (
    SPLIT_NAMES,
    normalise_label,
    spelling_errors,
    split_named_in,
)
from protoprop.data.readers.text import decode_file_name
from protoprop.support.errors import InputError
from protoprop.support.wording import counted, short_list

_REMEDY = "Put images in folders named attribute_object or attribute/object, or add a labels.csv."


def read_folders(root: Path, name: str, encoding: str | None) -> Labels:
    """Label each image below a folder by the names of the folders that it lies in.

    Args:
        root: The data set's folder.
        name: The data set's name.
        encoding: The code page of any folder names that are not Unicode.

    Returns:
        The labels, with a split if the folders name one. Images in no pair's folder are left out
        with a warning. Labels that look mistyped are recorded, for the caller to refuse.

    Raises:
        MissingPartError: If no image is in a labelled folder, or a folder does not name a pair.
        InputError: If a name is ambiguous, the two kinds of folder are mixed, or only some
            folders are in a split.
    """
    files, other_files = files_below(root)
    skipped = [file for file in other_files if _meaningful_names(_folder_of(file))]
    warnings = skipped_file_warnings(root, skipped)

    names_by_folder = {}
    for folder in dict.fromkeys(map(_folder_of, files)):
        names = _meaningful_names(folder)
        if names:
            names_by_folder[folder] = [decode_file_name(part, root, encoding) for part in names]
    if not names_by_folder:
        cause = f"{root}: holds no labels table and no labelled images. {_REMEDY}"
        raise MissingPartError(" ".join([cause, *warnings]))
    splits = _pop_splits(root, names_by_folder)
    pairs = {folder: _parse_pair(root / folder, names) for folder, names in names_by_folder.items()}
    _require_one_depth(root, names_by_folder)

    rows = []
    unlabelled = []
    for file in files:
        folder = _folder_of(file)
        if folder in pairs:
            rows.append(LabelRow.from_pair(file, pairs[folder], splits.get(folder, "")))
        else:
            unlabelled.append(file)
    labels = Labels(name, root, rows, warnings=warnings)
    labels.typo_errors += spelling_errors(
        (str(root / folder), pair) for folder, pair in pairs.items()
    )
    if unlabelled:
        labels.warnings.append(
            f"Left out {counted(len(unlabelled), 'image')} in no pair's folder: "
            f"{short_list(unlabelled)}."
        )
    labels.typo_errors += _pair_as_label_errors(root, rows[0], list(pairs.values()))
    return labels


def _pair_as_label_errors(root: Path, example: LabelRow, pairs: list[Pair]) -> Iterator[str]:
    """Yield a message if all the attributes, or all the objects, look like pairs themselves.

    Otherwise `day1/red_cube` would be read as the attribute `day1` of the object `red_cube`.
    """
    for position, label in enumerate(example.pair):
        names = {pair[position] for pair in pairs}
        first_halves = {name.partition("_")[0] for name in names}
        second_halves = {name.partition("_")[2] for name in names}
        halves_recur = max(len(first_halves), len(second_halves)) < len(names)
        if halves_recur and all(name.count("_") == 1 for name in names):
            yield (
                f"{root / _folder_of(example.file)}: {label} looks like a pair. If it is one, put "
                f"its images directly in {root / label}. If it is one label, use a space for the _."
            )


def _folder_of(file: str) -> str:
    return file.rpartition("/")[0]


def _meaningful_names(folder: str) -> list[str]:
    """Split a folder's path into the names that may be labels or a split."""
    names = [name for name in folder.split("/") if name]
    if names:
        stem = without_archive_suffix(names[0])
        if stem != names[0]:
            # An archive stands for a folder of its name, unless it wraps its content in that one.
            names = names[1:] if names[1:2] == [stem] else [stem, *names[1:]]
    if names and names[0].lower() == "images":
        return names[1:]
    return names


def _pop_splits(root: Path, names_by_folder: dict[str, list[str]]) -> dict[str, str]:
    """Remove the split from each folder's names, and return it by folder, if they name splits."""
    # The split may come first (train2017/red_cube) or last (red_cube/train), but red/train is a
    # pair, so what remains must still name one.
    for position in (0, -1):
        splits = {
            folder: split_named_in(names[position]) for folder, names in names_by_folder.items()
        }
        remainders = [
            names[1:] if position == 0 else names[:-1] for names in names_by_folder.values()
        ]
        is_split = all(splits.values()) and len(set(splits.values())) > 1
        if is_split and all(len(names) > 1 or "_" in "".join(names) for names in remainders):
            names_by_folder.update(zip(splits, remainders, strict=True))
            return splits

    in_a_split = [
        folder for folder, names in names_by_folder.items() if names[0].lower() in SPLIT_NAMES
    ]
    if not in_a_split:
        return {}
    if len(in_a_split) < len(names_by_folder):
        stray = min(names_by_folder.keys() - set(in_a_split))
        raise InputError(
            f"{root / stray}: is in no split, although {in_a_split[0]} is. "
            "Move it into train, val or test."
        )
    splits = {}
    for folder, names in names_by_folder.items():
        splits[folder] = SPLIT_NAMES[names.pop(0).lower()]
    return splits


def _parse_pair(folder: Path, names: list[str]) -> Pair:
    if len(names) == 1 and names[0].count("_") > 1:
        raise InputError(
            f"{folder}: with more than one underscore, it is unclear where the attribute ends. "
            "Use spaces or hyphens inside a name, or folders named attribute/object."
        )
    parts = names[0].split("_") if len(names) == 1 else names
    labels = [normalise_label(part) for part in parts]
    if len(labels) != 2 or not all(labels):
        raise MissingPartError(f"{folder}: does not name an attribute and an object. {_REMEDY}")
    return labels[0], labels[1]


def _require_one_depth(root: Path, names_by_folder: dict[str, list[str]]) -> None:
    example_by_depth = {len(names): folder for folder, names in names_by_folder.items()}
    if len(example_by_depth) > 1:
        raise InputError(
            f"{root}: mixes attribute_object folders ({example_by_depth[1]}) with attribute/object "
            f"folders ({example_by_depth[2]}). Use one kind, with the images directly inside."
        )
