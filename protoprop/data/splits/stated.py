"""A split that the data states outside a split column.

A new one in its place would train on the user's test images. So it is used where it has one
reading, and otherwise becomes the labels' `doubt`.
"""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from protoprop.data.labels import LabelRow, Labels
from protoprop.data.readers.archives import is_archive
from protoprop.data.readers.columns import HOW_TO_CODE, NEW_SPLIT
from protoprop.data.readers.locating import entries
from protoprop.data.readers.names import SPLIT_NAMES, name_words, split_in, splits_in
from protoprop.data.readers.tables import SUFFIXES
from protoprop.data.readers.text import read_text
from protoprop.support.errors import InputError
from protoprop.support.wording import short_list

_TITLES = {"split", "splits", "partition", "fold", "folds", "kfold", "subset"}
_LISTS = (".txt", ".lst")
_MOST_VALUES = 12

# Where a split is stated, and the side of each row.
Statement = tuple[str, list[str]]


def find_stated_split(labels: Labels, given: Path, encoding: str | None) -> None:
    """For labels that have no split. given: the path that they were read from."""
    try:
        beside = _beside(labels, given)
        found = [*_in_columns(labels), *_in_paths(labels.rows)]
        found += _in_lists(labels, beside, encoding)
        if len({tuple(sides) for _, sides in found}) > 1:
            raise InputError(f"{short_list(place for place, _ in found)} state different splits.")
        if not found:
            _refuse_others([path for path in beside if path not in labels.tables], given)
            return
    except InputError as error:
        labels.doubt = (
            f"{labels.name}: {error} A split column settles it. For a new split, give {NEW_SPLIT}."
        )
        return
    place, sides = found[0]
    labels.rows = [row._replace(split=side) for row, side in zip(labels.rows, sides, strict=True)]
    labels.warnings.append(f"The split is that of {place}. For a new one, give {NEW_SPLIT}.")


def _is_split(sides: set[str]) -> bool:
    return "train" in sides and not sides.isdisjoint({"val", "test"})


def _is_held_out(name: str) -> bool:
    """Of a file or folder. `eval` and `gallery` name too much else to count there."""
    return bool(splits_in(name, but="eval evaluation gallery query") - {"train", "unused"})


def _in_columns(labels: Labels) -> Iterator[Statement]:
    for index, title in enumerate(labels.extra_names):
        values = [row.extras[index] for row in labels.rows]
        sides = [SPLIT_NAMES.get(value.lower(), "") for value in values]
        if all(sides) and _is_split(set(sides)):
            yield f"the column {title!r}", sides
        elif _resembles_a_split(title, values, labels.rows):
            raise InputError(
                f"the column {title!r} ({short_list(sorted(set(values)))}) looks like a "
                "split. Use it "
                f"with --column split={title} (in a space file, data.columns: {{split: {title}}}), "
                f"and if it has codes, {HOW_TO_CODE}."
            )


def _resembles_a_split(title: str, values: list[str], rows: list[LabelRow]) -> bool:
    counts = Counter(values)
    if not 1 < len(counts) <= _MOST_VALUES:
        return False
    if name_words(title) & _TITLES or splits_in(title):
        return True
    pairs = Counter(row.pair for row in rows)
    cells = set(zip(values, (row.pair for row in rows), strict=True))
    if len(cells) == len(pairs):  # It only restates the labels.
        return False
    if any(splits_in(value) - {"train"} for value in counts):
        return True
    # Training is the largest side, and has every attribute and object but not every pair.
    [(largest, size)] = counts.most_common(1)
    seen = {pair for value, pair in cells if value == largest}
    whole = all({pair[end] for pair in seen} == {pair[end] for pair in pairs} for end in (0, 1))
    unseen = sum(images for pair, images in pairs.items() if pair not in seen and images > 3)
    coded = {value.removesuffix(".0") for value in counts} == set("012") and size > len(rows) / 2
    return coded or (len(counts) <= 3 and whole and unseen > len(rows) / 10)


