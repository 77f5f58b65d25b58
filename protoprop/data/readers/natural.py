"""UT-Zappos, C-GQA and MIT-States: the `compositional-split-natural` layout."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from protoprop.data.labels import SPLITS, LabelRow, Labels, Pair
from protoprop.data.readers.locating import MissingError, entries, folders_near, holds_any, prefix
from protoprop.data.readers.paths import relocated
from protoprop.data.readers.text import read_text
from protoprop.data.readers.unpickle import as_text, load_pickle
from protoprop.support.errors import InputError
from protoprop.support.wording import counted, short_list

_LISTS = "compositional-split-natural"
_METADATA = f"metadata_{_LISTS}.t7"
_IMAGE_FOLDERS = ("images", "_images", "ut-zap50k-images", "ut-zap50k-images-square")
_LINKS = "utils/download_data.sh of https://github.com/ExplainableML/czsl has the links"
_SPLITS_PUBLISHED = (
    "It is in compositional_split_natural.tar.gz (UT-Zappos, MIT-States) or cgqa-updated.zip "
    f"(C-GQA); {_LINKS}."
)
_IMAGES_PUBLISHED = (
    "They are in ut-zap50k-images.zip (UT-Zappos), release_dataset.zip (MIT-States) or "
    f"cgqa-updated.zip (C-GQA); {_LINKS}."
)


class _Entry(NamedTuple):
    """original: the image's path inside UT-Zappos's own archive."""

    row: LabelRow
    original: str


def is_natural(folder: Path) -> bool:
    return _is_home(folder) or folder.name in ("release_dataset", *_IMAGE_FOLDERS[2:])


def _is_home(folder: Path) -> bool:
    return any(folder.glob(_LISTS)) or any(folder.glob(_METADATA))


def read_natural(root: Path, name: str) -> Labels:
    """The archive of splits holds two benchmarks: the one whose images are here is meant."""
    folders = list(folders_near(root))
    homes = [root] if _is_home(root) else [folder for folder in folders if _is_home(folder)]
    found: dict[Path, Labels] = {}
    missing = MissingError(f"{root}: {_METADATA} is missing. {_SPLITS_PUBLISHED}")
    for home in homes:
        try:
            found[home] = _read(home, Labels(name, root, [], benchmark=True), folders)
        except MissingError as error:
            missing = error
    if len(found) > 1:
        raise InputError(
            f"{root}: holds several data sets ({short_list(home.name for home in found)}). "
            "Name one's folder, or keep each one's archives in a folder of their own."
        )
    if not found:
        raise missing
    return found.popitem()[1]


def _read(home: Path, labels: Labels, folders: list[Path]) -> Labels:
    lists = {split: home / _LISTS / f"{split}_pairs.txt" for split in SPLITS}
    for source in (*lists.values(), home / _METADATA):
        if not source.is_file():
            raise MissingError(
                f"{home}: {source.relative_to(home)} is missing. {_SPLITS_PUBLISHED}"
            )
    labels.listed = {split: _read_pairs(path) for split, path in lists.items()}
    listed = _keep_listed(_read_metadata(home / _METADATA), labels)
    candidates = [folder for folder in folders if folder.name in _IMAGE_FOLDERS]
    candidates += [images for folder in folders for images in folder.glob("images")]
    candidates.sort(key=lambda folder: folder.parent != home)
    training = [entry for entry in listed if entry.row.split == "train"]
    if not training:
        raise InputError(f"{home / _METADATA}: lists no training image. {_SPLITS_PUBLISHED}")
    for folder in candidates:
        for place in (_either_spelling(folder), lambda entry: entry.original):
            if holds_any(folder, [file for entry in training if (file := place(entry))]):
                start = prefix(folder, labels.root)
                rows = [entry.row._replace(file=place(entry)) for entry in listed]
                # UT-Zappos's brand "Neil M." is the folder "Neil M" or "Neil M%2E".
                rows = relocated(folder, rows, None, labels.warnings)
                labels.rows = [row._replace(file=start + row.file) for row in rows]
                return labels
    raise MissingError(
        f"{home}: images/ is missing, or holds none of the split's images (such as "
        f"{training[0].row.file}). {_IMAGES_PUBLISHED}"
    )


def _read_pairs(path: Path) -> set[Pair]:
    pairs: set[Pair] = set()
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if len(names := line.split()) == 2:
            pairs.add((names[0], names[1]))
        elif names:
            raise InputError(f"{path}:{number}: write an attribute, a space and an object.")
    if not pairs:
        raise InputError(f"{path}: lists no pair. Download it again. {_SPLITS_PUBLISHED}")
    return pairs


def _read_metadata(path: Path) -> list[_Entry]:
    records, found = load_pickle(path), []
    try:
        for record in records:
            if any(record[key] is None or as_text(record[key]) == "NA" for key in ("attr", "set")):
                continue
            file, attr, obj, split = (as_text(record[k]) for k in ("image", "attr", "obj", "set"))
            if split not in SPLITS:
                raise ValueError(f"{file} has the set {split!r}")
            found.append(
                _Entry(LabelRow.of(file, (attr, obj), split), as_text(record.get("_image", "")))
            )
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path}: not a list of image, attr, obj and set ({error!r}). {_SPLITS_PUBLISHED}"
        ) from None
    return found


def _keep_listed(found: list[_Entry], labels: Labels) -> list[_Entry]:
    known = set().union(*labels.listed.values())
    kept = [entry for entry in found if entry.row.pair in known]
    if unlisted := len(found) - len(kept):
        labels.warnings.append(f"Left out {counted(unlisted, 'image')} of pairs in no pair list.")
    for split in SPLITS[1:]:
        allowed = labels.listed["train"] | labels.listed[split]
        if strays := {entry.row.pair for entry in kept if entry.row.split == split} - allowed:
            labels.warnings.append(
                f"{split} has images of pairs that {split}_pairs.txt does not list, and they "
                f"count as its pairs: {short_list(' '.join(pair) for pair in sorted(strays))}."
            )
    return kept


def _either_spelling(images: Path) -> Callable[[_Entry], str]:
    """MIT-States has "old car/" as downloaded, and "old_car/" once a script has renamed it."""
    actual = {path.name.replace(" ", "_"): path.name for path in entries(images)}

    def place(entry: _Entry) -> str:
        folder, slash, rest = entry.row.file.partition("/")
        return actual.get(folder.replace(" ", "_"), folder) + slash + rest if slash else folder

    return place
