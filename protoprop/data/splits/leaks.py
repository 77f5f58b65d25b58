"""Keeping a photograph, and a group, on one side of a split."""

import gzip
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from protoprop.data.dataset import Dataset, Split
from protoprop.data.images.likeness import alike
from protoprop.data.images.survey import Finding, gone, recall, remember, short_hash, survey
from protoprop.data.labels import (
    COPIES,
    GROUPS,
    MISSING,
    SPLITS,
    UNSEEN_PAIRS,
    Labels,
    Row,
    pairs_in,
)
from protoprop.support.errors import InputError
from protoprop.support.files import replacing

_MARKS_FORMAT = 1
HOW_TO_LOOSEN = (
    "If groups need not stay together, give --column group=. If distinct images look the same, "
    "give --copies identical (in a space file, data.copies)."
)


def photographs(places: Iterable[tuple[Path, Sequence[str]]], compare: bool) -> list[str]:
    """For each file of each folder, a name that its copies share, or "" if it cannot be read.

    compare: whether re-saved and resized copies count, beside identical files.
    """
    return _named([found for place in places for found in survey(*place, compare=compare)], compare)


def _named(findings: Sequence[Finding], compare: bool) -> list[str]:
    looks = sorted({finding.likeness for finding in findings if compare and finding.likeness})
    memory = f"copies-{short_hash(looks)}.json.gz"
    leaders = recall(memory) if looks else []
    if leaders is None:
        remember(memory, leaders := _components(len(looks), alike(looks)))
    names: dict[str | None, str] = dict(zip(looks, map(str, leaders), strict=True))
    return [names.get(finding.likeness, finding.digest) for finding in findings]


def photographs_of(labels: Labels) -> dict[str, str]:
    """For each file that can be read, a name that its copies share."""
    files = [row.file for row in labels.rows]
    names = photographs([(labels.root, files)], labels.compares)
    return {file: name for file, name in zip(files, names, strict=True) if name}


def group_key(group: str) -> str:
    """Spelt one way: people vary a name's case, and spreadsheets write 017 as 17 or 17.0."""
    return re.sub(r"^0*(\d+)(\.0)?$", r"\1", group.casefold())


def ties(images: Sequence[str], groups: Sequence[str]) -> list[int]:
    """For each row, a number that it shares with all that a photograph or a group links it to."""
    first: dict[tuple[str, str], int] = {}
    links = [
        (index, first.setdefault((kind, name), index))
        for kind, names in (("image", images), ("group", groups))
        for index, name in enumerate(names)
        if name
    ]
    return _components(len(images), links)


def _components(count: int, links: Iterable[tuple[int, int]]) -> list[int]:
    from scipy.sparse import coo_array, csgraph

    ends = np.array(list(links), dtype=np.int64).reshape(-1, 2).T
    graph = coo_array((np.ones(ends.shape[1]), ends), shape=(count, count))
    return csgraph.connected_components(graph, directed=False)[1].tolist()


def separated(labels: Labels, names: Mapping[str, str]) -> Labels:
    """A given split, less the rows that would give away a later side or an unseen pair.

    names: from `photographs_of`.
    """
    rows = list(labels.rows)
    images = [names.get(row.file, row.file) for row in rows]
    for reason, keys in ((COPIES, images), (GROUPS, [group_key(row.group) for row in rows])):
        for side, earlier in (("test", SPLITS[:2]), ("val", SPLITS[:1])):
            held = {key for key, row in zip(keys, rows, strict=True) if key and row.split == side}
            rows = _without(rows, [key in held for key in keys], earlier, reason)
    while True:  # Leaving out a pair's last training image makes it unseen too.
        seen = labels.listed.get("train") or pairs_in(rows, "train")
        shown = {i for i, row in zip(images, rows, strict=True) if not seen.issuperset(row.pairs)}
        kept = _without(rows, [image in shown for image in images], SPLITS[:1], UNSEEN_PAIRS)
        if kept == rows:
            return replace(labels, rows=rows)
        rows = kept


def _without(rows: list[Row], leaks: list[bool], sides: Sequence[str], reason: str) -> list[Row]:
    return [
        row._replace(split=reason) if leak and row.split in sides else row
        for row, leak in zip(rows, leaks, strict=True)
    ]


def met_in(dataset: Dataset, root: Path, files: Sequence[str]) -> list[str]:
    """For each file, the first split of `dataset` that holds it or a copy of it, or ""."""
    places = [(split.root, split.files) for split in dataset.splits] + [(root, files)]
    names = photographs(places, dataset.compares)
    sides = [split.name for split in dataset.splits for _ in split.files]
    first = dict(reversed(list(zip(names, sides, strict=False)))) | {"": ""}
    return [first.get(name, "") for name in names[len(sides) :]]


def write_marks(split: Split, path: Path) -> None:
    """Stores what its images can be known by, wherever they and their copies are."""
    marks = [(f.digest, f.likeness) for f in survey(split.root, split.files, compare=True)]
    with replacing(path) as scratch:
        content = json.dumps({"format": _MARKS_FORMAT, "images": marks})
        scratch.write_bytes(gzip.compress(content.encode(), mtime=0))


def marked(path: Path, root: Path, files: Sequence[str], compare: bool) -> list[bool]:
    """For each file, whether it is one that `write_marks` stored, or a copy of one."""
    try:
        marks = json.loads(gzip.decompress(path.read_bytes()))["images"]
        known = [Finding(digest=digest, likeness=likeness) for digest, likeness in marks]
    except (OSError, EOFError, ValueError, LookupError, TypeError, zlib.error):
        raise InputError(
            f"{path}: is missing or damaged, so the model's training images cannot be kept out of "
            "its scores. Copy it again, or run refit again."
        ) from None
    names = _named([*known, *survey(root, files, compare=compare)], compare)
    trained = set(names[: len(known)])
    return [name in trained for name in names[len(known) :]]


def with_clean_test(dataset: Dataset) -> Dataset:
    """`dataset` less the test images that share a photograph or a group with an earlier split.

    `open_dataset` gives none such, but a stored run's split may. The fingerprint changes.
    If the data skips missing images, those that have gone since are left out too.
    """
    test, splits = dataset.test, dataset.splits
    images = photographs([(split.root, split.files) for split in splits], dataset.compares)
    start = len(images) - len(test)
    met, groups = set(images[:start]) - {""}, {*dataset.train.groups, *dataset.val.groups} - {""}
    lost = gone(test.root, test.files) if dataset.skips_missing else set()
    own = zip(test.files, images[start:], test.groups or [""] * len(test), strict=True)
    reasons = [
        MISSING if file in lost else "test" if image in met or group in groups else ""
        for file, image, group in own
    ]
    keep = [not reason for reason in reasons]
    if all(keep):
        return dataset
    clean = replace(test.select("test", np.array(keep)), within=None)
    left_out = Counter(dataset.left_out) + Counter(filter(None, reasons))
    return replace(dataset, test=clean, left_out=dict(left_out))
