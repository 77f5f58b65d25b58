"""Scanning image files. What is learned of each is cached for as long as it stays unchanged."""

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

_FOLDER = "surveys-v4"  # A new way to take or compare signatures needs a new name.
_SECONDS_BETWEEN_SAVES = 10.0


class ImageInfo(NamedTuple):
    """stamp: the file's state when it was read. problem: why it cannot be used, if so.

    kind: "i" or "f" for whole numbers or floats of more than 8 bits. low, high: its extremes.
    signature: None until it is asked for.
    """

    stamp: str = ""
    digest: str = ""
    decodes: bool = False
    problem: str = ""
    kind: str = ""
    low: float = 0
    high: float = 0
    signature: str | None = None


def scan_images(
    root: Path, files: Sequence[str], *, decode: bool = False, compare: bool = False
) -> list[ImageInfo]:
    """Hashes each file. Opens only those that have changed.

    decode: also tries it as an image. compare: also takes its perceptual signature.
    """
    memory = f"{short_hash(str(root.resolve()))}.json.gz"
    known = {file: ImageInfo(*entry) for file, entry in (read_scan_cache(memory) or {}).items()}
    # Plain strings, because pathlib would cost more than the stat calls.
    paths = {file: os.path.join(root, file) for file in files}  # noqa: PTH118
    fresh = [
        file for file, path in paths.items() if not _holds(known.get(file), path, decode, compare)
    ]
    title = "Checking images" if decode or compare else "Reading images"
    findings = parallel_map(lambda file: _examine(paths[file], decode, compare), fresh, title)

    def save() -> None:
        write_scan_cache(
            memory, {file: found for file, found in known.items() if not found.problem}
        )

    saved_at = time.monotonic()
    try:
        for file, finding in zip(fresh, findings, strict=True):
            known[file] = finding
            if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:  # a kill runs no `finally`
                save()
                saved_at = time.monotonic()
    finally:
        if fresh:
            save()
    return [known[file] for file in files]


def missing_files(root: Path, files: Sequence[str]) -> set[str]:
    """The files that are not there. One that is there but damaged is not among them."""
    findings = zip(files, scan_images(root, files), strict=True)
    return {file for file, finding in findings if finding.problem == "missing"}


def problem_lines(findings: Mapping[str, ImageInfo]) -> list[str]:
    """For a message: an indented line for each file that cannot be used."""
    bad = sorted((file, finding.problem) for file, finding in findings.items() if finding.problem)
    return [f"\n  {file}: {problem}" for file, problem in bad]


def require_usable(root: Path, files: Sequence[str], remedy: str, what: str = "images") -> None:
    if bad := problem_lines(dict(zip(files, scan_images(root, files, decode=True), strict=True))):
        raise InputError(f"{root}: some {what} cannot be used. {remedy}:{''.join(bad)}")


def _holds(finding: ImageInfo | None, path: str, decode: bool, compare: bool) -> bool:
    if not finding or (decode and not finding.decodes) or (compare and finding.signature is None):
        return False
    try:
        return finding.stamp == file_stamp(path)
    except (OSError, ValueError):
        return False


def _examine(path: str, decode: bool, compare: bool) -> ImageInfo:
    try:
        state = file_stamp(path)
        if not Path(path).is_file():
            return ImageInfo(problem="not a file")
        digest = file_sha256(path)[:32]
        if not (decode or compare):
            return ImageInfo(state, digest)
        image, kind = decode_image(path), ""
        if image.mode == "RGB":
            low, high = 0, int(np.max(image.getextrema()))
        else:
            values, kind = finite_pixels(image), "f" if image.mode == "F" else "i"
            low, high = values.min().item(), values.max().item()
            image = to_eight_bit(values, high or 1).convert("RGB")
        return ImageInfo(
            state,
            digest,
            True,
            "",
            kind,
            low,
            high,
            perceptual_signature(image) if compare else None,
        )
    except ImageError as error:
        return ImageInfo(problem=error.cause)
    except (OSError, ValueError) as error:
        return ImageInfo(problem=describe_read_error(error))


def read_scan_cache(name: str) -> Any:
    """What `write_scan_cache` was given, or None."""
    try:
        return json.loads(gzip.decompress((cache_dir() / _FOLDER / name).read_bytes()))
    except (OSError, ValueError, EOFError, zlib.error):
        return None


def write_scan_cache(name: str, content: object) -> None:
    # The memory only saves time: of two writers either may win, and a full disk is no error.
    with suppress(OSError), atomic_write(cache_dir() / _FOLDER / name) as scratch:
        scratch.write_bytes(gzip.compress(json.dumps(content).encode(), 0))  # for its checksum
