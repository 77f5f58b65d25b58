"""The reader of the `compositional-split-natural` layout of UT-Zappos, C-GQA and MIT-States."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from protoprop.data.labels import SPLITS, LabelRow, Labels, Pair
from protoprop.data.readers.locating import (
    MissingPartError,
    folders_near,
    holds_any,
    list_folder,
    path_prefix,
)
from protoprop.data.readers.paths import resolve_image_paths
from protoprop.data.readers.text import read_text
from protoprop.data.readers.unpickle import as_text, load_pickle
from protoprop.support.errors import InputError
from protoprop.support.wording import counted, short_list

_PAIR_LISTS_FOLDER = "compositional-split-natural"
_METADATA = f"metadata_{_PAIR_LISTS_FOLDER}.t7"
_ZAPPOS_FOLDERS = ("ut-zap50k-images", "ut-zap50k-images-square")
_IMAGE_FOLDERS = ("images", "_images", *_ZAPPOS_FOLDERS)
_LINKS = "utils/download_data.sh of https://github.com/ExplainableML/czsl has the links"
_SPLITS_HINT = (
    "It is in compositional_split_natural.tar.gz (UT-Zappos, MIT-States) or cgqa-updated.zip "
    f"(C-GQA); {_LINKS}."
)
_IMAGES_HINT = (
    "They are in ut-zap50k-images.zip (UT-Zappos), release_dataset.zip (MIT-States) or "
    f"cgqa-updated.zip (C-GQA); {_LINKS}."
)


class _Entry(NamedTuple):
    """This holds one image's row, and its path inside UT-Zappos's own archive or else ""."""

    row: LabelRow
    original_path: str


def is_natural_split(folder: Path) -> bool:
    """Check whether a folder is a part of UT-Zappos, C-GQA or MIT-States.

    Args:
        folder: The folder. Those below it are not searched.

    Returns:
        Whether it holds the split's files, or is named as MIT-States's or UT-Zappos's images are.
    """
    return _holds_split_files(folder) or folder.name in ("release_dataset", *_ZAPPOS_FOLDERS)


def _holds_split_files(folder: Path) -> bool:
    return any(folder.glob(_PAIR_LISTS_FOLDER)) or any(folder.glob(_METADATA))


def read_natural_split(root: Path, name: str) -> Labels:
    """Read UT-Zappos, C-GQA or MIT-States with its published split.

    The published archive of splits holds two benchmarks. The one whose images are present is read.

    Args:
        root: The folder in or a few levels below which the parts of the data set lie.
        name: The data set's name.

    Returns:
        The labels with their split and each split's list of pairs. An image is left out if its
        attribute or split is `NA`, or if its pair is in no list.

    Raises:
        MissingPartError: If the split's files or the images are not found.
        InputError: If a file is damaged, or the folder holds several complete data sets.
    """
    folders = list(folders_near(root))
    if _holds_split_files(root):
        split_folders = [root]
    else:
        split_folders = [folder for folder in folders if _holds_split_files(folder)]

    complete: dict[Path, Labels] = {}
    last_error = MissingPartError(f"{root}: {_METADATA} is missing. {_SPLITS_HINT}")
    for split_folder in split_folders:
        try:
            complete[split_folder] = _read_benchmark(root, name, split_folder, folders)
        except MissingPartError as error:
            last_error = error
    if len(complete) > 1:
        raise InputError(
            f"{root}: holds several data sets ({short_list(folder.name for folder in complete)}). "
            "Name one's folder, or keep each one's archives in a folder of their own."
        )
    if not complete:
        raise last_error
    (labels,) = complete.values()
    return labels


def _read_benchmark(root: Path, name: str, split_folder: Path, folders: list[Path]) -> Labels:
    """Read the split's files in `split_folder`, and look for their images among `folders`."""
    labels = Labels(name, root, [], benchmark=True)
    metadata = split_folder / _METADATA
    pair_lists = {
        split: split_folder / _PAIR_LISTS_FOLDER / f"{split}_pairs.txt" for split in SPLITS
    }
    for path in (*pair_lists.values(), metadata):
        if not path.is_file():
            raise MissingPartError(
                f"{split_folder}: {path.relative_to(split_folder)} is missing. {_SPLITS_HINT}"
            )
    labels.listed = {split: _read_pairs(path) for split, path in pair_lists.items()}
    images = _keep_listed_pairs(_read_metadata(metadata), labels)

    image_folders = [folder for folder in folders if folder.name in _IMAGE_FOLDERS]
    image_folders += [inner for folder in folders for inner in folder.glob("images")]
    # Those beside the split's files are tried first.
    image_folders.sort(key=lambda folder: folder.parent != split_folder)
    training = [entry for entry in images if entry.row.split == "train"]
    if not training:
        raise InputError(f"{metadata}: lists no training image. {_SPLITS_HINT}")

    for folder in image_folders:
        for path_of in (_path_in_either_spelling(folder), lambda entry: entry.original_path):
            training_files = [file for file in map(path_of, training) if file]
            if holds_any(folder, training_files):
                start = path_prefix(folder, labels.root)
                rows = [entry.row._replace(file=path_of(entry)) for entry in images]
                # UT-Zappos's brand "Neil M." is the folder "Neil M" or "Neil M%2E".
                rows = resolve_image_paths(folder, rows, encoding=None, warnings=labels.warnings)
                labels.rows = [row._replace(file=start + row.file) for row in rows]
                return labels
    raise MissingPartError(
        f"{split_folder}: images/ is missing, or holds none of the split's images (such as "
        f"{training[0].row.file}). {_IMAGES_HINT}"
    )


