"""AO-CLEVr's published layout: images/, metadata_pickles/ and objects_metadata.csv."""

import filecmp
from contextlib import suppress
from pathlib import Path
from typing import Any

from protoprop.data.images.decoding import ImageError, decode_rgb
from protoprop.data.labels import SPLITS, LabelRow, Labels, Pair, pairs_in
from protoprop.data.readers.columns import Columns
from protoprop.data.readers.locating import (
    MissingError,
    folders_near,
    holds_any,
    prefix,
    sample_evenly,
)
from protoprop.data.readers.tables import read_table
from protoprop.data.readers.unpickle import as_text, load_pickle
from protoprop.data.splits.unseen_pairs import unseen_percent
from protoprop.settings import DataConfig
from protoprop.support.errors import FieldError, InputError
from protoprop.support.wording import raise_all, short_list

METADATA = "objects_metadata.csv"
_PUBLISHED = "on the Google Drive that https://github.com/NVlabs/causal_comp links to"
_PICKLE = "metadata_ao_clevr__{}_random__comp_seed_{}__seen_seed_{}__train.pkl"
_ANY_PICKLE = _PICKLE.format("*", "*", "*")
_EXTRAS = ("size", "material")
_LISTS = {
    "train": "seen_pairs",
    "val": "unseen_closed_val_pairs",
    "test": "unseen_closed_test_pairs",
}


def is_aoclevr(folder: Path) -> bool:
    return folder.name == "metadata_pickles" or any(
        [*folder.glob(_ANY_PICKLE), *folder.glob(METADATA)]
    )


def read_aoclevr(root: Path, name: str, config: DataConfig) -> Labels:
    code = f"{unseen_percent(config.split)}{config.split_id:02d}"
    folders = list(folders_near(root))
    source = _find_pickle(folders, _PICKLE.format(config.variant, code, config.seen_seed))
    name += f" {config.variant} {code}" + f" seen seed {config.seen_seed}" * bool(config.seen_seed)
    labels = Labels(name, root, [], benchmark=True)
    labels.options = "split", "variant", "split_id", "seen_seed"
    _read_pickle(source, labels)
    _add_extras(labels, [folder / METADATA for folder in folders])
    if len(groups := Columns(config.columns).attributes()) > 1:
        _make_groups(labels, groups)
    elif groups and groups[0].lower() in _EXTRAS:
        labels.warnings.append(f"The attribute is the colour. To add one, name color,{groups[0]}.")
    training = [row.file for row in labels.rows if row.split == "train"]
    images = _find_images(folders, training)
    start = prefix(images, root)
    labels.rows = [row._replace(file=start + row.file) for row in labels.rows]
    labels.native_size = _side(images, training)
    return labels


def _find_pickle(folders: list[Path], wanted: str) -> Path:
    present = [path for folder in folders for path in sorted(folder.glob(_ANY_PICKLE))]
    matches = [path for path in present if path.name == wanted]
    # An archive that is kept beside what it unpacks to gives the same file twice.
    if not all(filecmp.cmp(matches[0], path, shallow=False) for path in matches[1:]):
        places = short_list(str(path.parent) for path in matches)
        raise InputError(f"{folders[0]}: holds several data sets ({places}). Name one of them.")
    if matches:
        return matches[0]
    here = short_list((path.name.removeprefix("metadata_ao_clevr__") for path in present), 8)
    raise MissingError(
        f"{folders[0]}: metadata_pickles/{wanted} is missing. It is in split_metadata_pickles.zip, "
        f"{_PUBLISHED}. Those here (comp_seed_3002 is split 3:7, split_id 2): {here or 'none'}."
    )


def _read_pickle(source: Path, labels: Labels) -> None:
    data = load_pickle(source)
    try:
        for split in SPLITS:
            rows = [
                LabelRow.of(as_text(file).replace("\\", "/"), _pair(pair), split)
                for file, *pair in data[f"{split}_data"]
            ]
            # Only a set has no order of its own.
            labels.rows += sorted(rows) if isinstance(data[f"{split}_data"], set) else rows
            labels.listed[split] = {_pair(pair) for pair in data[_LISTS[split]]}
    except (KeyError, TypeError, ValueError) as error:
        cause = f"no key {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{source}: not an AO-CLEVr split ({cause}). Download it again: it is {_PUBLISHED}."
        ) from None


def _pair(names: Any) -> Pair:
    attribute, obj = map(as_text, names)
    return attribute, obj


def _add_extras(labels: Labels, places: list[Path]) -> None:
    source = next((path for path in places if path.is_file()), None)
    if source is None:
        labels.warnings.append(
            f"{METADATA} is missing, so errors cannot be shown by size and material. "
            f"It is {_PUBLISHED}."
        )
        return
    table = read_table(source, Columns({"image": "image_filename", "split": ""}))
    raise_all(table.faults.messages())
    names = tuple(name for name in _EXTRAS if name in table.header)
    key, columns = table.roles["image"], [table.header.index(name) for name in names]
    extras = {cells[key]: tuple(cells[i] for i in columns) for _, cells in table.records}
    unknown = ("",) * len(names)
    labels.rows = [
        row._replace(extras=extras.get(row.file.rpartition("/")[2], unknown)) for row in labels.rows
    ]
    labels.extra_names = names


def _make_groups(labels: Labels, names: list[str]) -> None:
    """The colour keeps the published split, in which the other groups have no unseen pair."""
    keys = [name.lower().replace("colour", "color") for name in names]
    if "color" not in keys or len(set(keys)) < len(keys) or set(keys) - {"color", *_EXTRAS}:
        raise FieldError(
            "columns",
            f"columns cannot give attribute {', '.join(names)} in AO-CLEVr. "
            "Name color and material, size or both, each once.",
        )
    if lacking := set(keys) - {"color", *labels.extra_names}:
        raise InputError(
            f"{labels.root}: no {METADATA} gives the {min(lacking)}. It is {_PUBLISHED}."
        )
    rest = tuple(name for name in labels.extra_names if name not in keys)

    def grouped(row: LabelRow) -> LabelRow:
        cells = dict(zip(labels.extra_names, row.extras, strict=True), color=row.pair[0])
        pairs = ((cells[k], row.object, name) for k, name in zip(keys, names, strict=True))
        extras = tuple(cells[name] for name in rest)
        return row._replace(pairs=tuple(pair for pair in pairs if pair[0]), extras=extras)

    colour = names[keys.index("color")]
    labels.listed = {side: {(*p, colour) for p in own} for side, own in labels.listed.items()}
    labels.rows = list(map(grouped, labels.rows))
    labels.listed["train"] |= {p for p in pairs_in(labels.rows, "train") if p[2] != colour}
    labels.attribute_columns, labels.extra_names = tuple(names), rest


def _find_images(folders: list[Path], training: list[str]) -> Path:
    for folder in sorted(folders, key=lambda folder: folder.name != "images"):
        if holds_any(folder, training):
            return folder
    raise MissingError(
        f"{folders[0]}: images/ is missing, or holds none of the split's images "
        f"({short_list(training, 1)}). They are in aoclevr_images.zip, {_PUBLISHED}."
    )


def _side(folder: Path, training: list[str]) -> int | None:
    for file in sample_evenly(training):
        with suppress(ImageError):  # The check names it, along with all the others.
            return max(decode_rgb(folder / file).size)
    return None
