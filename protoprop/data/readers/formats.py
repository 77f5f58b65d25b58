"""Formats that are not read, each with its name and the way to convert it."""

import re
from pathlib import Path

_CONVERT = ", which is not read: convert it to JPEG or PNG"
_STARTS = {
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
_BY_SUFFIX = {
    ".xlsx .xlsm .xls .xlsb .ods .numbers": "spreadsheets are not read. Save the sheet as CSV",
    ".arrow .feather": "Arrow files are not read. Write Parquet: to_parquet in datasets or pandas",
    ".pkl .pickle .npy .npz .h5 .hdf5 .mat .tfrecord .tfrecords .sqlite .sqlite3": (
        "this format is not read. Save the images as files, and their labels as CSV"
    ),
    ".xml": "XML (Pascal VOC, CVAT) is not read. Write a CSV of image, attribute and object",
    ".7z .rar .gz .bz2 .xz .zst": "only zip and tar archives are read. Unpack it",
}


def file_head(path: str | Path) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(512)
    except (OSError, ValueError):
        return b"?"


def unsupported_image_reason(path: str | Path) -> str:
    """What the file is, where its start tells."""
    first = file_head(path)
    return next((name for start, name in _STARTS.items() if re.match(start, first, re.DOTALL)), "")


def unsupported_table_reason(path: Path) -> str:
    advice = [text for ends, text in _BY_SUFFIX.items() if path.suffix.lower() in ends.split()]
    return f"{path}: {advice[0]}." if advice else ""
