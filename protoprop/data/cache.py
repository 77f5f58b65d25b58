"""Images decoded once into a file that all trials map into memory.

A cache is named after its content, so a stale one is never found. Its pixels appear under that
name only when they are complete.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from protoprop.data.dataset import Split
from protoprop.data.images import ImageError, View, framed, upright
from protoprop.data.progress import mapped
from protoprop.data.survey import short_hash, survey
from protoprop.files import cache_dir, replacing

_VERSION = 1


@dataclass(frozen=True, eq=False)
class CachedImages:
    """pixels: (images, size, size, 3), read-only. aspects: width / height of each original.

    key: changes with the images' content, their order or the view.
    """

    pixels: np.memmap
    aspects: NDArray[np.float32]
    key: str


def cached_images(split: Split, view: View) -> CachedImages:
    key = short_hash(_VERSION, view.size, view.fit, _digests(split))
    place = short_hash(str(split.root.resolve()), view.size, view.fit, split.files)
    folder = cache_dir() / f"images-v{_VERSION}" / place
    if cached := _open(folder, key):
        return cached
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        return _open(folder, key) or _build(folder, key, split, view)


def _digests(split: Split) -> list[str]:
    findings = survey(split.root, split.files)
    for index, finding in enumerate(findings):
        if finding.problem:
            raise ImageError(str(split.path(index)), finding.problem)
    return [finding.digest for finding in findings]


def _open(folder: Path, key: str) -> CachedImages | None:
    try:
        return _load(folder, key)
    except (OSError, ValueError, EOFError):
        return None


def _load(folder: Path, key: str) -> CachedImages:
    pixels = np.load(folder / f"{key}.pixels.npy", mmap_mode="r")
    return CachedImages(pixels, np.load(folder / f"{key}.aspects.npy"), key)


def _build(folder: Path, key: str, split: Split, view: View) -> CachedImages:
    # Whatever lies here is stale or left by a killed process. Open maps survive the unlinking.
    for leftover in folder.glob("*.npy*"):
        leftover.unlink()

    def decode(index: int) -> tuple[bytes, float]:
        image = upright(split.path(index))
        return framed(image, view).tobytes(), image.width / image.height

    aspects = []
    header = {
        "descr": "|u1",
        "fortran_order": False,
        "shape": (len(split), view.size, view.size, 3),
    }
    # Written, not mapped: the process stays small, and a full disk is an error, not a SIGBUS.
    with replacing(folder / f"{key}.pixels.npy") as scratch, scratch.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for pixels, aspect in mapped(decode, range(len(split)), f"Caching {split.name} images"):
            file.write(pixels)
            aspects.append(aspect)
    with replacing(folder / f"{key}.aspects.npy") as scratch, scratch.open("wb") as file:
        np.save(file, np.array(aspects, dtype=np.float32))
    return _load(folder, key)
