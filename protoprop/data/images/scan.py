"""Scanning image files. What is learned about a file is cached for as long as it is unchanged."""

import gzip
import json
import os
import time
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from protoprop.data.images.decoding import (
    ImageError,
    decode_image,
    describe_read_error,
    finite_pixels,
    to_eight_bit,
)
from protoprop.data.images.signatures import perceptual_signature
from protoprop.support.cache import cache_dir, file_stamp
from protoprop.support.errors import InputError
from protoprop.support.files import atomic_write
from protoprop.support.hashing import file_sha256, short_hash
from protoprop.support.progress import parallel_map

_FOLDER = "surveys-v4"  # A new way to compute or compare signatures needs a new name.
_SECONDS_BETWEEN_SAVES = 10.0


class ImageInfo(NamedTuple):
    """What a scan learned about one image file. The cache stores the fields by their position.

    Args:
        stamp: The file's size and times when it was read, which show whether it has changed.
        digest: A checksum of its bytes, or "" if it has a problem.
        decodes: Whether it has been decoded successfully. The pixel fields are set only if so.
        problem: Why it cannot be used, such as "missing", or "" if no problem was found.
        pixel_type: "i" for integers of more than 8 bits, "f" for floats, and "" for 8 bits.
        min_value: Its smallest pixel value. For an 8-bit image this is always 0.
        max_value: Its largest pixel value.
        signature: Its `perceptual_signature`, or None if no scan has asked for that.
    """

    stamp: str = ""
    digest: str = ""
    decodes: bool = False
    problem: str = ""
    pixel_type: str = ""
    min_value: float = 0
    max_value: float = 0
    signature: str | None = None


def scan_images(
    root: Path, files: Sequence[str], *, decode: bool = False, compare: bool = False
) -> list[ImageInfo]:
    """Compute each image file's checksum, and optionally its range and its perceptual signature.

    The results are written to the cache, so a later scan opens only the files that have changed,
    that had a problem, or of which it needs to know more.

    Args:
        root: The folder that the files are relative to.
        files: The files' paths.
        decode: Whether to decode each file too, which finds damaged images and the pixels' range.
        compare: Whether to compute the signatures by which near-duplicates are found. This implies
            `decode`.

    Returns:
        What is known about each file, in order. One that cannot be used has a `problem`, and raises
        no error.
    """
    cache_name = f"{short_hash(str(root.resolve()))}.json.gz"
    infos = {file: ImageInfo(*entry) for file, entry in (read_scan_cache(cache_name) or {}).items()}
    # These are plain strings, because pathlib would cost more than the stat calls.
    paths = {file: os.path.join(root, file) for file in files}  # noqa: PTH118
    to_scan = [
        file
        for file, path in paths.items()
        if not _is_up_to_date(infos.get(file), path, decode, compare)
    ]
    title = "Checking images" if decode or compare else "Reading images"
    scanned = parallel_map(lambda file: _scan_file(paths[file], decode, compare), to_scan, title)

    def save() -> None:
        usable = {file: info for file, info in infos.items() if not info.problem}
        write_scan_cache(cache_name, usable)

    saved_at = time.monotonic()
    try:
        for file, info in zip(to_scan, scanned, strict=True):
            infos[file] = info
            # A killed process runs no `finally`, so its progress is saved along the way.
            if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                save()
                saved_at = time.monotonic()
    finally:
        if to_scan:
            save()
    return [infos[file] for file in files]


def missing_files(root: Path, files: Sequence[str]) -> set[str]:
    """Return those of the files that do not exist.

    Args:
        root: The folder that the files are relative to.
        files: The files' paths.

    Returns:
        The missing ones, as they were given. A file that exists but is damaged is not among them.
    """
    infos = scan_images(root, files)
    return {file for file, info in zip(files, infos, strict=True) if info.problem == "missing"}


def problem_lines(infos: Mapping[str, ImageInfo]) -> list[str]:
    """List the files that cannot be used, for an error message.

    Args:
        infos: The result of a scan, by file.

    Returns:
        An indented "file: problem" line for each such file, sorted. Each begins with a newline.
    """
    problems = sorted((file, info.problem) for file, info in infos.items() if info.problem)
    return [f"\n  {file}: {problem}" for file, problem in problems]


def require_usable(root: Path, files: Sequence[str], remedy: str, what: str = "images") -> None:
    """Check that every one of the files exists and can be decoded.

    Args:
        root: The folder that the files are relative to.
        files: The files' paths.
        remedy: What the error tells the user to do, as a sentence with no full stop.
        what: What the error calls the files, such as "test images".

    Raises:
        InputError: Some cannot be used. The message names each with its problem.
    """
    infos = dict(zip(files, scan_images(root, files, decode=True), strict=True))
    problems = problem_lines(infos)
    if problems:
        raise InputError(f"{root}: some {what} cannot be used. {remedy}:{''.join(problems)}")


def _is_up_to_date(info: ImageInfo | None, path: str, decode: bool, compare: bool) -> bool:
    """Return whether a cached result has all that the scan asks for, and its file is unchanged."""
    if info is None or (decode and not info.decodes) or (compare and info.signature is None):
        return False
    try:
        return info.stamp == file_stamp(path)
    except (OSError, ValueError):
        return False


def _scan_file(path: str, decode: bool, compare: bool) -> ImageInfo:
    try:
        stamp = file_stamp(path)
        if not Path(path).is_file():
            return ImageInfo(problem="not a file")
        digest = file_sha256(path)[:32]
        if not (decode or compare):
            return ImageInfo(stamp, digest)
        image = decode_image(path)
        if image.mode == "RGB":
            pixel_type = ""
            min_value, max_value = 0, int(np.max(image.getextrema()))
        else:
            pixel_type = "f" if image.mode == "F" else "i"
            values = finite_pixels(image)
            min_value, max_value = values.min().item(), values.max().item()
            image = to_eight_bit(values, max_value or 1).convert("RGB")
        return ImageInfo(
            stamp=stamp,
            digest=digest,
            decodes=True,
            pixel_type=pixel_type,
            min_value=min_value,
            max_value=max_value,
            signature=perceptual_signature(image) if compare else None,
        )
    except ImageError as error:
        return ImageInfo(problem=error.cause)
    except (OSError, ValueError) as error:
        return ImageInfo(problem=describe_read_error(error))


def read_scan_cache(name: str) -> Any:
    """Read an entry of the scan cache.

    Args:
        name: The entry's file name.

    Returns:
        What `write_scan_cache` stored, as JSON gives it back, or None if it is absent or damaged.
    """
    try:
        return json.loads(gzip.decompress((cache_dir() / _FOLDER / name).read_bytes()))
    except (OSError, ValueError, EOFError, zlib.error):
        return None


def write_scan_cache(name: str, content: object) -> None:
    """Write an entry of the scan cache atomically, or do nothing if it cannot be written.

    The cache only saves time, so either of two writers may win, and a full disk is no error.

    Args:
        name: The entry's file name.
        content: Anything that JSON can hold.
    """
    with suppress(OSError), atomic_write(cache_dir() / _FOLDER / name) as scratch:
        # Gzip is used only for its checksum.
        scratch.write_bytes(gzip.compress(json.dumps(content).encode(), compresslevel=0))
