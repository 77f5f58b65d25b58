"""Stages the driver's images and files, that is, copies them to the cache of a node without them.

Images travel in shards, which are zip files of consecutive rows. Only the images travel, as the
labels come with the `Dataset`, so a copy is the same whatever the data's layout.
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

# A shard maps the name of each image in the copy to its file on the driver's node.
Shard = dict[str, Path]
# Calling a source fetches each shard, as the content of a zip file.
ShardSource = Callable[[], Iterable[bytes]]


def plan_shards(splits: Sequence[Split], limit: int = _SHARD_BYTES) -> list[Shard]:
    """Divide images into shards, by the sizes of their files on this machine.

    Args:
        splits: The splits whose images to divide.
        limit: A new shard begins once the last one has at least this many bytes.

    Returns:
        The shards, with the images in their order. There is always at least one.
    """
    shards: list[Shard] = [{}]
    shard_bytes = 0
    for split in splits:
        for index, name in enumerate(_staged_names(split)):
            if shard_bytes >= limit:
                shards.append({})
                shard_bytes = 0
            path = split.path(index)
            shards[-1][name] = path
            shard_bytes += path.stat().st_size
    return shards


def pack_shard(shard: Shard) -> bytes:
    """Read a shard's images into an uncompressed zip file.

    Args:
        shard: One of the shards from `plan_shards`.

    Returns:
        The zip file's content. It has no file times, so the same images give the same bytes.
    """
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, path in shard.items():
            archive.writestr(zipfile.ZipInfo(name), path.read_bytes())
    return buffer.getvalue()


def upload(dataset: Dataset, store: Store) -> Iterator[StoredFile]:
    """Put the training and validation images in a store as shards, each named by its checksum.

    A shard that an earlier launch has put there is not sent again.

    Args:
        dataset: The driver's data.
        store: Where the nodes will fetch the shards from.

    Yields:
        Each shard's file, once it is in the store.
    """
    present = set(store.names())
    for shard in plan_shards([dataset.train, dataset.val]):
        data = pack_shard(shard)
        sha256 = sha256_hex(data)
        name = f"{sha256}.zip"
        if name in present:
            yield StoredFile(name, len(data), sha256)
        else:
            yield store.put(name, data)


def stage_dataset(dataset: Dataset, expected: str, shards: ShardSource) -> Dataset:
    """Copy the training and validation images to this node's cache, unless they are there intact.

    Args:
        dataset: The driver's data.
        expected: Its fingerprint, which the copy must have too.
        shards: Fetches the images. It is called only if they are needed.

    Returns:
        The data set with the copy's paths. Its test split is left as it was.

    Raises:
        DamagedFileError: The fetched images do not have that fingerprint.
    """
    folder = cache_dir() / FORMAT / expected
    copy = replace(
        dataset, train=_relocated(dataset.train, folder), val=_relocated(dataset.val, folder)
    )
    _ensure_copy(folder, shards, is_intact=lambda: fingerprint(copy) == expected)
    return copy


def stage_test_split(test: Split, expected: str, shards: ShardSource) -> Split:
    """Copy the test images to this node's cache, unless they are there intact.

    Args:
        test: The driver's test split.
        expected: The checksum of its images, which the copy must have too.
        shards: Fetches the images. It is called only if they are needed.

    Returns:
        The split with the copy's paths.

    Raises:
        DamagedFileError: The fetched images do not have that checksum.
    """
    folder = cache_dir() / FORMAT / expected
    copy = _relocated(test, folder)
    _ensure_copy(folder, shards, is_intact=lambda: images_digest(copy) == expected)
    return copy


def _relocated(split: Split, folder: Path) -> Split:
    """Return the split with the paths that its images have in a copy at `folder`."""
    if split.selected_from is None:
        return replace(split, root=folder, files=_staged_names(split))
    whole, rows = split.selected_from
    return replace(
        split,
        root=folder,
        files=_staged_names(split),
        selected_from=(_relocated(whole, folder), rows),
    )


def _ensure_copy(folder: Path, shards: ShardSource, is_intact: Callable[[], bool]) -> None:
    """Make the copy if it is missing or damaged, while the node's other processes wait."""
    with cache_lock(folder):
        if not folder.is_dir() or not is_intact():
            _unpack(shards(), folder)
            if not is_intact():
                raise DamagedFileError(f"the images copied to {folder} are not the search's")


def is_staged_copy(root: Path) -> bool:
    """Return whether a folder of images is a staged copy, and not the original.

    Args:
        root: A split's root folder.

    Returns:
        True if it lies among the staged copies in this node's cache.
    """
    return root.is_relative_to(cache_dir() / FORMAT)


def stage_path(original: Path, checksums: dict[Path, str], read: Callable[[Path], bytes]) -> Path:
    """Find one of the driver's files or folders on this node, or copy it to the node's cache.

    Args:
        original: Its path on the driver.
        checksums: The SHA-256 of that file, or of each file that is needed from that folder, by the
            driver's path.
        read: Fetches the content of one of the driver's files.

    Returns:
        `original` if this node has the same content there, and otherwise the path of the copy.

    Raises:
        DamagedFileError: A fetched file does not match its checksum.
    """
    if all(checksum_if_readable(file) == expected for file, expected in checksums.items()):
        return original
    folder = cache_dir() / FORMAT / sha256_hex("".join(checksums.values()))
    with cache_lock(folder):
        for file, expected in checksums.items():
            copy = folder / file.relative_to(original.parent)
            if checksum_if_readable(copy) != expected:
                with atomic_write(copy) as scratch:
                    scratch.write_bytes(read(file))
                    if checksum_if_readable(scratch) != expected:
                        raise DamagedFileError(f"{file} has changed since the search began")
    return folder / original.name


def checksum_if_readable(path: Path) -> str | None:
    """Return the checksum of a file that may not exist on this node.

    Args:
        path: The file.

    Returns:
        Its SHA-256 in hexadecimal, or None if it cannot be read.
    """
    try:
        return file_sha256(path)
    except OSError:
        return None


def _staged_names(split: Split) -> tuple[str, ...]:
    """Return the path of each image within a copy, which has 1,000 images to a folder."""
    return tuple(f"{split.name}/{index // 1000}/{index}" for index in range(len(split)))


def _unpack(shards: Iterable[bytes], folder: Path) -> None:
    """Replace the folder with the shards' images. It appears only once it is complete."""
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
