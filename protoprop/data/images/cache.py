"""A cache in which a split's images are decoded once, into a file that all trials map into memory.

A cache is named after its content, so a stale one is never found. Its pixels appear under that
name only when they are complete, and are rebuilt if their checksum no longer matches.
"""

from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from protoprop.data.dataset import Split
from protoprop.data.images.decoding import ImageError, View, decode_rgb, fit_to_view
from protoprop.data.images.scan import scan_images
from protoprop.support.cache import cache_dir, is_intact, write_checksum, writing_to_cache
from protoprop.support.files import atomic_write
from protoprop.support.hashing import short_hash
from protoprop.support.progress import parallel_map

_VERSION = 1


@dataclass(frozen=True, eq=False)
class CachedImages:
    """The decoded images of one split, in the split's order.

    Args:
        pixels: A read-only memory map of uint8 RGB values, of shape (images, size, size, 3).
        aspects: Each original image's width divided by its height.
        key: A hash that changes with the images' content, their order or the view.
        digests: The checksum of each image's file.
        framing: A hash of the view and the cache's version. Together with an image's checksum, it
            determines that image's pixels.
    """

    pixels: np.memmap
    aspects: NDArray[np.float32]
    key: str
    digests: tuple[str, ...]
    framing: str


def cached_images(split: Split, view: View) -> CachedImages:
    """Return a split's decoded images, and first write them to the cache if they are not in it.

    Processes that need the same images wait for the one that decodes them.

    Args:
        split: The split.
        view: How each image becomes a square.

    Returns:
        The images, mapped into memory from the cache's file.

    Raises:
        ImageError: An image is missing or cannot be decoded.
    """
    infos = scan_images(split.root, split.files)
    for index, info in enumerate(infos):
        if info.problem:
            raise ImageError(str(split.path(index)), info.problem)
    digests = tuple(info.digest for info in infos)
    key = short_hash(_VERSION, astuple(view), digests)
    folder_name = short_hash(str(split.root.resolve()), astuple(view), split.files)
    folder = cache_dir() / f"images-v{_VERSION}" / folder_name
    pixels_path = folder / f"{key}.pixels.npy"
    aspects_path = folder / f"{key}.aspects.npy"

    def is_cached() -> bool:
        return is_intact(pixels_path) and is_intact(aspects_path)

    if not is_cached():
        with writing_to_cache(folder):
            if not is_cached():  # Another process may have built it meanwhile.
                _write_cache(pixels_path, aspects_path, split, view)
    return CachedImages(
        pixels=np.load(pixels_path, mmap_mode="r"),
        aspects=np.load(aspects_path),
        key=key,
        digests=digests,
        framing=short_hash(_VERSION, astuple(view)),
    )


def _write_cache(pixels_path: Path, aspects_path: Path, split: Split, view: View) -> None:
    # Any file here is stale or was left by a killed process. Open maps survive the unlinking.
    for leftover in pixels_path.parent.glob("*.npy*"):
        leftover.unlink()

    def decode(index: int) -> tuple[bytes, float]:
        image = decode_rgb(split.path(index), view.white)
        return fit_to_view(image, view).tobytes(), image.width / image.height

    aspects = []
    shape = (len(split), view.size, view.size, 3)
    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
    # The file is written and not mapped, so that the process stays small, and a full disk raises an
    # error in place of a SIGBUS.
    with atomic_write(pixels_path) as scratch, scratch.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for pixels, aspect in parallel_map(
            decode, range(len(split)), f"Caching {split.name} images"
        ):
            file.write(pixels)
            aspects.append(aspect)
    with atomic_write(aspects_path) as scratch, scratch.open("wb") as file:
        np.save(file, np.array(aspects, dtype=np.float32))
    write_checksum(pixels_path)
    write_checksum(aspects_path)
