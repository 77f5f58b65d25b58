"""What is known about each image file, remembered for as long as the file stays unchanged."""

import gzip
import hashlib
import json
import os
import time
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from protoprop.data.images.decoding import ImageError, decoded, describe, eight_bit, finite
from protoprop.data.images.likeness import likeness
from protoprop.support.errors import InputError
from protoprop.support.files import cache_dir, replacing
from protoprop.support.progress import mapped

_FOLDER = "surveys-v4"  # A new way to take or compare likenesses needs a new name.
_SECONDS_BETWEEN_SAVES = 10.0


class Finding(NamedTuple):
    """stamp: the file's state when it was read. problem: why it cannot be used, if so.

    kind: "i" or "f" for whole numbers or floats of more than 8 bits. low, high: its extremes.
    likeness: None until it is asked for.
    """

    stamp: str = ""
    digest: str = ""
    decodes: bool = False
    problem: str = ""
    kind: str = ""
    low: float = 0
    high: float = 0
    likeness: str | None = None


def survey(
    root: Path, files: Sequence[str], *, decode: bool = False, compare: bool = False
) -> list[Finding]:
    """Hashes each file. Opens only those that have changed.

    decode: also tries it as an image. compare: also takes its likeness.
    """
    memory = f"{short_hash(str(root.resolve()))}.json.gz"
    known = {file: Finding(*entry) for file, entry in (recall(memory) or {}).items()}
    # Plain strings, because pathlib would cost more than the stat calls.
    paths = {file: os.path.join(root, file) for file in files}  # noqa: PTH118
    fresh = [
        file for file, path in paths.items() if not _holds(known.get(file), path, decode, compare)
    ]
    title = "Checking images" if decode or compare else "Reading images"
    findings = mapped(lambda file: _examine(paths[file], decode, compare), fresh, title)

    def save() -> None:
        remember(memory, {file: found for file, found in known.items() if not found.problem})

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


def gone(root: Path, files: Sequence[str]) -> set[str]:
    """The files that are not there. One that is there but damaged is not among them."""
    findings = zip(files, survey(root, files), strict=True)
    return {file for file, finding in findings if finding.problem == "missing"}


def problem_lines(findings: Mapping[str, Finding]) -> list[str]:
    """For a message: an indented line for each file that cannot be used."""
    bad = sorted((file, finding.problem) for file, finding in findings.items() if finding.problem)
    return [f"\n  {file}: {problem}" for file, problem in bad]


def require_usable(root: Path, files: Sequence[str], remedy: str, what: str = "images") -> None:
    if bad := problem_lines(dict(zip(files, survey(root, files, decode=True), strict=True))):
        raise InputError(f"{root}: some {what} cannot be used. {remedy}:{''.join(bad)}")


def short_hash(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def _holds(finding: Finding | None, path: str, decode: bool, compare: bool) -> bool:
    if not finding or (decode and not finding.decodes) or (compare and finding.likeness is None):
        return False
    try:
        return finding.stamp == stamp(path)
    except (OSError, ValueError):
        return False


def stamp(path: str | Path) -> str:
    # ctime also shows a rewrite that kept the size and restored the modification time.
    state = os.stat(path)  # noqa: PTH116
    return f"{state.st_size}:{state.st_mtime_ns}:{state.st_ctime_ns}"


def _examine(path: str, decode: bool, compare: bool) -> Finding:
    try:
        state = stamp(path)
        if not Path(path).is_file():
            return Finding(problem="not a file")
        with Path(path).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:32]
        if not (decode or compare):
            return Finding(state, digest)
        image, kind = decoded(path), ""
        if image.mode == "RGB":
            low, high = 0, int(np.max(image.getextrema()))
        else:
            values, kind = finite(image), "f" if image.mode == "F" else "i"
            low, high = values.min().item(), values.max().item()
            image = eight_bit(values, high or 1).convert("RGB")
        return Finding(
            state, digest, True, "", kind, low, high, likeness(image) if compare else None
        )
    except ImageError as error:
        return Finding(problem=error.cause)
    except (OSError, ValueError) as error:
        return Finding(problem=describe(error))


def recall(name: str) -> Any:
    """What `remember` was given, or None."""
    try:
        return json.loads(gzip.decompress((cache_dir() / _FOLDER / name).read_bytes()))
    except (OSError, ValueError, EOFError, zlib.error):
        return None


def remember(name: str, content: object) -> None:
    # The memory only saves time: of two writers either may win, and a full disk is no error.
    with suppress(OSError), replacing(cache_dir() / _FOLDER / name) as scratch:
        scratch.write_bytes(gzip.compress(json.dumps(content).encode(), 0))  # for its checksum
