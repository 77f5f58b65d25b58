"""Preventing leaks between splits, by keeping duplicate images and each `group` in one split."""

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
    UNSEEN_PAIRS,
    LabelRow,
    Labels,
    label_key,
    label_keys,
    pairs_in,
)
from protoprop.data.splits.duplicates import connected_components, duplicate_ids
from protoprop.data.vocabulary import Vocabulary
from protoprop.settings.data import DuplicateRule

HOW_TO_RELAX_GROUPING = (
    "If groups need not stay together, give --column group=. If distinct images look the same, "
    "give --copies identical (in a space file, data.copies)."
)


def scan_for_duplicates(root: Path, files: Sequence[str], rule: DuplicateRule) -> list[ImageInfo]:
    """Scan image files for what `duplicate_ids` needs to know about them.

    Args:
        root: The folder that the files are relative to.
        files: The files' paths.
        rule: The value of `data.copies`.

    Returns:
        Each file's checksum and, unless the rule is "identical", its perceptual signature.
    """
    return scan_images(root, files, compare=rule != "identical")


def duplicate_ids_in_splits(
    splits: Sequence[Split], vocabulary: Vocabulary, rule: DuplicateRule
) -> list[str]:
    """Find the duplicates among the images of some splits, both within and across them.

    Args:
        splits: The splits.
        vocabulary: The vocabulary that their labels index.
        rule: The value of `data.copies`.

    Returns:
        For each image, one split after the other, an id that it shares with its duplicates. An
        image that cannot be read has "".
    """
    infos = [
        info for split in splits for info in scan_for_duplicates(split.root, split.files, rule)
    ]
    labels = [key for split in splits for key in label_keys(vocabulary, split)]
    groups = [group for split in splits for group in group_ids_of(split)]
    return duplicate_ids(infos, duplicate_search_keys(labels, groups), rule)


def duplicate_ids_by_file(labels: Labels) -> dict[str, str]:
    """Find the duplicates among all of a data set's images, by the rule `labels.copies`.

    Args:
        labels: The data, which need not have a split.

    Returns:
        For each file that can be read, an id that it shares with its duplicates.
    """
    files = [row.file for row in labels.rows]
    keys = duplicate_search_keys(
        [label_key(row.pairs) for row in labels.rows], [row.group_id for row in labels.rows]
    )
    infos = scan_for_duplicates(labels.root, files, labels.copies)
    ids = duplicate_ids(infos, keys, labels.copies)
    return {file: image_id for file, image_id in zip(files, ids, strict=True) if image_id}


def duplicate_search_keys(labels: Sequence[str], group_ids: Sequence[str]) -> list[str]:
    """Return the keys within which `duplicate_ids` looks for loose near-duplicates.

    Joining an image whose group spans several labels would join that whole group. So it is compared
    with other groups' images as strictly as if it had another label.

    Args:
        labels: Each image's `label_key`.
        group_ids: Each image's value in the `group` column, or "".

    Returns:
        Each image's label, with its group appended if that group spans several labels.
    """
    groups = list(map(group_key, group_ids))
    labels_per_group = Counter(group for group, _ in set(zip(groups, labels, strict=True)) if group)
    return [
        f"{label}\n{group}" if labels_per_group[group] > 1 else label
        for label, group in zip(labels, groups, strict=True)
    ]


def group_key(group: str) -> str:
    """Normalise a group id, as people vary its case, and spreadsheets write 017 as 17 or 17.0.

    Args:
        group: A value in the `group` column.

    Returns:
        The value casefolded and, if it is a whole number, without leading zeros or a final ".0".
    """
    return re.sub(r"^0*(\d+)(\.0)?$", r"\1", group.casefold())


def group_ids_of(split: Split) -> tuple[str, ...]:
    """Return a group id for each of a split's images, even if the split has no groups.

    Args:
        split: The split.

    Returns:
        Its `group_ids` as they are spelt, or "" for each image if it has none.
    """
    return split.group_ids or ("",) * len(split)


