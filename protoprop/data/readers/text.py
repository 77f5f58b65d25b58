"""The reading of text files as people save them.

Bytes do not tell their code page, so none is guessed: text is Unicode, or in the user's encoding.
"""

import json
import os
from contextlib import suppress
from pathlib import Path

from protoprop.support.errors import FieldError, InputError

MAX_BYTES = 512 * 2**20


class EncodingError(InputError):
    """The error for bytes that are neither Unicode nor in the encoding that the user named."""


def decode_text(raw: bytes, source: Path, encoding: str | None) -> str:
    """Decode bytes as UTF-8, UTF-16 or UTF-32 if they are that, or else in the user's encoding.

    Args:
        raw: The bytes.
        source: Where they come from, for the message.
        encoding: The code page to try if they are not valid UTF-8, or None to try none.

    Returns:
        The text.

    Raises:
        EncodingError: If the bytes cannot be decoded.
    """
    # This goes by the byte-order mark, or by the zero bytes of UTF-16 and UTF-32.
    detected = json.detect_encoding(raw)
    candidates: list[str] = [detected]
    if encoding and detected == "utf-8":
        candidates.append(encoding)
    for candidate in candidates:
        with suppress(UnicodeError):
            return raw.decode(candidate)
    raise EncodingError(
        f"{source}: not text in {candidates[-1]}. Save it as UTF-8, or name the data's encoding "
        "with --encoding (in a space file, data.encoding): Windows has cp1252 in Western Europe "
        "and America, and cp1250, cp1251, gbk or shift_jis elsewhere."
    )


def decode_file_name(name: str, folder: Path, encoding: str | None) -> str:
    """Return the text of a file's or folder's name, which on disk may be in a code page.

    Args:
        name: The name as the operating system gave it.
        folder: The folder below which it lies, for the message.
        encoding: The code page to try if the name is not Unicode.

    Returns:
        The name as valid Unicode.

    Raises:
        EncodingError: If the name cannot be decoded.
    """
    raw = os.fsencode(name)
    return decode_text(raw, folder / raw.decode(errors="replace"), encoding)


def read_text(path: Path, limit_bytes: int = MAX_BYTES, encoding: str | None = None) -> str:
    """Read a text file that a user wrote, on whichever system.

    Args:
        path: The file.
        limit_bytes: The largest size to accept.
        encoding: The code page to try if the file is not Unicode.

    Returns:
        The text, with a plain line feed for each line break, and no byte-order marks.

    Raises:
        EncodingError: If the file cannot be decoded.
        InputError: If it cannot be read, is too large, or is binary.
    """
    text = decode_text(read_bytes(path, limit_bytes), path, encoding)
    if "\0" in text:
        raise InputError(f"{path}: this is not a text file. Save it as plain text, in UTF-8.")
    # Joining files leaves byte-order marks in the middle, and DOS tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").rstrip("\x1a")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def check_encoding(encoding: str) -> None:
    """Check that Python knows a text encoding.

    Args:
        encoding: The value of the data key `encoding`.

    Raises:
        FieldError: If there is no such encoding.
    """
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise FieldError(
            "encoding", f"{encoding!r} is no encoding. Give one such as cp1251, gbk or shift_jis."
        ) from None


def read_bytes(path: Path, limit_bytes: int = MAX_BYTES) -> bytes:
    """Read a whole file, unless it is too large.

    Args:
        path: The file, which may be a pipe.
        limit_bytes: The largest size to accept.

    Returns:
        Its content.

    Raises:
        InputError: If it cannot be read, or is larger than the limit.
    """
    try:
        with path.open("rb") as file:
            if path.stat().st_size <= limit_bytes:
                # A pipe has no size, so the read is bounded too.
                raw = file.read(limit_bytes + 1)
                if len(raw) <= limit_bytes:
                    return raw
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}. Check the path.") from None
    raise InputError(f"{path}: larger than the limit of {limit_bytes / 2**20:g} MiB.")
