"""Text files as people save them."""

import codecs
from pathlib import Path

from protoprop.errors import InputError

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


def read_text(path: Path, limit_bytes: int) -> str:
    """The text of a UTF-8, UTF-16, UTF-32 or Windows-1252 file, with "\\n" ending each line."""
    text = _decode(read_bytes(path, limit_bytes), path)
    if "\0" in text:
        raise InputError(f"{path}: this is not a text file. Save it as plain text, in UTF-8.")
    # Joining files leaves byte-order marks in the middle, and DOS tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").rstrip("\x1a")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def read_bytes(path: Path, limit_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            # A pipe has no size, so the read is bounded too.
            small = path.stat().st_size <= limit_bytes
            raw = file.read(limit_bytes + 1) if small else b""
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}. Check the path.") from None
    if not small or len(raw) > limit_bytes:
        raise InputError(
            f"{path}: larger than the limit of {limit_bytes / 2**20:g} MiB. "
            "Check that this is the file you meant."
        )
    return raw


def _decode(raw: bytes, path: Path) -> str:
    for encoding in _encodings(raw):
        try:
            return raw.decode(encoding)
        except UnicodeDecodeError:
            continue
    raise InputError(f"{path}: not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.")


def _encodings(raw: bytes) -> list[str]:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return [encoding]
    # Without a mark, UTF-16 shows as a zero byte beside every Latin letter.
    head = raw[:1024]
    for offset, encoding in enumerate(("utf-16-be", "utf-16-le")):
        if head[offset::2].count(0) > len(head) / 4:
            return [encoding]
    return ["utf-8", "cp1252"]
