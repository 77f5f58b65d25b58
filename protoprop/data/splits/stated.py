"""Finding a split that the data states somewhere other than in a split column.

A new split in its place would train on the user's test images. So a stated split is used if it has
only one reading, and otherwise the reason why it is unclear is recorded in `Labels.split_error`.
"""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from protoprop.data.labels import LabelRow, Labels
from protoprop.data.readers.archives import is_archive
from protoprop.data.readers.columns import CODES_HINT, NEW_SPLIT_HINT
from protoprop.data.readers.locating import list_folder
from protoprop.data.readers.names import (
    SPLIT_NAMES,
    split_named_in,
    splits_mentioned_in,
    words_in_name,
)
from protoprop.data.readers.tables import TABLE_SUFFIXES
from protoprop.data.readers.text import read_text
from protoprop.support.errors import InputError
from protoprop.support.wording import short_list

# A column or file with one of these words in its name probably states a split.
_SPLIT_KEYWORDS = {"split", "splits", "partition", "fold", "folds", "kfold", "subset"}
_IMAGE_LIST_SUFFIXES = (".txt", ".lst")
_MAX_SPLIT_VALUES = 12  # A column with more distinct values is not taken for a split.

# This holds where a split is stated, in words for a message, and the split of each row.
_StatedSplit = tuple[str, list[str]]


def find_stated_split(labels: Labels, given: Path, encoding: str | None) -> None:
    """Look for a split in the extra columns, in the image paths and in lists such as `test.txt`.

    If there is exactly one, the rows get it, and a warning says where it came from. If something
    looks like a split but is unclear, nothing is raised, and `labels.split_error` gets the error.

    Args:
        labels: Data that has no split yet. It is changed in place.
        given: The path that the user gave for the data.
        encoding: The encoding of any lists of images, or None for Unicode.
    """
    try:
        nearby = _paths_near_data(labels, given)
        stated = [
            *_stated_in_columns(labels),
            *_stated_in_paths(labels.rows),
            *_stated_in_lists(labels, nearby, encoding),
        ]
        if len({tuple(splits) for _, splits in stated}) > 1:
            sources = short_list(source for source, _ in stated)
            raise InputError(f"{sources} state different splits.")
        if not stated:
            _refuse_unread_splits([path for path in nearby if path not in labels.tables], given)
            return
    except InputError as error:
        labels.split_error = (
            f"{labels.name}: {error} A split column settles it. "
            f"For a new split, give {NEW_SPLIT_HINT}."
        )
        return
    source, splits = stated[0]
    labels.rows = [
        row._replace(split=split) for row, split in zip(labels.rows, splits, strict=True)
    ]
    labels.warnings.append(f"The split is that of {source}. For a new one, give {NEW_SPLIT_HINT}.")


def _is_complete_split(splits: list[str]) -> bool:
    """Return whether every row has a split, with some in training and some held out."""
    return all(splits) and "train" in splits and ("val" in splits or "test" in splits)


def _names_held_out_split(name: str) -> bool:
    """Return whether the name of a file or folder suggests validation or test data."""
    # Words such as `eval` and `gallery` name too many other things to count here.
    return bool(
        splits_mentioned_in(name, ignoring="eval evaluation gallery query") - {"train", "unused"}
    )


def _stated_in_columns(labels: Labels) -> Iterator[_StatedSplit]:
    """Yield each extra column that holds only split names, and refuse one that resembles them."""
    for index, header in enumerate(labels.extra_names):
        values = [row.extras[index] for row in labels.rows]
        splits = [SPLIT_NAMES.get(value.lower(), "") for value in values]
        if _is_complete_split(splits):
            yield f"the column {header!r}", splits
        elif _resembles_a_split(header, values, labels.rows):
            raise InputError(
                f"the column {header!r} ({short_list(sorted(set(values)))}) looks like a split. "
                f"Use it with --column split={header} (in a space file, data.columns: "
                f"{{split: {header}}}), and if it has codes, {CODES_HINT}."
            )


def _resembles_a_split(header: str, values: list[str], rows: list[LabelRow]) -> bool:
    """Return whether a column's header, its values or the way it divides the pairs suggest one."""
    value_counts = Counter(values)
    if not 1 < len(value_counts) <= _MAX_SPLIT_VALUES:
        return False
    if words_in_name(header) & _SPLIT_KEYWORDS or splits_mentioned_in(header):
        return True
    pair_counts = Counter(row.pair for row in rows)
    combinations = set(zip(values, (row.pair for row in rows), strict=True))
    if len(combinations) == len(pair_counts):  # The column only restates the labels.
        return False
    if any(splits_mentioned_in(value) - {"train"} for value in value_counts):
        return True
    # Training is the largest split, and has every attribute and object but not every pair.
    [(commonest_value, commonest_count)] = value_counts.most_common(1)
    codes = {value.removesuffix(".0") for value in value_counts}
    if codes == {"0", "1", "2"} and commonest_count > len(rows) / 2:
        return True
    seen = {pair for value, pair in combinations if value == commonest_value}
    has_every_attribute = {pair[0] for pair in seen} == {pair[0] for pair in pair_counts}
    has_every_object = {pair[1] for pair in seen} == {pair[1] for pair in pair_counts}
    unseen_images = sum(
        count for pair, count in pair_counts.items() if pair not in seen and count > 3
    )
    return (
        len(value_counts) <= 3
        and has_every_attribute
        and has_every_object
        and unseen_images > len(rows) / 10
    )


