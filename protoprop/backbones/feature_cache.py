"""The output of a backbone's frozen part is computed once, into files that all trials memory-map.

Each network has a folder, with a subfolder for each list of images. A new list copies what it can
from the others, so no image is computed twice when a table grows or is split anew. Nor is one
computed twice after a crash, as each batch is logged with its checksum when it is written.
Processes that need the same features share out the batches.
"""

import errno
import fcntl
import itertools
import math
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from numpy.typing import NDArray

from protoprop.backbones.base import Backbone
from protoprop.data import CachedImages
from protoprop.data.images.transforms import eval_batch_size, to_images
from protoprop.support.cache import cache_dir, is_intact, write_checksum
from protoprop.support.devices import keep_freed_memory
from protoprop.support.files import DISK_FULL, atomic_write, remove_abandoned_files
from protoprop.support.hashing import sha256_hex
from protoprop.support.progress import with_progress

_FORMAT = 4
_DISK_SHARE = 0.25  # One split's features may take this fraction of the free disk space.
_FLOAT32_BYTES = 4
_INDEX = "images.txt"  # It lists the digest of each image, in the order of the rows.

Arrays = list[NDArray[Any]]
# An entry is a row's number, and that row of each array.
Entry = tuple[int, Sequence[NDArray[Any]]]


def cached_features(
    images: CachedImages,
    backbone: Backbone,
    size: int,
    dtype: torch.dtype,
    orientations: int,
    title: str,
) -> tuple[Arrays, str]:
    """Return a backbone's `fixed_features` of some images from the cache on disk.

    Features that are missing or damaged are first computed and written to the cache.

    Args:
        images: The decoded images.
        backbone: The backbone, on the device that is to compute.
        size: The width and height, in pixels, to which the images are resized for it.
        dtype: The precision to compute in.
        orientations: 1 for the images as they are, or 2 for their mirror images as well.
        title: The label of the progress display.

    Returns:
        A read-only, memory-mapped float32 array for each tensor of `fixed_features`, and a key that
        identifies their content. An array has a row for each image and then, with two orientations,
        a row for each mirror image. Feature maps are (rows, height, width, channels), which is the
        layout that the layers after them prefer.

    Raises:
        OSError: With the errno of a full disk, if the disk fills up or the features would take
            more than a quarter of its free space.
    """
    device = backbone.mean.device
    image_count = len(images.pixels)
    setup = _FORMAT, images.framing, size, device.type, dtype, backbone.fixed_identity
    network_key = sha256_hex(repr(setup))[:24]
    content_key = network_key + images.key

    def compute(rows: Sequence[int]) -> Iterator[Entry]:
        backbone.images_cached += len(rows)
        orientation, image_indices = np.divmod(rows, image_count)
        is_mirrored = orientation == 1
        pixels = images.pixels[image_indices]
        pixels[is_mirrored] = pixels[is_mirrored, :, ::-1]
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            fixed = backbone.fixed_features(to_images(torch.tensor(pixels, device=device), size))
        batch_arrays = []
        for tensor in fixed:
            channels_last = tensor.permute(0, 2, 3, 1) if tensor.ndim == 4 else tensor
            batch_arrays.append(channels_last.float().cpu().numpy())
        return zip(rows, zip(*batch_arrays, strict=True), strict=True)

    shapes = [_channels_last(shape) for shape in backbone.fixed_shapes()]
    folder = cache_dir() / "features" / network_key / images.key
    folder.mkdir(parents=True, exist_ok=True)
    row_count = orientations * image_count
    lock = FileLock(folder / "lock")

    def open_if_complete() -> Arrays | None:
        arrays = _open_arrays(folder, shapes)
        if len(arrays[0]) < row_count:
            return None
        return [array[:row_count] for array in arrays]

    try:
        with ExitStack() as stack:
            with lock:
                arrays = open_if_complete()
                if arrays:
                    return arrays, content_key
                _require_room(folder, _FLOAT32_BYTES * row_count * sum(map(math.prod, shapes)))
                reusable = _reusable_rows(folder.parent, shapes, images.digests, orientations)
                writer = _CacheWriter(folder, shapes, row_count, reusable, compute)
                stack.enter_context(writer)

            keep_freed_memory()
            batch_size = eval_batch_size(size, device)
            batches = [
                range(start, min(start + batch_size, row_count))
                for start in range(0, row_count, batch_size)
            ]
            for batch in with_progress(batches, f"{title}, in batches"):
                if writer.claim(batch):
                    writer.fill(batch)
            writer.await_others()

            with lock:
                if not open_if_complete():
                    writer.finish(batches, images.digests)
                arrays = open_if_complete()
    except OSError as error:
        if error.errno in DISK_FULL:
            for leftover in folder.glob("*.partial"):
                leftover.unlink(missing_ok=True)
        raise
    assert arrays
    return arrays, content_key


