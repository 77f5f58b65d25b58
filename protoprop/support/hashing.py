"""The SHA-256 digests of bytes, files and plain data.

Stored runs, models and caches hold these digests, so what each function returns must not change.
"""

import hashlib
import json
from pathlib import Path

_SHORT_LENGTH = 16


def sha256_hex(content: bytes | str) -> str:
    """Return the SHA-256 of bytes or text.

    Args:
        content: The bytes, or text that is hashed as UTF-8.

    Returns:
        The digest as 64 hexadecimal digits.
    """
    data = content.encode() if isinstance(content, str) else content
    return hashlib.sha256(data).hexdigest()


def file_sha256(path: str | Path) -> str:
    """Return the SHA-256 of a file's content.

    Args:
        path: The file.

    Returns:
        The digest as 64 hexadecimal digits.
    """
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checksum(content: object) -> str:
    """Return a short digest of plain data, whatever the order of its dictionaries' keys.

    Args:
        content: Data that JSON can hold.

    Returns:
        The first 16 hexadecimal digits of the SHA-256 of its JSON.
    """
    return sha256_hex(json.dumps(content, sort_keys=True))[:_SHORT_LENGTH]


def short_hash(*parts: object) -> str:
    """Return a short digest of several values, such as those that identify a cache entry.

    Args:
        *parts: Values that JSON can hold. Unlike in `checksum`, the order of a dictionary's keys
            changes the digest.

    Returns:
        The first 16 hexadecimal digits of the SHA-256 of their JSON.
    """
    return sha256_hex(json.dumps(parts))[:_SHORT_LENGTH]