def _stated_in_paths(rows: list[LabelRow]) -> Iterator[_StatedSplit]:
    """Yield the split that paths such as train2017/1.jpg or test_01.jpg state, if they state one.

    The first part of a path that names a split decides. A row's own labels name none.
    """
    start = os.path.commonprefix([row.file for row in rows]).rfind("/") + 1  # noqa: RUF071
    splits = []
    held_out_files = []
    for row in rows:
        parts = row.file[start:].split("/")
        label_text = " ".join(row.pair)
        splits.append(next(filter(None, (split_named_in(part, label_text) for part in parts)), ""))
        if any(splits_mentioned_in(part, label_text) - {"train"} for part in parts):
            held_out_files.append(row.file)
    all_in_one_split = len(held_out_files) == len(rows) and len(set(splits)) == 1
    if _is_complete_split(splits):
        yield f"the paths, such as {held_out_files[0]}", splits
    # A random name spells "val" now and then, and names that all say "test" divide nothing.
    elif len(held_out_files) > max(1, len(rows) / 500) and not all_in_one_split:
        exception = f", but {rows[splits.index('')].file} is in none" if "" in splits else ""
        raise InputError(f"paths such as {held_out_files[0]} look like a split{exception}.")


def _stated_in_lists(
    labels: Labels, nearby: list[Path], encoding: str | None
) -> Iterator[_StatedSplit]:
    """Yield the split that train.txt, val.txt and test.txt state with an image on each line.

    If there is no train.txt, the images that are in no list are for training.
    """
    image_lists = [
        path
        for path in nearby
        if path.suffix.lower() in _IMAGE_LIST_SUFFIXES and splits_mentioned_in(path.stem)
    ]
    if not image_lists:
        return
    if any(path.stem.lower() == "train" for path in image_lists):
        image_lists = [path for path in image_lists if path.stem.lower() != "trainval"]
    files_by_ending = _index_by_path_ending(labels.rows)
    split_of_file: dict[str, str] = {}
    for path in image_lists:
        lines = [line.strip() for line in read_text(path, encoding=encoding).split("\n")]
        files_by_line = {
            number: _files_named_by(line, files_by_ending)
            for number, line in enumerate(lines, start=1)
            if line and not line.startswith("#")
        }
        split = split_named_in(path.stem)
        if not any(files_by_line.values()):
            # requirements-dev.txt is no list of images, but test.txt is meant as one.
            if split in ("val", "test") and len(words_in_name(path.stem)) == 1:
                raise InputError(f"{path.name} looks like a split, but names none of the images.")
            continue
        for number, files in files_by_line.items():
            if not split or len(files) != 1 or split_of_file.setdefault(min(files), split) != split:
                raise InputError(
                    f"{path.name} looks like a split, but its line {number} does not put one image "
                    "in one of train, val and test."
                )
    if not split_of_file:
        return
    split_of_unlisted = "" if "train" in split_of_file.values() else "train"
    splits = [split_of_file.get(row.file, split_of_unlisted) for row in labels.rows]
    source = short_list(path.name for path in image_lists)
    if "" in splits:
        file = labels.rows[splits.index("")].file
        raise InputError(f"{source} looks like a split, but {file} is in none.")
    if set(splits) != {"train"}:
        yield source, splits


def _index_by_path_ending(rows: list[LabelRow]) -> dict[str, set[str]]:
    """Index the rows' files by each ending of their paths, such as a/b.jpg, b.jpg, a/b and b."""
    files_by_ending: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        for path in (row.file, posixpath.splitext(row.file)[0]):
            parts = path.split("/")
            for start in range(len(parts)):
                files_by_ending["/".join(parts[start:])].add(row.file)
    return files_by_ending


def _files_named_by(line: str, files_by_ending: dict[str, set[str]]) -> set[str]:
    """Return the image files that a line of a list may mean. A label may follow the path."""
    for text in (line, re.split(r"[\s,;]", line)[0]):
        parts = text.strip('"').replace("\\", "/").split("/")
        for start in range(len(parts)):
            ending = "/".join(parts[start:])
            files = files_by_ending.get(ending, set())
            if start > 0:
                # A line may have more folders than the image's path, but not other ones.
                files = files & {ending}
            if files:
                return files
    return set()


def _paths_near_data(labels: Labels, given: Path) -> list[Path]:
    """Return what lies beside the images, tables or archive, or in a folder such as `splits`."""
    folders = {labels.root, *(table.parent for table in labels.tables)}
    if given.is_dir():
        folders.add(given)
    elif is_archive(given):
        folders.add(given.parent)
    paths = sorted(path for folder in folders for path in list_folder(folder))
    split_folders = [
        path for path in paths if path.name.lower() in ("split", "splits", "meta") and path.is_dir()
    ]
    return paths + [path for folder in split_folders for path in list_folder(folder)]


def _refuse_unread_splits(nearby: list[Path], given: Path) -> None:
    """Raise if a nearby table seems to state a split, or training data has test data beside it."""
    suspects = [path for path in nearby if path.suffix.lower() in (*TABLE_SUFFIXES, ".json")]
    for data_path in (given, given.parent):
        if split_named_in(data_path.stem) == "train":
            siblings = list_folder(data_path.parent)
            suspects += [path for path in siblings if path.is_dir() or path.suffix == given.suffix]
    names = {
        path.name
        for path in suspects
        if path != given
        and (_names_held_out_split(path.stem) or words_in_name(path.stem) & _SPLIT_KEYWORDS)
    }
    if names:
        raise InputError(
            f"{short_list(sorted(names))} beside the data looks like a split. To use it, give that "
            "table, or a folder with a table or folder for each split."
        )