def _in_paths(rows: list[LabelRow]) -> Iterator[Statement]:
    """By the first part of each path that names a side: train2017/1.jpg, or test_01.jpg."""
    start = os.path.commonprefix([row.file for row in rows]).rfind("/") + 1  # noqa: RUF071
    parts = [[(name, " ".join(row.pair)) for name in row.file[start:].split("/")] for row in rows]
    sides = [next(filter(None, (split_in(*part) for part in path)), "") for path in parts]
    held_out = [
        row.file
        for row, path in zip(rows, parts, strict=True)
        if any(splits_in(*part) - {"train"} for part in path)
    ]
    one_side = len(held_out) == len(rows) and len(set(sides)) == 1
    if all(sides) and _is_split(set(sides)):
        yield f"the paths, such as {held_out[0]}", sides
    # A random name spells "val" now and then, and names that all say "test" divide nothing.
    elif len(held_out) > max(1, len(rows) / 500) and not one_side:
        odd = f", but {rows[sides.index('')].file} is in none" if "" in sides else ""
        raise InputError(f"paths such as {held_out[0]} look like a split{odd}.")


def _in_lists(labels: Labels, beside: list[Path], encoding: str | None) -> Iterator[Statement]:
    """train.txt, val.txt and test.txt, with an image a line. Without train.txt, the rest trains."""
    lists = [p for p in beside if p.suffix.lower() in _LISTS and splits_in(p.stem)]
    if any(p.stem.lower() == "train" for p in lists):
        lists = [p for p in lists if p.stem.lower() != "trainval"]
    named: dict[str, set[str]] = defaultdict(set)
    for row in labels.rows if lists else ():
        for form in (row.file, posixpath.splitext(row.file)[0]):
            for start in range(len(names := form.split("/"))):
                named["/".join(names[start:])].add(row.file)
    sides: dict[str, str] = {}
    for path in lists:
        lines = [line.strip() for line in read_text(path, encoding=encoding).split("\n")]
        fits = {n: _listed(line, named) for n, line in enumerate(lines, 1) if line[:1] not in "#"}
        side = split_in(path.stem)
        # requirements-dev.txt is no list of images, but test.txt is meant as one.
        if not any(fits.values()) and side in ("val", "test") and len(name_words(path.stem)) == 1:
            raise InputError(f"{path.name} looks like a split, but names none of the images.")
        for number, files in fits.items() if any(fits.values()) else ():
            if not side or len(files) != 1 or sides.setdefault(min(files), side) != side:
                raise InputError(
                    f"{path.name} looks like a split, but its line {number} does not put one image "
                    "in one of train, val and test."
                )
    if not sides:
        return
    rest = "" if "train" in sides.values() else "train"
    stated = [sides.get(row.file, rest) for row in labels.rows]
    place = short_list(path.name for path in lists)
    if "" in stated:
        file = labels.rows[stated.index("")].file
        raise InputError(f"{place} looks like a split, but {file} is in none.")
    if set(stated) != {"train"}:
        yield place, stated


def _listed(line: str, named: dict[str, set[str]]) -> set[str]:
    """The images that a line may mean. A label may follow the path."""
    for text in (line, re.split(r"[\s,;]", line)[0]):
        names = text.strip('"').replace("\\", "/").split("/")
        for start in range(len(names)):
            # A line may have more folders than the image's path, but not other ones.
            files = named.get(end := "/".join(names[start:]), set())
            if files := files & {end} if start else files:
                return files
    return set()


def _beside(labels: Labels, given: Path) -> list[Path]:
    folders = {labels.root, *(table.parent for table in labels.tables)}
    folders |= {given} if given.is_dir() else {given.parent} if is_archive(given) else set()
    found = sorted(path for folder in folders for path in entries(folder))
    homes = [p for p in found if p.name.lower() in ("split", "splits", "meta") and p.is_dir()]
    return found + [path for home in homes for path in entries(home)]


def _refuse_others(beside: list[Path], given: Path) -> None:
    """Tables that state a split and were not given, and the other sides of a training set."""
    tables = [p for p in beside if p.suffix.lower() in (*SUFFIXES, ".json")]
    homes = [path.parent for path in (given, given.parent) if split_in(path.stem) == "train"]
    kin = [p for home in homes for p in entries(home) if p.is_dir() or p.suffix == given.suffix]
    if others := {
        path.name
        for path in (*tables, *kin)
        if path != given and (_is_held_out(path.stem) or name_words(path.stem) & _TITLES)
    }:
        raise InputError(
            f"{short_list(sorted(others))} beside the data looks like a split. To use it, "
            "give that "
            "table, or a folder with a table or folder for each split."
        )
