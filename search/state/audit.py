"""The file `audit.json`, which lists the labels that `data audit` suspects to be wrong."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from protoprop.support.files import atomic_write

FORMAT = 1
FILE = "audit.json"


class Audit(NamedTuple):
    """The result of `data audit`. Its fields are the keys of `audit.json`.

    Args:
        basis: A digest of the data and the settings that it was made with.
        images: How many images were examined.
        rows: A row for each suspected image, the likeliest error first. Its keys are `columns`.
        pictures: Thumbnails of the first few of those images for the report, as JPEGs in base64.
        groups: The names of the attribute columns.
    """

    basis: str
    images: int
    rows: list[dict[str, Any]]
    pictures: list[str]
    groups: Sequence[str] = ("attribute",)

    @property
    def columns(self) -> dict[str, type]:
        """The name and the type of each column of `rows`."""
        labels = [*self.groups, "object"]
        suggestions = [f"suggested_{name}" for name in labels]
        return dict.fromkeys(["image", *labels, *suggestions], str) | {"confidence": float}

    def join_labels(self, row: dict[str, Any], prefix: str = "", between: str = " ") -> str:
        """Join a row's labels into one text.

        Args:
            row: One of `rows`.
            prefix: "suggested_" for the suggested labels, or "" for those that the data gives.
            between: The separator.

        Returns:
            The attributes that are not empty and then the object, such as "red leather boot".
        """
        labels = [row[prefix + name] for name in (*self.groups, "object")]
        return between.join(label for label in labels if label)

    def save(self, folder: Path) -> None:
        """Write `audit.json`, atomically.

        Args:
            folder: The run's folder.
        """
        with atomic_write(folder / FILE) as scratch:
            scratch.write_text(json.dumps({"format": FORMAT} | self._asdict()))


def read_audit(folder: Path) -> Audit | None:
    """Read a run's last audit.

    Args:
        folder: The run's folder.

    Returns:
        The audit, or None if the file is missing, damaged or in another format. That is no error,
        since an audit can be made again.
    """
    try:
        record = json.loads((folder / FILE).read_bytes())
        return Audit(**record) if record.pop("format") == FORMAT else None
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
