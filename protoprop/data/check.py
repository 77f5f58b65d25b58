"""What is wrong with a data set: errors stop a search, warnings do not."""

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
from protoprop.data.splits.leaks import HOW_TO_LOOSEN
from protoprop.data.vocabulary import ColumnLabels, Vocabulary
from protoprop.support.errors import InputError
from protoprop.support.files import encodable
from protoprop.support.wording import counted, short_list

# With fewer images, an accuracy near 50% has a standard error above 5 points.
_ENOUGH_UNSEEN_IMAGES = 100
HOW_TO_FIND = (
    "Put them in or below the table's folder, unpacked (addresses are not fetched), or choose the "
    "column that has their paths (--column image=NAME)."
)
_HOW_TO_SKIP = "--missing skip (in a space file, data.missing) leaves out those that are gone"
_REASONS = {
    "copies": "of training or validation whose photograph a later split has too",
    "groups": "of training or validation whose group a later split has too",
    "unseen_pairs": "whose pair is held out from the side that their photograph or group is on",
    "missing": "whose image is gone",
    "test": "of the test whose photograph or group was trained or validated on",
}


@dataclass(frozen=True, eq=False)
class DataReport:
    dataset: Dataset
    fingerprint: str
    errors: list[str]
    warnings: list[str]
    opened_test: bool

    def raise_errors(self) -> None:
        if self.errors:
            raise InputError("\n".join(self.errors))

    def to_json(self) -> dict[str, Any]:
        dataset, words = self.dataset, self.dataset.vocabulary
        counts, unused = _pair_counts(dataset), len(dataset.unused)
        groups = {g.name: _pairs_json(g.vocabulary, counts[g.pairs]) for g in words.columns}
        whole = _pairs_json(words, counts)
        if words.column_sizes:
            whole = {k: v for k, v in whole.items() if k not in ("attributes", "grid")}
            whole |= {"groups": groups, "images_kept_from_training": _kept_from_training(dataset)}
        images = _by_split(map(len, dataset.splits))
        return {
            "format": 1,
            "name": dataset.name,
            "fingerprint": self.fingerprint,
            "objects": list(words.objects),
            "images": sum(images.values()) + unused,
            "images_by_split": images | ({UNUSED: unused} if unused else {}),
            **whole,
            "unseen_images_by_split": _by_split(
                words.has_unseen(split.labels).sum() for split in dataset.splits
            ),
            "left_out": self.dataset.left_out,
            "extra_columns": list(self.dataset.train.extras),
            "opened_test_images": self.opened_test,
            "errors": self.errors,
            "warnings": self.warnings,
        }


def _pairs_json(vocabulary: Vocabulary, counts: NDArray[np.int64]) -> dict[str, Any]:
    seen = vocabulary.seen
    return {
        "attributes": list(vocabulary.attributes),
        "pairs": len(seen),
        "seen_pairs": int(seen.sum()),
        "unseen_pairs": int((~seen).sum()),
        "pairs_by_split": _by_split((counts > 0).sum(axis=0)),
        "unseen_pairs_by_split": _by_split((counts[~seen] > 0).sum(axis=0)),
        "grid": [
            dict(zip(("attribute", "object"), vocabulary.pair_name(index), strict=True))
            | {"seen": bool(seen[index]), **_by_split(row)}
            for index, row in enumerate(counts)
        ],
    }


def _pair_counts(dataset: Dataset) -> NDArray[np.int64]:
    """(pairs, 3): each pair's images in training, validation and test."""
    pairs, labels = len(dataset.vocabulary.pairs), (split.labels for split in dataset.splits)
    return np.stack([np.bincount(own[own >= 0], minlength=pairs) for own in labels], axis=1)


def _by_split(values: Iterable[Any]) -> dict[str, int]:
    return dict(zip(SPLITS, map(int, values), strict=True))


def _kept_from_training(dataset: Dataset) -> int:
    held_out = (dataset.vocabulary.has_unseen(s.labels).sum() for s in dataset.splits[1:])
    return int(sum(held_out)) + dataset.left_out.get(UNSEEN_PAIRS, 0)


def cost_of_hiding(dataset: Dataset) -> str:
    """With several groups: how many pairs are unseen in each, and how many images that takes."""
    each = (f"{(~g.vocabulary.seen).sum():,} of {g.name}" for g in dataset.vocabulary.columns)
    kept, images = _kept_from_training(dataset), len(dataset.places)
    return f"The unseen pairs ({', '.join(each)}) keep {kept:,} of {images:,} images from training."


def check_dataset(dataset: Dataset, *, open_test: bool) -> DataReport:
    """Without `open_test`, only the labels and file names of the test rows are looked at."""
    opened = dataset.splits if open_test else (dataset.train, dataset.val)
    files = [file for split in opened for file in split.files]
    files += dataset.unused if open_test else ()
    findings = dict(zip(files, scan_images(dataset.train.root, files, decode=True), strict=True))
    if dataset.skips_missing:
        for file in missing_files(dataset.train.root, dataset.unused) if open_test else ():
            del findings[file]
    errors = [*_bad_images(dataset.train.root, findings), *_empty_sides(dataset)]
    warnings = [
        *dataset.warnings,
        *left_out_lines(dataset),
        *_listed_twice_in_a_split(dataset),
        *_pairs_without_images(dataset),
        *_by_group(dataset),
    ]
    errors, warnings = (list(map(encodable, texts)) for texts in (errors, warnings))
    return DataReport(dataset, fingerprint(dataset), errors, warnings, open_test)