def _read_pairs(path: Path) -> set[Pair]:
    pairs: set[Pair] = set()
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        names = line.split()
        if len(names) == 2:
            pairs.add((names[0], names[1]))
        elif names:
            raise InputError(f"{path}:{number}: write an attribute, a space and an object.")
    if not pairs:
        raise InputError(f"{path}: lists no pair. Download it again. {_SPLITS_HINT}")
    return pairs


def _read_metadata(path: Path) -> list[_Entry]:
    """Read the list of images, without those that have no attribute or no split."""
    records = load_pickle(path)
    images = []
    try:
        for record in records:
            if any(record[key] is None or as_text(record[key]) == "NA" for key in ("attr", "set")):
                continue
            file = as_text(record["image"])
            pair = as_text(record["attr"]), as_text(record["obj"])
            split = as_text(record["set"])
            if split not in SPLITS:
                raise ValueError(f"{file} has the set {split!r}")
            original_path = as_text(record.get("_image", ""))
            images.append(_Entry(LabelRow.from_pair(file, pair, split), original_path))
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path}: not a list of image, attr, obj and set ({error!r}). {_SPLITS_HINT}"
        ) from None
    return images


def _keep_listed_pairs(images: list[_Entry], labels: Labels) -> list[_Entry]:
    """Drop the images whose pair is in no list, and warn where the lists and images disagree."""
    listed_pairs = set().union(*labels.listed.values())
    listed_images = [entry for entry in images if entry.row.pair in listed_pairs]
    dropped = len(images) - len(listed_images)
    if dropped:
        labels.warnings.append(f"Left out {counted(dropped, 'image')} of pairs in no pair list.")
    for split in SPLITS[1:]:
        allowed = labels.listed["train"] | labels.listed[split]
        strays = {entry.row.pair for entry in listed_images if entry.row.split == split} - allowed
        if strays:
            labels.warnings.append(
                f"{split} has images of pairs that {split}_pairs.txt does not list, and they "
                f"count as its pairs: {short_list(' '.join(pair) for pair in sorted(strays))}."
            )
    return listed_images


def _path_in_either_spelling(image_folder: Path) -> Callable[[_Entry], str]:
    """Return a function that gives an entry's path, with its first folder spelt as it is on disk.

    MIT-States has "old car/" as downloaded, and "old_car/" once a script has renamed it.
    """
    names_on_disk = {path.name.replace(" ", "_"): path.name for path in list_folder(image_folder)}

    def path_of(entry: _Entry) -> str:
        folder, slash, rest = entry.row.file.partition("/")
        if not slash:
            return entry.row.file
        return names_on_disk.get(folder.replace(" ", "_"), folder) + slash + rest

    return path_of
