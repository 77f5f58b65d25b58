"""Labels from folder names: `attribute_object/` or `attribute/object/`.

They may stand inside `images/`, and inside `train/`, `val/` and `test/`.
"""

from pathlib import Path

from protoprop.data.images.discovery import files_below, skipped_file_warnings
from protoprop.data.labels import LabelRow, Labels, Pair
from protoprop.data.readers.archives import without_suffix
from protoprop.data.readers.locating import MissingError
from protoprop.data.readers.names import SPLIT_NAMES, normalise_label, second_spellings, split_in
from protoprop.data.readers.text import decode_file_name
from protoprop.support.errors import InputError
from protoprop.support.wording import counted, short_list

_REMEDY = "Put images in folders named attribute_object or attribute/object, or add a labels.csv."


def read_folders(root: Path, name: str, encoding: str | None) -> Labels:
    files, others = files_below(root)
    notes = skipped_file_warnings(root, [file for file in others if _parts(_folder(file))])
    parts = {folder: _parts(folder) for folder in map(_folder, files)}
    labelled = {
        folder: [decode_file_name(n, root, encoding) for n in names]
        for folder, names in parts.items()
        if names
    }
    if not labelled:
        cause = f"{root}: holds no labels table and no labelled images. {_REMEDY}"
        raise MissingError(" ".join([cause, *notes]))
    splits = _take_splits(root, labelled)
    pairs = {folder: _pair(root / folder, names) for folder, names in labelled.items()}
    _require_one_depth(root, labelled)
    rows = [
        LabelRow.of(file, pairs[folder], splits.get(folder, ""))
        for file in files
        if (folder := _folder(file)) in pairs
    ]
    labels = Labels(name, root, rows, warnings=notes)
    labels.slips += second_spellings((str(root / folder), pair) for folder, pair in pairs.items())
    if loose := [file for file in files if _folder(file) not in pairs]:
        labels.warnings.append(
            f"Left out {counted(len(loose), 'image')} in no pair's folder: {short_list(loose)}."
        )
    for level, label in enumerate(rows[0].pair):
        # day1/red_cube would be read as the attribute day1, of the object red_cube.
        inner = {pair[level] for pair in pairs.values()}
        halves = [{name.partition("_")[end] for name in inner} for end in (0, 2)]
        if all(name.count("_") == 1 for name in inner) and max(map(len, halves)) < len(inner):
            labels.slips.append(
                f"{root / _folder(rows[0].file)}: {label} looks like a pair. If it is one, put its "
                f"images directly in {root / label}. If it is one label, use a space for the _."
            )
    return labels


def _folder(file: str) -> str:
    return file.rpartition("/")[0]


def _parts(folder: str) -> list[str]:
    names = [name for name in folder.split("/") if name]
    if names and (stem := without_suffix(names[0])) != names[0]:
        # An archive stands for a folder of its name, unless it wraps its content in that folder.
        names = names[1:] if names[1:2] == [stem] else [stem, *names[1:]]
    return names[1:] if names and names[0].lower() == "images" else names


def _take_splits(root: Path, labelled: dict[str, list[str]]) -> dict[str, str]:
    """Removes the split from each folder's names, if the folders give a split."""
    for end in (0, -1):  # train2017/red_cube and red_cube/train; but red/train is a pair.
        sides = {folder: split_in(names[end]) for folder, names in labelled.items()}
        rests = [names[1:] if end == 0 else names[:-1] for names in labelled.values()]
        is_split = all(sides.values()) and len(set(sides.values())) > 1
        if is_split and all(len(rest) > 1 or "_" in "".join(rest) for rest in rests):
            labelled.update(zip(sides, rests, strict=True))
            return sides
    inside = [folder for folder, names in labelled.items() if names[0].lower() in SPLIT_NAMES]
    if not inside:
        return {}
    if len(inside) < len(labelled):
        stray = min(labelled.keys() - set(inside))
        raise InputError(
            f"{root / stray}: is in no split, although {inside[0]} is. "
            "Move it into train, val or test."
        )
    return {folder: SPLIT_NAMES[names.pop(0).lower()] for folder, names in labelled.items()}


def _pair(folder: Path, names: list[str]) -> Pair:
    if len(names) == 1 and names[0].count("_") > 1:
        raise InputError(
            f"{folder}: with more than one underscore, it is unclear where the attribute ends. "
            "Use spaces or hyphens inside a name, or folders named attribute/object."
        )
    words = [normalise_label(word) for word in (names[0].split("_") if len(names) == 1 else names)]
    if len(words) != 2 or not all(words):
        raise MissingError(f"{folder}: does not name an attribute and an object. {_REMEDY}")
    return words[0], words[1]


def _require_one_depth(root: Path, labelled: dict[str, list[str]]) -> None:
    example = {len(names): folder for folder, names in labelled.items()}
    if len(example) > 1:
        raise InputError(
            f"{root}: mixes attribute_object folders ({example[1]}) with attribute/object "
            f"folders ({example[2]}). Use one kind, with the images directly inside."
        )
