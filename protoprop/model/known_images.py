"""Recognise, by their content, the images that a model was trained, validated and tested on.

A model's folder holds this list as `images.json.gz`, so `evaluate` recognises the images without
the original table.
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
from protoprop.settings.data import DuplicateRule
from protoprop.support.errors import InputError

FORMAT = 2


class KnownImage(NamedTuple):
    """This identifies one image of a model's data.

    Args:
        digest: The checksum of the file's bytes.
        signature: Its perceptual signature, or None if the data does not look for near-duplicates.
        split: `train`, `val` or `test`.
        label: Its labels, as `label_key` writes them.
    """

    digest: str
    signature: str | None
    split: str
    label: str


@dataclass(frozen=True)
class KnownImages:
    """This lists the images of a model's data, with the split of each.

    Args:
        images: Every image that could be read.
        rule: Which images count as duplicates in the model's data.
    """

    images: Sequence[KnownImage]
    rule: DuplicateRule

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        """List the images of a data set's three splits, by scanning their files.

        Args:
            dataset: The model's data.

        Returns:
            The list, without the images that cannot be read.
        """
        images = []
        for split in dataset.splits:
            scanned = scan_for_duplicates(split.root, split.files, dataset.copies)
            for info, label in zip(scanned, label_keys(dataset.vocabulary, split), strict=True):
                signature = None if dataset.copies == "identical" else info.signature
                if info.digest:
                    images.append(KnownImage(info.digest, signature, split.name, label))
        return cls(images, dataset.copies)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a list that `to_bytes` encoded.

        Args:
            path: A model's `images.json.gz`.

        Returns:
            The list.

        Raises:
            InputError: The file is missing, damaged, or from a later release.
        """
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
        """Find out which of the model's splits each of some labelled images was in.

        Args:
            labels: The images to look up. Their files are scanned.

        Returns:
            For each row, the split that holds the identical image, or else the split that holds a
            near-duplicate of it, or else "". An image that several splits hold counts as being in
            the first of train, val and test.
        """
        scanned = scan_for_duplicates(labels.root, [row.file for row in labels.rows], self.rule)
        known = [ImageInfo(digest=image.digest, signature=image.signature) for image in self.images]
        keys = [image.label for image in self.images]
        keys += [label_key(row.pairs) for row in labels.rows]
        ids = duplicate_ids([*known, *scanned], keys, self.rule)
        known_ids, scanned_ids = ids[: len(known)], ids[len(known) :]

        split_by_digest: dict[str, str] = {}
        split_by_id: dict[str, str] = {}
        # Training comes first, so an image that two splits hold counts as trained on.
        entries = zip(self.images, known_ids, strict=True)
        for image, duplicate_id in sorted(entries, key=lambda entry: SPLITS.index(entry[0].split)):
            split_by_digest.setdefault(image.digest, image.split)
            split_by_id.setdefault(duplicate_id, image.split)
        return [
            split_by_digest.get(info.digest) or split_by_id.get(duplicate_id, "")
            for info, duplicate_id in zip(scanned, scanned_ids, strict=True)
        ]
