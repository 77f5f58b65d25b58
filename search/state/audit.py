"""`audit.json`: the labels that `data audit` doubts, with pictures of the first for the report."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from protoprop.support.files import atomic_write

FORMAT = 1
FILE = "audit.json"


class Audit(NamedTuple):
    """basis: a digest of the data and settings. images: how many were looked at.

    rows: with its `columns`, the likeliest first. pictures: of the first few, as base64 JPEGs.
    groups: of attributes.
    """

    basis: str
    images: int
    rows: list[dict[str, Any]]
    pictures: list[str]
    groups: Sequence[str] = ("attribute",)

    @property
    def columns(self) -> dict[str, type]:
        labels = *self.groups, "object"
        names = "image", *labels, *(f"suggested_{name}" for name in labels)
        return dict.fromkeys(names, str) | {"confidence": float}

    def spelt(self, row: dict[str, Any], prefix: str = "", between: str = " ") -> str:
        return between.join(filter(None, (row[prefix + name] for name in (*self.groups, "object"))))

    def save(self, folder: Path) -> None:
        with atomic_write(folder / FILE) as scratch:
            scratch.write_text(json.dumps({"format": FORMAT} | self._asdict()))


def read_audit(folder: Path) -> Audit | None:
    """None if there is none that can be read: it can be made again."""
    try:
        record = json.loads((folder / FILE).read_bytes())
        return Audit(**record) if record.pop("format") == FORMAT else None
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
