"""The frozen part of a backbone, computed once into files that all trials map into memory.

A network has a folder, with one inside it for each list of images. A new list takes what it can
from the others, so no image is computed twice when a table grows or is split anew. Nor is one
after a crash: each batch is logged with its checksum as it is written.
"""

import errno
import hashlib
import itertools
import math
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from filelock import FileLock
from numpy.typing import NDArray

from protoprop.backbones.base import Backbone
from protoprop.data import CachedImages
from protoprop.data.images.augment import to_images
from protoprop.data.images.seals import is_intact, seal
from protoprop.data.images.views import inference_batch
from protoprop.support.devices import keep_freed_memory
from protoprop.support.files import DISK_FULL, cache_dir, remove_abandoned, replacing
from protoprop.support.progress import tracked

_FORMAT = 4
_DISK_SHARE = 0.25  # of the free space, for one split's features
_INDEX, _LOG = "images.txt", "batches.partial"

Arrays = list[NDArray[Any]]
# A row's number, and its part of each array.
Entry = tuple[int, Sequence[NDArray[Any]]]


def cached_features(
    images: CachedImages, backbone: Backbone, size: int, dtype: torch.dtype, sides: int, title: str
) -> tuple[Arrays, str]:
    """A read-only float32 array for each tensor of `fixed_features`, and a key to their content.

    Each has a row an image and, with two `sides`, a row for each image mirrored. Maps are
    channels-last, as the layers after them like it. What is missing or damaged is computed in
    `dtype`, while other processes wait. A lack of room, even foreseen, is a full disk's OSError.
    """
    device, count = backbone.mean.device, len(images.pixels)
    setup = _FORMAT, images.framing, size, device.type, dtype, backbone.fixed_identity
    network = hashlib.sha256(repr(setup).encode()).hexdigest()[:24]

    def compute(rows: Sequence[int]) -> Iterator[Entry]:
        mirrored, places = np.divmod(rows, count)
        pixels = images.pixels[places]
        pixels[mirrored == 1] = pixels[mirrored == 1, :, ::-1]
        with torch.autocast(device.type, dtype, dtype != torch.float32):
            fixed = backbone.fixed_features(to_images(torch.tensor(pixels, device=device), size))
        parts = [(t.permute(0, 2, 3, 1) if t.ndim == 4 else t).float().cpu().numpy() for t in fixed]
        return zip(rows, zip(*parts, strict=True), strict=True)

    shapes = [part.shape for part in next(compute([0]))[1]]
    (folder := cache_dir() / "features" / network / images.key).mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if len((arrays := _open(folder, shapes))[0]) < sides * count:
            keep_freed_memory()
            known = _known(folder.parent, shapes, images.digests, sides)
            rest = [row for row in range(sides * count) if row not in known]
            step = inference_batch(size, device)
            jobs = [rest[start : start + step] for start in range(0, len(rest), step)]
            try:
                _require_room(folder, 4 * sides * count * sum(map(math.prod, shapes)))
                _fill(folder, shapes, sorted(known.items()), jobs, compute, title)
            except OSError as error:
                if error.errno in DISK_FULL:
                    _discard(folder)
                raise
            with replacing(folder / _INDEX) as scratch:
                scratch.write_text("\n".join(images.digests))
            seal(folder / _INDEX)
            arrays = _open(folder, shapes)
    return [array[: sides * count] for array in arrays], network + images.key


def _files(folder: Path, count: int) -> list[Path]:
    return [folder / f"{index}.float32" for index in range(count)]


def _open(folder: Path, shapes: list[tuple[int, ...]]) -> Arrays:
    """With no rows, unless the files are whole and belong together."""
    if all(map(is_intact, paths := _files(folder, len(shapes)))):
        arrays: Arrays = [
            np.asarray(np.memmap(path, np.float32, "r")).reshape(-1, *shape)
            for path, shape in zip(paths, shapes, strict=True)
        ]
        if len(set(map(len, arrays))) == 1:
            return arrays
    return [np.empty(0)]


def _known(
    network: Path, shapes: list[tuple[int, ...]], digests: Sequence[str], sides: int
) -> dict[int, Sequence[NDArray[Any]]]:
    """The rows that the network's other lists hold, by their number in this one."""
    known: dict[int, Sequence[NDArray[Any]]] = {}
    for index in filter(is_intact, sorted(network.glob(f"*/{_INDEX}"))):
        with suppress(OSError):  # someone is clearing the cache
            theirs = index.read_text().split()
            places = {digest: place for place, digest in enumerate(theirs)}
            shared = {
                side * len(digests) + row: side * len(theirs) + places[digest]
                for side in range(sides)
                for row, digest in enumerate(digests)
                if digest in places
            }
            if wanted := shared.keys() - known.keys():
                arrays = _open(index.parent, shapes)
                held = (row for row in wanted if shared[row] < len(arrays[0]))
                known |= {row: [array[shared[row]] for array in arrays] for row in held}
    return known


def _fill(
    folder: Path,
    shapes: list[tuple[int, ...]],
    known: Sequence[Entry],
    jobs: list[list[int]],
    compute: Callable[[list[int]], Iterable[Entry]],
    title: str,
) -> None:
    """Goes on from what an interrupted call left, as far as that is as it was logged."""
    paths, sizes = _files(folder, len(shapes)), [4 * math.prod(shape) for shape in shapes]
    scratch = [path.with_suffix(".partial") for path in paths]
    with ExitStack() as stack:
        log = stack.enter_context((folder / _LOG).open("ab", buffering=0))
        logged, files = set((folder / _LOG).read_bytes().splitlines()), list[BinaryIO]()
        for path in scratch:
            path.touch()
            files.append(stack.enter_context(path.open("r+b")))

        def write(entries: Iterable[Entry]) -> None:
            for row, parts in entries:
                for file, part in zip(files, parts, strict=True):
                    file.seek(row * part.nbytes)
                    file.write(part.tobytes())

        def checksum(job: list[int]) -> bytes:
            value = zlib.crc32(repr(job).encode())
            for (file, size), row in itertools.product(zip(files, sizes, strict=True), job):
                file.seek(row * size)
                value = zlib.crc32(file.read(size), value)
            return b"%d %08x" % (job[0], value)

        write(known)
        missing = [job for job in jobs if checksum(job) not in logged]
        for job in tracked(missing, f"{title}, in batches"):
            write(compute(job))
            log.write(checksum(job) + b"\n")
        for file, size in zip(files, sizes, strict=True):  # that call may have had two sides
            file.truncate(size * (len(known) + sum(map(len, jobs))))
    for written, path in zip(scratch, paths, strict=True):
        seal(path, written)
    for written, path in zip(scratch, paths, strict=True):
        written.replace(path)
    _discard(folder)


def _discard(folder: Path) -> None:
    for leftover in folder.glob("*.partial"):
        leftover.unlink()


def _require_room(folder: Path, needed: int) -> None:
    others = (path for path in folder.parents[1].glob("*/*/*.partial") if path.parent != folder)
    remove_abandoned(others)
    begun = sum(path.stat().st_size for path in folder.glob("*.partial"))
    if needed > _DISK_SHARE * (shutil.disk_usage(folder).free + begun):
        cause = f"they need {needed / 1e9:.1f} GB, more than a quarter of the free disk"
        raise OSError(errno.ENOSPC, cause)
