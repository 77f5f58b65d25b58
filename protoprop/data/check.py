"""Checking a data set for errors, which stop a search, and for warnings, which do not."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from protoprop.data.dataset import Dataset
from protoprop.data.fingerprints import fingerprint
from protoprop.data.images.scan import ImageInfo, missing_files, problem_lines, scan_images
from protoprop.data.labels import SPLITS, UNSEEN_PAIRS, UNUSED
from protoprop.data.splits.leaks import HOW_TO_RELAX_GROUPING
from protoprop.data.vocabulary import ColumnLabels, Vocabulary
from protoprop.support.errors import InputError
from protoprop.support.files import escape_surrogates
from protoprop.support.wording import counted, short_list

# With fewer images, an accuracy near 50% has a standard error above 5 points.
_ENOUGH_UNSEEN_IMAGES = 100
HOW_TO_LOCATE_IMAGES = (
    "Put them in or below the table's folder, unpacked (addresses are not fetched), or choose the "
    "column that has their paths (--column image=NAME)."
)
_HOW_TO_SKIP = "--missing skip (in a space file, data.missing) leaves out those that are gone"
# Each of these completes the sentence "Left out 3 rows ...".
_LEFT_OUT_REASONS = {
    "copies": "of training or validation whose image, or a near-duplicate, is in a later split too",
    "groups": "of training or validation whose `group` is in a later split too",
    "unseen_pairs": (
        "with a pair that is reserved for one split, but a `group`, a near-duplicate or a second "
        "pair that belongs to another"
    ),
    "missing": "whose image is gone",
    "test": "of the test whose image, near-duplicate or `group` was trained or validated on",
}


@dataclass(frozen=True, eq=False)
class DataReport:
    """The result of `check_dataset`.

    Args:
        dataset: The data set that was checked.
        fingerprint: Its checksum, from `fingerprint`.
        errors: Messages about problems that prevent a search.
        warnings: Messages about problems that do not.
        opened_test: Whether the test images were checked too.
    """

    dataset: Dataset
    fingerprint: str
    errors: list[str]
    warnings: list[str]
    opened_test: bool

    def raise_errors(self) -> None:
        """Raise one `InputError` with all of the report's errors, if it has any."""
        if self.errors:
            raise InputError("\n".join(self.errors))

    def to_json(self) -> dict[str, Any]:
        """Return the counts, errors and warnings that `protoprop data check --json` prints."""
        dataset = self.dataset
        vocabulary = dataset.vocabulary
        counts = _pair_counts(dataset)
        pair_summary = _pairs_json(vocabulary, counts)
        if vocabulary.column_sizes:
            # With several attribute columns, each lists its own attributes and grid.
            del pair_summary["attributes"], pair_summary["grid"]
            pair_summary["groups"] = {
                column.name: _pairs_json(column.vocabulary, counts[column.pairs])
                for column in vocabulary.columns
            }
            pair_summary["images_kept_from_training"] = _count_kept_from_training(dataset)
        image_counts = _by_split(map(len, dataset.splits))
        if dataset.unused:
            image_counts[UNUSED] = len(dataset.unused)
        return {
            "format": 1,
            "name": dataset.name,
            "fingerprint": self.fingerprint,
            "objects": list(vocabulary.objects),
            "images": sum(image_counts.values()),
            "images_by_split": image_counts,
            **pair_summary,
            "unseen_images_by_split": _by_split(
                vocabulary.has_unseen(split.labels).sum() for split in dataset.splits
            ),
            "left_out": dataset.left_out,
            "extra_columns": list(dataset.train.extras),
            "opened_test_images": self.opened_test,
            "errors": self.errors,
            "warnings": self.warnings,
        }


def _pairs_json(vocabulary: Vocabulary, counts: NDArray[np.int64]) -> dict[str, Any]:
    seen = vocabulary.seen
    grid = []
    for index, pair_counts in enumerate(counts):
        attribute, obj = vocabulary.pair_name(index)
        names = {"attribute": attribute, "object": obj}
        grid.append({**names, "seen": bool(seen[index]), **_by_split(pair_counts)})
    return {
        "attributes": list(vocabulary.attributes),
        "pairs": len(seen),
        "seen_pairs": int(seen.sum()),
        "unseen_pairs": int((~seen).sum()),
        "pairs_by_split": _by_split((counts > 0).sum(axis=0)),
        "unseen_pairs_by_split": _by_split((counts[~seen] > 0).sum(axis=0)),
        "grid": grid,
    }


def _pair_counts(dataset: Dataset) -> NDArray[np.int64]:
    """Return each pair's number of training, validation and test images, of shape (pairs, 3)."""
    pair_count = len(dataset.vocabulary.pairs)
    counts = [
        np.bincount(split.labels[split.labels >= 0], minlength=pair_count)
        for split in dataset.splits
    ]
    return np.stack(counts, axis=1)


