"""Reading, splitting and checking data sets, and caching their images, without importing torch."""

from protoprop.data.check import DataReport, check_dataset
from protoprop.data.dataset import Dataset, Split
from protoprop.data.fingerprints import fingerprint
from protoprop.data.images.cache import CachedImages, cached_images
from protoprop.data.images.decoding import View, load_image
from protoprop.data.images.discovery import find_images
from protoprop.data.opening import encode_split, open_dataset, reopen_dataset
from protoprop.data.splits.leaks import with_clean_test
from protoprop.data.vocabulary import Vocabulary

__all__ = [
    "CachedImages",
    "DataReport",
    "Dataset",
    "Split",
    "View",
    "Vocabulary",
    "cached_images",
    "check_dataset",
    "encode_split",
    "find_images",
    "fingerprint",
    "load_image",
    "open_dataset",
    "reopen_dataset",
    "with_clean_test",
]
