"""Images decoded once into a file that all trials map into memory.

A cache is named after its content, so a stale one is never found. Its pixels appear under that
name only when they are complete, and are rebuilt if their checksum no longer fits.
"""

from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from protoprop.data.dataset import Split
from protoprop.data.images.decoding import ImageError, View, decode_rgb, fit_to_view
from protoprop.data.images.scan import scan_images
from protoprop.support.cache import cache_dir, filling_cache, is_intact, write_checksum
from protoprop.support.files import atomic_write
from protoprop.support.hashing import short_hash
from protoprop.support.progress import parallel_map

_VERSION = 1


@dataclass(frozen=True, eq=False)
class CachedImages:
    """pixels: (images, size, size, 3), read-only. aspects: width / height of each original.

    key: changes with the images' content, their order or the view.
    digests, framing: each image's content, and what else decides its pixels.
    """

    pixels: np.memmap
    aspects: NDArray[np.float32]
    key: str
    digests: tuple[str, ...]
    framing: str


def cached_images(split: Split, view: View) -> CachedImages:
    findings = scan_images(split.root, split.files)
    for index, finding in enumerate(findings):
        if finding.problem:
            raise ImageError(str(split.path(index)), finding.problem)
    digests = tuple(finding.digest for finding in findings)
    key, framing = short_hash(_VERSION, astuple(view), digests), short_hash(_VERSION, astuple(view))
    place = short_hash(str(split.root.resolve()), astuple(view), split.files)
    folder = cache_dir() / f"images-v{_VERSION}" / place
    paths = folder / f"{key}.pixels.npy", folder / f"{key}.aspects.npy"
    if not all(map(is_intact, paths)):
        with filling_cache(folder):
            if not all(map(is_intact, paths)):  # Another process may have built it meanwhile.
                _build(paths, split, view)
    return CachedImages(np.load(paths[0], mmap_mode="r"), np.load(paths[1]), key, digests, framing)


def _build(paths: tuple[Path, Path], split: Split, view: View) -> None:
    # Whatever lies here is stale or left by a killed process. Open maps survive the unlinking.
    for leftover in paths[0].parent.glob("*.npy*"):
        leftover.unlink()

    def decode(index: int) -> tuple[bytes, float]:
        image = decode_rgb(split.path(index), view.white)
        return fit_to_view(image, view).tobytes(), image.width / image.height

    aspects, shape = [], (len(split), view.size, view.size, 3)
    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
    # Written, not mapped: the process stays small, and a full disk is an error, not a SIGBUS.
    with atomic_write(paths[0]) as scratch, scratch.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for pixels, aspect in parallel_map(
            decode, range(len(split)), f"Caching {split.name} images"
        ):
            file.write(pixels)
            aspects.append(aspect)
    with atomic_write(paths[1]) as scratch, scratch.open("wb") as file:
        np.save(file, np.array(aspects, dtype=np.float32))
    for path in paths:
        write_checksum(path)