def _by_split(values: Iterable[Any]) -> dict[str, int]:
    """Key three counts by "train", "val" and "test"."""
    return dict(zip(SPLITS, map(int, values), strict=True))


def _count_kept_from_training(dataset: Dataset) -> int:
    """Count the images that cannot be trained on because of an unseen pair."""
    held_out = sum(
        dataset.vocabulary.has_unseen(split.labels).sum() for split in (dataset.val, dataset.test)
    )
    return int(held_out) + dataset.left_out.get(UNSEEN_PAIRS, 0)


def describe_unseen_pairs(dataset: Dataset) -> str:
    """Say how many pairs are unseen in each attribute column, and how many images that costs.

    Args:
        dataset: A data set with several attribute columns.

    Returns:
        A sentence for the user, with the number of images that are kept from training.
    """
    unseen_counts = ", ".join(
        f"{(~column.vocabulary.seen).sum():,} of {column.name}"
        for column in dataset.vocabulary.columns
    )
    withheld = _count_kept_from_training(dataset)
    total = len(dataset.row_assignments)
    return (
        f"The unseen pairs ({unseen_counts}) keep {withheld:,} of {total:,} images from training."
    )


def check_dataset(dataset: Dataset, *, open_test: bool) -> DataReport:
    """Check that a data set's images can be decoded and that its splits are fit for a search.

    Problems are reported and not raised. Images that passed an earlier check, and have not changed
    since, are not read again.

    Args:
        dataset: The data set to check.
        open_test: Whether to decode the test images and the unused ones too. If false, only their
            labels and file names are looked at.

    Returns:
        The errors, the warnings and the data set's fingerprint.
    """
    root = dataset.train.root
    files = [*dataset.train.files, *dataset.val.files]
    if open_test:
        files += [*dataset.test.files, *dataset.unused]
    infos = dict(zip(files, scan_images(root, files, decode=True), strict=True))
    if dataset.skips_missing and open_test:
        for file in missing_files(root, dataset.unused):
            del infos[file]
    errors = [*_unusable_image_errors(root, infos), *_empty_split_errors(dataset)]
    warnings = [
        *dataset.warnings,
        *left_out_warnings(dataset),
        *_repeated_image_warnings(dataset),
        *_empty_pair_warnings(dataset),
        *_attribute_column_warnings(dataset),
    ]
    return DataReport(
        dataset=dataset,
        fingerprint=fingerprint(dataset),
        errors=list(map(escape_surrogates, errors)),
        warnings=list(map(escape_surrogates, warnings)),
        opened_test=open_test,
    )


def _unusable_image_errors(root: Path, infos: Mapping[str, ImageInfo]) -> Iterator[str]:
    """Yield errors that name the files. If most are missing, their common cause comes first."""
    missing = {file: info for file, info in infos.items() if info.problem == "missing"}
    skip_hint = f". {_HOW_TO_SKIP}" if missing else ""
    if len(missing) > max(len(infos) / 2, 1):
        yield (
            f"{root}: {len(missing):,} of {len(infos):,} images are not there. "
            f"{HOW_TO_LOCATE_IMAGES} Or {_HOW_TO_SKIP}:{''.join(problem_lines(missing))}"
        )
        infos = {file: info for file, info in infos.items() if file not in missing}
        skip_hint = ""
    problems = problem_lines(infos)
    if problems:
        yield (
            f"{root}: {counted(len(problems), 'image')} cannot be used. "
            f"Replace the files or remove their rows{skip_hint}:{''.join(problems)}"
        )


def left_out_warnings(dataset: Dataset) -> Iterator[str]:
    """Tell the user how many rows were left out of the splits, and why.

    Args:
        dataset: The data set.

    Yields:
        A sentence for each reason in `dataset.left_out`.
    """
    for reason, count in dataset.left_out.items():
        yield f"Left out {counted(count, 'row')} {_LEFT_OUT_REASONS[reason]}."


def _empty_split_errors(dataset: Dataset) -> Iterator[str]:
    """Yield an error for each kind of image that training or validation needs and lacks."""
    vocabulary = dataset.vocabulary
    remedy = "Move images there, or let `protoprop data split` make the split."
    if dataset.left_out:
        remedy = f"{' '.join(left_out_warnings(dataset))} {remedy} {HOW_TO_RELAX_GROUPING}"
    if not len(dataset.train):
        yield f"{dataset.name}: there are no training images. {remedy}"
    else:
        for labels in vocabulary.labels_by_column(dataset.train.labels):
            if not labels.known.any():
                column = labels.column.name
                yield f"{dataset.name}: no training image has a value for {column}. {remedy}"
    # One attribute column with both seen and unseen images is enough for a harmonic mean.
    absent_by_column = [
        _absent_kinds(labels) for labels in vocabulary.labels_by_column(dataset.val.labels)
    ]
    if all(absent_by_column):
        for kind in absent_by_column[0]:
            yield (
                f"{dataset.name}: there are no {kind} validation images, and the harmonic mean "
                f"needs pairs that are in training and pairs that are not. {remedy}"
            )


