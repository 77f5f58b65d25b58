"""The fingerprint that ties a result to its data."""

from protoprop.data.dataset import Dataset, Split
from protoprop.data.images.scan import scan_images
from protoprop.support.hashing import short_hash

_VERSION = 1


def fingerprint(dataset: Dataset) -> str:
    """Covers every split's labels, in order, and the bytes of training and validation images.

    It is blind to where the data lies, to file names and times, and to the test images.
    """
    vocabulary, train, val = dataset.vocabulary, dataset.train, dataset.val
    return short_hash(
        _VERSION,
        vocabulary.attributes,
        vocabulary.objects,
        vocabulary.pairs.tolist(),
        [(split.labels.ravel().tolist(), split.candidate.tolist()) for split in dataset.splits],
        [
            finding.digest
            for split in (train, val)
            for finding in scan_images(split.root, split.files)
        ],
        *vocabulary.column_sizes.items(),
    )


def images_digest(split: Split) -> str:
    """Covers the bytes of one split's images, in order."""
    return short_hash([finding.digest for finding in scan_images(split.root, split.files)])
