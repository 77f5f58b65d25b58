"""Copies of the driver's images and files, for nodes that lack them.

Images travel in shards: zip files of consecutive rows. Only the images travel, as the labels come
with the `Dataset`, so a copy is the same whatever the data's layout.
"""

import io
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from protoprop.data import Dataset, Split, fingerprint
from protoprop.data.fingerprints import images_digest
from protoprop.support.cache import cache_dir, cache_lock
from protoprop.support.files import atomic_write
from protoprop.support.hashing import file_sha256, sha256_hex
from search.state.records import StoredFile
from search.state.store import DamagedFileError, Store

FORMAT = "staged-v1"
_SHARD_BYTES = 32 * 2**20

# The name of each image in the copy -> its file on the driver's node.
Shard = dict[str, Path]
# Fetches the content of each shard.
Shards = Callable[[], Iterable[bytes]]


def plan_shards(splits: Sequence[Split], limit: int = _SHARD_BYTES) -> list[Shard]:
    shards: list[Shard] = [{}]
    size = 0
    for split in splits:
        for index, name in enumerate(_names(split)):
            if size >= limit:
                shards.append({})
                size = 0
            shards[-1][name] = path = split.path(index)
            size += path.stat().st_size
    return shards


def pack(shard: Shard) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, path in shard.items():
            archive.writestr(zipfile.ZipInfo(name), path.read_bytes())
    return buffer.getvalue()


def upload(dataset: Dataset, store: Store) -> Iterator[StoredFile]:
    """Puts each shard in `store` under its hash, unless an earlier launch has."""
    present = set(store.names())
    for data in map(pack, plan_shards([dataset.train, dataset.val])):
        digest = sha256_hex(data)
        name = f"{digest}.zip"
        yield StoredFile(name, len(data), digest) if name in present else store.put(name, data)


def staged(dataset: Dataset, expected: str, shards: Shards) -> Dataset:
    """Return `dataset` over this node's copy of its training and validation images.

    Args:
        dataset: The driver's.
        expected: Its fingerprint.
        shards: Where the images come from, if this node has no intact copy.
    """
    folder = cache_dir() / FORMAT / expected
    copy = replace(dataset, train=_moved(dataset.train, folder), val=_moved(dataset.val, folder))
    _fill(folder, shards, is_intact=lambda: fingerprint(copy) == expected)
    return copy


def staged_test(test: Split, expected: str, shards: Shards) -> Split:
    """Return the test split over this node's copy of its images, whose digest is `expected`."""
    folder = cache_dir() / FORMAT / expected
    copy = _moved(test, folder)
    _fill(folder, shards, is_intact=lambda: images_digest(copy) == expected)
    return copy


def _moved(split: Split, folder: Path) -> Split:
    if split.within is None:
        return replace(split, root=folder, files=_names(split))
    whole, rows = split.within
    return replace(split, root=folder, files=_names(split), within=(_moved(whole, folder), rows))


def _fill(folder: Path, shards: Shards, is_intact: Callable[[], bool]) -> None:
    """Make the copy in one process, while the node's others wait."""
    with cache_lock(folder):
        if not folder.is_dir() or not is_intact():
            _unpack(shards(), folder)
            if not is_intact():
                raise DamagedFileError(f"the images copied to {folder} are not the search's")


def is_copy(root: Path) -> bool:
    return root.is_relative_to(cache_dir() / FORMAT)


def staged_path(original: Path, digests: dict[Path, str], read: Callable[[Path], bytes]) -> Path:
    """`original` if this node has the same there, and otherwise a copy.

    digests: of that file, or of the files that are needed from that folder.
    """
    if all(file_digest(file) == digest for file, digest in digests.items()):
        return original
    folder = cache_dir() / FORMAT / sha256_hex("".join(digests.values()))
    with cache_lock(folder):
        for file, digest in digests.items():
            if file_digest(copy := folder / file.relative_to(original.parent)) != digest:
                with atomic_write(copy) as scratch:
                    scratch.write_bytes(read(file))
                    if file_digest(scratch) != digest:
                        raise DamagedFileError(f"{file} has changed since the search began")
    return folder / original.name


def file_digest(path: Path) -> str | None:
    try:
        return file_sha256(path)
    except OSError:
        return None


def _names(split: Split) -> tuple[str, ...]:
    return tuple(f"{split.name}/{index // 1000}/{index}" for index in range(len(split)))


def _unpack(shards: Iterable[bytes], folder: Path) -> None:
    partial = folder.with_suffix(".partial")
    for stale in (folder, partial):
        shutil.rmtree(stale, ignore_errors=True)
    try:
        for data in shards:
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                archive.extractall(partial)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