class _CacheWriter(ExitStack):
    """Write the unfinished files of one list of images, together with any other processes.

    A process claims a batch by locking one byte of the log, so a killed process's claims lapse.

    Args:
        folder: The cache's folder for this network and this list of images.
        shapes: The shape of one row of each array.
        row_count: The number of rows of each array.
        reusable: The rows that can be copied from other lists, by their number in this one.
        compute: A function that computes the other rows from their numbers.
    """

    def __init__(
        self,
        folder: Path,
        shapes: list[tuple[int, ...]],
        row_count: int,
        reusable: Mapping[int, Sequence[NDArray[Any]]],
        compute: Callable[[list[int]], Iterable[Entry]],
    ) -> None:
        super().__init__()
        self._folder = folder
        self._reusable = reusable
        self._compute = compute
        self._row_bytes = [_FLOAT32_BYTES * math.prod(shape) for shape in shapes]
        self._paths = _array_paths(folder, len(shapes))
        self._partial_paths = [path.with_suffix(f".{row_count}.partial") for path in self._paths]
        self._log_path = folder / f"batches.{row_count}.partial"
        self._log = self.enter_context(self._log_path.open("a+b", buffering=0))
        self._files = []
        for path in self._partial_paths:
            path.touch()
            self._files.append(self.enter_context(path.open("r+b", buffering=0)))

    def claim(self, batch: range) -> bool:
        """Claim a batch for this process, and return False if another process has claimed it."""
        try:
            fcntl.lockf(self._log, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, batch.start)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def fill(self, batch: range) -> None:
        """Write a batch and log it, unless its rows already have the checksum that was logged."""
        log = os.pread(self._log.fileno(), os.fstat(self._log.fileno()).st_size, 0)
        if self._log_line(batch) in log:
            return
        copied = [(row, self._reusable[row]) for row in batch if row in self._reusable]
        missing = [row for row in batch if row not in self._reusable]
        computed = self._compute(missing) if missing else ()
        for row, parts in itertools.chain(copied, computed):
            for file, part in zip(self._files, parts, strict=True):
                bytes_written = os.pwrite(file.fileno(), part.tobytes(), row * part.nbytes)
                if bytes_written < part.nbytes:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._log.write(self._log_line(batch))

    def await_others(self) -> None:
        """Wait until every other process has been through the batches, or has died."""
        fcntl.lockf(self._log, fcntl.LOCK_UN)
        fcntl.lockf(self._log, fcntl.LOCK_EX)

    def finish(self, batches: Sequence[range], digests: Sequence[str]) -> None:
        """Compute what a killed process left out, and give the files their final names."""
        if not all(map(Path.exists, self._partial_paths)):
            # Another process found the disk full, and deleted them.
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        for batch in batches:
            self.fill(batch)
        for partial_path, path in zip(self._partial_paths, self._paths, strict=True):
            write_checksum(path, partial_path)
        for partial_path, path in zip(self._partial_paths, self._paths, strict=True):
            partial_path.replace(path)
        with atomic_write(self._folder / _INDEX) as scratch:
            scratch.write_text("\n".join(digests))
        write_checksum(self._folder / _INDEX)
        self._log_path.unlink()

    def _log_line(self, batch: range) -> bytes:
        """Return a batch's first row number and the checksum of its rows as they are on disk."""
        crc = zlib.crc32(repr(batch).encode())
        for file, row_bytes in zip(self._files, self._row_bytes, strict=True):
            content = os.pread(file.fileno(), len(batch) * row_bytes, batch.start * row_bytes)
            crc = zlib.crc32(content, crc)
        return b"%d %08x\n" % (batch.start, crc)


def _channels_last(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Move the channels of a feature map's shape to the end, and leave any other shape alone."""
    return (*shape[1:], shape[0]) if len(shape) == 3 else shape


def _array_paths(folder: Path, count: int) -> list[Path]:
    return [folder / f"{index}.float32" for index in range(count)]


def _open_arrays(folder: Path, shapes: list[tuple[int, ...]]) -> Arrays:
    """Memory-map a folder's arrays if they are intact and equally long, or return an empty one."""
    paths = _array_paths(folder, len(shapes))
    if all(map(is_intact, paths)):
        arrays: Arrays = [
            np.asarray(np.memmap(path, np.float32, "r")).reshape(-1, *shape)
            for path, shape in zip(paths, shapes, strict=True)
        ]
        if len(set(map(len, arrays))) == 1:
            return arrays
    return [np.empty(0)]


def _reusable_rows(
    network_folder: Path, shapes: list[tuple[int, ...]], digests: Sequence[str], orientations: int
) -> dict[int, Sequence[NDArray[Any]]]:
    """Return the rows that the network's other lists of images hold, by their number in this."""
    reusable: dict[int, Sequence[NDArray[Any]]] = {}
    for index_file in filter(is_intact, sorted(network_folder.glob(f"*/{_INDEX}"))):
        with suppress(OSError):  # Someone may be clearing the cache.
            other_digests = index_file.read_text().split()
            other_positions = {digest: position for position, digest in enumerate(other_digests)}
            other_rows = {}
            for orientation in range(orientations):
                offset = orientation * len(digests)
                other_offset = orientation * len(other_digests)
                for position, digest in enumerate(digests):
                    if digest in other_positions:
                        other_rows[offset + position] = other_offset + other_positions[digest]

            wanted_rows = other_rows.keys() - reusable.keys()
            if wanted_rows:
                arrays = _open_arrays(index_file.parent, shapes)
                for row in wanted_rows:
                    # The other list may be damaged, or lack the mirror images.
                    if other_rows[row] < len(arrays[0]):
                        reusable[row] = [array[other_rows[row]] for array in arrays]
    return reusable


def _require_room(folder: Path, needed_bytes: int) -> None:
    """Delete other lists' abandoned files, and raise `OSError` if there is too little room."""
    partial_files = folder.parents[1].glob("*/*/*.partial")
    remove_abandoned_files(path for path in partial_files if path.parent != folder)
    written_bytes = sum(path.stat().st_size for path in folder.glob("*.partial"))
    if needed_bytes > _DISK_SHARE * (shutil.disk_usage(folder).free + written_bytes):
        cause = f"they need {needed_bytes / 1e9:.1f} GB, more than a quarter of the free disk"
        raise OSError(errno.ENOSPC, cause)
