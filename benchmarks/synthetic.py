"""Data sets of noise with a benchmark's shape, for measuring speed. Needs only `protoprop`."""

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

# attributes, objects, pairs, seen pairs
AO_CLEVR = 8, 3, 24, 14
UT_ZAPPOS = 16, 12, 116, 83
C_GQA = 413, 674, 7767, 5592

_DISTINCT_IMAGES = 64


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder that also holds the cache."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PROTOPROP_CACHE"] = str(Path(folder) / "cache")
        yield Path(folder)


def vocabulary(attributes: int, objects: int, pairs: int, seen: int) -> Vocabulary:
    rng = np.random.default_rng(0)
    cover = [i % attributes * objects + i % objects for i in range(max(attributes, objects))]
    others = rng.permutation(np.setdiff1d(np.arange(attributes * objects), cover))
    chosen = np.concatenate([cover, others])[:pairs]
    order = chosen.argsort()
    return Vocabulary(
        tuple(f"a{i:03}" for i in range(attributes)),
        tuple(f"o{i:03}" for i in range(objects)),
        np.stack(np.divmod(chosen[order], objects), axis=1),
        order < seen,
    )


def dataset(folder: Path, words: Vocabulary, side: int, train: int, val: int) -> Dataset:
    rng = np.random.default_rng(0)
    names = [f"{side}-{i}.bmp" for i in range(_DISTINCT_IMAGES)]
    for name in names:
        Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8)).save(folder / name)

    def split(name: SplitName, count: int, candidate: np.ndarray) -> Split:
        files = tuple(names[i % len(names)] for i in range(count))
        labels = rng.choice(np.flatnonzero(candidate), (count, 1, 1))
        return Split(name, folder, files, labels, candidate)

    every = np.ones_like(words.seen)
    splits = split("train", train, words.seen), split("val", val, every), split("test", 0, every)
    return Dataset("noise", words, *splits)


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        name = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    return f"{name}, torch {torch.__version__}"
