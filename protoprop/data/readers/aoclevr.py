"""The reader of AO-CLEVr's published layout: images/, metadata_pickles/, objects_metadata.csv."""

import filecmp
from contextlib import suppress
from pathlib import Path
from typing import Any

from protoprop.data.images.decoding import ImageError, decode_rgb
from protoprop.data.labels import SPLITS, LabelRow, Labels, Pair, pairs_in
from protoprop.data.readers.columns import ColumnMapping
from protoprop.data.readers.locating import (
    MissingPartError,
    folders_near,
    holds_any,
    path_prefix,
    sample_evenly,
)
from protoprop.data.readers.tables import read_table
from protoprop.data.readers.unpickle import as_text, load_pickle
from protoprop.data.splits.unseen_pairs import unseen_percent
from protoprop.settings import DataConfig
from protoprop.support.errors import FieldError, InputError
from protoprop.support.wording import raise_if_any, short_list

METADATA = "objects_metadata.csv"
_WHERE = "on the Google Drive that https://github.com/NVlabs/causal_comp links to"
_PICKLE_NAME = "metadata_ao_clevr__{}_random__comp_seed_{}__seen_seed_{}__train.pkl"
_PICKLE_GLOB = _PICKLE_NAME.format("*", "*", "*")
_EXTRA_COLUMNS = ("size", "material")
_PAIR_LIST_KEYS = {
    "train": "seen_pairs",
    "val": "unseen_closed_val_pairs",
    "test": "unseen_closed_test_pairs",
}


def is_aoclevr(folder: Path) -> bool:
    """Check whether a folder is a part of AO-CLEVr.

    Args:
        folder: The folder. Those below it are not searched.

    Returns:
        Whether it is named `metadata_pickles`, or holds a split's pickle or the metadata table.
    """
    if folder.name == "metadata_pickles":
        return True
    return any(folder.glob(_PICKLE_GLOB)) or any(folder.glob(METADATA))


def read_aoclevr(root: Path, name: str, config: DataConfig) -> Labels:
    """Read one of AO-CLEVr's published splits.

    Args:
        root: The folder in or a few levels below which the parts of the data set lie.
        name: The data set's name, to which the split's variant and number are appended.
        config: Its `split`, `variant`, `split_id` and `seen_seed` choose the split. Its `columns`
            may make the size and the material into attribute columns beside the colour.

    Returns:
        The labels with their split. A size or material that is no attribute is an extra label.

    Raises:
        MissingPartError: If the split's pickle or the images are not found.
        InputError: If a file is damaged, or the folder holds several data sets.
    """
    comp_seed = f"{unseen_percent(config.split)}{config.split_id:02d}"
    folders = list(folders_near(root))
    pickle_name = _PICKLE_NAME.format(config.variant, comp_seed, config.seen_seed)
    pickle_path = _find_pickle(folders, pickle_name)
    name += f" {config.variant} {comp_seed}"
    if config.seen_seed:
        name += f" seen seed {config.seen_seed}"
    labels = Labels(name, root, [], benchmark=True)
    labels.config_keys = "split", "variant", "split_id", "seen_seed"
    _add_rows_from_pickle(labels, pickle_path)
    _add_size_and_material(labels, [folder / METADATA for folder in folders])

    column_names = ColumnMapping(config.columns).attribute_names()
    if len(column_names) > 1:
        _make_attribute_columns(labels, column_names)
    elif column_names and column_names[0].lower() in _EXTRA_COLUMNS:
        labels.warnings.append(
            f"The attribute is the colour. To add one, name color,{column_names[0]}."
        )

    training_files = [row.file for row in labels.rows if row.split == "train"]
    image_folder = _find_image_folder(folders, training_files)
    image_prefix = path_prefix(image_folder, root)
    labels.rows = [row._replace(file=image_prefix + row.file) for row in labels.rows]
    labels.native_size = _image_size(image_folder, training_files)
    return labels


def _find_pickle(folders: list[Path], file_name: str) -> Path:
    pickles = [path for folder in folders for path in sorted(folder.glob(_PICKLE_GLOB))]
    matches = [path for path in pickles if path.name == file_name]
    # An archive that is kept beside what it unpacks to gives the same file twice.
    if not all(filecmp.cmp(matches[0], path, shallow=False) for path in matches[1:]):
        parents = short_list(str(path.parent) for path in matches)
        raise InputError(f"{folders[0]}: holds several data sets ({parents}). Name one of them.")
    if matches:
        return matches[0]
    present = short_list((path.name.removeprefix("metadata_ao_clevr__") for path in pickles), 8)
    raise MissingPartError(
        f"{folders[0]}: metadata_pickles/{file_name} is missing. It is in "
        f"split_metadata_pickles.zip, {_WHERE}. "
        f"Those here (comp_seed_3002 is split 3:7, split_id 2): {present or 'none'}."
    )


