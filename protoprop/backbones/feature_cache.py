"""The frozen part of a backbone, computed once into files that all trials map into memory.

A network has a folder, with one inside it for each list of images. A new list takes what it can
from the others, so no image is computed twice when a table grows or is split anew. Nor is one
after a crash: each batch is logged with its checksum as it is written. Processes that need the same
features share out the batches.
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
from protoprop.support.files import DISK_FULL, atomic_write, remove_abandoned
from protoprop.support.hashing import sha256_hex
from protoprop.support.progress import with_progress

_FORMAT = 4
_DISK_SHARE = 0.25  # of the free space, for one split's features
_INDEX = "images.txt"

Arrays = list[NDArray[Any]]
# A row's number, and its part of each array.
Entry = tuple[int, Sequence[NDArray[Any]]]


def cached_features(
    images: CachedImages,
    backbone: Backbone,
    size: int,
    dtype: torch.dtype,
    orientations: int,
    title: str,
) -> tuple[Arrays, str]:
    """A read-only float32 array for each tensor of `fixed_features`, and a key to their content.

    Each has a row an image and, with two `orientations`, a row for each image mirrored. Maps are
    channels-last, as the layers after them like it. What is missing or damaged is computed in
    `dtype`. A lack of room, even foreseen, is a full disk's OSError.
    """
    device, count = backbone.mean.device, len(images.pixels)
    setup = _FORMAT, images.framing, size, device.type, dtype, backbone.fixed_identity
    network = sha256_hex(repr(setup))[:24]

    def compute(rows: Sequence[int]) -> Iterator[Entry]:
        backbone.images_cached += len(rows)
        mirrored, places = np.divmod(rows, count)
        pixels = images.pixels[places]
        pixels[mirrored == 1] = pixels[mirrored == 1, :, ::-1]
        with torch.autocast(device.type, dtype, dtype != torch.float32):
            fixed = backbone.fixed_features(to_images(torch.tensor(pixels, device=device), size))
        parts = [(t.permute(0, 2, 3, 1) if t.ndim == 4 else t).float().cpu().numpy() for t in fixed]
        return zip(rows, zip(*parts, strict=True), strict=True)

    shapes = [(*s[1:], s[0]) if len(s) == 3 else s for s in backbone.fixed_shapes()]
    (folder := cache_dir() / "features" / network / images.key).mkdir(parents=True, exist_ok=True)
    rows, lock = orientations * count, FileLock(folder / "lock")

    def whole() -> Arrays | None:
        arrays = _open(folder, shapes)
        return [array[:rows] for array in arrays] if len(arrays[0]) >= rows else None

    try:
        with ExitStack() as stack:
            with lock:
                if arrays := whole():
                    return arrays, network + images.key
                _require_room(folder, 4 * rows * sum(map(math.prod, shapes)))
                known = _known(folder.parent, shapes, images.digests, orientations)
                filling = stack.enter_context(_Filling(folder, shapes, rows, known, compute))
            keep_freed_memory()
            step = eval_batch_size(size, device)
            batches = [range(start, min(start + step, rows)) for start in range(0, rows, step)]
            for batch in with_progress(batches, f"{title}, in batches"):
                if filling.claim(batch):
                    filling.fill(batch)
            filling.await_others()
            with lock:
                if not whole():
                    filling.finish(batches, images.digests)
                arrays = whole()
    except OSError as error:
        if error.errno in DISK_FULL:
            for leftover in folder.glob("*.partial"):
                leftover.unlink(missing_ok=True)
        raise
    assert arrays
    return arrays, network + images.key


class _Filling(ExitStack):
    """The unfinished files of one list of images, which any number of processes write to.

    A process claims a batch by locking one byte of the log, so a killed process's claims lapse.

    Args:
        folder: The list's.
        shapes: Of a row of each array.
        rows: How many there are.
        known: The rows that other lists hold.
        compute: Gives the others.
    """

    def __init__(
        self,
        folder: Path,
        shapes: list[tuple[int, ...]],
        rows: int,
        known: Mapping[int, Sequence[NDArray[Any]]],
        compute: Callable[[list[int]], Iterable[Entry]],
    ) -> None:
        super().__init__()
        self._folder, self._known, self._compute = folder, known, compute
        self._sizes = [4 * math.prod(shape) for shape in shapes]
        self._paths = _files(folder, len(shapes))
        self._scratch = [path.with_suffix(f".{rows}.partial") for path in self._paths]
        self._log_path = folder / f"batches.{rows}.partial"
        self._log = self.enter_context(self._log_path.open("a+b", buffering=0))
        self._files = []
        for path in self._scratch:
            path.touch()
            self._files.append(self.enter_context(path.open("r+b", buffering=0)))

    def claim(self, batch: range) -> bool:
        """Return whether no other process has taken this batch."""
        try:
            fcntl.lockf(self._log, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, batch.start)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def fill(self, batch: range) -> None:
        """Write the batch, unless it is there as it was logged."""
        log = os.pread(self._log.fileno(), os.fstat(self._log.fileno()).st_size, 0)
        if self._checksum(batch) in log:
            return
        copied = [(row, self._known[row]) for row in batch if row in self._known]
        missing = [row for row in batch if row not in self._known]
        for row, parts in itertools.chain(copied, self._compute(missing) if missing else ()):
            for file, part in zip(self._files, parts, strict=True):
                if os.pwrite(file.fileno(), part.tobytes(), row * part.nbytes) < part.nbytes:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._log.write(self._checksum(batch))

    def await_others(self) -> None:
        """Wait until every other process has been through the batches, or has died."""
        fcntl.lockf(self._log, fcntl.LOCK_UN)
        fcntl.lockf(self._log, fcntl.LOCK_EX)

    def finish(self, batches: Sequence[range], digests: Sequence[str]) -> None:
        """Compute what a killed process left out, and put the files in place."""
        if not all(map(Path.exists, self._scratch)):  # another process has given up on them
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        for batch in batches:
            self.fill(batch)
        for written, path in zip(self._scratch, self._paths, strict=True):
            write_checksum(path, written)
        for written, path in zip(self._scratch, self._paths, strict=True):
            written.replace(path)
        with atomic_write(self._folder / _INDEX) as scratch:
            scratch.write_text("\n".join(digests))
        write_checksum(self._folder / _INDEX)
        self._log_path.unlink()

    def _checksum(self, batch: range) -> bytes:
        value = zlib.crc32(repr(batch).encode())
        for file, size in zip(self._files, self._sizes, strict=True):
            value = zlib.crc32(
                os.pread(file.fileno(), len(batch) * size, batch.start * size), value
            )
        return b"%d %08x\n" % (batch.start, value)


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
    network: Path, shapes: list[tuple[int, ...]], digests: Sequence[str], orientations: int
) -> dict[int, Sequence[NDArray[Any]]]:
    """The rows that the network's other lists hold, by their number in this one."""
    known: dict[int, Sequence[NDArray[Any]]] = {}
    for index in filter(is_intact, sorted(network.glob(f"*/{_INDEX}"))):
        with suppress(OSError):  # someone is clearing the cache
            theirs = index.read_text().split()
            places = {digest: place for place, digest in enumerate(theirs)}
            shared = {
                side * len(digests) + row: side * len(theirs) + places[digest]
                for side in range(orientations)
                for row, digest in enumerate(digests)
                if digest in places
            }
            if wanted := shared.keys() - known.keys():
                arrays = _open(index.parent, shapes)
                held = (row for row in wanted if shared[row] < len(arrays[0]))
                known |= {row: [array[shared[row]] for array in arrays] for row in held}
    return known


def _require_room(folder: Path, needed: int) -> None:
    others = (path for path in folder.parents[1].glob("*/*/*.partial") if path.parent != folder)
    remove_abandoned(others)
    begun = sum(path.stat().st_size for path in folder.glob("*.partial"))
    if needed > _DISK_SHARE * (shutil.disk_usage(folder).free + begun):
        cause = f"they need {needed / 1e9:.1f} GB, more than a quarter of the free disk"
        raise OSError(errno.ENOSPC, cause)
