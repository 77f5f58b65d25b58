"""The recognition of file formats that are not read, so that an error can say what to do."""

import re
from pathlib import Path

_CONVERT = ", which is not read: convert it to JPEG or PNG"
# Each key is a pattern for a file's first bytes.
_IMAGE_REASONS = {
    rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1(?!.{0,40}avi[fs]))": f"HEIC{_CONVERT}",
    rb"\xff\x0a|\0\0\0\x0cJXL ": f"JPEG XL{_CONVERT}",
    rb".{128}DICM": f"DICOM{_CONVERT}",
    rb"8BPS": f"a Photoshop file{_CONVERT}",
    rb"%PDF": f"PDF{_CONVERT}",
    rb"(?i)\s*(<\?xml.*)?<(!doctype )?svg": f"SVG{_CONVERT}",
    rb"....ftyp(?!avi[fs]|m[is]f1)|RIFF....AVI ": "not an image but a video: save a frame of it",
    rb"(?i)\s*<(!doctype )?html": "not an image but a web page: download it again",
    rb"version https://git-lfs": "not an image but a Git LFS pointer: run git lfs pull",
    rb"\Z": "not an image but an empty file",
}
# Each key lists suffixes, with spaces between them.
_TABLE_REASONS = {
    ".xlsx .xlsm .xls .xlsb .ods .numbers": "spreadsheets are not read. Save the sheet as CSV",
    ".arrow .feather": "Arrow files are not read. Write Parquet: to_parquet in datasets or pandas",
    ".pkl .pickle .npy .npz .h5 .hdf5 .mat .tfrecord .tfrecords .sqlite .sqlite3": (
        "this format is not read. Save the images as files, and their labels as CSV"
    ),
    ".xml": "XML (Pascal VOC, CVAT) is not read. Write a CSV of image, attribute and object",
    ".7z .rar .gz .bz2 .xz .zst": "only zip and tar archives are read. Unpack it",
}


def read_first_bytes(path: str | Path) -> bytes:
    """Read the first bytes of a file, which tell its format.

    Args:
        path: The file.

    Returns:
        Up to 512 bytes. An unreadable file gives b"?", so that it is not taken for an empty one.
    """
    try:
        with Path(path).open("rb") as file:
            return file.read(512)
    except (OSError, ValueError):
        return b"?"


def unsupported_image_reason(path: str | Path) -> str:
    """Say what a file is, if its first bytes show that it is not an image that we can read.

    Args:
        path: The file.

    Returns:
        A phrase such as "HEIC, which is not read: convert it to JPEG or PNG", or "" if the file
        is of none of the known kinds.
    """
    first_bytes = read_first_bytes(path)
    for pattern, reason in _IMAGE_REASONS.items():
        if re.match(pattern, first_bytes, re.DOTALL):
            return reason
    return ""


def unsupported_table_reason(path: Path) -> str:
    """Say how to convert a file, if its suffix shows a format of data that we do not read.

    Args:
        path: The file, which is not opened.

    Returns:
        A whole error message, or "" for any other suffix.
    """
    for suffixes, reason in _TABLE_REASONS.items():
        if path.suffix.lower() in suffixes.split():
            return f"{path}: {reason}."
    return ""