def _add_rows_from_pickle(labels: Labels, path: Path) -> None:
    """Fill in the rows, and each split's list of pairs."""
    content = load_pickle(path)
    try:
        for split in SPLITS:
            records = content[f"{split}_data"]
            rows = [
                LabelRow.from_pair(as_text(file).replace("\\", "/"), _as_pair(pair), split)
                for file, *pair in records
            ]
            # A list's order is kept, but a set has none.
            labels.rows += sorted(rows) if isinstance(records, set) else rows
            labels.listed[split] = {_as_pair(pair) for pair in content[_PAIR_LIST_KEYS[split]]}
    except (KeyError, TypeError, ValueError) as error:
        cause = f"no key {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{path}: not an AO-CLEVr split ({cause}). Download it again: it is {_WHERE}."
        ) from None


def _as_pair(names: Any) -> Pair:
    attribute, obj = map(as_text, names)
    return attribute, obj


def _add_size_and_material(labels: Labels, candidates: list[Path]) -> None:
    """Give the rows extra labels from the first of the candidate tables that exists, or warn."""
    table_path = next((path for path in candidates if path.is_file()), None)
    if table_path is None:
        labels.warnings.append(
            f"{METADATA} is missing, so errors cannot be shown by size and material. "
            f"It is {_WHERE}."
        )
        return
    table = read_table(table_path, ColumnMapping({"image": "image_filename", "split": ""}))
    raise_if_any(table.errors.messages())
    names = tuple(name for name in _EXTRA_COLUMNS if name in table.header)
    image_index = table.roles["image"]
    extra_indices = [table.header.index(name) for name in names]
    extras_by_file = {
        cells[image_index]: tuple(cells[index] for index in extra_indices)
        for _, cells in table.records
    }
    blanks = ("",) * len(names)
    labels.rows = [
        row._replace(extras=extras_by_file.get(row.file.rpartition("/")[2], blanks))
        for row in labels.rows
    ]
    labels.extra_names = names


def _make_attribute_columns(labels: Labels, names: list[str]) -> None:
    """Turn the colour and the named extra labels into attribute columns.

    The colour keeps the published split, in which the other columns have no unseen pair.
    """
    keys = [name.lower().replace("colour", "color") for name in names]
    has_repeats = len(set(keys)) < len(keys)
    if "color" not in keys or has_repeats or set(keys) - {"color", *_EXTRA_COLUMNS}:
        raise FieldError(
            "columns",
            f"columns cannot give attribute {', '.join(names)} in AO-CLEVr. "
            "Name color and material, size or both, each once.",
        )
    unavailable = set(keys) - {"color", *labels.extra_names}
    if unavailable:
        raise InputError(
            f"{labels.root}: no {METADATA} gives the {min(unavailable)}. It is {_WHERE}."
        )
    remaining_extras = tuple(name for name in labels.extra_names if name not in keys)

    def with_all_pairs(row: LabelRow) -> LabelRow:
        cells = dict(zip(labels.extra_names, row.extras, strict=True), color=row.pair[0])
        pairs = tuple(
            (cells[key], row.object, name)
            for key, name in zip(keys, names, strict=True)
            if cells[key]
        )
        return row._replace(pairs=pairs, extras=tuple(cells[name] for name in remaining_extras))

    colour_column = names[keys.index("color")]
    labels.listed = {
        split: {(*pair, colour_column) for pair in pairs} for split, pairs in labels.listed.items()
    }
    labels.rows = [with_all_pairs(row) for row in labels.rows]
    training_pairs = pairs_in(labels.rows, "train")
    labels.listed["train"] |= {pair for pair in training_pairs if pair[2] != colour_column}
    labels.attribute_columns = tuple(names)
    labels.extra_names = remaining_extras


def _find_image_folder(folders: list[Path], training_files: list[str]) -> Path:
    """Return the first folder that holds training images, trying those named `images` first."""
    for folder in sorted(folders, key=lambda folder: folder.name != "images"):
        if holds_any(folder, training_files):
            return folder
    raise MissingPartError(
        f"{folders[0]}: images/ is missing, or holds none of the split's images "
        f"({short_list(training_files, 1)}). They are in aoclevr_images.zip, {_WHERE}."
    )


def _image_size(folder: Path, training_files: list[str]) -> int | None:
    """Return the longer edge in pixels of one training image, or None if none can be read."""
    for file in sample_evenly(training_files):
        with suppress(ImageError):  # The data check reports it later, along with all the others.
            return max(decode_rgb(folder / file).size)
    return None
