"""The images that a model was trained, validated and tested on, known by their content.

A model's folder holds this list, so `evaluate` recognises them without the original table.
"""

import gzip
import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from protoprop.compat import upgrade_image_list
from protoprop.data import Dataset
from protoprop.data.images.scan import ImageInfo
from protoprop.data.labels import SPLITS, Labels, label_key, label_keys
from protoprop.data.splits.duplicates import duplicate_ids
from protoprop.data.splits.leaks import scan_for_duplicates
from protoprop.settings.data import CopyRule
from protoprop.support.errors import InputError

FORMAT = 2


class KnownImage(NamedTuple):
    """One image of a model's data.

    Args:
        digest: Of the file's bytes.
        signature: What its near-duplicates are found by, if the data looks for those.
        split: `train`, `val` or `test`.
        label: Its `label_key`.
    """

    digest: str
    signature: str | None
    split: str
    label: str


@dataclass(frozen=True)
class KnownImages:
    """A model's list of images.

    Args:
        images: Each one that could be read.
        rule: Which images count as copies in the model's data.
    """

    images: Sequence[KnownImage]
    rule: CopyRule

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        """List the images of a data set's three splits."""
        images = []
        for split in dataset.splits:
            findings = scan_for_duplicates(split.root, split.files, dataset.copies)
            for found, label in zip(findings, label_keys(dataset.vocabulary, split), strict=True):
                signature = None if dataset.copies == "identical" else found.signature
                if found.digest:
                    images.append(KnownImage(found.digest, signature, split.name, label))
        return cls(images, dataset.copies)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read what `to_bytes` gave, or raise `InputError` if the file is missing or damaged."""
        try:
            content = upgrade_image_list(json.loads(gzip.decompress(path.read_bytes())))
            if content["format"] > FORMAT:
                raise InputError(f"{path}: is from a later release. Upgrade protoprop-search.")
            images = [KnownImage(*image) for image in content["images"]]
        except (OSError, EOFError, json.JSONDecodeError, LookupError, TypeError, zlib.error):
            raise InputError(
                f"{path}: is missing or damaged, so the model's training images cannot be kept "
                "out of its scores. Copy it again, or run the command that made the model."
            ) from None
        return cls(images, content["rule"])

    def to_bytes(self) -> bytes:
        """Return the content of `images.json.gz`."""
        content = {"format": FORMAT, "rule": self.rule, "images": self.images}
        return gzip.compress(json.dumps(content).encode(), compresslevel=1, mtime=0)

    def splits_of(self, labels: Labels) -> list[str]:
        """Return for each row the split that holds its image, or else a copy of it, or else ""."""
        findings = scan_for_duplicates(labels.root, [row.file for row in labels.rows], self.rule)
        own = [ImageInfo(digest=image.digest, signature=image.signature) for image in self.images]
        keys = [image.label for image in self.images] + [label_key(r.pairs) for r in labels.rows]
        names = duplicate_ids([*own, *findings], keys, self.rule)
        by_digest: dict[str, str] = {}
        by_copy: dict[str, str] = {}
        # Training comes first, so an image that two splits hold counts as trained on.
        known = zip(self.images, names, strict=False)
        for image, name in sorted(known, key=lambda pair: SPLITS.index(pair[0].split)):
            by_digest.setdefault(image.digest, image.split)
            by_copy.setdefault(name, image.split)
        return [
            by_digest.get(found.digest) or by_copy.get(name, "")
            for found, name in zip(findings, names[len(own) :], strict=True)
        ]