def linked_components(images: Sequence[str], group_ids: Sequence[str]) -> list[int]:
    """Find the sets of rows that are connected through duplicate images or through groups.

    Args:
        images: Each row's duplicate id. An id of "" connects nothing.
        group_ids: Each row's `group_key`, or "" if it has no group. It may be empty if none has.

    Returns:
        For each row, a number that it shares with all rows that it is connected to.
    """
    first_row_with: dict[tuple[str, str], int] = {}
    links = []
    for kind, names in (("image", images), ("group", group_ids)):
        for index, name in enumerate(names):
            if name:
                links.append((index, first_row_with.setdefault((kind, name), index)))
    return connected_components(len(images), links)


def without_leaks(labels: Labels, ids_by_file: Mapping[str, str]) -> Labels:
    """Leave out the training and validation rows that would give away a later split or unseen pair.

    A row leaks if a later split has a duplicate of its image, or has its group. A training row also
    leaks if any row gives its image, or a duplicate, an unseen pair. Test rows are never left out.

    Args:
        labels: Data with a split. It is not changed.
        ids_by_file: The result of `duplicate_ids_by_file`.

    Returns:
        A copy in which such rows have `COPIES`, `GROUPS` or `UNSEEN_PAIRS` as their split.
    """
    rows = list(labels.rows)
    images = [ids_by_file.get(row.file, row.file) for row in rows]
    groups = [group_key(row.group_id) for row in rows]
    for reason, keys in ((COPIES, images), (GROUPS, groups)):
        for later, earlier in (("test", ("train", "val")), ("val", ("train",))):
            later_keys = {
                key for key, row in zip(keys, rows, strict=True) if key and row.split == later
            }
            rows = _leave_out(rows, [key in later_keys for key in keys], earlier, reason)
    while True:  # Leaving out a pair's last training image makes that pair unseen too.
        seen = labels.listed.get("train") or pairs_in(rows, "train")
        images_with_unseen = {
            image for image, row in zip(images, rows, strict=True) if not seen.issuperset(row.pairs)
        }
        leaks = [image in images_with_unseen for image in images]
        updated = _leave_out(rows, leaks, ("train",), UNSEEN_PAIRS)
        if updated == rows:
            return replace(labels, rows=rows)
        rows = updated


def _leave_out(
    rows: list[LabelRow], leaks: list[bool], splits: Sequence[str], reason: str
) -> list[LabelRow]:
    """Return the rows, with `reason` as the split of those that leak and are in `splits`."""
    return [
        row._replace(split=reason) if leak and row.split in splits else row
        for row, leak in zip(rows, leaks, strict=True)
    ]


def with_clean_test(dataset: Dataset) -> Dataset:
    """Leave out the test images that have a duplicate, or their group, in training or validation.

    `open_dataset` gives no such images, but a stored run's split may have some. If the data set
    skips missing images, the test images that have gone missing since are left out too.

    Args:
        dataset: The data set.

    Returns:
        The same object if its test is clean. Otherwise a copy with a smaller test, and so with
        another fingerprint, whose `left_out` counts those images under "test" or "missing".
    """
    test = dataset.test
    images = duplicate_ids_in_splits(dataset.splits, dataset.vocabulary, dataset.copies)
    test_start = len(images) - len(test)
    earlier_images = set(images[:test_start]) - {""}
    earlier_groups = set(map(group_key, (*dataset.train.group_ids, *dataset.val.group_ids))) - {""}
    missing = missing_files(test.root, test.files) if dataset.skips_missing else set()
    reasons = []
    for file, image, group in zip(test.files, images[test_start:], group_ids_of(test), strict=True):
        if file in missing:
            reasons.append(MISSING)
        elif image in earlier_images or group_key(group) in earlier_groups:
            reasons.append("test")
        else:
            reasons.append("")
    keep = [not reason for reason in reasons]
    if all(keep):
        return dataset
    clean = replace(test.select("test", np.array(keep)), selected_from=None)
    left_out = Counter(dataset.left_out) + Counter(filter(None, reasons))
    return replace(dataset, test=clean, left_out=dict(left_out))
