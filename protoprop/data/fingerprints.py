"""Checksums of a data set, which tie a result to the data that it was measured on."""

from protoprop.data.dataset import Dataset, Split
from protoprop.data.images.scan import scan_images
from protoprop.support.hashing import short_hash

_VERSION = 1


def fingerprint(dataset: Dataset) -> str:
    """Return a checksum of all splits' labels and of the training and validation images' bytes.

    It depends on the order of the rows. It does not depend on where the data is stored, on file
    names and times, or on the content of the test images.

    Args:
        dataset: The data set. Image files are read unless the scan cache has their checksums.

    Returns:
        A short hexadecimal hash.
    """
    vocabulary = dataset.vocabulary
    labels = [(split.labels.ravel().tolist(), split.candidate.tolist()) for split in dataset.splits]
    image_checksums = [
        info.digest
        for split in (dataset.train, dataset.val)
        for info in scan_images(split.root, split.files)
    ]
    return short_hash(
        _VERSION,
        vocabulary.attributes,
        vocabulary.objects,
        vocabulary.pairs.tolist(),
        labels,
        image_checksums,
        *vocabulary.column_sizes.items(),
    )


def images_digest(split: Split) -> str:
    """Return a checksum of the bytes of one split's images, in order.

    Args:
        split: The split, whose labels and file names do not affect the checksum.

    Returns:
        A short hexadecimal hash.
    """
    return short_hash([info.digest for info in scan_images(split.root, split.files)])
