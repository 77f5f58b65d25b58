"""Short ways to open a data set and look at it."""

from protoprop.data import open_dataset
from protoprop.settings import DataConfig


def opened(root, **config):
    return open_dataset(DataConfig(root=str(root), **config))


def pairs_of(dataset, split):
    return [dataset.vocabulary.pair_name(label) for label in split.labels.ravel()]


def contents(dataset):
    """(file, attribute, object, split) for each image."""
    return [
        (file, *pair, split.name)
        for split in dataset.splits
        for file, pair in zip(split.files, pairs_of(dataset, split), strict=True)
    ]
