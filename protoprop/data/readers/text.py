"""Text files as people save them. Bytes do not tell their code page, so none is guessed."""

import json
import os
from contextlib import suppress
from pathlib import Path

from protoprop.support.errors import FieldError, InputError

MAX_BYTES = 512 * 2**20


class EncodingError(InputError):
    """Bytes are neither Unicode nor in the encoding that was named."""


def decode(raw: bytes, place: Path, encoding: str | None) -> str:
    """Unicode where the bytes are that, else the `encoding` that the user named."""
    unicode = json.detect_encoding(raw)  # by the byte-order mark, or the zeros of UTF-16 and 32
    for name in [unicode, encoding] if encoding and unicode == "utf-8" else [unicode]:
        with suppress(UnicodeError):
            return raw.decode(name)
    raise EncodingError(
        f"{place}: not text in {name}. Save it as UTF-8, or name the data's encoding with "
        "--encoding (in a space file, data.encoding): Windows has cp1252 in Western Europe and "
        "America, and cp1250, cp1251, gbk or shift_jis elsewhere."
    )


def decode_file_name(name: str, folder: Path, encoding: str | None) -> str:
    """The text of a file name, which on disk may be in a code page."""
    return decode(os.fsencode(name), folder / os.fsencode(name).decode(errors="replace"), encoding)


def read_text(path: Path, limit_bytes: int = MAX_BYTES, encoding: str | None = None) -> str:
    """The text of a file, with "\\n" ending each line."""
    text = decode(read_bytes(path, limit_bytes), path, encoding)
    if "\0" in text:
        raise InputError(f"{path}: this is not a text file. Save it as plain text, in UTF-8.")
    # Joining files leaves byte-order marks in the middle, and DOS tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").rstrip("\x1a")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def require_known(encoding: str) -> None:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise FieldError(
            "encoding", f"{encoding!r} is no encoding. Give one such as cp1251, gbk or shift_jis."
        ) from None


def read_bytes(path: Path, limit_bytes: int = MAX_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            # A pipe has no size, so the read is bounded too.
            if path.stat().st_size <= limit_bytes >= len(raw := file.read(limit_bytes + 1)):
                return raw
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}. Check the path.") from None
    raise InputError(f"{path}: larger than the limit of {limit_bytes / 2**20:g} MiB.")