def _bad_images(root: Path, findings: Mapping[str, ImageInfo]) -> Iterator[str]:
    """Where most of them are missing there is one cause, which comes first."""
    missing = {file: found for file, found in findings.items() if found.problem == "missing"}
    if len(missing) > max(len(findings) / 2, 1):
        yield (
            f"{root}: {len(missing):,} of {len(findings):,} images are not there. {HOW_TO_FIND} "
            f"Or {_HOW_TO_SKIP}:{''.join(problem_lines(missing))}"
        )
        findings, missing = {f: found for f, found in findings.items() if f not in missing}, {}
    if bad := problem_lines(findings):
        yield (
            f"{root}: {counted(len(bad), 'image')} cannot be used. "
            f"Replace the files or remove their rows{f'. {_HOW_TO_SKIP}' if missing else ''}:"
            + "".join(bad)
        )


def left_out_lines(dataset: Dataset) -> Iterator[str]:
    for reason, rows in dataset.left_out.items():
        yield f"Left out {counted(rows, 'row')} {_REASONS[reason]}."


def _empty_sides(dataset: Dataset) -> Iterator[str]:
    remedy = "Move images there, or let `protoprop data split` make the split."
    if dataset.left_out:
        remedy = f"{' '.join(left_out_lines(dataset))} {remedy} {HOW_TO_LOOSEN}"
    if not len(dataset.train):
        yield f"{dataset.name}: there are no training images. {remedy}"
    for cells in dataset.vocabulary.cells(dataset.train.labels) if len(dataset.train) else ():
        if not cells.known.any():
            yield f"{dataset.name}: no training image has a value for {cells.column.name}. {remedy}"
    absent = [_absent_kinds(cells) for cells in dataset.vocabulary.cells(dataset.val.labels)]
    for kind in absent[0] if all(absent) else ():
        yield (
            f"{dataset.name}: there are no {kind} validation images, and the harmonic mean needs "
            f"pairs that are in training and pairs that are not. {remedy}"
        )


def _absent_kinds(cells: ColumnLabels) -> list[str]:
    return [kind for kind in ("seen", "unseen") if not getattr(cells, kind).any()]


def _listed_twice_in_a_split(dataset: Dataset) -> Iterator[str]:
    for split in dataset.splits:
        labels = defaultdict(list)
        for file, label in zip(split.files, split.pair_sets(), strict=True):
            labels[file].append(label)
        if repeated := [file for file, given in labels.items() if len(given) > 1]:
            differing = sum(len(set(labels[file])) > 1 for file in repeated)
            yield (
                f"{split.name} lists {counted(len(repeated), 'image')} more than once "
                f"({differing:,} with different labels), and every row counts: "
                f"{short_list(repeated)}."
            )


def _pairs_without_images(dataset: Dataset) -> Iterator[str]:
    vocabulary, counts = dataset.vocabulary, _pair_counts(dataset)
    images = np.where(vocabulary.seen, counts[:, 0], counts.sum(axis=1))
    empty = np.flatnonzero((images == 0) & (dataset.val.candidate | dataset.test.candidate))
    if names := [" ".join(vocabulary.pair_name(index)) for index in empty.tolist()]:
        yield (
            f"No image (of a seen pair: no training image) for {counted(len(names), 'listed pair')}"
            f": {short_list(names)}. They stay among the candidates."
        )


def _by_group(dataset: Dataset) -> Iterator[str]:
    words = dataset.vocabulary
    for train, val, test in zip(*(words.cells(s.labels) for s in dataset.splits), strict=True):
        where = f"In {train.column.name}: " * bool(words.column_sizes)
        lines = [*_untrained_primitives(train, val, test), *_thin_evaluation(val, test)]
        if words.column_sizes and (absent := _absent_kinds(val)):
            lines.append(
                f"There are no {' or '.join(absent)} validation images, so this group is trained "
                "but is no part of the validation HM and AUC."
            )
        yield from (where + line for line in lines)


def _untrained_primitives(
    train: ColumnLabels, val: ColumnLabels, test: ColumnLabels
) -> Iterator[str]:
    vocabulary = train.column.vocabulary
    trained = vocabulary.pairs[train.pairs[train.known].ravel()]
    untrained = []
    learnable = np.ones(len(vocabulary.pairs), dtype=bool)
    kinds = {"attribute": vocabulary.attributes, "object": vocabulary.objects}
    for column, (kind, names) in enumerate(kinds.items()):
        known = np.bincount(trained[:, column], minlength=len(names)) > 0
        untrained += [f"{kind} {names[index]!r}" for index in np.flatnonzero(~known)]
        learnable &= known[vocabulary.pairs[:, column]]
    ceilings = [
        f"{learnable[cells.pairs[cells.unseen]].any(axis=1).mean():.1%} on {name}"
        for name, cells in (("val", val), ("test", test))
        if cells.unseen.any()
    ]
    if untrained and ceilings:
        yield (
            f"Never trained: {short_list(untrained, 10)}. Guesses aside, unseen accuracy has a "
            f"ceiling of {' and '.join(ceilings)}."
        )


def _thin_evaluation(val: ColumnLabels, test: ColumnLabels) -> Iterator[str]:
    unseen = int(val.unseen.sum())
    if 0 < unseen < _ENOUGH_UNSEEN_IMAGES:
        yield (
            f"Only {counted(unseen, 'unseen validation image')}: unseen accuracy has a standard "
            f"error of up to {50 / math.sqrt(unseen):.0f} points, too much to rank close trials. "
            "Add images, or train finalists on several seeds."
        )
    if absent := _absent_kinds(test):
        yield f"There are no {' or '.join(absent)} test images, so a test has no harmonic mean."
