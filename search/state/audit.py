"""`audit.json`: the labels that `data audit` doubts, with pictures of the first for the report."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from protoprop.support.files import replacing

FORMAT = 1
FILE = "audit.json"
COLUMNS: dict[str, type] = dict.fromkeys(("image", "attribute", "object"), str)
COLUMNS |= {"suggested_attribute": str, "suggested_object": str, "confidence": float}


class Audit(NamedTuple):
    """basis: a digest of the data and settings. images: how many were looked at.

    rows: with `COLUMNS`, the likeliest first. pictures: of the first few, as base64 JPEGs.
    """

    basis: str
    images: int
    rows: list[dict[str, Any]]
    pictures: list[str]

    def save(self, folder: Path) -> None:
        with replacing(folder / FILE) as scratch:
            scratch.write_text(json.dumps({"format": FORMAT} | self._asdict()))


def read_audit(folder: Path) -> Audit | None:
    """None if there is none that can be read: it can be made again."""
    try:
        record = json.loads((folder / FILE).read_bytes())
        return Audit(**record) if record.pop("format") == FORMAT else None
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
