"""What is wrong with a data set: errors stop a search, warnings do not."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from protoprop.data.dataset import Dataset, Split
from protoprop.data.identity import fingerprint
from protoprop.data.images.survey import Finding, gone, problem_lines, survey
from protoprop.data.labels import SPLITS, UNUSED
from protoprop.data.splits.leaks import HOW_TO_LOOSEN
from protoprop.support.errors import InputError
from protoprop.support.files import encodable
from protoprop.support.wording import counted, some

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
        vocabulary, counts = self.dataset.vocabulary, _pair_counts(self.dataset)
        seen, unused = vocabulary.seen, len(self.dataset.unused)
        return {
            "format": 1,
            "name": self.dataset.name,
            "fingerprint": self.fingerprint,
            "attributes": list(vocabulary.attributes),
            "objects": list(vocabulary.objects),
            "pairs": len(seen),
            "seen_pairs": int(seen.sum()),
            "unseen_pairs": int((~seen).sum()),
            "images": int(counts.sum()) + unused,
            "images_by_split": _by_split(counts.sum(axis=0)) | ({UNUSED: unused} if unused else {}),
            "unseen_images_by_split": _by_split(counts[~seen].sum(axis=0)),
            "pairs_by_split": _by_split((counts > 0).sum(axis=0)),
            "unseen_pairs_by_split": _by_split((counts[~seen] > 0).sum(axis=0)),
            "grid": [
                dict(zip(("attribute", "object"), vocabulary.pair_name(index), strict=True))
                | {"seen": bool(seen[index]), **_by_split(row)}
                for index, row in enumerate(counts)
            ],
            "left_out": self.dataset.left_out,
            "extra_columns": list(self.dataset.train.extras),
            "opened_test_images": self.opened_test,
            "errors": self.errors,
            "warnings": self.warnings,
        }


def _pair_counts(dataset: Dataset) -> NDArray[np.int64]:
    """(pairs, 3): each pair's images in training, validation and test."""
    pairs = len(dataset.vocabulary.pairs)
    return np.stack([np.bincount(s.labels, minlength=pairs) for s in dataset.splits], axis=1)


def _by_split(values: NDArray[np.int64]) -> dict[str, int]:
    return dict(zip(SPLITS, values.tolist(), strict=True))


def check_dataset(dataset: Dataset, *, open_test: bool) -> DataReport:
    """Without `open_test`, only the labels and file names of the test rows are looked at."""
    opened = dataset.splits if open_test else (dataset.train, dataset.val)
    files = [file for split in opened for file in split.files]
    files += dataset.unused if open_test else ()
    findings = dict(zip(files, survey(dataset.train.root, files, decode=True), strict=True))
    if dataset.skips_missing:
        for file in gone(dataset.train.root, dataset.unused) if open_test else ():
            del findings[file]
    errors = [*_bad_images(dataset.train.root, findings), *_empty_sides(dataset)]
    warnings = [
        *dataset.warnings,
        *left_out_lines(dataset),
        *_listed_twice_in_a_split(dataset),
        *_pairs_without_images(dataset),
        *_untrained_primitives(dataset),
        *_thin_evaluation(dataset),
    ]
    errors, warnings = (list(map(encodable, texts)) for texts in (errors, warnings))
    return DataReport(dataset, fingerprint(dataset), errors, warnings, open_test)


def _bad_images(root: Path, findings: Mapping[str, Finding]) -> Iterator[str]:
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
    for kind in _absent_kinds(dataset, dataset.val):
        yield (
            f"{dataset.name}: there are no {kind} validation images, and the harmonic mean needs "
            f"pairs that are in training and pairs that are not. {remedy}"
        )


def _absent_kinds(dataset: Dataset, split: Split) -> list[str]:
    seen = dataset.vocabulary.seen[split.labels]
    return [kind for kind, mask in (("seen", seen), ("unseen", ~seen)) if not mask.any()]


def _listed_twice_in_a_split(dataset: Dataset) -> Iterator[str]:
    for split in dataset.splits:
        labels = defaultdict(list)
        for file, label in zip(split.files, split.labels.tolist(), strict=True):
            labels[file].append(label)
        if repeated := [file for file, given in labels.items() if len(given) > 1]:
            differing = sum(len(set(labels[file])) > 1 for file in repeated)
            yield (
                f"{split.name} lists {counted(len(repeated), 'image')} more than once "
                f"({differing:,} with different labels), and every row counts: {some(repeated)}."
            )


def _pairs_without_images(dataset: Dataset) -> Iterator[str]:
    vocabulary, counts = dataset.vocabulary, _pair_counts(dataset)
    empty = np.flatnonzero(np.where(vocabulary.seen, counts[:, 0], counts.sum(axis=1)) == 0)
    if names := [" ".join(vocabulary.pair_name(index)) for index in empty.tolist()]:
        yield (
            f"No image (of a seen pair: no training image) for {counted(len(names), 'listed pair')}"
            f": {some(names)}. They stay among the candidates."
        )


def _untrained_primitives(dataset: Dataset) -> Iterator[str]:
    vocabulary = dataset.vocabulary
    trained = vocabulary.pairs[dataset.train.labels]
    untrained = []
    learnable = np.ones(len(vocabulary.pairs), dtype=bool)
    kinds = {"attribute": vocabulary.attributes, "object": vocabulary.objects}
    for column, (kind, names) in enumerate(kinds.items()):
        known = np.bincount(trained[:, column], minlength=len(names)) > 0
        untrained += [f"{kind} {names[index]!r}" for index in np.flatnonzero(~known)]
        learnable &= known[vocabulary.pairs[:, column]]
    ceilings = [
        f"{learnable[unseen].mean():.1%} on {split.name}"
        for split in (dataset.val, dataset.test)
        if len(unseen := split.labels[~vocabulary.seen[split.labels]])
    ]
    if untrained and ceilings:
        yield (
            f"Never trained: {some(untrained, 10)}. Guesses aside, unseen accuracy has a "
            f"ceiling of {' and '.join(ceilings)}."
        )


def _thin_evaluation(dataset: Dataset) -> Iterator[str]:
    unseen = int((~dataset.vocabulary.seen[dataset.val.labels]).sum())
    if 0 < unseen < _ENOUGH_UNSEEN_IMAGES:
        yield (
            f"Only {counted(unseen, 'unseen validation image')}: unseen accuracy has a standard "
            f"error of up to {50 / math.sqrt(unseen):.0f} points, too much to rank close trials. "
            "Add images, or train finalists on several seeds."
        )
    if absent := _absent_kinds(dataset, dataset.test):
        yield f"There are no {' or '.join(absent)} test images, so a test has no harmonic mean."