def _absent_kinds(labels: ColumnLabels) -> list[str]:
    """Return those of "seen" and "unseen" that have no image."""
    masks = {"seen": labels.seen, "unseen": labels.unseen}
    return [kind for kind, mask in masks.items() if not mask.any()]


def _repeated_image_warnings(dataset: Dataset) -> Iterator[str]:
    """Yield a warning for each split that lists a file more than once."""
    for split in dataset.splits:
        labels_by_file = defaultdict(list)
        for file, label in zip(split.files, split.pair_sets(), strict=True):
            labels_by_file[file].append(label)
        repeated = [file for file, labels in labels_by_file.items() if len(labels) > 1]
        if repeated:
            differing = sum(len(set(labels_by_file[file])) > 1 for file in repeated)
            yield (
                f"{split.name} lists {counted(len(repeated), 'image')} more than once "
                f"({differing:,} with different labels), and every row counts: "
                f"{short_list(repeated)}."
            )


def _empty_pair_warnings(dataset: Dataset) -> Iterator[str]:
    """Yield a warning about listed pairs with no image, and seen pairs with no training image."""
    vocabulary = dataset.vocabulary
    counts = _pair_counts(dataset)
    image_counts = np.where(vocabulary.seen, counts[:, 0], counts.sum(axis=1))
    empty = np.flatnonzero((image_counts == 0) & (dataset.val.candidate | dataset.test.candidate))
    names = [" ".join(vocabulary.pair_name(index)) for index in empty.tolist()]
    if names:
        yield (
            f"No image (of a seen pair: no training image) for {counted(len(names), 'listed pair')}"
            f": {short_list(names)}. They stay among the pairs that a model chooses from."
        )


def _attribute_column_warnings(dataset: Dataset) -> Iterator[str]:
    """Yield each attribute column's warnings, which name the column if there are several."""
    vocabulary = dataset.vocabulary
    has_several_columns = bool(vocabulary.column_sizes)
    labels_by_split = [vocabulary.labels_by_column(split.labels) for split in dataset.splits]
    for train, val, test in zip(*labels_by_split, strict=True):
        warnings = [
            *_untrained_primitive_warnings(train, val, test),
            *_small_evaluation_warnings(val, test),
        ]
        absent = _absent_kinds(val)
        if has_several_columns and absent:
            warnings.append(
                f"There are no {' or '.join(absent)} validation images, so this attribute column "
                "is trained but is no part of the validation HM and AUC."
            )
        prefix = f"In {train.column.name}: " if has_several_columns else ""
        for warning in warnings:
            yield prefix + warning


def _untrained_primitive_warnings(
    train: ColumnLabels, val: ColumnLabels, test: ColumnLabels
) -> Iterator[str]:
    """Yield a warning about attributes and objects with no training image, and what they cost."""
    vocabulary = train.column.vocabulary
    trained_pairs = vocabulary.pairs[train.pairs[train.known].ravel()]
    untrained = []
    learnable = np.ones(len(vocabulary.pairs), dtype=bool)
    names_by_kind = {"attribute": vocabulary.attributes, "object": vocabulary.objects}
    for position, (kind, names) in enumerate(names_by_kind.items()):
        is_trained = np.bincount(trained_pairs[:, position], minlength=len(names)) > 0
        untrained += [f"{kind} {names[index]!r}" for index in np.flatnonzero(~is_trained)]
        learnable &= is_trained[vocabulary.pairs[:, position]]
    ceilings = [
        f"{learnable[labels.pairs[labels.unseen]].any(axis=1).mean():.1%} on {split_name}"
        for split_name, labels in (("val", val), ("test", test))
        if labels.unseen.any()
    ]
    if untrained and ceilings:
        yield (
            f"Never trained: {short_list(untrained, 10)}. Guesses aside, unseen accuracy has a "
            f"ceiling of {' and '.join(ceilings)}."
        )


def _small_evaluation_warnings(val: ColumnLabels, test: ColumnLabels) -> Iterator[str]:
    """Yield warnings if validation has few unseen images, or the test lacks seen or unseen ones."""
    unseen_count = int(val.unseen.sum())
    if 0 < unseen_count < _ENOUGH_UNSEEN_IMAGES:
        yield (
            f"Only {counted(unseen_count, 'unseen validation image')}: unseen accuracy has a "
            f"standard error of up to {50 / math.sqrt(unseen_count):.0f} points, too much to rank "
            "close trials. Add images, or train the best configurations on several seeds."
        )
    absent = _absent_kinds(test)
    if absent:
        yield f"There are no {' or '.join(absent)} test images, so a test has no harmonic mean."
