"""Make data sets of noise with a benchmark's shape, to measure speed. It needs only `protoprop`."""

import os
import platform
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from protoprop.data import Dataset, Split, Vocabulary
from protoprop.data.dataset import SplitName

# These are the numbers of attributes, objects, pairs and seen pairs.
AO_CLEVR = 8, 3, 24, 14
UT_ZAPPOS = 16, 12, 116, 83
C_GQA = 413, 674, 7767, 5592

_DISTINCT_IMAGES = 64


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder, and point `PROTOPROP_CACHE` into it."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PROTOPROP_CACHE"] = str(Path(folder) / "cache")
        yield Path(folder)


def vocabulary(attributes: int, objects: int, pairs: int, seen: int) -> Vocabulary:
    """Return a vocabulary of these sizes, in which each attribute and object has a seen pair."""
    rng = np.random.default_rng(0)
    cover = [
        index % attributes * objects + index % objects for index in range(max(attributes, objects))
    ]
    others = rng.permutation(np.setdiff1d(np.arange(attributes * objects), cover))
    pair_ids = np.concatenate([cover, others])[:pairs]
    order = pair_ids.argsort()
    return Vocabulary(
        tuple(f"a{index:03}" for index in range(attributes)),
        tuple(f"o{index:03}" for index in range(objects)),
        np.stack(np.divmod(pair_ids[order], objects), axis=1),
        order < seen,
    )


def dataset(folder: Path, vocabulary: Vocabulary, image_size: int, train: int, val: int) -> Dataset:
    """Write a few images of noise, and return splits of so many rows that repeat them."""
    rng = np.random.default_rng(0)
    names = [f"{image_size}-{index}.bmp" for index in range(_DISTINCT_IMAGES)]
    for name in names:
        pixels = rng.integers(0, 256, (image_size, image_size, 3), np.uint8)
        Image.fromarray(pixels).save(folder / name)

    def split(name: SplitName, count: int, candidate: np.ndarray) -> Split:
        files = tuple(names[row % len(names)] for row in range(count))
        labels = rng.choice(np.flatnonzero(candidate), (count, 1, 1))
        return Split(name, folder, files, labels, candidate)

    all_pairs = np.ones_like(vocabulary.seen)
    return Dataset(
        "noise",
        vocabulary,
        split("train", train, vocabulary.seen),
        split("val", val, all_pairs),
        split("test", 0, all_pairs),
    )


def hardware(device: torch.device) -> str:
    """Describe the device and the version of torch, to print beside a figure."""
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        name = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    return f"{name}, torch {torch.__version__}"
