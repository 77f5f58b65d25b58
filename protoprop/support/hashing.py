"""The SHA-256 digests of bytes, files and plain data.

Stored runs, models and caches hold these digests, so what each function returns must not change.
"""

import hashlib
import json
from pathlib import Path

_SHORT_LENGTH = 16


def sha256_hex(content: bytes | str) -> str:
    """Return the SHA-256 of bytes, or of text in UTF-8, as 64 hexadecimal digits."""
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()


def file_sha256(path: str | Path) -> str:
    """Return the SHA-256 of a file's content, as 64 hexadecimal digits."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checksum(content: object) -> str:
    """Return a short digest of data that JSON can hold, whatever the order of its keys."""
    return sha256_hex(json.dumps(content, sort_keys=True))[:_SHORT_LENGTH]


def short_hash(*parts: object) -> str:
    """Return a short digest of values that JSON can hold, in which the order of keys counts."""
    return sha256_hex(json.dumps(parts))[:_SHORT_LENGTH]
