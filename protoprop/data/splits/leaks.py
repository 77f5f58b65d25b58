"""Keeping a photograph, and a group, on one side of a split."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from protoprop.data.dataset import Dataset, Split
from protoprop.data.images.scan import ImageInfo, missing_files, scan_images
from protoprop.data.labels import (
    COPIES,
    GROUPS,
    MISSING,
    SPLITS,
    UNSEEN_PAIRS,
    LabelRow,
    Labels,
    label_key,
    label_keys,
    pairs_in,
)
from protoprop.data.splits.duplicates import connected_components, duplicate_ids
from protoprop.data.vocabulary import Vocabulary
from protoprop.settings.data import CopyRule

HOW_TO_LOOSEN = (
    "If groups need not stay together, give --column group=. If distinct images look the same, "
    "give --copies identical (in a space file, data.copies)."
)


def scan_for_duplicates(root: Path, files: Sequence[str], rule: CopyRule) -> list[ImageInfo]:
    """Survey the files, as far as that rule needs to tell their copies."""
    return scan_images(root, files, compare=rule != "identical")


def duplicate_ids_in_splits(
    splits: Sequence[Split], vocabulary: Vocabulary, rule: CopyRule
) -> list[str]:
    """Return for each image of each split a name that its copies share; "" if it is unreadable."""
    findings = [
        found for split in splits for found in scan_for_duplicates(split.root, split.files, rule)
    ]
    labels = [key for split in splits for key in label_keys(vocabulary, split)]
    groups = [group for split in splits for group in split.group_ids or [""] * len(split)]
    return duplicate_ids(findings, duplicate_search_keys(labels, groups), rule)


def duplicate_ids_by_file(labels: Labels) -> dict[str, str]:
    """Return for each file that can be read a name that its copies share."""
    files, keys = [row.file for row in labels.rows], [label_key(row.pairs) for row in labels.rows]
    keys = duplicate_search_keys(keys, [row.group_id for row in labels.rows])
    names = duplicate_ids(
        scan_for_duplicates(labels.root, files, labels.copies), keys, labels.copies
    )
    return {file: name for file, name in zip(files, names, strict=True) if name}


def duplicate_search_keys(labels: Sequence[str], group_ids: Sequence[str]) -> list[str]:
    """Return the labels, made unlike each other for images in groups that span several labels.

    Joining such an image would join its whole group, so it is compared as strictly as labels are.
    """
    keys = list(map(group_key, group_ids))
    spans = Counter(key for key, _ in set(zip(keys, labels, strict=True)) if key)
    return [
        f"{label}\n{key}" if spans[key] > 1 else label
        for label, key in zip(labels, keys, strict=True)
    ]


def group_key(group: str) -> str:
    """Spelt one way: people vary a name's case, and spreadsheets write 017 as 17 or 17.0."""
    return re.sub(r"^0*(\d+)(\.0)?$", r"\1", group.casefold())


def linked_components(images: Sequence[str], group_ids: Sequence[str]) -> list[int]:
    """For each row, a number that it shares with all that a photograph or a group links it to."""
    first: dict[tuple[str, str], int] = {}
    links = [
        (index, first.setdefault((kind, name), index))
        for kind, names in (("image", images), ("group", group_ids))
        for index, name in enumerate(names)
        if name
    ]
    return connected_components(len(images), links)


def without_leaks(labels: Labels, names: Mapping[str, str]) -> Labels:
    """A given split, less the rows that would give away a later side or an unseen pair.

    names: from `duplicate_ids_by_file`.
    """
    rows = list(labels.rows)
    images = [names.get(row.file, row.file) for row in rows]
    for reason, keys in ((COPIES, images), (GROUPS, [group_key(row.group_id) for row in rows])):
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


def _without(
    rows: list[LabelRow], leaks: list[bool], splits: Sequence[str], reason: str
) -> list[LabelRow]:
    return [
        row._replace(split=reason) if leak and row.split in splits else row
        for row, leak in zip(rows, leaks, strict=True)
    ]


def with_clean_test(dataset: Dataset) -> Dataset:
    """`dataset` less the test images that share a photograph or a group with an earlier split.

    `open_dataset` gives none such, but a stored run's split may. The fingerprint changes.
    If the data skips missing images, those that have gone since are left out too.
    """
    test, splits = dataset.test, dataset.splits
    images = duplicate_ids_in_splits(splits, dataset.vocabulary, dataset.copies)
    start = len(images) - len(test)
    met, groups = (
        set(images[:start]) - {""},
        {*dataset.train.group_ids, *dataset.val.group_ids} - {""},
    )
    lost = missing_files(test.root, test.files) if dataset.skips_missing else set()
    own = zip(test.files, images[start:], test.group_ids or [""] * len(test), strict=True)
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
